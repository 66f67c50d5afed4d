import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from gradloom.core.errors import UsageError, for_command_line
from gradloom.train.settings import dump_settings

TINY = {
    "vocab_size": 260,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**TINY | {"tie_word_embeddings": True} | changes))


def plain_chat_gradients(model, chats):
    """The mean loss over the answers of one-turn conversations, and its gradients. Each runs alone, with no padding."""
    from gradloom.data import byte_tokenizer

    total = count = 0
    for record in chats:
        ids = torch.tensor(byte_tokenizer().apply_chat_template(record["messages"], return_dict=False))
        scored = len(record["messages"][-1]["content"].encode()) + 1  # The end mark too, but not the newline after it.
        logits = model.train()(input_ids=ids[None], use_cache=False).logits[0]
        total += F.cross_entropy(logits[-scored - 2 : -2], ids[-scored - 1 : -1], reduction="sum")
        count += scored
    (total / count).backward()
    return total.item() / count, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@contextmanager
def refused(pattern):
    """Expects a UsageError whose message, as the command prints it, matches `pattern`."""
    with pytest.raises(UsageError) as caught:
        yield
    assert re.search(pattern, for_command_line(caught.value)), for_command_line(caught.value)


def records(config):
    return [json.loads(line) for line in Path(config.out, "metrics.jsonl").read_text().splitlines()]


def column(config, key):
    return [record.get(key) for record in records(config)]


def steps_logged(config):
    file = Path(config.out, "metrics.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0


def log(config):
    return Path(config.out, "log.txt").read_text()


def checkpoints(config):
    return sorted(path.name for path in Path(config.out, "checkpoints").glob("step_*"))


def weights(config):
    return {k: v for file in Path(config.out, "model").glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_run(ours, theirs):
    """Bit for bit."""
    for key in ("step", "loss", "grad_norm", "lr", "samples", "eval_loss"):
        assert column(ours, key) == column(theirs, key), key
    assert weights(theirs)
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)


def until(condition, alive=lambda: True, seconds=240):
    """Whether `condition` came to hold while the run was alive."""
    deadline = time.monotonic() + seconds
    while not condition():
        if not alive():
            return False
        assert time.monotonic() < deadline, "the run is stuck"
        time.sleep(0.001)
    return True


@contextmanager
def running(config):
    """Trains in a thread, from a warm fork server. Gives the future and the ranks' process ids."""
    import multiprocessing

    from gradloom.train.run import train

    before = set(multiprocessing.active_children())

    def started():
        return sorted(set(multiprocessing.active_children()) - before, key=lambda process: process.name)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(train, config)
        if not until(lambda: len(started()) == config.nproc, lambda: not future.done()):
            future.result()
        ranks = [process.pid for process in started()]
        try:
            yield future, ranks
        finally:
            if not future.done():
                send(ranks, 9)


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def command(config, folder, *prefix, name="command"):
    """The real command line, in a session of its own. Its output is in `process.output`."""
    file = folder / f"{name}.yaml"
    file.write_text(dump_settings(config))
    output = folder / f"{name}.txt"
    with output.open("w") as sink:
        process = subprocess.Popen(
            [sys.executable, *prefix, "-m", "gradloom", "train", "--config", file],
            stdout=sink,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        )
    process.output = output
    try:
        yield process
    finally:
        if process.poll() is None:
            send([*descendants(process.pid), process.pid], 9)
        process.wait()


def _processes():
    """(id, parent, session) of each live process."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, parent, _, session = stat.read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                yield int(stat.parent.name), int(parent), int(session)


def in_session(leader):
    return [pid for pid, _, session in _processes() if session == leader]


def descendants(root):
    children = [pid for pid, parent, _ in _processes() if parent == root]
    return children + [pid for child in children for pid in descendants(child)]

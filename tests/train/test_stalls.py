"""A rank or the launcher is stopped or killed, at any moment from start-up to exit."""

import os
import random
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist
from transformers import MixtralConfig

from gradloom.core.errors import GradloomError, RankError
from gradloom.train.config import TrainConfig
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from tests.train.support import (
    TINY,
    assert_same_run,
    checkpoints,
    command,
    descendants,
    llama,
    log,
    running,
    send,
    steps_logged,
    until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
slow = pytest.mark.slow

TIMEOUT = 15.0
LAYOUTS = {
    "zero3": {"nproc": 2, "zero": 3},
    "tp": {"nproc": 2, "tp": 2, "sequence_parallel": True},
    "cp": {"nproc": 2, "cp": 2, "zero": 3},
    "weight_shards": {"nproc": 2, "weight_shards": 2, "zero": 1},
    "ep": {"nproc": 2, "ep": 2, "zero": 3},
    "replicas": {"nproc": 2, "replicas": 2, "zero": 0},
    "pp": {"nproc": 2, "pp": 2, "pp_schedule": "zbv"},
    "pp-replicas": {"nproc": 4, "pp": 2, "zero": 1},
    # Enough ranks for host messages to go through a tree.
    "five": {"nproc": 5, "zero": 2, "global_batch_size": 5},
}
MOMENTS = ["start", "connected", "step", "save", "writing", "published", "export", "exit"]


def cases(count):
    """Each moment meets each fault, and the layouts take turns."""
    faults = [("rank", "SIGSTOP"), ("rank", "SIGKILL"), ("launcher", "SIGSTOP"), ("launcher", "SIGKILL")]
    for seed in range(count):
        layout, moment = list(LAYOUTS)[seed % len(LAYOUTS)], MOMENTS[seed % len(MOMENTS)]
        tier = pytest.mark.slow if seed < len(MOMENTS) * len(faults) else pytest.mark.exhaustive
        yield pytest.param(seed, layout, moment, *faults[seed // len(MOMENTS) % len(faults)], marks=tier)


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    runs = {}

    def run(layout):
        if layout not in runs:
            settings = {"steps": 8, "seq_len": 16, "global_batch_size": 4, "lr": 1e-2, "sample_tokens": 0}
            model = files / "model"
            if layout == "ep":
                model = tmp_path_factory.mktemp("mixture") / "config.json"
                MixtralConfig(**TINY, num_local_experts=4).to_json_file(model)
            elif layout.startswith("pp"):
                model = tmp_path_factory.mktemp("deep") / "config.json"
                llama(num_hidden_layers=4, attention_dropout=0.2).config.to_json_file(model)
            config = TrainConfig(
                model=str(model),
                data=(str(files / "text.jsonl"),),
                cache_dir=str(files / "cache"),
                out=str(tmp_path_factory.mktemp(layout)),
                device="cpu",
                save_interval=2,
                keep_checkpoints=1,
                **settings | LAYOUTS[layout],
            )
            assert train(config) == 0
            runs[layout] = config
        return runs[layout]

    return run


def await_moment(rng, config, kind, alive):
    out, step = Path(config.out), rng.randrange(2, config.steps + 1, 2)
    name, said = f"step_{step:07}", out / "log.txt"
    reached = {
        "start": lambda: True,
        "connected": said.exists,
        "step": lambda: steps_logged(config) >= step - 1,
        "save": lambda: any(out.glob(f"checkpoints/*{name}*")),
        "writing": lambda: any(out.glob(f"checkpoints/*{name}*/rank*")),
        "published": lambda: any(found >= name for found in checkpoints(config)),
        "export": lambda: any(out.glob("*model*")),
        "exit": lambda: said.exists() and "The model is in" in log(config),
    }[kind]

    def holds():
        try:
            return reached()
        except FileNotFoundError:  # A folder was renamed while it was being listed.
            return False

    until(holds, alive)
    time.sleep(rng.choice([0, rng.uniform(0, 0.3 if kind in ("start", "connected", "exit") else 0.02)]))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def fail_a_rank(rng, config, moment, number):
    with running(config) as (future, ranks):
        await_moment(rng, config, moment, lambda: not future.done())
        victim = rng.randrange(config.nproc)
        send([ranks[victim]], number)
        struck = time.monotonic()
        until(future.done)
    if (error := future.exception()) is None:  # The rank had done all its work.
        assert steps_logged(config) == config.steps
    else:
        assert isinstance(error, RankError), error
        named = str(error).partition(":")[0].lower()
        assert any(f"rank {victim}{end}" in f"{named}:" for end in " ,:") or f" {victim}," in f"{named},", error
    assert not any(map(is_running, ranks))
    return struck, str(error)


def fail_the_launcher(rng, config, moment, number, folder):
    with command(config, folder) as process:

        def alive():
            return process.poll() is None

        def ranks():
            """The fork server's children."""
            return [rank for child in descendants(process.pid) for rank in descendants(child)]

        assert until(lambda: len(ranks()) == config.nproc, alive), process.output.read_text()
        started = ranks()
        await_moment(rng, config, moment, alive)
        send([process.pid] * alive(), number)
        struck = time.monotonic()
        until(lambda: not any(map(is_running, started)))
        ended = time.monotonic()
        send([process.pid] * alive(), signal.SIGCONT)
        code, said = process.wait(240), process.output.read_text()
    assert code in (0, -signal.SIGKILL) or (code == 1 and "launcher" in said), said
    return struck + time.monotonic() - ended, said.rpartition("gradloom: error:")[2] if code == 1 else code


@pytest.mark.parametrize(("seed", "layout", "moment", "victim", "fault"), list(cases(100)))
def test_a_run_ends_and_resumes(unbroken, tmp_path, record_property, seed, layout, moment, victim, fault):
    whole, rng, number = unbroken(layout), random.Random(seed), signal.Signals[fault]
    config = replace(whole, out=str(tmp_path / "run"), timeout=TIMEOUT)
    if victim == "rank":
        struck, outcome = fail_a_rank(rng, config, moment, number)
    else:
        struck, outcome = fail_the_launcher(rng, config, moment, number, tmp_path)
    # For --junit-xml. A loaded machine would fail any assertion about it.
    record_property("seconds_to_end", round(time.monotonic() - struck, 1))
    record_property("outcome", outcome)
    assert train(replace(config, timeout=whole.timeout)) == 0
    assert "Falling back" not in log(config)
    assert_same_run(config, whole)


def _stall_when_done(job):
    if dist.get_rank() == 1:
        dist.destroy_process_group = lambda: os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.thorough
def test_a_rank_that_stalls_after_its_last_collective_is_named(settings):
    with pytest.raises(RankError, match="No answer from rank 1, which stalled after the others had finished"):
        prepare_job(settings(nproc=2, timeout=10.0)).launch(_stall_when_done)


def test_a_rank_that_stalls_at_start_up_is_named(settings):
    config = settings(nproc=2, timeout=5.0, steps=100_000)
    with running(config) as (future, ranks):
        send(ranks[1:], signal.SIGSTOP)
        with pytest.raises(GradloomError, match=r"^No answer from rank 1:"):
            future.result()


@slow
def test_a_stopped_launcher_does_not_hold_up_a_background_save(unbroken, tmp_path):
    config = replace(unbroken("five"), out=str(tmp_path / "run"), steps=100_000, save_interval=30)
    with command(config, tmp_path) as process:
        assert until(lambda: steps_logged(config), lambda: process.poll() is None), process.output.read_text()
        send([process.pid], signal.SIGSTOP)
        later = f"step_{steps_logged(config):07}"
        assert until(lambda: any(name > later for name in checkpoints(config)))

"""Runs that are killed, stalled, signalled and restarted."""

import random
import signal
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist

from gradloom.core.errors import GradloomError, RankError
from gradloom.train.config import TrainConfig
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from tests.train.support import (
    assert_same_run,
    checkpoints,
    column,
    command,
    descendants,
    in_session,
    log,
    running,
    send,
    steps_logged,
    until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
slow = pytest.mark.slow
ENDLESS = {"steps": 100_000, "schedule": "constant", "warmup_steps": 2}


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    config = TrainConfig(
        model=str(files / "dropout.json"),
        data=(str(files / "text.jsonl"),),
        cache_dir=str(files / "cache"),
        out=str(tmp_path_factory.mktemp("unbroken")),
        device="cpu",
        nproc=2,
        zero=3,
        steps=12,
        seq_len=16,
        global_batch_size=4,
        lr=1e-2,
        save_interval=2,
        keep_checkpoints=1,
        sample_tokens=0,
        timeout=15.0,
    )
    assert train(config) == 0
    return config


def moment(rng, config, kind):
    """A condition that comes true while training, inside a save, as a checkpoint appears, or inside the export."""
    out, step = Path(config.out), rng.randrange(2, config.steps + 1, 2)
    name = f"step_{step:07}"
    return {
        "step": lambda: steps_logged(config) >= step - 1,
        "save": lambda: any(out.glob(f"checkpoints/*{name}*")),
        "writing": lambda: any(out.glob(f"checkpoints/*{name}*/rank*")),
        "published": lambda: any(found >= name for found in checkpoints(config)),
        "export": lambda: any(out.glob("*model*")),
    }[kind]


@pytest.mark.parametrize("seed", range(50))
@pytest.mark.tiers(thorough=2, slow=13)  # In 15 seeds, each moment meets each choice of ranks.
def test_a_kill_at_any_moment_loses_nothing(unbroken, tmp_path, seed):
    rng, config = random.Random(seed), replace(unbroken, out=str(tmp_path / "run"))
    reached = moment(rng, config, ["writing", "step", "export", "save", "published"][seed % 5])
    with running(config) as (future, ranks):
        until(reached, lambda: not future.done())
        time.sleep(rng.choice([0, rng.uniform(0, 0.02)]))
        send([ranks[1:], ranks, ranks[:1]][seed % 3], signal.SIGKILL)
        error = future.exception()
    # A kill inside the export can come too late for a rank that has nothing left to do.
    assert isinstance(error, GradloomError) or (error is None and steps_logged(config) == config.steps)
    assert train(config) == 0
    assert "Falling back" not in log(config)
    assert_same_run(config, unbroken)


def _fail_on_rank_one(job):
    if dist.get_rank() == 1:
        raise KeyError("the real cause")
    dist.barrier()


def test_the_failing_ranks_error_is_the_one_shown(settings):
    with pytest.raises(GradloomError, match=r"(?s)^Rank 1 failed.*_fail_on_rank_one.*KeyError: 'the real cause'$"):
        prepare_job(settings(nproc=2)).launch(_fail_on_rank_one)


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (signal.SIGKILL, "Rank 1 was killed by SIGKILL.*rank 0 waited for"),
        pytest.param(signal.SIGSTOP, "No answer from rank 1.*rank 0 waited for", marks=slow),
    ],
)
def test_a_dead_or_stalled_rank_is_named(settings, number, message):
    config = settings(nproc=2, timeout=10.0, **ENDLESS)
    with running(config) as (future, ranks):
        assert until(lambda: steps_logged(config) >= 2, lambda: not future.done())
        send(ranks[1:], number)
        with pytest.raises(RankError, match=message):
            future.result()
    assert not any(Path(f"/proc/{pid}").exists() for pid in ranks)


@pytest.mark.parametrize(
    ("number", "whole_group"),
    [
        (signal.SIGTERM, True),
        pytest.param(signal.SIGTERM, False, marks=slow),
        pytest.param(signal.SIGINT, True, marks=slow),
    ],
)
@pytest.mark.thorough
def test_a_signal_to_the_command_saves_and_leaves_no_process(settings, tmp_path, number, whole_group):
    config = settings(nproc=2, **ENDLESS)
    with command(config, tmp_path) as process:
        assert until(lambda: steps_logged(config) >= 2, lambda: process.poll() is None), process.output.read_text()
        send([-process.pid if whole_group else process.pid], number)
        assert process.wait(240) == 128 + number, process.output.read_text()
    assert in_session(process.pid) == []
    assert checkpoints(config) == [f"step_{steps_logged(config):07}"]
    assert "Traceback" not in process.output.read_text()


@slow
def test_ranks_die_with_a_killed_launcher_and_free_the_folder(settings, tmp_path):
    config = settings(nproc=2, save_interval=2, **ENDLESS)
    with command(config, tmp_path) as process:
        assert until(lambda: checkpoints(config), lambda: process.poll() is None), process.output.read_text()
        with pytest.raises(GradloomError, match="in use by another run"):
            train(config)
        process.kill()
    until(lambda: not in_session(process.pid))
    resumed = replace(config, steps=steps_logged(config) + 2)
    whole = replace(resumed, out=str(tmp_path / "whole"))
    assert train(resumed) == train(whole) == 0
    assert_same_run(resumed, whole)


def torchrun(nodes, nproc, port=0):
    flags = f"--nnodes={nodes} --nproc-per-node={nproc} --max-restarts=3 --rdzv-backend=c10d --rdzv-id=test"
    flags += f" --rdzv-endpoint=127.0.0.1:{port} --local-addr=127.0.0.1"
    flags += " --rdzv-conf=last_call_timeout=3,keep_alive_interval=2,keep_alive_max_attempt=5"
    return ["-m", "torch.distributed.run", *flags.split()]


@slow
def test_torchrun_restarts_go_on_by_themselves(unbroken, tmp_path):
    config = replace(unbroken, out=str(tmp_path / "run"), nproc=None, steps=60)
    with command(config, tmp_path, *torchrun(1, 2)) as agent:
        assert until(lambda: checkpoints(config), lambda: agent.poll() is None), agent.output.read_text()
        send([max(descendants(agent.pid))], signal.SIGKILL)
        assert agent.wait(600) == 0, agent.output.read_text()
    whole = replace(config, out=str(tmp_path / "whole"), nproc=2)
    assert "Resuming" in log(config) and train(whole) == 0
    assert_same_run(config, whole)


@slow
def test_two_nodes_lose_one_and_the_other_goes_on_alone(settings, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    config = settings(nproc=None, zero=3, steps=300, lr=1e-4, save_interval=10, timeout=20.0)
    with command(config, tmp_path, *torchrun("1:2", 1, port), name="first") as first:
        until(listening)
        with command(config, tmp_path, *torchrun("1:2", 1, port), name="second") as second:
            both = until(lambda: checkpoints(config) and "Ranks: 2 x" in log(config), lambda: first.poll() is None)
            assert both, first.output.read_text()
            until(lambda: "Saved" in log(config).partition("Ranks: 2 x")[2])
            send([*descendants(second.pid), second.pid], signal.SIGKILL)
        assert first.wait(600) == 0, first.output.read_text()
    afterwards = log(config).partition("Ranks: 2 x")[2]
    assert "Ranks: 1 x" in afterwards and "Resuming" in afterwards
    whole = replace(config, out=str(tmp_path / "whole"), nproc=1)
    assert train(whole) == 0
    for key in ("step", "loss"):
        assert column(config, key) == pytest.approx(column(whole, key), rel=1e-4)

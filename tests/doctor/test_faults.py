"""Each planted fault is found and named, and hides no later check."""

import signal
import socket
import time
from contextlib import suppress
from os import kill
from pathlib import Path

import pytest

from gradloom.doctor.config import DoctorConfig
from gradloom.doctor.run import examine
from tests.doctor import planted
from tests.doctor.support import PLANTED, TORCHRUN, alive, begin, command, read, statuses, until


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    out = tmp_path_factory.mktemp("doctor") / "report.json"
    config = DoctorConfig(device="cpu", out=out, exclude=("long-hang", "lose-node"), time_limit=900)
    assert not examine(config, time.monotonic(), planted.plan)
    assert read(out)["ok"] is False
    return read(out)["checks"]


@pytest.mark.parametrize(
    ("name", "status", "says"),
    [
        ("wrong-gradient", "failed", "in step 1, model.layers.1.mlp.down_proj.weight (wgrad) differs"),
        ("wrong-bf16", "failed", "in step 1, model.layers.1.mlp.down_proj.weight (wgrad) differs"),
        ("right-bf16", "passed", "of its tolerance"),
        ("wrong-update", "failed", "in step 1, model.layers.0.input_layernorm.weight/update (updated weight)"),
        ("wrong-link", "failed", "rank 1: it delivered wrong values"),
        ("slow-rank", "failed", f"rank 1: slow, on {socket.gethostname()}"),
        ("slow-moment", "passed", "TFLOP/s"),
        ("replayed", "passed", "of its tolerance"),
        ("not-replayed", "failed", "did not replay a graph"),
        ("hang", "timed_out", "rank 1: still running in sleep_for_ever (planted.py:"),
        ("die", "failed", "rank 1: its worker was killed by SIGKILL"),
        ("throw", "failed", "rank 1: RuntimeError: CUDA error: an illegal memory access was encountered;"),
        ("last", "passed", ""),
        ("exit", "passed", "cleanly"),
    ],
)
@pytest.mark.thorough
def test_verdict(checks, name, status, says):
    assert checks[name]["status"] == status
    assert says in checks[name]["detail"]


@pytest.mark.thorough
def test_the_report_has_the_evidence(checks):
    assert checks["slow-rank"]["values"]["slow_ranks"] == [1]
    assert [failure["rank"] for failure in checks["slow-rank"]["failures"]] == [1]
    assert "in all_gather_object" in checks["hang"]["failures"][0]["log"]
    assert "Traceback" in checks["throw"]["failures"][0]["log"]
    assert checks["not-replayed"]["warnings"] == ["cuda_graph=True needs a GPU. Steps run without graphs."]


@pytest.mark.thorough
def test_workers_are_replaced_only_when_they_may_be_out_of_step(checks):
    first, *later = (checks[n]["values"]["pids"] for n in ("first", "after-wrong", "after-hang", "after-die", "last"))
    assert first == later[0]
    everyone = {pid for pids in later for pid in pids}
    assert len(everyone) == 8 and not any(map(alive, everyone))


def test_what_does_not_fit_is_not_run(tmp_path):
    config = DoctorConfig(device="cpu", out=tmp_path / "report.json", include=("long-hang", "last"), time_limit=4)
    assert not examine(config, time.monotonic(), planted.plan)
    checks = read(config.out)["checks"]
    for name in ("long-hang", "last"):
        assert checks[name]["status"] == "not_run" and "--time-limit" in checks[name]["detail"]


@pytest.mark.thorough
def test_under_torchrun(tmp_path):
    names = ["wrong-link", "hang", "die", "last"]
    code, output, report = command(tmp_path / "report.json", *TORCHRUN, *PLANTED, "--device=cpu", "--include", *names)
    assert code == 1 and output.count("NOT all is well") == 1
    assert [statuses(report)[name] for name in [*names, "exit"]] == ["failed", "timed_out", "failed", *["passed"] * 2]
    assert report["checks"]["die"]["detail"].startswith("rank 1: its worker was killed")
    assert [rank["rank"] for rank in report["ranks"] if rank["versions"]["torch"]] == [0, 1]


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)], ids=str)
@pytest.mark.thorough
def test_a_stopped_run_leaves_a_report_and_no_worker(tmp_path, number):
    out = tmp_path / "report.json"
    with begin(out, *PLANTED, "--device=cpu", "--include", "first", "long-hang", "last") as process:
        try:
            assert until(lambda: out.exists() and statuses(read(out))["first"] == "passed")
        finally:
            process.send_signal(number)
            process.communicate()
    report = read(out)
    assert process.returncode == (130 if number == signal.SIGINT else -number) and not report["ok"]
    assert statuses(report)["long-hang"] == statuses(report)["last"] == "not_run"
    assert until(lambda: not any(map(alive, report["checks"]["first"]["values"]["pids"])), 30)


@pytest.mark.slow
def test_two_nodes_of_which_one_freezes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    flags = [*PLANTED, "--device=cpu", "--include", "right-bf16", "die", "after-die", "lose-node", "last"]
    outs = [tmp_path / f"{node}.json" for node in range(2)]
    first, second = (begin(out, *launcher, f"--node-rank={node}", *flags) for node, out in enumerate(outs))
    with first, second:
        output = first.communicate()[0]
        with suppress(OSError):
            for child in Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text().split():
                kill(int(child), signal.SIGCONT)
        second.communicate()
    report = read(outs[0])
    assert first.returncode == second.returncode == 1 and not outs[1].exists(), output
    assert list(statuses(report).values())[2:] == ["passed", "failed", "passed", "failed", "not_run", "not_run"]
    assert report["checks"]["lose-node"]["detail"] == "rank 1: no answer from its node"

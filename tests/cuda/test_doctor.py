"""Every check of `gradloom doctor` runs to its end on CUDA ranks. The device reads as zeros, which it must notice."""

import pytest

from tests.doctor.support import DOCTOR, PATIENT, PLANTED, command, statuses

# all-fast-paths compiles too, and these layouts run the same code in fp32 as in bf16.
SAME_IN_FP32 = ["zero[012]", "replicas", "weight-shards", "tp*", "cp", "pp", "merge-gemms", "kernels", "cuda-graph"]
WITHOUT_REPEATS = ["--exclude", "compile", "kernel-fla-*", *(f"{name}/fp32" for name in SAME_IN_FP32)]


@pytest.mark.parametrize("chosen", [WITHOUT_REPEATS, pytest.param([], marks=pytest.mark.slow)], ids=["once", "all"])
def test_every_check_runs_through(tmp_path, chosen):
    code, output, report = command(tmp_path / "report.json", *DOCTOR, *PATIENT, "--nproc=2", *chosen)
    checks = report["checks"]
    assert code == 1 and [rank["device"] for rank in report["ranks"]] == ["cuda:0", "cuda:1"], output
    # A worker in which the driver has found a fault exits with 70.
    assert checks["exit"]["status"] == "passed", output
    for name, check in checks.items():
        assert not any("Traceback" in failure["log"] for failure in check["failures"]), check
        if name.startswith(("tp-zero3", "attention-flash4")):
            assert check["status"] == "skipped"
        elif name not in ("start", "connect", "exit") and not name.startswith("kernel-"):
            # Ranks are named only if they differ, raise, die or hang.
            assert check["status"] == "failed" and not check["detail"].startswith("rank"), check
            assert check["values"].get("replays", 0) == 2 * name.startswith(("cuda-graph", "all-fast-paths"))
        else:
            assert check["status"] in ("passed", "failed") and not check["detail"].startswith("rank"), check


def test_a_worker_on_one_gpu_is_replaced(tmp_path):
    code, output, report = command(tmp_path / "report.json", *PLANTED, "--nproc=1", "--include", "hang", "last")
    assert code == 1 and report["device"] == "cuda"
    assert list(statuses(report).values()) == ["passed", "passed", "timed_out", "passed", "passed"], output

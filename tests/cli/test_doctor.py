"""The command on a healthy machine, its flags, and what it chooses to run."""

import subprocess
import sys

import pytest
import torch

from gradloom.cli.main import main
from gradloom.doctor.checks import all_checks
from gradloom.doctor.speed import slow_ranks
from tests.doctor.support import DOCTOR, PATIENT, TORCHRUN, command, statuses


@pytest.mark.thorough
def test_two_cpu_ranks(tmp_path):
    out = tmp_path / "new" / "report.json"
    code, output, report = command(out, *DOCTOR, *PATIENT, "--device=cpu", "--exclude", "compile")
    assert code == 0 and report["ok"] and "All is well" in output, output
    assert (report["format_version"], report["device"], report["world_size"]) == (1, "cpu", 2)
    assert [rank["versions"]["torch"] for rank in report["ranks"]] == [torch.__version__] * 2
    checks = report["checks"]
    for name, check in checks.items():
        skipped = name.endswith("bf16") or name.startswith(("kernel", "cuda-graph", "fp8", "tp-zero3"))
        assert check["status"] == ("skipped" if skipped else "passed") and name in output
        assert check["detail"].startswith("needs") == skipped
    assert 0 < checks["tp-sequence-overlap/fp32"]["values"]["error"] <= 1
    assert checks["all-gather"]["values"]["bus_gb_per_second"] > 0
    assert len(checks["gemm"]["values"]["tflops"]) == len(checks["step-speed"]["values"]["tokens_per_second"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "passed", "skipped"),
    [
        ([*TORCHRUN, *DOCTOR], "compile/fp32", "tp-zero3/fp32"),
        ([*DOCTOR, "--nproc=1", "--exclude", "compile"], "step-speed", "all-reduce"),
        ([*DOCTOR, "--nproc=3", "--exclude", "compile"], "tp-sequence/fp32", "tp-zero3/fp32"),
        ([*DOCTOR, "--nproc=4", "--exclude", "compile"], "tp-zero3/fp32", "kernels/fp32"),
    ],
    ids=["torchrun", "one", "three", "four"],
)
def test_other_jobs(tmp_path, args, passed, skipped):
    code, output, report = command(tmp_path / "report.json", *args, *PATIENT, "--device=cpu")
    assert code == 0, output
    assert (statuses(report)[passed], statuses(report)[skipped]) == ("passed", "skipped")


@pytest.mark.gpu
def test_gpus(tmp_path):
    names = ["gemm", "all-*", "reduce-scatter", "zero3", "tp-sequence-overlap/bf16", "step-speed", "kernel-*/bf16"]
    nproc = min(2, torch.cuda.device_count())
    code, output, report = command(tmp_path / "report.json", *DOCTOR, *PATIENT, f"--nproc={nproc}", "--include", *names)
    assert code == 0 and report["device"] == "cuda", output
    assert report["checks"]["zero3/fp32"]["status"] == report["checks"]["all-fast-paths/bf16"]["status"] == "passed"


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--nproc=0"], "--nproc must be a positive number"),
        (["--time-limit=nan"], "--time-limit must be a positive number"),
        (["--check-time-limit=-1"], "--check-time-limit must be a positive number"),
        (["--include", "zero4"], "--include zero4 matches no check. They are gemm, "),
        (["--include", "zero3", "--exclude", "zero*"], "leaves no check"),
        (["--device=cuda", "--nproc=1000"], "PyTorch sees"),
        (["--out=."], "is not a regular file"),
        (["--out=file/report.json"], "can't be written"),
    ],
)
def test_bad_usage(flags, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["doctor", *flags]) == 2
    assert says in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_help_does_not_import_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", *DOCTOR, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "--check-time-limit" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tyro" in imported and "torch" not in imported


def layouts(size, per_node):
    jobs = {check.name: getattr(check.job, "keywords", {}) for check in all_checks(size, per_node) if not check.skip}
    return {name: keywords["layout"] for name, keywords in jobs.items() if "layout" in keywords}


def test_every_layout_fits_its_job():
    for per_node in range(1, 17):
        for nodes in (1, 2, 3, 11, 64):
            for layout in layouts(nodes * per_node, per_node).values():
                assert layout.data_shards(nodes * per_node) >= 1 and layout.tp <= 8
    cluster = layouts(32, 8)
    assert (cluster["tp/bf16"].tp, cluster["replicas/bf16"].replicas) == (8, 4)


@pytest.mark.parametrize(
    ("rates", "slow"),
    [
        ([600], []),
        ([610, 655, 590, 640], []),
        ([600, 400], [1]),
        ([400] * 8 + [600] * 8, list(range(8))),
        ([600] * 7 + [800], []),
    ],
)
def test_slow_ranks(rates, slow):
    assert slow_ranks(rates, 0.8) == slow

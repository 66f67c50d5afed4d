"""The overlap benchmark runs, simulated and on real ranks. Its timings are not judged here."""

import subprocess
import sys
from pathlib import Path

import pytest

TINY = ["-m", "benchmarks.tp_overlap", "--tokens=16", "--hidden=8", "--inner=16", "--rounds=1"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["simulated", "real"])
def test_runs_and_says_whether_it_is_simulated(launcher):
    command = [sys.executable, *launcher, *TINY]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Overlap()" in done.stdout
    assert ("SIMULATED" in done.stdout, "PyTorch's" in done.stdout) == (not launcher, bool(launcher))

"""The command's flags. Imports no torch, so that `--help` is quick."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gradloom.core.errors import UsageError, flag


@dataclass(frozen=True, kw_only=True)
class DoctorConfig:
    """Check each layout and fast path against plain PyTorch, measure links, GEMMs and a step beside FSDP2, and write a
    JSON report. Needs no model, data or network. For several nodes, run it under torchrun. Exit codes: 0 all is well,
    1 a check failed or was not run, 2 bad usage."""

    nproc: int | None = None
    """Local ranks to start, unless under torchrun. Default: one a GPU, or 2 on a CPU. Ranks share GPUs if there are too
    few, which checks values but not speed."""
    device: Literal["cpu", "cuda"] | None = None
    """Default: cuda if there is a GPU."""
    out: Path = Path("gradloom-doctor.json")
    """The report, which rank 0 writes. An earlier one is replaced."""
    include: tuple[str, ...] = ()
    """Only the checks whose name, with or without its dtype, matches one of these globs, such as zero3 'tp*/bf16'."""
    exclude: tuple[str, ...] = ()
    """Leave out the checks that match one of these globs."""
    time_limit: float = 300.0
    """Seconds for the whole run. Checks that no longer fit are reported as not run."""
    check_time_limit: float | None = None
    """Seconds for each check. Default: 45, or 120 for one that compiles."""

    def check(self) -> None:
        for name in ("nproc", "time_limit", "check_time_limit"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"{flag(name)} must be a positive number, not {value}.")

"""The benchmark's flags."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeVar

import tyro

T = TypeVar("T")
Suite = Literal[
    *("cpu", "trainer", "overhead", "memory", "save", "packed", "mixture", "pipeline"),
    *("trl", "dpo-trainer", "images", "skipping", "fp8-loss", "muon-loss", "plan-speed"),
    *("135m", "135m-fake8", "1b", "1b-fake8", "1b-packed", "1b-packed-fake8", "attention", "fp8", "curve"),
    *("1b-skipping", "skipping-modelled", "qlora", "qlora-modelled", "qlora-memory"),
    *("fit-limits", "fit-unaided", "fit-cost", "plan-time"),
    *("calibration", "1b-modelled", "idle", "host", "dpo", "packed-gpu", "context", "experts", "stages"),
    *("fp8-modelled", "muon", "stream", "plan-memory", "hybrid-blocks", "hybrid-context"),
]
MODELLED_SUITES = (
    *("calibration", "1b-modelled", "idle", "host", "dpo", "packed-gpu", "context", "experts", "stages"),
    *("fp8-modelled", "muon", "stream", "plan-memory", "skipping-modelled", "qlora-modelled", "qlora-memory"),
    *("hybrid-blocks", "hybrid-context", "fit-limits", "fit-unaided"),
)
CPU_SUITES = (
    *("cpu", "trainer", "overhead", "memory", "save", "packed", "mixture", "pipeline"),
    *("trl", "dpo-trainer", "images", "skipping", "fp8-loss", "muon-loss", "plan-speed", "plan-time"),
)
GPU_SUITES = (
    *("135m", "135m-fake8", "1b", "1b-fake8", "1b-packed", "1b-skipping"),
    *("attention", "fp8", "qlora", "fit-cost", "curve"),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Runs gradloom and its peers in turns, and prints their ratios. Needs no downloads."""

    suites: tyro.conf.Positional[tuple[Suite, ...]] = ()
    """By default, the modelled suites on the null driver, the GPU suites on a GPU, and else the CPU suites."""
    only: tuple[str, ...] = ()
    """Run only the rows whose names match one of these patterns, such as 'gradloom*' 'FSDP2 + compile'."""
    steps: int = 7
    """Timed steps of each row."""
    warmup: int = 3
    """Steps before those."""
    rounds: int = 1
    """On a GPU each row runs in a process of its own. This many times, in turns."""
    nproc: int = 1
    """GPUs for the 135m and 1b suites."""
    layers: int | None = None
    """Blocks in each model, in place of its own number."""
    tiny: bool = False
    """A dry run of every code path at a tiny size, on a CPU if there is no GPU. Its numbers mean nothing."""
    scratch: Path | None = None
    """A folder on the disk that checkpoints go to. By default, the system's temporary folder."""
    json: Path | None = None
    """Also write the results to this file."""

    def __post_init__(self) -> None:
        if min(self.steps, self.warmup, self.rounds, self.nproc) < 1:
            raise ValueError("--steps, --warmup, --rounds and --nproc must be at least 1.")

    def choose(self, rows: dict[str, T]) -> dict[str, T]:
        return {name: row for name, row in rows.items() if any(fnmatchcase(name, p) for p in self.only or ["*"])}

"""Watching for trouble during a run: a gradient norm that jumps, and a rank that is steadily slower than the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

import gradloom

WINDOW = 16
_LEAST_KNOWN = 8
_STEPS_BETWEEN_ON_A_GPU = 16
_IN_A_ROW = 8
_SLOWER = 1.2
_LEAST_SECONDS = 0.005


class Spikes:
    """Compares each gradient norm with the median of the last few, without leaving the device.

    The norms of skipped steps count too, so after a lasting rise the steps go on within half a window.
    """

    def __init__(self, factor: float, recent: Sequence[float | None], device: torch.device) -> None:
        norms = [math.nan] * WINDOW + [math.nan if norm is None else norm for norm in recent]
        self._factor = factor
        self._recent = torch.tensor(norms[-WINDOW:], dtype=torch.float64).to(device)

    def is_spike(self, norm: Tensor) -> Tensor:
        known = self._recent.isfinite().sum()
        ordered = self._recent.sort().values  # NaN comes last.
        median = ordered.gather(0, (known - 1).clamp(min=0).div(2, rounding_mode="floor")[None])[0]
        self._recent = torch.cat([self._recent[1:], torch.where(norm.isfinite(), norm.double(), math.nan)[None]])
        return (known >= _LEAST_KNOWN) & (median > 0) & norm.isfinite() & (norm > self._factor * median)


class _StageTimes(NamedTuple):
    """The working times of some ranks of one pipeline stage."""

    longest: float
    slowest: int
    total: float
    ranks: int


def _merge(a: dict[int, _StageTimes], b: dict[int, _StageTimes]) -> dict[int, _StageTimes]:
    merged = a | b
    for stage in a.keys() & b.keys():
        slower = max(a[stage], b[stage])
        merged[stage] = slower._replace(total=a[stage].total + b[stage].total, ranks=a[stage].ranks + b[stage].ranks)
    return merged


class Stragglers:
    """Finds a rank that is steadily slower than the others of its pipeline stage.

    All ranks take as long for a step, since they wait for each other. What counts is the time that each doesn't wait.
    """

    def __init__(self, engine: gradloom.Engine) -> None:
        self._engine = engine
        self._every = _STEPS_BETWEEN_ON_A_GPU if engine.device.type == "cuda" else 1
        self._applies = engine.world_size > engine.layout.pp
        self._sample: Callable[[], float] | None = None
        self._streaks: dict[int, int] = {}
        self._named: set[int] = set()

    def _is_due(self, step: int) -> bool:
        return self._applies and step % self._every == 0

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        if not self._is_due(step):
            yield
            return
        with self._engine.working_time() as self._sample:
            yield

    def warnings(self, step: int) -> list[str]:
        """Compares the ranks' last timed step, which on a GPU is long over. All ranks call this before each step."""
        if not self._is_due(step) or self._sample is None:
            return []
        engine = self._engine
        seconds = self._sample()
        mine = {engine.pipeline.stage if engine.pipeline else 0: _StageTimes(seconds, engine.rank, seconds, 1)}
        slow = {}
        for work in engine.all_reduce_object(mine, _merge, f"the ranks' times before step {step}").values():
            usual = (work.total - work.longest) / (work.ranks - 1)
            if work.longest > max(_SLOWER * usual, usual + _LEAST_SECONDS):
                slow[work.slowest] = work.longest, usual
        self._streaks = {rank: self._streaks.get(rank, 0) + 1 for rank in slow}
        new = {rank for rank, streak in self._streaks.items() if streak >= _IN_A_ROW} - self._named
        self._named |= new
        return [
            f"Warning: rank {rank} is steadily slower than the rest, which wait for it. It works {slow[rank][0]:.3g} s "
            f"in a step, and they {slow[rank][1]:.3g} s."
            for rank in sorted(new)
        ]

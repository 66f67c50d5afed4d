"""Watching for trouble during a run: a gradient norm that jumps, and a rank that is steadily slower than the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

import gradloom

WINDOW, _LEAST_KNOWN = 16, 8
_STEPS_BETWEEN_ON_A_GPU = 16
_IN_A_ROW = 8
_SLOWER, _LEAST_SECONDS = 1.2, 0.005


class Spikes:
    """Skipped steps' norms count too, so after a lasting rise the steps go on within half a window."""

    def __init__(self, factor: float, recent: Sequence[float | None], device: torch.device) -> None:
        norms = [*[None] * WINDOW, *recent][-WINDOW:]
        self._factor = factor
        self._recent = torch.tensor([math.nan if norm is None else norm for norm in norms], dtype=torch.float64).to(
            device
        )

    def is_spike(self, norm: Tensor) -> Tensor:
        known, ordered = self._recent.isfinite().sum(), self._recent.sort().values  # NaN comes last.
        median = ordered.gather(0, (known - 1).clamp(min=0).div(2, rounding_mode="floor")[None])[0]
        self._recent = torch.cat([self._recent[1:], torch.where(norm.isfinite(), norm.double(), math.nan)[None]])
        return (known >= _LEAST_KNOWN) & (median > 0) & norm.isfinite() & (norm > self._factor * median)


class _StageTimes(NamedTuple):
    """Of some ranks of one stage."""

    longest: float
    slowest: int
    total: float
    ranks: int


def _merge(a: dict[int, _StageTimes], b: dict[int, _StageTimes]) -> dict[int, _StageTimes]:
    both = ((stage, a[stage], b[stage]) for stage in a.keys() & b.keys())
    return a | b | {s: max(x, y)._replace(total=x.total + y.total, ranks=x.ranks + y.ranks) for s, x, y in both}


class Stragglers:
    def __init__(self, engine: gradloom.Engine) -> None:
        self._engine, self._every = engine, _STEPS_BETWEEN_ON_A_GPU if engine.device.type == "cuda" else 1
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

    def news(self, step: int) -> list[str]:
        """Before a step. Collective. On a GPU, the step that was timed is long over."""
        if not self._is_due(step) or self._sample is None:
            return []
        engine, seconds = self._engine, self._sample()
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

"""Finding a rank that is steadily slower than the rest.

All ranks take as long for a step, since they wait for each other. So what counts is the time that each does not wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradloom.core.clock import Mark
from gradloom.engine.engine import Engine

_STEPS_BETWEEN_ON_A_GPU = 16
_IN_A_ROW = 8
_SLOWER, _LEAST_SECONDS = 1.2, 0.005


class _Work(NamedTuple):
    """Of some ranks of one stage."""

    longest: float
    slowest: int
    total: float
    ranks: int


def _merge(a: dict[int, _Work], b: dict[int, _Work]) -> dict[int, _Work]:
    both = ((stage, a[stage], b[stage]) for stage in a.keys() & b.keys())
    return a | b | {s: max(x, y)._replace(total=x.total + y.total, ranks=x.ranks + y.ranks) for s, x, y in both}


class Stragglers:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._every = engine, _STEPS_BETWEEN_ON_A_GPU if engine.device.type == "cuda" else 1
        self._applies = engine.world_size > engine.layout.pp
        self._sample: list[tuple[Mark, Mark]] = []
        """A step, and then its waits."""
        self._streaks: dict[int, int] = {}
        self._named: set[int] = set()

    def _is_due(self, step: int) -> bool:
        return self._applies and step % self._every == 0 and not self._engine.fast.cuda_graph

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        if not self._is_due(step):
            yield
            return
        start = Mark(self._engine.device)
        with self._engine.mesh.watchdog.timing_waits() as waits:
            yield
        self._sample = [(start, Mark(self._engine.device)), *waits]

    def news(self, step: int) -> list[str]:
        """Before a step. Collective. On a GPU, the step that was timed is long over."""
        if not self._is_due(step) or not self._sample:
            return []
        engine, (whole, *waits) = self._engine, self._sample
        whole[1].wait()
        seconds = whole[1].seconds_since(whole[0]) - sum(end.seconds_since(start) for start, end in waits)
        mine = {engine.mesh.stage: _Work(seconds, engine.rank, seconds, 1)}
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

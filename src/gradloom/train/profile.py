"""`--profile`: each rank's trace of a few steady steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import profiler

import gradloom
from gradloom.core.clock import Mark
from gradloom.train.folder import RunFolder, writing
from gradloom.train.timeline import Bar, bars, draw_timeline, idle_share

_WARM_UP_STEPS = 4
"""Compiling, learning the order of the units and capturing a graph are over by then."""
_TRACED_STEPS = 3


class Profile:
    def __init__(
        self, config: Any, folder: RunFolder, engine: gradloom.Engine, done: int, say: Callable[[str], None]
    ) -> None:
        last = min(config.steps, done + _WARM_UP_STEPS + _TRACED_STEPS)
        self._steps = range(max(done, last - _TRACED_STEPS) + 1, last + 1) if config.profile else range(0)
        self._kinds = [profiler.ProfilerActivity.CPU] + [profiler.ProfilerActivity.CUDA] * (config.device == "cuda")
        self._file = folder.path / "profile" / f"rank_{engine.rank}.json"
        self._say, self._engine = say, engine
        self._running: Any = None

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if self._running is None:
            self._running = profiler.profile(activities=self._kinds, record_shapes=True, acc_events=True)
            self._running.start()
        pipeline, origin = self._engine.pipeline if self.has_written(step) else None, Mark(self._engine.device)
        if pipeline is not None:
            pipeline.timeline = []
        with profiler.record_function(f"step {step}"):
            yield
        if self.has_written(step):
            self.finish()
        if pipeline is not None and pipeline.timeline is not None:
            mine, pipeline.timeline = bars(pipeline.timeline, origin), None
            self._draw({pipeline.stage: mine}, f"Step {step}: {pipeline.plan}")

    def _draw(self, mine: dict[int, list[Bar]], title: str) -> None:
        """That of the first pipeline. The stages begin a step together, since the last one ended in a collective."""
        stages = list(self._engine.all_reduce_object(mine, lambda a, b: b | a, "the stages' timeline").items())
        if self._engine.rank == 0:
            rows = [found for _, found in sorted(stages)]
            draw_timeline(rows, title, picture := self._file.with_name("pipeline.png"))
            self._say(f"The stages idled for {idle_share(rows):.0%} of a step's passes. {picture} shows when.")

    def has_written(self, step: int) -> bool:
        return step in self._steps[-1:]

    def finish(self) -> None:
        if self._running is None:
            return
        self._running.stop()
        with writing(self._file):
            self._file.parent.mkdir(exist_ok=True)
            self._running.export_chrome_trace(str(self._file))
        self._running = None
        self._say(f"Wrote each rank's trace to {self._file.parent}. Perfetto and chrome://tracing open them.")

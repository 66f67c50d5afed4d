"""`--profile`: each rank's trace of a few steady steps, and the picture of when a pipeline's stages worked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import profiler

import gradloom
from gradloom.core.clock import Mark
from gradloom.pipeline.apply import Timed
from gradloom.pipeline.schedules import Action
from gradloom.train.folder import RunFolder, writing

_WARM_UP_STEPS = 4
"""Compiling, learning the order of the units and capturing a graph are over by then."""
_TRACED_STEPS = 3
_KINDS = {"F": ("forward", "#1f77b4"), "B": ("backward", "#2ca02c"), "W": ("weight gradients", "#ff7f0e")}


class Bar(NamedTuple):
    action: Action
    start: float
    end: float


class Profile:
    def __init__(
        self, config: Any, folder: RunFolder, engine: gradloom.Engine, done: int, say: Callable[[str], None]
    ) -> None:
        last = min(config.steps, done + _WARM_UP_STEPS + _TRACED_STEPS)
        self._steps = range(max(done, last - _TRACED_STEPS) + 1, last + 1) if config.profile else range(0)
        self._activities = [profiler.ProfilerActivity.CPU]
        if config.device == "cuda":
            self._activities.append(profiler.ProfilerActivity.CUDA)
        self._file = folder.path / "profile" / f"rank_{engine.rank}.json"
        self._say = say
        self._engine = engine
        self._running: Any = None

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if self._running is None:
            self._running = profiler.profile(activities=self._activities, record_shapes=True, acc_events=True)
            self._running.start()
        pipeline = self._engine.pipeline if self.has_written(step) else None
        origin = Mark(self._engine.device)
        if pipeline is not None:
            pipeline.timeline = []
        with profiler.record_function(f"step {step}"):
            yield
        if self.has_written(step):
            self.finish()
        if pipeline is not None and pipeline.timeline is not None:
            mine = bars(pipeline.timeline, origin)
            pipeline.timeline = None
            self._draw({pipeline.stage: mine}, f"Step {step}: {pipeline.plan}")

    def _draw(self, mine: dict[int, list[Bar]], title: str) -> None:
        """Draws the first pipeline. Its stages begin a step together, since the last one ended in a collective."""
        stages = list(self._engine.all_reduce_object(mine, lambda a, b: b | a, "the stages' timeline").items())
        if self._engine.rank == 0:
            rows = [stage_bars for _, stage_bars in sorted(stages)]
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


def bars(timeline: list[Timed], origin: Mark) -> list[Bar]:
    """The actions with their times in seconds since `origin`. Waits for the device."""
    for timed in timeline[-1:]:
        timed.end.wait()
    return [Bar(action, start.seconds_since(origin), end.seconds_since(origin)) for action, start, end in timeline]


def idle_share(stages: list[list[Bar]]) -> float:
    every = [bar for stage in stages for bar in stage]
    length = max(bar.end for bar in every) - min(bar.start for bar in every)
    return 1 - sum(bar.end - bar.start for bar in every) / (length * len(stages))


def draw_timeline(stages: list[list[Bar]], title: str, picture: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(13, 1.4 + 0.45 * len(stages)), dpi=110, layout="constrained")
    axes = figure.subplots()
    length = max(bar.end for stage in stages for bar in stage)
    for row, stage in enumerate(stages):
        first = min(bar.action.chunk for bar in stage)
        for action, start, end in stage:
            colour = _KINDS[action.kind][1]
            alpha = 1.0 if action.chunk == first else 0.55
            axes.barh(
                row, 1e3 * (end - start), left=1e3 * start, edgecolor="white", linewidth=0.5, color=colour, alpha=alpha
            )
            if end - start > length / 100:
                axes.text(500 * (start + end), row, str(action.microbatch), ha="center", va="center", fontsize=7)
    kinds = {bar.action.kind for stage in stages for bar in stage}
    handles = [Patch(color=colour, label=label) for kind, (label, colour) in _KINDS.items() if kind in kinds]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles), frameon=False)
    axes.set_yticks(range(len(stages)), [f"stage {row}" for row in range(len(stages))])
    axes.set_xlabel("ms. Numbers are micro-batches, and a stage's later chunks are paler.")
    axes.set_title(title, loc="left")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with writing(picture):
        figure.savefig(picture, format="png")

"""The picture of a pipeline's step: when each stage ran each action."""

from pathlib import Path
from typing import NamedTuple

from gradloom.core.clock import Mark
from gradloom.pipeline.apply import Timed
from gradloom.pipeline.schedules import Action
from gradloom.train.folder import writing

_KINDS = {"F": ("forward", "#1f77b4"), "B": ("backward", "#2ca02c"), "W": ("weight gradients", "#ff7f0e")}


class Bar(NamedTuple):
    action: Action
    start: float
    end: float


def bars(timeline: list[Timed], origin: Mark) -> list[Bar]:
    """In seconds. Waits for the device."""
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
    axes, length = figure.subplots(), max(bar.end for stage in stages for bar in stage)
    for row, stage in enumerate(stages):
        first = min(bar.action.chunk for bar in stage)
        for action, start, end in stage:
            colour, alpha = _KINDS[action.kind][1], 1.0 if action.chunk == first else 0.55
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

"""What a pipeline's stage has of a model, and what its schedule costs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from gradloom.pipeline.schedules import PipelineSchedule
from gradloom.pipeline.stages import PipelinePlan


@dataclass(frozen=True)
class Stage:
    """Without a pipeline, the one stage has everything."""

    number: int = 0
    schedule: PipelineSchedule | None = None
    shares: tuple[float, ...] = (1.0,)
    """Each chunk's, of the blocks."""

    @classmethod
    def telling(cls, plan: PipelinePlan | None) -> list["Stage"]:
        """The stages among which are the fullest and the slowest. Of two like ones, the earlier holds more."""
        if plan is None:
            return [cls()]
        shares = tuple((end - start) / plan.blocks for start, end in pairwise([0, *plan.split_points, plan.blocks]))
        found: dict[tuple[object, ...], Stage] = {}
        for stage in (cls(number, plan.schedule, shares) for number in range(plan.schedule.stages)):
            found.setdefault((stage.number == 0, stage.has_head, round(stage.share * plan.blocks)), stage)
        return list(found.values())

    @cached_property
    def _chunks(self) -> list[int]:
        return self.schedule.chunks_of(self.number) if self.schedule else [0]

    @cached_property
    def share(self) -> float:
        return sum(self.shares[chunk] for chunk in self._chunks)

    @property
    def has_head(self) -> bool:
        return len(self.shares) - 1 in self._chunks

    @cached_property
    def sends(self) -> int:
        """Hidden states, and their gradients, for each micro-batch."""
        schedule, near = self.schedule, (chunk + step for chunk in self._chunks for step in (-1, 1))
        return sum(0 <= c < schedule.chunks and schedule.stage_of(c) != self.number for c in near) if schedule else 0

    def held(self, microbatches: int) -> float:
        """The most activations at one time, in those of the whole model for one micro-batch."""
        return _held(self, min(microbatches, 4 * self.schedule.stages)) if self.schedule else 1.0

    def length(self, microbatches: int) -> float:
        """Of a step, in one stage's work for a micro-batch."""
        if self.schedule is None:
            return microbatches
        few = min(microbatches, 4 * self.schedule.stages)  # More don't change the bubble.
        return _length(self.schedule, few) + microbatches - few


@lru_cache(maxsize=4096)
def _held(stage: Stage, microbatches: int) -> float:
    assert stage.schedule is not None
    signs = {"F": 1, "B": 0 if stage.schedule.defers else -1, "W": -1}
    actions = stage.schedule.table(microbatches)[stage.number]
    return max(accumulate(signs[action.kind] * stage.shares[action.chunk] for action in actions))


@lru_cache(maxsize=1024)
def _length(schedule: PipelineSchedule, microbatches: int) -> float:
    spans = schedule.timeline(schedule.table(microbatches)).values()
    busy = sum(span.end - span.start for span in spans) / (schedule.stages * microbatches)
    return max(span.end for span in spans) / busy

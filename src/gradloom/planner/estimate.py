"""One layout's memory, traffic and time.

`state` gets a rank's buffers from the engine's placement, `trace` its activations from the model's own forward, `model`
its part under tensor, context and expert parallelism, and `timing` turns those into seconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, product
from typing import Any

from gradloom.core.axes import Grid
from gradloom.core.config import Layout
from gradloom.pipeline import stages as pipeline
from gradloom.pipeline.schedules import PipelineSchedule
from gradloom.planner.config import PlanConfig, Recompute
from gradloom.planner.model import RankModel
from gradloom.planner.search import micro_batch_sizes, recompute_modes
from gradloom.planner.state import Gathering, RankBuffers, Traffic, sent
from gradloom.planner.timing import Machine, RankWork
from gradloom.planner.tower import TowerEstimate
from gradloom.sharding.placement import WINDOW_ELEMENTS, default_bucket_mib
from gradloom.train.build import DTYPES

_TEMPORARIES = 3  # Backward holds about this many gradients of a block's largest activation.
_WINDOWS = 3  # Of offloaded state: one comes, one is updated and one leaves.
_STATE_BYTES = 12  # A master and two moments.


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One rank's figures, in bytes, for a layout with one micro-batch size and way to recompute."""

    layout: Layout
    pp_schedule: str
    micro_batch_size: int
    recompute: Recompute
    memory: dict[str, int]
    host_memory: int
    """The bytes that are offloaded."""
    sent_by_axes: dict[str, int]
    sent_by_link: dict[str, int]
    step_seconds: float
    fits: bool

    @property
    def total_memory(self) -> int:
        return sum(self.memory.values())


@dataclass(frozen=True)
class PipelineStage:
    """A stage's part of a model, and its schedule's cost. Without a pipeline, the one has everything."""

    number: int = 0
    schedule: PipelineSchedule | None = None
    shares: tuple[float, ...] = (1.0,)
    """Each chunk's share of the blocks."""

    @classmethod
    def worst_candidates(cls, plan: pipeline.PipelinePlan | None) -> list["PipelineStage"]:
        """The stages among which are the fullest and the slowest. Of two like ones, the earlier holds more."""
        if plan is None:
            return [cls()]
        shares = tuple((end - start) / plan.blocks for start, end in pairwise([0, *plan.split_points, plan.blocks]))
        distinct: dict[tuple[object, ...], PipelineStage] = {}
        for stage in (cls(number, plan.schedule, shares) for number in range(plan.schedule.stages)):
            distinct.setdefault((stage.number == 0, stage.has_head, round(stage.share * plan.blocks)), stage)
        return list(distinct.values())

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
        """How many hidden states and gradients of them this stage sends for each micro-batch."""
        schedule = self.schedule
        near = (chunk + step for chunk in self._chunks for step in (-1, 1))
        return sum(0 <= c < schedule.chunks and schedule.stage_of(c) != self.number for c in near) if schedule else 0

    def held(self, microbatches: int) -> float:
        """The peak of this stage's activations, in units of the full model's for one micro-batch."""
        return _held(self, min(microbatches, 4 * self.schedule.stages)) if self.schedule else 1.0

    def length(self, microbatches: int) -> float:
        """The length of a step with its bubble, in units of one stage's work for a micro-batch."""
        if self.schedule is None:
            return microbatches
        few = min(microbatches, 4 * self.schedule.stages)  # More don't change the bubble.
        return _length(self.schedule, few) + microbatches - few


@lru_cache(maxsize=4096)
def _held(stage: PipelineStage, microbatches: int) -> float:
    assert stage.schedule is not None
    signs = {"F": 1, "B": 0 if stage.schedule.defers else -1, "W": -1}
    actions = stage.schedule.table(microbatches)[stage.number]
    return max(accumulate(signs[action.kind] * stage.shares[action.chunk] for action in actions))


@lru_cache(maxsize=1024)
def _length(schedule: PipelineSchedule, microbatches: int) -> float:
    spans = schedule.timeline(schedule.table(microbatches)).values()
    busy = sum(span.end - span.start for span in spans) / (schedule.stages * microbatches)
    return max(span.end for span in spans) / busy


class SharedEstimates:
    """What several layouts have in common."""

    def __init__(self, keep_no_input: set[str]) -> None:
        self.keep_no_input = keep_no_input
        self.states: dict[Any, RankBuffers] = {}
        self.replays: dict[Any, tuple[Gathering, list[int]]] = {}


class Estimator:
    """Estimates the layouts that share one `RankModel`."""

    def __init__(self, config: PlanConfig, machine: Machine, part: RankModel, cache: SharedEstimates) -> None:
        self._config = config
        self._machine = machine
        self._tower = TowerEstimate.of(part.trace.info, config)
        self._part = part
        self._placed = cache.states
        self._replays = cache.replays
        self._kept = {
            mode: part.kept(mode, config.compile, cache.keep_no_input) for mode in ("none", "selective", "full")
        }
        self._moved = part.kept("none", config.compile, set()).forward

    def options(self, layout: Layout, pipeline_plan: pipeline.PipelinePlan | None) -> Iterator[Estimate]:
        config = self._config
        if pipeline_plan is not None and layout.splits_gradients:
            pipeline_plan = replace(pipeline_plan, schedule=replace(pipeline_plan.schedule, defers=False))
        stages = [
            (stage, self._state(layout, pipeline_plan, stage.number))
            for stage in PipelineStage.worst_candidates(pipeline_plan)
        ]
        for option in product(recompute_modes(config, layout), micro_batch_sizes(config, layout, self._part.tokens)):
            yield _worst([self._estimate(layout, *stage, *option) for stage in stages])

    def _state(self, layout: Layout, pipeline_plan: pipeline.PipelinePlan | None, stage: int) -> RankBuffers:
        config = self._config
        key = (replace(layout, sequence_parallel=False), pipeline_plan and pipeline_plan.schedule.name, stage)
        if key not in self._placed:
            bucket_bytes = (config.bucket_mib or default_bucket_mib("cuda")) * 2**20
            grid = Grid(key[0], config.gpus)
            wire = DTYPES[config.reduce_dtype].itemsize
            self._placed[key] = RankBuffers(self._part.params(grid, pipeline_plan), grid, bucket_bytes, wire, stage)
        return self._placed[key]

    def _replay(self, state: RankBuffers, recompute: Recompute) -> tuple[Gathering, list[int]]:
        """Which buffers are needed depends on the order of use, and hardly on the number of ranks."""
        layout = state.grid.layout
        by_weight = layout.weight_shards > 1
        key = layout.tp, layout.ep, state.split_units, state.transient, by_weight, recompute != "none"
        if key not in self._replays:
            uses = self._part.uses(by_weight, recompute != "none")
            gathering = state.gathering(uses) if state.transient else Gathering([], [], [])
            self._replays[key] = gathering, state.staging(uses)
        return self._replays[key]

    def _estimate(
        self, layout: Layout, stage: PipelineStage, state: RankBuffers, mode: Recompute, size: int
    ) -> Estimate:
        """Returns one stage's figures for micro-batches of `size` samples."""
        offloads_inputs = mode == "offload"
        recompute: Recompute = "full" if offloads_inputs else mode
        part = self._part
        kept = self._kept[recompute]
        microbatches = (self._config.global_batch_size or 0) // layout.data_size(self._config.gpus) // size
        gathering, staging = self._replay(state, recompute)
        fused = self._config.compile or self._config.kernels
        loss_kept, logits = part.loss_bytes(size * part.tokens, fused) if stage.has_head else (0, 0)
        if stage.has_head and not state.split:  # Otherwise the head's gradient is computed in staging.
            loss_kept += part.head_gradient_bytes
        in_backward = size * (kept.rebuilt + _TEMPORARIES * kept.largest) + part.largest_decoded
        memory = state.persistent_bytes | {
            "gathered": state.gathered_bytes(gathering),
            "staging": state.staging_bytes(staging),
            "wire_scratch": state.scratch_bytes,
            "activations": round(size * kept.forward * stage.held(microbatches) + loss_kept),
            # The logits are gone before backward starts, and what the loss keeps before it reaches the blocks.
            "workspace": round(max(logits, in_backward - loss_kept)),
        }
        if stage.number == 0:
            in_flight = stage.held(microbatches) / stage.share
            memory["activations"] += round(size * self._tower.kept_bytes(recompute) * in_flight)
            memory["workspace"] = max(memory["workspace"], round(size * self._tower.block_bytes))
        if part.fp8:
            memory["fp8"] = state.fp8_bytes(part.fp8_indices)
        inputs = round(size * kept.inputs * stage.held(microbatches)) if offloads_inputs else 0
        host_state = self._offload(state, memory, inputs)
        traffic = [*state.step_traffic, *state.gather_traffic(gathering)]
        for item in part.traffic(size * part.tokens, recompute):
            traffic.append(item._replace(sent=item.sent * stage.share, calls=round(item.calls * stage.share)))
        if stage.sends:
            traffic.append(Traffic(pipeline.PP, stage.sends * size * part.hidden_bytes, stage.sends, "micro-batch"))
        if part.partial_elements:
            nbytes = 4 * part.partial_elements * state.master_elements / part.trainable_elements
            traffic.append(Traffic(("tp",), 2 * sent(nbytes, layout.tp), 1, "after backward"))
        routed = [(item, self._machine.links(state.grid, item)) for item in traffic]
        by_axes: dict[str, int] = {}
        by_link = {"node": 0, "network": 0}
        for item, links in routed:
            times = microbatches if item.when == "micro-batch" else 1
            name = "+".join(axis for axis in item.axes if state.grid.ways((axis,)) > 1)
            by_axes[name] = by_axes.get(name, 0) + round(times * item.sent)
            by_link["node"] += round(times * links.node)
            by_link["network"] += round(times * links.network)
        return Estimate(
            layout=layout,
            pp_schedule=stage.schedule.name if stage.schedule else "1f1b",
            micro_batch_size=size,
            recompute=mode,
            memory=memory,
            host_memory=host_state + inputs,
            sent_by_axes=by_axes,
            sent_by_link=by_link,
            step_seconds=self._machine.step_seconds(
                replace(
                    self._work(state, stage, recompute, size),
                    offloaded_inputs=size * kept.inputs * stage.share if offloads_inputs else 0,
                    offloaded_state=host_state,
                ),
                stage.length(microbatches),
                routed,
            ),
            fits=sum(memory.values()) <= self._machine.usable_bytes,
        )

    def _offload(self, state: RankBuffers, memory: dict[str, int], inputs: int) -> int:
        """Takes out of `memory` what is on the host, and returns the bytes of masters and state among that."""
        # One input is in use while the next travels.
        memory["activations"] -= inputs - min(inputs, 2 * inputs // max(1, len(self._part.trace.info.blocks)))
        if not self._config.offload_optimizer:
            return 0
        memory["masters"] = memory["moments"] = 0
        windows = _WINDOWS * _STATE_BYTES * min(WINDOW_ELEMENTS, state.master_elements)
        memory["workspace"] = max(memory["workspace"], windows - memory["activations"])
        return _STATE_BYTES * state.master_elements

    def _work(self, state: RankBuffers, stage: PipelineStage, recompute: Recompute, size: int) -> RankWork:
        flops = self._part.flops
        samples = size * stage.share
        forwards = 2 if recompute == "full" else 1
        passes = 1 if recompute == "none" else 4 / 3
        # Backward repeats each GEMM once for the input's gradient, and attention twice.
        fp8_weight_gradients = 1 if self._config.fp8 == "tensorwise" else 0
        outside_flops = size * flops["head"] if stage.has_head else 0
        tower_passes = size * self._tower.passes(recompute) if stage.number == 0 else 0
        outside_flops += tower_passes * self._tower.gemm_flops
        return RankWork(
            gemm_flops=samples * ((forwards + 1) * flops["forward"] + flops["weights"]) + outside_flops,
            fp8_flops=samples * (forwards + 1 + fp8_weight_gradients) * flops["fp8"],
            attention_flops=samples * (forwards + 2) * flops["attention"] + tower_passes * self._tower.attention_flops,
            activation_bytes=samples * self._moved * passes,
            gradient_elements=self._part.trainable_elements * stage.share,
            master_elements=state.master_elements,
            overlaps_tp=self._part.sequence_parallel,
            blocks=len(self._part.trace.info.blocks) * stage.share * passes,
        )


def _worst(stages: list[Estimate]) -> Estimate:
    """The fullest stage, at the pace of the slowest."""
    fullest = max(stages, key=lambda estimate: estimate.total_memory)
    return replace(fullest, step_seconds=max(estimate.step_seconds for estimate in stages))

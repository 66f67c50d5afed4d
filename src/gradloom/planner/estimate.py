"""One layout's memory, traffic and time.

`state` gets a rank's buffers from the engine's placement, `trace` its activations from the model's own forward, `model`
its part under tensor, context and expert parallelism, and `timing` turns those into seconds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from gradloom.core.axes import Grid, ParamAxes, param_axes
from gradloom.core.config import Layout
from gradloom.engine.options import can_tile
from gradloom.model.dtypes import DTYPES
from gradloom.pipeline import stages as pipeline
from gradloom.pipeline.schedules import PipelineSchedule
from gradloom.planner.config import PlanConfig, Recompute
from gradloom.planner.model import RankModel
from gradloom.planner.search import micro_batch_sizes, recompute_modes
from gradloom.planner.state import Gathering, RankBuffers, Traffic, pinned_bytes, sent
from gradloom.planner.timing import Machine, RankWork
from gradloom.planner.tower import TowerEstimate
from gradloom.planner.trace import KeptBytes
from gradloom.sharding.placement import WINDOW_ELEMENTS, default_bucket_mib

ROOMY = 0.8
"""A choice that needs at most this share of a GPU has room to spare."""
_TILE_TOKENS = 8192
_TP_MOVES = 4  # The fewest all-gathers and reduce-scatters of a block's hidden states, in forward and backward.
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
    recompute_blocks: int | None
    """How many of a stage's blocks are recomputed, unless all or none are."""
    tile_tokens: int
    offload_weights: bool
    offload_optimizer: bool
    memory: dict[str, int]
    host_memory: int
    """The pinned bytes that hold what is offloaded."""
    sent_by_axes: dict[str, int]
    sent_by_link: dict[str, int]
    step_seconds: float
    fits: bool

    @property
    def total_memory(self) -> int:
        return sum(self.memory.values())

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of `gradloom train` that this estimate stands for."""
        names = "pp_schedule micro_batch_size recompute recompute_blocks tile_tokens offload_weights offload_optimizer"
        return vars(self.layout) | {name: getattr(self, name) for name in names.split()}


class _Saving(NamedTuple):
    """One way to save activations."""

    recompute: Recompute
    blocks: int | None = None
    tile_tokens: int = 0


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

    def __init__(self, config: PlanConfig, machine: Machine, part: RankModel, shared: SharedEstimates) -> None:
        self._config = config
        self._machine = machine
        self._part = part
        self._shared = shared
        self._tower = TowerEstimate.of(part.trace.info, config)
        self._blocks = len(part.trace.info.decoder_blocks) or 1

    @cache  # noqa: B019 - a plan keeps these anyway
    def _kept(self, recompute: Recompute, tiles: bool = False) -> KeptBytes:
        return self._part.kept(recompute, self._config.compile, self._shared.keep_no_input, tiles)

    @cache  # noqa: B019
    def _moved(self, compiled: bool) -> float:
        return self._part.kept("none", compiled, set()).forward

    @cache  # noqa: B019
    def _gemm_seconds(self, size: int) -> tuple[float, float, float]:
        """Those of the blocks' forward, of their backward, and of the head."""
        head = sum(self._machine.pass_seconds([self._part.head_gemm], size))
        return *self._machine.pass_seconds(self._part.gemms, size), head

    def least_seconds(self, layout: Layout) -> float:
        """A lower bound that needs no placement: no recompute, the least traffic and the best schedule.

        The `RankModel` lacks `tp`, which is taken to divide the work evenly, and to send the least that a block can.
        """
        config = self._config
        grid = Grid(layout, config.gpus)
        share = (config.global_batch_size or 0) // layout.data_size(config.gpus)
        part = self._part
        data_parallel = [(item, self._machine.links(grid, item)) for item in self._least_data_traffic(grid)]
        times = []
        for size in micro_batch_sizes(config, layout, part.tokens):
            traffic = list(part.traffic(size * part.tokens, "none"))
            if layout.tp > 1:  # The time is divided by `tp` below.
                moves = _TP_MOVES * self._blocks
                traffic.append(
                    Traffic(("tp",), moves * size * part.hidden_bytes * (layout.tp - 1), moves, "micro-batch")
                )
            routed = [*data_parallel, *((item, self._machine.links(grid, item)) for item in traffic)]
            work = self._work(PipelineStage(), _Saving("none"), 0.0, size, master_elements=0)
            work = replace(work, blocks=work.blocks * layout.tp, overlaps_tp=True)
            length = share // size + (layout.pp - 1) / 6  # The bubble of zbv.
            times.append(self._machine.step_seconds(work, length, routed, layout.pp > 1) / (layout.tp * layout.pp))
        return min(times)

    def _least_data_traffic(self, grid: Grid) -> Iterator[Traffic]:
        """Yields that of all stages and `tp` ranks together, if no weight were gathered twice in a micro-batch."""
        if grid.layout.weight_shards > 1:  # Only a placement knows which weights stay replicated.
            return
        itemsize = DTYPES[self._config.dtype].itemsize
        wire = DTYPES[self._config.reduce_dtype].itemsize
        # A stage's first two blocks stay unsharded between micro-batches. The others are gathered twice.
        gathers = min(1, max(0, 2 - 4 * grid.layout.pp / self._blocks))
        for axes, trainable, nbytes in self._weights_by_axes(grid.layout):
            gradients = nbytes / itemsize * wire if trainable else 0
            gathered = gathers * (nbytes / 2 if self._part.fp8 else nbytes)
            in_unit = gradients + (gathered if axes.transient else 0)
            unit_ways = grid.ways(axes.unit)
            for over, moved, when in (
                (axes.unit, in_unit, "micro-batch"),
                (axes.shard, gradients / unit_ways, "after backward"),
                (axes.shard, nbytes / unit_ways, "before forward"),
                (axes.replica, 2 * gradients / unit_ways / grid.ways(axes.shard), "after backward"),
            ):
                if moved and grid.ways(over) > 1:
                    yield Traffic(over, sent(moved, grid.ways(over)), 0, when)  # type: ignore[arg-type]

    def _weights_by_axes(self, layout: Layout) -> Iterator[tuple[ParamAxes, bool, float]]:
        """Yields the axes of each kind of weight, whether it is trained, and its bytes on a stage's `tp` ranks."""
        for (is_expert, trainable), nbytes in self._part.block_bytes.items():
            axes = param_axes(layout, in_unit=True, trainable=trainable, sharded_by=("ep",) if is_expert else ())
            yield axes, trainable, nbytes * (layout.tp if is_expert else 1)

    def least_memory(self, layout: Layout) -> float:
        """A lower bound, from the blocks' state alone."""
        config = self._config
        grid = Grid(layout, config.gpus)
        itemsize = DTYPES[config.dtype].itemsize
        total = 0.0
        for axes, trainable, nbytes in self._weights_by_axes(layout):
            unit_ways = grid.ways(axes.unit)
            if trainable or not config.offload_weights:
                total += nbytes / (unit_ways if axes.transient else 1)
            if trainable:
                moments = 0 if config.offload_optimizer else 8 / grid.ways(axes.shard)
                total += nbytes / itemsize * (4 + moments) / unit_ways
        return total / (layout.tp * layout.pp)

    def options(
        self, layout: Layout, pipeline_plan: pipeline.PipelinePlan | None, accepts: Callable[[Estimate], bool]
    ) -> Iterator[Estimate]:
        """For each micro-batch size, tries the ways to save activations from the fastest on, until one leaves room."""
        config = self._config
        if pipeline_plan is not None and layout.splits_gradients:
            pipeline_plan = replace(pipeline_plan, schedule=replace(pipeline_plan.schedule, defers=False))
        stages = [
            (stage, self._state(layout, pipeline_plan, stage.number))
            for stage in PipelineStage.worst_candidates(pipeline_plan)
        ]
        room = ROOMY * self._machine.hardware.memory_gib * 2**30
        for size in micro_batch_sizes(config, layout, self._part.tokens):
            tried: dict[_Saving, Estimate] = {}

            def estimate(saving: _Saving, size: int = size) -> Estimate:
                return _worst([self._estimate(layout, *stage, saving, size) for stage in stages])

            for saving in self._savings(layout, size):
                if saving.recompute == "offload" and any(other.fits for other in tried.values()):
                    break
                if not accepts(latest := estimate(saving)):
                    continue
                tried[saving] = latest
                if saving == _Saving("full") and _Saving("none") in tried and latest.total_memory < room:
                    blocks = math.ceil(self._blocks * max(stage.share for stage, _ in stages))
                    most = tried[_Saving("none")].total_memory
                    count = math.ceil(blocks * (most - room) / (most - latest.total_memory))
                    if count < blocks:
                        tried[_Saving("full", count)] = estimate(_Saving("full", count))
                if latest.total_memory <= room and saving.recompute != "selective":
                    break
            yield from tried.values()
            if not any(other.fits for other in tried.values()):
                break

    def _savings(self, layout: Layout, size: int) -> Iterator[_Saving]:
        config = self._config
        tiles = [config.tile_tokens or 0]
        if config.tile_tokens is None and size * self._part.tokens > _TILE_TOKENS:
            tiles.append(_TILE_TOKENS)
        for mode in recompute_modes(config, layout):
            for tile_tokens in tiles:
                if not tile_tokens or (mode in ("full", "offload") and can_tile(layout, config.fp8 != "none")):
                    yield _Saving(mode, config.recompute_blocks, tile_tokens)

    def _state(self, layout: Layout, pipeline_plan: pipeline.PipelinePlan | None, stage: int) -> RankBuffers:
        config = self._config
        states = self._shared.states
        key = (replace(layout, sequence_parallel=False), pipeline_plan and pipeline_plan.schedule.name, stage)
        if key not in states:
            bucket_bytes = (config.bucket_mib or default_bucket_mib("cuda")) * 2**20
            grid = Grid(key[0], config.gpus)
            params = self._part.params(grid, pipeline_plan, bool(config.offload_weights))
            states[key] = RankBuffers(params, grid, bucket_bytes, DTYPES[config.reduce_dtype].itemsize, stage)
        return states[key]

    def _replay(self, state: RankBuffers, recompute: Recompute) -> tuple[Gathering, list[int]]:
        """Which buffers are needed depends on the order of use, and hardly on the number of ranks."""
        layout = state.grid.layout
        by_weight = layout.weight_shards > 1
        replays = self._shared.replays
        key = layout.tp, layout.ep, state.split_units, state.transient_units, by_weight, recompute != "none"
        if key not in replays:
            uses = self._part.uses(by_weight, recompute != "none")
            gathering = state.gathering(uses) if state.transient_units else Gathering([], [], [])
            replays[key] = gathering, state.staging(uses)
        return replays[key]

    def _estimate(
        self, layout: Layout, stage: PipelineStage, state: RankBuffers, saving: _Saving, size: int
    ) -> Estimate:
        """Returns one stage's figures for micro-batches of `size` samples."""
        offloads_inputs = saving.recompute == "offload"
        recompute: Recompute = "full" if offloads_inputs else saving.recompute
        part = self._part
        kept = self._kept(recompute, bool(saving.tile_tokens))
        microbatches = (self._config.global_batch_size or 0) // layout.data_size(self._config.gpus) // size
        gathering, staging = self._replay(state, recompute)

        # Backward has freed the activations of the blocks that aren't recomputed before it rebuilds any.
        recomputed = 1.0 if saving.blocks is None else min(1.0, saving.blocks / (self._blocks * stage.share))
        not_recomputed = (1 - recomputed) * (self._kept("none").forward - kept.forward)
        rebuilt = max(0.0, kept.rebuilt - not_recomputed * min(stage.shares))
        in_tiles = kept.in_tiles * min(size, saving.tile_tokens / part.tokens)
        fused = self._config.compile or self._config.kernels
        loss_kept, logits = part.loss_bytes(size * part.tokens, fused) if stage.has_head else (0, 0)
        if stage.has_head and not state.split:  # Otherwise the head's gradient is computed in staging.
            loss_kept += part.head_gradient_bytes
        in_backward = size * (rebuilt + _TEMPORARIES * kept.largest) + in_tiles + part.largest_decoded
        memory = state.persistent_bytes | {
            "gathered": state.gathered_bytes(gathering),
            "staging": state.staging_bytes(staging),
            "wire_scratch": state.scratch_bytes,
            "activations": round(size * (kept.forward + not_recomputed) * stage.held(microbatches) + loss_kept),
            # The logits are gone before backward starts, and what the loss keeps before it reaches the blocks.
            "workspace": round(max(logits, in_backward - loss_kept)),
        }
        if stage.number == 0:
            in_flight = stage.held(microbatches) / stage.share
            memory["activations"] += round(size * self._tower.kept_bytes(recompute) * in_flight)
            memory["workspace"] = max(memory["workspace"], round(size * self._tower.block_bytes))
        if part.fp8:
            memory["fp8"] = state.fp8_bytes(part.fp8_indices)
        inputs = round(size * recomputed * kept.inputs * stage.held(microbatches)) if offloads_inputs else 0
        host_state = self._offload(state, memory, inputs)
        traffic = [*state.step_traffic, *state.gather_traffic(gathering)]
        tokens = size * part.tokens
        for item, least in zip(part.traffic(tokens, recompute), part.traffic(tokens, "none"), strict=True):
            nbytes = least.sent + recomputed * (item.sent - least.sent)
            traffic.append(item._replace(sent=nbytes * stage.share, calls=round(item.calls * stage.share)))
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
        host_memory = state.weights_on_host + (3 * state.pinned_masters if host_state else 0)
        if inputs:
            one_input = size * kept.inputs / self._blocks
            host_memory += round(inputs * pinned_bytes(one_input) / one_input)
        return Estimate(
            layout=layout,
            pp_schedule=stage.schedule.name if stage.schedule else "1f1b",
            micro_batch_size=size,
            recompute=saving.recompute,
            recompute_blocks=saving.blocks,
            tile_tokens=saving.tile_tokens,
            offload_weights=bool(self._config.offload_weights),
            offload_optimizer=bool(self._config.offload_optimizer),
            memory=memory,
            host_memory=host_memory,
            sent_by_axes=by_axes,
            sent_by_link=by_link,
            step_seconds=self._machine.step_seconds(
                replace(
                    self._work(stage, saving, recomputed, size, state.master_elements),
                    fetched_weights=state.fetched_bytes(gathering) if state.weights_on_host else 0,
                    offloaded_inputs=size * recomputed * kept.inputs * stage.share if offloads_inputs else 0,
                    offloaded_state=host_state,
                ),
                stage.length(microbatches),
                routed,
                is_staged=layout.pp > 1,
            ),
            fits=sum(memory.values()) <= self._machine.usable_bytes
            and host_memory <= (self._config.host_memory_gib or math.inf) * 2**30,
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

    def _work(
        self, stage: PipelineStage, saving: _Saving, recomputed: float, size: int, master_elements: int
    ) -> RankWork:
        part = self._part
        forward, backward, head = self._gemm_seconds(size)
        forwards = 1 + recomputed if saving.recompute in ("full", "offload") else 1
        passes = 1 if saving.recompute == "none" else 1 + recomputed / 3
        tiles = math.ceil(size * part.tokens / saving.tile_tokens) if saving.tile_tokens else 1
        tower_passes = size * self._tower.passes("full" if forwards > 1 else "none") if stage.number == 0 else 0
        outside = (head if stage.has_head else 0) + self._machine.large_gemm_seconds(
            tower_passes * self._tower.gemm_flops
        )
        attention_flops = size * stage.share * (forwards + 2) * part.flops["attention"]
        return RankWork(
            gemm_seconds=stage.share * (forwards * forward + backward) + outside,
            attention_flops=attention_flops + tower_passes * self._tower.attention_flops,
            activation_bytes=size * stage.share * self._moved(self._config.compile and not saving.tile_tokens) * passes,
            decoding_bytes=stage.share * (forwards + 1) * tiles * part.decoding_bytes,
            master_elements=master_elements,
            overlaps_tp=part.sequence_parallel,
            blocks=len(part.trace.info.blocks) * stage.share * passes,
        )


def _worst(stages: list[Estimate]) -> Estimate:
    """The fullest stage, at the pace of the slowest."""
    fullest = max(stages, key=lambda estimate: estimate.total_memory)
    return replace(fullest, step_seconds=max(estimate.step_seconds for estimate in stages))

"""Which chunks run each module, and so which stages hold each parameter. Planning reads no weight."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, combinations, pairwise
from typing import Any

from torch import nn

from gradloom.core.config import Layout
from gradloom.core.errors import Option, OptionError
from gradloom.model.call_order import AFTER_BLOCKS, BesideBlocks, Side, feeding_later_blocks
from gradloom.model.families import blocks_with_features
from gradloom.model.info import ModelInfo
from gradloom.model.names import Modules, ancestors, select, within
from gradloom.pipeline import schedules
from gradloom.pipeline.schedules import PipelineSchedule

PP = ("pp",)


@dataclass(frozen=True, kw_only=True)
class ModelPart:
    """A block, or a module beside the blocks, with all that is in it."""

    name: str
    module: nn.Module
    chunks: tuple[int, ...]
    """The chunks in which it may run."""
    is_block: bool = False
    shared: bool = False
    """Every chunk runs it again."""
    carried_to: int = 0
    """Later blocks need its result, so each chunk before this one sends that on."""

    @cached_property
    def modules(self) -> list[tuple[str, nn.Module]]:
        return list(self.module.named_modules(prefix=self.name))

    def joined(self, other: "ModelPart") -> "ModelPart":
        """Return the part for a module that is in both this one and `other`."""
        return replace(self, chunks=tuple(sorted({*self.chunks, *other.chunks})), shared=self.shared or other.shared)


@dataclass(frozen=True, kw_only=True)
class PipelinePlan:
    schedule: PipelineSchedule
    parts: list[ModelPart]
    split_points: list[int]
    """The index of the first block of each chunk but the first."""
    chunks_of: dict[nn.Parameter, set[int]]

    @property
    def blocks(self) -> int:
        return sum(part.is_block for part in self.parts)

    def stages_of(self, param: nn.Parameter) -> tuple[int, ...]:
        return tuple(sorted(set(map(self.schedule.stage_of, self.chunks_of[param]))))

    def __str__(self) -> str:
        edges = pairwise([0, *self.split_points, self.blocks])
        ranges = [f"{start}-{end - 1}" if end > start + 1 else str(start) for start, end in edges]
        stages = [self.schedule.chunks_of(stage) for stage in range(self.schedule.stages)]
        return f"{self.schedule.name}, blocks " + " | ".join(" and ".join(ranges[c] for c in own) for own in stages)


def plan_pipeline(
    info: ModelInfo,
    layout: Layout,
    name: schedules.Name,
    pp_cuts: Sequence[int | str] | None = None,
    shared: Modules = (),
    tower_load: float = 0.0,
) -> PipelinePlan:
    """Raise UsageError if the model can't be split so. `shared` is `pp_shared`, and `tower_load` is the work of the
    towers, as a share of that of the blocks."""
    schedule = _choose_schedule(info, layout, name, pp_cuts)
    others = _beside_blocks(info, shared)
    if pp_cuts is None:
        costs = _costs(info, [other for other, _ in others])
        if tower_load:
            costs[0] += tower_load * token_cost(info)
        split_points = balanced_split_points(costs, schedule)
    else:
        split_points = _read_split_points(pp_cuts, list(info.layers), schedule)
    blocks = [
        ModelPart(name=path, module=block, chunks=(bisect_right(split_points, index),), is_block=True)
        for index, (path, block) in enumerate(info.layers.items())
    ]

    @cache
    def chunks_inside(parent: str) -> list[int]:
        """As in an encoder, a module may stand beside only some of the blocks."""
        return sorted({block.chunks[0] for block in blocks if within(block.name, parent)})

    parts = list(blocks)
    feeding = feeding_later_blocks(info.decoder)
    chunks_of: dict[nn.Parameter, set[int]] = defaultdict(set)
    for (path, holder, sides), on_every_stage in others:
        near = chunks_inside(path.rpartition(".")[0])
        among = range(schedule.chunks) if on_every_stage else range(near[0], near[-1] + 1)
        chunks_by_side = {Side.BEFORE: near[:1], Side.AFTER: near[-1:], Side.AMONG: among}
        chunks = tuple(sorted({chunk for side in sides for chunk in chunks_by_side[side]}))
        if isinstance(holder, nn.Module):
            is_shared = Side.AMONG in sides
            fed = len(blocks) if holder in feeding else min(blocks_with_features(holder), len(blocks))
            carried_to = blocks[fed - 1].chunks[0] if fed and not is_shared else 0
            parts.append(ModelPart(name=path, module=holder, chunks=chunks, shared=is_shared, carried_to=carried_to))
        else:
            chunks_of[holder].update(chunks)
    for part in parts:
        for param in part.module.parameters():
            chunks_of[param].update(part.chunks)
    return PipelinePlan(schedule=schedule, parts=parts, split_points=split_points, chunks_of=dict(chunks_of))


def _choose_schedule(info: ModelInfo, layout: Layout, name: schedules.Name, pp_cuts: object) -> PipelineSchedule:
    chunks_per_stage = 1 if name == "1f1b" else 2
    if name == "interleaved" and isinstance(pp_cuts, Sequence):
        chunks_per_stage = max(2, (len(pp_cuts) + 1) // layout.pp)
    # Gradients that are reduced in each micro-batch would have to stay unsharded until their W.
    defers = name == "zbv" and not layout.splits_gradients
    schedule = PipelineSchedule(name, layout.pp, chunks_per_stage * layout.pp, defers)
    if len(info.layers) < schedule.chunks:
        remedy = "Use fewer stages" if name == "1f1b" else "Use fewer stages, or 1f1b"
        problem = f" needs {schedule.chunks} repeated blocks, and {type(info.model).__name__} has {len(info.layers)}."
        raise OptionError(Option("pp", layout.pp), " with ", Option("pp_schedule", name), f"{problem} {remedy}.")
    return schedule


def _beside_blocks(info: ModelInfo, shared: Modules) -> list[tuple[BesideBlocks, bool]]:
    """Return all that is outside the blocks, each with whether the user wants it on every stage."""
    named = select(info.model, shared, "pp_shared")
    if inside := next((name for name in named if not info.layers.keys().isdisjoint(ancestors(name))), None):
        raise OptionError(
            Option("pp_shared"), f" names {inside}, but a block and all that is in it belong to one stage."
        )
    others = []
    for other in info.call_order:
        if isinstance(other.holder, nn.Module):
            is_named = not set(named.values()).isdisjoint(other.holder.modules())
        else:
            is_named = other.name.rpartition(".")[0] in named
        others.append((other._replace(sides={Side.AMONG}) if is_named else other, is_named))
    return others


def token_cost(info: ModelInfo) -> float:
    """Count the weights that a token is multiplied by in all the blocks."""
    return sum(_costs(info, ()))


def _costs(info: ModelInfo, others: Sequence[BesideBlocks]) -> list[float]:
    """Count the weights that a token is multiplied by in each block. The last block's include what comes after it."""
    embeddings = (module for module in info.model.modules() if isinstance(module, nn.Embedding))
    shares = {param: 0.0 for embedding in embeddings for param in embedding.parameters()}
    for layer in info.moe_layers:
        share = min(1.0, (layer.top_k or layer.count) / layer.count)
        shares |= {param: share for param in layer.experts.parameters() if param.ndim}

    def cost(module: nn.Module) -> float:
        # A head multiplies by its weight even if an embedding shares that.
        linear = {param for inner in module.modules() if isinstance(inner, nn.Linear) for param in inner.parameters()}
        return sum(
            param.numel() * (1.0 if param in linear else shares.get(param, 1.0)) for param in module.parameters()
        )

    costs = [cost(block) for block in info.layers.values()]
    for _, holder, sides in others:
        if sides == {Side.AFTER} and isinstance(holder, nn.Module):
            costs[-1] += cost(holder)
            if getattr(holder, AFTER_BLOCKS, False) and info.head is not None:  # Each MTP depth runs the head again.
                costs[-1] += cost(info.head) * sum(len(list(depths.children())) for depths in holder.children())
    return costs


def balanced_split_points(costs: Sequence[float], schedule: PipelineSchedule) -> list[int]:
    """Return the first block of each chunk but the first, such that all stages have about as much work.

    The search starts from even numbers of blocks. Each move shifts a run of neighbouring split points by one block, and
    the best move is made for as long as one helps.
    """
    sums = list(accumulate(costs, initial=0.0))

    def unevenness(edges: list[int]) -> tuple[float, ...]:
        chunks = [sums[end] - sums[start] for start, end in pairwise(edges)]
        stages = [0.0] * schedule.stages
        for chunk, cost in enumerate(chunks):
            stages[schedule.stage_of(chunk)] += cost
        return max(stages), sum(cost**2 for cost in stages), sum(cost**2 for cost in chunks)

    edges = [len(costs) * chunk // schedule.chunks for chunk in range(schedule.chunks + 1)]
    while True:
        moves = (
            [*edges[:first], *(edge + step for edge in edges[first:stop]), *edges[stop:]]
            for first, stop in combinations(range(1, schedule.chunks + 1), 2)
            for step in (-1, 1)
        )
        best = min((edges, *filter(_is_rising, moves)), key=unevenness)
        if best is edges:
            return edges[1:-1]
        edges = best


def _is_rising(numbers: Sequence[int]) -> bool:
    return all(a < b for a, b in pairwise(numbers))


def _read_split_points(pp_cuts: Sequence[int | str], names: Sequence[str], schedule: PipelineSchedule) -> list[int]:
    if isinstance(pp_cuts, Sequence) and not isinstance(pp_cuts, str) and len(pp_cuts) == schedule.chunks - 1:
        points: list[Any] = [names.index(point) if point in names else point for point in pp_cuts]
        if all(type(point) is int for point in points) and _is_rising([0, *points, len(names)]):
            return points
    raise OptionError(
        Option("pp_cuts"),
        f" must give the first block of each chunk after the first: with pp={schedule.stages} and "
        f"{schedule.name}, {schedule.chunks - 1} rising numbers from 1 to {len(names) - 1}, or names such as "
        f"{names[-1]}. It is {pp_cuts!r}.",
    )

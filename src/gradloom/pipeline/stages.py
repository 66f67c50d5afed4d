"""Which chunks run each module, and so which stages hold each parameter. It reads no weight."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from torch import nn

from gradloom.attention.probe import find_decoder
from gradloom.core import torch_compat
from gradloom.core.config import Layout
from gradloom.core.errors import Option, OptionError
from gradloom.model.blocks import repeated_blocks
from gradloom.model.experts import find_experts
from gradloom.model.layers import is_callable, language_model
from gradloom.model.names import Modules, join, select, within
from gradloom.pipeline import schedules
from gradloom.pipeline.cuts import balanced_cuts
from gradloom.pipeline.schedules import Schedule
from gradloom.pipeline.sides import Side, sides_in

PP = ("pp",)
AFTER_BLOCKS = "gradloom_after_blocks"
"""Marks a module that a loss runs after the blocks, with the embeddings and the head, as it does MTP's depths."""

_CHOICES = ("top_k", "num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")


@dataclass(frozen=True, kw_only=True)
class Part:
    """A block, or a module beside the blocks, with all that is in it."""

    name: str
    module: nn.Module
    chunks: tuple[int, ...]
    """Those in which it may run."""
    is_block: bool = False
    shared: bool = False
    """Every chunk runs it again."""

    @cached_property
    def modules(self) -> list[tuple[str, nn.Module]]:
        return list(self.module.named_modules(prefix=self.name))

    def joined(self, other: "Part") -> "Part":
        """For a module that is in both."""
        return replace(self, chunks=tuple(sorted({*self.chunks, *other.chunks})), shared=self.shared or other.shared)


@dataclass(frozen=True, kw_only=True)
class Plan:
    schedule: Schedule
    parts: list[Part]
    cuts: list[int]
    chunks_of: dict[nn.Parameter, set[int]]

    def stages_of(self, param: nn.Parameter) -> tuple[int, ...]:
        return tuple(sorted(set(map(self.schedule.stage_of, self.chunks_of[param]))))

    def __str__(self) -> str:
        runs = [f"{a}-{b - 1}" if b > a + 1 else str(a) for a, b in pairwise([0, *self.cuts, self.blocks])]
        stages = (" and ".join(runs[c] for c in self.schedule.chunks_of(s)) for s in range(self.schedule.stages))
        return f"{self.schedule.name}, blocks {' | '.join(stages)}"

    @property
    def blocks(self) -> int:
        return sum(part.is_block for part in self.parts)


def make_plan(
    model: nn.Module,
    layout: Layout,
    name: schedules.Name,
    cuts: Sequence[int | str] | None = None,
    shared: Modules = (),
    units: Sequence[str] = (),
) -> Plan:
    """Raises UsageError if the model can't be cut so. `units` are the blocks of a model that repeats none."""
    blocks = _find_blocks(model, units)
    each = 1 if name == "1f1b" else 2
    if name == "interleaved" and isinstance(cuts, Sequence):
        each = max(2, (len(cuts) + 1) // layout.pp)
    # Gradients that are reduced in each micro-batch would have to stay whole until their W.
    schedule = Schedule(name, layout.pp, each * layout.pp, name == "zbv" and not layout.splits_gradients)
    if len(blocks) < schedule.chunks:
        raise OptionError(
            Option("pp", layout.pp),
            " with ",
            Option("pp_schedule", name),
            f" needs {schedule.chunks} repeated blocks, and "
            f"{type(model).__name__} has {len(blocks)}. Use fewer stages{', or 1f1b' * (each > 1)}.",
        )
    everywhere = select(model, shared, "pp_shared")
    if inside := next((n for n in everywhere if any(within(n, block) for block in blocks)), None):
        raise OptionError(
            Option("pp_shared"), f" names {inside}, but a block and all that is in it belong to one stage."
        )
    others = list(_beside(model, list(blocks), set(everywhere.values())))
    costs = [_cost(block) for block in blocks.values()]
    costs[-1] += _closing_cost(model, others)
    chosen = balanced_cuts(costs, schedule) if cuts is None else _checked(cuts, list(blocks), schedule)

    parts = [
        Part(name=name, module=block, chunks=(sum(cut <= index for cut in chosen),), is_block=True)
        for index, (name, block) in enumerate(blocks.items())
    ]
    chunks_of: dict[nn.Parameter, set[int]] = defaultdict(set)
    in_chunks = {part.name: part.chunks[0] for part in parts}
    for path, held, sides in others:
        # As in an encoder, the blocks that it stands beside may be only some.
        near = [chunk for name, chunk in in_chunks.items() if within(name, path.rpartition(".")[0])]
        named = not set(held.modules() if isinstance(held, nn.Module) else ()).isdisjoint(everywhere.values())
        among = range(schedule.chunks) if named else range(min(near), max(near) + 1)
        homes = {Side.BEFORE: [min(near)], Side.AFTER: [max(near)], Side.AMONG: among}
        chunks = tuple(sorted({chunk for side in sides for chunk in homes[side]}))
        if isinstance(held, nn.Module):
            parts.append(Part(name=path, module=held, chunks=chunks, shared=Side.AMONG in sides))
        else:
            chunks_of[held].update(chunks)
    for part in parts:
        for param in part.module.parameters():
            chunks_of[param].update(part.chunks)
    return Plan(schedule=schedule, parts=parts, cuts=chosen, chunks_of=dict(chunks_of))


def _find_blocks(model: nn.Module, units: Sequence[str]) -> dict[str, nn.Module]:
    """A language model's are its decoder's. A list's other members count too, as in a hybrid model."""
    decoder = find_decoder(language_model(model))
    inside = set((decoder or model).modules())
    found = {block for block in repeated_blocks(model).values() if block in inside}
    found = found or set(map(model.get_submodule, units))
    for module in inside:
        if isinstance(module, nn.ModuleList | nn.Sequential) and (
            at := [i for i, m in enumerate(module) if m in found]
        ):
            members = list(module) if isinstance(module, nn.ModuleList) else list(module)[at[0] : at[-1]]
            found.update(member for member in members if is_callable(member) and _has_state(member))
    return {name: module for name, module in model.named_modules() if module in found}


def _has_state(module: nn.Module) -> bool:
    buffers = ((inner, name) for inner in module.modules() for name, _ in inner.named_buffers(recurse=False))
    return any(True for _ in module.parameters()) or any(torch_compat.is_persistent(*buffer) for buffer in buffers)


def _beside(
    model: nn.Module, blocks: Sequence[str], shared: set[nn.Module]
) -> Iterator[tuple[str, nn.Module | nn.Parameter, set[Side]]]:
    """All that holds state outside the blocks, and where it is used."""
    known = _known_sides(model)
    leading = {name.rsplit(".", cut)[0] for name in blocks for cut in range(name.count(".") + 1)}
    block_modules = set(map(model.get_submodule, blocks))
    for prefix in ["", *sorted(leading.difference(blocks))]:
        module = model.get_submodule(prefix)
        children = dict(module.named_children())
        sides = sides_in(module, [name for name in children if join(prefix, name) in leading])
        for name, param in module.named_parameters(recurse=False):
            found = {Side.AMONG} if module in shared else sides.get(name, {Side.BEFORE, Side.AFTER})
            yield join(prefix, name), param, found
        for name, child in children.items():
            if join(prefix, name) in leading or child in block_modules or not _has_state(child):
                continue
            inner = list(child.modules())
            found = sides.get(name, set()).union(*(known.get(each, ()) for each in inner))
            if not shared.isdisjoint(inner):
                found = {Side.AMONG}
            elif not found:
                reads_input = any(isinstance(each, nn.Embedding) for each in inner) or repeated_blocks(child)
                found = {Side.BEFORE} if reads_input else {Side.BEFORE, Side.AFTER}
            yield join(prefix, name), child, found


def _known_sides(model: nn.Module) -> dict[nn.Module, set[Side]]:
    lm: Any = language_model(model)
    known = {module: {Side.AFTER} for module in model.modules() if getattr(module, AFTER_BLOCKS, False)}
    if find_decoder(lm) is not None:
        known[lm.get_input_embeddings()] = {Side.BEFORE, Side.AFTER} if known else {Side.BEFORE}
        known[lm.get_output_embeddings()] = {Side.AFTER}
    return known


def _cost(module: nn.Module) -> float:
    """The weights that a token is multiplied by."""
    shares = {param: 0.0 for each in module.modules() if isinstance(each, nn.Embedding) for param in each.parameters()}
    for experts in find_experts(module).values():
        holders = (*module.modules(), getattr(experts, "config", None))
        chosen = next((k for each in holders for name in _CHOICES if type(k := getattr(each, name, None)) is int), None)
        shares |= {param: min(1.0, (chosen or len(param)) / len(param)) for param in experts.parameters() if param.ndim}
    return sum(param.numel() * shares.get(param, 1.0) for param in module.parameters())


def _closing_cost(model: nn.Module, others: Sequence[tuple[str, Any, set[Side]]]) -> float:
    last = [held for _, held, sides in others if sides == {Side.AFTER} and isinstance(held, nn.Module)]
    depths = sum(
        len(list(each.children())) for held in last if getattr(held, AFTER_BLOCKS, False) for each in held.children()
    )
    lm: Any = language_model(model)
    return sum(map(_cost, last)) + (depths * _cost(lm.get_output_embeddings()) if depths else 0)


def _checked(cuts: Sequence[int | str], names: Sequence[str], schedule: Schedule) -> list[int]:
    listed = isinstance(cuts, Sequence) and not isinstance(cuts, str)
    found: list[Any] = [names.index(cut) if cut in names else cut for cut in cuts] if listed else [cuts]
    rising = (
        listed and all(type(cut) is int for cut in found) and all(a < b for a, b in pairwise([0, *found, len(names)]))
    )
    if not rising or len(found) != schedule.chunks - 1:
        raise OptionError(
            Option("pp_cuts"),
            f" must give the first block of each chunk after the first: with pp={schedule.stages} and "
            f"{schedule.name}, {schedule.chunks - 1} rising numbers from 1 to {len(names) - 1}, or names such as "
            f"{names[-1]}. It is {cuts!r}.",
        )
    return found

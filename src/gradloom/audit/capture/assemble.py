"""Turns what each rank wrote into the manifest's list of full tensors. It uses no communication and no files.

A weight's gradient is the shards that its owners wrote. An activation, or its gradient, is the micro-batches of all
data ranks one after another along the batch dimension, so that it doesn't depend on how the batch was divided. A
module's calls are numbered through the whole forward pass, though each pipeline chunk counted only its own.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from gradloom.audit.capture.activations import Activation
from gradloom.audit.capture.recorder import DgradRecord
from gradloom.audit.dump.manifest import StoredPiece, StoredTensor
from gradloom.audit.dump.names import TensorKind, activation_name, dgrad_name, module_of
from gradloom.audit.dump.statistics import SKETCH_SIZE, Statistics, fold
from gradloom.audit.dump.writer import Written
from gradloom.core.boxes import Box
from gradloom.model.names import ancestors, within

Spans = Mapping[str, Sequence[tuple[int, int]]]
_NOTHING = Statistics(norm=0.0, max_abs=0.0, nonzeros=0, nonfinite=0, sketch=(0.0,) * SKETCH_SIZE)


@dataclass(frozen=True, kw_only=True)
class WgradRecord:
    names: tuple[str, ...]
    shape: tuple[int, ...]
    written: list[Written]
    norms: dict[Box, float]
    """The norm of each box that the rank holds, owned or not, to tell whether the copies agree."""


@dataclass(kw_only=True)
class RankIndex:
    """What one rank tells the others when its step is over."""

    rank: int
    data_rank: int
    files: dict[str, int]
    wgrads: list[WgradRecord]
    dgrads: list[DgradRecord]
    activations: list[Activation]
    spans: Spans
    left_out: dict[str, str]
    microbatches: int
    dtypes: set[torch.dtype] = field(default_factory=set)


def _stored(
    name: str, kind: TensorKind, shape: tuple[int, ...], parts: Sequence[tuple[Written, str]], dim: int, scale: float
) -> StoredTensor:
    """Describes one tensor from its parts, each with the name of its owner. `dim` is the batch dimension."""
    dtype = "float64" if any(part.double for part, _ in parts) else "float32"
    tensor = StoredTensor(name=name, kind=kind, shape=shape, dtype=dtype, batch_dim=dim)
    if not any(part.statistics for part, _ in parts):
        pieces = [StoredPiece(file=p.file, key=p.key, offset=p.offset, size=p.size, owner=owner) for p, owner in parts]
        return replace(tensor, pieces=tuple(pieces), scale=scale)
    total = _NOTHING
    for part, _ in parts:
        if (statistics := part.statistics) is None:
            continue
        if part.rows is not None:  # The sketch depends on the samples' place in the batch, which is known only now.
            statistics = replace(statistics, sketch=fold(torch.tensor(part.rows), dim, part.offset[dim]))
        total += statistics
    return replace(tensor, statistics=total.scaled(scale))


def join_wgrads(ranks: Sequence[RankIndex], scale: float) -> list[StoredTensor]:
    by_name: dict[str, list[tuple[int, WgradRecord]]] = defaultdict(list)
    for index in ranks:
        for record in index.wgrads:
            by_name[record.names[0]].append((index.rank, record))
    tensors = []
    for name, holders in by_name.items():
        parts = [(part, f"rank {rank}'s shard") for rank, record in holders for part in record.written]
        if not parts:
            continue
        tensor = _stored(name, "wgrad", holders[0][1].shape, parts, 0, scale)
        tensors.append(replace(tensor, aliases=holders[0][1].names[1:], warning=_disagreement(holders)))
    return tensors


def _disagreement(holders: Iterable[tuple[int, WgradRecord]]) -> str | None:
    first: dict[Box, tuple[int, float]] = {}
    for rank, record in holders:
        for box, norm in record.norms.items():
            other, expected = first.setdefault(box, (rank, norm))
            if not math.isclose(norm, expected, rel_tol=1e-4):
                return f"ranks {other} and {rank} hold different copies of it, as after a missing reduction"
    return None


def join_dgrads(
    ranks: Sequence[RankIndex], scale: float, left_out: dict[str, str], interleaved: bool
) -> list[StoredTensor]:
    by_name: dict[str, dict[tuple[int, int], list[DgradRecord]]] = defaultdict(lambda: defaultdict(list))
    # How often each chunk called a module, by data rank, micro-batch and module.
    calls: dict[tuple[int, int, str], dict[int, int]] = defaultdict(dict)
    for index in ranks:
        for record in index.dgrads:
            by_chunk = calls[index.data_rank, record.microbatch, record.module]
            by_chunk[record.chunk] = max(record.call, by_chunk.get(record.chunk, 0))
    for index in ranks:
        for record in index.dgrads:
            by_chunk = calls[index.data_rank, record.microbatch, record.module]
            earlier = sum(count for chunk, count in by_chunk.items() if chunk < record.chunk)
            name = dgrad_name(record.module, record.slot, earlier + record.call)
            if dgrad_name(record.module, record.slot) not in left_out:  # Perhaps by another rank.
                by_name[name][index.data_rank, record.microbatch].append(record)
    return _joined(by_name, "dgrad", scale, left_out, interleaved)


def join_activations(ranks: Sequence[RankIndex], left_out: dict[str, str], interleaved: bool) -> list[StoredTensor]:
    """Joins each module's calls over chunks, micro-batches and ranks, and returns the tensors in forward order."""
    calls: dict[tuple[int, int, str, str], dict[tuple[int, int], list[Activation]]] = defaultdict(dict)
    for index in ranks:
        for activation in index.activations:
            by_moment = calls[index.data_rank, activation.microbatch, activation.module, activation.slot]
            by_moment.setdefault((activation.chunk, activation.call), []).append(activation)
    by_name: dict[str, dict[tuple[int, int], list[Activation]]] = defaultdict(dict)
    for (data_rank, microbatch, module, slot), by_moment in calls.items():
        # A moment is a chunk and a call in it. Of the calls that every chunk repeats, only the first chunk's count.
        first_chunk, _ = min(by_moment)
        moments = [at for at in sorted(by_moment) if at[0] == first_chunk or not by_moment[at][0].repeated]
        for call, moment in enumerate(moments, 1):
            by_name[activation_name(module, slot, call)][data_rank, microbatch] = by_moment[moment]
    first = {name: by_moment[min(by_moment)][0] for name, by_moment in by_name.items()}
    in_order = sorted(first, key=lambda name: (first[name].chunk, first[name].place))
    return _joined({name: by_name[name] for name in in_order}, "activation", 1.0, left_out, interleaved)


def _joined(
    by_name: Mapping[str, Mapping[tuple[int, int], Sequence[DgradRecord]]],
    kind: TensorKind,
    scale: float,
    left_out: dict[str, str],
    interleaved: bool,
) -> list[StoredTensor]:
    """Join micro-batches in global sample order. Shorter ones get zeros.

    That order is by data rank and then by micro-batch, or the other way round if they are `interleaved`.
    """
    tensors = []
    for name, microbatches in by_name.items():
        records = [record for of_microbatch in microbatches.values() for record in of_microbatch]
        if len({len(record.shape) for record in records}) > 1:
            left_out[name] = "its micro-batches differ in their number of dimensions"
            continue
        dim = records[0].batch_dim
        summaries = any(part.statistics for record in records for part in record.written)
        # A table of positions is looked up once for all samples, so its micro-batches' gradients are summed instead.
        shared = any(record.shared for record in records)
        add_up = shared and not summaries and all(record.shape[dim] == 1 for record in records)
        parts = []
        start = 0
        for data_rank, microbatch in sorted(microbatches, key=lambda at: at[::-1] if interleaved else at):
            of_microbatch = microbatches[data_rank, microbatch]
            for part in (part for record in of_microbatch for part in record.written):
                moved = Box(part.offset, part.size).along(dim, part.offset[dim] + start, part.size[dim])
                parts.append((replace(part, offset=moved.offset), f"data rank {data_rank}'s micro-batch {microbatch}"))
            start += 0 if add_up else of_microbatch[0].shape[dim]
        largest = Box.full([max(sizes) for sizes in zip(*(record.shape for record in records), strict=True)])
        tensor = _stored(name, kind, largest.along(dim, 0, 1 if add_up else start).size, parts, dim, scale)
        tensors.append(replace(tensor, microbatches=1 if add_up else len(microbatches)))
    return tensors


def backward_order(tensors: Sequence[StoredTensor], modules: Sequence[str], spans: Spans) -> list[StoredTensor]:
    """Sorts gradients as backward makes them: a module's output, its weights, then its input.

    `spans` has the ticks at which each call of a module began and ended in forward, and the order is by those,
    reversed. A weight counts as used just after its module's first call began, so a shared one is complete last.
    `modules` has all names in the order of registration. A module whose calls were not seen follows the one before it.
    """
    began: dict[str, tuple[float, int]] = {}
    for index, name in enumerate(modules):
        if name in spans:
            first_start, _ = spans[name][0]
            began.setdefault(name, (first_start + 0.5, 0))
            continue
        previous = modules[index - 1] if index else ""
        tick = began[previous][0] if index else 0.0
        # It also comes after the end of each module around the previous one that doesn't hold it too.
        for finished in ancestors(previous):
            if finished in spans and not within(name, finished):
                _, first_end = spans[finished][0]
                tick = max(tick, first_end + 0.5)
        began.setdefault(name, (tick, index))

    def place(tensor: StoredTensor) -> tuple[float, int]:
        if tensor.kind == "wgrad":
            return min(began.get(module_of(name), (0.0, 0)) for name in (tensor.name, *tensor.aliases))
        module, _, slot = tensor.name.rpartition("/")
        calls = spans.get(module) or [(0, 0)]
        call = min(int(slot.partition("#")[2] or 1), len(calls))
        start, end = calls[call - 1]
        return (end if slot.startswith("output") else start), 0

    return sorted(tensors, key=place, reverse=True)

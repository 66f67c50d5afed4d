"""Which elements of each parameter a rank stores.

A parameter is sharded in two stages:

1. Each axis of model parallelism (`tp`, `ep`) keeps some strips of one dimension. That leaves the *local* tensor, which
   is the one that the module computes with.
2. Data parallelism keeps one span of the flattened local tensor.

`ParamSpec` maps what remains back to boxes of the full parameter. Reduction, clipping, checkpoints, export and capture
all work from those boxes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradloom.core.boxes import Box, flat_boxes
from gradloom.core.packing import Packing


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


@dataclass(frozen=True, kw_only=True)
class Strip:
    """Indices `full:full + length` of the full dimension, stored at `local:local + length` of the local one."""

    local: int
    full: int
    length: int
    copies: int = 1
    """How many consecutive ranks of the axis hold this same strip."""
    partial: bool = False
    """Whether each copy's gradient is partial, so that the engine must all-reduce them."""
    borrowed: bool = False
    """Whether another rank holds these indices as a part of its own strip, and saves them."""


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """One rank's part of a parameter, along one axis.

    `size`, and the local offset of each strip that has copies, must be the same on all the axis's ranks. Local indices
    that no strip covers are padding: they start as zeros and are never saved.
    """

    dim: int
    size: int
    strips: tuple[Strip, ...]
    is_split: bool = field(default=False, compare=False)
    """Set on all ranks where the axis shards the parameter, for when padding leaves `size` at the full length."""

    @classmethod
    def replicated(cls, shape: tuple[int, ...], copies: int, *, partial: bool = False) -> "Slicing":
        size = shape[0] if shape else 1
        return cls(dim=0, size=size, strips=(Strip(local=0, full=0, length=size, copies=copies, partial=partial),))

    @classmethod
    def even(cls, total: int, ranks: int, rank: int, *, unit: int = 1) -> "Slicing":
        """Give each rank one run of `unit`s. If `ranks` doesn't divide their number, the last ranks are padded."""
        size = ceil_div(total, unit * ranks) * unit
        start = min(rank * size, total)
        length = min(size, total - start)
        strips = (Strip(local=0, full=start, length=length),) if length else ()
        return cls(dim=0, size=size, strips=strips, is_split=ranks > 1)

    @classmethod
    def packed(cls, parts: Sequence[tuple[int, "Slicing"]]) -> "Slicing":
        """Shard several matrices that are stored end to end, given each one's full size and its own slicing."""
        strips = []
        local = full = 0
        for total, slicing in parts:
            strips += [replace(strip, local=local + strip.local, full=full + strip.full) for strip in slicing.strips]
            local += slicing.size
            full += total
        return cls(dim=0, size=local, strips=tuple(strips), is_split=any(part.is_split for _, part in parts))

    def interleaved(self, count: int) -> "Slicing":
        """Shard `count` matrices whose indices alternate, each as this slicing does."""
        strips = (replace(s, local=s.local * count, full=s.full * count, length=s.length * count) for s in self.strips)
        return replace(self, size=self.size * count, strips=tuple(strips))

    @property
    def unpadded_size(self) -> int:
        return sum(strip.length for strip in self.strips)

    def __str__(self) -> str:
        """Checkpoints and optimizers' state dicts store digests of this text, so its words are part of their format."""
        strips = ", ".join(
            f"Strip(local={strip.local}, whole={strip.full}, length={strip.length}, "
            f"copies={strip.copies}, partial={strip.partial})"
            for strip in self.strips
        )
        if len(self.strips) == 1:
            strips += ","
        return f"Slicing(dim={self.dim}, size={self.size}, strips=({strips}))"

    def local_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.size, *shape[self.dim + 1 :]) if shape else ()

    def views(self, local: Tensor, full: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each strip's view of the local tensor, with its view of the full one."""
        for strip in self.strips:
            yield (
                torch.atleast_1d(local).narrow(self.dim, strip.local, strip.length),
                torch.atleast_1d(full).narrow(self.dim, strip.full, strip.length),
            )


class AxisShard(NamedTuple):
    """How one axis of model parallelism shards a parameter on this rank."""

    axis: str
    rank: int
    """This rank's index along the axis."""
    slicing: Slicing


class Piece(NamedTuple):
    """A view of local memory, and the box of the full parameter that it holds."""

    box: Box
    tensor: Tensor
    strips: tuple[Strip, ...] = ()
    """For each of the parameter's `axis_shards`, the strip that contains this piece."""


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """One parameter's names, its full shape, and the shard of it that this rank stores."""

    names: tuple[str, ...]
    """All names of a tied parameter, in `named_parameters` order."""
    shape: tuple[int, ...]
    axis_shards: tuple[AxisShard, ...]
    """The shardings by model parallelism, in order. Each applies to the result of the one before."""
    span: tuple[int, int] = (0, 0)
    """The elements of the flattened local tensor that are stored here. The span may be empty."""
    primary: bool = True
    """Whether this rank is the first of the data-parallel ranks that store this same span."""
    packing: Packing | None = None
    """For a frozen weight that stays quantised, how it does. The fields above then describe its bytes."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def slicings(self) -> tuple[Slicing, ...]:
        return tuple(shard.slicing for shard in self.axis_shards)

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        shape = self.shape
        for slicing in self.slicings:
            shape = slicing.local_shape(shape)
        return shape

    @cached_property
    def is_model_parallel(self) -> bool:
        """True if model parallelism shards the parameter. With its padding, a shard may still have the full shape."""
        return self.local_shape != self.shape or any(shard.slicing.is_split for shard in self.axis_shards)

    def pieces(self, stored: Tensor) -> list[Piece]:
        """Split `stored`, a contiguous tensor with this span's elements, into boxes of the full parameter."""
        boxes = flat_boxes(self.local_shape, *self.span)
        views = stored.detach().view(-1).split([box.numel for box in boxes]) if boxes else ()
        pieces = [Piece(box, view.view(box.size)) for box, view in zip(boxes, views, strict=True)]
        for slicing in reversed(self.slicings):
            pieces = [part for piece in pieces for part in _undo_slicing(piece, slicing)]
        return pieces

    def owned(self, stored: Tensor) -> list[Piece]:
        """Return the pieces of which this rank has the first copy. Over all ranks, they tile the parameter once."""
        return [
            piece
            for piece in (self.pieces(stored) if self.primary else ())
            if all(shard.rank % strip.copies == 0 for shard, strip in zip(self.axis_shards, piece.strips, strict=True))
            if not any(strip.borrowed for strip in piece.strips)
        ]


def _undo_slicing(piece: Piece, slicing: Slicing) -> Iterator[Piece]:
    """Yield the piece's overlap with each strip, with its box moved to the indices from before the slicing."""
    box, view, later_strips = piece
    if not box.size:  # A 0-d parameter has no dimension to slice.
        yield Piece(box, view, (slicing.strips[0], *later_strips))
        return
    dim = slicing.dim
    start = box.offset[dim]
    for strip in slicing.strips:
        first = max(start, strip.local)
        length = min(start + box.size[dim], strip.local + strip.length) - first
        if length > 0:
            moved_box = box.along(dim, strip.full + first - strip.local, length)
            yield Piece(moved_box, view.narrow(dim, first - start, length), (strip, *later_strips))

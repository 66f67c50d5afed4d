"""Which part of each parameter a rank holds.

First, each axis of model parallelism keeps strips of one dimension, which leaves the *local* tensor. Sharding then
keeps one span of the flattened local tensor. Reduction, clipping, checkpoints, export and capture all work from the
boxes that follow.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from torch import Tensor

from gradloom.core.boxes import Box, flat_boxes


@dataclass(frozen=True, kw_only=True)
class Strip:
    """Indices `whole:whole + length` of the cut dimension, kept at `local:local + length`."""

    local: int
    whole: int
    length: int
    copies: int = 1
    """How many consecutive ranks of the axis hold this same strip."""
    partial: bool = False
    """Each copy gets only a part of the gradient, so the engine sums them."""


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """One rank's part of a parameter, along one axis.

    `size`, and the local place of each strip that has copies, must be the same on all the axis's ranks. Local
    indices that no strip covers are padding: they start as zeros and are never saved.
    """

    dim: int
    size: int
    strips: tuple[Strip, ...]

    @classmethod
    def replicated(cls, shape: tuple[int, ...], copies: int, *, partial: bool = False) -> "Slicing":
        size = shape[0] if shape else 1
        return cls(dim=0, size=size, strips=(Strip(local=0, whole=0, length=size, copies=copies, partial=partial),))

    def local_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.size, *shape[self.dim + 1 :]) if shape else ()


class Cut(NamedTuple):
    axis: str
    rank: int
    """This rank's place along the axis."""
    slicing: Slicing


class Piece(NamedTuple):
    """A view of local memory, and the box of the whole parameter that it holds."""

    box: Box
    tensor: Tensor
    strips: tuple[Strip, ...] = ()
    """The one that it lies in, of each cut."""


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """One parameter's names, whole shape, and the part of it that this rank stores."""

    names: tuple[str, ...]
    """All names of a tied parameter, in `named_parameters` order."""
    shape: tuple[int, ...]
    cuts: tuple[Cut, ...]
    """Each applies to what the one before has left."""
    span: tuple[int, int] = (0, 0)
    """The elements of the flattened local tensor that are stored here. May be empty."""
    primary: bool = True
    """Whether this rank is the first of the data-parallel ranks that store this same span."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def slicings(self) -> tuple[Slicing, ...]:
        return tuple(cut.slicing for cut in self.cuts)

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return reduce(lambda shape, slicing: slicing.local_shape(shape), self.slicings, self.shape)

    @property
    def is_cut(self) -> bool:
        return self.local_shape != self.shape

    def pieces(self, stored: Tensor) -> list[Piece]:
        """Views of `stored`, a contiguous tensor with this span's elements, for all that this rank holds."""
        boxes = flat_boxes(self.local_shape, *self.span)
        views = stored.detach().view(-1).split([box.numel for box in boxes]) if boxes else ()
        found = [Piece(box, view.view(box.size)) for box, view in zip(boxes, views, strict=True)]
        for slicing in reversed(self.slicings):
            found = [part for piece in found for part in _before_cut(piece, slicing)]
        return found

    def owned(self, stored: Tensor) -> list[Piece]:
        """The pieces that this rank answers for. Over all ranks they tile the parameter exactly once."""
        return [
            piece
            for piece in (self.pieces(stored) if self.primary else ())
            if all(cut.rank % strip.copies == 0 for cut, strip in zip(self.cuts, piece.strips, strict=True))
        ]


def _before_cut(piece: Piece, slicing: Slicing) -> Iterator[Piece]:
    """The parts of a piece that lie in strips, at the indices that they had before the cut."""
    box, view, later = piece
    if not box.size:
        yield Piece(box, view, (slicing.strips[0], *later))
        return
    dim, start = slicing.dim, box.offset[slicing.dim]
    for strip in slicing.strips:
        first = max(start, strip.local)
        length = min(start + box.size[dim], strip.local + strip.length) - first
        if length > 0:
            whole = box.along(dim, strip.whole + first - strip.local, length)
            yield Piece(whole, view.narrow(dim, first - start, length), (strip, *later))

"""Which part of each parameter a rank holds.

A parameter is cut twice. Tensor parallelism keeps strips of one dimension, which make the *local* tensor. Sharding
then keeps one span of the flattened local tensor. Reduction, clipping, checkpoints, export and capture all work from
the boxes that follow.
"""

import math
from dataclasses import dataclass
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
    """How many consecutive tensor-parallel ranks hold this same strip."""
    partial: bool = False
    """Each copy gets only a part of the gradient, so the engine sums them."""


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """A tensor-parallel rank's part of a parameter.

    `size`, and the local place of each strip that has copies, must be the same on all tensor-parallel ranks. Local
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


class Piece(NamedTuple):
    """A view of local memory, and the box of the whole parameter that it holds."""

    box: Box
    tensor: Tensor
    strip: Strip


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """One parameter's names, whole shape, and the part of it that this rank stores."""

    names: tuple[str, ...]
    """All names of a tied parameter, in `named_parameters` order."""
    shape: tuple[int, ...]
    slicing: Slicing
    span: tuple[int, int]
    """The elements of the flattened local tensor that are stored here. May be empty."""
    tp_rank: int = 0
    primary: bool = True
    """Whether this rank is the first of the data-parallel ranks that store this same span."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.slicing.local_shape(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.local_shape == self.shape and self.span == (0, math.prod(self.shape))

    def pieces(self, stored: Tensor) -> list[Piece]:
        """Views of `stored`, a contiguous tensor with this span's elements, for all that this rank holds."""
        flat, dim, at, found = stored.detach().view(-1), self.slicing.dim, 0, []
        for box in flat_boxes(self.local_shape, *self.span):
            view = flat[at : at + box.numel].view(box.size)
            at += box.numel
            if not self.shape:
                return [Piece(box, view, self.slicing.strips[0])]
            for strip in self.slicing.strips:
                first = max(box.offset[dim], strip.local)
                length = min(box.offset[dim] + box.size[dim], strip.local + strip.length) - first
                if length > 0:
                    whole = box.along(dim, strip.whole + first - strip.local, length)
                    found.append(Piece(whole, view.narrow(dim, first - box.offset[dim], length), strip))
        return found

    def owned(self, stored: Tensor) -> list[Piece]:
        """The pieces that this rank answers for. Over all ranks they tile the parameter exactly once."""
        if not self.primary:
            return []
        return [piece for piece in self.pieces(stored) if self.tp_rank % piece.strip.copies == 0]

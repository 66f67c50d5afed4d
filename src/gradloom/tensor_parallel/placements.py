"""How a tensor is distributed over the tensor-parallel ranks, in DTensor's words, and the arithmetic of shards.

A placement also says, as `grad`, how the tensor's gradient is distributed. The tensors themselves are plain ones.
"""

from dataclasses import dataclass
from typing import Literal

from gradloom.core.spec import Slicing, Strip

TP = ("tp",)
"""The mesh axes of the tensor-parallel group."""


@dataclass(frozen=True)
class Replicate:
    """Every rank has the full tensor. With `partial_grad`, the ranks' gradients still have to be summed."""

    partial_grad: "Partial | None" = None
    kind = "replicate"

    @property
    def grad(self) -> "Placement":
        return self if self.partial_grad is None else self.partial_grad

    def __str__(self) -> str:
        return "replicated" if self.partial_grad is None else "replicated, with a partial gradient"


@dataclass(frozen=True)
class Shard:
    """Each rank has a slice of the tensor and of its gradient. The dimensions of activations go by name."""

    dim: int | Literal["tokens", "features", "heads"]
    kind = "shard"

    @property
    def grad(self) -> "Placement":
        return self

    def __str__(self) -> str:
        return f"sharded by {self.dim}"


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum of the ranks' tensors, and each rank gets its full gradient."""

    kind = "partial"

    @property
    def grad(self) -> "Placement":
        return REPLICATE

    def __str__(self) -> str:
        return "partial (not yet all-reduced)"


class MaskedPartial(Partial):
    """A Partial that is zero outside each rank's own tokens, as is its gradient. Sharding it needs no collective."""

    kind = "masked"

    @property
    def grad(self) -> "Placement":
        return self


Placement = Replicate | Shard | Partial

REPLICATE = Replicate()
PARTIAL = Partial()
PARTIAL_GRAD = Replicate(partial_grad=PARTIAL)
SHARD_TOKENS = Shard("tokens")
"""The shape is (1, ceil(tokens / tp), features): a slice of the flattened batch and sequence, padded with zeros."""
SHARD_FEATURES = Shard("features")
SHARD_HEADS = Shard("heads")


@dataclass(frozen=True)
class ModulePlacement:
    """The placements of a module's first input and first output. None is unknown."""

    input: Placement | None
    output: Placement | None
    slicing: Slicing | None = None
    """This rank's part of the `total` features or heads, on a side that is sharded by those."""
    total: int = 0
    head_size: int = 0
    """If not 0, the tensor has a dimension of heads. Otherwise the heads lie side by side in its features."""
    input_width: int | None = None
    """If given, inputs of other widths are replicated, as the experts' routing weights are."""


def vocabulary_slicing(total: int, tp: int, rank: int) -> Slicing:
    """Shards of a large vocabulary are padded to a multiple of 8, without which tensor cores run slowly."""
    return Slicing.even(total, tp, rank, unit=8 if total >= 1024 * tp else 1)


def can_shard_heads(heads: int, kv_heads: int, tp: int) -> bool:
    """Whether each rank can take equally many query heads, and the KV heads that they attend with."""
    return heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)


def head_slicing(heads: int, head_size: int, tp: int, rank: int) -> Slicing:
    """Shard by heads. With fewer heads than ranks, neighbours hold copies, whose gradients are partial."""
    if heads >= tp:
        return Slicing.even(heads * head_size, tp, rank, unit=head_size)
    copies = tp // heads
    strip = Strip(local=0, full=rank // copies * head_size, length=head_size, copies=copies, partial=True)
    return Slicing(dim=0, size=head_size, strips=(strip,))

"""Which features and which tokens each rank takes. Pure arithmetic."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradloom.core.spec import Slicing, Strip

TP = ("tp",)
"""The mesh's axes along which layers are cut."""


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def even_cut(total: int, tp: int, rank: int, *, unit: int = 1) -> Slicing:
    """One run of whole `unit`s for each rank. Where `tp` doesn't divide them, the last ranks are padded."""
    size = ceil_div(total, unit * tp) * unit
    start = min(rank * size, total)
    length = min(size, total - start)
    return Slicing(dim=0, size=size, strips=(Strip(local=0, whole=start, length=length),) if length else ())


def vocabulary_cut(total: int, tp: int, rank: int) -> Slicing:
    """A large vocabulary is padded to multiples of 8 rows, without which tensor cores run slowly."""
    return even_cut(total, tp, rank, unit=8 if total >= 1024 * tp else 1)


def splits_heads(heads: int, kv_heads: int, tp: int) -> bool:
    """Whether each rank can take equally many query heads, and the whole KV heads that they attend with."""
    return heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)


def head_cut(heads: int, head_size: int, tp: int, rank: int) -> Slicing:
    """Whole heads. With fewer heads than ranks, neighbours hold copies and each gets a part of the gradient."""
    if heads >= tp:
        return even_cut(heads * head_size, tp, rank, unit=head_size)
    copies = tp // heads
    strip = Strip(local=0, whole=rank // copies * head_size, length=head_size, copies=copies, partial=True)
    return Slicing(dim=0, size=head_size, strips=(strip,))


def packed_cut(parts: Sequence[tuple[int, Slicing]]) -> Slicing:
    """The cut of several weights stored end to end, given each one's whole size and its own cut."""
    strips, local, whole = [], 0, 0
    for total, cut in parts:
        strips += [
            Strip(local=local + s.local, whole=whole + s.whole, length=s.length, copies=s.copies, partial=s.partial)
            for s in cut.strips
        ]
        local, whole = local + cut.size, whole + total
    return Slicing(dim=0, size=local, strips=tuple(strips))


def widened(cut: Slicing, factor: int) -> Slicing:
    """The cut of a dimension that has `factor` indices in a row for each of `cut`'s."""
    strips = [replace(s, local=s.local * factor, whole=s.whole * factor, length=s.length * factor) for s in cut.strips]
    return Slicing(dim=cut.dim, size=cut.size * factor, strips=tuple(strips))


def partial(shape: Sequence[int], tp: int) -> Slicing:
    """For a whole parameter of which each rank gets a part of the gradient."""
    return Slicing.replicated(tuple(shape), tp, partial=True)


def local_part(whole: Tensor, cut: Slicing, padding: float = 0.0) -> Tensor:
    if not whole.ndim:
        return whole.clone()
    local = whole.new_full(cut.local_shape(tuple(whole.shape)), padding)
    for strip in cut.strips:
        local.narrow(cut.dim, strip.local, strip.length).copy_(whole.narrow(cut.dim, strip.whole, strip.length))
    return local


def real_length(cut: Slicing) -> int:
    """The local indices that are not padding."""
    return sum(strip.length for strip in cut.strips)

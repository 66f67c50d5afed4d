"""A closed step's gradient: its last reductions, its norm, and the scale that it still owes."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.axes import ALL, EXPERTS
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.param_state import ParamState

# A CPU sums a norm's squares in fp32 one after another, which loses digits on long tensors.
_CPU_NORM_RUN = 1 << 16


class GradientLayout:
    """The views of the accumulators that every step reads, built once."""

    def __init__(self, entries: Sequence[ParamState], accumulators: Sequence[Tensor], mesh: Mesh) -> None:
        self.entries, self.accumulators, self.mesh = entries, accumulators, mesh
        self.index = {entry: i for i, entry in enumerate(entries)}
        trainable = [entry for entry in entries if entry.trainable]
        self.dtype = torch.float64 if any(e.grad.dtype == torch.float64 for e in trainable) else torch.float32
        self.owned = {entry: _owned_parts(entry) for entry in trainable}
        """Over all ranks, these cover each gradient exactly once."""
        self._parts = [part for parts in self.owned.values() for part in parts]
        owners = [self.index[entry] for entry, parts in self.owned.items() for _ in parts]
        self._owners = torch.tensor(owners, dtype=torch.int64, device=mesh.device)
        partial: dict[str, list[tuple[Tensor, int]]] = {axis: [] for axis in ALL + EXPERTS}
        for entry in trainable:
            for piece in entry.spec.pieces(entry.grad):
                for cut, strip in zip(entry.spec.cuts, piece.strips, strict=True):
                    partial[cut.axis] += [(piece.tensor, strip.copies)] * (strip.partial and strip.copies > 1)
        groups = {axis: mesh.group((axis,)) for entry in entries for axis, _, _ in entry.spec.cuts}
        self._partial = [_PartialSums(groups[axis], parts, self.dtype) for axis, parts in partial.items() if parts]

    def sum_partial(self) -> None:
        for sums in self._partial:
            sums.run()

    def unsum_partial(self) -> None:
        for sums in self._partial:
            sums.undo()

    def squares(self) -> Tensor:
        """For each entry, the sum of squares of what this rank owns."""
        found = torch.zeros(len(self.entries), dtype=torch.float64, device=self.mesh.device)
        return found.index_add_(0, self._owners, _norms(self._parts, 2).square()) if self._parts else found


class _PartialSums:
    """Completes the gradients of which each copy along an axis has a part. One buffer has a place for each distinct
    strip, so that one all-reduce sums every set of copies."""

    def __init__(self, group: Group, parts: Sequence[tuple[Tensor, int]], dtype: torch.dtype) -> None:
        self._group, self._parts = group, [part for part, _ in parts]
        self._surplus = [part for part, copies in parts if group.rank % copies]
        *starts, size = accumulate((part.numel() * (group.size // copies) for part, copies in parts), initial=0)
        self._packed = parts[0][0].new_empty(size, dtype=dtype)
        self._places = [
            self._packed.narrow(0, start + group.rank // copies * part.numel(), part.numel()).view(part.shape)
            for start, (part, copies) in zip(starts, parts, strict=True)
        ]

    def run(self) -> None:
        self._packed.zero_()
        torch._foreach_copy_(self._places, self._parts)
        self._group.all_reduce(self._packed, "partial gradients").wait()
        torch._foreach_copy_(self._parts, self._places)

    def undo(self) -> None:
        """Leave each sum with the first of its copies."""
        if self._surplus:
            torch._foreach_zero_(self._surplus)


def _norms(parts: Sequence[Tensor], order: float) -> Tensor:
    return torch.stack(torch._foreach_norm(list(parts), order)).double()


def _owned_parts(entry: ParamState) -> list[Tensor]:
    parts = [piece.tensor for piece in entry.spec.owned(entry.grad) if piece.box.numel]
    if parts and sum(part.numel() for part in parts) == entry.grad.numel():
        parts = [entry.grad]
    if entry.grad.is_cuda:
        return parts
    return [run for part in parts for run in (part.view(-1).split(_CPU_NORM_RUN) if part.is_contiguous() else [part])]


@dataclass
class _Scaling:
    """One factor, by which a loop is multiplying one gradient after another."""

    given: Tensor | float
    version: int
    value: Tensor | float
    entries: dict[ParamState, None]


class Gradient:
    """The accumulators hold sums. Dividing by the count and clipping only change `scale`, which is applied once.

    Every rank knows each tensor's norm. Everything stays on the device, so nothing here makes the host wait.
    """

    def __init__(
        self,
        layout: GradientLayout,
        used: set[ParamState],
        loss_sum: Tensor,
        count: Tensor,
        squares: Tensor,
        tally: Tensor,
    ) -> None:
        self._layout, self.count = layout, count
        self.tally = tally
        """What else the step has counted."""
        self._has_updated = False
        self._divisor = count * layout.mesh.loss_copies
        self.used = used
        """The entries that have a gradient: some rank gave them one, and it has not been set to None."""
        self.zeroed: set[ParamState] = set()
        """Those of them that have been zeroed, as `zero_grad(set_to_none=False)` does."""
        self._dropped = False
        self._factor = torch.where(count == 0, 0.0, self._divisor.reciprocal())
        self.scale: Tensor | None = self._factor.to(layout.dtype)
        """What the accumulators must still be multiplied by."""
        self._at_close = squares
        self._squares: Tensor | None = squares
        """Times `_factor` squared, each tensor's squared norm. None after an edit that only a collective can follow."""
        self._scaling: _Scaling | None = None
        self._each_norm: dict[ParamState, Tensor] = {}
        self._may_update, self._edited = loss_sum.isfinite() & count.isfinite(), False
        self.skipped = ~((squares.sum() * self._factor).isfinite() & self._may_update)

    def first_update(self) -> bool:
        """True only for the first optimizer that steps with it."""
        had, self._has_updated = self._has_updated, True
        return not had

    def veto(self, skip: Tensor | bool) -> None:
        self._may_update = self._may_update & (~skip if isinstance(skip, Tensor) else not skip)
        self.skipped = self.skipped | ~self._may_update

    def judge(self, only: Collection[ParamState] | None) -> None:
        """Before an update: the user may have mended a gradient that wasn't finite, or spoilt one. With `only`, no
        other counts. Collective."""
        part = only is not None and (self._dropped or len(only) < len(self.used))
        if part or self._edited:
            self.skipped = ~(self._norm_of(only if part else None).isfinite() & self._may_update)
            self._edited = part  # So that the next optimizer is judged by its own.

    @property
    def nonfinite_index(self) -> Tensor:
        bad = ~self._at_close.isfinite()
        return torch.where(bad.any(), bad.int().argmax(), -1)

    def norm(self, order: float, entry: ParamState | None = None) -> Tensor:
        """Of one tensor, or of all. Collective, but for the 2-norm of a gradient that has at most been scaled."""
        if not order > 0:
            raise UsageError(f"A gradient's norm needs norm_type > 0, not {order}.")
        self.settle()
        layout = self._layout
        if entry is not None and order == 2 and entry in self.used:
            if entry not in self._each_norm:  # All at once, and each is handed out once: the caller may change it.
                norms = (self._known_squares().sqrt() * self._factor.abs()).to(layout.dtype)
                self._each_norm = dict(zip(layout.entries, norms.unbind(), strict=True))
            return self._each_norm.pop(entry)
        if order == 2:
            return self._norm_of(None if entry is None else ())
        chosen = [each for each in ([entry] if entry else layout.entries) if each in self.used]
        return self._other_norm([part for each in chosen for part in layout.owned[each]], order)

    def _norm_of(self, chosen: Iterable[ParamState] | None) -> Tensor:
        squares, index = self._known_squares(), self._layout.index
        if chosen is not None or self._dropped:
            places = sorted(index[each] for each in (self.used if chosen is None else chosen))
            squares = torch.stack([squares.new_zeros(()), *(squares[place] for place in places)])
        return squares.sum().sqrt() * self._factor.abs()

    def _known_squares(self) -> Tensor:
        if self._squares is None:
            self.apply_scale()
            self._squares, self._factor = self._layout.squares(), torch.ones_like(self._factor)
            self._layout.mesh.world.all_reduce(self._squares, "the gradient norm").wait()
        return self._squares

    def _other_norm(self, parts: Sequence[Tensor], order: float) -> Tensor:
        norms = torch.cat([self._factor.new_zeros(1), *([_norms(parts, order)] if parts else [])])
        largest = math.isinf(order)
        total = norms.amax() if largest else norms.pow(order).sum()
        self._layout.mesh.world.all_reduce(total, "the gradient norm", "max" if largest else "sum").wait()
        norm = total if largest else total.pow(1 / order)
        return norm if self.scale is None else norm * self.scale.abs()

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        if not float(norm_type) > 0 or (not isinstance(max_norm, Tensor) and not max_norm >= 0):
            raise UsageError(f"Clipping needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}.")
        norm = self.norm(float(norm_type))
        self._rescale((max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm.to(self._layout.dtype)

    def _rescale(self, factor: Tensor | float) -> None:
        scale = torch.ones_like(self._factor) if self.scale is None else self.scale
        self._factor, self.scale = self._factor * factor, (scale * factor).to(self._layout.dtype)
        self._each_norm = {}

    def reopen(self) -> None:
        """Turn the accumulators back into sums, for more micro-batches to add to. This object is then spent."""
        self.settle()
        self._rescale(self._divisor)
        self.apply_scale()
        for entry in self._layout.owned.keys() - self.used:
            entry.grad.zero_()
        self._layout.unsum_partial()

    def apply_scale(self) -> None:
        if self.scale is not None:
            for accumulator in self._layout.accumulators:
                accumulator.mul_(self.scale)
            self.scale = None

    # What a user may do through `.grad`. All ranks must do the same.

    def drop(self, entries: Iterable[ParamState]) -> None:
        gone = self.used.intersection(entries)
        self.used -= gone
        self.zeroed -= gone
        self._dropped |= bool(gone)

    def zero(self, entry: ParamState, mends: bool = False) -> None:
        self.settle()
        self._edited |= mends
        entry.grad.zero_()
        self.zeroed.add(entry)
        self._change_square(entry, Tensor.zero_)

    def multiply(self, entry: ParamState, factor: Tensor | float) -> None:
        """It is put off until `settle`: if all get the same factor, as in torch's clipping, only the scale changes."""
        version = torch_compat.any_version(factor) if isinstance(factor, Tensor) else 0
        now = self._scaling
        if now is None or now.given is not factor or now.version != version or entry in now.entries:
            self.settle()
            value = factor.detach().clone() if isinstance(factor, Tensor) else factor
            now = self._scaling = _Scaling(factor, version, value, {})
        now.entries[entry] = None

    def settle(self) -> None:
        """Before the gradient is read or changed."""
        owed, self._scaling = self._scaling, None
        if owed is not None and owed.entries.keys() >= self.used:
            self._rescale(owed.value)
        elif owed is not None:
            for entry in owed.entries:
                entry.grad.mul_(owed.value)
                self._change_square(entry, lambda square: square.mul_(owed.value).mul_(owed.value))

    def _change_square(self, entry: ParamState, change: Callable[[Tensor], object]) -> None:
        self._each_norm.pop(entry, None)
        if self._squares is self._at_close:
            self._squares = self._at_close.clone()
        if self._squares is not None:
            change(self._squares[self._layout.index[entry]])

    def assign(self, entry: ParamState, value: Tensor) -> None:
        if entry.spec.is_cut:
            raise GradloomError(f"Each rank has only a part of {entry.spec.name}, so its .grad can't be assigned.")
        whole = value.detach().to_dense()
        self.edit(entry, lambda piece, place: piece.copy_(whole[place]))

    def edit(self, entry: ParamState, change: Callable[[Tensor, tuple[slice, ...]], object]) -> None:
        """`change` gets each of this rank's pieces, and its place in the whole gradient."""
        self.settle()
        self.apply_scale()
        for piece in entry.spec.pieces(entry.grad):
            change(piece.tensor, piece.box.slices)
        self.used.add(entry)
        self.zeroed.discard(entry)
        self._squares, self._each_norm, self._edited = None, {}, True

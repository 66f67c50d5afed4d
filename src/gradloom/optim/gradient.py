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
        self.entries = entries
        self.accumulators = accumulators
        self.mesh = mesh
        self.index = {entry: i for i, entry in enumerate(entries)}
        trainable = [entry for entry in entries if entry.trainable]
        self.dtype = torch.float64 if any(entry.grad.dtype == torch.float64 for entry in trainable) else torch.float32
        self.owned = {entry: _owned_parts(entry) for entry in trainable}
        """Over all ranks, these parts cover each gradient exactly once."""
        self._parts = [part for parts in self.owned.values() for part in parts]
        entry_of_part = [self.index[entry] for entry, parts in self.owned.items() for _ in parts]
        self._entry_of_part = torch.tensor(entry_of_part, dtype=torch.int64, device=mesh.device)

        partial: dict[str, list[tuple[Tensor, int]]] = {axis: [] for axis in ALL + EXPERTS}
        for entry in trainable:
            for piece in entry.spec.pieces(entry.grad):
                for shard, strip in zip(entry.spec.axis_shards, piece.strips, strict=True):
                    if strip.partial and strip.copies > 1:
                        partial[shard.axis].append((piece.tensor, strip.copies))
        # All ranks must ask for a group together, also those that have no partial gradient.
        groups = {shard.axis: mesh.group((shard.axis,)) for entry in entries for shard in entry.spec.axis_shards}
        self._partial = [_PartialSums(groups[axis], parts, self.dtype) for axis, parts in partial.items() if parts]

    def sum_partial(self) -> None:
        for sums in self._partial:
            sums.all_reduce()

    def unsum_partial(self) -> None:
        for sums in self._partial:
            sums.undo()

    def squares(self) -> Tensor:
        """Returns, for each parameter, the sum of squares of the part of its gradient that this rank owns."""
        squares = torch.zeros(len(self.entries), dtype=torch.float64, device=self.mesh.device)
        if self._parts:
            squares.index_add_(0, self._entry_of_part, _norms(self._parts, 2).square())
        return squares


class _PartialSums:
    """All-reduces the gradients that are partial along one axis, such as a norm's under sequence parallelism.

    Each part comes with its number of copies, which lie on consecutive ranks. That may be fewer than the group has, as
    for a key-value head. So the buffer has a place for each set of copies, and a rank fills only that of its own set.
    One all-reduce then sums within every set.
    """

    def __init__(self, group: Group, parts: Sequence[tuple[Tensor, int]], dtype: torch.dtype) -> None:
        self._group = group
        self._parts = [part for part, _ in parts]
        self._later_copies = [part for part, copies in parts if group.rank % copies]
        *starts, size = accumulate((part.numel() * (group.size // copies) for part, copies in parts), initial=0)
        self._buffer = self._parts[0].new_empty(size, dtype=dtype)
        self._places = [
            self._buffer.narrow(0, start + group.rank // copies * part.numel(), part.numel()).view(part.shape)
            for start, (part, copies) in zip(starts, parts, strict=True)
        ]

    def all_reduce(self) -> None:
        self._buffer.zero_()
        torch._foreach_copy_(self._places, self._parts)
        self._group.all_reduce(self._buffer, "partial gradients").wait()
        torch._foreach_copy_(self._parts, self._places)

    def undo(self) -> None:
        """Makes the gradients partial again, by leaving each sum with the first of its copies."""
        if self._later_copies:
            torch._foreach_zero_(self._later_copies)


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
class _PendingScaling:
    """One factor, by which a loop is multiplying one gradient after another."""

    factor: Tensor | float
    version: int
    value: Tensor | float
    """A copy of `factor`, which the user may yet change in place."""
    entries: dict[ParamState, None]


class Gradient:
    """The gradient of a closed step, as the accumulators times `scale`.

    The accumulators hold sums. Dividing by the count and clipping only change `scale`, which the update applies once.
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
        self.count = count
        self.tally = tally
        """The sums of whatever else the step has counted."""
        self.used = used
        """The parameters that have a gradient: some rank gave them one, and it has not been set to None."""
        self.zeroed: set[ParamState] = set()
        """The used parameters whose gradient has been zeroed, as by `zero_grad(set_to_none=False)`."""
        self._layout = layout
        self._divisor = count * layout.mesh.loss_copies
        self._norm_factor = torch.where(count == 0, 0.0, self._divisor.reciprocal())
        self.scale: Tensor | None = self._norm_factor.to(layout.dtype)
        """The factor by which the accumulators must still be multiplied, if any."""
        self._squares_at_close = squares
        self._squares: Tensor | None = squares
        """Times `_norm_factor` squared, each tensor's squared norm. None after an edit that needs a new all-reduce."""
        self._cached_norms: dict[ParamState, Tensor] = {}
        self._pending_scaling: _PendingScaling | None = None
        self._has_updated = False
        self._any_dropped = False
        self._needs_finite_check = False
        self._may_update = loss_sum.isfinite() & count.isfinite()
        self.skipped = ~((squares.sum() * self._norm_factor).isfinite() & self._may_update)

    def first_update(self) -> bool:
        """Returns True only to the first optimizer that steps with this gradient."""
        is_first = not self._has_updated
        self._has_updated = True
        return is_first

    def veto(self, skip: Tensor | bool) -> None:
        self._may_update = self._may_update & (~skip if isinstance(skip, Tensor) else not skip)
        self.skipped = self.skipped | ~self._may_update

    def check_finite(self, only: Collection[ParamState] | None) -> None:
        """Sets `skipped` anew before an update, since the user may have repaired a gradient or spoilt one.

        With `only`, no other parameter's gradient counts. Collective.
        """
        is_subset = only is not None and (self._any_dropped or len(only) < len(self.used))
        if is_subset or self._needs_finite_check:
            self.skipped = ~(self._norm_of(only if is_subset else None).isfinite() & self._may_update)
            self._needs_finite_check = is_subset  # The next optimizer must not inherit this verdict.

    @property
    def nonfinite_index(self) -> Tensor:
        nonfinite = ~self._squares_at_close.isfinite()
        return torch.where(nonfinite.any(), nonfinite.int().argmax(), -1)

    def norm(self, order: float, entry: ParamState | None = None) -> Tensor:
        """Returns one tensor's norm, or that of all. Collective, but for 2-norms of a gradient that was only scaled."""
        if not order > 0:
            raise UsageError(f"A gradient's norm needs norm_type > 0, not {order}.")
        self.flush_scaling()
        layout = self._layout
        if order != 2:
            entries = layout.entries if entry is None else [entry]
            return self._reduced_norm([part for e in entries if e in self.used for part in layout.owned[e]], order)
        if entry is None:
            return self._norm_of(None)
        if entry not in self.used:
            return self._norm_of(())
        # All norms are computed at once. Each is handed out only once, since the caller may change it.
        if entry not in self._cached_norms:
            norms = (self._known_squares().sqrt() * self._norm_factor.abs()).to(layout.dtype)
            self._cached_norms = dict(zip(layout.entries, norms.unbind(), strict=True))
        return self._cached_norms.pop(entry)

    def _norm_of(self, entries: Iterable[ParamState] | None) -> Tensor:
        """Returns the 2-norm of these parameters' gradients together, or with None of all."""
        squares = self._known_squares()
        if entries is not None or self._any_dropped:
            indices = sorted(self._layout.index[entry] for entry in (self.used if entries is None else entries))
            squares = torch.stack([squares.new_zeros(()), *(squares[index] for index in indices)])
        return squares.sum().sqrt() * self._norm_factor.abs()

    def _known_squares(self) -> Tensor:
        if self._squares is None:
            self.apply_scale()
            self._norm_factor = torch.ones_like(self._norm_factor)
            self._squares = self._layout.squares()
            self._layout.mesh.world.all_reduce(self._squares, "the gradient norm").wait()
        return self._squares

    def _reduced_norm(self, parts: Sequence[Tensor], order: float) -> Tensor:
        norms = self._norm_factor.new_zeros(1)
        if parts:
            norms = torch.cat([norms, _norms(parts, order)])
        is_max = math.isinf(order)
        total = norms.amax() if is_max else norms.pow(order).sum()
        self._layout.mesh.world.all_reduce(total, "the gradient norm", "max" if is_max else "sum").wait()
        norm = total if is_max else total.pow(1 / order)
        return norm if self.scale is None else norm * self.scale.abs()

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        if not float(norm_type) > 0 or (not isinstance(max_norm, Tensor) and not max_norm >= 0):
            raise UsageError(f"Clipping needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}.")
        norm = self.norm(float(norm_type))
        self._rescale((max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm.to(self._layout.dtype)

    def _rescale(self, factor: Tensor | float) -> None:
        scale = torch.ones_like(self._norm_factor) if self.scale is None else self.scale
        self.scale = (scale * factor).to(self._layout.dtype)
        self._norm_factor = self._norm_factor * factor
        self._cached_norms = {}

    def reopen(self) -> None:
        """Turns the accumulators back into sums, for more micro-batches to add to. This object is then spent."""
        self.flush_scaling()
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
        dropped = self.used.intersection(entries)
        self.used -= dropped
        self.zeroed -= dropped
        self._any_dropped |= bool(dropped)

    def zero(self, entry: ParamState, may_repair: bool = False) -> None:
        """With `may_repair`, a step that was to be skipped for this gradient's sake is checked again."""
        self.flush_scaling()
        self._needs_finite_check |= may_repair
        entry.grad.zero_()
        self.zeroed.add(entry)
        self._change_square(entry, Tensor.zero_)

    def multiply(self, entry: ParamState, factor: Tensor | float) -> None:
        """Waits for `flush_scaling`. If all tensors get one factor, as in torch's clipping, only `scale` changes."""
        version = torch_compat.any_version(factor) if isinstance(factor, Tensor) else 0
        pending = self._pending_scaling
        if pending is None or pending.factor is not factor or pending.version != version or entry in pending.entries:
            self.flush_scaling()
            value = factor.detach().clone() if isinstance(factor, Tensor) else factor
            pending = _PendingScaling(factor, version, value, {})
            self._pending_scaling = pending
        pending.entries[entry] = None

    def flush_scaling(self) -> None:
        """Carries out the pending multiplications. Call it before the gradient is read or changed."""
        pending = self._pending_scaling
        if pending is None:
            return
        self._pending_scaling = None
        if pending.entries.keys() >= self.used:
            self._rescale(pending.value)
            return
        for entry in pending.entries:
            entry.grad.mul_(pending.value)
            self._change_square(entry, lambda square: square.mul_(pending.value).mul_(pending.value))

    def _change_square(self, entry: ParamState, change: Callable[[Tensor], object]) -> None:
        self._cached_norms.pop(entry, None)
        if self._squares is self._squares_at_close:
            self._squares = self._squares_at_close.clone()
        if self._squares is not None:
            change(self._squares[self._layout.index[entry]])

    def assign(self, entry: ParamState, value: Tensor) -> None:
        if entry.spec.is_model_parallel:
            raise GradloomError(f"Each rank has only a part of {entry.spec.name}, so its .grad can't be assigned.")
        full = value.detach().to_dense()
        self.edit(entry, lambda piece, place: piece.copy_(full[place]))

    def edit(self, entry: ParamState, change: Callable[[Tensor, tuple[slice, ...]], object]) -> None:
        """Calls `change` with each of this rank's pieces of a gradient, and that piece's place in the full tensor."""
        self.flush_scaling()
        self.apply_scale()
        for piece in entry.spec.pieces(entry.grad):
            change(piece.tensor, piece.box.slices)
        self.used.add(entry)
        self.zeroed.discard(entry)
        self._squares = None
        self._cached_norms = {}
        self._needs_finite_check = True

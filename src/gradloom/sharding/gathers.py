"""All-gathering transient units into buffers from the pool, and freeing those buffers again.

`PrefetchOrder` decides which units to gather ahead and which to free, as pure arithmetic that the planner also runs.
`Gathers` holds the buffers and launches the collectives, whenever the `Schedule` says that it may.
"""

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from gradloom.core.ranges import named_range
from gradloom.sharding.pool import Pool, Slot
from gradloom.sharding.unit import Unit, Waitable

# A model that runs forward for ever, such as a frozen teacher, must not make its trace grow for ever.
_MAX_USES_PER_UNIT = 64
# The root and two blocks are among this many first uses, even if each is two units.
_FIRST_USES = 6
# A unit that is this many times smaller than another, such as a block's norms, doesn't count as a block.
_NEGLIGIBLE = 1000


class _UnitUse(NamedTuple):
    unit: int
    backward: bool
    """Recomputation counts as backward."""


class PrefetchOrder:
    """Expects each micro-batch to use the units in the same order as the one before.

    It records the uses of each micro-batch as a trace, and follows the last trace with a cursor. A use that the trace
    doesn't have is gathered on demand. Its answers depend only on the sequence of uses, so ranks that run alike gather
    alike. In its methods, `gathered` maps each gathered unit to whether a call is using it.

    Units are prefetched up to `depth_bytes`. With `keep`, those that the micro-batch will use again stay gathered.
    """

    def __init__(
        self, sizes: Sequence[int], first_guess: Sequence[int], depth_bytes: float, keep: bool = False
    ) -> None:
        self._sizes = sizes
        self._depth_bytes = depth_bytes
        self._keep = keep
        self._trace = [_UnitUse(unit, False) for unit in first_guess] + [
            _UnitUse(unit, True) for unit in reversed(first_guess)
        ]
        self._next_trace: list[_UnitUse] = []
        self._cursor = -1
        self._is_on_trace = False
        self._another_micro_batch_follows = False

    def begin_pass(self, last: bool) -> None:
        self._another_micro_batch_follows = not last

    def need(
        self, unit: int, backward: bool, training: bool, gathered: Mapping[int, bool]
    ) -> tuple[list[int], list[int]]:
        """Notes a use. Returns the units to free, and then those to gather."""
        self.visit(unit, backward, training or backward)
        wanted = dict.fromkeys([unit, *self.upcoming()])
        missing = [other for other in wanted if other not in gathered]
        if not missing:
            return [], []
        kept = {*wanted, *self._next_micro_batch_units()}
        if self._keep:
            kept.update(use.unit for use in self._remaining_uses())
        return [other for other, in_use in gathered.items() if not in_use and other not in kept], missing

    def visit(self, unit: int, backward: bool, training: bool) -> None:
        """Records a use, and moves the cursor to its next place in the trace, or failing that to its first."""
        use = _UnitUse(unit, backward)
        is_repeat = self._next_trace and self._next_trace[-1] == use
        if training and not is_repeat and len(self._next_trace) < _MAX_USES_PER_UNIT * len(self._sizes):
            self._next_trace.append(use)
        self._is_on_trace = False
        for start in (max(self._cursor, 0), 0):
            try:
                self._cursor = self._trace.index(use, start)
            except ValueError:
                continue
            self._is_on_trace = True
            return

    def upcoming(self) -> list[int]:
        """Returns the next unit in this direction, and those after it that fit in the depth.

        If another micro-batch continues the step, backward's last unit is followed by forward's first.
        """
        chosen: list[int] = []
        total = 0
        for unit in self.this_direction():
            if unit not in chosen:
                total += self._sizes[unit]
                if chosen and total > self._depth_bytes:
                    break
                chosen.append(unit)
        return chosen or self._next_micro_batch_units()[:1]

    def this_direction(self) -> Iterator[int]:
        """Yields the units that the rest of this forward, or of this backward, is expected to use."""
        for use in self._remaining_uses():
            if use.backward != self._trace[self._cursor].backward:
                return
            yield use.unit

    def _remaining_uses(self) -> Iterator[_UnitUse]:
        if self._is_on_trace:
            for position in range(self._cursor + 1, len(self._trace)):
                yield self._trace[position]

    def _next_micro_batch_units(self) -> list[int]:
        """Returns the units that stay gathered for the next micro-batch, if there is one.

        Its first gathers would compete with this one's last reductions. So the first two blocks stay, and before them
        the root, whose buffer no block could reuse anyway.
        """
        if not (self._another_micro_batch_follows and self._trace):
            return []
        units = [use.unit for use in self._trace[:_FIRST_USES]]
        sizes = [self._sizes[unit] for unit in units]
        large = [position for position, size in enumerate(sizes) if size >= max(sizes) / _NEGLIGIBLE]
        starts_with_root = len(large) > 1 and sizes[large[0]] != sizes[large[1]]
        kept = large[:3] if starts_with_root else large[:2]
        return units[: kept[-1] + 1]

    def end_pass(self, gathered: Mapping[int, bool]) -> list[int]:
        """Makes this micro-batch's uses the trace. Returns the units to free."""
        self._trace = self._next_trace or self._trace
        self._next_trace = []
        self._cursor = -1
        self._is_on_trace = False
        kept = self._next_micro_batch_units()
        self._another_micro_batch_follows = False
        return [unit for unit, in_use in gathered.items() if not in_use and unit not in kept]


class Gathers:
    """The buffers of the transient units that are gathered, or on their way. Units go by their indices."""

    def __init__(self, units: Sequence[Unit], pool: Pool, depth_bytes: float, keep: bool) -> None:
        self._units = units
        self._pool = pool
        self._keep = keep
        self._frees_nothing = False
        self._prefetched = sorted((unit for unit in units if unit.is_prefetched), key=lambda u: min(u.plan.params))
        self._new_order = partial(PrefetchOrder, [unit.nbytes for unit in units], depth_bytes=depth_bytes, keep=keep)
        self._order = self._new_order([unit.index for unit in self._prefetched])
        self._subset_orders: dict[Hashable, PrefetchOrder] = {}
        self._slots: dict[int, Slot] = {}
        self._in_flight: dict[int, Waitable] = {}
        self._last_use: tuple[int, bool] | None = None
        self.visits_blocks_once = False
        """Whether going back and forth between a block's units counts as one use of each, and frees none of them."""
        self._block_uses: set[tuple[int, bool]] = set()
        """With that, the uses since the last one of another block or direction."""

    @contextmanager
    def only(self, key: Hashable, units: Container[Unit]) -> Iterator[None]:
        """Expects just these units, in the order of the last time with this `key`. With `keep`, they stay gathered."""
        if key not in self._subset_orders:
            self._subset_orders[key] = self._new_order([unit.index for unit in self._prefetched if unit in units])
        usual_order = self._order
        self._order = self._subset_orders[key]
        self._frees_nothing = self._keep
        try:
            yield
            self.end_pass()
        finally:
            self._order = usual_order
            self._frees_nothing = False

    def visit(self, unit: Unit, backward: bool, training: bool) -> Sequence[int]:
        """Notes a use, and makes room. Returns the units to gather: this one, and those that come next."""
        use = unit.index, backward
        if (self._last_use == use or use in self._block_uses) and unit.index in self._slots:
            return ()
        gathered = self._gathered()
        if self.visits_blocks_once:
            self._note_block_use(unit, backward)
            gathered |= {index: True for index, _ in self._block_uses if index in gathered}
        unneeded, missing = self._order.need(unit.index, backward, training, gathered)
        self._free(unneeded)
        self._last_use = use
        return missing

    def _note_block_use(self, unit: Unit, backward: bool) -> None:
        block = unit.plan.owner
        if not block or any((self._units[i].plan.owner, back) != (block, backward) for i, back in self._block_uses):
            self._block_uses.clear()
        if block:
            self._block_uses.add((unit.index, backward))

    def _gathered(self) -> dict[int, bool]:
        return {index: self._units[index].open_scopes > 0 for index in self._slots}

    def missing(self, indices: Iterable[int]) -> list[int]:
        return [index for index in dict.fromkeys(indices) if index not in self._slots]

    def expected(self) -> list[int]:
        """Returns the all-gathers that the rest of this forward is expected to ask for."""
        return [index for index in self.missing(self._order.this_direction()) if self._units[index].is_sharded]

    def launch(self, index: int, for_peer: bool = False) -> None:
        """Starts an all-gather. The result of one that only another rank wants is dropped at once."""
        unit = self._units[index]
        unit.bucket.wait_for_weights()
        slot = self._pool.take(unit.plan.numel, unit.dtype, unit)
        with named_range(f"gather {unit.name}"):
            handle = unit.start_gather(slot)
        if for_peer:
            handle.wait()
            self._pool.give(slot)
        else:
            self._slots[index] = slot
            self._in_flight[index] = handle

    def wait(self, index: int) -> Slot:
        if index in self._in_flight:
            self._in_flight.pop(index).wait()
        return self._slots[index]

    def _free(self, indices: Iterable[int]) -> None:
        if self._frees_nothing:
            return
        for index in indices:
            self._pool.give(self.wait(index))
            del self._slots[index]
            self._last_use = None

    def free_unused(self) -> None:
        self._free(index for index, in_use in self._gathered().items() if not in_use)

    def begin_pass(self, last: bool) -> None:
        self._order.begin_pass(last)

    def end_pass(self) -> None:
        self._free(self._order.end_pass(self._gathered()))
        self._block_uses.clear()
        self._last_use = None

    def forget(self) -> None:
        """Frees the buffers of gathers that will never run."""
        self._in_flight.clear()
        self._order.begin_pass(last=True)
        self.free_unused()

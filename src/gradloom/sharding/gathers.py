"""Making weights whole for their use, and letting go of them afterwards."""

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gradloom.comm.group import Handle
from gradloom.core.ranges import named_range
from gradloom.sharding.pool import Pool, Slot
from gradloom.sharding.prefetch import PrefetchOrder
from gradloom.sharding.unit import Unit


class Gathers:
    """The transient units that are whole or on their way. The `Schedule` says when a gather may be launched."""

    def __init__(self, units: Sequence[Unit], pool: Pool, depth_bytes: float, keep: bool) -> None:
        self._units, self._pool = units, pool
        transient = sorted((unit for unit in units if unit.is_expected), key=lambda unit: min(unit.plan.params))
        self._new_order = partial(PrefetchOrder, [unit.nbytes for unit in units], depth_bytes=depth_bytes, keep=keep)
        self._transient, self._keep, self._keeps_all = transient, keep, False
        self._order = self._new_order([unit.index for unit in transient])
        self._orders: dict[Hashable, PrefetchOrder] = {}
        self._slots: dict[int, Slot] = {}
        self._arriving: dict[int, Handle] = {}
        self._current: tuple[int, bool] | None = None

    @contextmanager
    def only(self, key: Hashable, units: Container[Unit]) -> Iterator[None]:
        """Expect these units, in the order of the last time with this `key`. With `keep`, they stay afterwards."""
        if key not in self._orders:
            self._orders[key] = self._new_order([unit.index for unit in self._transient if unit in units])
        usual, self._order, self._keeps_all = self._order, self._orders[key], self._keep
        try:
            yield
            self.end_pass()
        finally:
            self._order, self._keeps_all = usual, False

    def visit(self, unit: Unit, backward: bool, training: bool) -> Sequence[int]:
        """Note a use, and make room. Returns the units to gather: this one, and those that come next."""
        if self._current == (unit.index, backward) and unit.index in self._slots:
            return ()
        released, missing = self._order.need(unit.index, backward, training, self._whole())
        self._release(released)
        self._current = unit.index, backward
        return missing

    def _whole(self) -> dict[int, bool]:
        return {index: self._units[index].holds > 0 for index in self._slots}

    def missing(self, indices: Iterable[int]) -> list[int]:
        return [index for index in dict.fromkeys(indices) if index not in self._slots]

    def expected(self) -> list[int]:
        """The gathers that the rest of this forward is expected to ask for."""
        return self.missing(self._order.this_direction())

    def launch(self, index: int, for_peer: bool = False) -> None:
        unit = self._units[index]
        unit.bucket.await_weights()
        slot = self._pool.take(unit.plan.numel, unit.dtype, unit)
        with named_range(f"gather {unit.name}"):
            handle = unit.gather_group.all_gather(slot.tensor, unit.shard, unit.name)
        if for_peer:
            handle.wait()
            self._pool.give(slot)
        else:
            self._slots[index], self._arriving[index] = slot, handle

    def wait(self, index: int) -> Slot:
        if index in self._arriving:
            self._arriving.pop(index).wait()
        return self._slots[index]

    def _release(self, indices: Iterable[int]) -> None:
        for index in () if self._keeps_all else indices:
            self._pool.give(self.wait(index))
            del self._slots[index]
            self._current = None

    def release_all(self) -> None:
        self._release(index for index, in_use in self._whole().items() if not in_use)

    def begin_pass(self, last: bool) -> None:
        self._order.begin_pass(last)

    def end_pass(self) -> None:
        self._release(self._order.end_pass(self._whole()))
        self._current = None

    def forget(self) -> None:
        """The gathers in flight will never run."""
        self._arriving.clear()
        self._order.begin_pass(last=True)
        self.release_all()

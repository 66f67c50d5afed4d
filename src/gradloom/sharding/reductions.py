"""Reducing gradients, in one order that all ranks share.

There are two levels. A *sharded* unit's gradients go into a staging buffer, which is reduce-scattered into the bucket's
accumulator in every micro-batch. A *replicated* unit's go straight into the accumulator. Each bucket's accumulator is
then reduced once a step, as soon as its units have their last gradients.
"""

from collections import deque
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from gradloom.comm.group import Handle
from gradloom.core.ranges import named_range
from gradloom.grads.ledger import Ledger, UnitGrads
from gradloom.sharding.pool import Pool, Slot
from gradloom.sharding.unit import Bucket, Unit

# On a CPU or with a narrow `comm_dtype`, each bucket in flight holds scratch of about its own size.
_MAX_IN_FLIGHT_WITH_SCRATCH = 4


class _PooledStaging:
    """Where a unit's gradients are written: its reduce-scatter's input, or without one, the accumulator itself."""

    def __init__(self, unit: Unit, pool: Pool, wait_for_scatters: Callable[[int], None]) -> None:
        self._unit = unit
        self._pool = pool
        self._wait_for_scatters = wait_for_scatters
        self._slot = None if unit.is_sharded else Slot(unit.bucket.accumulator)

    def _new_slot(self, leave_in_flight: int) -> Slot:
        self._wait_for_scatters(leave_in_flight)
        return self._pool.take(self._unit.plan.numel, self._unit.bucket.master_dtype, self)

    def buffers(self) -> list[Tensor]:
        if self._slot is None:
            self._slot = self._new_slot(leave_in_flight=1)  # These gradients are written while the last unit's travel.
        return self._unit.views.of(self._slot)

    def lend(self, member: int) -> Tensor | None:
        """The slot stays idle, but the pool hands it to no one else while the returned view of it lives."""
        if self._slot is not None or self._pool.is_lent(self):
            return None
        slot = self._new_slot(leave_in_flight=0)
        lent = self._unit.views.of(slot)[member].detach()
        self._pool.give(slot)
        return lent

    def adopt(self, lent: Tensor) -> bool:
        if self._slot is not None:
            return False
        self._slot = self._pool.take_again(lent, self)
        return self._slot is not None

    def take(self) -> Slot | None:
        slot = self._slot
        self._slot = None
        return slot


class Reductions:
    """Launches the reductions. What a rank runs decides only when they start, never which or in what order: in every
    micro-batch each sharded unit is reduce-scattered, used or not."""

    def __init__(
        self, units: Sequence[Unit], ledger: Ledger, pool: Pool, comm_dtype: torch.dtype | None, runs_ahead: bool
    ) -> None:
        self._units = units
        self._pool = pool
        self._comm_dtype = comm_dtype
        # With sharded units a peer may be waiting for us to join a gather, so we must not wait for it.
        bounded = (comm_dtype is not None or not runs_ahead) and not any(unit.is_sharded for unit in units)
        self._max_in_flight = _MAX_IN_FLIGHT_WITH_SCRATCH if bounded else 2 * len(units)
        self._staging = {
            unit: _PooledStaging(unit, pool, self._wait_for_scatters) for unit in units if unit.bucket.trainable
        }
        self._grads = {
            unit: ledger.add_unit(unit.name, [(entry.spec.name, entry.param) for entry in unit.entries], staging)
            for unit, staging in self._staging.items()
        }
        self.unit_of: dict[UnitGrads, Unit] = {grads: unit for unit, grads in self._grads.items()}
        self._scatters_in_flight: deque[tuple[Handle, Slot]] = deque()
        self._buckets_in_flight: deque[Handle] = deque()
        self._finished: set[Unit] = set()
        """The units that have had their last gradient of this step."""
        self._accumulated: set[Unit] = set()
        """The sharded units whose accumulator holds a gradient of this step, to which the next one adds."""

        # The order of the reductions. `begin_step` resets the places in these lists.
        self._sharded: list[Unit] = []
        self._replicated: list[Unit] = []
        self._buckets: list[Bucket] = []
        self._expect(self._sharded)
        backward_order = sorted(self._grads, key=lambda unit: -min(unit.plan.params))
        self.begin_step([unit.index for unit in backward_order])

    def arrival_order(self) -> tuple[int, ...]:
        """Returns the order in which this step's gradients came. Unused units go last, where they hold nothing up."""
        order = sorted(self._grads, key=lambda unit: self._grads[unit].finished_at or float("inf"))
        return tuple(unit.index for unit in order)

    def begin_step(self, unit_order: Sequence[int] = ()) -> None:
        """`unit_order` says how gradients are expected to come from now on, and must be the same on all ranks."""
        if units := [self._units[index] for index in unit_order]:
            self._sharded = [unit for unit in units if unit.is_sharded]
            self._replicated = [unit for unit in units if not unit.is_sharded]
            self._expect(self._sharded)
            # A bucket's place is that of its last unit. Replicated units come after the sharded ones, because they get
            # ready at moments that the ranks have not agreed on.
            last_first = dict.fromkeys(unit.bucket for unit in reversed(self._sharded + self._replicated))
            self._buckets = list(reversed(last_first))
        self._next_sharded = 0
        self._next_replicated = 0
        self._next_bucket = 0
        self._finished.clear()
        self._accumulated.clear()

    def resume(self) -> None:
        """Makes this step add to the last one's sums. Each stays on one rank only, so that it is counted once."""
        for bucket in self._buckets:
            if bucket.replicas.rank:
                bucket.accumulator.zero_()
            elif bucket.shards.size > 1:
                bucket.accumulator[: bucket.master_range.start].zero_()
                bucket.accumulator[bucket.master_range.stop :].zero_()
        self._accumulated.update(self._sharded)
        for unit in self._replicated:
            self._grads[unit].resume()

    def begin_pass(self, only: Container[Unit] | None = None) -> None:
        """With `only`, any gradient of another unit waits for a later pass."""
        self._wait_for_scatters()  # The last micro-batch's reductions have had all of this one's forward to end in.
        self._next_sharded = 0
        if only is not None:
            self._expect([unit for unit in self._sharded if unit in only])
        elif self._due is not self._sharded:
            self._expect(self._sharded)

    def _expect(self, due: list[Unit]) -> None:
        """Sets the sharded units that each pass reduce-scatters."""
        self._due = due
        self._position = {unit: i for units in (due, self._replicated) for i, unit in enumerate(units)}

    def forget(self) -> None:
        """Frees the staging of reductions that will never run."""
        slots = [self._staging[unit].take() for unit in self._sharded]
        slots += [slot for _, slot in self._scatters_in_flight]
        for slot in filter(None, slots):
            self._pool.give(slot)
        self._scatters_in_flight.clear()
        self._buckets_in_flight.clear()

    def ready(self, active: Unit | None) -> int:
        """Returns how many more sharded units have their complete gradient for this micro-batch."""
        return self._count_complete(self._due, self._next_sharded, active)

    def _count_complete(self, units: Sequence[Unit], start: int, active: Unit | None) -> int:
        """Counts the complete units in a row from `start`.

        `active` has just got a gradient. The units before it may be waiting for one that never comes.
        """
        reached = -1 if active is None else self._position.get(active, -1)
        end = start
        while end < len(units) and self._grads[units[end]].complete(overtaken=reached > end):
            end += 1
        return end - start

    def reduce_scatter(self, count: int, final: bool) -> None:
        """Starts the next `count` reduce-scatters. They are `final` if this is every rank's last micro-batch."""
        for unit in self._due[self._next_sharded : self._next_sharded + count]:
            self._grads[unit].seal()
            comm_dtype = self._comm_dtype_for(unit.bucket)
            if comm_dtype is not None:
                self._wait_for_scatters()  # Each holds scratch of its own size.
            staging = self._staging[unit].take()
            assert staging is not None
            with named_range(f"reduce {unit.name}"):
                handle = unit.reduce_group.reduce_scatter(
                    unit.gradient_shard, staging.tensor, unit.name, comm_dtype, add=unit in self._accumulated
                )
            self._scatters_in_flight.append((handle, staging))
            self._accumulated.add(unit)
            self._next_sharded += 1
            if final:
                self._finished.add(unit)
                self._reduce_finished_buckets(after=handle)

    def _wait_for_scatters(self, leave_in_flight: int = 0) -> None:
        """Waits for the oldest reduce-scatters, and frees their staging."""
        while len(self._scatters_in_flight) > leave_in_flight:
            handle, staging = self._scatters_in_flight.popleft()
            handle.wait()
            self._pool.give(staging)

    def finish_replicated(self, active: Unit | None) -> None:
        """In this rank's last micro-batch, starts to reduce the buckets whose replicated units are complete."""
        start = self._next_replicated
        if count := self._count_complete(self._replicated, start, active):
            for unit in self._replicated[start : start + count]:
                self._grads[unit].seal()
                self._finished.add(unit)
            self._next_replicated += count
            self._reduce_finished_buckets(after=None)

    def _reduce_finished_buckets(self, after: Handle | None) -> None:
        """`after` is the latest reduce-scatter of a sharded unit, whose result a bucket may need."""
        while self._next_bucket < len(self._buckets):
            bucket = self._buckets[self._next_bucket]
            if not self._finished.issuperset(bucket.units):
                return
            self._next_bucket += 1
            with named_range(f"reduce {bucket.name}"):
                self._reduce(bucket, after if bucket.units[0].is_sharded else None)
            while len(self._buckets_in_flight) > self._max_in_flight:
                self._buckets_in_flight.popleft().wait()

    def _reduce(self, bucket: Bucket, after: Handle | None) -> None:
        """Reduce-scatters over the bucket's shards, and then all-reduces over its replicas.

        Each collective follows the one before it on the device, so that all of this hides behind backward.
        """
        # Only the first reduction may round, or a rank's part would round twice.
        comm_dtype = None if bucket.units[0].is_sharded else self._comm_dtype_for(bucket)
        shard = bucket.accumulator[bucket.master_range]
        if bucket.shards.size > 1:
            after = bucket.shards.reduce_scatter(shard, bucket.accumulator, bucket.name, comm_dtype, after=after)
            self._buckets_in_flight.append(after)
            comm_dtype = None
        if bucket.replicas.size > 1:
            handle = bucket.replicas.all_reduce(shard, bucket.name, comm_dtype=comm_dtype, after=after)
            self._buckets_in_flight.append(handle)

    def _comm_dtype_for(self, bucket: Bucket) -> torch.dtype | None:
        return None if self._comm_dtype == bucket.master_dtype else self._comm_dtype

    def wait_all(self) -> None:
        self._wait_for_scatters()
        while self._buckets_in_flight:
            self._buckets_in_flight.popleft().wait()

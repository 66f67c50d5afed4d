"""Moving gradients from staging to the masters' ranks, in one order that all ranks share."""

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
_WITH_SCRATCH_IN_FLIGHT = 4


class _Staging:
    """Where a unit's gradients are written: its reduce-scatter's input, or without one, the accumulator itself."""

    def __init__(self, unit: Unit, pool: Pool, wait_reduce: Callable[[int], None]) -> None:
        self._unit, self._pool, self._wait_reduce = unit, pool, wait_reduce
        self._slot = None if unit.split else Slot(unit.bucket.accumulator)

    def _new_slot(self, in_flight: int) -> Slot:
        self._wait_reduce(in_flight)
        return self._pool.take(self._unit.plan.numel, self._unit.bucket.master_dtype, self)

    def buffers(self) -> list[Tensor]:
        if self._slot is None:
            self._slot = self._new_slot(1)  # These gradients are written while the last unit's travel.
        return self._unit.views.of(self._slot)

    def lend(self, member: int) -> Tensor | None:
        """The slot stays idle, but the pool hands it to no one else while this view of it lives."""
        if self._slot is not None or self._pool.is_lent(self):
            return None
        slot = self._new_slot(0)
        lent = self._unit.views.of(slot)[member].detach()
        self._pool.give(slot)
        return lent

    def adopt(self, lent: Tensor) -> bool:
        if self._slot is not None:
            return False
        self._slot = self._pool.take_again(lent, self)
        return self._slot is not None

    def take(self) -> Slot | None:
        slot, self._slot = self._slot, None
        return slot


class Reductions:
    """In every micro-batch each split unit is reduce-scattered, used or not. Each bucket is reduced once a step, as
    soon as its units are final. What a rank runs decides only when these start, never which or in what order."""

    def __init__(
        self, units: Sequence[Unit], ledger: Ledger, pool: Pool, comm_dtype: torch.dtype | None, runs_ahead: bool
    ) -> None:
        self._all, self._pool, self._comm_dtype = units, pool, comm_dtype
        # With split units a peer may be waiting for us to join a gather, so we must not wait for it.
        bounded = (comm_dtype is not None or not runs_ahead) and not any(unit.split for unit in units)
        self._most_in_flight = _WITH_SCRATCH_IN_FLIGHT if bounded else 2 * len(units)
        self._staging = {unit: _Staging(unit, pool, self.wait_reduce) for unit in units if unit.bucket.trainable}
        self._grads = {
            unit: ledger.add_unit(unit.name, [(entry.spec.name, entry.param) for entry in unit.entries], staging)
            for unit, staging in self._staging.items()
        }
        self.unit_of: dict[UnitGrads, Unit] = {grads: unit for unit, grads in self._grads.items()}
        self._scatters: deque[tuple[Handle, Slot]] = deque()
        self._in_flight: deque[Handle] = deque()
        self._final: set[Unit] = set()
        self._accumulated: set[Unit] = set()
        self._split: list[Unit] = []
        self._plain: list[Unit] = []
        self._buckets: list[Bucket] = []
        self._expect(self._split)
        self.begin_step([unit.index for unit in sorted(self._grads, key=lambda unit: -min(unit.plan.params))])

    def arrival_order(self) -> tuple[int, ...]:
        """That in which the units' gradients came in this step. Unused units go last, where they hold nothing up."""
        order = sorted(self._grads, key=lambda unit: self._grads[unit].finished_at or float("inf"))
        return tuple(unit.index for unit in order)

    def begin_step(self, order: Sequence[int] = ()) -> None:
        """`order`: that in which the units' gradients are expected from now on, the same on all ranks."""
        if units := [self._all[index] for index in order]:
            self._split = [unit for unit in units if unit.split]
            # After the split ones, because these get ready at moments that the ranks have not agreed on.
            self._plain = [unit for unit in units if not unit.split]
            self._expect(self._split)
            self._buckets = list(dict.fromkeys(unit.bucket for unit in reversed(self._split + self._plain)))[::-1]
        self._scattered = self._sealed = self._launched = 0
        self._final.clear()
        self._accumulated.clear()

    def resume(self) -> None:
        """Have this step add to the last one's sums. Each stays on one rank only, so that it is counted once."""
        for bucket in self._buckets:
            if bucket.replicas.rank:
                bucket.accumulator.zero_()
            elif bucket.shards.size > 1:
                bucket.accumulator[: bucket.own.start].zero_()
                bucket.accumulator[bucket.own.stop :].zero_()
        self._accumulated.update(self._split)
        for unit in self._plain:
            self._grads[unit].resume()

    def begin_pass(self, only: Container[Unit] | None = None) -> None:
        """With `only`, any gradient of another unit waits for a later pass."""
        self.wait_reduce()  # The last micro-batch's reductions have had all of this one's forward to end in.
        self._scattered = 0
        if only is not None or self._due is not self._split:
            self._expect(self._split if only is None else [unit for unit in self._split if unit in only])

    def _expect(self, due: list[Unit]) -> None:
        self._due, self._place = due, {unit: i for kind in (due, self._plain) for i, unit in enumerate(kind)}

    def forget(self) -> None:
        """The reductions in flight will never run."""
        for slot in (*(self._staging[unit].take() for unit in self._split), *(slot for _, slot in self._scatters)):
            if slot is not None:
                self._pool.give(slot)
        self._scatters.clear()
        self._in_flight.clear()

    def ready(self, active: Unit | None) -> int:
        """How many more split units have their whole gradient for this micro-batch."""
        return self._complete_run(self._due, self._scattered, active)

    def _complete_run(self, units: Sequence[Unit], start: int, active: Unit | None) -> int:
        """`active` has just got a gradient. Those before it in the order may be waiting for one that never comes."""
        end, reached = start, -1 if active is None else self._place.get(active, -1)
        while end < len(units) and self._grads[units[end]].complete(reached > end):
            end += 1
        return end - start

    def scatter(self, count: int, final: bool) -> None:
        """Start the next `count` reduce-scatters. They are `final` if this is every rank's last micro-batch."""
        for unit in self._due[self._scattered : self._scattered + count]:
            self._grads[unit].seal()
            if (comm_dtype := self._comm_dtype_for(unit.bucket)) is not None:
                self.wait_reduce()  # Each holds scratch of its own size.
            staging = self._staging[unit].take()
            assert staging is not None
            with named_range(f"reduce {unit.name}"):
                handle = unit.reduce_group.reduce_scatter(
                    unit.gradient_shard, staging.tensor, unit.name, comm_dtype, add=unit in self._accumulated
                )
            self._scatters.append((handle, staging))
            self._accumulated.add(unit)
            self._scattered += 1
            if final:
                self._final.add(unit)
                self._launch_buckets(after=handle)

    def wait_reduce(self, leave: int = 0) -> None:
        """Wait for the reduce-scatters in flight but for the `leave` latest, and free their staging."""
        while len(self._scatters) > leave:
            handle, staging = self._scatters.popleft()
            handle.wait()
            self._pool.give(staging)

    def seal_plain(self, active: Unit | None) -> None:
        """In this rank's last micro-batch: start on the buckets whose gradients are complete."""
        if count := self._complete_run(self._plain, self._sealed, active):
            for unit in self._plain[self._sealed : self._sealed + count]:
                self._grads[unit].seal()
                self._final.add(unit)
            self._sealed += count
            self._launch_buckets(after=None)

    def _launch_buckets(self, after: Handle | None) -> None:
        """`after`: the latest reduce-scatter of a split unit, whose result a bucket may need."""
        while self._launched < len(self._buckets) and self._final.issuperset(self._buckets[self._launched].units):
            bucket = self._buckets[self._launched]
            self._launched += 1
            with named_range(f"reduce {bucket.name}"):
                self._reduce(bucket, after if bucket.units[0].split else None)
            while len(self._in_flight) > self._most_in_flight:
                self._in_flight.popleft().wait()

    def _reduce(self, bucket: Bucket, after: Handle | None) -> None:
        """Each stage follows the one before on the device, so that all of it hides behind backward."""
        # Only the first reduction may round, or a rank's part would round twice.
        comm_dtype = None if bucket.units[0].split else self._comm_dtype_for(bucket)
        own = bucket.accumulator[bucket.own]
        if bucket.shards.size > 1:
            after = bucket.shards.reduce_scatter(own, bucket.accumulator, bucket.name, comm_dtype, after=after)
            self._in_flight.append(after)
            comm_dtype = None
        if bucket.replicas.size > 1:
            self._in_flight.append(bucket.replicas.all_reduce(own, bucket.name, comm_dtype=comm_dtype, after=after))

    def _comm_dtype_for(self, bucket: Bucket) -> torch.dtype | None:
        return None if self._comm_dtype == bucket.master_dtype else self._comm_dtype

    def wait_all(self) -> None:
        self.wait_reduce()
        while self._in_flight:
            self._in_flight.popleft().wait()

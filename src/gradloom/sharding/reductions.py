"""Moving gradients from staging to the masters' ranks, in one order that all ranks share."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradloom.core.comm import Handle
from gradloom.core.ranges import named_range
from gradloom.sharding.pool import Pool, Slot
from gradloom.sharding.unit import Bucket, Unit

# On a CPU or with a narrow wire, each bucket in flight holds scratch of about its own size.
_WITH_SCRATCH_IN_FLIGHT = 4


class _Scatter(NamedTuple):
    handle: Handle
    unit: Unit
    staging: Slot
    addend: Tensor | None
    final: bool


class Reductions:
    """In every micro-batch each split unit is reduce-scattered, used or not. Each bucket is reduced once a step, as
    soon as its units are final. What a rank runs decides only when these start, never which or in what order."""

    def __init__(self, units: Sequence[Unit], pool: Pool, wire: torch.dtype | None) -> None:
        self._pool, self._wire = pool, wire
        self._all = units
        scratch = wire is not None or any(unit.bucket.device.type == "cpu" for unit in units)
        # With split units a peer may be waiting for us to join a gather, so we must not wait for it.
        bounded = scratch and not any(unit.split for unit in units)
        self._most_in_flight = _WITH_SCRATCH_IN_FLIGHT if bounded else len(units)
        self._scatter: _Scatter | None = None
        self._in_flight: deque[tuple[Bucket, Handle, bool]] = deque()
        self._final: set[Unit] = set()
        self.reorder([unit.index for unit in sorted(units, key=lambda unit: -min(unit.plan.params))])
        self.begin_step()

    def reorder(self, indices: Sequence[int]) -> None:
        """Between steps only."""
        order = [self._all[i] for i in indices if self._all[i].bucket.trainable]
        self.split = [unit for unit in order if unit.split]
        # After the split ones, because these get ready at moments that the ranks have not agreed on.
        self.plain = [unit for unit in order if not unit.split]
        for units in (self.split, self.plain):
            for place, unit in enumerate(units):
                unit.place = place
        self._buckets = list(dict.fromkeys(unit.bucket for unit in reversed(self.split + self.plain)))[::-1]

    def begin_step(self) -> None:
        self.scattered = self._sealed = self._launched = 0
        self._final.clear()
        for unit in self.split:
            unit.accumulated = False

    def forget(self) -> None:
        if self._scatter is not None:
            self._pool.give(self._scatter.staging)
        self._scatter = None
        self._in_flight.clear()

    def ready(self, active: Unit | None) -> int:
        """How many more split units have their whole gradient for this micro-batch."""
        return _complete_run(self.split, self.scattered, active)

    def scatter(self, count: int, final: bool) -> None:
        """Start the next `count` reduce-scatters. They are `final` if this is every rank's last micro-batch."""
        for unit in self.split[self.scattered : self.scattered + count]:
            unit.page.seal()
            self.land()
            staging, group = unit.take_staging(), unit.reduce_group
            # The step's first result goes straight to the accumulator; later ones are reduced in place, then added.
            addend = staging.tensor[unit.own] if unit.accumulated else None
            with named_range(f"reduce {unit.name}"):
                handle = group.reduce_scatter(
                    unit.gradient_shard if addend is None else addend,
                    staging.tensor,
                    unit.name,
                    self._wire_for(unit.bucket),
                )
            self._scatter = _Scatter(handle, unit, staging, addend, final)
            unit.accumulated = True
            self.scattered += 1

    def land(self) -> None:
        """Finish the reduce-scatter in flight."""
        scatter, self._scatter = self._scatter, None
        if scatter is not None:
            scatter.handle.wait()
            if scatter.addend is not None:
                scatter.unit.gradient_shard.add_(scatter.addend)
            unit, staging, final = scatter.unit, scatter.staging, scatter.final
            del scatter
            self._pool.give(staging)
            if final:
                self._final.add(unit)
                self._launch_buckets()

    def seal_plain(self, active: Unit | None) -> None:
        """In this rank's last micro-batch: start on the buckets whose gradients are complete."""
        if count := _complete_run(self.plain, self._sealed, active):
            for unit in self.plain[self._sealed : self._sealed + count]:
                unit.page.seal()
                self._final.add(unit)
            self._sealed += count
            self._launch_buckets()

    def _launch_buckets(self) -> None:
        while self._launched < len(self._buckets) and self._final.issuperset(self._buckets[self._launched].units):
            bucket = self._buckets[self._launched]
            self._launched += 1
            # Only the first reduction may round, or a rank's part would round twice.
            wire = None if bucket.units[0].split else self._wire_for(bucket)
            if bucket.shards.size > 1:
                with named_range(f"reduce {bucket.name}"):
                    accumulator = bucket.accumulator
                    handle = bucket.shards.reduce_scatter(accumulator[bucket.own], accumulator, bucket.name, wire)
                self._in_flight.append((bucket, handle, True))
            else:
                self._sum_replicas(bucket, wire)
            while len(self._in_flight) > self._most_in_flight:
                self._land_bucket()

    def _wire_for(self, bucket: Bucket) -> torch.dtype | None:
        return None if self._wire == bucket.master_dtype else self._wire

    def _sum_replicas(self, bucket: Bucket, wire: torch.dtype | None) -> None:
        if bucket.replicas.size > 1:
            with named_range(f"reduce {bucket.name}"):
                handle = bucket.replicas.all_reduce(bucket.accumulator[bucket.own], bucket.name, wire=wire)
            self._in_flight.append((bucket, handle, False))

    def _land_bucket(self) -> None:
        bucket, handle, scattered = self._in_flight.popleft()
        handle.wait()
        if scattered:
            self._sum_replicas(bucket, None)

    def land_all(self) -> None:
        self.land()
        while self._in_flight:
            self._land_bucket()


def _complete_run(units: Sequence[Unit], start: int, active: Unit | None) -> int:
    """`active` has just got a gradient. Those before it in the order may be waiting for one that never comes."""
    end = start
    while end < len(units) and units[end].page.complete(active is not None and active.place > end):
        end += 1
    return end - start

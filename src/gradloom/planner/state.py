"""A rank's buffers and data-parallel traffic, from the engine's own placement and prefetcher.

A *unit* is the parameters that are gathered and reduce-scattered together, as an FSDP group is, and a *bucket* is this
rank's parts of some units. Their lasting buffers follow from the placement alone. Unsharded weights, and the *staging*
buffers in which gradients wait for their reduce-scatter, come from pools. To find those pools' peaks, a micro-batch's
order of weights is replayed against the engine's own code, on the meta device.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch

from gradloom.core.axes import Axes, Grid
from gradloom.sharding.gathers import PrefetchOrder
from gradloom.sharding.placement import BucketPlan, Param, least_prefetch_bytes, place
from gradloom.sharding.pool import Pool, Slot

WeightUse = tuple[int, ...]
"""The parameters, by index, whose units one module's call needs."""


class Traffic(NamedTuple):
    axes: Axes
    sent: float
    """Bytes that a rank sends: (n - 1) / n of the full tensor to gather or scatter it, twice that to all-reduce it."""
    calls: int
    when: Literal["micro-batch", "after backward", "before forward"]


def sent(nbytes: float, ways: int) -> float:
    return nbytes * (ways - 1) / ways


def pinned_bytes(nbytes: float) -> int:
    """torch rounds each pinned allocation up to a power of two."""
    return 1 << (math.ceil(nbytes) - 1).bit_length() if nbytes else 0


@dataclass(frozen=True)
class WeightUses:
    """The order in which a micro-batch needs weights."""

    forward: Sequence[WeightUse]
    backward: Sequence[WeightUse]
    held: WeightUse = ()
    """The parameters that stay unsharded for all of forward."""


@dataclass(frozen=True)
class Gathering:
    """What the prefetcher does in a micro-batch, by the first parameter of each unit."""

    gathers: list[int]
    """The gathers of a micro-batch in the middle of a step."""
    at_start: list[int]
    """The gathers that a step needs on top, since later micro-batches find their first units unsharded."""
    slots: list[int]
    """A unit as large as each buffer of the pool, at its peak."""


class RankBuffers:
    """The units and buckets that the engine would give rank 0 of a stage. A unit goes by its first parameter."""

    def __init__(
        self, params: Sequence[Param], grid: Grid, bucket_bytes: float, wire_itemsize: int, stage: int = 0
    ) -> None:
        self.grid = grid
        self._wire = wire_itemsize
        self.buckets = place(params, grid, bucket_bytes, stage)
        self.units = {min(unit.params): (unit, bucket) for bucket in self.buckets for unit in bucket.units}
        self.split_units = frozenset(first for first, (unit, _) in self.units.items() if unit.ways > 1)
        self.split = bool(self.split_units)
        self.transient_units = frozenset(first for first, (unit, _) in self.units.items() if unit.transient)
        self.master_elements = sum(bucket.master_numel for bucket in self.buckets if bucket.trainable)
        self._sizes = {
            i: unit.numel * (1 if unit.quantized else bucket.itemsize) for i, (unit, bucket) in self.units.items()
        }
        self._params = params
        on_host = [bucket for bucket in self.buckets if bucket.weights_on_host]
        self.weights_on_host = sum(pinned_bytes(bucket.numel * bucket.itemsize) for bucket in on_host)

    @cached_property
    def pinned_masters(self) -> int:
        """The host's bytes for the masters, if they are offloaded. Each moment takes about as many."""
        trained = (bucket for bucket in self.buckets if bucket.trainable)
        return sum(pinned_bytes(bucket.master_numel * bucket.master_itemsize) for bucket in trained)

    @cached_property
    def persistent_bytes(self) -> dict[str, int]:
        totals = {"weights": 0, "gradients": 0, "masters": 0, "moments": 0}
        for bucket in self.buckets:
            for name, nbytes in bucket.persistent_bytes().items():
                totals[name] += nbytes
            if bucket.trainable:
                totals["moments"] += 2 * bucket.master_numel * bucket.master_itemsize
        return totals

    @cache  # noqa: B019 - a plan keeps its states anyway
    def fp8_bytes(self, chosen: frozenset[int]) -> int:
        """The casts that last: of shards that travel in FP8, and of weights that stay unsharded."""
        units = [unit for unit, _ in self.units.values()]
        unsharded = (i for unit in units if not unit.transient for i in chosen.intersection(unit.params))
        return sum(unit.shard_numel for unit in units if unit.quantized) + sum(self._params[i].numel for i in unsharded)

    def _unsharded_bytes(self, units: Sequence[int]) -> int:
        return sum(map(self._sizes.__getitem__, units))

    def gathered_bytes(self, gathering: Gathering) -> int:
        return self._unsharded_bytes(gathering.slots)

    def staging_bytes(self, slots: Sequence[int]) -> int:
        return sum(self.units[i][0].numel * self.units[i][1].master_itemsize for i in slots)

    def staging(self, uses: WeightUses) -> list[int]:
        """A unit as large as each buffer of the staging pool, at its peak.

        A unit has its buffer from its first gradient until the next unit's reduction starts.
        """
        split = {i: unit for i, (unit, bucket) in self.units.items() if unit.ways > 1 and bucket.trainable}
        unit_of = {param: i for i, unit in split.items() for param in unit.params}
        writes = [dict.fromkeys(unit_of[param] for param in use if param in unit_of) for use in reversed(uses.forward)]
        if not split:
            return []
        last = {i: at for at, written in enumerate(writes) for i in written}
        pool = _WatchedPool()
        for _ in range(2):  # The second micro-batch finds the first one's buffers in the pool.
            slots: dict[int, Slot] = {}
            in_flight: list[Slot] = []
            for at, written in enumerate(writes):
                for i in written:
                    slots[i] = slots.get(i) or pool.take(split[i].numel, torch.float32, i)
                in_flight += [slots.pop(i) for i in reversed(written) if last[i] == at]
                may_stay = 1 if at + 1 < len(writes) else 0
                while len(in_flight) > may_stay:
                    pool.give(in_flight.pop(0))
        return pool.at_peak

    @cached_property
    def scratch_bytes(self) -> int:
        """A narrow wire needs a copy to send and one to receive, of each reduction in flight."""
        if self._wire >= 4 or self.grid.ways(self.grid.layout.loss_axes) == 1:
            return 0
        trained = [bucket for bucket in self.buckets if bucket.trainable]
        split = [unit.numel for bucket in trained for unit in bucket.units if unit.ways > 1]
        return 2 * self._wire * (max(split) if split else sum(sorted(bucket.numel for bucket in trained)[-4:]))

    @cached_property
    def step_traffic(self) -> list[Traffic]:
        """All but the gathers of transient weights."""
        totals: dict[tuple[Axes, Any], list[float]] = {}
        for bucket in self.buckets:
            if not bucket.trainable:
                continue
            for axes, nbytes, when in self._bucket_traffic(bucket):
                if nbytes:
                    total = totals.setdefault((axes, when), [0.0, 0])
                    total[0] += nbytes
                    total[1] += 1
        return [Traffic(axes, nbytes, int(calls), when) for (axes, when), (nbytes, calls) in totals.items()]

    def _bucket_traffic(self, bucket: BucketPlan) -> list[tuple[Axes, float, str]]:
        """Returns the axes, the bytes sent and the moment of each collective for a bucket and its units."""
        first = bucket.units[0]
        # The units' reduce-scatters, the bucket's reduce-scatter, and the all-reduce over replicas.
        traffic = [(unit.axes, sent(unit.numel * self._wire, unit.ways), "micro-batch") for unit in bucket.units]
        # Only the first of those that has several ranks travels in the wire's dtype.
        itemsize = bucket.master_itemsize if first.ways > 1 else self._wire
        traffic.append((bucket.shard_axes, sent(bucket.numel * itemsize, bucket.shard_ways), "after backward"))
        if bucket.shard_ways > 1:
            itemsize = bucket.master_itemsize
        summed = sent(bucket.master_numel * (itemsize + bucket.master_itemsize), bucket.replica_ways)
        traffic.append((bucket.replica_axes, summed, "after backward"))
        # The all-gather of the new weights: of the unit under ZeRO-2, and else of the bucket.
        if first.ways > 1 and not first.transient:
            traffic.append((first.axes, sent(first.numel * bucket.itemsize, first.ways), "before forward"))
        else:
            traffic.append(
                (bucket.shard_axes, sent(bucket.numel * bucket.itemsize, bucket.shard_ways), "before forward")
            )
        return traffic

    def fetched_bytes(self, gathering: Gathering) -> int:
        """The bytes of offloaded weights that a micro-batch copies to the GPU."""
        units = (self.units[first] for first in gathering.gathers)
        return sum(unit.shard_numel * bucket.itemsize for unit, bucket in units if bucket.weights_on_host)

    def gather_traffic(self, gathering: Gathering) -> list[Traffic]:
        parts: list[tuple[list[int], Any]] = [
            (gathering.gathers, "micro-batch"),
            (gathering.at_start, "before forward"),
        ]
        traffic = []
        for axes in dict.fromkeys(self.units[first][0].axes for gathered, _ in parts for first in gathered):
            for gathered, when in parts:
                alike = [first for first in gathered if self.units[first][0].axes == axes]
                traffic.append(
                    Traffic(axes, sent(self._unsharded_bytes(alike), self.grid.ways(axes)), len(alike), when)
                )
        return [item for item in traffic if self.grid.ways(item.axes) > 1]

    def gathering(self, uses: WeightUses) -> Gathering:
        """Replays the uses against the engine's prefetcher, with buffers on the meta device."""
        firsts = sorted(first for first, (unit, _) in self.units.items() if unit.transient)
        unit_of = {param: index for index, first in enumerate(firsts) for param in self.units[first][0].params}
        order = PrefetchOrder(
            [self._sizes[first] for first in firsts], range(len(firsts)), least_prefetch_bytes(self.buckets)
        )
        pool = _WatchedPool()
        slots: dict[int, Slot] = {}
        log = Counter[int]()

        def release(units: list[int]) -> None:
            for unit in units:
                pool.give(slots.pop(unit))

        def units_of(all_uses: Sequence[WeightUse]) -> list[list[int]]:
            """Leaves out the uses that need no unit of this stage."""
            units = ([unit_of[param] for param in use if param in unit_of] for use in all_uses)
            return [list(dict.fromkeys(some)) for some in units if some]

        root = [unit for units in units_of([uses.held]) for unit in units]
        forward = units_of(uses.forward)
        backward = units_of(uses.backward)

        def enter(use: list[int], backward: bool, held: set[int]) -> set[int]:
            """Returns the units that are then in use."""
            for unit in use:
                if unit not in held:
                    released, missing = order.need(unit, backward, True, {other: other in held for other in slots})
                    release(released)
                    for other in missing:
                        slots[other] = pool.take(self._sizes[firsts[other]], torch.uint8, firsts[other])
                        log[firsts[other]] += 1
                held = held | {unit}
            return held

        def microbatch(last: bool) -> Counter[int]:
            """Returns how often each unit is gathered."""
            log.clear()
            held = enter(root, False, set())
            for use in forward:
                enter(use, False, held)
            order.begin_pass(last)
            for use in backward:
                enter(use, True, set())
            release(order.end_pass(dict.fromkeys(slots, False)))
            return log.copy()

        def step(count: int) -> list[Counter[int]]:
            return [microbatch(last=number == count - 1) for number in range(count)]

        step(2)  # This teaches the prefetcher the order.
        (alone,) = step(1)
        _, middle, _ = step(3)
        return Gathering(list(middle.elements()), list((alone - middle).elements()), pool.at_peak)


class _WatchedPool(Pool):
    """The engine's pool, without memory. Each slot's holder is a unit's first parameter."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"))
        self.at_peak: list[int] = []

    def take(self, numel: int, dtype: torch.dtype, holder: object) -> Slot:
        before = self.peak_bytes
        slot = super().take(numel, dtype, holder)
        if self.peak_bytes > before:
            self.at_peak = [slot.holder for slot in self.slots.values() if isinstance(slot.holder, int)]
        return slot

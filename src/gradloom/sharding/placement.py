"""Where each parameter lives under a layout. Pure arithmetic.

State is sharded at two levels, and every strategy is a choice of axes for the two.

A *unit* lays full parameters end to end. If it has axes, it is sharded over them: its gradient is reduce-scattered in
every micro-batch, and under `zero=3` or `weight_shards` it is *transient*: all-gathered for each use.

A *bucket* lays this rank's parts of units end to end, and is reduced once a step: reduce-scattered over its shard
axes, among which the masters are divided, and all-reduced over its replica axes.

    strategy        unit axes    bucket shard axes    bucket replica axes
    zero=0          -            -                    all
    zero=1          -            shard                replica
    zero=2, 3       shard        -                    replica
    weight_shards   weight       as for zero=0 or 1

Parameters with other axes, as `core.axes.param_axes` gives them, have units and buckets of their own.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

from gradloom.core.axes import Axes, Grid, ParamAxes, param_axes

# In elements. GEMMs need 16-byte alignment, and run best on 128.
_ALIGN = 8
_WIDE_ALIGN = 64
_WIDE_FROM = 1 << 14

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Param:
    """What placement needs to know of a parameter."""

    name: str
    numel: int
    """The size of this rank's part under model parallelism."""
    dtype: Hashable
    itemsize: int
    trainable: bool
    matrix: bool
    owner: str | None
    """The module with which it is gathered. Under `weight_shards`, None for one that stays replicated."""
    sharded_by: Axes = ()
    """The axes along which data ranks hold different parts of it."""
    stages: tuple[int, ...] = (0,)
    """The pipeline's stages that hold it."""
    quantized: bool = False
    """Whether a copy with one byte for each element can be gathered in its place."""
    joins_previous: bool = False
    """Whether a bucket may not start with it, because one GEMM may take it together with the weight before it."""
    on_host: bool = False
    """Whether it is frozen and offloaded. Its unit is then transient under every strategy."""


@dataclass(frozen=True, kw_only=True)
class UnitPlan:
    name: str
    params: tuple[int, ...]
    """Indices into the list of parameters."""
    offsets: tuple[int, ...]
    numel: int
    axes: Axes
    ways: int
    transient: bool
    """Whether the weights are unsharded only while they are used."""
    owner: str | None
    quantized: bool

    @property
    def shard_numel(self) -> int:
        return self.numel // self.ways


@dataclass(frozen=True, kw_only=True)
class BucketPlan:
    name: str
    units: tuple[UnitPlan, ...]
    offsets: tuple[int, ...]
    numel: int
    itemsize: int
    trainable: bool
    shard_axes: Axes
    shard_ways: int
    replica_axes: Axes
    replica_ways: int
    weights_on_host: bool

    @property
    def master_itemsize(self) -> int:
        return max(4, self.itemsize)

    @property
    def master_numel(self) -> int:
        return self.numel // self.shard_ways

    def persistent_bytes(self) -> dict[str, int]:
        """Returns one rank's bytes, if no masters are offloaded. Those of the weights' dtype are the weights."""
        other_shards = sum(unit.numel - unit.shard_numel for unit in self.units if not unit.transient)
        has_separate_masters = self.trainable and self.master_itemsize != self.itemsize
        return {
            "weights": 0 if self.weights_on_host else (self.numel + other_shards) * self.itemsize,
            "gradients": self.numel * self.master_itemsize if self.trainable else 0,
            "masters": self.master_numel * self.master_itemsize if has_separate_masters else 0,
        }


WINDOW_ELEMENTS = 1 << 25
"""How much of what is offloaded is updated at once."""


def offloaded(buckets: Sequence[BucketPlan], share: float) -> list[bool]:
    """Says which buckets have their masters on the host: the fewest from the end that make up `share` of them all."""
    sizes = [bucket.master_numel if bucket.trainable else 0 for bucket in buckets]
    wanted = share * sum(sizes)
    chosen = []
    total = 0
    for size in reversed(sizes):
        chosen.append(size > 0 and total < wanted)
        total += size
    return chosen[::-1]


def default_bucket_mib(device_type: str) -> float:
    return 4.0 if device_type == "cpu" else 160.0


class _Kind(NamedTuple):
    """What parameters must have in common to share a unit or a bucket."""

    axes: ParamAxes
    dtype: Hashable
    stages: tuple[int, ...]
    trainable: bool
    quantized: bool
    on_host: bool = False


def place(params: Sequence[Param], grid: Grid, bucket_bytes: float, stage: int = 0) -> list[BucketPlan]:
    """Returns a stage's buckets, roughly in forward order. They hold each of its parameters once.

    Parameters that several stages hold have buckets of their own, which are the same on each.
    """
    sharded: dict[_Kind, list[int]] = {}
    replicated: dict[_Kind, list[int]] = {}
    for i, param in enumerate(params):
        if stage not in param.stages:
            continue
        axes = param_axes(
            grid.layout, in_unit=param.owner is not None, trainable=param.trainable, sharded_by=param.sharded_by
        )
        if param.on_host:
            kind = _Kind(axes._replace(transient=True), param.dtype, param.stages, False, False, on_host=True)
            sharded.setdefault(kind, []).append(i)
        elif grid.ways(axes.unit) > 1:
            kind = _Kind(axes, param.dtype, param.stages, param.trainable, param.quantized and axes.transient)
            sharded.setdefault(kind, []).append(i)
        else:
            axes = param_axes(grid.layout, in_unit=False, trainable=param.trainable, sharded_by=param.sharded_by)
            replicated.setdefault(_Kind(axes, param.dtype, param.stages, param.trainable, False), []).append(i)

    buckets: list[BucketPlan] = []
    for kind, members in replicated.items():
        buckets += _replicated_buckets(members, kind, params, grid, bucket_bytes)
    for kind, members in sharded.items():
        buckets += _sharded_buckets(members, kind, params, grid, bucket_bytes)
    return sorted(buckets, key=lambda bucket: min(bucket.units[0].params))


def _replicated_buckets(
    members: list[int], kind: _Kind, params: Sequence[Param], grid: Grid, bucket_bytes: float
) -> Iterator[BucketPlan]:
    """Yields buckets of one unit each, which is a run of consecutive parameters, as in DDP."""
    inseparable: list[list[int]] = []
    for i in members:
        if inseparable and params[i].joins_previous:
            inseparable[-1].append(i)
        else:
            inseparable.append([i])
    sizes = [sum(_gradient_bytes(params[i], params[i].numel) for i in group) for group in inseparable]
    for groups in _runs(inseparable, sizes, bucket_bytes):
        run = [i for group in groups for i in group]
        name = _span_name([params[i].name for i in run])
        yield _bucket([_unit(name, run, params, grid, kind.axes)], params, grid, kind.axes)


def _sharded_buckets(
    members: list[int], kind: _Kind, params: Sequence[Param], grid: Grid, bucket_bytes: float
) -> Iterator[BucketPlan]:
    """Yields buckets of units, each of which has the parameters of one owning module, as in FSDP."""
    by_owner: dict[str | None, list[int]] = {}
    for i in members:
        by_owner.setdefault(params[i].owner, []).append(i)
    # One module may own several units, whose names must differ.
    suffix = "".join(f" ({axis})" for axis in params[members[0]].sharded_by)
    if not kind.trainable:
        suffix += " (frozen)"
    if kind.quantized:
        suffix += " (linear)"
    units = [
        _unit((owner or "the model's root") + suffix, owned, params, grid, kind.axes)
        for owner, owned in by_owner.items()
    ]
    # Only one-weight units are small enough to need sharing a bucket.
    limit = bucket_bytes if grid.layout.weight_shards > 1 else 0
    sizes = [_gradient_bytes(params[unit.params[0]], unit.shard_numel) for unit in units]
    for run in _runs(units, sizes, limit):
        yield _bucket(run, params, grid, kind.axes)


def least_prefetch_bytes(buckets: Sequence[BucketPlan]) -> int:
    """Returns the least depth at which a whole block is prefetched, if blocks consist of several units.

    A block with units over different axes needs them all at once. One with a quantized or an offloaded unit goes to
    and fro between its units, so the next block's must fit beside them.
    """
    largest: dict[Axes, int] = {}
    by_owner = Counter[str | None]()
    for bucket in buckets:
        for unit in bucket.units:
            if unit.transient:
                nbytes = unit.numel * (1 if unit.quantized else bucket.itemsize)
                largest[unit.axes] = max(largest.get(unit.axes, 0), nbytes)
                by_owner[unit.owner] += nbytes
    one_block = sum(largest.values()) if len(largest) > 1 else 0
    two_blocks = [2 * by_owner[unit.owner] for bucket in buckets for unit in bucket.units if unit.quantized]
    offloaded_units = Counter(unit.owner for bucket in buckets if bucket.weights_on_host for unit in bucket.units)
    all_units = Counter(unit.owner for bucket in buckets for unit in bucket.units if unit.transient)
    two_blocks += [2 * by_owner[owner] for owner in offloaded_units if all_units[owner] > 1]
    return max([one_block, *two_blocks])


def _gradient_bytes(param: Param, numel: int) -> int:
    return numel * max(4, param.itemsize)


def _span_name(names: Sequence[str]) -> str:
    return f"{names[0]} to {names[-1]}" if len(names) > 1 else names[0]


def _runs(items: Sequence[T], sizes: Sequence[int], limit: float) -> Iterator[list[T]]:
    """Yields runs of consecutive items of at most `limit` bytes, filled from the end, where backward starts."""
    run: list[T] = []
    total = 0
    for item, size in zip(reversed(items), reversed(sizes), strict=True):
        if run and total + size > limit:
            yield run[::-1]
            run = []
            total = 0
        run.append(item)
        total += size
    yield run[::-1]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _padded(numel: int, ways: int) -> int:
    return _round_up(max(numel, 1), ways * (_WIDE_ALIGN if numel >= ways * _WIDE_FROM else _ALIGN))


def _unit(name: str, members: list[int], params: Sequence[Param], grid: Grid, axes: ParamAxes) -> UnitPlan:
    # Matrices first, so that q, k and v lie side by side even if they have biases.
    members = sorted(members, key=lambda i: not params[i].matrix)
    offsets = []
    end = 0
    for i in members:
        offsets.append(_round_up(end, _WIDE_ALIGN if params[i].numel >= _WIDE_FROM else _ALIGN))
        end = offsets[-1] + params[i].numel
    ways = grid.ways(axes.unit)
    numel = _padded(end, ways)
    return UnitPlan(
        name=name,
        params=tuple(members),
        offsets=tuple(offsets),
        numel=numel,
        axes=axes.unit,
        ways=ways,
        transient=axes.transient,
        owner=params[members[0]].owner,
        quantized=axes.transient and params[members[0]].quantized,
    )


def _bucket(units: list[UnitPlan], params: Sequence[Param], grid: Grid, axes: ParamAxes) -> BucketPlan:
    first = params[units[0].params[0]]
    *offsets, end = accumulate((unit.shard_numel for unit in units), initial=0)
    # A reduction in bf16 starts with a reduce-scatter even over replicas, so the size must divide by their number.
    scattered = grid.ways(axes.shard) if grid.ways(axes.shard) > 1 or units[0].axes else grid.ways(axes.replica)
    return BucketPlan(
        name=_span_name([unit.name for unit in units]),
        units=tuple(units),
        offsets=tuple(offsets),
        numel=_padded(end, scattered) if scattered > 1 and first.trainable else end,
        itemsize=first.itemsize,
        trainable=first.trainable,
        shard_axes=axes.shard,
        shard_ways=grid.ways(axes.shard),
        replica_axes=axes.replica,
        replica_ways=grid.ways(axes.replica),
        weights_on_host=first.on_host,
    )


def locate(
    bucket: BucketPlan, unit: int, member: int, numel: int, unit_rank: int, shard_rank: int
) -> tuple[int, int, int]:
    """Returns the span `start:stop` of a flat parameter whose masters a rank holds, and its offset in that rank's
    bucket. The rank is given by its places along the unit's axes and along the bucket's shard axes."""
    plan = bucket.units[unit]
    # In the coordinates of the rank's bucket, intersect the parameter, the unit's shard and the masters' range.
    param_start = bucket.offsets[unit] + plan.offsets[member] - unit_rank * plan.shard_numel
    shard_start = bucket.offsets[unit]
    master_start = shard_rank * bucket.master_numel
    low = max(param_start, shard_start, master_start)
    high = min(param_start + numel, shard_start + plan.shard_numel, master_start + bucket.master_numel)
    if low >= high:
        return 0, 0, master_start
    return low - param_start, high - param_start, low

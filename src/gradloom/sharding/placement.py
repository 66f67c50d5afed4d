"""Where each parameter lives under a layout. Pure arithmetic.

State is cut at two levels, and every strategy is a choice of axes for the two.

A *unit* lays whole parameters end to end. If it has axes, it is *split* over them: its gradient is reduce-scattered in
every micro-batch, and under `zero=3` or `weight_shards` its weights are gathered for each use.

A *bucket* lays this rank's parts of units end to end, and is reduced once a step: scattered over its shard axes, where
the masters are cut, and summed over its replica axes.

    strategy        unit axes    bucket shard axes    bucket replica axes
    zero=0          -            -                    all
    zero=1          -            shard                replica
    zero=2, 3       shard        -                    replica
    weight_shards   weight       as for zero=0 or 1

Under `ep`, experts have units and buckets of their own, with `expert_shard` and `expert_replica` for those axes.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gradloom.core.axes import EXPERTS, Axes, Grid, ParamAxes, param_axes

# In elements. GEMMs need 16-byte alignment, and run best on 128.
_ALIGN, _WIDE_ALIGN, _WIDE_FROM = 8, 64, 1 << 14


@dataclass(frozen=True, kw_only=True)
class Param:
    """What placement needs to know of a parameter."""

    name: str
    numel: int
    """After its cuts."""
    dtype: Hashable
    itemsize: int
    trainable: bool
    matrix: bool
    owner: str | None
    """The module with which it is gathered. Under `weight_shards`, None for one that stays whole."""
    cut: Axes = ()
    """The axes along which ranks hold different parts of it."""
    stages: tuple[int, ...] = (0,)
    """The pipeline's stages that hold it."""
    fp8: bool = False
    """Whether it can be gathered as FP8. If it is transient, it then shares a unit only with its like."""
    joins_previous: bool = False
    """Whether a bucket may not start with it, because one GEMM may take it together with the weight before it."""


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
    """Whether the weights are whole only while they are used."""
    owner: str | None
    fp8: bool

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

    @property
    def master_itemsize(self) -> int:
        return max(4, self.itemsize)

    @property
    def master_numel(self) -> int:
        return self.numel // self.shard_ways

    def persistent_bytes(self) -> dict[str, int]:
        """Per rank, without offload. Masters of the weights' own dtype are the weights themselves."""
        whole = sum(unit.numel - unit.shard_numel for unit in self.units if not unit.transient)
        separate = self.trainable and self.master_itemsize != self.itemsize
        return {
            "weights": (self.numel + whole) * self.itemsize,
            "gradients": self.numel * self.master_itemsize * self.trainable,
            "masters": self.master_numel * self.master_itemsize * separate,
        }


WINDOW_ELEMENTS = 1 << 25
"""How much of what is offloaded is updated at once."""


def offloaded(buckets: Sequence[BucketPlan], share: float) -> list[bool]:
    """Which buckets have their masters on the host: the fewest from the end that make up `share` of all masters."""
    sizes = [bucket.master_numel * bucket.trainable for bucket in buckets]
    later = list(accumulate(reversed(sizes), initial=0))
    return [size > 0 and after < share * later[-1] for size, after in zip(sizes, reversed(later[:-1]), strict=True)]


def default_bucket_mib(device_type: str) -> float:
    return 4.0 if device_type == "cpu" else 160.0


def place(params: Sequence[Param], grid: Grid, bucket_bytes: float, stage: int = 0) -> list[BucketPlan]:
    """A stage's buckets, roughly in forward order. They hold each of its parameters once. What several stages hold has
    buckets of its own, which are the same on each."""
    owned: dict[tuple[ParamAxes, Hashable, bool], dict[str | None, list[int]]] = {}
    loose: dict[tuple[ParamAxes, Hashable, bool], list[int]] = {}
    for i, param in enumerate(params):
        if stage not in param.stages:
            continue
        kind = param.dtype, param.stages
        axes = param_axes(grid.layout, in_unit=param.owner is not None, trainable=param.trainable, cut=param.cut)
        if grid.ways(axes.unit) > 1:
            owned.setdefault((axes, (kind, param.fp8 and axes.transient), param.trainable), {}).setdefault(
                param.owner, []
            ).append(i)
        else:
            axes = param_axes(grid.layout, in_unit=False, trainable=param.trainable, cut=param.cut)
            loose.setdefault((axes, kind, param.trainable), []).append(i)

    buckets: list[BucketPlan] = []
    for (axes, _, _), members in loose.items():
        groups: list[list[int]] = []
        for i in members:
            if groups and params[i].joins_previous:
                groups[-1].append(i)
            else:
                groups.append([i])
        sizes = [sum(_bytes(params[i], params[i].numel) for i in group) for group in groups]
        for chosen in _runs(range(len(groups)), sizes, bucket_bytes):
            run = [i for group in chosen for i in groups[group]]
            name = params[run[0]].name + (f" to {params[run[-1]].name}" if len(run) > 1 else "")
            buckets.append(_bucket([_unit(name, run, params, grid, axes)], params, grid, axes))
    for (axes, _, trainable), owners in owned.items():
        fp8 = axes.transient and params[next(iter(owners.values()))[0]].fp8
        note = " (experts)" * (axes.unit[0] in EXPERTS) + " (frozen)" * (not trainable) + " (linear)" * fp8
        units = [
            _unit((owner or "the model's root") + note, members, params, grid, axes)
            for owner, members in owners.items()
        ]
        # Only one-weight units are small enough to need sharing a bucket.
        limit = bucket_bytes if grid.layout.weight_shards > 1 else 0
        sizes = [_bytes(params[unit.params[0]], unit.shard_numel) for unit in units]
        runs = _runs(range(len(units)), sizes, limit)
        buckets += [_bucket([units[i] for i in run], params, grid, axes) for run in runs]
    return sorted(buckets, key=lambda bucket: min(bucket.units[0].params))


def least_prefetch_bytes(buckets: Sequence[BucketPlan]) -> int:
    """A block whose experts are a unit of their own needs both of its units at once, so both must be on their way.
    One with FP8 weights goes to and fro between its units, so the next block's must fit beside them."""
    largest: dict[Axes, int] = {}
    by_owner = Counter[str | None]()
    for bucket in buckets:
        for unit in (unit for unit in bucket.units if unit.transient):
            nbytes = unit.numel * (1 if unit.fp8 else bucket.itemsize)
            largest[unit.axes] = max(largest.get(unit.axes, 0), nbytes)
            by_owner[unit.owner] += nbytes
    narrow = [2 * by_owner[unit.owner] for bucket in buckets for unit in bucket.units if unit.fp8]
    return max([sum(largest.values()) if len(largest) > 1 else 0, *narrow])


def _bytes(param: Param, numel: int) -> int:
    return numel * max(4, param.itemsize)


def _runs(items: Sequence[int], sizes: Sequence[int], limit: float) -> Iterator[list[int]]:
    """Consecutive items of at most `limit` bytes together, filled from the end, where backward starts."""
    run: list[int] = []
    total = 0
    for item, size in zip(reversed(items), reversed(sizes), strict=True):
        if run and total + size > limit:
            yield run[::-1]
            run, total = [], 0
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
    offsets, end = [], 0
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
        fp8=axes.transient and params[members[0]].fp8,
    )


def _bucket(units: list[UnitPlan], params: Sequence[Param], grid: Grid, axes: ParamAxes) -> BucketPlan:
    first = params[units[0].params[0]]
    shard_axes, replica_axes = axes.shard, axes.replica
    *offsets, end = accumulate((unit.shard_numel for unit in units), initial=0)
    # A bf16 wire scatters over the first axes that reduce, be they replica axes.
    scattered = grid.ways(shard_axes) if grid.ways(shard_axes) > 1 or units[0].axes else grid.ways(replica_axes)
    return BucketPlan(
        name=units[0].name + (f" to {units[-1].name}" if len(units) > 1 else ""),
        units=tuple(units),
        offsets=tuple(offsets),
        numel=_padded(end, scattered) if scattered > 1 and first.trainable else end,
        itemsize=first.itemsize,
        trainable=first.trainable,
        shard_axes=shard_axes,
        shard_ways=grid.ways(shard_axes),
        replica_axes=replica_axes,
        replica_ways=grid.ways(replica_axes),
    )


def locate(
    bucket: BucketPlan, unit: int, member: int, numel: int, unit_index: int, shard_index: int
) -> tuple[int, int, int]:
    """A parameter's span `start:stop` in one rank's masters, and where that begins in the rank's bucket."""
    plan = bucket.units[unit]
    origin = bucket.offsets[unit] + plan.offsets[member] - unit_index * plan.shard_numel
    low = max(origin, bucket.offsets[unit], shard_index * bucket.master_numel)
    high = min(origin + numel, bucket.offsets[unit] + plan.shard_numel, (shard_index + 1) * bucket.master_numel)
    return (low - origin, high - origin, low) if low < high else (0, 0, shard_index * bucket.master_numel)

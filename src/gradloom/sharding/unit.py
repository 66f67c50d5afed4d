"""The weights of units and buckets. `placement` explains the two."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Protocol

import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.absent import blank, make_absent
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.core.ranges import named_range
from gradloom.core.spec import ParamSpec
from gradloom.kernels.adamw import take_edits
from gradloom.sharding import pool
from gradloom.sharding.guard import Guard, set_data
from gradloom.sharding.placement import WINDOW_ELEMENTS, BucketPlan, locate

Specs = Sequence[tuple[nn.Parameter, ParamSpec]]


class Arrival(Protocol):
    def wait(self) -> None: ...


def write_back(shard: Tensor, gathered: Tensor) -> None:
    """After every use, since a change through `.data` leaves no sign."""
    shard.copy_(gathered)


class Unit:
    """Parameters that are stored and communicated together."""

    def __init__(self, bucket: "Bucket", position: int, index: int, specs: Specs, mesh: Mesh, guard: Guard) -> None:
        self.plan = plan = bucket.plan.units[position]
        self.bucket, self.name, self.index = bucket, plan.name, index
        self.split = plan.ways > 1
        self.dtype, self.nbytes = bucket.dtype, plan.numel * bucket.dtype.itemsize
        self.is_expected = plan.transient and not plan.fp8
        """Whether a model's call is likely to gather it."""
        self.gather_group, self.reduce_group = mesh.group(plan.axes, "gather"), mesh.group(plan.axes, "reduce")
        offset, size = bucket.plan.offsets[position], plan.shard_numel
        self.shard, self.gradient_shard = (
            flat[offset : offset + size] for flat in (bucket.weights, bucket.accumulator)
        )
        self._own = slice(self.gather_group.rank * size, (self.gather_group.rank + 1) * size)
        self.entries = [self._entry(position, at, *specs[i], mesh.layout.pp > 1) for at, i in enumerate(plan.params)]
        self.params = [entry.param for entry in self.entries]
        self.members = {id(param): i for i, param in enumerate(self.params)}
        shapes = [entry.spec.local_shape for entry in self.entries]
        self.views = pool.Views(shapes, plan.offsets)
        self.holds = 0
        """How many calls are using the gathered weights."""
        self.uses = 0
        """How many have."""
        self._guard = guard
        self._slot = None if plan.transient else pool.Slot(bucket.whole_weights)
        self._absent = [blank(shape, bucket.dtype, bucket.device) for shape in shapes] if plan.transient else []

    def _entry(self, position: int, member: int, param: nn.Parameter, spec: ParamSpec, staged: bool) -> ParamState:
        bucket, numel = self.bucket, math.prod(spec.local_shape)
        start, stop, at = locate(bucket.plan, position, member, numel, self.gather_group.rank, bucket.shards.rank)
        return ParamState(
            param=param,
            spec=replace(spec, span=(start, stop), primary=spec.primary and bucket.replicas.rank == 0),
            trainable=bucket.trainable,
            weight=bucket.weights.narrow(0, at, stop - start),
            master=bucket.masters.narrow(0, at - bucket.own.start, stop - start),
            grad=bucket.accumulator[at : at + stop - start],
            is_sharded=self.split or bucket.shards.size > 1 or spec.is_cut or staged,
            offloaded=bucket.offloaded,
        )

    def narrowed(self, index: int) -> "Unit":
        """A twin of a byte for each element, which is only ever gathered. No parameter points at it."""
        twin = copy.copy(self)
        twin.index, twin.name, twin.is_expected = index, f"{self.name} in FP8", True
        twin.shard = torch.zeros_like(self.shard, dtype=torch.uint8)
        twin.dtype, twin.nbytes = torch.uint8, self.plan.numel
        return twin

    def own_part(self, param: Tensor) -> slice:
        """Of `shard`, that which holds this parameter."""
        member = self.members[id(param)]
        start = self.plan.offsets[member] - self._own.start
        return slice(max(start, 0), min(start + math.prod(self.entries[member].spec.local_shape), len(self.shard)))

    def take_over(self) -> None:
        """Point the parameters at the buffers, and drop the values that they had."""
        for param, data in zip(self.params, self.views.of(self._slot) if self._slot else self._absent, strict=True):
            _point_at(param, data)

    @property
    def is_whole(self) -> bool:
        return self._slot is not None

    def guard(self) -> None:
        self._guard.apply(self.params)

    def unguard(self) -> None:
        self._guard.remove(self.params)

    def hold(self, slot: pool.Slot | None) -> None:
        """The first call brings the gathered weights, and the parameters then point at them."""
        if slot is not None:
            self._slot = slot
            self.unguard()
            for param, view in zip(self.params, self.views.of(slot), strict=True):
                set_data(param, view)
        self.holds, self.uses = self.holds + 1, self.uses + 1

    def let_go(self) -> None:
        self.holds -= 1
        if not self.holds and self._slot is not None:
            with torch_compat.no_dispatch_modes():
                reclaim([self])
                write_back(self.shard, self._slot.tensor[self._own])
                for param, absent in zip(self.params, self._absent, strict=True):
                    set_data(param, absent)
            self._slot = None
            self.guard()

    def assigned(self) -> Iterator[tuple[ParamState, Tensor]]:
        """The whole weights whose `.data` the user has assigned, each with its place in the buffer."""
        for entry, view in zip(self.entries, self.views.of(self._slot) if self._slot else (), strict=False):
            if not entry.param.is_set_to(view):
                yield entry, view

    def values_outside(self) -> Iterator[tuple[ParamState, Tensor]]:
        """The weights whose values may not be those of the shard: assigned ones, and all that are gathered for now.
        Each comes with its local tensor, flattened."""
        if self.is_whole:
            for entry in self.entries if self.plan.transient else [entry for entry, _ in self.assigned()]:
                _check_assigned(entry, entry.param.data)
                yield entry, entry.param.data.reshape(-1)

    def take_assigned(self) -> list[tuple[Tensor, Tensor]]:
        """Points the assigned parameters of a gathered unit back at its buffer, without changing that buffer, which the
        user may hold as a backup. Returns the copies to make once the unit is resharded, as (target, values)."""
        copies = []
        for entry, view in list(self.assigned()):
            values, entry.param.data = entry.param.data, view
            _check_assigned(entry, values)
            part = self.own_part(entry.param)
            if part.start < part.stop:
                start = self._own.start + part.start - self.plan.offsets[self.members[id(entry.param)]]
                copies.append((self.shard[part], values.reshape(-1)[start : start + part.stop - part.start].clone()))
        return copies


def _check_assigned(entry: ParamState, values: Tensor) -> None:
    if (values.shape, values.dtype) != (entry.spec.local_shape, entry.weight.dtype):
        what = f"{tuple(values.shape)} and {values.dtype}"
        raise GradloomError(f"{entry.spec.name} can't change to {what}. Do that before parallelize.")


def _point_at(param: nn.Parameter, data: Tensor) -> None:
    param.grad = None
    if param.is_meta:
        # `.data` can't leave the meta device.
        replacement = type(param)(data.new_empty(0), param.requires_grad)
        vars(replacement).update(vars(param))
        torch.utils.swap_tensors(param, replacement)
    param.data = data


def entry_elsewhere(param: nn.Parameter, spec: ParamSpec, dtype: torch.dtype, device: torch.device) -> ParamState:
    """For a parameter of another stage: it holds no element."""
    weight = torch.empty(0, dtype=dtype, device=device)
    master = weight.to(torch.promote_types(dtype, torch.float32) if param.requires_grad else dtype)
    return ParamState(
        param=param,
        spec=replace(spec, primary=False),
        trainable=param.requires_grad,
        weight=weight,
        master=master,
        grad=torch.empty_like(master),
        is_sharded=True,
    )


def give_up(entry: ParamState) -> None:
    _point_at(entry.param, blank(entry.spec.local_shape, entry.weight.dtype, entry.weight.device))
    make_absent(entry.param, entry.spec.name)


def reclaim(units: Iterable[Unit]) -> None:
    """Copies assigned `.data` into the buffers, and points the parameters back there.

    In plain PyTorch, an assignment leaves the old values to whoever still holds them, as after `backup = p.data`. Here
    they are about to be overwritten, so such tensors first get memory of their own.
    """
    with torch_compat.no_dispatch_modes():
        assigned = [(unit, entry, view) for unit in units for entry, view in unit.assigned()]
    if not assigned:
        return
    # Read all before writing any, since one parameter may have been given another's memory.
    new_values = [entry.param.data.clone() for _, entry, _ in assigned]
    for _, entry, view in assigned:
        entry.param.data = view
    with torch_compat.no_torch_function():
        for alias in pool.outside_aliases({unit._slot: unit.params for unit, _, _ in assigned if unit._slot}):
            if any(0 <= alias.data_ptr() - view.data_ptr() < view.nbytes for _, _, view in assigned):
                with torch.inference_mode(alias.is_inference()):
                    alias.data = alias.detach().clone()
    for (_, entry, view), values in zip(assigned, new_values, strict=True):
        _check_assigned(entry, values)
        view.copy_(values)


def open_groups(plans: Iterable[BucketPlan], mesh: Mesh) -> None:
    """All ranks must ask for a group together, also those whose own buckets have no use for it."""
    for plan in plans:
        for axes in (plan.shard_axes, plan.replica_axes):
            mesh.group(axes, "step")
        for axes, purpose in product(((), plan.units[0].axes), ("gather", "reduce")):
            mesh.group(axes, purpose)


class Bucket:
    """This rank's persistent buffers for one or more units: compute weights, gradient accumulator and masters."""

    def __init__(
        self,
        plan: BucketPlan,
        dtype: torch.dtype,
        indices: Iterator[int],
        specs: Specs,
        mesh: Mesh,
        guard: Guard,
        offloaded: bool,
    ) -> None:
        self.plan, self.name, self.trainable, self.offloaded = plan, plan.name, plan.trainable, offloaded
        self.dtype, self.device = dtype, mesh.device
        self.master_dtype = torch.promote_types(dtype, torch.float32) if plan.trainable else dtype
        self.shards, self.replicas = mesh.group(plan.shard_axes, "step"), mesh.group(plan.replica_axes, "step")
        self.own = slice(self.shards.rank * plan.master_numel, (self.shards.rank + 1) * plan.master_numel)
        """The part whose masters are here."""
        self.arriving: Arrival | None = None
        self.updates = 0

        # Under zero=2 the weights stay whole, and the bucket is this rank's part of them.
        first = plan.units[0]
        spread = mesh.group(() if first.transient else first.axes, "gather")
        self.regather_group = spread if spread.size > 1 else self.shards
        self.whole_weights = torch.zeros(plan.numel * spread.size, dtype=dtype, device=self.device)
        self.weights = self.whole_weights.chunk(spread.size)[spread.rank]
        if offloaded:
            self.masters = mesh.host_link.empty((plan.master_numel,), self.master_dtype).zero_()
        else:
            self.masters = self.weights[self.own].to(self.master_dtype)
        self.has_own_masters = offloaded or self.master_dtype != dtype
        self.accumulator = pool.allocate(plan.numel * plan.trainable, self.master_dtype, self.device)
        self.units = [Unit(self, position, next(indices), specs, mesh, guard) for position in range(len(plan.units))]

    def count_change(self) -> None:
        self.updates += 1

    def cast(self) -> None:
        if self.has_own_masters:
            self.weights[self.own].copy_(self.masters)

    def publish(self) -> None:
        """This rank's part of the weights has changed: start bringing them up to date on all ranks."""
        mine = self.weights[self.own]
        self.count_change()
        for unit in self.units:
            if not unit.plan.transient:
                # So that autograd still refuses a backward through weights that have changed since its forward.
                torch.autograd.graph.increment_version(unit.params)
        if self.regathers:
            with named_range(f"gather {self.name}"):
                self.expect(self.regather_group.all_gather(self.whole_weights, mine, self.name))

    @property
    def regathers(self) -> bool:
        """Whether an update is followed by an all-gather."""
        return self.regather_group.size > 1

    def expect(self, arrival: Arrival) -> None:
        """Have the first use of these weights wait for `arrival`."""
        self.arriving = arrival
        for unit in self.units:
            unit.guard()

    def await_weights(self) -> None:
        if self.arriving is not None:
            handle, self.arriving = self.arriving, None
            with torch_compat.no_dispatch_modes():
                handle.wait()
            for unit in self.units:
                if unit.is_whole:
                    unit.unguard()

    def adopt_edits(self) -> None:
        """Carry the user's changes of the compute weights over to the masters, which elsewhere keep their low bits."""
        if self.offloaded:
            parts = (flat.split(WINDOW_ELEMENTS) for flat in (self.masters, self.weights[self.own]))
            for stored, weights in zip(*parts, strict=True):
                take_edits(masters := stored.to(self.device), weights)
                stored.copy_(masters)
        elif self.has_own_masters:
            take_edits(self.masters, self.weights[self.own])

"""The weight buffers of units and buckets, and the moves of weights between them. `placement` explains the two levels.

A weight exists in up to three forms on a rank. Its *master* is the fp32 shard that the optimizer updates. Its *shard*
in the compute dtype is what an all-gather sends. Its *unsharded* form is what the parameter's `.data` points at: for
good under `zero` 0 to 2, and for a *transient* unit only between `unshard` and `reshard`.

Under `offload_weights`, a frozen unit's shard is in pinned host memory, and gathering it starts with a copy from there.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.core.ranges import named_range
from gradloom.core.remote import empty_placeholder, make_remote
from gradloom.core.spec import ParamSpec
from gradloom.kernels.adamw import copy_edits_to_master
from gradloom.sharding import pool
from gradloom.sharding.guard import Guard, set_data
from gradloom.sharding.placement import WINDOW_ELEMENTS, BucketPlan, locate

Specs = Sequence[tuple[nn.Parameter, ParamSpec]]


class Waitable(Protocol):
    def wait(self) -> None: ...


class _Copy(NamedTuple):
    wait: Callable[[], None]


def write_back(shard: Tensor, gathered: Tensor) -> None:
    """Copies this rank's part of a gathered unit to its shard. A change through `.data` leaves no sign, so every use
    ends with this."""
    shard.copy_(gathered)


class Unit:
    """Parameters that lie end to end in one flat buffer, and are all-gathered and reduce-scattered together."""

    def __init__(self, bucket: "Bucket", position: int, index: int, specs: Specs, mesh: Mesh, guard: Guard) -> None:
        plan = bucket.plan.units[position]
        self.plan = plan
        self.bucket = bucket
        self.name = plan.name
        self.index = index
        self.dtype = bucket.dtype
        self.nbytes = plan.numel * bucket.dtype.itemsize
        self.is_sharded = plan.ways > 1
        self.is_prefetched = plan.transient and not plan.quantized
        """Whether a call of the model is expected to gather it. If it has a quantized copy, that is gathered."""
        self.gather_group = mesh.group(plan.axes, "gather")
        self.reduce_group = mesh.group(plan.axes, "reduce")

        offset = bucket.plan.offsets[position]
        self.shard = bucket.weights[offset : offset + plan.shard_numel]
        self.gradient_shard = bucket.accumulator[offset : offset + plan.shard_numel]
        shard_start = self.gather_group.rank * plan.shard_numel
        self._shard_range = slice(shard_start, shard_start + plan.shard_numel)
        """Where this rank's shard lies in the unsharded unit."""

        has_stages = mesh.stages > 1
        self.entries = [self._entry(position, member, *specs[i], has_stages) for member, i in enumerate(plan.params)]
        self.params = [entry.param for entry in self.entries]
        self.members = {id(param): member for member, param in enumerate(self.params)}
        shapes = [entry.spec.local_shape for entry in self.entries]
        self.views = pool.Views(shapes, plan.offsets)

        self.open_scopes = 0
        """How many calls are using the unsharded weights now."""
        self.unshard_count = 0
        """How many calls have ever used them."""
        self.slot = None if plan.transient else pool.Slot(bucket.full_weights)
        """The buffer that the parameters point into, or None while they are sharded."""
        self.may_be_changed = False
        """Whether code that could change the weights without a sign has had them since they were unsharded."""
        self.runs_users_code: Callable[[], bool] = lambda: True
        """Whether the call of the module that owns it is such code."""
        self._versions: list[int] = []
        self._guard = guard
        self._placeholders = (
            [empty_placeholder(shape, bucket.dtype, bucket.device) for shape in shapes] if plan.transient else []
        )

    def _entry(self, position: int, member: int, param: nn.Parameter, spec: ParamSpec, has_stages: bool) -> ParamState:
        bucket = self.bucket
        numel = math.prod(spec.local_shape)
        start, stop, offset = locate(bucket.plan, position, member, numel, self.gather_group.rank, bucket.shards.rank)
        return ParamState(
            param=param,
            spec=replace(spec, span=(start, stop), primary=spec.primary and bucket.replicas.rank == 0),
            trainable=bucket.trainable,
            weight=bucket.weights.narrow(0, offset, stop - start),
            master=bucket.masters.narrow(0, offset - bucket.master_range.start, stop - start),
            grad=bucket.accumulator[offset : offset + stop - start],
            is_sharded=self.is_sharded or bucket.shards.size > 1 or spec.is_model_parallel or has_stages,
            offloaded=bucket.offloaded,
        )

    def quantized_copy(self, index: int) -> "Unit":
        """Returns a unit of the same layout with one byte for each element. No parameter ever points at it."""
        quantized = copy.copy(self)
        quantized.index = index
        quantized.name = f"{self.name}, quantized"
        quantized.is_prefetched = True
        quantized.shard = torch.zeros_like(self.shard, dtype=torch.uint8)
        quantized.dtype = torch.uint8
        quantized.nbytes = self.plan.numel
        return quantized

    def range_in_shard(self, param: Tensor) -> slice:
        """Returns the part of `shard` that belongs to this parameter. If there is none, `stop <= start`."""
        member = self.members[id(param)]
        start = self.plan.offsets[member] - self._shard_range.start
        stop = start + math.prod(self.entries[member].spec.local_shape)
        return slice(max(start, 0), min(stop, len(self.shard)))

    def point_params_at_buffers(self) -> None:
        """Drops the parameters' own memory. While they are sharded they get placeholders, which have none."""
        targets = self.views.of(self.slot) if self.slot else self._placeholders
        for param, data in zip(self.params, targets, strict=True):
            _point_at(param, data)

    @property
    def is_unsharded(self) -> bool:
        return self.slot is not None

    def guard(self) -> None:
        self._guard.apply(self.params)

    def unguard(self) -> None:
        self._guard.remove(self.params)

    def unshard(self, gathered: pool.Slot | None) -> None:
        """Opens a scope. The outermost one passes the all-gather's result, at which the parameters then point."""
        if gathered is not None:
            self.slot = gathered
            self.unguard()
            for param, view in zip(self.params, self.views.of(gathered), strict=True):
                set_data(param, view)
            if self.bucket.plan.weights_on_host:
                self._versions = self.versions()
        self.open_scopes += 1
        self.unshard_count += 1

    def reshard(self) -> None:
        """Closes a scope. The outermost one keeps any change to the weights, and leaves the parameters guarded."""
        self.open_scopes -= 1
        if not self.open_scopes and self.slot is not None:
            with torch_compat.no_dispatch_modes():
                needs_write_back = self._needs_write_back()
                copy_assigned_data([self])
                if needs_write_back:
                    write_back(self.shard, self.slot.tensor[self._shard_range])
                for param, placeholder in zip(self.params, self._placeholders, strict=True):
                    set_data(param, placeholder)
            self.slot = None
            self.may_be_changed = False
            self.guard()

    def versions(self) -> list[int]:
        with torch_compat.no_torch_function():
            return list(map(torch_compat.version, self.params))

    def _needs_write_back(self) -> bool:
        """A copy to the host makes the host wait, so it is left out where nothing can have changed the weights."""
        if not self.bucket.plan.weights_on_host or self.may_be_changed or self.runs_users_code():
            return True
        return self.versions() != self._versions or any(self.assigned())

    def start_gather(self, slot: pool.Slot) -> Waitable:
        """Starts to fill `slot` with the unsharded weights."""
        if not self.bucket.plan.weights_on_host:
            return self.gather_group.all_gather(slot.tensor, self.shard, self.name)
        own_part = slot.tensor[self._shard_range]
        link = self.bucket.host_link
        copied = link.fetch([(own_part, self.shard)])
        if not self.is_sharded:
            return _Copy(copied)
        with link.after_fetches():
            copied()
            return self.gather_group.all_gather(slot.tensor, own_part, self.name)

    def assigned(self) -> Iterator[tuple[ParamState, Tensor]]:
        """Yields each unsharded parameter whose `.data` the user has assigned, with its place in the buffer."""
        if self.slot is not None:
            for entry, view in zip(self.entries, self.views.of(self.slot), strict=True):
                if not entry.param.is_set_to(view):
                    yield entry, view

    def values_outside_shard(self) -> Iterator[tuple[ParamState, Tensor]]:
        """Yields the flat values of each parameter that may differ from its shard: one whose `.data` was assigned, or
        any of a transient unit that is unsharded now."""
        if self.is_unsharded:
            entries = self.entries if self.plan.transient else [entry for entry, _ in self.assigned()]
            for entry in entries:
                _check_assigned(entry, entry.param.data)
                yield entry, entry.param.data.reshape(-1)

    def detach_assigned(self) -> list[tuple[Tensor, Tensor]]:
        """Points assigned parameters back at the gathered buffer without writing to it, since it is about to be freed.

        Returns the copies that bring the assigned values to the shard after `reshard`, as (target, values).
        """
        copies = []
        for entry, view in list(self.assigned()):
            values = entry.param.data
            entry.param.data = view
            _check_assigned(entry, values)
            part = self.range_in_shard(entry.param)
            if part.start < part.stop:
                start = self._shard_range.start + part.start - self.plan.offsets[self.members[id(entry.param)]]
                copies.append((self.shard[part], values.reshape(-1)[start : start + part.stop - part.start].clone()))
        return copies


def _check_assigned(entry: ParamState, values: Tensor) -> None:
    if values.shape != entry.spec.local_shape or values.dtype != entry.weight.dtype:
        raise GradloomError(
            f"{entry.spec.name} can't change to {tuple(values.shape)} and {values.dtype}. Do that before parallelize."
        )


def _point_at(param: nn.Parameter, data: Tensor) -> None:
    param.grad = None
    if param.is_meta:
        # `.data` can't leave the meta device.
        replacement = type(param)(data.new_empty(0), param.requires_grad)
        vars(replacement).update(vars(param))
        torch.utils.swap_tensors(param, replacement)
    param.data = data


def copy_assigned_data(units: Iterable[Unit]) -> None:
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
        set_data(entry.param, view)
    with torch_compat.no_torch_function():
        for alias in pool.outside_aliases({unit.slot: unit.params for unit, _, _ in assigned if unit.slot}):
            if any(0 <= alias.data_ptr() - view.data_ptr() < view.nbytes for _, _, view in assigned):
                with torch.inference_mode(alias.is_inference()):
                    alias.data = alias.detach().clone()
    for (_, entry, view), values in zip(assigned, new_values, strict=True):
        _check_assigned(entry, values)
        view.copy_(values)


def remote_entry(param: nn.Parameter, spec: ParamSpec, dtype: torch.dtype, device: torch.device) -> ParamState:
    """Returns the state of a parameter of another pipeline stage, of which this rank holds no element."""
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


def free_remote_param(entry: ParamState) -> None:
    """Leaves a parameter of another pipeline stage with a shape and no memory."""
    _point_at(entry.param, empty_placeholder(entry.spec.local_shape, entry.weight.dtype, entry.weight.device))
    make_remote(entry.param, entry.spec.name)


def create_groups(plans: Iterable[BucketPlan], mesh: Mesh) -> None:
    """All ranks must create a process group together, also those whose own buckets have no use for it."""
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
        unit_indices: Iterator[int],
        specs: Specs,
        mesh: Mesh,
        guard: Guard,
        offloaded: bool,
    ) -> None:
        self.plan = plan
        self.name = plan.name
        self.trainable = plan.trainable
        self.offloaded = offloaded
        self.dtype = dtype
        self.device = mesh.device
        self.master_dtype = torch.promote_types(dtype, torch.float32) if plan.trainable else dtype
        self.shards = mesh.group(plan.shard_axes, "step")
        self.replicas = mesh.group(plan.replica_axes, "step")
        self.master_range = slice(self.shards.rank * plan.master_numel, (self.shards.rank + 1) * plan.master_numel)
        """The part of `weights` and of `accumulator` whose masters are on this rank."""
        self.pending_gather: Waitable | None = None
        self.version = 0
        """Goes up with each change of the weights, so that backward can tell whether they are still forward's."""

        # Under zero=2 the unit is sharded and yet stays unsharded, so `weights` is only a part of `full_weights`.
        first_unit = plan.units[0]
        unit_group = mesh.group(() if first_unit.transient else first_unit.axes, "gather")
        self.gather_group = unit_group if unit_group.size > 1 else self.shards
        self.host_link = mesh.host_link
        if plan.weights_on_host:
            self.full_weights = mesh.host_link.empty((plan.numel,), dtype).zero_()
        else:
            self.full_weights = torch.zeros(plan.numel * unit_group.size, dtype=dtype, device=self.device)
        self.weights = self.full_weights.chunk(unit_group.size)[unit_group.rank]
        if offloaded:
            self.masters = mesh.host_link.empty((plan.master_numel,), self.master_dtype).zero_()
        else:
            self.masters = self.weights[self.master_range].to(self.master_dtype)
        self.has_separate_masters = offloaded or self.master_dtype != dtype
        self.accumulator = pool.allocate(plan.numel if plan.trainable else 0, self.master_dtype, self.device)
        self.units = [Unit(self, i, next(unit_indices), specs, mesh, guard) for i in range(len(plan.units))]

    def copy_masters_to_weights(self) -> None:
        if self.has_separate_masters:
            self.weights[self.master_range].copy_(self.masters)

    def copy_edits_to_masters(self) -> None:
        """Copies the elements of the weights that the user has changed. The other masters keep their low bits."""
        weights = self.weights[self.master_range]
        if self.offloaded:
            windows = zip(self.masters.split(WINDOW_ELEMENTS), weights.split(WINDOW_ELEMENTS), strict=True)
            for on_host, window in windows:
                on_device = on_host.to(self.device)
                copy_edits_to_master(on_device, window)
                on_host.copy_(on_device)
        elif self.has_separate_masters:
            copy_edits_to_master(self.masters, weights)

    @property
    def gathers_after_update(self) -> bool:
        return self.gather_group.size > 1

    def start_weight_gather(self) -> None:
        """This rank's part of the weights has changed. Starts the all-gather that updates the other ranks, if any."""
        self.version += 1
        for unit in self.units:
            if not unit.plan.transient:
                # So that autograd still refuses a backward through weights that have changed since its forward.
                torch.autograd.graph.increment_version(unit.params)
        if self.gathers_after_update:
            with named_range(f"gather {self.name}"):
                handle = self.gather_group.all_gather(self.full_weights, self.weights[self.master_range], self.name)
                self.guard_until(handle)

    def guard_until(self, gather: Waitable) -> None:
        """Makes the first use of these weights wait for `gather`."""
        self.pending_gather = gather
        for unit in self.units:
            unit.guard()

    def wait_for_weights(self) -> None:
        gather = self.pending_gather
        if gather is None:
            return
        self.pending_gather = None
        with torch_compat.no_dispatch_modes():
            gather.wait()
        for unit in self.units:
            if unit.is_unsharded:
                unit.unguard()

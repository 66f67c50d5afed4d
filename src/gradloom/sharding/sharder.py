"""The `Sharder`: it moves a model's parameters into flat buffers, and keeps weights and masters consistent."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, count
from typing import Protocol

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group, Handle
from gradloom.comm.mesh import Mesh
from gradloom.core import param_records
from gradloom.core.axes import STAGE
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.grads.ledger import Ledger
from gradloom.model.patches import Patches, has_users_code
from gradloom.sharding.gathers import Gathers
from gradloom.sharding.guard import Guard
from gradloom.sharding.negotiator import Negotiator
from gradloom.sharding.placement import Param, least_prefetch_bytes, offloaded, place
from gradloom.sharding.pool import Pool
from gradloom.sharding.reductions import Reductions
from gradloom.sharding.schedule import Schedule
from gradloom.sharding.scopes import Scopes
from gradloom.sharding.serving import ShardServer
from gradloom.sharding.unit import (
    Bucket,
    Specs,
    Unit,
    copy_assigned_data,
    create_groups,
    free_remote_param,
    remote_entry,
)


class MasterEdits(Protocol):
    """An optimizer's masters, which the user may change outside of its step."""

    def edited(self, forget: bool = True) -> list[ParamState]: ...


class Sharder:
    """Owns the buffers of one model. `fill` gives the masters their first values, while the parameters have theirs."""

    def __init__(
        self,
        specs: Specs,
        params: Sequence[Param],
        mesh: Mesh,
        fill: Callable[[Sequence[ParamState]], None],
        *,
        bucket_bytes: float,
        prefetch_bytes: float,
        keep_gathered: bool,
        comm_dtype: torch.dtype | None,
        negotiate: bool | None,
        offload_share: float,
    ) -> None:
        self.mesh = mesh
        self.offloads = offload_share > 0
        self._delayed_gathers: set[Bucket] | None = None
        self._after_changes: Callable[[Collection[Bucket]], None] = lambda changed: None
        self._subsets: dict[Hashable, frozenset[Unit]] = {}
        self._watched_masters: weakref.WeakSet[MasterEdits] = weakref.WeakSet()
        self._loaded: set[Bucket] = set()
        self.before_use: Callable[[], None] = lambda: None
        """Runs before the engine uses its weights again."""

        # 1. Allocate this stage's buffers.
        plans = [place(params, mesh.grid, bucket_bytes, stage) for stage in range(mesh.stages)]
        create_groups(chain.from_iterable(plans), mesh)
        guard = self.guard = Guard(self._on_guarded_use, self._used_alone)
        unit_indices = count()
        self.buckets = [
            Bucket(plan, params[plan.units[0].params[0]].dtype, unit_indices, specs, mesh, guard, on_host)  # type: ignore[arg-type]
            for plan, on_host in zip(plans[mesh.stage], offloaded(plans[mesh.stage], offload_share), strict=True)
        ]
        self.units = [unit for bucket in self.buckets for unit in bucket.units]
        self.quantized = {unit: unit.quantized_copy(next(unit_indices)) for unit in self.units if unit.plan.quantized}
        """The copy that is gathered in place of each unit that has one. Its user fills it in `after_changes`."""
        local_entries = {id(entry.param): entry for unit in self.units for entry in unit.entries}
        self.entries = [
            local_entries.get(id(param)) or remote_entry(param, spec, planned.dtype, mesh.device)  # type: ignore[arg-type]
            for (param, spec), planned in zip(specs, params, strict=True)
        ]
        """One for each parameter of the model, on whichever stage."""

        # 2. Move the parameters into them.
        fill(self.entries)
        self._records = [param_records.register(entry.param) for entry in self.entries]
        for entry in self.entries:
            if id(entry.param) not in local_entries:
                free_remote_param(entry)
        for unit in self.units:
            unit.point_params_at_buffers()

        # 3. Set up the collectives of a step.
        gathered_units = [*self.units, *self.quantized.values()]
        self._weight_pool = Pool(mesh.device)
        self._staging_pool = Pool(mesh.device)
        self.pools = self._weight_pool, self._staging_pool
        self.ledger = Ledger()
        prefetch_bytes = max(prefetch_bytes, least_prefetch_bytes([bucket.plan for bucket in self.buckets]))
        self._gathers = Gathers(gathered_units, self._weight_pool, prefetch_bytes, keep_gathered)
        self.reductions = Reductions(self.units, self.ledger, self._staging_pool, comm_dtype, mesh.runs_ahead)
        # All units share one vote, because a rank that waits in one vote could answer no other. A parameter that is
        # divided among data ranks belongs to a module with collectives of its own, so then the whole stage votes.
        voting_axes = tuple(axis for axis in STAGE if any(axis in unit.plan.axes for unit in self.units))
        self.negotiator = Negotiator(
            mesh, STAGE if any(param.sharded_by for param in params) else voting_axes, negotiate
        )
        self.schedule = Schedule(gathered_units, self.ledger, self._gathers, self.reductions, self.negotiator)
        self.scopes = Scopes(self.units, self.schedule, self._weight_pool, self.apply_master_edits)
        for unit in self.units:
            for param in unit.params:
                param_records.record_of(param).scopes = self.scopes
            if unit.plan.transient:
                unit.guard()
        groups = {group for bucket in self.buckets for group in (bucket.shards, bucket.gather_group)}
        weakref.finalize(self, _finish_gathers, groups, mesh.device)

        self.server = ShardServer(self.entries, mesh)

        # 4. Make the first weights from the masters, as after any update.
        with self.updating(self.entries):
            pass
        self.synchronize()

    # Scopes

    def _on_guarded_use(self, params: list[nn.Parameter], operation: str) -> AbstractContextManager[None]:
        return self.scopes.on_guarded_use(params, operation)

    def _used_alone(self, params: list[nn.Parameter], operation: str) -> list[nn.Parameter]:
        return self.scopes.used_alone(params, operation)

    def attach(
        self, model: nn.Module, blocks: Mapping[str, nn.Module], patches: Patches
    ) -> dict[nn.Module, list[Unit]]:
        """Makes a scope of each module's call in which weights are known to be needed, and returns those modules with
        their units. Guards catch every other use."""
        modules = dict(model.named_modules())
        needed: dict[str, list[Unit]] = {"": []}

        # A transient unit is needed by the module that owns it.
        for unit in self.units:
            if unit.plan.transient and unit.plan.owner is not None:
                needed.setdefault(unit.plan.owner, []).append(unit)
                unit.runs_users_code = partial(has_users_code, modules[unit.plan.owner])

        # A block waits for its resident weights, and gathers any that the root owns, since it may be recomputed alone.
        for name, block in blocks.items():
            units = self._units_of(block.parameters())
            needed.setdefault(name, []).extend(u for u in units if not u.plan.transient or u.plan.owner == "")

        # A layer of the root may be called without the root, and a tied weight has a second layer outside its owner.
        for name, module in modules.items():
            for unit in self._units_of(module.parameters(recurse=False)):
                if unit.plan.owner == "":
                    is_covered = any(name.startswith(f"{block}.") for block in blocks)
                else:
                    is_covered = f"{name}.".startswith(f"{unit.plan.owner}.")
                if unit.plan.transient and not is_covered:
                    needed.setdefault(name, []).append(unit)

        scoped = {}
        for name, units in needed.items():
            scoped[modules[name]] = [unit for unit in dict.fromkeys(units) if unit not in self.quantized]
            self.scopes.attach(modules[name], name or "the model's root", scoped[modules[name]], patches)
        return scoped

    def visit_blocks_once(self) -> None:
        """For blocks whose backward goes between their units a number of times that differs among the ranks.

        A layer that runs on each document does that with frozen weights and their adapters. The ranks would otherwise
        prefetch at different points, and one would wait for a gather while another is in a collective of `cp`.
        """
        self._gathers.visits_blocks_once = True

    def _units_of(self, params: Iterable[Tensor]) -> list[Unit]:
        return list(dict.fromkeys(filter(None, (self.scopes.unit_of.get(id(param)) for param in params))))

    def _buckets_of(self, entries: Iterable[ParamState]) -> list[Bucket]:
        buckets = {unit.bucket for unit in self._units_of(entry.param for entry in entries)}
        return [bucket for bucket in self.buckets if bucket in buckets]

    def only(self, key: Hashable, params: Iterable[Tensor]) -> AbstractContextManager[None]:
        """Surrounds a forward or a backward that uses just these parameters, and is like all others with its `key`."""
        if key not in self._subsets:
            units = self._units_of(params)
            self._subsets[key] = frozenset(units + [self.quantized[unit] for unit in units if unit in self.quantized])
        return self.schedule.only(key, self._subsets[key])

    @property
    def all_unsharded(self) -> bool:
        return len(self.scopes.unit_of) == len(self.entries) and all(unit.is_unsharded for unit in self.units)

    def is_unsharded(self, entry: ParamState) -> bool:
        return any(unit.is_unsharded for unit in self._units_of([entry.param]))

    @contextmanager
    def unshard_all(self) -> Iterator[None]:
        """Unshards all weights for the user, and keeps any change to them."""
        self.apply_master_edits()
        self.free_gathered()
        with self._weight_pool.for_user():
            self.schedule.prefetch([unit for unit in self.units if unit.plan.transient])
        try:
            with self.scopes.unsharded(self.units, inspecting=True):
                versions = {unit: unit.versions() for unit in self.units}
                with self.schedule.serving_all():
                    yield
                self.synchronize(keep_assigned=True)
                resharding = [unit for unit in self.units if unit.plan.transient and unit.open_scopes == 1]
                assigned = {unit: unit.detach_assigned() for unit in resharding if any(unit.assigned())}
                edited = [unit for unit in self.units if unit.versions() != versions[unit]]
            for unit, copies in assigned.items():
                for target, values in copies:
                    target.copy_(values)
                unit.bucket.version += 1
            for unit in edited:
                unit.bucket.copy_edits_to_masters()
                if unit.plan.transient:
                    unit.bucket.version += 1  # So that a backward through an earlier forward is refused.
            if not any(unit.open_scopes for unit in self.units):
                self.free_gathered()
                self._after_changes(self.buckets)
        finally:
            self.free_gathered()
            self._weight_pool.trim(everything=True)
            self.server.note_edits()

    def free_gathered(self) -> None:
        """Frees the gathered weights that no call is using."""
        self._gathers.free_unused()

    # Keeping weights and masters consistent

    def synchronize(self, *, keep_assigned: bool = False) -> None:
        """Brings the weights up to date with the last update and with all that the user has changed since. Collective.

        1. Masters that were edited outside of a step are copied to their weights.
        2. The all-gathers of new weights are waited for.
        3. Assigned `.data` is copied into the buffers. A caller that only reads passes `keep_assigned`, so that the
           assignment can be undone without changing a bit of the masters.
        """
        self.apply_master_edits()
        for bucket in self.buckets:
            bucket.wait_for_weights()
        if not keep_assigned:
            copy_assigned_data(self.units)

    def copy_edits_to_masters(self, entries: Iterable[ParamState]) -> None:
        """Follows `synchronize` if these masters are to be read. Updates that read the weights anyway do it inline."""
        for bucket in self._buckets_of(entries):
            bucket.copy_edits_to_masters()

    def apply_master_edits(self) -> None:
        """Does the first part of `synchronize`. A forward needs no more, since it waits for each weight as it comes.

        A schedule-free optimizer's `eval()` makes such edits.
        """
        self.before_use()
        if self._loaded and not any(unit.open_scopes for unit in self.units):
            loaded, self._loaded = self._loaded, set()
            self.free_gathered()
            self._after_changes(loaded)
        if edited := [entry for masters in self._watched_masters for entry in masters.edited()]:
            with self.updating(edited, cast=False):
                self.synchronize()
                for entry in edited:
                    entry.weight.copy_(entry.master)

    def note_loaded(self, entry: ParamState) -> None:
        """Notes that each rank has written a parameter's master and weight for itself."""
        for bucket in self._buckets_of([entry]):
            bucket.version += 1
        self._loaded.update(self.buckets)  # All ranks must name the same, also those of a stage that lacks it.
        self.free_gathered()

    def watch(self, masters: MasterEdits) -> None:
        self._watched_masters.add(masters)

    @property
    def has_master_edits(self) -> bool:
        return any(masters.edited(forget=False) for masters in self._watched_masters)

    def values_outside_shards(self) -> dict[str, Tensor]:
        """Returns, by name, this rank's span of each weight whose present values may not be those of its shard."""
        pairs = (pair for unit in self.units for pair in unit.values_outside_shard())
        return {entry.spec.name: values[slice(*entry.spec.span)] for entry, values in pairs}

    def add_to(self, changes: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Adds to each buffer or parameter a tensor of its full shape. All ranks add the same."""
        for tensor, change in changes:
            unit = self.scopes.unit_of.get(id(tensor))
            if unit is None:
                tensor.add_(change)
                continue
            entry = unit.entries[unit.members[id(tensor)]]
            unit.bucket.wait_for_weights()
            copy_assigned_data(unit.bucket.units)
            with self.updating([entry]):
                for piece in entry.spec.pieces(entry.master):
                    piece.tensor.add_(change[piece.box.slices].to(piece.tensor.device))

    @contextmanager
    def updating(self, entries: Iterable[ParamState], cast: bool = True) -> Iterator[None]:
        """Surrounds a change to these parameters' masters, and then starts to all-gather their new weights.

        Without `cast`, the caller has itself written the new weights of this rank's shard.
        """
        if in_use := next((unit for unit in self.units if unit.open_scopes), None):
            raise GradloomError(
                f"The weights can't change while {in_use.name} is in use. Leave engine.gathered() first."
            )
        changed = self._buckets_of(entries)
        self.free_gathered()
        if any(bucket.plan.weights_on_host for bucket in changed):
            self.mesh.host_link.wait_for_fetches()
        yield
        if cast:
            for bucket in changed:
                bucket.copy_masters_to_weights()
        if self._delayed_gathers is None:
            self._start_weight_gathers(set(changed))
        else:
            self._delayed_gathers.update(changed)

    @contextmanager
    def delaying_weight_gathers(self) -> Iterator[None]:
        """Surrounds several updates between which no weight is used, so that each bucket is all-gathered only once."""
        changed: set[Bucket] = set()
        self._delayed_gathers = changed
        try:
            yield
        finally:
            self._delayed_gathers = None
            self._start_weight_gathers(changed)

    def _start_weight_gathers(self, changed: set[Bucket]) -> None:
        for bucket in self.buckets:
            if bucket in changed:
                bucket.start_weight_gather()
        self._after_changes(changed)

    def after_changes(self, callback: Callable[[Collection[Bucket]], None]) -> None:
        """All ranks will call `callback` together, with the buckets that may have changed, while none is gathered."""
        self._after_changes = callback

    # CUDA graphs

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Surrounds the capture of a CUDA graph, in which ranks can't negotiate and no slot may be freed."""
        with (
            self.negotiator.outside_training(negotiate=False),
            self._weight_pool.capturing(),
            self._staging_pool.capturing(),
        ):
            yield

    def forget_capture(self) -> None:
        """Recovers from a capture that failed: its collectives never ran, and the memory that it made holds nothing."""
        self.schedule.forget()
        for unit in self.units:
            unit.bucket.wait_for_weights()
            if unit.is_unsharded:
                unit.point_params_at_buffers()

    def return_to_pytorch(self) -> bool:
        """If this rank has all weights in full, leaves the parameters to plain PyTorch. Returns whether it did."""
        if not self.all_unsharded or any(entry.spec.is_model_parallel for entry in self.entries):
            return False
        self.ledger.close()
        for unit in self.units:
            if unit.plan.transient:
                unit.unshard(None)  # This scope never closes.
        for entry in self.entries:
            param_records.unregister(entry.param)
        return True

    def memory(self) -> dict[str, int]:
        """Returns the bytes in this rank's buffers. Those of gathered weights and of staging are peaks."""
        on_device = [bucket for bucket in self.buckets if not bucket.offloaded]
        weights_on_host = sum(bucket.full_weights.nbytes for bucket in self.buckets if bucket.plan.weights_on_host)
        return {
            "weights": sum(bucket.full_weights.nbytes for bucket in self.buckets) - weights_on_host,
            "gradients": sum(bucket.accumulator.nbytes for bucket in self.buckets),
            "masters": sum(bucket.masters.nbytes for bucket in on_device if bucket.has_separate_masters),
            "host": weights_on_host + sum(bucket.masters.nbytes for bucket in self.buckets if bucket.offloaded),
            "gathered": self._weight_pool.peak_bytes,
            "staging": self._staging_pool.peak_bytes,
        }


_unfinished_gathers: list[Handle] = []


def _finish_gathers(groups: set[Group], device: torch.device) -> None:
    """Runs when an engine is collected. Its peers may still be waiting for its part of the last update, and the buffers
    must outlive the transfer."""
    _unfinished_gathers.extend(handle for group in groups for handle in group.in_flight if handle.kind == "all_gather")
    with suppress(RuntimeError), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        # Waiting for an older event would spoil another engine's capture.
        while _unfinished_gathers and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            _unfinished_gathers.pop().wait()

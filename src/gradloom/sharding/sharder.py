"""A model's buffers, their schedule, and the scopes in which its weights are whole."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, count
from typing import Protocol

import torch
from torch import nn

from gradloom.comm.group import Group, Handle
from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.grads.ledger import Ledger
from gradloom.model.patches import Patches
from gradloom.model.using import holders
from gradloom.sharding.gathers import Gathers
from gradloom.sharding.guard import Guard
from gradloom.sharding.placement import Param, least_prefetch_bytes, offloaded, place
from gradloom.sharding.pool import Pool
from gradloom.sharding.reductions import Reductions
from gradloom.sharding.schedule import Schedule
from gradloom.sharding.scopes import Scopes
from gradloom.sharding.unit import Bucket, Specs, Unit, entry_elsewhere, give_up, open_groups, reclaim


class MasterEdits(Protocol):
    """An optimizer's view of the masters."""

    def edited(self, forget: bool = True) -> list[ParamState]: ...


class Sharder:
    """Takes over the parameters. `fill` gives the masters their first values, while the parameters have theirs."""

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
        self.mesh, self.offloads = mesh, offload_share > 0
        self._unpublished: set[Bucket] | None = None
        self._params, guard, indices = params, Guard(self._on_use), count()
        plans = [place(params, mesh.grid, bucket_bytes, stage) for stage in range(mesh.layout.pp)]
        open_groups(chain.from_iterable(plans), mesh)
        self.buckets = [
            Bucket(plan, params[plan.units[0].params[0]].dtype, indices, specs, mesh, guard, away)  # type: ignore[arg-type]
            for plan, away in zip(plans[mesh.stage], offloaded(plans[mesh.stage], offload_share), strict=True)
        ]
        self.units = [unit for bucket in self.buckets for unit in bucket.units]
        by_param = {id(entry.param): entry for unit in self.units for entry in unit.entries}
        self.entries = [
            by_param.get(id(param)) or entry_elsewhere(param, spec, planned.dtype, mesh.device)  # type: ignore[arg-type]
            for (param, spec), planned in zip(specs, params, strict=True)
        ]
        """Of the whole model, other stages' parameters too."""
        fill(self.entries)
        for entry in self.entries:
            if id(entry.param) not in by_param:
                give_up(entry)
        for unit in self.units:
            unit.take_over()
        self.narrow = {unit: unit.narrowed(next(indices)) for unit in self.units if unit.plan.fp8}
        """What is gathered in place of each unit of FP8 weights."""
        self._after_changes: Callable[[Collection[Bucket]], None] = lambda changed: None
        gathered = [*self.units, *self.narrow.values()]
        self.pools = self._weight_pool, self._staging_pool = Pool(mesh.device), Pool(mesh.device)
        self.ledger = Ledger()
        prefetch_bytes = max(prefetch_bytes, least_prefetch_bytes([bucket.plan for bucket in self.buckets]))
        self._gathers = Gathers(gathered, self._weight_pool, prefetch_bytes, keep_gathered)
        reductions = Reductions(self.units, self.ledger, self._staging_pool, comm_dtype, mesh.runs_ahead)
        self.schedule = Schedule(gathered, self.ledger, self._gathers, reductions, mesh, negotiate)
        self.scopes = Scopes(self.units, self.schedule, self._weight_pool, self.publish_edits)
        self._subsets: dict[Hashable, frozenset[Unit]] = {}
        self._editors: weakref.WeakSet[MasterEdits] = weakref.WeakSet()
        holders.update(dict.fromkeys(by_param, self.scopes))
        for unit in self.units:
            if unit.plan.transient:
                unit.guard()
        weakref.finalize(self, _deliver, {g for b in self.buckets for g in (b.shards, b.regather_group)}, mesh.device)
        with self.updating(self.entries):
            pass
        self.wait_weights()

    def _on_use(self, params: list[nn.Parameter], operation: str) -> AbstractContextManager[None]:
        return self.scopes.on_use(params, operation)

    def attach(
        self, model: nn.Module, blocks: Mapping[str, nn.Module], patches: Patches
    ) -> dict[nn.Module, list[Unit]]:
        """Make scopes of the calls in which weights are known to be needed. Guards catch every other use."""
        named = dict(model.named_modules())
        scoped: dict[str, dict[Unit, None]] = {"": {}}
        for unit in self.units:
            owner = self._owner(unit)
            if unit.plan.transient and owner is not None:
                scoped.setdefault(owner, {})[unit] = None
        for name, block in blocks.items():
            outer = (u for u in self._units_with(block.parameters()) if not u.plan.transient or self._owner(u) == "")
            scoped.setdefault(name, {}).update(dict.fromkeys(outer))

        def inside(name: str) -> bool:
            return any(name.startswith(f"{block}.") for block in blocks)

        for name, module in named.items():
            # Layers of the root may be called without it, and a tied weight has a second layer.
            for unit in self._units_with(module.parameters(recurse=False)):
                owner = self._owner(unit)
                if (
                    unit.plan.transient
                    and not (owner and f"{name}.".startswith(f"{owner}."))
                    and not (owner == "" and inside(name))
                ):
                    scoped.setdefault(name, {})[unit] = None
        held = {name: [unit for unit in units if unit not in self.narrow] for name, units in scoped.items()}
        for name, needed in held.items():
            self.scopes.attach(named[name], name or "the model's root", needed, patches)
        return {named[name]: needed for name, needed in held.items()}

    def _owner(self, unit: Unit) -> str | None:
        return self._params[unit.plan.params[0]].owner

    def _units_with(self, params: Iterable[torch.Tensor]) -> list[Unit]:
        return list(dict.fromkeys(filter(None, (self.scopes.unit_of.get(id(param)) for param in params))))

    def only(self, key: Hashable, params: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        """Around a forward or a pass that uses just these parameters, and is like all others with its `key`."""
        if key not in self._subsets:
            units = self._units_with(params)
            self._subsets[key] = frozenset([*units, *(self.narrow[unit] for unit in units if unit in self.narrow)])
        return self.schedule.only(key, self._subsets[key])

    @property
    def all_whole(self) -> bool:
        return len(self.scopes.unit_of) == len(self.entries) and all(unit.is_whole for unit in self.units)

    def is_whole(self, entry: ParamState) -> bool:
        return any(unit.is_whole for unit in self._units_with([entry.param]))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """All weights, for inspection. Any change to them is kept."""
        self.publish_edits()
        self.release_weights()
        with self._weight_pool.for_user():
            self.schedule.fetch([unit for unit in self.units if unit.plan.transient])
        try:
            with self.scopes.holding(self.units, inspecting=True):
                versions = [list(map(torch_compat.version, unit.params)) for unit in self.units]
                with self.schedule.serving_all():
                    yield
                self.publish_edits()
                self._await_weights()
                leaving = [unit for unit in self.units if unit.plan.transient and unit.holds == 1]
                assigned = {unit: unit.take_assigned() for unit in leaving if any(unit.assigned())}
                changed = [
                    u
                    for u, old in zip(self.units, versions, strict=True)
                    if old != list(map(torch_compat.version, u.params))
                ]
            for unit, copies in assigned.items():
                for target, values in copies:
                    target.copy_(values)
                unit.bucket.count_change()
            for unit in changed:
                unit.bucket.adopt_edits()
                if unit.plan.transient:
                    unit.bucket.count_change()  # So that a backward through an earlier forward is refused.
            if not any(unit.holds for unit in self.units):
                self.release_weights()
                self._after_changes(self.buckets)
        finally:
            self.release_weights()
            self._weight_pool.trim(everything=True)

    def release_weights(self) -> None:
        """Let go of the gathered weights that no call is using."""
        self._gathers.release_all()

    def wait_weights(self, buckets: Iterable[Bucket] | None = None) -> None:
        """Wait for the weights in flight, and take over the `.data` that the user has assigned."""
        chosen = self.buckets if buckets is None else list(buckets)
        for bucket in chosen:
            bucket.await_weights()
        reclaim(unit for bucket in chosen for unit in bucket.units)

    def _await_weights(self) -> None:
        for bucket in self.buckets:
            bucket.await_weights()

    def values_outside(self) -> dict[str, torch.Tensor]:
        """Wait for the weights in flight, and return this rank's span of each one whose values are not in its shard.

        Unlike `wait_weights` this leaves assigned `.data` where it is. The buffer may be the user's only backup.
        """
        self._await_weights()
        found = (pair for unit in self.units for pair in unit.values_outside())
        return {entry.spec.name: values[slice(*entry.spec.span)] for entry, values in found}

    def watch(self, masters: MasterEdits) -> None:
        self._editors.add(masters)

    @property
    def has_unpublished_edits(self) -> bool:
        return any(masters.edited(forget=False) for masters in self._editors)

    def publish_edits(self) -> None:
        """Bring the weights up to date with masters that were changed outside of a step, as a schedule-free
        optimizer's `eval()` does."""
        if edited := [entry for masters in self._editors for entry in masters.edited()]:
            with self.updating(edited, cast=False):
                self.wait_weights()
                for entry in edited:
                    entry.weight.copy_(entry.master)

    def add_to(self, changes: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Add whole tensors to buffers or parameters. All ranks add the same."""
        for tensor, change in changes:
            if (unit := self.scopes.unit_of.get(id(tensor))) is None:
                tensor.add_(change)
                continue
            entry = unit.entries[unit.members[id(tensor)]]
            self.wait_weights([unit.bucket])
            with self.updating([entry]):
                for piece in entry.spec.pieces(entry.master):
                    piece.tensor.add_(change[piece.box.slices].to(piece.tensor.device))

    def adopt_edits(self, entries: Iterable[ParamState]) -> None:
        """Before these masters are read."""
        for bucket in self._buckets_of(entries):
            bucket.adopt_edits()

    def _buckets_of(self, entries: Iterable[ParamState]) -> list[Bucket]:
        found = {unit.bucket for unit in self._units_with(entry.param for entry in entries)}
        return [bucket for bucket in self.buckets if bucket in found]

    @contextmanager
    def updating(self, entries: Iterable[ParamState], cast: bool = True) -> Iterator[None]:
        """Around a change to these entries' masters. Their new weights travel while the next forward starts."""
        if held := next((unit for unit in self.units if unit.holds), None):
            raise GradloomError(f"The weights can't change while {held.name} is in use. Leave engine.gathered() first.")
        changed = self._buckets_of(entries)
        self.release_weights()
        yield
        for bucket in changed if cast else ():
            bucket.cast()
        if self._unpublished is None:
            self._publish(set(changed))
        else:
            self._unpublished.update(changed)

    def _publish(self, changed: set[Bucket]) -> None:
        for bucket in (bucket for bucket in self.buckets if bucket in changed):
            bucket.publish()
        self._after_changes(changed)

    def after_changes(self, callback: Callable[[Collection[Bucket]], None]) -> None:
        """All ranks call it together, with the buckets whose weights may have changed, while none is gathered."""
        self._after_changes = callback

    @contextmanager
    def publishing_once(self) -> Iterator[None]:
        """Around several updates, between which no weight is used."""
        changed = self._unpublished = set()
        try:
            yield
        finally:
            self._unpublished = None
            self._publish(changed)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around the capture of a CUDA graph, in which ranks can't negotiate and no slot may be freed."""
        with self.schedule.apart(negotiate=False), self._weight_pool.capturing(), self._staging_pool.capturing():
            yield

    def forget_capture(self) -> None:
        """After one that failed: its collectives never ran, and the memory that it made holds nothing."""
        self.schedule.forget()
        for unit in self.units:
            unit.bucket.await_weights()
            if unit.is_whole:
                unit.take_over()

    def hand_back(self) -> bool:
        """If all weights are whole, leave the parameters to plain PyTorch. Returns whether they were."""
        if not self.all_whole or any(entry.spec.is_cut for entry in self.entries):
            return False
        self.ledger.close()
        for unit in self.units:
            if unit.plan.transient:
                unit.hold(None)  # For good.
        for entry in self.entries:
            holders.pop(id(entry.param), None)
        return True

    def memory(self) -> dict[str, int]:
        """Bytes in buffers on this rank. Gathered weights and staging are peaks."""
        sizes = {"weights": 0, "gradients": 0, "masters": 0}
        for bucket in self.buckets:
            sizes["weights"] += bucket.whole_weights.nbytes
            sizes["gradients"] += bucket.accumulator.nbytes
            sizes["masters"] += bucket.masters.nbytes * (bucket.has_own_masters and not bucket.offloaded)
        sizes["host"] = sum(bucket.masters.nbytes for bucket in self.buckets if bucket.offloaded)
        return sizes | {"gathered": self._weight_pool.peak_bytes, "staging": self._staging_pool.peak_bytes}


_undelivered: list[Handle] = []


def _deliver(groups: set[Group], device: torch.device) -> None:
    """When an engine is collected: its peers may still be waiting for its part of the last update, and the buffers
    must outlive the transfer."""
    _undelivered.extend(handle for group in groups for handle in group.in_flight if handle.kind == "all_gather")
    with suppress(RuntimeError), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        # Waiting for an older event would spoil another engine's capture.
        while _undelivered and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            _undelivered.pop().wait()

"""Loading a checkpoint, under any layout.

Each rank first makes a plan: it checks that the checkpoint fits, and lists the assignments that would load it. The
ranks also divide the files among them and verify the checksums. Nothing changes until all of that has passed on every
rank. Values are then copied into the tensors that are already there, so their addresses stay the same.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from gradloom.checkpoint import contents
from gradloom.checkpoint.contents import OptimizerArgument
from gradloom.checkpoint.folders import RECIPE_FILE, TUNING_FILE, StrPath
from gradloom.checkpoint.frozen import FrozenWeights, add_over_ranks, checksum, held_checksums
from gradloom.checkpoint.index import StateKey
from gradloom.checkpoint.reader import CheckpointReader
from gradloom.checkpoint.save import finish_together, joint_partition
from gradloom.checkpoint.state import ModelState, OptimizerState, can_round
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.axes import Grid
from gradloom.core.boxes import Box
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError, abridged
from gradloom.core.param_state import ParamState, stays_on_host
from gradloom.core.trees import map_tensors

_Assignment = Callable[[], object]

_THREADS = 4
_ASSIGNMENTS_PER_ROUND = 64
# These choose an optimizer's kernels for the machine at hand. They are no part of its state.
_NOT_STATE = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})


class FrozenSource(Protocol):
    """Reads the frozen weights that a checkpoint has left out."""

    def parts(
        self, name: str, targets: Sequence[tuple[Box, Tensor]], device: torch.device
    ) -> Iterator[tuple[Box, Tensor]]: ...

    def changed(self, name: str) -> UsageError: ...


def load(
    state: ModelState,
    path: StrPath,
    optimizer: OptimizerArgument,
    open_source: Callable[[Path, FrozenWeights], FrozenSource],
) -> tuple[Any, dict[str, Any] | None]:
    """Restores weights, buffers and the given optimizers. Returns the checkpoint's `extra` and tuning. Collective."""
    ranks = AllRanks(group=state.mesh.host, task=f"Loading {path}", aftermath="Nothing has been changed.")
    finish_together(state)
    reader = ranks.each("a load", partial(CheckpointReader, path))
    plan = _LoadPlan(reader, state, same_partition=_compare(state, reader, ranks, path))
    ranks.each("matching the model", plan.add_model)
    if reader.frozen.left_out:
        plan.add_left_out(open_source(reader.folder, reader.frozen), ranks)

    # Dealing the files out by size gives each rank about the same number of bytes.
    files = sorted(reader.manifest.files, key=lambda name: -reader.manifest.files[name]["bytes"])
    ranks.rounds("checksums", [partial(reader.verify, name) for name in files[ranks.rank :: ranks.size]], _THREADS)
    extra, tuning = ranks.each("matching the optimizers", lambda: (plan.complete(optimizer), _tuning(reader)))

    ranks = replace(ranks, aftermath="The model and its optimizers are partly loaded: load again before training.")
    starts = range(0, len(plan.assignments), _ASSIGNMENTS_PER_ROUND)
    ranks.rounds("reading", [partial(_apply, plan.assignments[at : at + _ASSIGNMENTS_PER_ROUND]) for at in starts])
    return extra, tuning


def _compare(state: ModelState, reader: CheckpointReader, ranks: AllRanks, path: StrPath) -> bool:
    """Checks that all ranks see one checkpoint. Returns whether each stores the same elements as when it was saved."""
    seen = state.mesh.host.gather((reader.manifest.identity, contents.partition(state)), "comparing checkpoints")

    def judge() -> bool:
        for rank, (identity, _) in enumerate(seen):
            if identity != seen[0][0]:
                raise UsageError(
                    f"Rank {rank} and rank 0 see different checkpoints at {path}. Load the same one everywhere."
                )
        return joint_partition([partition for _, partition in seen]) == reader.manifest.partition

    return ranks.first("comparing checkpoints", judge)


def _tuning(reader: CheckpointReader) -> dict[str, Any] | None:
    return json.loads((reader.folder / TUNING_FILE).read_bytes()) if TUNING_FILE in reader.manifest.files else None


def _records_late_buffers(reader: CheckpointReader) -> bool:
    """Returns False for an early checkpoint, which left late buffers out and whose recipe file has no version."""
    return RECIPE_FILE not in reader.manifest.files or "version" in json.loads(
        (reader.folder / RECIPE_FILE).read_bytes()
    )


def _apply(assignments: list[_Assignment]) -> None:
    with torch.no_grad():
        for assign in assignments:
            assign()


@dataclass
class _LoadPlan:
    """Checks that a checkpoint fits this rank's model and optimizers, and lists the assignments that load it."""

    reader: CheckpointReader
    state: ModelState
    same_partition: bool
    """Whether every rank stores the same elements as when the checkpoint was saved."""
    assignments: list[_Assignment] = field(default_factory=list)

    def add_model(self) -> None:
        """Plans the weights and buffers, from the index alone."""
        state = self.state
        late = self._add_late_buffers()
        buffers = {name: buffer for name, buffer in state.buffers.items() if name not in late}
        self._check_model(buffers, late)
        for entry in state.entries:
            if self._is_left_out(entry.spec.name):
                continue
            self.assignments.append(partial(self._fill_shard, ("model", entry.spec.name), entry, entry.master))
            if not entry.trainable:
                self.assignments.append(partial(self._fill_original, entry))
        for name, buffer in buffers.items():
            targets = [(Box.full(buffer.shape), buffer)]
            self.assignments.append(partial(self.reader.read_into, self._own_copy(("model", name)), targets))
        for name, tensor in state.engine_state.items():
            self._add_engine_state(("engine", name), tensor)

    def _is_left_out(self, name: str) -> bool:
        return self.reader.first_name(name) in self.reader.frozen.left_out

    def _check_model(self, buffers: dict[str, Tensor], late: set[str]) -> None:
        """Raises unless the checkpoint has the model's ties, names and shapes."""
        reader = self.reader
        entries = self.state.entries
        saved_shapes = {key[1]: reader.index[self._own_copy(key)].shape for key in reader.index if key[0] == "model"}
        for name in filter(self._is_left_out, (*reader.frozen.left_out, *reader.manifest.ties)):
            saved_shapes[name] = tuple(reader.frozen.left_out[reader.first_name(name)].shape)
        for entry in entries:
            saved = {reader.first_name(name) for name in entry.spec.names if name in saved_shapes}
            if len(saved) > 1:
                raise self._misfit(f"{' and '.join(sorted(saved))} are tied in the model but not in the checkpoint")
        shapes = {entry.spec.name: tuple(entry.spec.shape) for entry in entries}
        shapes |= {name: tuple(buffer.shape) for name, buffer in buffers.items()}
        required = [*shapes, *contents.with_extra_state(self.state.model)]
        if missing := [name for name in required if name not in saved_shapes]:
            raise self._misfit(f"it lacks the model's {abridged(missing)}")
        allowed = {*required, *late, *(name for entry in entries for name in entry.spec.names)}
        if surplus := [name for name in saved_shapes if name not in allowed]:
            raise self._misfit(f"the model lacks its {abridged(surplus)}")
        for entry in entries:
            then = reader.frozen.packed.get(entry.spec.name)
            now = entry.spec.packing
            if str(then) != str(now):
                raise self._misfit(
                    f"{entry.spec.name} is {then or 'not quantised'} in it and {now or 'not quantised'} in the model, "
                    "which takes the same source, the same frozen weights and the same `quantize`"
                )
            if now is not None and not now.has_bytes_of(then):
                raise self._misfit(f"{entry.spec.name} is packed as {then!r} in it and as {now!r} in the model")
        for name, shape in shapes.items():
            if saved_shapes[name] != shape:
                problem = f"{name} has the shape {list(saved_shapes[name])} in it and {list(shape)} in the model"
                raise self._misfit(problem)

    def add_left_out(self, source: FrozenSource, ranks: AllRanks) -> None:
        """Plans the weights that are still in their source. Only those that the model lacks are read. Collective."""
        state = self.state
        reader = self.reader
        entries = [entry for entry in state.entries if self._is_left_out(entry.spec.name)]
        expected = {e.spec.name: reader.frozen.left_out[reader.first_name(e.spec.name)].checksum for e in entries}
        held = held_checksums((entry for entry in state.exact_entries() if entry.spec.name in expected), state.mesh)
        stale = [entry for entry in entries if held[entry.spec.name] != expected[entry.spec.name]]
        if state.originals.source is not None:
            state.originals.source.is_needed = True

        def checksums() -> dict[str, Tensor]:
            partial_sums = {}
            for entry in stale:
                owned = [(piece.box, piece.tensor) for piece in entry.spec.owned(entry.master)]
                parts = source.parts(reader.first_name(entry.spec.name), owned, state.mesh.device)
                partial_sums[entry.spec.name] = checksum(parts, state.mesh.device)
            return partial_sums

        def compare(stored: dict[str, int]) -> None:
            if changed := next((name for name in stored if stored[name] != expected[name]), None):
                raise source.changed(changed)

        stored = add_over_ranks(ranks.each("reading the frozen weights' source", checksums), state.mesh)
        ranks.each("checking the frozen weights' source", partial(compare, stored))
        self.assignments += [partial(self._fill_from_source, source, entry) for entry in stale]

    def _fill_from_source(self, source: FrozenSource, entry: ParamState) -> None:
        name = self.reader.first_name(entry.spec.name)
        dtype = getattr(torch, self.reader.frozen.left_out[name].dtype)
        shards = [entry.master]
        self.state.originals.discard(entry)
        if can_round(dtype, entry):
            exact = self.state.originals.add(entry, dtype)
            shards += [exact] if entry.spec.primary else []
        for shard in shards:
            for piece in entry.spec.pieces(shard):
                for box, values in source.parts(name, [(piece.box, piece.tensor)], self.state.mesh.device):
                    piece.tensor[box.within(piece.box)].copy_(values)

    def _add_late_buffers(self) -> set[str]:
        """Buffers that either side set after `parallelize` become what the checkpoint has, or None.

        Returns their names. One that this model had at `parallelize` loads like any other.
        """
        index = self.reader.index
        state = self.state
        modules = dict(state.model.named_modules(remove_duplicate=False))
        marked = {key[1] for key in index if key[0] == "model" and contents.late_marker(key[1]) in index}
        names = {name for name in marked - state.buffers.keys() if name.rpartition(".")[0] in modules}
        names |= state.late_buffers.keys()
        self.assignments += [partial(self._set_late_buffer, name) for name in sorted(names)]
        return names

    def _set_late_buffer(self, name: str) -> None:
        key = self._own_copy(("model", name))
        present = self.state.late_buffers.get(name)
        value = None
        if (stored := self.reader.index.get(key)) is not None and stored.dtype is not None:
            value = _reuse_or_allocate(present, stored.shape, stored.dtype, self.state.mesh.device)
            self.reader.read_into(key, [(Box.full(stored.shape), value)])
        elif not _records_late_buffers(self.reader):
            return
        parent, _, leaf = name.rpartition(".")
        self.state.model.get_submodule(parent).register_buffer(leaf, value)

    def _fill_original(self, entry: ParamState) -> None:
        """Keeps the stored values of a frozen weight in host memory, if the compute dtype would round them."""
        key = ("model", entry.spec.name)
        dtype = self.reader.index[key].dtype
        self.state.originals.discard(entry)
        if dtype is not None and can_round(dtype, entry):
            shard = self.state.originals.add(entry, dtype)
            if entry.spec.primary:
                self._fill_shard(key, entry, shard)

    def _add_engine_state(self, key: StateKey, tensor: Tensor) -> None:
        if (stored := self.reader.index.get(key)) is None:
            self.assignments.append(tensor.zero_)
        elif stored.shape != tuple(tensor.shape):
            raise self._misfit(f"the engine's {key[1]} has the shape {list(stored.shape)}, not {list(tensor.shape)}")
        else:
            self.assignments.append(partial(self.reader.read_into, key, [(Box.full(tensor.shape), tensor)]))

    def complete(self, optimizers: OptimizerArgument) -> Any:
        """Plans the part that reads values, and so needs verified files. Returns the checkpoint's `extra`."""
        for name, module in contents.with_extra_state(self.state.model).items():
            self.assignments.append(partial(module.set_extra_state, self.reader.read(self._own_copy(("model", name)))))
        for key, optimizer in contents.named_optimizers(self.state, optimizers).items():
            self._add_optimizer(key, optimizer)
        return self.reader.read(("extra",))

    def _own_copy(self, key: StateKey) -> StateKey:
        """Returns the key of this rank's copy of a replicated value. That is rank 0's unless the copies differed."""
        own = contents.rank_key(self._saved_rank, key)
        return own if own in self.reader.index else key

    @cached_property
    def _saved_rank(self) -> int:
        """The rank of the saving job that had this data rank. With another number of data ranks, it is rank 0."""
        saved = Grid(Layout(**self.reader.manifest.layout), self.reader.manifest.world_size)
        mesh = self.state.mesh
        batch_axes = saved.layout.batch_axes
        if saved.ways(batch_axes) != mesh.data_size:
            return 0
        if saved.world_size == mesh.size and saved.index(batch_axes, mesh.rank) == mesh.data_rank:
            return mesh.rank
        return saved.peers(batch_axes, 0)[mesh.data_rank]

    def _fill_shard(self, key: StateKey, entry: ParamState, shard: Tensor) -> None:
        pieces = entry.spec.pieces(shard)
        if sum(piece.box.numel for piece in pieces) < shard.numel():
            shard.zero_()  # Padding is not saved, and may hold what a diverged run left there.
        self.reader.read_into(key, [(piece.box, piece.tensor) for piece in pieces])

    def _add_optimizer(self, key: StateKey, optimizer: OptimizerState) -> None:
        name = ".".join(key)
        described = self.reader.manifest.optimizers
        if name not in described:
            raise UsageError(
                f"{self.reader.folder} holds {abridged(list(described)) if described else 'no optimizer state'}, but "
                f"{name} was asked for. Pass optimizers as they were passed to save(), or none to load the weights "
                "alone."
            )
        if described[name]["class"] != optimizer.kind:
            raise self._optimizer_misfit(name, f"it was saved from {described[name]['class']}, not {optimizer.kind}")
        groups = self.reader.read(self._own_copy((*key, "param_groups")))
        self._check_groups(name, optimizer, groups)
        self.assignments.append(partial(_set_groups, optimizer, groups))
        self._add_states(key, optimizer)

    def _add_states(self, key: StateKey, optimizer: OptimizerState) -> None:
        """Plans an optimizer's `state`. Elementwise states are resharded, and any other is loaded as it was saved."""
        name = ".".join(key)
        described = self.reader.manifest.optimizers[name]
        index = self.reader.index
        per_rank = {stored_key[2:] for stored_key in index if stored_key[0] == "ranks"}
        keys_by_parameter: dict[str, dict[str, StateKey]] = {}
        for state_key in (*index, *sorted(per_rank)):
            if state_key[: len(key) + 1] == (*key, "state"):
                parameter, state_name = state_key[-2:]
                keys_by_parameter.setdefault(parameter, {})[state_name] = state_key
        for group in optimizer.param_groups:
            for master in group["params"]:
                entry = optimizer.entries[master]
                saved = keys_by_parameter.get(entry.spec.name, {})
                elementwise = set()
                for state_name, state_key in saved.items():
                    varies = state_key in per_rank
                    if state_name in described["elementwise"] and not varies and self._has_shape_of(state_key, entry):
                        elementwise.add(state_name)
                    else:
                        self._check_portable(name, state_key, varies, described["cut"] or entry.is_sharded)
                self.assignments.append(partial(self._set_state, optimizer, group, master, saved, elementwise))
        shared = (*key, "shared_state")
        if shared in index:
            self._check_portable(name, shared, shared in per_rank, sharded=False)
            self.assignments.append(partial(optimizer.state.update, self.reader.read(self._own_copy(shared))))

    def _has_shape_of(self, key: StateKey, entry: ParamState) -> bool:
        stored = self.reader.index.get(key)
        return stored is not None and stored.dtype is not None and stored.shape == tuple(entry.spec.shape)

    def _check_portable(self, name: str, key: StateKey, varies: bool, sharded: bool) -> None:
        """Raises if a state that can't be resharded depends on the sharding, and the sharding has changed.

        It depends on it if it differed between ranks, or if it is more than a scalar and parameters are sharded.
        """
        if not self.same_partition and (varies or (sharded and self.reader.index[key].shape)):
            manifest = self.reader.manifest
            raise self._optimizer_misfit(
                name,
                f"{'.'.join(key)} is not elementwise and depends on how the parameters were sharded, so it loads only "
                f"on {manifest.world_size} ranks with the same settings and the layout {manifest.layout}",
            )

    def _check_groups(self, name: str, optimizer: OptimizerState, saved: list[dict[str, Any]]) -> None:
        if len(saved) != len(optimizer.param_groups):
            problem = f"it had {len(saved)} parameter groups, and this one has {len(optimizer.param_groups)}"
            raise self._optimizer_misfit(name, problem)
        for number, (group, saved_group) in enumerate(zip(optimizer.param_groups, saved, strict=True)):
            names = {optimizer.entries[master].spec.name for master in group["params"]}
            saved_names = set(saved_group["params"])
            if added := sorted(names - saved_names):
                raise self._optimizer_misfit(name, f"its parameter group {number} lacked {abridged(added)}")
            if removed := sorted(saved_names - names):
                raise self._optimizer_misfit(name, f"its parameter group {number} had {abridged(removed)}")

    def _set_state(
        self,
        optimizer: OptimizerState,
        group: dict[str, Any],
        master: Tensor,
        saved: dict[str, StateKey],
        elementwise: set[str],
    ) -> None:
        """Replaces one parameter's optimizer state, reusing its tensors where they fit."""
        old = optimizer.state.get(master, {})
        new = {}
        for name, key in saved.items():
            if name not in elementwise:
                key = self._own_copy(key)
            if (stored := self.reader.index.get(key)) is None:
                continue
            if stored.dtype is None:
                new[name] = map_tensors(self.reader.read(key), lambda tensor: tensor.to(master.device))
            elif name in elementwise:
                # As in torch's own load_state_dict, moments follow an fp64 or fp32 master.
                is_wide = stored.dtype in (torch.float32, torch.float64)
                dtype = optimizer.entries[master].master.dtype if is_wide else stored.dtype
                new[name] = _reuse_or_allocate(old.get(name), master.shape, dtype, master.device)
                self._fill_shard(key, optimizer.entries[master], new[name])
            else:
                on_host = stays_on_host(name, group)
                new[name] = _reuse_or_allocate(
                    old.get(name), stored.shape, stored.dtype, "cpu" if on_host else master.device
                )
                self.reader.read_into(key, [(Box.full(stored.shape), new[name])])
        if new:
            optimizer.state[master].clear()
            optimizer.state[master].update(new)
        else:
            optimizer.state.pop(master, None)

    def _misfit(self, problem: str) -> UsageError:
        return UsageError(f"{self.reader.folder} is of another model: {problem}. Build the model that was saved.")

    def _optimizer_misfit(self, name: str, problem: str) -> UsageError:
        return UsageError(
            f"The state of {name} in {self.reader.folder} does not fit: {problem}. Make the optimizer as it was, or "
            "leave it out to load the weights alone."
        )


def _reuse_or_allocate(old: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    if isinstance(old, Tensor) and old.shape == shape and old.dtype == dtype and old.is_contiguous():
        return old
    return torch.empty(shape, dtype=dtype, device=device)


def _set_groups(optimizer: OptimizerState, saved: list[dict[str, Any]]) -> None:
    """Restores the hyper-parameters. One that is now a tensor or a float stays so, and a tensor keeps its address."""
    for group, saved_group in zip(optimizer.param_groups, saved, strict=True):
        for name, value in saved_group.items():
            if name in _NOT_STATE:
                continue
            current = group.get(name)
            if isinstance(current, Tensor) and isinstance(value, Tensor | int | float):
                current.copy_(torch.as_tensor(value, dtype=current.dtype))
            elif isinstance(current, float) and isinstance(value, Tensor):
                group[name] = value.item()
            else:
                group[name] = value

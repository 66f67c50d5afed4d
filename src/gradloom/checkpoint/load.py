"""Loading a checkpoint, under any layout.

Nothing changes until every file has passed its checksum and every rank has found that the checkpoint fits. Values are
then copied into the tensors that are already there, so their addresses stay the same.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gradloom.checkpoint import contents, late_buffers
from gradloom.checkpoint.contents import Optimizers
from gradloom.checkpoint.export.saved import SavedModel
from gradloom.checkpoint.folders import TUNING_FILE, StrPath
from gradloom.checkpoint.index import Key
from gradloom.checkpoint.originals import can_round
from gradloom.checkpoint.reader import Reader
from gradloom.checkpoint.save import finish_together, joint_partition
from gradloom.checkpoint.state import ModelState, OptimizerState
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.axes import Grid
from gradloom.core.boxes import Box
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.core.param_state import ParamState, stays_on_host
from gradloom.core.trees import map_tensors

Change = Callable[[], object]

_THREADS = 4
# These choose an optimizer's kernels for the machine at hand. They are no part of its state.
_NOT_STATE = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})


def load(state: ModelState, path: StrPath, optimizer: Optimizers = None) -> tuple[Any, dict[str, Any] | None]:
    """Restores weights, buffers and the given optimizers. Returns the checkpoint's `extra` and tuning. Collective."""
    ranks = AllRanks(group=state.mesh.host, task=f"Loading {path}", aftermath="Nothing has been changed.")
    finish_together(state)
    reader = ranks.each("a load", partial(Reader, path))
    plan = _Plan(reader, state, same_partition=_compare(state, reader, ranks, path))
    ranks.each("matching the model", plan.add_model)

    files = sorted(reader.manifest.files, key=lambda name: -reader.manifest.files[name]["bytes"])
    ranks.rounds("checksums", [partial(reader.verify, name) for name in files[ranks.rank :: ranks.size]], _THREADS)
    extra, tuning = ranks.each("matching the optimizers", lambda: (plan.complete(optimizer), _tuning(reader)))

    ranks = replace(ranks, aftermath="The model and its optimizers are partly loaded: load again before training.")
    ranks.rounds("reading", [partial(_apply, plan.changes[at : at + 64]) for at in range(0, len(plan.changes), 64)])
    return extra, tuning


def _compare(state: ModelState, reader: Reader, ranks: AllRanks, path: StrPath) -> bool:
    """Checks that all ranks see one checkpoint. Returns whether each stores the same elements as when it was saved."""
    seen = state.mesh.host.gather((reader.manifest.identity, contents.partition(state)), "comparing checkpoints")

    def judge() -> bool:
        if other := next((rank for rank, (mark, _) in enumerate(seen) if mark != seen[0][0]), None):
            raise UsageError(
                f"Rank {other} and rank 0 see different checkpoints at {path}. Load the same one everywhere."
            )
        return joint_partition([part for _, part in seen]) == reader.manifest.partition

    return ranks.first("comparing checkpoints", judge)


def _tuning(reader: Reader) -> dict[str, Any] | None:
    return json.loads((reader.folder / TUNING_FILE).read_bytes()) if TUNING_FILE in reader.manifest.files else None


def _apply(changes: list[Change]) -> None:
    with torch.no_grad():
        for change in changes:
            change()


@dataclass
class _Plan:
    """Checks that a checkpoint fits this rank's model and optimizers, and lists the changes that load it."""

    reader: Reader
    state: ModelState
    same_partition: bool
    changes: list[Change] = field(default_factory=list)

    def add_model(self) -> None:
        index, ties, state = self.reader.index, self.reader.manifest.ties, self.state
        shapes = {entry.spec.name: tuple(entry.spec.shape) for entry in state.entries}
        late = self._add_late_buffers()
        buffers = {name: buffer for name, buffer in state.buffers.items() if name not in late}
        shapes |= {name: tuple(buffer.shape) for name, buffer in buffers.items()}
        modules = contents.with_extra_state(state.model)
        for entry in state.entries:
            saved = {ties.get(name, name) for name in entry.spec.names if ("model", name) in index}
            if len(saved) > 1:
                raise self._misfit(f"{' and '.join(sorted(saved))} are tied in the model but not in the checkpoint")
        ours = {*shapes, *modules, *late, *(name for entry in state.entries for name in entry.spec.names)}
        if missing := [name for name in (*shapes, *modules) if ("model", name) not in index]:
            raise self._misfit(f"it lacks the model's {_some(missing)}")
        if surplus := [key[1] for key in index if key[0] == "model" and key[1] not in ours]:
            raise self._misfit(f"the model lacks its {_some(surplus)}")
        for name, shape in shapes.items():
            if (found := index[self._own(("model", name))].shape) != shape:
                raise self._misfit(f"{name} has the shape {list(found)} in it and {list(shape)} in the model")
        for entry in state.entries:
            self.changes.append(partial(self._fill_span, ("model", entry.spec.name), entry, entry.master))
            if not entry.trainable:
                self.changes.append(partial(self._fill_original, entry))
        for name, buffer in buffers.items():
            targets = [(Box.whole(buffer.shape), buffer)]
            self.changes.append(partial(self.reader.read_into, self._own(("model", name)), targets))
        for name, tensor in state.engine_state.items():
            self._add_engine_state(("engine", name), tensor)

    def _add_late_buffers(self) -> set[str]:
        """Buffers that either side set after `parallelize` become what the checkpoint has, or None.

        Returns their names. One that this model had at `parallelize` loads like any other.
        """
        index, state = self.reader.index, self.state
        modules = dict(state.model.named_modules(remove_duplicate=False))
        marked = {key[1] for key in index if key[0] == "model" and late_buffers.marker(key[1]) in index}
        names = {name for name in marked - state.buffers.keys() if name.rpartition(".")[0] in modules}
        names |= state.late_buffers.keys()
        self.changes += [partial(self._set_late_buffer, name) for name in sorted(names)]
        return names

    def _set_late_buffer(self, name: str) -> None:
        key, present = self._own(("model", name)), self.state.late_buffers.get(name)
        value = None
        if (stored := self.reader.index.get(key)) is not None and stored.dtype is not None:
            value = _room(present, stored.shape, stored.dtype, self.state.mesh.device)
            self.reader.read_into(key, [(Box.whole(stored.shape), value)])
        elif "version" not in SavedModel(self.reader.folder).recipes:
            return  # Checkpoints from before the recipes had a version left all late buffers out.
        late_buffers.set_buffer(self.state.model, name, value)

    def _fill_original(self, entry: ParamState) -> None:
        key = ("model", entry.spec.name)
        dtype = self.reader.index[key].dtype
        self.state.originals.discard(entry)
        if dtype is not None and can_round(dtype, entry):
            shard = self.state.originals.add(entry, dtype)
            if entry.spec.primary:
                self._fill_span(key, entry, shard)

    def _add_engine_state(self, key: Key, tensor: Tensor) -> None:
        if (stored := self.reader.index.get(key)) is None:
            self.changes.append(tensor.zero_)
        elif stored.shape != tuple(tensor.shape):
            raise self._misfit(f"the engine's {key[1]} has the shape {list(stored.shape)}, not {list(tensor.shape)}")
        else:
            self.changes.append(partial(self.reader.read_into, key, [(Box.whole(tensor.shape), tensor)]))

    def complete(self, optimizers: Optimizers) -> Any:
        """Adds all that needs the files' contents, and returns `extra`."""
        for name, module in contents.with_extra_state(self.state.model).items():
            self.changes.append(partial(module.set_extra_state, self.reader.read(self._own(("model", name)))))
        for key, optimizer in contents.named_optimizers(self.state, optimizers).items():
            self._add_optimizer(key, optimizer)
        return self.reader.read(("extra",))

    def _own(self, key: Key) -> Key:
        """Where ranks' copies differed: the copy of the rank that read the same data as this one, else rank 0's."""
        own = contents.rank_key(self._saved_rank, key)
        return own if own in self.reader.index else key

    @cached_property
    def _saved_rank(self) -> int:
        saved, mesh = Grid(Layout(**self.reader.manifest.layout), self.reader.manifest.world_size), self.state.mesh
        batch_axes = saved.layout.batch_axes
        if saved.ways(batch_axes) != mesh.data_size:
            return 0
        alike = saved.world_size == mesh.size and saved.index(batch_axes, mesh.rank) == mesh.data_rank
        return mesh.rank if alike else saved.peers(batch_axes, 0)[mesh.data_rank]

    def _fill_span(self, key: Key, entry: ParamState, stored: Tensor) -> None:
        pieces = entry.spec.pieces(stored)
        if sum(piece.box.numel for piece in pieces) < stored.numel():
            stored.zero_()  # Padding is not saved, and may hold what a diverged run left there.
        self.reader.read_into(key, [(piece.box, piece.tensor) for piece in pieces])

    def _add_optimizer(self, key: Key, optimizer: OptimizerState) -> None:
        name, held = ".".join(key), self.reader.manifest.optimizers
        if name not in held:
            raise UsageError(
                f"{self.reader.folder} holds {_some(list(held)) if held else 'no optimizer state'}, but {name} was "
                "asked for. Pass optimizers as they were passed to save(), or none to load the weights alone."
            )
        if held[name]["class"] != optimizer.kind:
            raise self._optimizer_misfit(name, f"it was saved from {held[name]['class']}, not {optimizer.kind}")
        groups = self.reader.read(self._own((*key, "param_groups")))
        self._check_groups(name, optimizer, groups)
        self.changes.append(partial(_set_groups, optimizer, groups))

        states: dict[str, dict[str, Key]] = {}
        varying = {found[2:] for found in self.reader.index if found[0] == "ranks"}
        for found in (*self.reader.index, *sorted(varying)):
            if found[: len(key) + 1] == (*key, "state"):
                states.setdefault(found[-2], {})[found[-1]] = found
        for group in optimizer.param_groups:
            for master in group["params"]:
                entry = optimizer.entries[master]
                saved = states.get(entry.spec.name, {})
                by_boxes = (n for n in saved if n in held[name]["elementwise"] and saved[n] not in varying)
                spans = {n for n in by_boxes if self._is_like(saved[n], entry)}
                for found in (saved[n] for n in saved if n not in spans):
                    self._check_portable(name, found, found in varying, held[name]["cut"] or entry.is_sharded)
                self.changes.append(partial(self._set_state, optimizer, group, master, saved, spans))
        if (shared := (*key, "shared_state")) in self.reader.index:
            self._check_portable(name, shared, shared in varying, False)
            self.changes.append(partial(optimizer.state.update, self.reader.read(self._own(shared))))

    def _is_like(self, key: Key, entry: ParamState) -> bool:
        stored = self.reader.index.get(key)
        return stored is not None and stored.dtype is not None and stored.shape == tuple(entry.spec.shape)

    def _check_portable(self, name: str, key: Key, varies: bool, cut: bool) -> None:
        if not self.same_partition and (varies or (cut and self.reader.index[key].shape)):
            manifest = self.reader.manifest
            raise self._optimizer_misfit(
                name,
                f"{'.'.join(key)} is not elementwise and belongs to how the parameters were cut, so it loads only "
                f"on {manifest.world_size} ranks with the same settings and the layout {manifest.layout}",
            )

    def _check_groups(self, name: str, optimizer: OptimizerState, saved: list[dict[str, Any]]) -> None:
        if len(saved) != len(optimizer.param_groups):
            problem = f"it had {len(saved)} parameter groups, and this one has {len(optimizer.param_groups)}"
            raise self._optimizer_misfit(name, problem)
        for number, (group, theirs) in enumerate(zip(optimizer.param_groups, saved, strict=True)):
            now, then = {optimizer.entries[master].spec.name for master in group["params"]}, set(theirs["params"])
            if now != then:
                problem = f"lacked {_some(sorted(now - then))}" if now - then else f"had {_some(sorted(then - now))}"
                raise self._optimizer_misfit(name, f"its parameter group {number} {problem}")

    def _set_state(
        self, optimizer: OptimizerState, group: dict[str, Any], master: Tensor, saved: dict[str, Key], spans: set[str]
    ) -> None:
        old, new = optimizer.state.get(master, {}), {}
        for name, key in saved.items():
            key = key if name in spans else self._own(key)
            if (stored := self.reader.index.get(key)) is None:
                continue
            if stored.dtype is None:
                new[name] = map_tensors(self.reader.read(key), lambda tensor: tensor.to(master.device))
            elif name in spans:
                # As in torch's own load_state_dict, moments follow an fp64 or fp32 master.
                is_wide = stored.dtype in (torch.float32, torch.float64)
                dtype = optimizer.entries[master].master.dtype if is_wide else stored.dtype
                new[name] = _room(old.get(name), master.shape, dtype, master.device)
                self._fill_span(key, optimizer.entries[master], new[name])
            else:
                on_host = stays_on_host(name, group)
                new[name] = _room(old.get(name), stored.shape, stored.dtype, "cpu" if on_host else master.device)
                self.reader.read_into(key, [(Box.whole(stored.shape), new[name])])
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


def _room(old: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    if isinstance(old, Tensor) and old.shape == shape and old.dtype == dtype and old.is_contiguous():
        return old
    return torch.empty(shape, dtype=dtype, device=device)


def _set_groups(optimizer: OptimizerState, saved: list[dict[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, saved, strict=True):
        for name, value in theirs.items():
            if name in _NOT_STATE:
                continue
            now = group.get(name)
            if isinstance(now, Tensor) and isinstance(value, Tensor | int | float):
                now.copy_(torch.as_tensor(value, dtype=now.dtype))
            else:
                group[name] = value.item() if isinstance(now, float) and isinstance(value, Tensor) else value


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

"""Finding state that one chunk changes and another reads. Each stage has its own copy, so the reader would be wrong.

One rule decides: whatever the model's code can reach is compared over time, and a change is refused if the code of
another stage can read it. A chunk's forward has three periods.

1. Before its first module call, it runs code that every chunk runs. All chunks must come to the same values, and each
   backward must see the values of its own forward. That is `EarlyChanges`.
2. In its modules' calls, it does what later chunks skip. A change to the module's own attributes travels with the
   micro-batch. Any other is refused if a later chunk can read it. That is `Effects`.
3. After the point where the previous chunk stopped, it does what earlier chunks never reach. A lasting change is
   refused if an earlier chunk can read it in its next forward. That is `LateChanges`.

All three compare the same `Snapshots`, one for each part of the model, which last until something in them changes.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradloom.comm.same_data import checksum
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.packages import package_of
from gradloom.core.remote import RemoteTensor
from gradloom.core.trees import autograd_nodes, tensors_in
from gradloom.model.layers import is_cache
from gradloom.model.patches import is_ours
from gradloom.model.state import MISSING, Change, Fingerprint, Snapshot
from gradloom.pipeline.attributes import Attribute, Named
from gradloom.pipeline.hooks import users_hooks, watch_hooks
from gradloom.pipeline.stages import ModelPart

_RUNNER = "gradloom.pipeline.runner"
OUTER = ""
"""The name of the snapshot of the modules around the parts, whose code every chunk runs."""


class Root(NamedTuple):
    """Where a walk began: at a module's "attributes", "code", "hooks" or "hook table", or at an "argument"."""

    kind: str
    name: Any


class ModelSnapshots(NamedTuple):
    """The snapshots of all parts at one time, with one quick check for the usual case that none has changed."""

    by_part: dict[tuple[str, bool], Snapshot]
    fingerprint: Fingerprint


class Snapshots:
    """The latest snapshot of each part's modules, and another of their hooks. Logging hooks outdate only the second."""

    def __init__(self, model: nn.Module, parts: Sequence[ModelPart]) -> None:
        self.parts = parts
        self.names = {module: name for name, module in model.named_modules()}
        placed = {module for part in parts for _, module in part.modules}
        self.modules: dict[str, Named] = {part.name: part.modules for part in parts}
        self.modules[OUTER] = [(name, module) for module, name in self.names.items() if module not in placed]
        self.packages: set[str] = set()
        """The packages whose code the model and its hooks run."""
        self.looking_around: set[str] = set()
        """The parts that can reach modules other than their own."""
        self._latest: dict[tuple[str, bool], Snapshot] = {}
        self._of_model: ModelSnapshots | None = None
        self._cache_entries: dict[str, str] = {}

    def note_cache_entries(self, entries: Mapping[str, str]) -> None:
        """Raise if an entry of a shared cache has had another value, here or on an earlier stage. It then depends on
        more than its key, so the stages can't each fill their own."""
        for name, value in entries.items():
            if self._cache_entries.setdefault(name, value) != value:
                raise _refusal(f"Blocks put values into {name} that don't follow from its key alone")

    def current(self, part: str, of_hooks: bool) -> Snapshot:
        snapshot = self._latest.get((part, of_hooks))
        if snapshot is None or not snapshot.is_current():
            self._of_model = None
            snapshot = self._latest[part, of_hooks] = Snapshot(self.names)
            (_add_hooks if of_hooks else _add_modules)(snapshot, self.modules[part])
            self.packages |= snapshot.packages
            if snapshot.fenced.difference(module for _, module in self.modules[part]):
                self.looking_around.add(part)
        return snapshot

    def all_current(self, parts: Iterable[str]) -> dict[tuple[str, bool], Snapshot]:
        return {(part, of_hooks): self.current(part, of_hooks) for part in parts for of_hooks in (False, True)}

    def of_model(self) -> ModelSnapshots:
        if self._of_model is None or not self._of_model.fingerprint.holds():
            by_part = self.all_current(self.modules)
            self._of_model = ModelSnapshots(by_part, Fingerprint.of_all(by_part.values()))
        return self._of_model

    def return_to(self, earlier: ModelSnapshots) -> None:
        """Use these snapshots again, since all that had changed has changed back."""
        self._latest = dict(earlier.by_part)
        self._of_model = earlier

    def forget(self, part: str, of_hooks: bool) -> None:
        """An outdated snapshot would keep the old values in memory."""
        self._latest.pop((part, of_hooks), None)
        self._of_model = None

    def readable_by(self, modules: Named, of_hooks: bool) -> Snapshot:
        """Return what the code of these modules, or of their hooks, can read. This is slow."""
        snapshot = Snapshot({module for _, module in modules}, by_name=True, libraries=self.packages)
        (_add_hooks if of_hooks else _add_modules)(snapshot, modules)
        return snapshot


def _add_modules(snapshot: Snapshot, modules: Named) -> None:
    for name, module in modules:
        snapshot.add_module(module, Root("attributes", name))
    for name, module in modules:
        snapshot.add(type(module), Root("code", name))


def _add_hooks(snapshot: Snapshot, modules: Named) -> None:
    for name, module in modules:
        for table in torch_compat.hook_tables(module)[:2]:
            snapshot.add_shallow(table, Root("hook table", name))
        for hook in users_hooks(module):
            snapshot.add(hook, Root("hooks", name))


class EarlyChanges:
    """What the loss function sets for the model before it calls it, during one `forward_backward` or `evaluate`."""

    def __init__(self, snapshots: Snapshots, several_chunks: bool) -> None:
        self._snapshots = snapshots
        self._several_chunks = several_chunks
        self._first_changes: dict[str, Change] = {}
        """The first change of each entry, by its name. It holds the value that the entry had before the call."""

    def note(self, at_start: ModelSnapshots) -> dict[str, str]:
        """Return the entries that differ from their values before the call, for comparison with another chunk's."""
        maybe_changed = {} if at_start.fingerprint.holds() else at_start.by_part
        for (part, of_hooks), snapshot in maybe_changed.items():
            changes = [change for change in snapshot.changes() if self._is_data(change, part, of_hooks)]
            if changes:
                readable = self._snapshots.readable_by(self._snapshots.modules[part], of_hooks)
                for change in filter(readable.sees, changes):
                    self._track(change, part)
        values = {name: _describe_value(change.read()) for name, change in self._first_changes.items()}
        return {name: text for name, text in values.items() if text != _describe_value(self._first_changes[name].old)}

    def _is_data(self, change: Change, part: str, of_hooks: bool) -> bool:
        root, *keys = change.path
        if root.kind == "hook table":
            return False
        # Each chunk has `OwnCopies` of these, which is enough unless a block can read them in its backward.
        is_outer_attribute = part == OUTER and root.kind == "attributes" and len(keys) == 1
        blocks = (other.name for other in self._snapshots.parts if other.is_block)
        if is_outer_attribute and self._snapshots.looking_around.isdisjoint(blocks):
            return False
        if change.key is None:
            return not of_hooks or isinstance(change.holder, Tensor)  # A list that hooks can reach is a log.
        value = change.read()
        return not (is_ours(value) or package_of(getattr(value, "__module__", None)) == "gradloom")

    def _track(self, change: Change, part: str) -> None:
        if change.key is not None:
            self._first_changes.setdefault(_name_of(change), change)
        elif part != OUTER or self._several_chunks:
            raise GradloomError(
                f"{_name_of(change)} changes in place before the model's first layer, and the model can read it. Under "
                "pp, several micro-batches and chunks share it at once. Assign a new value instead, or use pp=1."
            )

    def values(self) -> dict[str, Any]:
        return {name: change.read() for name, change in self._first_changes.items()}

    @contextmanager
    def restored(self, values: dict[str, Any]) -> Iterator[None]:
        """Put back the `values()` that a forward left, for the recomputation in its backward."""
        latest = self.values()
        for name, change in self._first_changes.items():
            change.write(values.get(name, change.old))
        try:
            yield
        finally:
            for name, change in self._first_changes.items():
                change.write(latest[name])


def _describe_value(value: Any) -> str:
    """For a tensor this waits for the device. Few loss functions leave one for the blocks."""
    if isinstance(value, Tensor) and not isinstance(value, RemoteTensor):
        return f"a tensor with the checksum {float(checksum(value)[0]):.6g}"
    if value is MISSING:
        return "unset"
    return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"


def compare_early_changes(ours: dict[str, str], theirs: Mapping[str, str]) -> None:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise GradloomError(
                f"{name} is {theirs.get(name, 'unchanged')} in one chunk of the pipeline and "
                f"{ours.get(name, 'unchanged')} in the next, for the same micro-batch. Under pp each chunk runs the "
                "loss function for itself, so compute this value from the batch, or change it between steps."
            )


def call_without_changing(
    name: str,
    call: Callable[[], Any],
    arguments: dict[int | str, Any],
    fence: Collection[nn.Module] = (),
    names: Collection[str] = (),
) -> Any:
    """Raise if the call changes an argument, except for a tensor that it returns. Its code uses these `names`."""
    snapshot = Snapshot(fence, names=names)
    for key, value in arguments.items():
        snapshot.add(value, Root("argument", key))
    result = call()
    for change in filter(snapshot.sees, snapshot.changes()):
        key = change.path[0].name
        if is_cache(arguments[key]):
            raise _refusal(f"{name} changes .{change.key} of the key-value cache (use_cache=False makes none)")
        if not any(arguments[key] is tensor for tensor in tensors_in(result)):
            raise _refusal(f"{name} changes its argument {key!r}")
    return result


class Effects:
    """What the modules of one chunk's forward have done besides returning."""

    def __init__(self, snapshots: Snapshots, chunk: int) -> None:
        self._snapshots = snapshots
        self._chunk = chunk
        self._changes: list[tuple[str, Change]] = []
        self.cache_entries: dict[str, str] = {}
        """What this chunk and the earlier ones have put into shared caches."""
        self.acting_hooks: set[str] = set()
        """The names of the modules whose hooks have changed an input or an output."""

    def call(
        self, part: ModelPart, name: str, call: Callable[[], Any], arguments: dict[int | str, Any]
    ) -> tuple[Any, set[Attribute]]:
        """Return the call's result, and the attributes of the part's modules in which something has changed."""
        snapshots = self._snapshots
        before = snapshots.all_current([part.name])
        if part.name in snapshots.looking_around:
            before |= {(other, False): snapshots.current(other, of_hooks=False) for other in snapshots.modules}
        if global_hooks := [hook for hook in torch_compat.global_forward_hooks() if not is_ours(hook)]:
            before["global hooks", True] = Snapshot()
            before["global hooks", True].add(global_hooks, Root("hooks", name))
        with ExitStack() as stack:
            for inner, module in part.modules:
                watch_hooks(module, partial(self.acting_hooks.add, inner), stack)
            result = call_without_changing(name, call, arguments, snapshots.names, before[part.name, False].names)
        changes = {key: snapshot.changes() for key, snapshot in before.items()}
        for key in changes:
            if changes[key]:
                snapshots.forget(*key)
                self._changes += ((name, change) for change in changes[key])
        return result, _changed_attributes(changes[part.name, False])

    def check(self, carried: Collection[Attribute]) -> list[str]:
        """Where the chunk stops, raise if later code can read a change that isn't `carried` to it.

        Hooks often share a log, to which they only write. So this returns the names of the later modules whose hooks
        can read a change that has no gradient. Those hooks may run, but must not change the model's result.
        """
        changes, self._changes = self._changes, []
        if not changes:
            return []
        names = self._snapshots.names
        later = [part.name for part in self._snapshots.parts if part.chunks[-1] > self._chunk]
        unfinished = {module for part in (*later, OUTER) for _, module in self._snapshots.modules[part]}

        def is_carried(change: Change) -> bool:
            module = change.holder
            finished = isinstance(module, nn.Module) and module in names and module not in unfinished
            return finished and (names[module], change.key) in carried

        changes = [(name, change) for name, change in changes if not is_carried(change)]
        if not changes:
            return []
        blocks, outside = self._later_code(unfinished, carried)
        for name, change in changes:
            if outside.sees(change) or (blocks.sees(change) and not _fills_a_cache(change)):
                raise _refusal(_describe_effect(name, change))
        self.cache_entries |= _cache_entries(change for _, change in changes if blocks.sees(change))
        self._snapshots.note_cache_entries(self.cache_entries)
        suspects = []
        for module in filter(users_hooks, unfinished):
            readable = Snapshot(names, by_name=True, libraries=self._snapshots.packages)
            readable.add(users_hooks(module))
            for name, change in changes:
                if readable.sees(change) and _has_gradient(change):
                    raise _refusal(_describe_effect(name, change))
                if readable.sees(change):
                    suspects.append(names[module])
        return suspects

    def _later_code(
        self, unfinished: Collection[nn.Module], carried: Collection[Attribute]
    ) -> tuple[Snapshot, Snapshot]:
        """Return what the blocks can read, and what the loss function and the rest of the model can."""
        names = self._snapshots.names
        blocks, outside = (Snapshot(names, by_name=True, libraries=self._snapshots.packages) for _ in range(2))
        in_blocks = {module for part in self._snapshots.parts if part.is_block for _, module in part.modules}
        carried_keys = defaultdict(list)
        for name, key in carried:
            carried_keys[name].append(key)
        for module, name in names.items():
            snapshot = blocks if module in in_blocks else outside
            if module in unfinished:
                snapshot.add_module(module)
                snapshot.add(type(module))
            else:
                snapshot.add_module(module, skipped=carried_keys[name])
        for frame in _frames_of_loss_function():
            outside.add_code(frame.f_code, frame.f_globals)
            outside.add(list(frame.f_locals.values()))
        return blocks, outside


class LateChanges:
    """What a chunk changes after the point at which the previous chunk stops. Make it at that point."""

    def __init__(self, snapshots: Snapshots, chunk: int, at_start: ModelSnapshots) -> None:
        self._snapshots = snapshots
        self._chunk = chunk
        self._earlier = [part.name for part in snapshots.parts if part.chunks[0] < chunk]
        self._at_start = at_start
        self._at_resume = snapshots.all_current([*self._earlier, OUTER])

    def check(self, own_effects: Collection[Attribute], acting_hooks: Collection[str]) -> set[Attribute]:
        """Raise if the earlier chunks can read a lasting change. Their `acting_hooks` have changed the model's result.

        The outer modules' own attributes are often only results, such as an auxiliary loss. So those that have changed
        are returned, and are refused only once a later forward does read them too early.
        """
        snapshots = self._snapshots
        if self._at_start.fingerprint.holds():  # As usual, nothing lasts. A loss's patches for one call are undone.
            snapshots.return_to(self._at_start)
            return set()
        lasting = {key: self._lasting(key) for key in self._at_resume}
        stale = _changed_attributes(lasting[OUTER, False])
        if not any(lasting.values()):
            return stale
        snapshots.note_cache_entries(_cache_entries(c for part in self._earlier for c in lasting[part, False]))
        earlier = [named for part in self._earlier for named in snapshots.modules[part]]
        in_parts = [change for part in self._earlier for change in lasting[part, False]]
        in_parts = [change for change in in_parts if not _changed_attributes([change]) & set(own_effects)]
        if snapshots.looking_around.intersection(self._earlier):
            in_parts += lasting[OUTER, False]
        self._refuse(in_parts, earlier, of_hooks=False)
        in_outer_code = [change for change in lasting[OUTER, False] if change.path[0].kind == "code"]
        self._refuse(in_outer_code, snapshots.modules[OUTER], of_hooks=False)

        in_hooks = [change for part in self._earlier for change in lasting[part, True]]
        if in_hooks:
            self._refuse(in_hooks, [(name, module) for name, module in earlier if name in acting_hooks], of_hooks=True)
            # What this chunk's own hooks can reach too is a log that they share with the earlier ones.
            own = [named for part in snapshots.parts if self._chunk in part.chunks for named in part.modules]
            logs = snapshots.readable_by([*own, *snapshots.modules[OUTER]], of_hooks=True)
            self._refuse([change for change in in_hooks if not logs.sees(change)], earlier, of_hooks=True)
        return stale

    def _lasting(self, key: tuple[str, bool]) -> list[Change]:
        """What is back to its value at the forward's start, as after a context manager, doesn't count."""
        changes = self._at_resume[key].changes()
        if changes:
            self._snapshots.forget(*key)
        if not changes or self._at_resume[key] is self._at_start.by_part[key]:
            return changes
        since_start = self._at_start.by_part[key].changes()
        entries = {(id(change.holder), change.key) for change in since_start}
        attributes = _changed_attributes(since_start)  # One of these may hold a new object, which has changed since.
        return [
            change
            for change in changes
            if (id(change.holder), change.key) in entries or _changed_attributes([change]) & attributes
        ]

    def _refuse(self, changes: Sequence[Change], readers: Named, of_hooks: bool) -> None:
        changes = [change for change in changes if not _fills_a_cache(change)]
        if not changes:
            return
        for change in filter(self._snapshots.readable_by(readers, of_hooks).sees, changes):
            raise GradloomError(
                f"{_name_of(change)} changes after the first stage's blocks, and {change.path[0].name or 'the model'} "
                "can read it. Under pp the earlier stages would keep its old value. Change it between steps or before "
                "the blocks, or use pp=1."
            )


def _fills_a_cache(change: Change) -> bool:
    """Another stage's blocks fill their own copy. If they were meant to read this one, the next forward replaces the
    entry, and that is refused."""
    if change.old is not MISSING or not isinstance(change.holder, dict) or "__builtins__" in change.holder:
        return False
    if change.path[0].kind == "hook table":
        return False
    value = change.read()  # Kernel libraries keep compiled functions that way.
    return bool(tensors_in(value) or callable(value)) and not _has_gradient(change)


def _cache_entries(changes: Iterable[Change]) -> dict[str, str]:
    """Describe the tensors with which these changes fill caches, by the cache's name and the key."""
    entries = {}
    for change in filter(_fills_a_cache, changes):
        if tensors := tensors_in(change.read()):
            entries[f"{change.path[-2]}[{change.key!r}]"] = ", ".join(map(_describe_value, tensors))
    return entries


def _has_gradient(change: Change) -> bool:
    snapshot = Snapshot()
    snapshot.add(change.read())
    return any(tensor.requires_grad for tensor in snapshot.tensors())


def _changed_attributes(changes: Iterable[Change]) -> set[Attribute]:
    return {(change.path[0].name, change.path[1]) for change in changes if change.path[0].kind == "attributes"}


def _frames_of_loss_function() -> Iterator[FrameType]:
    """Yield the running frames that a later chunk goes on with."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (home := frame.f_globals.get("__name__", "")) != _RUNNER:
        if not home.startswith(("gradloom.", "torch.")):
            yield frame
        frame = frame.f_back


def _name_of(change: Change) -> str:
    root, *keys = change.path
    if root.kind == "hook table":
        return f"A hook on {root.name}"
    words = [root.name, *keys] if root.kind == "attributes" and root.name else keys
    return ".".join(map(str, words)) or "an object that it holds"


def _describe_effect(name: str, change: Change) -> str:
    root = change.path[0]
    return f"{f'A hook on {root.name}' if root.kind == 'hooks' else name} changes {_name_of(change)}"


def _refusal(what: str) -> GradloomError:
    return GradloomError(
        f"{what}, which the later stages of the pipeline would not see. Under pp, a block may hand on only what it "
        "returns. To log a value, detach() it in a hook, and keep it where the model and the loss function don't look. "
        "Otherwise use pp=1."
    )


def check_trained(
    roots: list[Tensor], model: nn.Module, leaves: dict[int, tuple[weakref.ref[Tensor], object]], forward: object
) -> None:
    """Raise if backward from here would reach a parameter of which only this stage would then have the gradient. A
    plain tensor counts as one if it is among the `leaves` of another `forward` too."""
    known = set(map(id, model.parameters()))
    for key in [key for key, (leaf, _) in leaves.items() if leaf() is None]:
        del leaves[key]
    for node in autograd_nodes(roots):
        leaf: Any = getattr(node, "variable", None)
        if leaf is None or id(leaf) in known:
            continue
        shape = tuple(leaf.shape)
        earlier = leaves.get(id(leaf))
        leaves[id(leaf)] = weakref.ref(leaf), forward
        if isinstance(leaf, nn.Parameter) or (earlier is not None and earlier[0]() is leaf and earlier[1] != forward):
            raise GradloomError(
                f"The loss depends on a parameter of shape {shape} that is not the model's, and under pp "
                "only one stage would get its gradient. Add it to the model before parallelize."
            )

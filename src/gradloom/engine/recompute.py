"""Running a block's forward a second time, in backward, as if nothing had happened since the first.

Buffers, attributes, modes and the globals that the user's code reads are put back for the second run. Parameters are
too large for that. A block may still change its own, as with a mask or a clamp, if the second run then gives the same
outputs and changes them no further.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.packages import is_library, package_of
from gradloom.core.trees import tensors_in
from gradloom.model import forced_choices, sequences
from gradloom.model.patches import is_ours
from gradloom.model.replay import Replay
from gradloom.model.state import attributes_of
from gradloom.model.user_state import UserCode
from gradloom.sharding.guard import is_guarded, watching_data

Table = dict[str, Any]
Scope = Callable[[], AbstractContextManager[object]]


class EditDetector:
    """Finds out which of its own parameters a block's forward changes."""

    def __init__(self, block: nn.Module) -> None:
        self.params = list(block.parameters())
        self._has_compared = False

    @contextmanager
    def watching(self, compiled: bool) -> Iterator[list[Tensor]]:
        """Yields a list that afterwards holds the parameters which were changed inside the block.

        Version counters show most changes, and in traced code also those through `.data`. Eager code is watched for
        the latter. The compiler must see the parameters' own classes, so for whatever it leaves untraced, the values
        are compared instead. That makes the host wait, and is done in the first call only.
        """
        edited: list[Tensor] = []
        snapshots = []
        if compiled and not self._has_compared:
            self._has_compared = True
            snapshots = _snapshots([param for param in self.params if not is_guarded(param)])
        before = self._versions()
        with watching_data(() if compiled else self.params) as edited_through_data:
            yield edited
        after = self._versions()
        if before != after:
            edited += [param for param, old, new in zip(self.params, before, after, strict=True) if old != new]
        edited += edited_through_data + _changed(snapshots)

    @contextmanager
    def refusing(self, name: str, compiled: bool) -> Iterator[list[Tensor]]:
        """Raises for any change, where the second run keeps some results of the first and so can't be checked."""
        with self.watching(compiled) as edited:
            yield edited
        if edited:
            raise GradloomError(
                f"{name} changes its own parameters in its forward, so it can't be recomputed selectively or inside a "
                "compiled graph. Make them buffers, or use recompute=True without compile."
            )

    def _versions(self) -> list[int]:
        with torch_compat.no_torch_function():
            return list(map(torch_compat.version, self.params))


def _snapshots(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pairs each tensor with a copy. A CUDA graph's capture can't read values, and follows steps that have."""
    if tensors and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return []
    with torch_compat.no_dispatch_modes():
        return [(tensor, tensor.detach().clone()) for tensor in tensors]


def _changed(snapshots: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    with torch_compat.no_dispatch_modes():
        return [now for now, old in snapshots if (~torch.isclose(now.detach(), old, 0, 0, equal_nan=True)).any()]


class OutsideState:
    """What a block's code reads besides its modules' own attributes: globals, closures and shared objects.

    A loss function may set such a value for one call, and reset it before backward. Only the user's code is followed.
    """

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        packages = {module: package_of(type(module).__module__) for module in modules}
        self._users = [module for module, name in packages.items() if name != "gradloom" and not is_library(name)]
        self._hook_tables = [torch_compat.hook_tables(module)[:2] for module in modules[1:]]
        self._hooks: list[Any] = []
        self._latest: UserCode | None = None

    def now(self) -> UserCode | None:
        """Returns a snapshot, which is the previous one if nothing has changed, or None if there is no such code."""
        hooks = [hook for pair in self._hook_tables for table in pair for hook in table.values() if not is_ours(hook)]
        if not (self._users or hooks):
            return None
        if self._latest is None or hooks != self._hooks or not self._latest.is_current():
            self._hooks = hooks
            self._latest = UserCode()
            attributes = (value for module in self._users for value in attributes_of(module).values())
            shared = [value for value in attributes if not isinstance(value, Tensor)]
            for root in (*hooks, *map(type, self._users), *shared):
                self._latest.add(root)
        return self._latest


class Recomputation:
    """One call of a block, for `checkpoint` to run once in forward and again in backward.

    A later run sees the modules' buffers, attributes and modes as the first did, and leaves no trace in them.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        block: nn.Module,
        scope: Scope,
        edits: EditDetector,
        outside: OutsideState,
        *,
        compiled: bool,
        selective: bool,
    ) -> None:
        self._fn = fn
        self._name = name
        self._scope = scope
        self._watch = partial(edits.refusing, name, compiled) if selective else partial(edits.watching, compiled)
        self._tables = [
            table for module in block.modules() for table in (vars(module), torch_compat.tensor_tables(module)[1])
        ]
        self._tables_before = _copies(self._tables)
        with torch_compat.no_torch_function():
            self._requires_grad = [(param, param.requires_grad) for param in edits.params]
        self._watched = () if compiled else edits.params
        self._outside = outside.now()
        self._replay = Replay()
        self._sequences = sequences.current()
        self._same_choices = forced_choices.for_recomputation()
        self._edited: list[Tensor] | None = None
        """The parameters that the first run changed. None until it has run."""
        self._outputs: list[Tensor] = []
        """Copies of the first run's outputs, if it changed any parameter."""

    def __call__(self, *args: Any) -> Any:
        with self._scope():
            return self._first_run(args) if self._edited is None else self._later_run(args, self._edited)

    def _first_run(self, args: tuple[Any, ...]) -> Any:
        with self._replay.running(again=False), sequences.as_current(self._sequences), self._watch() as edited:
            result = self._fn(*args)
        self._edited = edited
        if edited:
            self._outputs = [copy for _, copy in _snapshots(tensors_in(result))]
            _save_a_tensor()
        return result

    def _later_run(self, args: tuple[Any, ...], edited: list[Tensor]) -> Any:
        tables_before = _copies(self._tables_before) if torch_compat.keeps_graph() else self._tables_before
        snapshots = _snapshots(edited)
        with (
            _tables_restored(self._tables, tables_before),
            _requires_grad_restored(self._requires_grad),
            nullcontext() if self._outside is None else self._outside.as_recorded(),
            self._replay.running(again=True),
            sequences.as_current(self._sequences),
            self._same_choices(),
            watching_data(self._watched),  # So that code which the user has compiled sees the same classes.
        ):
            result = self._fn(*args)
        if edited:
            if _changed([*snapshots, *zip(tensors_in(result), self._outputs, strict=False)]):
                raise GradloomError(
                    f"{self._name} changes its own parameters in its forward, so recomputing it gives other values. "
                    "Make them buffers, or turn recompute off."
                )
            _save_a_tensor()
        return result


def _save_a_tensor() -> None:
    """`checkpoint` stops a recomputation at the last tensor that forward saved. This moves that point to here."""
    torch.ones((), requires_grad=True, device="cpu").exp()


def _copies(tables: list[Table]) -> list[Table]:
    """Copies the tables and the plain tensors in them. Tensors that several modules share stay shared."""
    copies = [dict(table) for table in tables]
    clones: dict[int, Tensor] = {}
    for table in copies:
        for key, value in table.items():
            if type(value) is Tensor and not value.requires_grad:
                if id(value) not in clones:
                    clones[id(value)] = value.clone()
                table[key] = clones[id(value)]
    return copies


@contextmanager
def _tables_restored(tables: list[Table], earlier: list[Table]) -> Iterator[None]:
    current = [dict(table) for table in tables]
    for table, contents in zip(tables, earlier, strict=True):
        restore_table(table, contents)
    try:
        yield
    finally:
        for table, contents in zip(tables, current, strict=True):
            restore_table(table, contents)


def restore_table(table: Table, contents: Table) -> None:
    for added in table.keys() - contents.keys():
        del table[added]
    table.update(contents)


@contextmanager
def _requires_grad_restored(earlier: list[tuple[nn.Parameter, bool]]) -> Iterator[None]:
    with torch_compat.no_torch_function():
        changed = [param for param, requires_grad in earlier if param.requires_grad != requires_grad]
    for param in changed:
        param.requires_grad_(not param.requires_grad)
    try:
        yield
    finally:
        for param in changed:
            param.requires_grad_(not param.requires_grad)

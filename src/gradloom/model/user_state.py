"""Snapshots of the user's own Python state, which can also put it back."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gradloom.core.packages import is_library, package_of
from gradloom.model.state import Snapshot


class UserData(Snapshot):
    """Only containers, tensors and the user's own objects. A library's objects may be shared with other threads."""

    most_entered = most_compared = sys.maxsize

    def _visit(self, value: Any, path: tuple[Any, ...]) -> None:
        if self._is_own(value):
            super()._visit(value, path)

    def _is_own(self, value: Any) -> bool:
        is_data = isinstance(value, dict | list | tuple | set | deque | Tensor | SimpleNamespace)
        return is_data or not (callable(value) or is_library(package_of(type(value).__module__)))

    def plain_tensors(self) -> list[Tensor]:
        return [x for x in self.tensors() if type(x) is Tensor and not x.is_meta and not x.requires_grad]

    def restore_containers(self) -> None:
        for change in self.changes():
            if not self.sees(change):  # The compiler adds globals of its own to the user's modules.
                continue
            if change.key is not None:
                change.write(change.old)
            elif isinstance(container := change.holder, list | set | deque):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(change.old)


class UserCode(UserData):
    """The same for what the user's functions name: their closures, globals and attributes."""

    most_entered = Snapshot.most_entered

    def __init__(self) -> None:
        super().__init__(by_name=True, libraries=())

    def _is_own(self, value: Any) -> bool:
        if isinstance(value, nn.Module):
            return False
        is_users_callable = callable(value) and not is_library(package_of(type(value).__module__))
        is_code = isinstance(value, FunctionType | MethodType | partial | CellType | type | ContextVar)
        return is_code or is_users_callable or super()._is_own(value)

    @contextmanager
    def as_recorded(self) -> Iterator[None]:
        """Within it, globals, attributes, items and context variables have the values that were recorded."""
        with ExitStack() as stack:
            for change in filter(self.sees, self.changes()):
                if change.key is not None:
                    stack.callback(change.write, change.read())
                    change.write(change.old)
                elif isinstance(variable := change.holder, ContextVar) and change.old[0] is not None:
                    stack.callback(variable.reset, variable.set(change.old[0]))
            yield

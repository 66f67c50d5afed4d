"""What a CUDA graph bakes in. A step may replay a graph only if all of it is the same.

`signature` sorts steps into kinds by what commonly varies, so that a few kinds can take turns. `PythonState` then
watches all else that the code of one kind can read.
"""

import dis
from collections.abc import Hashable, Sequence
from enum import Enum
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.trees import members
from gradloom.engine.batches import graph_batch_info
from gradloom.model.patches import foreign_hooks
from gradloom.model.state import Change, Snapshot

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, Enum)
_DEPTH = 3


def signature(model: nn.Module, loss_fn: Any, batches: Sequence[Any]) -> tuple[Hashable, list[object]]:
    """A key for the batches' shapes and the Python state within reach, and the objects to keep so that it stays true.

    Within reach are the modules' plain attributes, hooks and buffers, and what the loss function has bound, closes
    over or names as a global.
    """
    reader = _Reader()
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    with torch_compat.no_torch_function():
        key = (
            reader.batch(batches),
            object() if (facts := graph_batch_info(batches)) is None else facts,
            reader.value(loss_fn, _DEPTH),
            tuple(reader.module(module) for module in model.modules()),
            tuple((param.requires_grad, *torch_compat.gradient_hooks(param)) for param in model.parameters()),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        )
    return key, reader.referenced


class PythonState(Snapshot):
    """All that the model, its hooks and a loss function can read, as it is now."""

    def __init__(self, model: nn.Module, loss_fn: Any, device: torch.device) -> None:
        super().__init__(by_name=True)
        self._device = device
        self._read_names: set[str] = set()
        for root in (model, loss_fn, *(hook for module in model.modules() for hook in foreign_hooks(module))):
            self.add(root)

    def has_changed(self) -> bool:
        return any(self.sees(change) and self._matters(change) for change in self.changes())

    def _matters(self, change: Change) -> bool:
        now = change.read()
        if change.key is None and isinstance(now, Tensor):
            return now.device != self._device  # A replay reads the device's memory anew.
        is_attribute = not isinstance(change.holder, dict | CellType | nn.Module)
        if isinstance(now, Tensor) and is_attribute and change.key not in self._read_names:
            return False  # The code only stores a result there, and each replay writes to that tensor again.
        return not (isinstance(now, _PLAIN) and type(now) is type(change.old) and now == change.old)

    def _record_code(self, code: CodeType, scope: dict[str, Any], path: tuple[Any, ...]) -> None:
        if self._enters(scope.get("__name__")):
            self._read_names |= _names_read_by(code)
        super()._record_code(code, scope, path)


@cache
def _names_read_by(code: CodeType) -> frozenset[str]:
    loads = (step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD_"))
    inner = (_names_read_by(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(name for name in loads if isinstance(name, str)).union(*inner)


class _Reader:
    def __init__(self) -> None:
        self.referenced: list[object] = []

    def batch(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.shape, value.dtype
        if (inner := members(value)) is not None:
            return tuple((key, self.batch(item)) for key, item in inner.items())
        # An object that we can't look into may have changed inside, so it never matches.
        return value if isinstance(value, _PLAIN) else object()

    def module(self, module: nn.Module) -> Hashable:
        attributes = (value for value in vars(module).values() if isinstance(value, (*_PLAIN, Tensor)))
        state = (*attributes, *torch_compat.tensor_tables(module)[1].values())
        return *(self.value(value, 0) for value in state), sum(map(len, torch_compat.hook_tables(module)))

    def value(self, value: Any, depth: int) -> Hashable:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            if isinstance(value, nn.Parameter):
                return id(value)
            self.referenced.append(value.detach())
            return value.data_ptr(), value.shape, torch_compat.version(value) if self._on_host(value) else None
        inner = _contents(value) if depth else None
        if inner is None:
            self.referenced.append(value)
            return id(value)
        kind: Any = getattr(value, "__code__", type(value))
        is_object = not isinstance(value, FunctionType | MethodType | partial | dict | list | tuple)
        if is_object and len(inner) < len(vars(value)):
            # `PythonState` watches its other attributes, but only those of this very object.
            self.referenced.append(value)
            kind = id(value)
        return kind, *(self.value(item, depth - 1) for item in inner)

    @staticmethod
    def _on_host(tensor: Tensor) -> bool:
        return tensor.is_cpu and torch.cuda.is_initialized()


def _contents(value: Any) -> list[Any] | None:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if _filled(cell)]
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        return [*cells, *named, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords, *value.keywords.values()]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return None
    return [item for item in vars(value).values() if isinstance(item, (*_PLAIN, Tensor))]


def _filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True

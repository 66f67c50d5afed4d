"""What modules keep in attributes and buffers, when a model's forward is spread over chunks."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.absent import absent
from gradloom.core.trees import map_tensors
from gradloom.modules.patches import replaced
from gradloom.pipeline import forms

Place = tuple[str, str]
"""A module's name, and an attribute's or a buffer's."""
Named = Iterable[tuple[str, nn.Module]]

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SIZED = (list, dict, set)


def _table(module: nn.Module, key: str) -> dict[str, Any]:
    buffers = torch_compat.tensor_tables(module)[1]
    return buffers if key in buffers else vars(module)


def _own(module: nn.Module) -> Iterator[tuple[str, Any]]:
    attributes = vars(module)
    yield from ((key, attributes[key]) for key in attributes.keys() - _OF_EVERY_MODULE)
    yield from torch_compat.tensor_tables(module)[1].items()


def glance(modules: Named) -> dict[Place, tuple[Any, int]]:
    """Enough to tell a change, and cheap enough for every call of a block."""
    return {
        (name, key): (
            value,
            torch_compat.any_version(value) if type(value) is Tensor else len(value) if type(value) in _SIZED else 0,
        )
        for name, module in modules
        for key, value in _own(module)
    }


def changed_since(before: dict[Place, tuple[Any, int]], modules: Named, ever: set[Place]) -> dict[Place, Any]:
    """With those that have `ever` changed, to which it adds: one may have been given the value that it had."""
    now = glance(modules)
    found = [
        at
        for at, (value, mark) in now.items()
        if at not in before or before[at][0] is not value or before[at][1] != mark
    ]
    # A batch norm changes its statistics without a sign, but for its counter's.
    counting = {name for name, key in found if key == "num_batches_tracked"}
    found += (
        [at for at, (value, _) in now.items() if at[0] in counting and isinstance(value, Tensor)] if counting else []
    )
    ever.update(found)
    return {at: now[at][0] for at in ever & now.keys() if not callable(now[at][0])}


def warn_of_changes(before: dict[Place, tuple[Any, int]], modules: Named) -> None:
    """For what a model's own code has changed after the point at which the earlier chunks stop."""
    for at, value in changed_since(before, modules, set()).items():
        if at in before and type(before[at][0]) in (Tensor, int, float) and type(value) in (Tensor, int, float):
            warnings.warn(
                f"{'.'.join(filter(None, at))} changes after the first stage's blocks, so under pp the earlier stages "
                "keep its old value. If the model reads it there, change it before the blocks, or use pp=1.",
                stacklevel=1,
            )


def show_absent(
    model: nn.Module, left: dict[Place, Any], own: Collection[nn.Module], device: torch.device, stack: ExitStack
) -> None:
    """What earlier chunks' modules have `left` in themselves is not what this stage has there. Plain values have come
    along, and tensors are absent."""
    for (name, key), skeleton in left.items():
        if (module := model.get_submodule(name)) not in own:
            origin = f"{name}.{key}"
            value = forms.put_together(skeleton, {}, lambda form: absent(form.shape, form.dtype, device, origin))  # noqa: B023
            stack.enter_context(replaced(_table(module, key), key, value))


class OwnCopies:
    """Each chunk runs the code outside of the blocks for itself. On a rank with several, that would advance a counter
    or a running mean several times for each micro-batch. So within a call, all chunks but one have copies."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._values = {
            (module, key): map_tensors(value, _copy)
            for module in modules
            for key, value in _own(module)
            if type(value) in (Tensor, int, float)
        }

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (module, key), value in self._values.items():
                stack.enter_context(replaced(_table(module, key), key, value))
            yield
            self._values = {(module, key): _table(module, key).get(key) for module, key in self._values}


def _copy(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.clone()

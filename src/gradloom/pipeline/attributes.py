"""What modules keep in attributes and buffers, when a model's forward is split into chunks."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core.errors import GradloomError
from gradloom.core.overrides import replaced
from gradloom.core.remote import remote_tensor
from gradloom.model.names import join
from gradloom.model.state import attributes_of, table_of
from gradloom.pipeline.placeholders import TensorPlaceholder, unflatten

Attribute = tuple[str, str]
"""A module's name, and the name of one of its attributes or buffers."""
Named = Sequence[tuple[str, nn.Module]]


def values_at(model: nn.Module, changed: Collection[Attribute]) -> dict[Attribute, Any]:
    """Return the values of those attributes that hold data."""
    values: dict[Attribute, Any] = {}
    for name, key in changed:
        attributes = attributes_of(model.get_submodule(name))
        if key == "num_batches_tracked":  # A batch norm changes its statistics too, without a new version.
            values |= {(name, other): value for other, value in attributes.items() if isinstance(value, Tensor)}
        elif key in attributes and not inspect.isroutine(attributes[key]):
            values[name, key] = attributes[key]
    return values


def forbid_reading(model: nn.Module, stale: dict[Attribute, Any], stack: ExitStack) -> None:
    """Until `stack` closes, raise if one of these attributes is read while it still has this value."""
    for (name, key), value in stale.items():
        stack.enter_context(_guarded(model.get_submodule(name), key, value, join(name, key)))


@contextmanager
def _guarded(module: nn.Module, key: str, value: Any, name: str) -> Iterator[None]:
    kind: Any = type(module)
    is_inherited = "__getattribute__" not in vars(kind)
    original = kind.__getattribute__

    def read(instance: nn.Module, attribute: str) -> Any:
        if attribute == key and instance is module and table_of(module, key).get(key) is value:
            raise GradloomError(
                f"{name} changes after the first stage's blocks, and the next forward reads it before them. Under pp "
                "the earlier stages would keep its old value. Change it before the blocks, or use pp=1."
            )
        return original(instance, attribute)

    kind.__getattribute__ = read
    try:
        yield
    finally:
        kind.__getattribute__ = original
        if is_inherited:
            del kind.__getattribute__


def show_as_remote(
    model: nn.Module, kept: dict[Attribute, Any], own: Collection[nn.Module], device: torch.device, stack: ExitStack
) -> None:
    """Until `stack` closes, give the earlier chunks' modules what they have `kept` in themselves on their own stage.

    Plain values have come along with the micro-batch. Tensors become remote, so that using one raises.
    """

    def remote(origin: str, placeholder: TensorPlaceholder) -> Tensor:
        return remote_tensor(placeholder.shape, placeholder.dtype, device, origin)

    for (name, key), structure in kept.items():
        module = model.get_submodule(name)
        if module not in own:
            value = unflatten(structure, {}, partial(remote, f"{name}.{key}"))
            stack.enter_context(replaced(table_of(module, key), key, value))


class OwnCopies:
    """One chunk's copies of these modules' numbers and tensors, for the length of one call of the engine.

    Each chunk runs the code outside of the blocks for itself. On a rank with several chunks, that would advance a
    counter or a running mean several times for each micro-batch. So all chunks but one work on copies.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._values = {
            (module, key): value.clone() if isinstance(value, Tensor) and not value.requires_grad else value
            for module in modules
            for key, value in attributes_of(module).items()
            if type(value) in (Tensor, int, float)
        }

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (module, key), value in self._values.items():
                stack.enter_context(replaced(table_of(module, key), key, value))
            yield
            self._values = {(module, key): table_of(module, key).get(key) for module, key in self._values}

"""What modules keep in attributes and buffers, when a model's forward is spread over chunks."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core.absent import absent
from gradloom.core.errors import GradloomError
from gradloom.core.overrides import replaced
from gradloom.core.trees import map_tensors
from gradloom.model.state import attributes_of, table_of
from gradloom.pipeline import forms

Place = tuple[str, str]
"""A module's name, and an attribute's or a buffer's."""
Named = Sequence[tuple[str, nn.Module]]


def values_at(model: nn.Module, places: Collection[Place]) -> dict[Place, Any]:
    """Of those that hold data. A batch norm changes its statistics without a sign, but for its counter's."""
    values: dict[Place, Any] = {}
    for name, key in places:
        attributes = attributes_of(model.get_submodule(name))
        keys = [k for k, v in attributes.items() if isinstance(v, Tensor)] if key == "num_batches_tracked" else [key]
        values |= {(name, k): attributes[k] for k in keys if k in attributes and not inspect.isroutine(attributes[k])}
    return values


def forbid_reading(model: nn.Module, stale: dict[Place, Any], stack: ExitStack) -> None:
    """Until `stack` closes, raise if one of these attributes is read while it still has this value."""
    for (name, key), value in stale.items():
        module = model.get_submodule(name)
        stack.enter_context(_guarded(module, key, value, ".".join(filter(None, (name, key)))))


@contextmanager
def _guarded(module: nn.Module, key: str, value: Any, name: str) -> Iterator[None]:
    kind: Any = type(module)
    inherited, inner = "__getattribute__" not in vars(kind), kind.__getattribute__

    def read(instance: nn.Module, attribute: str) -> Any:
        if attribute == key and instance is module and table_of(module, key).get(key) is value:
            raise GradloomError(
                f"{name} changes after the first stage's blocks, and the next forward reads it before them. Under pp "
                "the earlier stages would keep its old value. Change it before the blocks, or use pp=1."
            )
        return inner(instance, attribute)

    kind.__getattribute__ = read
    try:
        yield
    finally:
        kind.__getattribute__ = inner
        if inherited:
            del kind.__getattribute__


def show_absent(
    model: nn.Module, left: dict[Place, Any], own: Collection[nn.Module], device: torch.device, stack: ExitStack
) -> None:
    """What earlier chunks' modules have `left` in themselves is not what this stage has there. Plain values have come
    along, and tensors are absent."""
    for (name, key), skeleton in left.items():
        if (module := model.get_submodule(name)) not in own:
            origin = f"{name}.{key}"
            value = forms.put_together(skeleton, {}, lambda form: absent(form.shape, form.dtype, device, origin))  # noqa: B023
            stack.enter_context(replaced(table_of(module, key), key, value))


class OwnCopies:
    """Each chunk runs the code outside of the blocks for itself. On a rank with several, that would advance a counter
    or a running mean several times for each micro-batch. So within a call, all chunks but one have copies."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._values = {
            (module, key): map_tensors(value, _copy)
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


def _copy(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.clone()

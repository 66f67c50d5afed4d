"""Making what users do to a parallelized model right, or a clear error."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.model.patches import Patches
from gradloom.sharding.sharder import Sharder


def protect(model: nn.Module, sharder: Sharder, patches: Patches) -> None:
    entries = {id(entry.param): entry for entry in sharder.entries}
    for module in model.modules():
        own = [entries[id(param)] for param in module.parameters(recurse=False)]
        if own:
            patches.guard_conversions(module, partial(_check_conversion, own))
        if (first := next(module.parameters(), None)) is not None:
            refusal = _NoCopy(entries[id(first)].spec.name)
            patches.set(module, "__deepcopy__", refusal.__reduce_ex__)
            patches.set(module, "__getstate__", partial(_state_with_refusal, module, refusal))


def check_unchanged(model: nn.Module, entries: Sequence[ParamState]) -> None:
    """Raises if the model has a parameter that the engine doesn't hold, or a trainable one that it doesn't train."""
    trains = {id(entry.param): entry.trainable for entry in entries}
    with torch_compat.no_torch_function():
        for name, param in model.named_parameters():
            if id(param) not in trains or (param.requires_grad and not trains[id(param)]):
                raise GradloomError(
                    f"{name} was added, replaced or unfrozen after parallelize, so the engine has no buffers for it. "
                    "Do that before parallelize; a parameter that is trainable then may be frozen and unfrozen later."
                )


def check_state(model: nn.Module, entries: Sequence[ParamState]) -> None:
    """Raises if the engine's weights are no longer those with which the model computes."""
    ours = {name: entry.param for entry in entries for name in entry.spec.names}
    known = set(map(id, ours.values()))
    for name, param in model.named_parameters(remove_duplicate=False):
        if ours.get(name, param) is not param:
            raise GradloomError(
                f"{name} was replaced or tied after parallelize, so the engine doesn't have its value. Do that "
                "before parallelize, or change the parameter in place inside engine.gathered()."
            )
        if id(param) not in known:
            raise GradloomError(
                f"{name} was added after parallelize, so the model's state would lack it. Add it before parallelize, "
                "or register it as a buffer."
            )


def _check_conversion(entries: Sequence[ParamState], fn: Callable[[Tensor], Tensor]) -> None:
    for entry in entries:
        probe = torch.empty(0, dtype=entry.param.dtype, device=entry.param.device)
        converted = fn(probe)
        if (converted.dtype, converted.device) != (probe.dtype, probe.device):
            raise GradloomError(
                f"{entry.spec.name} is in the engine's buffers and can't be moved or cast. Pass device= or dtype= to "
                "parallelize, or load engine.full_state_dict() into another model."
            )


class _NoCopy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise GradloomError(
            f"{self._name} belongs to an engine, so its module can't be copied or pickled. Do that before parallelize, "
            "or load engine.full_state_dict() into a new model."
        )


def _state_with_refusal(module: nn.Module, refusal: _NoCopy) -> dict[str, Any]:
    # First, ahead of the hooks on which pickle would fail with its own words. A shallow copy does no harm.
    return {"_gradloom_refusal": refusal, **type(module).__getstate__(module)}

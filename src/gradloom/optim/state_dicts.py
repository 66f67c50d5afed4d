"""Converting an optimizer's state between the full parameters of a plain state dict and this rank's masters."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor, optim

from gradloom.core.errors import UsageError
from gradloom.core.param_state import COUNTERS, ParamState, stays_on_host

IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
"""These settings choose an optimizer's kernels for the machine at hand. They are no part of its state."""


def check_shapes(entry: ParamState, state: dict[str, Any]) -> None:
    for key, value in state.items():
        shapes = ((), entry.spec.shape, entry.spec.local_shape)
        if entry.is_sharded and isinstance(value, Tensor) and value.shape not in shapes:
            raise UsageError(
                f"The optimizer's {key} for {entry.spec.name} has the shape {tuple(value.shape)}, but the parameter "
                f"has {entry.spec.shape}. Load the state of the same optimizer, with its parameters in the same order."
            )


def sharded_state(key: str, value: Any, entry: ParamState, group: dict[str, Any]) -> Any:
    """Converts one item of a parameter's state to what its master needs."""
    if not isinstance(value, Tensor):
        return value
    master = entry.master
    is_counter = not value.ndim and (key in COUNTERS or entry.spec.shape)
    if is_counter:
        return value if stays_on_host(key, group) else value.to(master.device)
    dtype = master.dtype if value.is_floating_point() else value.dtype
    if not entry.is_sharded:
        return value.to(master.device, dtype).contiguous()
    if value.shape != entry.spec.shape:  # It was made after tensor parallelism had sharded the parameter.
        return value.flatten()[slice(*entry.spec.span)].to(master.device, dtype, copy=True)
    shard = torch.zeros(master.shape, dtype=dtype, device=master.device)
    for piece in entry.spec.pieces(shard):
        piece.tensor.copy_(value[piece.box.slices])
    return shard


def saved_states(
    optimizer: optim.Optimizer, state_dict: dict[str, Any]
) -> Iterator[tuple[Any, Tensor, dict[str, Any]]]:
    """Yields the number in `state_dict` of each parameter that has state there, with the parameter and its group.

    Groups that don't match are left for torch to refuse.
    """
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        if len(group["params"]) == len(saved["params"]):
            for param, number in zip(group["params"], saved["params"], strict=True):
                if number in state_dict["state"]:
                    yield number, param, group


def keeping_full_precision(load: Callable[..., None], entry_of: Callable[[Any, Tensor], ParamState | None]) -> Any:
    """Wraps torch's `load_state_dict`, for an optimizer that has yet to be adopted.

    torch would round the moments to the dtype of the weights, and move them in full to the device. Here they stay as
    they are, until the optimizer's first step gives each rank its shards.
    """

    @wraps(load)
    def load_state_dict(self: optim.Optimizer, state_dict: dict[str, Any]) -> None:
        if not any(entry_of(self, param) for group in self.param_groups for param in group["params"]):
            return load(self, state_dict)
        states = dict(state_dict["state"])
        kept = {}
        for number, param, _ in saved_states(self, state_dict):
            if entry := entry_of(self, param):
                check_shapes(entry, states[number])
                moments = {
                    key: value if entry.is_sharded else value.to(param.device)
                    for key, value in states[number].items()
                    if isinstance(value, Tensor) and value.is_floating_point() and key != "step"
                }
                kept[param] = moments
                states[number] = states[number] | {key: value.new_zeros(()) for key, value in moments.items()}
        load(self, {**state_dict, "state": states})
        for param, moments in kept.items():
            self.state[param].update(moments)

    return load_state_dict

"""Copying a tree of modules, with other tensors or children in the copy."""

import copy
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class OwnMethod(partial[Any]):
    """An attribute that replaces a method of one module. A copy of the module has its class's method instead."""


def copy_module(module: nn.Module, substitutes: Iterable[tuple[object, object]] = (), *, hooks: bool = True) -> Any:
    """Copy the modules, their tensors and the containers between them. Unlike deepcopy, share everything else.

    Each pair in `substitutes` is an object of the original, and what the copy has in its place.
    """
    copies: dict[int, Any] = {id(original): substitute for original, substitute in substitutes}

    def copy_of(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, nn.Module):
            clone = copies[id(value)] = object.__new__(type(value))
            kept = {key: item for key, item in vars(value).items() if not isinstance(item, OwnMethod)}
            vars(clone).update({key: copy_of(item) for key, item in kept.items()})
            if not hooks:
                vars(clone).update({key: empty for key, empty in vars(nn.Module()).items() if "hook" in key})
            return clone
        if isinstance(value, Tensor):
            return value if value.detach() is value else value.detach().clone()  # A packed weight is its own alias.
        if type(value) in (dict, OrderedDict):
            return type(value)((key, copy_of(item)) for key, item in value.items())
        if type(value) in (list, tuple):
            return type(value)(map(copy_of, value))
        return value

    return copy_of(module)


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """Return a copy that shares nothing but its weights' memory, so that it can run on another thread."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()})


def meta_copy(model: nn.Module, *, hooks: bool = True) -> nn.Module:
    """Return a copy whose parameters and buffers are on the meta device, and whose configs are its own."""
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}
    substitutes: list[tuple[object, object]] = [(config, copy.deepcopy(config)) for config in configs.values()]
    substitutes += [(tensor, empty_like(tensor, "meta")) for tensor in (*model.parameters(), *model.buffers())]
    return copy_module(model, substitutes, hooks=hooks)


def deep_copy(model: nn.Module) -> nn.Module:
    """Return a copy that shares nothing. Results of a forward that modules keep, as recurrent ones do, are detached."""
    values = [value for module in model.modules() for value in (*vars(module).values(), *module.buffers(False))]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    kept = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in kept})


def empty_like(tensor: Tensor, device: str) -> Tensor:
    """Return an uninitialised tensor like this one. For a parameter it is a parameter."""
    data = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data

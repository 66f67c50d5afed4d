"""Finding the experts of a mixture: modules of transformers' experts interface, or any that look the same.

One is called as `experts(hidden [tokens, width], index [tokens, k], weights [tokens, k])`, and holds each projection of
all its experts in one parameter.
"""

from typing import Any

from torch import nn

_FLAGS = ("has_gate", "has_bias", "is_transposed")


def is_experts(module: nn.Module) -> bool:
    if not all(isinstance(getattr(module, flag, None), bool) for flag in _FLAGS):
        return False
    own = dict(module.named_parameters(recurse=False))
    return all(name in own and own[name].ndim == 3 for name in projections(module))


def projections(experts: Any) -> tuple[str, str]:
    """The names of the two weights. With `has_bias`, each has a parameter of that name and `_bias` beside it."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def find_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Of any mixture, whatever its experts are."""
    return {
        f"{prefix}.{name}".lstrip("."): child
        for prefix, module in model.named_modules()
        for name, child in module.named_children()
        if name == "router" or (name == "gate" and hasattr(module, "experts"))
    }


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if is_experts(module)}

"""Which layers run in FP8. The choice goes by unsharded shapes and names, so no layout changes it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gradloom.core import torch_compat
from gradloom.core.errors import Option, OptionError, first_line
from gradloom.model.experts import find_routers
from gradloom.model.layers import is_linear, is_weight_layer, prediction_heads, sibling_projections
from gradloom.model.names import Modules, select
from gradloom.model.patches import foreign_forward

RECIPES = ("rowwise", "tensorwise")
ON_CPU = "On a CPU, fp8 is slower, and only for checking."
LEAST_WIDTH = 1024
"""A narrower GEMM gains less than its casts cost."""

LayerSet = dict[str, Any]
"""Layers, by name, whose weights have one scale, so that they can be one GEMM."""


def unavailable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    if torch.version.hip:
        return f"an NVIDIA GPU, whose FP8 formats it uses, and this is an {name}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= (8, 9):
        return None
    return f"a GPU of compute capability 8.9, such as an H100 or an L40S, and this {name} has {major}.{minor}"


def gemm_failure(device: torch.device, recipe: str) -> str | None:
    """Tries one small GEMM, because cuBLASLt lacks a recipe's kernel for some pairs of a GPU and a version of torch."""
    if device.type != "cuda":
        return None
    operand = torch.zeros(128, 128, dtype=torch.float8_e4m3fn, device=device)
    scale = torch.ones((128, 1) if recipe == "rowwise" else (), dtype=torch.float32, device=device)
    try:
        torch_compat.scaled_mm(operand, operand.t(), scale, scale.t(), torch.bfloat16, True, None)
    except RuntimeError as error:
        return f"{torch.cuda.get_device_name(device)} with torch {torch.__version__}: {first_line(error)}"
    return None


def choose(
    model: nn.Module, dtypes: Mapping[Any, torch.dtype], compute: torch.dtype, include: Modules, exclude: Modules
) -> list[LayerSet]:
    """Return the layers that run in FP8, in their sets. Only plain linear layers of the `compute` dtype can."""
    names = {module: name for name, module in model.named_modules()}
    able: list[Any] = [module for module in names if _is_plain(module) and dtypes[module.weight] == compute]
    wanted = _within(model, include, "fp8_include")
    unwanted = _within(model, exclude, "fp8_exclude")
    for name, module in select(model, include, "fp8_include").items():
        if not set(module.modules()).intersection(able):
            raise OptionError(
                Option("fp8_include"), f" names {name}, a {type(module).__name__}, and no plain linear layer."
            )
    sets: dict[Any, tuple[Any, ...]] = {layer: (layer,) for layer in able}
    for siblings in sibling_projections(model):
        if all(layer in sets for layer in siblings):
            sets |= dict.fromkeys(siblings, siblings)
    heads_and_routers = (*prediction_heads(model), *find_routers(model).values())
    sensitive = {inner for module in heads_and_routers for inner in module.modules()}

    def is_chosen(layer: Any) -> bool:
        outputs = sum(len(sibling.weight) for sibling in sets[layer])
        pays = min(outputs, layer.weight.shape[1]) >= LEAST_WIDTH and layer not in sensitive
        return layer not in unwanted and (pays or layer in wanted)

    chosen = [{names[x]: x for x in layers if is_chosen(x)} for layers in dict.fromkeys(sets.values())]
    if not any(chosen):
        raise OptionError(
            Option("fp8"),
            f" found no linear layer of at least {LEAST_WIDTH} inputs and outputs, but for heads and routers, and "
            "smaller ones gain nothing. To run them in FP8 even so, name them in ",
            Option("fp8_include"),
            ", such as '*_proj'.",
        )
    return [layers for layers in chosen if layers]


def _is_plain(module: Any) -> bool:
    return is_linear(module) and is_weight_layer(module) and not foreign_forward(module)


def _within(model: nn.Module, wanted: Modules, option: str) -> set[nn.Module]:
    return {inner for module in select(model, wanted, option).values() for inner in module.modules()}


def gathered_in_fp8(model: nn.Module, sets: list[LayerSet], conditional: Modules = ()) -> set[nn.Parameter]:
    """The weights that, when sharded, travel as FP8: those that only their own layer holds, and that all ranks use."""
    holders = Counter(param for module in model.modules() for param in module.parameters(recurse=False))
    skipped = _within(model, conditional, "conditional")
    return {
        layer.weight
        for layers in sets
        if all(holders[layer.weight] == 1 and layer not in skipped for layer in layers.values())
        for layer in layers.values()
    }

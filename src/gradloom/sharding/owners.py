"""Which module each parameter is gathered with."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from gradloom.core.axes import Axes
from gradloom.core.config import Layout
from gradloom.model.blocks import repeated_blocks
from gradloom.model.layers import is_weight_layer, sibling_projections
from gradloom.model.names import Modules, select
from gradloom.sharding.placement import Param


def describe(
    model: nn.Module,
    layout: Layout,
    local_shapes: Mapping[nn.Parameter, Sequence[int]],
    dtypes: Mapping[nn.Parameter, torch.dtype],
    units: Modules | None = None,
    conditional: Modules = (),
    sharded_by: Mapping[nn.Parameter, Axes] | None = None,
    stages_of: Callable[[nn.Parameter], tuple[int, ...]] = lambda param: (0,),
    quantized: Container[nn.Parameter] = (),
) -> list[Param]:
    """Describes the model's parameters for `placement.place`, in `named_parameters` order. See `Param`."""
    skipped = set(select(model, conditional, "conditional").values())
    if layout.weight_shards > 1:
        owners = _weight_owners(model, skipped)
    else:
        chosen = repeated_blocks(model) if units is None else select(model, units, "units")
        owners = _block_owners(model, chosen, skipped)
    joined = _joined(model)
    return [
        Param(
            name=name,
            numel=math.prod(local_shapes.get(param, param.shape)),
            dtype=dtypes.get(param, param.dtype),
            itemsize=dtypes.get(param, param.dtype).itemsize,
            trainable=param.requires_grad,
            matrix=param.ndim > 1,
            owner=owners.get(param),
            sharded_by=sharded_by.get(param, ()) if sharded_by else (),
            stages=stages_of(param),
            quantized=param in quantized,
            joins_previous=param in joined,
        )
        for name, param in model.named_parameters()
    ]


def with_weights_on_host(params: Sequence[Param]) -> list[Param]:
    """Offloads the frozen weights that a module gathers. The root's stay, since a forward holds them to its end."""
    return [replace(param, on_host=True) if param.owner and not param.trainable else param for param in params]


def _joined(model: nn.Module) -> set[nn.Parameter]:
    """Returns all parameters but the first of each set of layers that `merge_gemms` can merge, such as q, k and v."""
    joined = set()
    for layers in sibling_projections(model):
        if all(isinstance(layer, nn.Linear) for layer in layers):
            joined.update([param for layer in layers for param in layer.parameters()][1:])
    return joined


def _block_owners(model: nn.Module, units: dict[str, nn.Module], skipped: set[nn.Module]) -> dict[nn.Parameter, str]:
    """Gives each parameter to the innermost unit around all its places in the model. The root is always a unit."""
    names = {module: name for name, module in units.items()}
    paths: dict[nn.Parameter, tuple[str, ...]] = {}

    def visit(module: nn.Module, path: tuple[str, ...], conditional: bool) -> None:
        conditional = conditional or module in skipped
        if module in names and not conditional:
            path = (*path, names[module])
        for param in module.parameters(recurse=False):
            earlier = paths.get(param, path)
            paths[param] = tuple(a for a, b in zip(earlier, path, strict=False) if a == b)
        for child in module.children():
            visit(child, path, conditional)

    visit(model, ("",), False)
    return {param: path[-1] for param, path in paths.items()}


def _weight_owners(model: nn.Module, skipped: set[nn.Module]) -> dict[nn.Parameter, str]:
    replicated = {param for module in skipped for param in module.parameters()}
    owners: dict[nn.Parameter, str] = {}
    for name, module in model.named_modules():
        if is_weight_layer(module) and module.weight not in replicated:
            owners.setdefault(module.weight, name)
    return owners

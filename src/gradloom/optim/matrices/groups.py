"""Sorting a model's parameters for Muon."""

from collections import defaultdict
from typing import Any

from torch import nn

from gradloom.model.blocks import repeated_blocks
from gradloom.model.experts import ExpertWeights, find_routers, is_experts
from gradloom.model.families import fused_split
from gradloom.model.layers import is_conv1d, is_weight_layer

_Split = tuple[tuple[int, ...] | int | None, int]


def matrix_groups(model: nn.Module) -> tuple[list[dict[str, Any]], list[nn.Parameter]]:
    """Returns groups of the blocks' trainable matrices, with fused ones split, and the other trainable parameters.

    Those matrices are the weights of linear layers and of experts. Embeddings, heads and routers are not among them.
    """
    blocks = repeated_blocks(model).values()
    inside = {module for block in blocks for module in block.modules()}
    others = [module for module in model.modules() if module not in inside or isinstance(module, nn.Embedding)]
    others += [module for router in find_routers(model).values() for module in router.modules()]
    left_out = {id(param) for module in others for param in module.parameters(recurse=False)}
    splits: dict[int, _Split] = {}
    parent: Any
    for parent in (module for block in blocks for module in block.modules()):
        if is_experts(parent) and not getattr(parent, "weighs_inputs", False):  # As without an engine, for Llama 4.
            splits |= _of_experts(parent)
        for name, layer in parent.named_children():
            if is_weight_layer(layer):
                splits[id(layer.weight)] = fused_split(parent, name), -1 if is_conv1d(layer) else -2
    groups: dict[Any, list[nn.Parameter]] = defaultdict(list)
    rest = []
    for param in (param for param in model.parameters() if param.requires_grad):
        if id(param) in splits and id(param) not in left_out:
            split, dim = splits[id(param)]
            groups[split and (split, dim)].append(param)
        else:
            rest.append(param)
    settings = ({"split": key[0], "split_dim": key[1]} if key else {} for key in groups)
    return [{"params": params, **more} for params, more in zip(groups.values(), settings, strict=True)], rest


def _of_experts(experts: Any) -> dict[int, _Split]:
    weights = ExpertWeights(experts)
    split: tuple[int, ...] | int | None = None
    if weights.has_gate:
        split = (1, 1) if weights.interleaved else 2
    up = getattr(experts, weights.up)
    down = getattr(experts, weights.down)
    return {id(up): (split, -1 if weights.transposed else -2), id(down): (None, -2)}

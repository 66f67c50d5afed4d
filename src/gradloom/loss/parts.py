"""Telling a user's changes to a language model's head and decoder from gradloom's own."""

from torch import nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.engine.engine import Engine
from gradloom.grads.linear import gemm_of
from gradloom.model.patches import innermost, is_ours


def is_plain_linear(head: nn.Linear) -> bool:
    """Whether calling `head.forward` is certain to compute `x @ weight.T + bias`."""
    if type(head).forward is not nn.Linear.forward or gemm_of(head).replaces_forward:
        return False
    if not (is_ours(head.forward) or innermost(head.forward) is nn.Linear.forward):
        return False
    # By name, because the engine gives a parameter that isn't gathered a subclass of the same name.
    return all(type(param).__name__ == "Parameter" for param in (head.weight, head.bias) if param is not None)


def is_watched(model: nn.Module, head: nn.Module) -> bool:
    """Whether anyone but gradloom has a hook that would see the head's output or its gradient."""
    return not all(is_ours(hook) for module in lineage_of(model, head) for hook in torch_compat.output_hooks(module))


def is_traced(model: nn.Module, part: nn.Module) -> bool:
    """Whether `part` is compiled or recomputed, and so would miss hooks and attributes that come and go."""
    engine, wrapped = Engine.of(model), set()
    if engine is not None and (engine.fast.compile or engine.options.recompute):
        wrapped = set(engine.blocks.values()) or {engine.model}
    return any(module in wrapped or compiler_compat.is_compiled(module) for module in lineage_of(model, part))


def lineage_of(model: nn.Module, part: nn.Module) -> list[nn.Module]:
    """The modules from `model` down to `part`. Breadth first, as this runs for every micro-batch and heads lie high."""
    paths = [[model]]
    for path in paths:
        if path[-1] is part:
            return path
        paths += [[*path, child] for child in path[-1].children()]
    return [model, part]

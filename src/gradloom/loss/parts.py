"""Finding the parts of a language model, and telling a user's changes to them from gradloom's own."""

import inspect

from torch import nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.engine.engine import Engine
from gradloom.grads.linear import gemm_of
from gradloom.model.patches import innermost, is_ours


def output_head(lm: nn.Module) -> nn.Module | None:
    head = lm.get_output_embeddings() if hasattr(lm, "get_output_embeddings") else None  # type: ignore[operator]
    head = getattr(lm, "lm_head", None) if head is None else head
    return head if isinstance(head, nn.Module) else None


def calls_loss_function(lm: nn.Module) -> bool:
    """Whether the model's forward hands its logits and unshifted labels to transformers' `loss_function`."""
    if not isinstance(getattr(type(lm), "loss_function", None), property):
        return False
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in type(lm).__mro__ if "forward" in vars(cls)]
    return "labels" in inspect.signature(forwards[0]).parameters and any(
        "loss_function" in forward.__code__.co_names for forward in forwards if inspect.isfunction(forward)
    )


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
    return not all(is_ours(hook) for module in _lineage(model, head) for hook in torch_compat.output_hooks(module))


def is_traced(model: nn.Module, part: nn.Module) -> bool:
    """Whether `part` is compiled or recomputed, and so would miss hooks and attributes that come and go."""
    engine, wrapped = Engine.of(model), set()
    if engine is not None and (engine.fast.compile or engine.options.recompute):
        wrapped = set(engine.blocks.values()) or {engine.model}
    return any(module in wrapped or compiler_compat.is_compiled(module) for module in _lineage(model, part))


def _lineage(model: nn.Module, part: nn.Module) -> list[nn.Module]:
    """The modules from `model` down to `part`. Breadth first, as this runs for every micro-batch and heads lie high."""
    paths = [[model]]
    for path in paths:
        if path[-1] is part:
            return path
        paths += [[*path, child] for child in path[-1].children()]
    return [model, part]

"""What the differences of a step say together."""

import math
from collections.abc import Sequence
from itertools import takewhile

from gradloom.audit.compare.findings import TensorDiff
from gradloom.audit.dump.names import GATES, ROUTING, module_of, scopes, slot_of


def hint(tensors: Sequence[TensorDiff]) -> str | None:
    activations = [tensor for tensor in tensors if tensor.kind == "activation"]
    right = list(takewhile(lambda tensor: tensor.ok, activations))
    if len(right) < len(activations):
        return _forward_hint(right, activations[len(right)])
    return _backward_hint(tensors, forward_agrees=bool(activations))


def _forward_hint(right: Sequence[TensorDiff], wrong: TensorDiff) -> str:
    module = module_of(wrong.name)
    slot = slot_of(wrong.name)
    if slot == ROUTING:
        return (
            "All before it agrees, so look at how the router chooses. In bf16 a near tie can go either way, which "
            "verify allows for by replaying the choices."
        )
    if slot == GATES:
        return (
            "All or nearly all tokens go to the same experts, so look at how the router weighs them, and at the rest."
        )
    if not right:
        return f"Forward is different from its start, so look at the data, and at the weights of {module}."
    agrees = f"Forward agrees as far as {right[-1].name}"
    if slot.startswith("output"):
        return f"{agrees}, so look at {module}: its code, its settings, its weights and its other arguments."
    around = next((scope for scope in scopes(right[-1].name) if module.startswith(f"{scope}.")), "the model")
    return f"{agrees}, so look at what {around} does between the two."


def _backward_hint(tensors: Sequence[TensorDiff], forward_agrees: bool) -> str | None:
    gradients = [tensor for tensor in tensors if tensor.kind in ("wgrad", "dgrad")]
    wrong = [tensor for tensor in gradients if not tensor.ok]
    dgrads = [tensor for tensor in gradients if tensor.kind == "dgrad"]
    if not wrong:
        updates = any(tensor.kind == "weight" and not tensor.ok for tensor in tensors)
        return "The gradients agree, so the fault is in clipping or in the optimizer's step." if updates else None
    if dgrads and all(tensor.ok for tensor in dgrads):
        return "Every activation gradient agrees, so look at how weight gradients are accumulated and reduced."
    factors = [tensor.cause.factor if tensor.cause else None for tensor in wrong]
    if factors[0] and len(wrong) > 1 and all(f and math.isclose(f, factors[0], rel_tol=0.02) for f in factors):
        return f"All {len(wrong)} gradients that differ have this same factor."
    if dgrads and not dgrads[0].ok and (wrong[0].cause is None or wrong[0].cause.kind == "unrelated"):
        where = "the loss and its labels" if forward_agrees else "the forward pass: the data, stale weights, dropout"
        return f"Backward is different from its start, so look at {where}."
    right = list(takewhile(lambda tensor: tensor.ok, dgrads))
    return f"Activation gradients agree as far as {right[-1].name}." if right else None

"""Checks, on the autograd graph, that the model uses cut tensors as its plan says.

Each tensor is whole, cut by features or split by tokens, and only our own nodes change that. Walking back from the
loss therefore shows a weight or an activation that reaches it some other way, whose gradient would be wrong.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.tensor_parallel.resolved import Plan

WHOLE, FEATURES, HEADS, TOKENS, UNSEEN = "whole", "cut by features", "cut by heads", "split by tokens", "unseen"
TERMS = "one term of a sum"
"""In a summing region: of the gradient, and after a mixture's experts of the activation too."""

T = TypeVar("T")

_KEY = "gradloom.tp"
_TAKE_CUT_WEIGHTS: set[object] = set()
_OPAQUE = ("CompiledFunction", "CheckpointFunction")
_REDUCING = ("Mean", "Sum", "Var", "Std", "Amax", "Amin", "LinalgVectorNorm", "Softmax", "LogSoftmax", "Logsumexp")
_MIXING = (*_REDUCING, "Cumsum", "Cumprod", "Roll", "Flip")
_MOVING = (*_MIXING, "Slice", "Select", "Cat", "Transpose", "IndexSelect", "Split")
_ACROSS_FEATURES = ("NativeLayerNorm", "FusedRmsNorm", "NativeGroupNorm", "Bmm", "Baddbmm", "ScaledDotProduct")


class Crossing(NamedTuple):
    """One of our nodes: how its first argument and each of its results are cut. Its other arguments are weights."""

    owner: object
    name: str
    input: str
    outputs: Sequence[str]


def takes_cut_weights(function: T) -> T:
    """For an autograd function that knows that each rank gives it only a part of a weight."""
    _TAKE_CUT_WEIGHTS.add(function)
    return function


def mark(result: Tensor, owner: object, name: str, input: str, outputs: Sequence[str]) -> None:
    if result.grad_fn is not None:
        result.grad_fn.metadata[_KEY] = Crossing(owner, name, input, outputs)  # type: ignore[index]


class GraphCheck:
    def __init__(self, model: nn.Module, plan: Plan, owner: object) -> None:
        self._names = {id(param): name for name, param in model.named_parameters()}
        self._assumed = {id(param) for param in plan.assumed}
        cut = {p for layer in plan.layers() for p in layer.cut_parameters()}
        self._cut = {id(param) for param in cut}
        self._by_head = {id(param) for param in plan.by_head}
        inner = {param for experts in plan.experts for param in experts.module.parameters()}
        self._experts = {id(param) for param in inner}
        self._partial = {id(param) for param in plan.slicings if param not in cut}
        self._owner = owner

    def run(self, loss: Tensor, private_draws: Iterable[range]) -> None:
        draws = sorted(private_draws, key=lambda draw: draw.start)
        # Each edge has the node that it leaves, how the tensor is used, and the layer of ours that it feeds.
        edges: list[tuple[Any, int, Any, str, str]] = [(loss.grad_fn, loss.output_nr, None, WHOLE, "the loss")]
        seen = set()
        while edges:
            node, index, user, state, feeds = edges.pop()
            if node is None:
                continue
            if hasattr(node, "variable"):
                self._check_leaf(node.variable, user, state, feeds)
                continue
            crossing = node.metadata.get(_KEY)
            if crossing is not None and crossing.owner is self._owner:
                _check_crossing(crossing, index, state, feeds)
                state, feeds, inputs = crossing.input, repr(crossing.name), node.next_functions[:1]
            elif crossing is not None or node.name().startswith(_OPAQUE):
                state, inputs = UNSEEN, node.next_functions
            else:
                _check_op(node, state, feeds, draws)
                inputs = node.next_functions
            if (node, state) not in seen:
                seen.add((node, state))
                from_router = state == TERMS and getattr(torch_compat.node_function(node), "takes_logits", False)
                for place, (source, number) in enumerate(inputs):
                    edges.append((source, number, node, WHOLE if place and from_router else state, feeds))

    def _check_leaf(self, leaf: Tensor, user: Any, state: str, feeds: str) -> None:
        name = repr(self._names[id(leaf)]) if id(leaf) in self._names else "A tensor that requires a gradient"
        if state == UNSEEN:
            if id(leaf) in self._assumed and user.name().startswith(_OPAQUE):
                raise GradloomError(
                    f"{name} lies beside cut layers, and compilation or reentrant checkpointing hides how it is "
                    "used. In tp_plan, call it 'replicate' if it acts on whole activations, or "
                    "'replicated_with_grad_allreduce' if it acts on each head alike."
                )
        elif id(leaf) in self._by_head:
            if state not in (HEADS, FEATURES):
                raise GradloomError(
                    f"{name} is used outside its attention, but tensor parallelism leaves each rank only its own "
                    "heads' part of it. For a penalty on it, use the optimizer's weight decay."
                )
        elif id(leaf) in self._cut or id(leaf) in self._experts:
            if id(leaf) in self._experts or torch_compat.node_function(user) not in _TAKE_CUT_WEIGHTS:
                raise GradloomError(
                    f"{name} is used outside its own layer, but tensor parallelism leaves each rank only a part of "
                    "it. Call the layer instead (for a penalty on weights, use the optimizer's weight decay), or "
                    "leave the layer out of tp_plan."
                )
        elif id(leaf) in self._partial and state == WHOLE:
            raise GradloomError(
                f"{name} is used on whole tensors on the way to {feeds}, but the ranks' gradients for it are summed, "
                "so that use would count once for each rank. Use it only inside its layer, or call it 'replicate' "
                "in tp_plan."
            )
        elif id(leaf) not in self._partial and state != WHOLE:
            style = "sequence_parallel" if state == TOKENS else "replicated_with_grad_allreduce"
            raise GradloomError(
                f"{name} acts on activations that are {state}, on the way to {feeds}, so each rank gets only a part "
                f"of its gradient. If it is a parameter of that block, call it {style!r} in tp_plan. Otherwise leave "
                "those layers out of tp_plan."
            )


def _check_crossing(crossing: Crossing, index: int, state: str, feeds: str) -> None:
    actual = crossing.outputs[index]
    # What a summing region takes in may go straight to its heads.
    feeds_heads = actual == TERMS and crossing.input in (WHOLE, TOKENS) and state in (FEATURES, HEADS)
    if UNSEEN not in (state, actual) and state != actual and {state, actual} != {FEATURES, HEADS} and not feeds_heads:
        raise GradloomError(
            f"The result of {crossing.name!r} is {actual} on each rank, but on the way to {feeds} it is used as if it "
            f"were {state}, which gives a wrong gradient. Between a column layer and its row layer, activations must "
            "come only from column layers and go only to the row layer. Use 'colwise_gather_output' and "
            "'rowwise_split_input' there, or turn sequence_parallel off if tokens are split."
        )


def _check_op(node: Any, state: str, feeds: str, draws: Sequence[range]) -> None:
    name = node.name()
    if state == WHOLE and draws:
        time = torch_compat.node_time(node)
        if time in draws[bisect_right(draws, time, key=lambda draw: draw.start) - 1]:
            raise GradloomError(
                f"On the way to {feeds}, a whole activation is computed ({name}) between a column layer and its row "
                "layer, where each rank draws its own dropout masks. Compute it before the one or after the other."
            )
    elif state == TOKENS and name.startswith(_MOVING):
        dims, shape, result = torch_compat.node_dims(node)
        unchanged = name.startswith("Slice") and shape == result
        if len(shape) == 3 and shape[0] == 1 and (not dims or min(dims) < 2) and not unchanged:
            raise GradloomError(
                f"On the way to {feeds}, a block combines different tokens ({name}) outside its attention and MLP, "
                "where sequence_parallel gives each rank only some of them. Move that into a submodule and call it "
                "'replicate' in tp_plan, or turn sequence_parallel off."
            )
    elif state == FEATURES and name.startswith(_MIXING + _ACROSS_FEATURES):
        dims, shape, _ = torch_compat.node_dims(node)
        if name.startswith(_ACROSS_FEATURES) or not dims or len(shape) - 1 in dims:
            raise GradloomError(
                f"The input of {feeds} is computed across features ({name}), but each rank has only some of them. If "
                "this is attention, give its module `head_dim` and `num_heads` attributes, and take its shapes from "
                "them. Otherwise use 'colwise_gather_output' and 'rowwise_split_input' in tp_plan."
            )


def is_eager() -> bool:
    return not torch.compiler.is_compiling()

"""Checks, on the autograd graph, that the model uses each tensor with the placement that the plan gives it.

Only our own nodes change a placement, and each is marked with its `NodePlacements`. So a walk back from the loss, which
is replicated, knows the placement in which every tensor is used. It finds any weight or activation that reaches the
loss some other way, and whose gradient would be wrong.

The walk doesn't tell a Partial from a replicated tensor with a partial gradient, since an MoE layer multiplies the two.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.tensor_parallel.collectives import MARK, NodePlacements, SharedState
from gradloom.tensor_parallel.placements import (
    PARTIAL,
    REPLICATE,
    SHARD_FEATURES,
    SHARD_HEADS,
    SHARD_TOKENS,
    Placement,
    Shard,
)
from gradloom.tensor_parallel.structure import TpPlan

T = TypeVar("T")

_TAKE_SHARDED_WEIGHTS: set[object] = set()
_OPAQUE = ("CompiledFunction", "CheckpointFunction")
_REDUCING = ("Mean", "Sum", "Var", "Std", "Amax", "Amin", "LinalgVectorNorm", "Softmax", "LogSoftmax", "Logsumexp")
_MIXING = (*_REDUCING, "Cumsum", "Cumprod", "Roll", "Flip")
_MOVING = (*_MIXING, "Slice", "Select", "Cat", "Transpose", "IndexSelect", "Split")
_ACROSS_FEATURES = ("NativeLayerNorm", "FusedRmsNorm", "NativeGroupNorm", "Bmm", "Baddbmm", "ScaledDotProduct")
_BETWEEN_PAIR = (SHARD_FEATURES, SHARD_HEADS)


def takes_sharded_weights(function: T) -> T:
    """Declare that an autograd function knows that each rank gives it only a shard of a weight."""
    _TAKE_SHARDED_WEIGHTS.add(function)
    return function


def _tracked(placement: Placement | None) -> Placement | None:
    """Return the constant by which the walk knows a placement. It compares those by identity, which is fastest."""
    if placement is None or placement is REPLICATE or isinstance(placement, Shard):
        return placement
    return PARTIAL


class GraphCheck:
    def __init__(self, model: nn.Module, plan: TpPlan, owner: SharedState) -> None:
        self._parameters = {id(param): (name, plan.parameters[param]) for name, param in model.named_parameters()}
        self._assumed = {id(param) for param in plan.assumed}
        self._owner = owner

    def run(self, loss: Tensor, private_draws: Iterable[range]) -> None:
        draws = sorted(private_draws, key=lambda draw: draw.start)
        # An edge has the node and output that it comes from, the node that uses it, the placement in which it is used
        # (None if that is unknown), and the layer of ours that it leads to.
        edges: list[tuple[Any, int, Any, Placement | None, str]]
        edges = [(loss.grad_fn, loss.output_nr, None, REPLICATE, "the loss")]
        seen = set()
        while edges:
            node, index, user, used_as, feeds = edges.pop()
            if node is None:
                continue
            if hasattr(node, "variable"):
                self._check_leaf(node.variable, user, used_as, feeds)
                continue
            mark = node.metadata.get(MARK)
            inputs = node.next_functions
            if mark is not None and mark.owner is self._owner:
                _check_mark(mark, index, used_as, feeds)
                used_as = _tracked(mark.input)
                feeds = repr(mark.name)
                inputs = inputs[:1]
            elif mark is not None or node.name().startswith(_OPAQUE):
                used_as = None
            else:
                _check_op(node, used_as, feeds, draws)
            if (node, id(used_as)) not in seen:
                seen.add((node, id(used_as)))
                # An autograd function may list the arguments that stay replicated even if its result is partial.
                function = torch_compat.node_function(node) if used_as is PARTIAL else None
                replicated = () if function is None else getattr(function, "replicated_inputs", ())
                for position, (source, number) in enumerate(inputs):
                    edges.append((source, number, node, REPLICATE if position in replicated else used_as, feeds))

    def _check_leaf(self, leaf: Tensor, user: Any, used_as: Placement | None, feeds: str) -> None:
        key, placement = self._parameters.get(id(leaf), (None, REPLICATE))
        name = "A tensor that requires a gradient" if key is None else repr(key)
        if used_as is None:
            if id(leaf) in self._assumed and user.name().startswith(_OPAQUE):
                raise GradloomError(
                    f"{name} lies beside sharded layers, and compilation or reentrant checkpointing hides how it is "
                    "used. In tp_plan, call it 'replicate' if it acts on replicated activations, or "
                    "'replicated_with_grad_allreduce' if it acts on each head alike."
                )
        elif placement is SHARD_HEADS:
            if used_as not in _BETWEEN_PAIR:
                raise GradloomError(
                    f"{name} is used outside its attention, but tensor parallelism leaves each rank only its own "
                    "heads' part of it. For a penalty on it, use the optimizer's weight decay."
                )
        elif isinstance(placement, Shard):
            if torch_compat.node_function(user) not in _TAKE_SHARDED_WEIGHTS:
                raise GradloomError(
                    f"{name} is used outside its own layer, but tensor parallelism leaves each rank only a shard of "
                    "it. Call the layer instead (for a penalty on weights, use the optimizer's weight decay), or "
                    "leave the layer out of tp_plan."
                )
        elif placement is not REPLICATE and used_as is REPLICATE:
            raise GradloomError(
                f"{name} is used on replicated tensors on the way to {feeds}, but its gradient is summed over the "
                "ranks, so that use would count once for each rank. Use it only inside its layer, or call it "
                "'replicate' in tp_plan."
            )
        elif placement is REPLICATE and used_as is not REPLICATE:
            style = "sequence_parallel" if used_as is SHARD_TOKENS else "replicated_with_grad_allreduce"
            raise GradloomError(
                f"{name} acts on activations that are {used_as}, on the way to {feeds}, so each rank gets only a part "
                f"of its gradient. If it is a parameter of that block, call it {style!r} in tp_plan. Otherwise leave "
                "those layers out of tp_plan."
            )


def _check_mark(mark: NodePlacements, index: int, used_as: Placement | None, feeds: str) -> None:
    actual = _tracked(mark.outputs[index])
    if actual is None or used_as is None or actual is used_as:
        return
    # What a region has given a partial gradient at its entry may go straight to its heads.
    is_region_input = actual is PARTIAL and mark.input in (REPLICATE, SHARD_TOKENS)
    if used_as in _BETWEEN_PAIR and (actual in _BETWEEN_PAIR or is_region_input):
        return
    raise GradloomError(
        f"The result of {mark.name!r} is {mark.outputs[index]}, but on the way to {feeds} it is used as if it were "
        f"{used_as}, which gives a wrong gradient. Between a column layer and its row layer, activations must come "
        "only from column layers and go only to the row layer. Use 'colwise_gather_output' and 'rowwise_split_input' "
        "there, or turn sequence_parallel off if tokens are sharded."
    )


def _check_op(node: Any, placement: Placement | None, feeds: str, draws: Sequence[range]) -> None:
    name = node.name()
    if placement is REPLICATE and draws:
        time = torch_compat.node_time(node)
        if time in draws[bisect_right(draws, time, key=lambda draw: draw.start) - 1]:
            raise GradloomError(
                f"On the way to {feeds}, a replicated activation is computed ({name}) between a column layer and its "
                "row layer, where each rank draws its own dropout masks. Compute it before the one or after the other."
            )
    elif placement is SHARD_TOKENS and name.startswith(_MOVING):
        dims, shape, result = torch_compat.node_dims(node)
        unchanged = name.startswith("Slice") and shape == result
        if len(shape) == 3 and shape[0] == 1 and (not dims or min(dims) < 2) and not unchanged:
            raise GradloomError(
                f"On the way to {feeds}, a block combines different tokens ({name}) outside its attention and MLP, "
                "where sequence_parallel gives each rank only some of them. Move that into a submodule and call it "
                "'replicate' in tp_plan, or turn sequence_parallel off."
            )
    elif placement is SHARD_FEATURES and name.startswith(_MIXING + _ACROSS_FEATURES):
        dims, shape, _ = torch_compat.node_dims(node)
        if name.startswith(_ACROSS_FEATURES) or not dims or len(shape) - 1 in dims:
            raise GradloomError(
                f"The input of {feeds} is computed across features ({name}), but each rank has only some of them. If "
                "this is attention, give its module `head_dim` and `num_heads` attributes, and take its shapes from "
                "them. Otherwise use 'colwise_gather_output' and 'rowwise_split_input' in tp_plan."
            )

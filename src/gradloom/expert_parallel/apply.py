"""Giving an MoE model's experts their new forwards. Classes and names stay; the engine shards the parameters."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, Option, OptionError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import AxisShard, Slicing
from gradloom.core.trees import stray_use
from gradloom.expert_parallel.dispatch import DispatchPlanner, expert_slicing, local_experts
from gradloom.expert_parallel.layer import PendingDispatch, ShardedExperts, shard_adapters
from gradloom.expert_parallel.local import LocalExperts, Permutation
from gradloom.expert_parallel.serving import AllToAllRequest, ExpertServer
from gradloom.expert_parallel.shared import EarlyDispatch, EarlyResult, EarlySharedExperts
from gradloom.grads.grouped import TAKE_EXPERTS_WEIGHTS, Grouped
from gradloom.grads.ledger import autocast_dtype, cast
from gradloom.model import replay
from gradloom.model.adapters import adapts_by_factors, adds_to_weights
from gradloom.model.call_order import SharedFirst, SharedLast, shared_experts_order
from gradloom.model.experts import MoELayer, projections
from gradloom.model.info import ModelInfo
from gradloom.model.patches import Patches, around

EP = ("ep",)


class MeetingPoint(Protocol):
    """Where the ranks agree on which collective comes next. Sharding provides it."""

    def serve_with(self, kind: type, serve: Callable[[Any], None], forget: Callable[[], None]) -> None: ...
    def meet(self, request: Any) -> None: ...


def check_ep(info: ModelInfo) -> list[MoELayer]:
    """Return the layers that `ep` shards, or raise if it doesn't work for this model."""
    if not info.moe_layers:
        kind = type(info.model).__name__
        raise _refusal(
            f"ep shards experts over ranks, and {kind} has none that use transformers' experts interface. Use"
        )
    for layer in info.moe_layers:
        if reason := layer.unknown_forward():
            raise _refusal(f"ep can't tell what {layer.name} computes: {reason}. Undo that, or use")
        for adapter in layer.adapters:
            if not adds_to_weights(adapter):
                raise _refusal(f"ep can't shard {layer.name}, which is inside a {type(adapter).__name__}. Use")
    expert_params = {param for layer in info.moe_layers for param in layer.experts.parameters()}
    expert_modules = {module for layer in info.moe_layers for module in layer.experts.modules()}
    for name, module in info.model.named_modules():
        if module not in expert_modules and not expert_params.isdisjoint(module.parameters(recurse=False)):
            raise _refusal(f"ep can't shard experts that share a parameter with {name}. Untie them, or use")
    return info.moe_layers


def _refusal(message: str) -> OptionError:
    """The message ends in "ep=1", or on the command line in "--ep 1"."""
    return OptionError(f"{message} ", Option("ep", 1), ".")


def slicings(layers: Sequence[MoELayer], ranks: int, rank: int) -> dict[nn.Parameter, Slicing]:
    """Return a rank's shard of each parameter in the experts' modules.

    The projections are sharded by expert. Any other parameter, such as a norm's, is replicated. It sees only the tokens
    that come to this rank, so its gradient is partial.
    """
    shards = {}
    for layer in layers:
        by_expert = _projection_parameters(layer)
        for param in layer.experts.parameters():
            if param in by_expert:
                shards[param] = expert_slicing(layer.count, ranks, rank)
            else:
                shards[param] = Slicing.replicated(tuple(param.shape), ranks, partial=True)
    return shards


def _projection_parameters(layer: MoELayer) -> set[nn.Parameter]:
    names = {f"{projection}{suffix}" for projection in projections(layer.experts) for suffix in ("", "_bias")}
    return {param for name, param in layer.experts.named_parameters() if name in names}


def _compute_dtype(layer: MoELayer, x: Tensor) -> torch.dtype:
    return autocast_dtype(getattr(layer.experts, projections(layer.experts)[1]).dtype, x.device)


def _install(layer: MoELayer, run: Callable[[Tensor, Tensor, Tensor], Tensor], patches: Patches, sharded: bool) -> None:
    """Make `run` the experts' forward. It stays outside of compiled graphs, since its sizes depend on the data.

    If the experts are `sharded`, what `run` calls may still be compiled, as the shared experts are.
    """
    original = layer.experts.forward
    arguments = compiler_compat.never_compiled(layer.arguments)

    @wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Tensor:
        if not sharded and torch_compat.in_functorch():
            return original(*args, **kwargs)
        return run(*arguments(args, kwargs))

    patches.forward(layer.experts, compiler_compat.never_compiled(forward, recursive=not sharded))


def _take_over_adapters(layer: MoELayer, patches: Patches, sharded: bool) -> list[Any]:
    """Return the LoRA wrappers that `LocalExperts` computes. They no longer add their updates to the weights."""
    taken = [wrapper for wrapper in layer.adapters if adapts_by_factors(wrapper, projections(layer.experts))]

    def bypass(wrapper: Any, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # peft refuses `adapter_names`, and under functorch the experts run their own forward.
        if kwargs.get("adapter_names") is not None or (not sharded and torch_compat.in_functorch()):
            return original(*args, **kwargs)
        kwargs.pop("adapter_names", None)
        return wrapper.base_layer(*args, **kwargs)

    for wrapper in taken:
        forward = around(wrapper.forward, partial(bypass, wrapper))
        patches.forward(wrapper, compiler_compat.never_compiled(forward, recursive=not sharded))
    return taken


def group_experts(
    layers: Sequence[MoELayer], fast: FastPaths, patches: Patches, compiling: Callable[[], bool], fused: bool = True
) -> None:
    """Without `ep`, run each layer's experts as grouped GEMMs. Experts that may compute something else stay."""
    for layer in layers:
        if layer.unknown_forward() is None:
            grouped = Grouped(fast, layer.experts.is_transposed, fused)
            local = LocalExperts(
                layer.experts, _take_over_adapters(layer, patches, sharded=False), grouped, 0, compiling
            )
            _install(layer, partial(_run_unsharded, layer, local), patches, sharded=False)


def _run_unsharded(layer: MoELayer, local: LocalExperts, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    # A choice of no expert goes to the last with no weight, so that the host needn't count those.
    permutation = replay.once(lambda: Permutation.of(expert_ids.clamp(max=layer.count - 1), layer.count))
    weights = weights.masked_fill(expert_ids >= layer.count, 0)
    return cast(local(cast(x, _compute_dtype(layer, x)), weights, permutation), x.dtype)


class _ShardedForward:
    """One layer's forward under `ep`: dispatch, run the shared experts meanwhile, and combine."""

    def __init__(self, layer: MoELayer, experts: ShardedExperts) -> None:
        self._layer = layer
        self._experts = experts
        self._early: EarlyResult[PendingDispatch] = EarlyResult()
        self.shared_experts: EarlySharedExperts | None = None

    @partial(compiler_compat.never_compiled, recursive=False)
    def run(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        pending = self._dispatch(x, expert_ids, weights)
        if self.shared_experts is not None:
            self.shared_experts.run(x)
        return self._combine(pending, x)

    @compiler_compat.never_compiled
    def dispatch_early(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
        self._early.put(self._dispatch(x, expert_ids, weights), x, expert_ids, weights)

    @compiler_compat.never_compiled
    def _dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> PendingDispatch:
        early = self._early.result
        if (pending := self._early.take(x, expert_ids, weights)) is not None:
            return pending
        if early is not None:  # It was for other tensors, but it must still finish.
            early.all_to_all.wait()
        return self._experts.dispatch(cast(x, _compute_dtype(self._layer, x)), expert_ids, weights)

    @compiler_compat.never_compiled
    def _combine(self, pending: PendingDispatch, x: Tensor) -> Tensor:
        return cast(self._experts.combine(pending), x.dtype)


class ExpertParallel(AxisRuntime):
    """A model's expert parallelism. Making one is collective."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[MoELayer],
        mesh: Mesh,
        fast: FastPaths,
        patches: Patches,
        compiling: Callable[[], bool],
        *,
        fused: bool,
        overlaps_shared: bool,
    ) -> None:
        """With `overlaps_shared`, the shared experts may run earlier than the model calls them."""
        self.group = group = mesh.group(EP)
        shards = slicings(layers, group.size, group.rank)
        self.axis_shards = {param: AxisShard(EP[0], group.rank, slicing) for param, slicing in shards.items()}
        self._layers = layers
        self._patches = patches
        names = {param: name for name, param in model.named_parameters()}
        self._sharded_names = {id(param): names[param] for layer in layers for param in _projection_parameters(layer)}
        self._meeting_point: MeetingPoint | None = None
        self._orders = [shared_experts_order(layer) if overlaps_shared else None for layer in layers]
        self._forwards: list[_ShardedForward] = []
        call_numbers = count()
        served = []
        for index, layer in enumerate(layers):
            own = local_experts(layer.count, group.size, group.rank)
            grouped = Grouped(fast, layer.experts.is_transposed, fused)
            local = LocalExperts(
                layer.experts, _take_over_adapters(layer, patches, sharded=True), grouped, own.start, compiling
            )
            planner = DispatchPlanner(layer.count, group, mesh.device)
            experts = ShardedExperts(layer, index, planner, local, call_numbers, self._meet)
            forward = _ShardedForward(layer, experts)
            _install(layer, forward.run, patches, sharded=True)
            shard_adapters(layer, own, expert_slicing(layer.count, group.size, group.rank).size, patches)
            served.append(experts)
            self._forwards.append(forward)
        self._server = ExpertServer(served, mesh.device, self._meet)

    def connect(self, meeting_point: MeetingPoint) -> None:
        """Call this once the layers inside the shared experts and the routers have their final forwards."""
        self._meeting_point = meeting_point
        meeting_point.serve_with(AllToAllRequest, self._server.serve, self._server.forget)
        for layer, forward, order in zip(self._layers, self._forwards, self._orders, strict=True):
            if isinstance(order, SharedLast):
                forward.shared_experts = EarlySharedExperts(layer, order, self._patches)
            elif isinstance(order, SharedFirst):
                EarlyDispatch(layer, order, forward.dispatch_early, self._patches)

    def _meet(self, request: AllToAllRequest) -> None:
        assert self._meeting_point is not None
        self._meeting_point.meet(request)

    def before_backward(self, loss: Tensor) -> None:
        """Raise if experts' weights reach `loss` other than through their layer."""
        if name := stray_use(loss, self._sharded_names, TAKE_EXPERTS_WEIGHTS):
            raise GradloomError(
                f"{name} is used outside its own layer, but ep leaves each rank only some of its experts. For "
                "a penalty on weights, use the optimizer's weight decay. Or use ep=1."
            )

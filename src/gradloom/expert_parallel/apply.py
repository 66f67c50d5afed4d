"""Giving a mixture's experts their new forwards. Classes and names stay as they are; the engine cuts the parameters."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import Cut, Slicing
from gradloom.core.trees import autograd_nodes
from gradloom.expert_parallel.dispatch import Homes, slicing_of
from gradloom.expert_parallel.local import LocalExperts, Work
from gradloom.expert_parallel.serving import Request, Server
from gradloom.expert_parallel.shared import Early, SharedAfter, SharedBefore
from gradloom.expert_parallel.spread import SpreadLayer, Started, cut_adapters
from gradloom.grads.grouped import TAKE_EXPERTS_WEIGHTS, Grouped
from gradloom.grads.ledger import cast
from gradloom.model import replay
from gradloom.model.adapters import DELTA_METHODS
from gradloom.model.call_order import SharedFirst, SharedLast, shared_experts_order
from gradloom.model.experts import MoELayer, projections
from gradloom.model.info import ModelInfo
from gradloom.model.patches import Patches

EP = ("ep",)


class Negotiator(Protocol):
    def serve_with(self, serve: Callable[[Any], None], forget: Callable[[], None]) -> None: ...
    def meet(self, request: Any) -> None: ...


def check_ep(info: ModelInfo, option: str = "ep=") -> list[MoELayer]:
    """Return the layers that `ep` shards, or raise if it doesn't work. `option` is its spelling for errors."""
    if not info.moe_layers:
        raise UsageError(
            f"ep shards experts over ranks, and {type(info.model).__name__} has none that use transformers' experts "
            f"interface. Use {option}1."
        )
    for layer in info.moe_layers:
        if reason := layer.unknown_forward():
            raise UsageError(f"ep can't tell what {layer.name} computes: {reason}. Undo that, or use {option}1.")
        for adapter in layer.adapters:
            if not hasattr(adapter, DELTA_METHODS[0]):
                kind = type(adapter).__name__
                raise UsageError(f"ep can't shard {layer.name}, which is inside a {kind}. Use {option}1.")
    expert_params = {param for layer in info.moe_layers for param in layer.experts.parameters()}
    expert_modules = {module for layer in info.moe_layers for module in layer.experts.modules()}
    for name, module in info.model.named_modules():
        if module not in expert_modules and not expert_params.isdisjoint(module.parameters(recurse=False)):
            raise UsageError(
                f"ep can't shard experts that share a parameter with {name}. Untie them, or use {option}1."
            )
    return info.moe_layers


def slicings(layers: Sequence[MoELayer], ranks: int, rank: int) -> dict[nn.Parameter, Slicing]:
    """Of every parameter in the experts' modules. Those that aren't projections see only this rank's rows."""
    found = {}
    for layer in layers:
        cut = {f"{name}{end}" for name in projections(layer.experts) for end in ("", "_bias")}
        for name, param in layer.experts.named_parameters():
            whole = Slicing.replicated(tuple(param.shape), ranks, partial=True)
            found[param] = slicing_of(layer.count, ranks, rank) if name in cut else whole
    return found


def _compute_dtype(layer: MoELayer, x: Tensor) -> torch.dtype:
    dtype = getattr(layer.experts, projections(layer.experts)[1]).dtype
    lowered = torch.is_autocast_enabled(x.device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if lowered else dtype


def _install(layer: MoELayer, run: Callable[[Tensor, Tensor, Tensor], Tensor], patches: Patches, whole: bool) -> None:
    """Outside of compiled graphs, since sizes depend on the data. Unless `whole`, what `run` calls may be compiled."""
    own, arguments = layer.experts.forward, compiler_compat.never_compiled(layer.arguments)

    @wraps(own)
    def forward(*args: Any, **kwargs: Any) -> Tensor:
        if whole and torch_compat.in_functorch():
            return own(*args, **kwargs)
        return run(*arguments(args, kwargs))

    patches.forward(layer.experts, compiler_compat.never_compiled(forward, recursive=whole))


def group_experts(layers: Sequence[MoELayer], fast: FastPaths, patches: Patches, compiling: Callable[[], bool]) -> None:
    """Without `ep`. Experts that may compute something else stay as they are."""
    for layer in layers:
        if layer.unknown_forward() is None:
            grouped = Grouped(fast, layer.experts.is_transposed, fused=True)
            local = LocalExperts(layer.experts, grouped, 0, compiling)
            _install(layer, partial(_run_here, layer, local), patches, whole=True)


def _run_here(layer: MoELayer, local: LocalExperts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    # A choice of no expert goes to the last with no weight, so that the host needn't count those.
    work = replay.once(lambda: Work.of(index.clamp(max=layer.count - 1), layer.count))
    weights = weights.masked_fill(index >= layer.count, 0)
    return cast(local(cast(x, _compute_dtype(layer, x)), weights, work), x.dtype)


class _SpreadCall:
    """One layer's forward under `ep`."""

    def __init__(self, layer: MoELayer, spread: SpreadLayer) -> None:
        self._layer, self._spread = layer, spread
        self._early: Early[Started] = Early()
        self.shared: SharedAfter | None = None

    @partial(compiler_compat.never_compiled, recursive=False)
    def run(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        started = self._started(x, index, weights)
        if self.shared is not None:
            self.shared.meanwhile(x)
        return self._finish(started, x)

    @compiler_compat.never_compiled
    def start_early(self, x: Tensor, index: Tensor, weights: Tensor) -> None:
        self._early.put(self._started(x, index, weights), x, index, weights)

    @compiler_compat.never_compiled
    def _started(self, x: Tensor, index: Tensor, weights: Tensor) -> Started:
        waiting = self._early.result
        if (started := self._early.take(x, index, weights)) is not None:
            return started
        if waiting is not None:
            waiting.transfer.arrive()
        return self._spread.start(cast(x, _compute_dtype(self._layer, x)), index, weights)

    @compiler_compat.never_compiled
    def _finish(self, started: Started, x: Tensor) -> Tensor:
        return cast(self._spread.finish(started), x.dtype)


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
    ) -> None:
        self.group, self._layers, self._patches = mesh.group(EP), layers, patches
        found = slicings(layers, self.group.size, self.group.rank)
        self.cuts = {param: Cut(EP[0], self.group.rank, slicing) for param, slicing in found.items()}
        cut = (param for param, slicing in found.items() if not any(strip.partial for strip in slicing.strips))
        names = {param: name for name, param in model.named_parameters()}
        self._cut = {id(param): names[param] for param in cut}
        self._negotiator: Negotiator | None = None
        # Under tp the shared experts have transfers of their own, and other tokens than the routed ones.
        self._orders = [shared_experts_order(layer) if mesh.layout.tp == 1 else None for layer in layers]
        self._calls: list[_SpreadCall] = []
        trips, served = count(), []
        for number, layer in enumerate(layers):
            slicing = slicing_of(layer.count, self.group.size, self.group.rank)
            grouped = Grouped(fast, layer.experts.is_transposed, fused)
            local = LocalExperts(layer.experts, grouped, sum(strip.whole for strip in slicing.strips), compiling)
            served.append(
                SpreadLayer(layer, number, Homes(layer.count, self.group, mesh.device), local, trips, self._meet)
            )
            self._calls.append(_SpreadCall(layer, served[-1]))
            _install(layer, self._calls[-1].run, patches, whole=False)
            cut_adapters(layer, slicing, patches)
        self._server = Server(served, mesh.device, self._meet)

    def connect(self, negotiator: Negotiator) -> None:
        """Once the layers inside the shared experts and routers have their final forwards."""
        self._negotiator = negotiator
        negotiator.serve_with(self._server.serve, self._server.forget)
        for layer, call, order in zip(self._layers, self._calls, self._orders, strict=True):
            if isinstance(order, SharedLast):
                call.shared = SharedAfter(layer, order.source, self._patches)
            elif isinstance(order, SharedFirst):
                SharedBefore(layer, order, call.start_early, self._patches)

    def _meet(self, request: Request) -> None:
        assert self._negotiator is not None
        self._negotiator.meet(request)

    # In a step

    def before_backward(self, loss: Tensor) -> None:
        """Raise if experts' weights reach `loss` around their layer."""
        for node in autograd_nodes([loss]):
            for source, _ in node.next_functions:
                name = self._cut.get(id(getattr(source, "variable", None)))
                if name and torch_compat.node_function(node) not in TAKE_EXPERTS_WEIGHTS:
                    raise GradloomError(
                        f"{name} is used outside its own layer, but ep leaves each rank only some of its experts. For "
                        "a penalty on weights, use the optimizer's weight decay. Or use ep=1."
                    )

"""Running this rank's experts for a call of an MoE layer that only other ranks make.

Ranks may have different numbers of micro-batches, or skip blocks, but their tokens need everyone's experts. So while
the ranks negotiate, each all-to-all is first requested. The most urgent request goes first. Every rank that didn't
make that request serves it: it takes part with no tokens of its own, and outside of its own autograd graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.core.errors import RankError
from gradloom.expert_parallel.dispatch import DispatchPhase, TokenDispatcher
from gradloom.grads.ledger import gradient_sink
from gradloom.model.sandbox import isolated
from gradloom.model.using import using

_NEW_CALL = -1
# The kinds of request, from the least urgent to the most.
_BACKWARD, _FORWARD, _COMBINE, _REFUSED = range(4)


class TokenSpec(NamedTuple):
    """The shapes and dtypes of the other ranks' tokens, which a serving rank's empty tensors must match."""

    width: int
    top_k: int
    dtype: str
    weights_dtype: str

    @classmethod
    def of(cls, x: Tensor, weights: Tensor) -> "TokenSpec":
        dtypes = (str(tensor.dtype).removeprefix("torch.") for tensor in (x, weights))
        return cls(x.shape[1], weights.shape[1], *dtypes)

    def empty(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the hidden states and the routing weights of no tokens."""
        x = torch.empty(0, self.width, dtype=getattr(torch, self.dtype), device=device)
        weights = torch.empty(0, self.top_k, dtype=getattr(torch, self.weights_dtype), device=device)
        return x, weights


class AllToAllRequest(NamedTuple):
    """A rank's request for one all-to-all. The greatest goes first.

    A combine goes ahead of any new dispatch, and among new dispatches the earliest layer's does. Ranks must run a
    call's backward together, so backward waits for all forwards, and then takes the latest call first.
    """

    urgency: tuple[int, int]
    layer: int
    call: int
    """The `TokenDispatcher.number` of the layer's call."""
    phase: DispatchPhase
    spec: TokenSpec
    keep_tokens: bool = False
    """Whether backward will need the dispatched tokens, because no recomputation will send them again."""
    trains: bool = False
    """In forward, whether a backward may follow. In backward, whether it adds to the weights' gradients."""

    @classmethod
    def new(cls, layer: int, spec: TokenSpec, keep_tokens: bool, trains: bool, latest: int) -> "AllToAllRequest":
        """Request a new call. In backward, the model's own checkpointing is repeating the layer's `latest` one."""
        urgency = (_FORWARD, -layer) if torch_compat.graph_task_id() == -1 else (_BACKWARD, latest)
        return cls(urgency, layer, _NEW_CALL, DispatchPhase.DISPATCH, spec, keep_tokens, trains)

    @classmethod
    def of(
        cls, dispatcher: TokenDispatcher, layer: int, phase: DispatchPhase, spec: TokenSpec, trains: bool = False
    ) -> "AllToAllRequest":
        kind = _COMBINE if phase is DispatchPhase.COMBINE else _BACKWARD
        return cls((kind, dispatcher.number), layer, dispatcher.number, phase, spec, trains=trains)


class ServedLayer(Protocol):
    name: str
    parameters: list[Tensor]

    def new_dispatcher(self, expert_ids: Tensor) -> TokenDispatcher: ...
    def compute(self, x: Tensor, weights: Tensor, dispatcher: TokenDispatcher) -> Tensor: ...


@dataclass
class _ServedCall:
    """What a serving rank keeps from one all-to-all of a call until the next."""

    dispatcher: TokenDispatcher
    first_request: AllToAllRequest
    keep_tokens: bool
    inputs: Sequence[Tensor] = ()
    """The hidden states and routing weights that were dispatched to this rank."""
    output_gradient: Tensor | None = None
    accumulates: bool = False
    input_gradients: Sequence[Tensor] = ()


class ExpertServer:
    def __init__(
        self, layers: Sequence[ServedLayer], device: torch.device, meet: Callable[[AllToAllRequest], None]
    ) -> None:
        """`meet` returns once all ranks are about to make the all-to-all that a request asks for."""
        self._layers = layers
        self._device = device
        self._meet = meet
        self._calls: dict[int, _ServedCall] = {}

    def forget(self) -> None:
        self._calls.clear()

    def serve(self, request: AllToAllRequest) -> None:
        layer = self._layers[request.layer]
        if request.urgency[0] == _REFUSED or not self._can_serve(request):
            self._meet(request._replace(urgency=(_REFUSED, request.urgency[1])))
            raise RankError(
                f"Several ranks ran {layer.name} together, but only some go back through that call. Under ep, its "
                "result must reach every such rank's loss, as often and in the same way. Or use ep=1."
            )
        with isolated(self._device):
            if request.phase is DispatchPhase.DISPATCH:
                self._serve_dispatch(layer, request)
            elif request.phase is DispatchPhase.COMBINE:
                self._serve_combine(layer, request)
            elif request.phase is DispatchPhase.COMBINE_BACKWARD:
                self._serve_combine_backward(layer, request)
            else:
                self._serve_dispatch_backward(request)

    def _can_serve(self, request: AllToAllRequest) -> bool:
        """A rank that made the call itself has kept nothing here, so it can't serve that call's backward."""
        if request.call == _NEW_CALL:
            return True
        if (call := self._calls.get(request.call)) is None:
            return False
        if request.phase is DispatchPhase.COMBINE:
            return bool(call.inputs)
        if request.phase is DispatchPhase.DISPATCH_BACKWARD:
            return bool(call.input_gradients)
        return bool(call.inputs) or not call.first_request.keep_tokens

    def _serve_dispatch(self, layer: ServedLayer, request: AllToAllRequest) -> None:
        self._meet(request)
        x, weights = request.spec.empty(self._device)
        if request.call == _NEW_CALL:
            dispatcher = layer.new_dispatcher(weights.long())
            call = self._calls[dispatcher.number] = _ServedCall(dispatcher, request, request.keep_tokens)
        else:  # A recomputation sends the tokens again, for the backward that follows.
            call = self._calls[request.call]
            call.keep_tokens = True
        call.inputs = call.dispatcher.run(DispatchPhase.DISPATCH, [x, weights])
        self._backward_if_ready(layer, call)

    def _serve_combine(self, layer: ServedLayer, request: AllToAllRequest) -> None:
        call = self._calls[request.call]
        x, weights = call.inputs
        with using(*layer.parameters):
            results = layer.compute(x, weights, call.dispatcher)
        self._meet(request)
        call.dispatcher.run(DispatchPhase.COMBINE, [results])
        if not call.first_request.trains:
            del self._calls[request.call]
        elif not call.keep_tokens:
            call.inputs = call.input_gradients = ()

    def _serve_combine_backward(self, layer: ServedLayer, request: AllToAllRequest) -> None:
        call = self._calls[request.call]
        no_gradient, _ = request.spec.empty(self._device)
        self._meet(request)
        (call.output_gradient,) = call.dispatcher.run(DispatchPhase.COMBINE_BACKWARD, [no_gradient])
        call.accumulates = request.trains
        self._backward_if_ready(layer, call)

    def _serve_dispatch_backward(self, request: AllToAllRequest) -> None:
        call = self._calls[request.call]
        gradients = call.input_gradients
        self._meet(request)
        call.dispatcher.run(DispatchPhase.DISPATCH_BACKWARD, gradients)
        call.inputs = call.input_gradients = ()

    def _backward_if_ready(self, layer: ServedLayer, call: _ServedCall) -> None:
        """Backward needs both the tokens and their results' gradient. Recomputation brings them in either order."""
        if call.output_gradient is None or not call.inputs:
            return
        x, weights = (tensor.detach().requires_grad_() for tensor in call.inputs)
        with torch.enable_grad(), using(*layer.parameters):
            params = [param for param in layer.parameters if param.requires_grad and call.accumulates]
            results = layer.compute(x, weights, call.dispatcher)
            gradients = torch.autograd.grad(results, [x, weights, *params], call.output_gradient, allow_unused=True)
        call.output_gradient = None
        call.input_gradients = gradients[:2]
        for param, gradient in zip(params, gradients[2:], strict=True):
            if gradient is not None:
                gradient_sink(param).add(gradient)

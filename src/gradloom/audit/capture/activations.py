"""Recording what modules take and give in the forward pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradloom.attention.interface import named_arguments
from gradloom.audit.capture.edges import named_tensors, watch_edge
from gradloom.audit.capture.modules import activation_modules, watched_modules
from gradloom.audit.capture.recorder import COMPILED, DEFERRED, TILED, UNPLACED, DgradRecord, inputs_of, outputs_of
from gradloom.audit.capture.sources import ActivationPlace, CaptureSource
from gradloom.audit.dump.names import GATES, ROUTING, NameFilter, activation_name
from gradloom.audit.dump.writer import Writer
from gradloom.core import torch_compat
from gradloom.core.boxes import Box
from gradloom.core.remote import first_remote_origin
from gradloom.engine.tiles import in_tile
from gradloom.model.patches import ours


@dataclass(kw_only=True)
class Activation(DgradRecord):
    """One rank's part of one activation of one micro-batch."""

    repeated: bool
    """Later chunks of the pipeline make the same call again."""
    place: int = 0
    """The index among all the activations that the same pipeline chunk saves of this micro-batch."""


@dataclass(kw_only=True)
class _Forward:
    """An outermost call, with all that is called inside it."""

    position: tuple[int, int] | None
    samples: int
    real: Tensor | None
    """The call's attention mask, as (samples, tokens)."""
    task: int | None = None
    """The backward pass that reached it."""
    activations: list[Activation] = field(default_factory=list)


def by_expert(index: Tensor, values: Tensor, experts: int) -> Tensor:
    """(tokens, experts), with `values` where `index` chooses. The order of a token's choices leaves no trace."""
    values = values.reshape(-1, index.shape[-1])
    index = index.reshape(-1, index.shape[-1])
    dense = values.new_zeros(len(index), experts + 1)
    return dense.scatter_add_(1, index.long().clamp(0, experts), values)[:, :experts]


class ActivationRecorder:
    def __init__(self, source: CaptureSource, writer: Writer, names: NameFilter, batch_dim: int, eager: bool) -> None:
        self._source = source
        self._writer = writer
        self._names = names
        self._batch_dim = batch_dim
        self._modules = activation_modules(source.model)
        self._layers = watched_modules(source.model)
        self._compiled = set() if eager else source.compiled()
        self._repeated = source.repeated()
        self.left_out = {name: COMPILED for module, name in self._modules.items() if module in self._compiled}
        self._forwards: list[_Forward] = []
        self._running: list[_Forward | None] = []

    def attach(self, stack: ExitStack) -> None:
        self._source.watch_routing(stack, self._routed, self._compiled)
        for module in {self._source.model: None, **self._modules}:
            if module not in self._compiled:
                stack.enter_context(module.register_forward_pre_hook(ours(self._before), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(ours(self._after), always_call=True))

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _is_repetition():
            if not torch.compiler.is_compiling() and in_tile.get() and module in self._modules:
                self.left_out[self._modules[module]] = TILED
            return
        inputs = dict(inputs_of(module, args, kwargs))
        self._running.append(
            self._running[-1] if self._running else self._new_forward(inputs, named_arguments(module, args, kwargs))
        )
        if module in self._layers and "input0" in inputs:
            self._save(module, "input0", inputs["input0"])

    def _new_forward(self, inputs: dict[str, Tensor], arguments: dict[str, Any]) -> _Forward | None:
        if not (torch.is_grad_enabled() or torch_compat.in_function_forward()):
            return None
        first = next(iter(inputs.values()), None)
        mask = arguments.get("attention_mask")
        samples = first.shape[self._batch_dim] if first is not None and first.ndim > self._batch_dim else 1
        real = mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self._forwards.append(_Forward(position=self._source.position(), samples=samples, real=real))
        return self._forwards[-1]

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        if _is_repetition() or not self._running:
            return
        if (forward := self._running[-1]) is not None and module in self._modules:
            if getattr(output, "is_deferred", False):
                self.left_out[activation_name(self._modules[module], "output0")] = DEFERRED
            else:
                # Further results, such as attention's weights, depend on the kernel. A table of angles has two.
                has_parameters = next(module.parameters(), None) is not None
                for slot, tensor in outputs_of(output)[:1] if has_parameters else outputs_of(output):
                    self._save(module, slot, tensor)
        if forward is not None and forward.position is None and not getattr(output, "is_deferred", False):
            for _, tensor in named_tensors(output, ""):
                if not getattr(tensor, "is_deferred", False) and tensor.grad_fn is not None:
                    watch_edge(get_gradient_edge(tensor), partial(self._reached, forward))
        self._running.pop()

    def _reached(self, forward: _Forward, _: Tensor) -> None:
        if forward.task is None and self._source.in_step_backward():
            forward.task = torch_compat.graph_task_id()

    def _routed(self, experts: nn.Module, count: int, index: Tensor, weights: Tensor) -> None:
        if not _is_repetition() and self._running and self._running[-1] is not None and experts in self._modules:
            with _unseen():
                gates = by_expert(index, weights, count)
                chosen = (gates != 0).bfloat16()  # Some models mark a choice of no expert by a weight of zero.
            self._save(experts, ROUTING, chosen)
            self._save(experts, GATES, gates)

    def _save(self, module: nn.Module, slot: str, tensor: Tensor) -> None:
        forward = self._running[-1]
        name = activation_name(self._modules[module], slot)
        if (
            forward is None
            or first_remote_origin(tensor)
            or not tensor.is_floating_point()
            or not self._names.keeps(name)
        ):
            return
        place = self._source.locate(module, "output" if slot.startswith("output") else "input", tensor, is_value=True)
        if place is None:
            self.left_out[name] = UNPLACED
            return
        dim = self._batch_dim if len(place.shape) > self._batch_dim + 1 else 0
        with _unseen():
            shape, pieces = _for_each_sample(place, torch.atleast_1d(tensor.detach()), dim, forward.samples)
            real = _real_tokens(forward.real, shape)
            written = [
                self._writer.add(piece if real is None else piece.where(real[box.slices], 0), box.offset, dim)
                for box, piece in pieces
            ]
        activation = Activation(
            module=self._modules[module],
            slot=slot,
            shape=shape,
            batch_dim=dim,
            shared=False,
            written=written,
            repeated=module in self._repeated,
        )
        forward.activations.append(activation)

    def records(self) -> list[Activation]:
        """A micro-batch is what one backward pass reaches. Other calls, as for evaluation, are dropped."""
        tasks = sorted({forward.task for forward in self._forwards if forward.task is not None})
        by_position: dict[tuple[int, int], list[Activation]] = {}
        for forward in self._forwards:
            position = forward.position
            if position is None and forward.task is not None:
                position = tasks.index(forward.task), 0
            if position is not None:
                by_position.setdefault(position, []).extend(forward.activations)
        for (microbatch, chunk), activations in by_position.items():
            seen = Counter[tuple[str, str]]()
            for place, activation in enumerate(activations):
                seen[activation.module, activation.slot] += 1
                activation.microbatch = microbatch
                activation.chunk = chunk
                activation.call = seen[activation.module, activation.slot]
                activation.place = place
        everything = (activation for activations in by_position.values() for activation in activations)
        return [
            activation
            for activation in everything
            if self.left_out.get(activation.module) != TILED
            and activation_name(activation.module, activation.slot) not in self.left_out
        ]


def _is_repetition() -> bool:
    return torch.compiler.is_compiling() or torch_compat.graph_task_id() != -1 or in_tile.get()


@contextmanager
def _unseen() -> Iterator[None]:
    """Selective recompute counts the operators of a forward, and must not count these."""
    with torch.no_grad(), torch_compat.no_dispatch_modes():
        yield


def _for_each_sample(
    place: ActivationPlace, tensor: Tensor, dim: int, samples: int
) -> tuple[tuple[int, ...], list[tuple[Box, Tensor]]]:
    """What a micro-batch's samples share, such as positions, is saved for each, so that no split changes it."""
    shape = place.shape or (1,)
    pieces = place.pieces(tensor)
    if len(shape) < 3 or shape[dim] != 1:
        return shape, pieces
    boxes = (box.along(dim, 0, samples) for box, _ in pieces)
    pieces = [(box, piece.expand(box.size)) for box, (_, piece) in zip(boxes, pieces, strict=True)]
    return Box.full(shape).along(dim, 0, samples).size, pieces


def _real_tokens(real: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """The mask, in an activation's shape. What a model computes for padding depends on the kernel."""
    if real is None or len(shape) < 2:
        return None
    if len(shape) > 2 and shape[:2] == real.shape:
        return real.reshape(*real.shape, *[1] * (len(shape) - 2)).expand(shape)
    if len(shape) == 4 and (shape[0], shape[2]) == real.shape:
        return real[:, None, :, None].expand(shape)
    return real.reshape(-1, *[1] * (len(shape) - 1)).expand(shape) if shape[0] == real.numel() else None

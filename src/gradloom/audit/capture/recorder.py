"""Recording activation gradients, and the order of a model's calls, through forward hooks.

A forward hook puts read-only hooks on the autograd edges at a module's inputs and outputs. A call is recorded only once
a gradient reaches it, so forwards for evaluation and the repeats of recompute leave nothing. Each backward pass that
reaches some calls is one micro-batch.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradloom.audit.capture.edges import Inflow, Receiver, named_tensors, nodes_since, watch_edge, watch_tensor
from gradloom.audit.capture.modules import parameter_owners, watched_modules
from gradloom.audit.capture.sources import ActivationPlace, CaptureSource
from gradloom.audit.dump.names import NameFilter, dgrad_name
from gradloom.audit.dump.statistics import widened
from gradloom.audit.dump.writer import Writer, Written
from gradloom.core import torch_compat
from gradloom.core.trees import members
from gradloom.engine.tiles import in_tile
from gradloom.loss.mtp import find_mtp
from gradloom.model.patches import ours

COMPILED = "inside compiled code; capture with eager=True to see it"
TILED = "inside a part that runs in tiles; pass tile_tokens=0 to see it"
DEFERRED = "the chunked loss never holds the full logits"
SUMMED = (
    "sequences share its tokens, and only the sum of their gradients exists; capture with eager=True, or pass "
    "--no-share-prefixes, to see it"
)
UNPLACED = "its tensor-parallel parts can't be merged with certainty"
REPEATED = "several backward passes reached it, and statistics don't add up"
_TICKS_OF_A_CHUNK = 1 << 32


@dataclass(kw_only=True)
class DgradRecord:
    """One rank's part of one activation gradient of one micro-batch."""

    module: str
    slot: str
    shape: tuple[int, ...]
    batch_dim: int
    shared: bool
    """An embedding of positions, looked up once for all the samples of a micro-batch."""
    written: list[Written] = field(default_factory=list)
    arrivals: int = 0
    chunk: int = 0
    """The pipeline chunk that made the call. Each chunk numbers its own calls."""
    call: int = 1
    microbatch: int = 0


@dataclass(kw_only=True, eq=False)
class _ModuleCall:
    module: str
    order: tuple[int, int]
    """Sorts calls into forward order, also those that reentrant checkpointing makes during backward."""
    task: int
    """The backward pass that the call belongs to, or -1 until that is known."""
    position: tuple[int, int] | None
    records: list[DgradRecord] = field(default_factory=list)


@dataclass(kw_only=True)
class _Entered:
    """What a module's pre-hook notes for its forward hook."""

    tick: int
    """When the call began, on a clock that advances with each call's start and end."""
    first_node: int
    """The sequence number of the first autograd node that the call may make."""
    nodes: set[Any]
    """The autograd nodes of its inputs."""
    inputs: list[tuple[str, GradientEdge, ActivationPlace | None, ActivationPlace]]
    """Each input's slot and edge, the place of its gradient, and that place if the gradient is replicated."""


class DgradRecorder:
    def __init__(
        self, source: CaptureSource, writer: Writer, names: NameFilter | None, batch_dim: int, eager: bool
    ) -> None:
        """`names` chooses the activation gradients to save; with None, only the order of calls is noted."""
        self.source = source
        self.writer = writer
        self.names = names
        self.batch_dim = batch_dim
        self.modules = watched_modules(source.model)
        self._ordered = parameter_owners(source.model) | self.modules
        """The modules whose calls place their gradients in backward order."""
        self.compiled = set() if eager else source.compiled()
        self.left_out = {name: COMPILED for module, name in self.modules.items() if module in self.compiled}
        self.left_out |= {self.modules[m]: why for m, why in source.left_out().items() if m in self.modules}
        self.spans: dict[str, list[tuple[int, int]]] = {}
        """When each call of a module began and ended, in the first forward that called it."""
        self.forwards = 0
        self._predicts_ahead = find_mtp(source.model) is not None
        self._new_spans: set[str] = set()
        self._tick = self._made = 0
        self._samples: int | None = None
        self._entered: dict[nn.Module, list[_Entered]] = defaultdict(list)
        self._calls: list[_ModuleCall] = []
        self._outer_task: dict[int, int] = {}
        self._inflows: dict[tuple[int, int] | None, list[Inflow]] = defaultdict(list)
        self._position: tuple[int, int] | None = None
        self._unsummed: list[tuple[DgradRecord, Tensor]] = []
        self._open = self._after_backward = False

    def attach(self, stack: ExitStack) -> None:
        for module in {self.source.model: None, **self._ordered}:
            if module not in self.compiled:
                stack.enter_context(module.register_forward_pre_hook(ours(self._before), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(ours(self._after), with_kwargs=True, always_call=True))
        self._open = True
        stack.callback(setattr, self, "_open", False)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        if in_tile.get():
            if module in self.modules:
                self.left_out[self.modules[module]] = TILED
            return
        recomputing = torch_compat.graph_task_id() != -1
        if (position := self.source.position()) != self._position and not recomputing:
            self._position = position
            self._samples = None
            self._new_spans = set()
            self._tick = 0 if position is None else position[1] * _TICKS_OF_A_CHUNK
        elif self._after_backward and not recomputing:
            self.end_microbatch()
        tensors = list(inputs_of(module, args, kwargs))
        if tensors and torch.is_autocast_enabled(device := tensors[0][1].device.type):
            self.source.dtypes.add(torch.get_autocast_dtype(device))
        if self._samples is None and tensors and tensors[0][1].ndim > self.batch_dim:
            self._samples = tensors[0][1].shape[self.batch_dim]
        inputs = [
            (
                slot,
                get_gradient_edge(tensor),
                None if self._is_by_head(slot, tensor) else self.source.locate(module, "input", tensor),
                self.source.locate_replicated(tensor),
            )
            for slot, tensor in tensors
            if self._wants(module, slot) and tensor.requires_grad
        ]
        if not recomputing:
            self._tick += 1
        nodes = {tensor.grad_fn for _, tensor in tensors if inputs}
        first = torch_compat.autograd_clock()
        self._entered[module].append(_Entered(tick=self._tick, first_node=first, nodes=nodes, inputs=inputs))

    def _after(self, module: nn.Module, _args: Any, _kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or in_tile.get() or not self._entered[module]:
            return
        entered = self._entered[module].pop()
        task = torch_compat.graph_task_id()
        outputs = outputs_of(output)
        if task == -1:
            self.source.after_module_forward()
        if task == -1 and module is self.source.model and torch.is_grad_enabled():
            self.forwards += 1
        if module not in self._ordered or (module in self.modules and not outputs):
            return
        name = self._ordered[module]
        if task == -1:
            self._note_span(name, entered.tick)
        if module in self.modules and torch.is_grad_enabled():
            self.source.dtypes.update(tensor.dtype for _, tensor in outputs)
            self._made += 1
            node = torch_compat.running_node() if task != -1 else None
            order = (entered.first_node if node is None else torch_compat.node_time(node), self._made)
            call = _ModuleCall(module=name, order=order, task=task, position=self.source.position())
            self._watch(module, call, entered, output, outputs)

    def _note_span(self, name: str, began: int) -> None:
        self._tick += 1
        if name not in self.spans:
            self._new_spans.add(name)
        if name in self._new_spans:
            self.spans.setdefault(name, []).append((began, self._tick))

    def _wants(self, module: nn.Module, slot: str) -> bool:
        if self.names is None or module not in self.modules or not torch.is_grad_enabled():
            return False
        return self.names.keeps(dgrad_name(self.modules[module], slot))

    def _is_by_head(self, slot: str, tensor: Tensor) -> bool:
        """Beside its hidden state, a block may take shared keys or return attention's weights, of this rank's heads."""
        return self.source.shards_heads and slot not in ("input0", "output0") and tensor.ndim == 4

    def _watch(
        self, module: nn.Module, call: _ModuleCall, entered: _Entered, output: Any, outputs: list[tuple[str, Tensor]]
    ) -> None:
        if getattr(output, "is_deferred", False):
            # The loss takes over the head's work. Without multi-token prediction, only it uses the head's input.
            alone = not self._predicts_ahead
            self.left_out[dgrad_name(call.module, "output0") if alone else call.module] = DEFERRED
            for slot, edge, _, replicated in entered.inputs if alone else ():
                watch_edge(edge, self._receiver(module, call, slot, replicated))
            return
        outputs = [(slot, tensor) for slot, tensor in outputs if tensor.grad_fn is not None]
        for slot, tensor in outputs:
            if self._wants(module, slot):
                place = None if self._is_by_head(slot, tensor) else self.source.locate(module, "output", tensor)
                watch_tensor(tensor, self._receiver(module, call, slot, place))
        nodes = (
            nodes_since((tensor for _, tensor in outputs), entered.first_node, entered.nodes) if entered.inputs else []
        )
        for slot, edge, place, _ in entered.inputs:
            receive = self._receiver(module, call, slot, place)
            if self.source.watch_fused_input(module, output, receive):
                continue
            if any(tensor.grad_fn is edge.node and tensor.output_nr == edge.output_nr for _, tensor in outputs):
                watch_edge(edge, receive)
            else:
                self._inflows[call.position].append(Inflow(nodes, edge, receive))

    def _receiver(self, module: nn.Module, call: _ModuleCall, slot: str, place: ActivationPlace | None) -> Receiver:
        has_only_sums = self.source.has_only_sums(module)
        for earlier in self.source.summed_earlier():
            if self._wants(earlier, "output0") and any(param.requires_grad for param in earlier.parameters()):
                self.left_out[dgrad_name(self.modules[earlier], "output0")] = SUMMED
        if place is None or has_only_sums:
            self.left_out[dgrad_name(call.module, slot)] = SUMMED if has_only_sums else UNPLACED
            return lambda grad: None
        shape = place.shape or (1,)
        dim = self.batch_dim if len(shape) > self.batch_dim + 1 else 0
        single = len(shape) > 2 and shape[dim] == 1 and (self._samples or 1) > 1
        shared = single and isinstance(module, nn.Embedding)
        record = DgradRecord(module=call.module, slot=slot, shape=shape, batch_dim=dim, shared=shared)
        return partial(self._receive, call, record, place)

    def _receive(self, call: _ModuleCall, record: DgradRecord, place: ActivationPlace, grad: Tensor) -> None:
        if not self._open or not self.source.in_step_backward():
            return
        self._after_backward = True
        self._join(call, record)
        pieces = place.pieces(torch.atleast_1d(grad.detach()))
        if place.summed and self.writer.statistics_only:
            full = widened(torch.zeros(record.shape, dtype=grad.dtype, device="cpu"))
            for box, tensor in pieces:
                full[box.slices] += tensor.cpu()
            self._unsummed.append((record, full))
        else:
            record.written += [self.writer.add(tensor, box.offset, record.batch_dim) for box, tensor in pieces]

    def _join(self, call: _ModuleCall, record: DgradRecord) -> None:
        """Count a call once a gradient reaches it. None reaches the calls of a non-reentrant recompute."""
        running = torch_compat.graph_task_id()
        if not call.records:
            self._calls.append(call)
            # Reentrant checkpointing runs a backward pass inside another. All its calls belong to the outer one.
            task = call.task if call.task != -1 else running
            if task == -1:
                task = max(self._outer_task.values(), default=0)
            call.task = self._outer_task.get(task, task)
            self._outer_task.setdefault(running, call.task)
            self._outer_task.pop(-1, None)
        if not record.arrivals:
            call.records.append(record)
        record.arrivals += 1
        if record.arrivals > 1 and self.writer.statistics_only:
            self.left_out[dgrad_name(record.module, record.slot)] = REPEATED

    def end_microbatch(self) -> None:
        with torch.no_grad():
            for inflow in self._inflows.pop(self.source.position(), ()):
                inflow.flush()
        for record, part in self._unsummed:
            if (full := self.source.sum_parts(part)) is not None:
                record.written.append(self.writer.add(full, (0,) * full.ndim, record.batch_dim))
        self._unsummed = []
        self._new_spans = set()
        self._tick = 0
        self._samples = None
        self._after_backward = False

    def records(self) -> list[DgradRecord]:
        """All that arrived. A micro-batch is one backward pass."""
        microbatches = {task: index for index, task in enumerate(sorted({call.task for call in self._calls}))}
        seen: Counter[tuple[int, str]] = Counter()
        records = []
        for call in sorted(self._calls, key=lambda call: call.order):
            seen[call.task, call.module] += 1
            for record in call.records:
                record.microbatch = microbatches[call.task]
                record.call = seen[call.task, call.module]
                if call.position is not None:
                    record.microbatch, record.chunk = call.position
                if not {record.module, dgrad_name(record.module, record.slot)} & self.left_out.keys():
                    records.append(record)
        return records


def outputs_of(output: Any) -> list[tuple[str, Tensor]]:
    items = list((members(output) or {}).values()) or [output]
    return [named for index, item in enumerate(items) for named in named_tensors(item, f"output{index}")]


@cache
def _positions(forward: Any) -> dict[str, int]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return {
        parameter.name: index
        for index, parameter in enumerate(parameters)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }


def inputs_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """An argument has the same number whether it is passed by position or by keyword."""
    for index, value in enumerate(args):
        yield from named_tensors(value, f"input{index}")
    for key, value in kwargs.items():
        yield from named_tensors(value, f"input{_positions(type(module).forward).get(key, f'.{key}')}")

"""What capture needs to know about a model that an engine trains.

Under tensor and context parallelism a rank has only a part of an activation. The placements of tensor parallelism say
where that part lies among this rank's tokens, and context parallelism says where those lie in the full sequence.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.audit.capture.edges import Receiver, watch_tensor
from gradloom.audit.capture.modules import compiled_modules, inside
from gradloom.audit.capture.skipped_places import in_callers_batch
from gradloom.audit.capture.sources import ActivationPlace, CaptureSource, Part, Wgrad
from gradloom.context_parallel.chunks import Run
from gradloom.core.boxes import Box, flat_boxes
from gradloom.core.errors import UsageError
from gradloom.core.overrides import overridden
from gradloom.core.spec import Slicing
from gradloom.engine.engine import Engine
from gradloom.expert_parallel.balancing import Routed
from gradloom.grads.linear import gemm_of
from gradloom.grads.merged import is_merged
from gradloom.model.adapters import unwrap
from gradloom.model.forward_log import ForwardLog
from gradloom.model.layers import find_decoder, language_model
from gradloom.skipping.plan import SkipPlan
from gradloom.tensor_parallel.apply import TensorParallel
from gradloom.tensor_parallel.placements import PARTIAL, REPLICATE, SHARD_TOKENS, ModulePlacement, Partial, Shard

_SHARED = "every stage of the pipeline runs it, and has a part of its gradient"


class EngineSource(CaptureSource):
    """One of the engine's observers. It talks over the host group, so no training collective changes."""

    name = "gradloom"

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.model)
        self.engine = engine
        self.tp = engine.tensor_parallel
        self.rank = engine.rank
        self.size = engine.world_size
        self.data_rank = engine.data_rank
        self.has_copies = self.size > 1
        self.shards_heads = self.tp is not None
        self.wire = torch.bfloat16 if engine.options.reduce_dtype == torch.bfloat16 else None
        self._first_of_tp = self.tp is None or self.tp.group.rank == 0
        self._in_backward = False
        self._seen: set[int] = set()
        self._count: float | None = None
        self._failure: UsageError | None = None
        decoder = find_decoder(language_model(self.model))
        parts = () if decoder is None else decoder.children()
        self._embeddings = [part for part in parts if isinstance(unwrap(part), nn.Embedding)]
        self._skip_plans = ForwardLog[SkipPlan | None]()
        """The plans by which forward has run, in order, each with the autograd clock at its last module's end."""

    def attach(self, stack: ExitStack, end_microbatch: Callable[[], None], write_wgrads: Callable[[], None]) -> None:
        super().attach(stack, end_microbatch, write_wgrads)
        self.engine.observers.append(self)
        stack.callback(self.engine.observers.remove, self)

    def backward_started(self) -> None:
        self._in_backward = self._count is None
        if (position := self.position()) is not None:
            self._seen.add(position[0])
        if self.engine.pipeline:
            self.microbatches = len(self._seen)
        elif self._in_backward:
            self.microbatches += 1

    def position(self) -> tuple[int, int] | None:
        return None if self.engine.pipeline is None else self.engine.pipeline.position

    def left_out(self) -> dict[nn.Module, str]:
        parts = self.engine.pipeline.plan.parts if self.engine.pipeline else ()
        shared = {module: _SHARED for part in parts if part.shared for module in part.module.modules()}
        return super().left_out() | shared

    def repeated(self) -> set[nn.Module]:
        if self.engine.pipeline is None:
            return set()
        parts = (part for part in self.engine.pipeline.plan.parts if not part.shared)
        return set(self.model.modules()).difference(*(part.module.modules() for part in parts))

    def watch_routing(self, stack: ExitStack, receive: Routed, compiled: set[nn.Module]) -> None:
        """The engine's own hook is outside of compiled code."""
        if (balancing := self.engine.balancing) is not None:
            balancing.watchers.append(receive)
            stack.callback(balancing.watchers.remove, receive)

    def backward_finished(self) -> None:
        self._end_microbatch()
        self._in_backward = False

    def step_closed(self) -> None:
        if self._count is not None:
            self._failure = UsageError(
                "Two steps ran inside one capture. Give each step a block and a path of its own, and run every "
                "loss.backward() but a step's last inside engine.no_sync()."
            )
            return
        assert self.engine.count is not None
        self._count = float(self.engine.count)
        # A step in which nothing was scored has a gradient of zero.
        self.wgrad_scale = self.dgrad_scale = 1 / (self._count * self.engine.mesh.loss_copies) if self._count else 0.0
        try:
            self._write_wgrads()
        except UsageError as error:
            self._failure = error

    def finish(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._count is None:
            raise UsageError(
                "This capture matched nothing: no step was closed inside it. Run all of the step's forward and "
                "backward passes inside the block, the final one with last=True or outside of no_sync()."
            )

    def all_gather_object(self, value: Any, tag: str) -> list[Any]:
        return self.engine.mesh.host.all_gather_object(value, tag)

    def sizes(self) -> dict[str, float]:
        layout = self.engine.layout
        sizes = {
            "data-parallel size": self.engine.data_size,
            "tensor-parallel size": layout.tp,
            "context-parallel size": layout.cp,
            "expert-parallel size": layout.ep,
            "pipeline-parallel size": layout.pp,
            "number of weight shards": layout.weight_shards,
            "number of replicas": layout.replicas,
            "loss count": self._count or 0,
        }
        if self.size not in (layout.tp, layout.cp, layout.ep, layout.pp, self.engine.data_size):
            sizes["world size"] = self.size
        return sizes

    def compiled(self) -> set[nn.Module]:
        return inside(self.engine.compiled_blocks.values()) | compiled_modules(self.model)

    @contextmanager
    def eager(self) -> Iterator[None]:
        skipping = self.engine.skipping
        with self.engine.eager(), overridden(skipping, "is_paused", True) if skipping else nullcontext():
            yield

    def has_only_sums(self, module: nn.Module) -> bool:
        plan = self._skip_plan()
        if plan is None:
            return False
        # Without skipping, a table of positions may be looked up once for all sequences.
        lm: Any = language_model(self.model)
        return plan.tree.merges_places or (isinstance(module, nn.Embedding) and module is not lm.get_input_embeddings())

    def summed_earlier(self) -> list[nn.Module]:
        """A multimodal model looks its tokens up before it calls the decoder."""
        plan = self._skip_plan()
        return self._embeddings if plan is not None and plan.tree.merges_places else []

    def after_module_forward(self) -> None:
        self._skip_plans.note(self._skip_plan())

    def _skip_plan(self) -> SkipPlan | None:
        """Return the plan of the running module's tokens. Backward may recompute any call, not only the latest."""
        skipping = self.engine.skipping
        return None if skipping is None else self._skip_plans.repeated(default=skipping.running_plan)

    def in_step_backward(self) -> bool:
        return self._in_backward

    def locate_replicated(self, tensor: Tensor) -> ActivationPlace:
        place = self._in_full_sequence(self._on_first_tp_rank(tensor), tensor, is_value=False)
        return place or ActivationPlace(shape=tuple(tensor.shape), pieces=_no_pieces)

    def locate(self, module: nn.Module, side: Any, tensor: Tensor, *, is_value: bool = False) -> ActivationPlace | None:
        if self.tp is None or tensor.ndim == 0:
            place: ActivationPlace | None = self._on_first_tp_rank(tensor)
        else:
            place = _tp_place(self.tp, module, side, tensor, is_value)
        place = place and self._in_full_sequence(place, tensor, is_value)
        plan = self._skip_plan()
        return place if place is None or plan is None else in_callers_batch(place, tensor.stride(), plan)

    def _on_first_tp_rank(self, tensor: Tensor) -> ActivationPlace:
        """Only the first tensor-parallel rank saves what all of them have."""
        place = super().locate_replicated(tensor)
        return place if self._first_of_tp else replace(place, pieces=_no_pieces)

    def _in_full_sequence(self, place: ActivationPlace, tensor: Tensor, is_value: bool) -> ActivationPlace | None:
        """Turns a place among this context-parallel rank's tokens into one among all tokens."""
        if (cp := self.engine.context_parallel) is None:
            return place
        sharding = cp.locate(place.shape, tensor.stride())
        if sharding is True:
            # The tensor is replicated. Its gradient is that of only one of the ranks' copies of the loss.
            copies = 1 if is_value else cp.group.size
            return replace(place, pieces=_no_pieces if cp.group.rank else lambda grad: place.pieces(grad * copies))
        if sharding is False:
            return None
        dim, total, runs = sharding
        shape = Box.full(place.shape).along(dim, 0, total).size
        return replace(place, shape=shape, pieces=lambda grad: list(_at_full_offsets(place.pieces(grad), dim, runs)))

    def watch_fused_input(self, module: nn.Module, output: Any, receive: Receiver) -> bool:
        if is_merged(module):
            # The merged GEMM gives only the sum of its layers' parts.
            watch_tensor(output, partial(self._report_dgrad, module, receive))
            return True
        fused = self.tp is not None and self.tp.is_column(module)
        if fused and self.tp is not None:
            self.tp.watch_input(module, output, receive)
        return fused

    def _report_dgrad(self, linear: Any, receive: Receiver, grad: Tensor) -> None:
        gemm = gemm_of(linear)
        # A GEMM that replaces the layer's forward, as FP8's does, gathers its own copy of the weight.
        unsharded = [] if gemm.replaces_forward else [linear.weight]
        with torch.no_grad(), self.engine.using(*unsharded):
            receive(gemm.dgrad(grad, gemm.matrix([linear.weight], False, grad.dtype)))

    def sum_parts(self, tensor: Tensor) -> Tensor | None:
        assert self.tp is not None
        self.tp.host.all_reduce(tensor, "capture statistics").wait()
        return tensor if self._first_of_tp else None

    def wgrads(self) -> Iterator[Wgrad]:
        self.dtypes |= {entry.param.dtype for entry in self.engine.entries}
        for entry in self.engine.entries:
            spec = entry.spec
            parts = None
            if self.engine.has_gradient(entry):
                owned = {piece.box for piece in spec.owned(entry.grad)}
                parts = [Part(piece.box, piece.tensor, piece.box in owned) for piece in spec.pieces(entry.grad)]
            yield Wgrad(spec.names, (spec.packing or spec).shape, parts, entry.trainable)


def _no_pieces(grad: Tensor) -> list[tuple[Box, Tensor]]:
    return []


def _at_full_offsets(pieces: list[tuple[Box, Tensor]], dim: int, runs: list[Run]) -> Iterator[tuple[Box, Tensor]]:
    for box, tensor in pieces:
        for local_start, full_start, length in runs:
            if (shared := box.overlap(box.along(dim, local_start, length))).numel:
                start = shared.offset[dim] - local_start + full_start
                yield shared.along(dim, start, shared.size[dim]), tensor[shared.within(box)]


def _tp_place(tp: TensorParallel, module: nn.Module, side: str, x: Tensor, is_value: bool) -> ActivationPlace | None:
    """Locate a module's input or output `x`, or its gradient. None means that the ranks' tensors can't be merged.

    Call this from a forward hook.
    """
    placed = tp.placement_of(module)
    placement = placed.input if side == "input" else placed.output
    if placement is None or (is_value and isinstance(placement, Partial)):
        return None
    if placement == REPLICATE and tp.sharding_of(x) is not None:  # A module between two blocks gets their token shard.
        placement = SHARD_TOKENS
    elif side == "input" and placed.input_width not in (None, x.shape[-1]):
        placement = REPLICATE
    # A block's own hooks may see the sequence before it is sharded, or after it is gathered.
    tokens = (tp.block_tokens or tp.sharding_of(x)) if placement == SHARD_TOKENS else None
    if placement == SHARD_TOKENS and tokens is None:
        placement = REPLICATE
    if not is_value:
        placement = PARTIAL if side == "input" and tp.is_column(module) else placement.grad

    shape = view = tuple(x.shape) if tokens is None else (*tokens, x.shape[-1])
    if placement == SHARD_TOKENS:
        view = math.prod(shape[:-1]), shape[-1]
        slicing = Slicing.even(view[0], tp.group.size, tp.group.rank)
        if x.shape[:-1] != (1, slicing.size):
            return None
    elif isinstance(placement, Shard):
        if placed.slicing is None or (dim := _sharded_dim(placed, placed.slicing, x)) is None:
            return None
        shape = view = (*shape[:dim], placed.total, *shape[dim + 1 :])
        slicing = replace(placed.slicing, dim=dim)
    else:
        slicing = Slicing.replicated(shape, tp.group.size, partial=isinstance(placement, Partial))
    # Copies of a KV head have partial gradients, but equal values. One rank reports what several hold alike.
    summed = not is_value and any(strip.partial for strip in slicing.strips)
    strips = [s for s in slicing.strips if (summed and s.partial) or tp.group.rank % s.copies == 0]
    pieces = partial(_tp_pieces, shape, view, replace(slicing, strips=tuple(strips)))
    return ActivationPlace(shape=shape, pieces=pieces, summed=summed)


def _sharded_dim(placed: ModulePlacement, slicing: Slicing, x: Tensor) -> int | None:
    if not placed.head_size:
        return x.dim() - 1
    if x.dim() != 4 or x.shape[-1] != placed.head_size:
        return None
    # The shape is (batch, sequence, heads, size), or that transposed.
    dims = [dim for dim in (1, 2) if x.shape[dim] == slicing.size]
    if len(dims) == 2:
        dims = [dim for dim in dims if x.stride(dim) == placed.head_size]
    return dims[0] if len(dims) == 1 else None


def _tp_pieces(
    shape: tuple[int, ...], view: tuple[int, ...], slicing: Slicing, local: Tensor
) -> list[tuple[Box, Tensor]]:
    """Return the boxes of `shape` that `local` holds. `slicing` applies to the full tensor when viewed as `view`."""
    local = local.reshape(slicing.local_shape(view))
    pieces = []
    for strip in slicing.strips:
        values = local.narrow(slicing.dim, strip.local, strip.length)
        if view == shape:
            pieces.append((Box.full(shape).along(slicing.dim, strip.full, strip.length), values))
        else:  # A run of the flattened tokens may span samples.
            boxes = flat_boxes(shape, strip.full * shape[-1], (strip.full + strip.length) * shape[-1])
            runs = values.reshape(-1).split([box.numel for box in boxes]) if boxes else []
            pieces += [(box, run.view(box.size)) for box, run in zip(boxes, runs, strict=True)]
    return pieces

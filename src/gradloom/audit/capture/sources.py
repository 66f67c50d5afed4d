"""What capture needs to know about a model that plain PyTorch, DDP or FSDP2 trains."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradloom.audit.capture.edges import Receiver
from gradloom.audit.capture.modules import clean_parameters, compiled_modules, inside
from gradloom.core import distributed_compat
from gradloom.core.boxes import Box
from gradloom.core.errors import UsageError
from gradloom.core.spec import ceil_div
from gradloom.expert_parallel.balancing import Routed
from gradloom.model.experts import find_experts, find_moe_layers

_BY_EXPERT = "inside experts, whose rows are in an order that depends on the kernel"


class Part(NamedTuple):
    """A box of a weight gradient that this rank holds. Of the ranks that hold the same box, one owns it."""

    box: Box
    tensor: Tensor
    owned: bool


class Wgrad(NamedTuple):
    names: tuple[str, ...]
    shape: tuple[int, ...]
    parts: list[Part] | None
    """None if the parameter has no gradient."""
    trainable: bool


@dataclass(frozen=True, kw_only=True)
class ActivationPlace:
    """Where this rank's part of an activation, or of its gradient, belongs in the micro-batch's unsharded tensor."""

    shape: tuple[int, ...]
    pieces: Callable[[Tensor], list[tuple[Box, Tensor]]]
    summed: bool = False
    """The pieces of different ranks overlap, and add up."""


class CaptureSource:
    """Answers capture's questions about how a model is trained, and which part of each tensor this rank has.

    This class is for a module in one process, or one whose gradients the ranks of `group` average. Subclasses are for
    FSDP2 and for an engine.
    """

    name = "torch"
    microbatches = 0
    """On this rank, where that is known without watching backward."""
    shards_heads = False

    def __init__(self, model: nn.Module, group: dist.ProcessGroup | None = None, loss_scale: float = 1.0) -> None:
        self.model = model
        self.group = group
        self.rank = self.data_rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.wgrad_scale = 1 / loss_scale
        self.dgrad_scale = 1 / (loss_scale * self.size)
        self.dtypes: set[torch.dtype] = set()
        self.wire: torch.dtype | None = None
        self.has_copies = self.size > 1

    def attach(self, stack: ExitStack, end_microbatch: Callable[[], None], write_wgrads: Callable[[], None]) -> None:
        """Arrange for the two calls: after each micro-batch or at least the last, and when the wgrads are ready."""
        self._end_microbatch = end_microbatch
        self._write_wgrads = write_wgrads

    def finish(self) -> None:
        """The block has ended."""
        self._end_microbatch()
        self._write_wgrads()

    def all_gather_object(self, value: Any, tag: str) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def sizes(self) -> dict[str, float]:
        return {"data-parallel size": self.size}

    def compiled(self) -> set[nn.Module]:
        return compiled_modules(self.model)

    def eager(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager")

    def position(self) -> tuple[int, int] | None:
        """In a pipeline, where passes don't follow their forwards: the running micro-batch, and its chunk."""
        return None

    def left_out(self) -> dict[nn.Module, str]:
        """The modules whose activation gradients no rank has in full, and why."""
        return dict.fromkeys(inside(find_experts(self.model).values()), _BY_EXPERT)

    def repeated(self) -> set[nn.Module]:
        """The modules that every chunk of a pipeline runs."""
        return set()

    def watch_routing(self, stack: ExitStack, receive: Routed, compiled: set[nn.Module]) -> None:
        for layer in find_moe_layers(self.model):
            if layer.called not in compiled:
                stack.enter_context(layer.watch_choices(partial(receive, layer.called, layer.count)))

    def after_module_forward(self) -> None:
        """The recorder calls this when a module returns, unless backward is recomputing it."""

    def has_only_sums(self, module: nn.Module) -> bool:
        """Whether the running module's gradients are sums over the sequences that share a token."""
        return False

    def summed_earlier(self) -> list[nn.Module]:
        """Return the modules whose outputs have only such sums too, though they may have run before that was known."""
        return []

    def in_step_backward(self) -> bool:
        # A backward that builds a graph, as for a gradient penalty, is part of the loss.
        return not torch.is_grad_enabled()

    def locate_replicated(self, tensor: Tensor) -> ActivationPlace:
        """Locates an activation that all tensor-parallel ranks have in full."""
        return ActivationPlace(shape=tuple(tensor.shape), pieces=lambda grad: [(Box.full(grad.shape), grad)])

    def locate(self, module: nn.Module, side: str, tensor: Tensor, *, is_value: bool = False) -> ActivationPlace | None:
        """Locates the gradient of a module's input or output, or its value. None means that the parts can't merge."""
        return self.locate_replicated(tensor)

    def watch_fused_input(self, module: nn.Module, output: Any, receive: Receiver) -> bool:
        """Watch the input of a layer that shares its autograd node with others. False for any other layer."""
        return False

    def sum_parts(self, tensor: Tensor) -> Tensor | None:
        """Add up a summed place's host tensors. The rank that owns the result gets it."""
        return tensor

    def wgrads(self) -> Iterator[Wgrad]:
        for param, names in clean_parameters(self.model).items():
            self.dtypes.add(param.dtype)
            parts = None if param.grad is None else self._parts(names[0], param.grad)
            yield Wgrad(tuple(names), tuple(param.shape), parts, param.requires_grad)

    def _parts(self, name: str, grad: Tensor) -> list[Part]:
        return [Part(Box.full(grad.shape), grad.to_dense(), self.rank == 0)]


class FsdpSource(CaptureSource):
    name = "fsdp2"

    def __init__(self, model: nn.Module, units: list[Any], group: dist.ProcessGroup | None, loss_scale: float) -> None:
        super().__init__(model, _fsdp_group(model) if group is None else group, loss_scale)
        settings = [setting for unit in units for setting in distributed_compat.fsdp_settings(unit)]
        divisors = {factor or self.size for factor, _ in settings}
        if len(divisors) > 1:
            raise UsageError(
                f"This model's FSDP2 units divide their gradients by {sorted(divisors)}, so its activation gradients "
                "have no one scale. Call set_gradient_divide_factor on every unit."
            )
        self.dgrad_scale = 1 / (loss_scale * min(divisors, default=self.size))
        self.wire = next((dtype for _, dtype in settings if dtype is not None and dtype.itemsize < 4), None)

    def _parts(self, name: str, grad: Any) -> list[Part]:
        if not hasattr(grad, "device_mesh"):
            return super()._parts(name, grad)
        box = Box.full(grad.shape)
        owned = True
        for axis, (placement, index) in enumerate(zip(grad.placements, grad.device_mesh.get_coordinate(), strict=True)):
            if placement.is_replicate():
                owned &= index == 0
            elif type(placement).__name__ == "Shard" and axis == len(grad.placements) - 1 and box.size == grad.shape:
                full_length = grad.shape[placement.dim]
                length = ceil_div(full_length, grad.device_mesh.size(axis))
                start = min(full_length, index * length)
                box = box.along(placement.dim, start, min(length, full_length - start))
            else:
                raise UsageError(f"{name} is placed as {grad.placements}. {_ONLY_DATA_PARALLEL}")
        return [Part(box, grad.to_local(), owned)] if box.numel else []


_ONLY_DATA_PARALLEL = "Outside gradloom, capture supports plain modules, DDP and FSDP2 without tensor parallelism."


def _fsdp_group(model: nn.Module) -> dist.ProcessGroup | None:
    meshes = {getattr(param, "device_mesh", None) for param in model.parameters()} - {None}
    if len(meshes) > 1:
        raise UsageError(f"This model's parameters are on {len(meshes)} device meshes. {_ONLY_DATA_PARALLEL}")
    mesh: Any = next(iter(meshes), None)
    if mesh is not None and mesh.ndim == 1:
        return mesh.get_group()
    if mesh is None or mesh.size() != dist.get_world_size():
        raise UsageError("Can't tell which ranks train this FSDP2 model. Pass their process group as group=.")
    return dist.group.WORLD


def torch_source(model: nn.Module, group: dist.ProcessGroup | None, loss_scale: float) -> CaptureSource:
    if not (dist.is_available() and dist.is_initialized()):
        return CaptureSource(model, None, loss_scale)
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if units := [module for module in model.modules() if isinstance(module, FSDPModule)]:
        return FsdpSource(model, units, group, loss_scale)
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UsageError(f"This model is wrapped in FullyShardedDataParallel. {_ONLY_DATA_PARALLEL}")
    if any(hasattr(param, "device_mesh") for param in model.parameters()):
        raise UsageError(f"This model has DTensor parameters but is not under fully_shard. {_ONLY_DATA_PARALLEL}")
    ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    if ddp is None:
        return CaptureSource(model, group, loss_scale)
    source = CaptureSource(model, ddp.process_group if group is None else group, loss_scale)
    source.name = "ddp"
    return source

"""Keeping a model's persistent buffers equal on its data ranks, as DDP's `broadcast_buffers` does.

A forward may update a buffer from this rank's data, as batch norm does. So with each update, and before an evaluation,
all data ranks take the first one's buffers. Those are the ones that an export holds. Buffers that aren't persistent are
caches, such as a rotary table that depends on this rank's longest sequence, and stay as they are.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group
from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.axis_runtime import AxisRuntime

_Schema = dict[str, tuple[torch.Size, torch.dtype]]
_BUCKET_BYTES = 32 << 20
_TAG = "the model's buffers"


class BufferBroadcast(AxisRuntime):
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model = model
        self._mesh = mesh
        self._has_buffers = bool(_persistent_buffers(model))
        """The same on all ranks. A forward may register the first one, so each evaluation asks again."""

    def before_update(self) -> None:
        if self._has_buffers:
            self._broadcast()

    def before_evaluation(self) -> None:
        self._broadcast()

    @torch.no_grad()
    def _broadcast(self) -> None:
        """Collective. Buffers are written in place, since a CUDA graph may refer to them."""
        mesh = self._mesh
        declared = _persistent_buffers(self._model)
        if not self._has_buffers:
            self._has_buffers = mesh.host.combine(bool(declared), operator.or_, _TAG)
        if not self._has_buffers:
            return
        group = mesh.group(mesh.layout.batch_axes)
        buffers = {name: buffer for name, buffer in declared.items() if buffer is not None}
        # A forward may have created or resized a buffer, so the first rank says what it has.
        own: _Schema = {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
        schema = mesh.host_group(mesh.layout.batch_axes).broadcast_object(own, _TAG)
        by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for name, (shape, dtype) in schema.items():
            if own.get(name) != (shape, dtype):
                buffers[name] = torch.empty(shape, dtype=dtype, device=mesh.device)
                owner, _, leaf = name.rpartition(".")
                self._model.get_submodule(owner).register_buffer(leaf, buffers[name])
            by_dtype[dtype].append(buffers[name].data)
        for tensors in by_dtype.values():
            for bucket in _buckets(tensors):
                _broadcast_bucket(bucket, group, mesh.device)


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Small buffers travel together. A large one travels alone, and needs no copy."""
    bucket: list[Tensor] = []
    nbytes = 0
    for tensor in tensors:
        if bucket and nbytes + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket = []
            nbytes = 0
        bucket.append(tensor)
        nbytes += tensor.nbytes
    yield bucket


def _broadcast_bucket(tensors: list[Tensor], group: Group, device: torch.device) -> None:
    flats = [tensor.to(device).flatten() for tensor in tensors]
    flat = flats[0].contiguous() if len(flats) == 1 else torch.cat(flats)
    if flat.numel():
        group.broadcast(flat.view(torch.uint8), _TAG).wait()
    if group.rank != 0:
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, [part.view_as(to) for part, to in zip(parts, tensors, strict=True)])


def _persistent_buffers(model: nn.Module) -> dict[str, Tensor | None]:
    """The buffers of a state dict, and those that are registered as None and will join it once they are set."""
    return {
        f"{prefix}.{leaf}" if prefix else leaf: buffer
        for prefix, module in model.named_modules()
        for leaf, buffer in torch_compat.tensor_tables(module)[1].items()
        if torch_compat.is_persistent(module, leaf)
    }

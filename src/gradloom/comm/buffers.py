"""Broadcasting a model's persistent buffers, which a forward may have created or resized on some ranks."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group
from gradloom.core import torch_compat

Schema = dict[str, tuple[torch.Size, torch.dtype]]
TAG = "the model's buffers"
_BUCKET_BYTES = 32 << 20


def persistent_buffers(model: nn.Module) -> dict[str, Tensor | None]:
    """The buffers of a state dict, and those that are registered as None and will join it once they are set."""
    return {
        f"{prefix}.{leaf}" if prefix else leaf: buffer
        for prefix, module in model.named_modules()
        for leaf, buffer in torch_compat.tensor_tables(module)[1].items()
        if torch_compat.is_persistent(module, leaf)
    }


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that define `get_extra_state`, by its key in the model's state dict."""
    return {
        f"{name}._extra_state" if name else "_extra_state": module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def schema_of(buffers: dict[str, Tensor | None]) -> Schema:
    return {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items() if buffer is not None}


@torch.no_grad()
def broadcast_buffers(model: nn.Module, schema: Schema, group: Group, device: torch.device, source: int = 0) -> None:
    """Gives all ranks the buffers that `source` has listed in `schema`. Collective.

    Where possible they are written in place, since a CUDA graph may refer to them.
    """
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for name, (shape, dtype) in schema.items():
        parent, _, leaf = name.rpartition(".")
        module = model.get_submodule(parent)
        buffer = torch_compat.tensor_tables(module)[1].get(leaf)
        if buffer is None or (buffer.shape, buffer.dtype) != (shape, dtype):
            buffer = torch.empty(shape, dtype=dtype, device=device)
            module.register_buffer(leaf, buffer)
        elif 0 in buffer.squeeze().stride():  # An expanded tensor can't be written to.
            buffer = buffer.contiguous()
            module.register_buffer(leaf, buffer)
        by_dtype[dtype].append(buffer.data)
    for tensors in by_dtype.values():
        for bucket in _buckets(tensors):
            _broadcast_bucket(bucket, group, device, source)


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


def _broadcast_bucket(tensors: list[Tensor], group: Group, device: torch.device, source: int) -> None:
    flats = [tensor.to(device).flatten() for tensor in tensors]
    flat = flats[0].contiguous() if len(flats) == 1 else torch.cat(flats)
    if flat.numel():
        group.broadcast(flat.view(torch.uint8), TAG, source).wait()
    if group.rank != source:
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, [part.view_as(to) for part, to in zip(parts, tensors, strict=True)])

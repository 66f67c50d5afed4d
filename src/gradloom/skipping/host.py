"""Reading a micro-batch on the host. A tensor that the engine has moved to the device remembers where it came from."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.skipping.tree import HostBatch

_SOURCE = "_gradloom_host_source"


def remember_source(moved: Tensor, source: Tensor) -> Tensor:
    if moved is not source and source.is_cpu and (source.ndim == 2 or not source.is_floating_point()):
        setattr(moved, _SOURCE, (source, torch_compat.any_version(source), torch_compat.any_version(moved)))
    return moved


def on_host(tensor: Tensor) -> Tensor | None:
    """Return the tensor's values on the CPU, or None if that would synchronize."""
    if tensor.is_cpu:
        return tensor
    source, *versions = getattr(tensor, _SOURCE, (None,))
    if source is not None and versions == [torch_compat.any_version(source), torch_compat.any_version(tensor)]:
        return source
    return None


def all_on_host(tensors: Mapping[str, Tensor | None], read_device: bool) -> dict[str, Tensor] | None:
    """Return the tensors that aren't None on the CPU. With `read_device`, those that are only on the GPU come back in
    one copy. Without, the result is None if there are any."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    copies = {name: copy for name, tensor in given.items() if (copy := on_host(tensor)) is not None}
    missing = {name: tensor for name, tensor in given.items() if name not in copies}
    if not missing:
        return copies
    if not read_device or not all(tensor.is_cuda for tensor in missing.values()):
        return None
    # fp64 holds every token, position and mask exactly.
    joined = torch.cat([tensor.detach().flatten().double() for tensor in missing.values()]).cpu()
    parts = joined.split([tensor.numel() for tensor in missing.values()])
    for (name, tensor), part in zip(missing.items(), parts, strict=True):
        copies[name] = part.view(tensor.shape).to(tensor.dtype)
    return copies


def host_batch(
    shape: torch.Size,
    ids: Tensor | None,
    mask: Tensor | None,
    positions: Tensor | None,
    starts: Tensor | None,
    used: Tensor | None,
) -> HostBatch:
    """Describe a micro-batch from CPU tensors, with transformers' defaults for those that it lacks.

    `starts` marks the documents' first tokens, and `used` the places whose outputs count even if they are padding.
    """
    index = np.broadcast_to(np.arange(shape[1]), shape)
    real = np.ones(shape, bool) if mask is None else (mask != 0).numpy()
    return HostBatch(
        ids=None if ids is None else ids.numpy(),
        positions=index if positions is None else positions.expand(shape).numpy(),
        starts=index == 0 if starts is None else starts.numpy(),
        real=real,
        needed=real if used is None else real | used.numpy(),
    )

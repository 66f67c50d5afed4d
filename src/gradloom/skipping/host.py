"""Reading a micro-batch on the host. A tensor that the engine has moved to the device remembers where it came from."""

import numpy as np
import torch
from torch import Tensor

from gradloom.core import torch_compat
from gradloom.skipping.tree import HostBatch

_SOURCE = "_gradloom_host_source"


def remember_source(moved: Tensor, source: Tensor) -> Tensor:
    if moved is not source and source.is_cpu and source.ndim == 2:
        setattr(moved, _SOURCE, (source, torch_compat.any_version(source), torch_compat.any_version(moved)))
    return moved


def on_host(tensor: Tensor, read_device: bool) -> Tensor | None:
    """Return the tensor's values on the CPU, or None if that would synchronize and `read_device` doesn't allow it."""
    if tensor.is_cpu:
        return tensor
    source, *versions = getattr(tensor, _SOURCE, (None,))
    if source is not None and versions == [torch_compat.any_version(source), torch_compat.any_version(tensor)]:
        return source
    return tensor.cpu() if read_device and tensor.is_cuda else None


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

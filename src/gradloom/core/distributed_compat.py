"""Calls into the private or version-dependent interfaces of torch.distributed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

NCCL_GUESSES_DEVICE = torch.__version__ >= "2.15"
"""Whether an NCCL group without a `device_id` binds itself to the device of LOCAL_RANK, and refuses any other."""


def _blocking(options: Any) -> Any:
    options.asyncOp = False
    return options


_GATHER = _blocking(dist.distributed_c10d.AllgatherOptions())


_SCATTER = _blocking(dist.ReduceScatterOptions())


def all_gather_single(out: Tensor, part: Tensor, group: Any) -> None:
    """All-gather on the current stream, without torch's Python wrapper, which takes the host as long as the launch."""
    if (work := group._allgather_base(out, part, _GATHER)) is not None:
        work.wait()


def reduce_scatter_single(out: Tensor, full: Tensor, group: Any) -> None:
    """Reduce-scatter on the current stream, also without torch's Python wrapper."""
    if (work := group._reduce_scatter_base(out, full, _SCATTER)) is not None:
        work.wait()


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


@contextmanager
def without_splitting() -> Iterator[None]:
    """Make `new_group` connect afresh. With a bound device it would split the world, which needs every rank."""
    world: Any = dist.group.WORLD
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device


def abort_all_groups() -> None:
    """End every communicator and its running kernels, without waiting for any other rank."""
    dist.distributed_c10d._abort_process_group()


def number_groups_from(first: int) -> None:
    """Set the counter by which torch names groups, which otherwise restarts with each default group."""
    dist.distributed_c10d._world.group_count = first


def before_group_shutdown(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """From now on, have `destroy_process_group` call `callback` on each group before it ends it."""
    shutdown = dist.ProcessGroup.shutdown

    def announced(group: dist.ProcessGroup) -> None:
        callback(group)
        shutdown(group)

    dist.ProcessGroup.shutdown = announced  # type: ignore[method-assign,assignment]


_gloo_devices: dict[int, list[Any]] = {}


def new_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> "dist.ProcessGroupGloo":
    """Make a gloo group that torch doesn't register, for sends and receives only.

    All such groups share one polling thread, and start none of the threads that run collectives.
    """
    if os.getpid() not in _gloo_devices:
        backend = dist.ProcessGroupGloo(store, rank, size, timeout)
        _gloo_devices[os.getpid()] = backend.options._devices  # type: ignore[attr-defined]
        return backend
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = _gloo_devices[os.getpid()]
    options._timeout = timeout
    options._threads = 0
    return dist.ProcessGroupGloo(store, rank, size, options)


def symmetric_buffer(nbytes: int, device: torch.device, group: dist.ProcessGroup) -> tuple[Tensor, Any]:
    """Allocate bytes that the group's other GPUs can read, and a handle with `get_buffer` and `barrier`. Collective."""
    from torch.distributed import _symmetric_memory

    buffer = _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device)
    return buffer, _symmetric_memory.rendezvous(buffer, group)


def fsdp_settings(module: Any) -> list[tuple[float | None, torch.dtype | None]]:
    """Return the custom gradient divisor and the reduction dtype of each parameter of an FSDP2 module."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [(g.gradient_divide_factor, p.mp_policy.reduce_dtype) for g in filter(None, groups) for p in g.fsdp_params]


def dcp_storage_info_class() -> type:
    """Return the class by which a distributed checkpoint's index points at a range of a file."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo

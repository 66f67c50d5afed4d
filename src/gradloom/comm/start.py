"""What a mesh starts from: a device, a process group and its store."""

import atexit
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from gradloom.comm.watchdog import Watchdog
from gradloom.core import torch_compat
from gradloom.core.deadlines import within
from gradloom.core.errors import UsageError

_LEAST_START_S = 60.0
_LAZY = "TORCH_GLOO_LAZY_INIT"


def default_group(device: torch.device | str | None, timeout: float) -> dist.ProcessGroup | None:
    """Starts it from torchrun's variables if need be. None in a process that is alone."""
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return None
        cuda = torch.device(device).type == "cuda" if device is not None else torch.cuda.is_available()
        place = pick_device(device if cuda else "cpu", "nccl")
        wait = timedelta(seconds=max(timeout, _LEAST_START_S))
        late = "The job's store doesn't answer. Look at the process that holds it: torchrun, or else rank 0."
        store, rank, size = within(
            1.1 * wait.total_seconds(), lambda: next(dist.rendezvous("env://", timeout=wait)), late
        )
        store.set_timeout(wait)
        options = {"store": dist.PrefixStore("default_pg", store), "rank": rank, "world_size": size, "timeout": wait}
        start = partial(dist.init_process_group, "cpu:gloo,cuda:nccl" if cuda else "gloo", **options)
        with _lazy_gloo() if cuda else nullcontext():
            Watchdog(root_of(store), rank, size, timeout, place).within("the other ranks to start", start)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return dist.group.WORLD


@contextmanager
def _lazy_gloo() -> Iterator[None]:
    """Or each rank would open a socket to every other, which few scripts use. torch has no argument for it."""
    ours = _LAZY not in os.environ
    os.environ.setdefault(_LAZY, "1")
    try:
        yield
    finally:
        if ours:
            del os.environ[_LAZY]


def root_of(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def watchdog_for(group: dist.ProcessGroup, timeout: float, device: torch.device) -> Watchdog:
    """Those of the whole job share one place in the store, so ranks hear each other at any stage of their start."""
    store = torch_compat.group_store(group)
    return Watchdog(root_of(store) if group is dist.group.WORLD else store, group.rank(), group.size(), timeout, device)


def own_store(group: dist.ProcessGroup, device: torch.device) -> dist.Store:
    """A fresh prefix, because a store outlives engines, and restarts of the job too. Collective."""
    token = torch.tensor([secrets.randbits(62)], device="cpu" if "gloo" in str(dist.get_backend(group)) else device)
    dist.broadcast(token, group=group, group_src=0)
    return dist.PrefixStore(f"gradloom/{token.item()}", torch_compat.group_store(group))


def pick_device(wanted: torch.device | str | None, backend: str) -> torch.device:
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() and backend != "gloo" else "cpu"
    device = torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UsageError(f"device={str(device)!r} is not available. gradloom runs on CPUs and CUDA GPUs.")
    if device.index is None:
        local = os.environ.get("LOCAL_RANK")
        device = torch.device("cuda", int(local) % torch.cuda.device_count() if local else torch.cuda.current_device())
    torch.cuda.set_device(device)
    return device

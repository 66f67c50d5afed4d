"""What a mesh starts from: a device, a process group and its store."""

import atexit
import os
import secrets
import sys
import threading
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from gradloom.comm.network import environment, gloo_interface, root_of
from gradloom.comm.watchdog import Watchdog
from gradloom.core import torch_compat
from gradloom.core.deadlines import within
from gradloom.core.errors import UsageError

_LEAST_START_S = 60.0
_EXIT_S = 30.0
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
        if cuda and torch_compat.NCCL_GUESSES_DEVICE:
            options["device_id"] = place
        start = partial(dist.init_process_group, "cpu:gloo,cuda:nccl" if cuda else "gloo", **options)
        # Or gloo would open a socket to every other rank, which few scripts on GPUs use.
        lazy = {_LAZY: os.environ.get(_LAZY, "1")} if cuda else {}
        with environment(lazy), gloo_interface(store):
            Watchdog(root_of(store), rank, size, timeout, place).within("the other ranks to start", start)
        destroy_at_exit(place)
    return dist.group.WORLD


def destroy_at_exit(device: torch.device) -> None:
    """NCCL ends a communicator only together with its other ranks, and they may be waiting for this one in a
    collective. So a rank that has raised aborts its groups instead, and any rank gives up after a while."""
    exiting = threading.Event()

    def destroy() -> None:
        exiting.wait()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if device.type == "cuda" and hasattr(sys, "last_value"):  # Python sets that for an uncaught error.
            torch_compat.abort_all_groups()
        else:
            dist.destroy_process_group()

    # Python 3.12 starts no thread at exit.
    thread = threading.Thread(target=destroy, name="gradloom exit", daemon=True)
    thread.start()

    def at_exit() -> None:
        if dist.is_initialized():
            exiting.set()
            thread.join(_EXIT_S)

    atexit.register(at_exit)


def configure_nccl() -> None:
    """Before NCCL's first call. In a CUDA graph it would register the buffers of its collectives, which gives illegal
    addresses if their segments are expandable."""
    settings = ",".join(os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if "expandable_segments:True" in settings.replace(" ", ""):
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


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
    configure_nccl()
    # Triton's own default. Version 3.9 warns unless it is spelt out, also from inside torch.compile.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    torch.cuda.set_device(device)
    return device

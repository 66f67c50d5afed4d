"""Choosing a rank's device, and starting and ending the default process group."""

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
from gradloom.core import distributed_compat
from gradloom.core.deadlines import within
from gradloom.core.errors import UsageError

_MIN_START_S = 60.0
_EXIT_S = 30.0
_GLOO_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"


def default_group(device: torch.device | str | None, timeout: float) -> dist.ProcessGroup | None:
    """Return the default process group, starting it from torchrun's variables if need be. A lone process gets None."""
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return None
        cuda = torch.device(device).type == "cuda" if device is not None else torch.cuda.is_available()
        local_device = pick_device(device if cuda else "cpu", "nccl")
        start_timeout = timedelta(seconds=max(timeout, _MIN_START_S))
        timeout_message = "The job's store doesn't answer. Look at the process that holds it: torchrun, or else rank 0."
        store, rank, size = within(
            1.1 * start_timeout.total_seconds(),
            lambda: next(dist.rendezvous("env://", timeout=start_timeout)),
            timeout_message,
        )
        store.set_timeout(start_timeout)
        options = {
            "store": dist.PrefixStore("default_pg", store),
            "rank": rank,
            "world_size": size,
            "timeout": start_timeout,
        }
        if cuda and distributed_compat.NCCL_GUESSES_DEVICE:
            options["device_id"] = local_device
        start = partial(dist.init_process_group, "cpu:gloo,cuda:nccl" if cuda else "gloo", **options)
        # Otherwise gloo would open a socket to every other rank, which few scripts on GPUs use.
        lazy = {_GLOO_LAZY_INIT: os.environ.get(_GLOO_LAZY_INIT, "1")} if cuda else {}
        with environment(lazy), gloo_interface(store):
            Watchdog(root_of(store), rank, size, timeout, local_device).within("the other ranks to start", start)
        destroy_at_exit(local_device)
    return dist.group.WORLD


def destroy_at_exit(device: torch.device) -> None:
    """Destroy the process groups when this process exits, without hanging.

    NCCL destroys a communicator only together with its other ranks, which may be waiting for this one in a collective.
    So a rank that has raised aborts its groups instead, and any rank gives up after a while.
    """
    exiting = threading.Event()

    def destroy() -> None:
        exiting.wait()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if device.type == "cuda" and hasattr(sys, "last_value"):  # Python sets that for an uncaught error.
            distributed_compat.abort_all_groups()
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
    """Turn off NCCL's registration of buffers in CUDA graphs if segments are expandable. Call it before NCCL starts.

    Registering such buffers gives illegal addresses.
    """
    settings = ",".join(os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if "expandable_segments:True" in settings.replace(" ", ""):
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def watchdog_for(group: dist.ProcessGroup, timeout: float, device: torch.device) -> Watchdog:
    """Make a watchdog for `group`. Those of the world all report to the root store, so that ranks hear each other
    however far their start has got."""
    store = distributed_compat.group_store(group)
    return Watchdog(root_of(store) if group is dist.group.WORLD else store, group.rank(), group.size(), timeout, device)


def own_store(group: dist.ProcessGroup, device: torch.device) -> dist.Store:
    """Return the group's store under a fresh prefix, since a store outlives engines and restarts. This is
    collective."""
    token = torch.tensor([secrets.randbits(62)], device="cpu" if "gloo" in str(dist.get_backend(group)) else device)
    dist.broadcast(token, group=group, group_src=0)
    return dist.PrefixStore(f"gradloom/{token.item()}", distributed_compat.group_store(group))


def pick_device(wanted: torch.device | str | None, backend: str) -> torch.device:
    """Resolve `wanted` to this rank's device, and make it the current one."""
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() and backend != "gloo" else "cpu"
    device = torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UsageError(f"device={str(device)!r} is not available. gradloom runs on CPUs and CUDA GPUs.")
    if device.index is None:
        local_rank = os.environ.get("LOCAL_RANK")
        index = int(local_rank) % torch.cuda.device_count() if local_rank else torch.cuda.current_device()
        device = torch.device("cuda", index)
    configure_nccl()
    # Triton's own default. Version 3.9 warns unless it is spelt out, also from inside torch.compile.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    torch.cuda.set_device(device)
    return device


def share_gpus(rank: int) -> int:
    """Return the index of this local rank's GPU, assigned round-robin, so that a layout can be checked on fewer GPUs
    than it has ranks. Call it before NCCL starts in this process."""
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    host, index = divmod(rank, torch.cuda.device_count())
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts. The others keep their real links.
    if host:
        os.environ.update(NCCL_HOSTID=f"host{host}", NCCL_IB_DISABLE="1")
    return index

"""How a rank finds the others, whether torchrun or the command itself has started it."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Literal, cast

import torch
import torch.distributed as dist

from gradloom.comm.network import gloo_interface, loopback_only, root_of
from gradloom.comm.start import configure_nccl, watchdog_for
from gradloom.comm.watchdog import Watchdog
from gradloom.core.deadlines import within
from gradloom.core.errors import RankError, UsageError, first_line
from gradloom.launch.environment import under_torchrun

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class World:
    """All the ranks of a job."""

    size: int
    device: Literal["cpu", "cuda"]
    timeout: float
    """Seconds after which a rank that the others wait for counts as stalled."""

    def current_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.device == "cuda" else torch.device("cpu")


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_of(local_rank: int) -> torch.device:
    count = torch.cuda.device_count()
    index = 0 if count == 1 else local_rank  # Slurm can show each task only its own GPU.
    if index >= count:
        raise UsageError(f"Local rank {local_rank} has no GPU: {socket.gethostname()} shows {count}.")
    return torch.device("cuda", index)


def share_threads(local_ranks: int) -> None:
    """Takes this rank's share of the machine's cores, unless the user has chosen a number."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))


@contextmanager
def process_group(world: World, store: Any, rank: int, local_rank: int) -> Iterator[None]:
    """The default process group. After an error it is left standing, since closing it may wait for a dead rank."""
    with nullcontext() if under_torchrun() else loopback_only():
        watchdog = _init_process_group(world, store, rank, local_rank)
        try:
            yield
        except BaseException:
            if world.size == 1:
                dist.destroy_process_group()
            raise
        if world.size > 1:  # torchrun would wait for ever for a rank that stalls once the others have left.
            watchdog.within("the other ranks to finish", dist.barrier)
        within(world.timeout, dist.destroy_process_group, f"Rank {rank} has finished, but can't close its group.")


def _init_process_group(world: World, store: Any, rank: int, local_rank: int) -> Watchdog:
    timeout = timedelta(seconds=world.timeout)
    options = {"backend": "gloo", "store": store, "rank": rank, "world_size": world.size, "timeout": timeout}
    device = torch.device("cpu")
    if world.device == "cuda":
        device = gpu_of(local_rank)
        configure_nccl()
        torch.cuda.set_device(device)
        options |= {"backend": "nccl", "device_id": device}
    watchdog = Watchdog(root_of(store) if world.size > 1 else None, rank, world.size, world.timeout, device)
    with gloo_interface(store):
        watchdog.within("the other ranks to start", partial(dist.init_process_group, **options))
    return watchdog


def settings_of_rank0(values: list[Any], world: World) -> list[Any]:
    """Broadcasts rank 0's values within the time limit, before there is an engine to do that."""
    watchdog = watchdog_for(cast(Any, dist.group.WORLD), world.timeout, world.current_device())
    watchdog.within("rank 0's settings", lambda: dist.broadcast_object_list(values))
    return values


def start_local_store() -> dist.TCPStore:
    """A store for ranks on this machine. Given no socket, it would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0), backlog=1024)
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def connect_to_store(port: int, timeout: float) -> dist.TCPStore:
    """Connects to the store of `start_local_store`."""
    connect = partial(dist.TCPStore, LOOPBACK, port, timeout=timedelta(seconds=timeout))
    return within(timeout, connect, f"The launcher did not answer within {timeout:g} s.")


def torchrun_store(timeout: float) -> tuple[Any, int]:
    """A part of torchrun's store that no earlier attempt has written to, and this rank's number.

    The store outlives a restart, and gloo would dial the dead ranks' addresses that it finds there. Restart counts
    differ between nodes, so the ranks agree on a fresh prefix instead.
    """

    def join() -> tuple[Any, int]:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        store.set_timeout(timedelta(seconds=timeout))
        # Rank 0 gives up first, since it knows who is missing.
        return dist.PrefixStore(fresh_prefix(store, rank, size, 0.8 * timeout), store), rank

    late = f"This rank could not reach rank 0 or torchrun's store within {timeout:g} s"
    try:
        return within(timeout, join, f"{late}.")
    except dist.DistError as error:
        raise RankError(f"{late}: {first_line(error)}.") from None


def fresh_prefix(store: Any, rank: int, size: int, timeout: float) -> str:
    """Has all ranks agree on a random prefix, which rank 0 chooses.

    Each other rank posts a random name of its own, rank 0 writes the prefix under that name, and the rank confirms
    under the prefix. So no rank can be given an answer that an earlier attempt left in the store.
    """
    mine = f"gradloom/{uuid.uuid4().hex}"
    if rank:
        store.set(f"gradloom/asks/{rank}", mine)
        prefix = store.get(f"{mine}/answer").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return prefix
    deadline = time.monotonic() + timeout
    absent = list(range(1, size))
    while absent := [other for other in absent if not store.check([f"{mine}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"Ranks {absent[:16]} did not start within {timeout:g} s. See their nodes' output.")
        for other in absent:
            if store.check([f"gradloom/asks/{other}"]):
                store.set(f"{store.get(f'gradloom/asks/{other}').decode()}/answer", mine)
        time.sleep(0.02)
    return mine

"""How a rank finds the others."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from gradloom.comm.network import gloo_interface, loopback_only, root_of
from gradloom.comm.start import configure_nccl, watchdog_for
from gradloom.comm.watchdog import Watchdog
from gradloom.core.deadlines import within
from gradloom.core.errors import RankError, UsageError, first_line
from gradloom.train.config import under_torchrun
from gradloom.train.job import Job


@contextmanager
def process_group(job: Job, store: Any, rank: int, local_rank: int) -> Iterator[None]:
    """The default process group. After an error it is left standing, since closing it may wait for a dead rank."""
    with nullcontext() if under_torchrun() else loopback_only(), _process_group(job, store, rank, local_rank):
        yield


@contextmanager
def _process_group(job: Job, store: Any, rank: int, local_rank: int) -> Iterator[None]:
    timeout, device = timedelta(seconds=job.config.timeout), torch.device("cpu")
    options = {"backend": "gloo", "store": store, "rank": rank, "world_size": job.world_size, "timeout": timeout}
    if job.config.device == "cuda":
        # Slurm can show each task only its own GPU.
        device = torch.device("cuda", 0 if torch.cuda.device_count() == 1 else local_rank)
        if device.index >= torch.cuda.device_count():
            raise UsageError(f"Local rank {local_rank} has no GPU: this node shows {torch.cuda.device_count()}.")
        configure_nccl()
        torch.cuda.set_device(device)
        options |= {"backend": "nccl", "device_id": device}
    shared = root_of(store) if job.world_size > 1 else None
    watchdog = Watchdog(shared, rank, job.world_size, job.config.timeout, device)
    with gloo_interface(store):
        watchdog.within("the other ranks to start", partial(dist.init_process_group, **options))
    try:
        yield
    except BaseException:
        if job.world_size == 1:
            dist.destroy_process_group()
        raise
    if job.world_size > 1:  # torchrun would wait for ever for a rank that stalls once the others have left.
        watchdog.within("the other ranks to finish", dist.barrier)
    within(job.config.timeout, dist.destroy_process_group, f"Rank {rank} has finished, but can't close its group.")


def settings_of_rank0(values: list[Any], job: Job) -> list[Any]:
    """Before there is an engine to ask."""
    device = torch.device("cuda", torch.cuda.current_device()) if job.config.device == "cuda" else torch.device("cpu")
    watchdog = watchdog_for(cast(Any, dist.group.WORLD), job.config.timeout, device)
    watchdog.within("rank 0's settings", lambda: dist.broadcast_object_list(values))
    return values


def local_store(host: str, port: int, timeout: float) -> Any:
    """The launcher's."""
    connect = partial(dist.TCPStore, host, port, timeout=timedelta(seconds=timeout))
    return within(timeout, connect, f"The launcher did not answer within {timeout:g} s.")


def torchrun_store(timeout: float) -> tuple[Any, int]:
    """This rank's number, and a part of torchrun's store that no earlier attempt has written to.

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
    """Each rank asks under a new random name, so it can't be given an answer from before."""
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

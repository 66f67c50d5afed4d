"""The process that runs one rank's checks, and that may be killed at any moment."""

import faulthandler
import gc
import os
import platform
import shutil
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from importlib import import_module, metadata
from typing import Any

import torch
import torch.distributed as dist

from gradloom import __version__
from gradloom.attention import flash4
from gradloom.comm.network import loopback_only
from gradloom.comm.start import share_gpus
from gradloom.core import compiler_compat
from gradloom.doctor.report import Answer
from gradloom.fp8 import choice
from gradloom.kernels import runtime
from gradloom.launch.rendezvous import gpu_of, share_threads
from gradloom.recurrent import fla


@dataclass(kw_only=True)
class Rank:
    """What each check knows of the rank that runs it."""

    index: int
    size: int
    local_index: int
    store: tuple[str, int]
    alone: bool
    """Whether all ranks are this command's own, and not torchrun's."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - it is immutable

    def gather(self, value: Any) -> list[Any]:
        """Over gloo, so that it works whatever the state of the devices' links."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values


CheckJob = Callable[[Rank], Answer]


@contextmanager
def isolated(rank: Rank, log: str) -> Iterator[Rank]:
    """Sets a worker up: its standard error goes to the file `log`, and so does its stack on SIGUSR1."""
    os.setsid()  # The compiler's processes are then killed with this one.
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(signal.SIGUSR1, 2, all_threads=False)
    with loopback_only() if rank.alone else nullcontext():
        yield rank


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def attempt(job: CheckJob, rank: Rank) -> Answer:
    """Runs a job and cleans up after it. The answer has its error, if it raised one, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", "TensorFloat32")
        try:
            answer = job(rank)
            compiler_compat.forget_compiled_code()
            gc.collect()
            if rank.device.type == "cuda":
                torch.cuda.synchronize()  # A kernel's error belongs to this check, not the next.
                torch.cuda.empty_cache()
        except Exception as error:
            traceback.print_exc()
            sys.stderr.flush()
            answer = Answer("raised", describe_error(error))
    messages = [str(warning.message).partition("\n")[0] for warning in caught if warning.category is UserWarning]
    return replace(answer, warnings=messages)


def start(rank: Rank, device: str) -> Answer:
    """Take a device and describe it. Needs no other rank."""
    if rank.alone:
        share_threads(rank.size)
    torch.set_float32_matmul_precision("highest")
    import_module("transformers.models.llama.modeling_llama")  # Slow, and no check's fault.
    versions = {"gradloom": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("transformers", "triton", "flash-attn-4", "fla-core"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = {"cpu": platform.machine(), "cores": os.cpu_count(), "threads": torch.get_num_threads()}
    lacks = {}  # For each need that a check may have and this rank can't meet, why the check is skipped.
    if device == "cuda":
        hardware |= _take_gpu(rank)
        versions["cuda"] = str(torch.version.cuda)
        versions["cudnn"] = str(torch.backends.cudnn.version())
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        if torch.cuda.get_device_capability() < (8, 0):
            lacks["bf16"] = "needs a GPU of compute capability 8.0"
        if lacking := runtime.unavailable(rank.device):
            lacks["kernels"] = lacks["compile"] = f"needs {lacking}"
        if lacking := choice.unavailable(rank.device):
            lacks["fp8"] = f"needs {lacking}"
        if lacking := flash4.unavailable(rank.device):
            lacks["flash4"] = f"needs {lacking}"
        if lacking := fla.unavailable(rank.device):
            lacks["fla"] = f"needs {lacking}"
        if rank.alone and rank.size > torch.cuda.device_count():
            lacks["own_device"] = "needs a GPU for each rank"
    else:
        lacks = dict.fromkeys(("bf16", "kernels", "cuda_graph", "fp8", "flash4"), "needs a GPU")
        if not shutil.which(os.environ.get("CXX", "c++")):
            lacks["compile"] = "needs a C++ compiler"
    place = {"host": socket.gethostname(), "device": str(rank.device), "os": platform.platform()}
    detail = f"{hardware.get('gpu', hardware['cpu'])}, torch {versions['torch']}"
    return Answer("passed", detail, {**place, "hardware": hardware, "versions": versions, "lacks": lacks})


def _take_gpu(rank: Rank) -> dict[str, Any]:
    rank.device = torch.device("cuda", share_gpus(rank.index)) if rank.alone else gpu_of(rank.local_index)
    torch.cuda.set_device(rank.device)
    card = torch.cuda.get_device_properties(rank.device)
    capability = f"{card.major}.{card.minor}"
    return {"gpu": card.name, "gpu_uuid": str(card.uuid), "gpu_bytes": card.total_memory, "capability": capability}


def connect(rank: Rank, prefix: str) -> Answer:
    """Starts the process group. Before torch 2.15, NCCL connects only in its first collective, so checks of one GPU
    still run where it can't."""
    store = dist.PrefixStore(prefix, dist.TCPStore(*rank.store))
    backend = "cpu:gloo,cuda:nccl" if rank.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank.index, world_size=rank.size)
    hosts = len(set(rank.gather(socket.gethostname())))
    if len(set(rank.gather((__version__, torch.__version__)))) > 1:
        warnings.warn("The ranks have different versions of gradloom or torch. The report has each.", stacklevel=1)
    return Answer("passed", "1 host" if hosts == 1 else f"{hosts} hosts")


def leave(rank: Rank) -> Answer:
    """The last job. The process's exit code is its answer."""
    rank.gather(None)
    dist.destroy_process_group()
    return Answer("passed")

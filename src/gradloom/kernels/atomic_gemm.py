"""One GEMM launch over rows that arrive, or leave, in chunks. Importing this does not import Triton.

The kernel is persistent and takes the chunks in the order in which they travel. Before a tile it may wait for its
chunk's counter; after a tile it may add one to it. Its PyTorch reference is `torch.mm`.
"""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradloom.kernels import runtime

SPARE_CORES = 8
"""Multiprocessors that the GEMM leaves free. The kernels that move chunks and set counters need somewhere to run."""

_SPINS_PER_SECOND = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Chunks:
    """Rows in runs of `rows`, taken in the order `first`, `first + step`, ... around a ring."""

    counters: Tensor
    """An int32 for each chunk."""
    failed: Tensor
    """One int32. A wait that runs out sets it, and then no wait lasts."""
    rows: int
    first: int
    step: int
    spins: int
    """How often a wait reads a counter before it gives up."""


def spins_for(seconds: float) -> int:
    return min(max(int(seconds * _SPINS_PER_SECOND), 1), 2**31 - 1)


def unavailable(device: torch.device) -> str | None:
    """Why the kernel can't overlap anything on `device`, if it can't."""
    if device.type != "cuda":
        return "it needs a GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None


@functools.cache
def _device_code() -> Any:
    return importlib.import_module("gradloom.kernels.atomic_gemm_code")


def tiling(x: Tensor) -> dict[str, int]:
    """Tile sizes and launch options that fit the device's shared memory."""
    if not x.is_cuda:
        return {"BM": 16, "BN": 32, "BK": 16}
    if x.element_size() > 2:
        return {"BM": 64, "BN": 64, "BK": 32, "num_warps": 4, "num_stages": 3}
    wide = torch.cuda.get_device_capability(x.device) in ((8, 0), (9, 0), (10, 0))
    return {"BM": 128, "BN": 256 if wide else 128, "BK": 64, "num_warps": 8, "num_stages": 3}


def matmul(x: Tensor, matrices: Sequence[Tensor], outs: Sequence[Tensor], chunks: Chunks, *, waits: bool) -> int:
    """Write `x @ matrix` for up to three matrices into the contiguous `outs`.

    If it `waits`, a chunk of `x` is read only once its counter is positive, and a wait that runs out gives NaN.
    Otherwise each chunk's counter goes up by the returned number once its rows of `outs` are written.
    """
    options, count = tiling(x), len(chunks.counters)
    tiles = -(-chunks.rows // options["BM"]) * sum(-(-matrix.shape[1] // options["BN"]) for matrix in matrices)
    if not tiles:
        return 0
    cores = torch.cuda.get_device_properties(x.device).multi_processor_count - SPARE_CORES if x.is_cuda else 3
    operands: list[Any] = []
    for index in range(3):
        at = min(index, len(matrices) - 1)
        operands += [matrices[at], outs[at], matrices[at].shape[1] if at == index else 0, *matrices[at].stride()]
    with runtime.on(x.device):
        _device_code().chunked_matmul[(min(max(cores, 1), tiles * count),)](
            *(x, *x.shape, *x.stride()),
            *operands,
            *(chunks.counters, chunks.failed, count, chunks.rows, chunks.first, chunks.step % count, chunks.spins),
            MATRICES=len(matrices),
            WAITS=waits,
            **options,
        )
    return tiles


def wait_for(chunks: Chunks, chunk: int, tiles: int) -> None:
    """Hold the current stream until a chunk's counter reaches `tiles`, or the wait runs out."""
    with runtime.on(chunks.counters.device):
        _device_code().wait_for_chunk[(1,)](chunks.counters, chunks.failed, chunk, tiles, chunks.spins, num_warps=1)

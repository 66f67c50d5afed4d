"""The atomic GEMM: one launch over rows that arrive, or leave, in chunks. Importing this does not import Triton.

It overlaps a GEMM with a ring all-gather or reduce-scatter, without splitting the GEMM. The kernel is persistent, and
takes the chunks in the order in which they travel. Each chunk has a counter on the device.

- After an all-gather, a tile spins until the transfer has set its chunk's counter.
- Before a reduce-scatter, each finished tile adds one to its chunk's counter, and the transfer waits for the total.

Its PyTorch reference is `torch.mm`.
"""

import functools
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradloom.comm.device_errors import DeviceErrorFlags, Fault
from gradloom.comm.links import Link
from gradloom.comm.mesh import Mesh
from gradloom.kernels import runtime

SPARE_CORES = 8
"""How many SMs the GEMM leaves free. The kernels that move chunks and set counters need somewhere to run."""

_SPINS_PER_SECOND = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Chunks:
    """A matrix's chunks of `rows` rows each, taken in the order `first`, `first + step`, ... around a ring."""

    counters: Tensor
    """An int32 for each chunk."""
    failed: Tensor
    """One int32. A wait that times out sets it, and all other waits then give up at once."""
    rows: int
    first: int
    step: int
    spins: int
    """How often a wait reads a counter before it gives up."""


def spins_for(seconds: float) -> int:
    return min(max(int(seconds * _SPINS_PER_SECOND), 1), 2**31 - 1)


def unavailable(device: torch.device) -> str | None:
    """Return the reason why the kernel can't overlap anything on `device`, or None if it can."""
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
    """Return tile sizes and launch options that fit the device's shared memory."""
    if not x.is_cuda:
        return {"BM": 16, "BN": 32, "BK": 16}
    if x.element_size() > 2:
        return {"BM": 64, "BN": 64, "BK": 32, "num_warps": 4, "num_stages": 3}
    wide = torch.cuda.get_device_capability(x.device) in ((8, 0), (9, 0), (10, 0))
    return {"BM": 128, "BN": 256 if wide else 128, "BK": 64, "num_warps": 8, "num_stages": 3}


def matmul(x: Tensor, matrices: Sequence[Tensor], outs: Sequence[Tensor], chunks: Chunks, *, waits: bool) -> int:
    """Write `x @ matrix` for up to three matrices into the contiguous `outs`, and return the tiles in a chunk.

    With `waits`, a chunk of `x` is read only once its counter is positive, and a wait that times out gives NaN.
    Otherwise each finished tile adds one to its chunk's counter.
    """
    options = tiling(x)
    num_chunks = len(chunks.counters)
    tiles_down = -(-chunks.rows // options["BM"])
    tiles_across = sum(-(-matrix.shape[1] // options["BN"]) for matrix in matrices)
    tiles = tiles_down * tiles_across
    if not tiles:
        return 0
    cores = torch.cuda.get_device_properties(x.device).multi_processor_count - SPARE_CORES if x.is_cuda else 3
    operands: list[Any] = []
    for index in range(3):
        if index < len(matrices):
            operands += [matrices[index], outs[index], matrices[index].shape[1], *matrices[index].stride()]
        else:  # The kernel always takes three matrices. Repeat the last, with a width of 0.
            operands += [matrices[-1], outs[len(matrices) - 1], 0, *matrices[-1].stride()]
    with runtime.on(x.device):
        _device_code().chunked_matmul[(min(max(cores, 1), tiles * num_chunks),)](
            *(x, *x.shape, *x.stride()),
            *operands,
            *(chunks.counters, chunks.failed, num_chunks),
            *(chunks.rows, chunks.first, chunks.step % num_chunks, chunks.spins),
            MATRICES=len(matrices),
            WAITS=waits,
            **options,
        )
    return tiles


def wait_for(chunks: Chunks, chunk: int, tiles: int) -> None:
    """Block the current stream until a chunk's counter reaches `tiles`, or the wait times out."""
    with runtime.on(chunks.counters.device):
        _device_code().wait_for_chunk[(1,)](chunks.counters, chunks.failed, chunk, tiles, chunks.spins, num_warps=1)


class AtomicGemm:
    """Runs one GEMM kernel beside a link's transfers. The two meet only through counters in device memory."""

    def __init__(self, link: Link, errors: DeviceErrorFlags, mesh: Mesh) -> None:
        self._link = link
        self._errors = errors
        self._mesh = mesh
        self._spins = spins_for(mesh.timeout)
        self._stream = mesh.new_stream()

    def takes(self, x: Tensor) -> bool:
        """In a CUDA graph, nothing would make the transfers start before the kernel that waits for them."""
        return x.dtype in runtime.DTYPES and not self._mesh.capturing

    @contextmanager
    def _forked(self) -> Iterator[Any]:
        """Yield the context of a side stream, which follows what was queued before and is joined at the end."""
        if self._stream is None:
            yield nullcontext()
        else:
            current = torch.cuda.current_stream(self._mesh.device)
            self._stream.wait_stream(current)
            yield torch.cuda.stream(self._stream)
            current.wait_stream(self._stream)
        self._errors.copy_to_host()

    def _chunks(self, rows: int, first: int, step: int) -> Chunks:
        return Chunks(
            counters=torch.zeros(self._link.group.size, dtype=torch.int32, device=self._mesh.device),
            failed=self._errors.flag(Fault.LOST_CHUNK),
            rows=rows,
            first=first % self._link.group.size,
            step=step,
            spins=self._spins,
        )

    def gather_matmul(self, gathered: Tensor, matrices: Sequence[Tensor], outs: Sequence[Tensor], tag: str) -> None:
        chunks = self._chunks(gathered.shape[1], self._link.group.rank, -1)
        with self._forked() as side_stream:
            # The transfers are queued first, so that they can never sit behind the kernel that waits for them.
            with side_stream:
                for chunk in self._link.gather(gathered, tag):
                    chunks.counters[chunk].fill_(1)
            matmul(gathered.flatten(0, 1)[: len(outs[0])], matrices, outs, chunks, waits=True)

    def matmul_scatter(self, x: Tensor, matrix: Tensor, parts: Tensor, arrived: Tensor, tag: str) -> None:
        chunks = self._chunks(parts.shape[1], self._link.group.rank + 1, 1)
        with self._forked() as side_stream:
            tiles = matmul(x, [matrix], [parts.flatten(0, 1)[: len(x)]], chunks, waits=False)
            with side_stream:
                self._link.scatter(parts, arrived, lambda chunk: wait_for(chunks, chunk, tiles), tag)

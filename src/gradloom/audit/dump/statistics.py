"""Summaries of tensors that add up over shards, and chunked passes that keep memory near one tensor's size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

SKETCH_SIZE = 32
CHUNK = 1 << 17
_IN_CACHE = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A tensor in a few numbers. `norm` and `max_abs` cover the finite elements."""

    norm: float
    max_abs: float
    nonzeros: int
    nonfinite: int
    sketch: tuple[float, ...] = ()
    """Projections on fixed random signs. The distance between two sketches estimates that between their tensors."""

    def __add__(self, other: "Statistics") -> "Statistics":
        """The statistics of two disjoint parts together."""
        return Statistics(
            norm=math.hypot(self.norm, other.norm),
            max_abs=max(self.max_abs, other.max_abs),
            nonzeros=self.nonzeros + other.nonzeros,
            nonfinite=self.nonfinite + other.nonfinite,
            sketch=tuple(x + y for x, y in zip(self.sketch, other.sketch, strict=True)),
        )

    def scaled(self, scale: float) -> "Statistics":
        return Statistics(
            norm=self.norm * scale,
            max_abs=self.max_abs * scale,
            nonzeros=self.nonzeros if scale else 0,
            nonfinite=self.nonfinite,
            sketch=tuple(value * scale for value in self.sketch),
        )


@contextmanager
def host_threads(count: int) -> Iterator[None]:
    """Sets how many threads torch uses on the host.

    A comparison takes one: its operations are many and small, and on a busy machine each would wait for the thread
    that has no core.
    """
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def widened(tensor: Tensor) -> Tensor:
    """At least fp32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """The flattened tensor in fp64, a little at a time. Each is a copy, which the next overwrites."""
    flat = tensor.detach().reshape(-1)
    buffer = flat.new_empty(min(len(flat), _IN_CACHE), dtype=torch.float64)
    for chunk in flat.split(_IN_CACHE) if len(flat) else ():
        yield (buffer if len(chunk) == len(buffer) else buffer[: len(chunk)]).copy_(chunk)


def finite_part(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _squares(tensor: Tensor) -> float:
    return sum(chunk.dot(chunk).item() for chunk in chunks(tensor))


def finite_norm(tensor: Tensor) -> float:
    """Returns the norm of the finite elements."""
    squares = _squares(tensor)
    return math.sqrt(squares) if math.isfinite(squares) else summarise(tensor, squares).norm


def summarise(tensor: Tensor, squares: float | None = None) -> Statistics:
    """Everything but the sketch. `squares` is the sum of all elements' squares, if that is known."""
    squares = _squares(tensor) if squares is None else squares
    finite_squares = 0.0
    max_abs = 0.0
    nonzeros = 0
    nonfinite = 0
    for part in map(widened, tensor.detach().reshape(-1).split(8 * CHUNK) if tensor.numel() else ()):
        nonzeros += int(part.count_nonzero())
        if not math.isfinite(squares):
            nonfinite += len(part) - int(part.isfinite().sum())
            finite_squares += _squares(part := finite_part(part))
        max_abs = max(max_abs, *(abs(float(end)) for end in part.aminmax()))
    norm = math.sqrt(squares if math.isfinite(squares) else finite_squares)
    return Statistics(norm=norm, max_abs=max_abs, nonzeros=nonzeros, nonfinite=nonfinite)


def signs(dim: int, start: int, length: int) -> Tensor:
    """(length, SKETCH_SIZE) of +1 and -1 that depend only on the dimension and the index. Part of the format."""
    state = torch.arange(start, start + length) + (dim + 1) * 0x3C6EF372
    for _ in range(3):
        state = state & 0xFFFFFFFF
        state = (state ^ (state >> 16)) * 0x45D9F3B
    state = state & 0xFFFFFFFF
    bits = ((state ^ (state >> 16))[:, None] >> torch.arange(SKETCH_SIZE)) & 1
    return (2 * bits - 1).double()


def project(tensor: Tensor, offset: Sequence[int], keep: int = 0) -> Tensor:
    """One sketch for each index of dimension `keep`, of a box that starts at `offset` in a larger tensor."""
    if tensor.ndim == 0:
        tensor = tensor[None]
        offset = (0,)
    factors = [signs(dim, offset[dim], size).to(tensor.device) for dim, size in enumerate(tensor.shape) if dim != keep]
    rows = tensor.movedim(keep, 0)
    sketches = []
    for part in rows.split(max(1, CHUNK // max(1, math.prod(rows.shape[1:])))):
        part = finite_part(part.double())
        part = part @ factors[-1] if factors else part[:, None].expand(-1, SKETCH_SIZE)
        for factor in reversed(factors[:-1]):
            part = (part * factor).sum(-2)
        sketches.append(part.cpu())
    return torch.cat(sketches)


def fold(rows: Tensor, dim: int, start: int) -> tuple[float, ...]:
    """Finish `project`, once it is known where the box starts in the dimension that it kept."""
    return tuple((rows * signs(dim, start, len(rows))).sum(0).tolist())


def sketch(tensor: Tensor) -> tuple[float, ...]:
    return fold(project(tensor, (0,) * tensor.ndim), 0, 0)

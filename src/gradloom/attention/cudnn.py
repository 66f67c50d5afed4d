"""cuDNN's dense attention, for batches with one document in each sequence. It runs where torch itself prefers it.

The kernel takes a causal flag and no mask, so a batch is adapted in three ways:

- cuDNN builds a plan for each new shape, so sequences are padded on the right to one of a few lengths.
- Padding on the left is rotated to the right, where no real query sees it.
- Under context parallelism there are more keys than queries. The earlier keys, which every query sees, take a call of
  their own, and the two results are merged by their log-sum-exps.
"""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.attention import flash, torch_ops
from gradloom.attention.checks import Case, check_kernel
from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.tiles import merge_by_lse
from gradloom.core.errors import first_line

# Below this length attention is a small part of a step, and flash attention needs no plan.
_MIN_LENGTH = 512
_SHORT_STEP = 32
_MIN_STEP = 256
_LENGTHS_IN_AN_OCTAVE = 8


def planned_length(length: int) -> int:
    """Round a length up to a multiple of 256, or past 4,096 to one of eight sizes between two powers of two."""
    power_of_two = 1 << (length.bit_length() - 1)
    step = max(_MIN_STEP, power_of_two // _LENGTHS_IN_AN_OCTAVE)
    return -(-length // step) * step


def is_common_length(length: int) -> bool:
    """Return whether this is one of the few lengths that are each worth a cuDNN plan of their own."""
    return length % _SHORT_STEP == 0 if length < _MIN_LENGTH else planned_length(length) == length


def serves(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> bool:
    known = documents.known
    queries = q.shape[1]
    keys = v.shape[1]
    if known.packed or scoring.softcap or scoring.dropout or 0 < scoring.window < keys or queries < _MIN_LENGTH:
        return False
    if documents.real is not None and not (known.left_padded and queries == keys):
        return False
    # Keys that all queries see can't be padded, so they must have a planned length already.
    if queries < keys and planned_length(queries) != queries:
        return False
    if not (flash.has_kernels(q.device, q.dtype) and torch_ops.prefers_cudnn(q, v)):
        return False
    return _passes_check(q.device, q.dtype, q.shape[3], v.shape[3], documents.real is not None, queries < keys)


@cache
def _passes_check(
    device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int, left_padded: bool, earlier_keys: bool
) -> bool:
    """Check one kind of call against PyTorch before its first use, which synchronizes once.

    cuDNN generates its kernels for each GPU and version, and is called here through torch's private operators.
    """
    case = Case(heads=4, kv_heads=2, width=head_dim, value_width=value_dim, length=_MIN_LENGTH + 88)
    if left_padded:
        case = replace(case, padding="left")
    if earlier_keys:
        case = replace(case, queries=_MIN_LENGTH, length=2 * _MIN_LENGTH)
    try:
        fault = check_kernel(sys.modules[__name__], device, dtype, case)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        fault = first_line(error)
    if fault:
        warnings.warn(f"cuDNN's attention failed its check, so FlashAttention runs instead: {fault}.", stacklevel=1)
    return fault is None


def is_preferred(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether SDPA would pick cuDNN for heads of a common size."""
    example = torch.empty(0, 0, 1, 64, device=device, dtype=dtype)
    return torch_ops.prefers_cudnn(example, example)


def forward(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor]:
    layout = _KernelLayout(q, documents)
    queries = layout.for_kernel(q)
    results = []
    for keys, values, causal in layout.calls(k, v):
        results.append(torch_ops.cudnn_forward(queries, keys, values, causal, scoring.scale))
    out, lse = results[0]
    for other in results[1:]:
        out, lse = merge_by_lse(out, lse, *other)
    out = layout.from_kernel(out)
    lse = layout.from_kernel(lse)
    if documents.real is not None:
        padding = ~documents.real[:, : q.shape[1], None]
        out.masked_fill_(padding[..., None], 0)
        lse.masked_fill_(padding, torch.inf)
    return out, lse, q.new_zeros(2, dtype=torch.int64)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    documents: Documents,
    scoring: ScoreOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run each call's backward with the merged output and lse, which gives exactly its part of the gradients."""
    layout = _KernelLayout(q, documents)
    # cuDNN's plan assumes that the output and its gradient have the same strides.
    douts, queries, outs, lses = (layout.for_kernel(x) for x in (dout.contiguous(), q, out.contiguous(), lse))
    parts = []
    for keys, values, causal in layout.calls(k, v):
        parts.append(torch_ops.cudnn_backward(douts, queries, keys, values, outs, lses, causal, scoring.scale))
    if len(parts) == 1:
        dq, dk, dv = map(layout.from_kernel, parts[0])
        return dq, dk, dv
    dqs, dks, dvs = zip(*parts, strict=True)
    return dqs[0].add_(dqs[1]).contiguous(), torch.cat(dks, dim=1), torch.cat(dvs, dim=1)


class _KernelLayout:
    """Rotates and pads a batch's tokens for the kernel, and undoes that. Tokens are along dimension 1."""

    def __init__(self, q: Tensor, documents: Documents) -> None:
        self._queries = q.shape[1]
        self._padding = planned_length(self._queries) - self._queries
        self._shifts = None if documents.real is None else documents.left_padding()

    def calls(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Yield the keys and values of each call of the kernel, and whether that call is causal."""
        earlier = k.shape[1] - self._queries
        if earlier:
            yield flash.aligned(k[:, :earlier]), flash.aligned(v[:, :earlier]), False
            k = k[:, earlier:]
            v = v[:, earlier:]
        yield self.for_kernel(k), self.for_kernel(v), True

    def for_kernel(self, x: Tensor) -> Tensor:
        if self._shifts is not None:
            x = _rotated(x, self._shifts)
        if self._padding:
            x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, self._padding))
        if x.ndim == 3:  # This is the lse.
            return x
        # The output gets the order of the queries' dimensions, and backward's plan is cached without its strides.
        return flash.aligned(x if x.stride(1) >= x.stride(2) else x.contiguous())

    def from_kernel(self, x: Tensor) -> Tensor:
        x = x[:, : self._queries]
        return (x if self._shifts is None else _rotated(x, -self._shifts)).contiguous()


def _rotated(x: Tensor, shifts: Tensor) -> Tensor:
    """Rotate each sequence to the left by its own number of tokens."""
    batch, length = x.shape[:2]
    sources = (torch.arange(length, device=x.device) + shifts[:, None]) % length
    sources += torch.arange(0, batch * length, length, device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, sources.flatten()).view(x.shape)

"""Flex attention, for what the other GPU kernels lack: soft caps, heads wider than 256, and very many documents.

The batch is flattened into one sequence, in which each query sees one range of keys. Only that sequence's length
varies, so one compiled kernel serves every batch. Flex attention has no public backward that takes a saved output, so
backward runs the forward again under autograd.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.attention import flash, tiles
from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.core import compiler_compat, torch_compat
from gradloom.kernels import runtime

_BLOCK = 128
_MIN_HEAD_DIM = 16
_MAX_HEAD_DIM = 512
# torch's own tiles for heads wider than 256 don't fit in shared memory.
_WIDE_TILES = {
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 32,
    "fwd_num_stages": 1,
    "fwd_num_warps": 8,
    "bwd_BLOCK_M1": 16,
    "bwd_BLOCK_N1": 32,
    "bwd_BLOCK_M2": 32,
    "bwd_BLOCK_N2": 16,
    "bwd_num_stages": 1,
    "bwd_num_warps": 8,
}


def serves(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> bool:
    head_dim = max(q.shape[-1], v.shape[-1])
    if not flash.has_kernels(q.device, q.dtype) or head_dim > _MAX_HEAD_DIM or scoring.dropout == 1:
        return False
    # A capture that can't count its documents was warmed up with flash attention, and can't compile anything now.
    if not documents.known.documents and not scoring.softcap and head_dim <= 256:
        return False
    return runtime.unavailable(q.device) is None and not compiler_compat.compiler_is_off()


def forward(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor]:
    seed = tiles.new_seed(q, scoring)
    with torch_compat.fresh_autograd():
        out, lse = (x.detach() for x in _attend(_leaves(q, k, v), q, k, v, seed, documents, scoring))
    return out.contiguous(), lse.masked_fill(lse.isneginf(), torch.inf).contiguous(), seed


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
    with torch_compat.fresh_autograd():
        leaves = _leaves(q, k, v)
        own_out, own_lse = _attend(leaves, q, k, v, seed, documents, scoring)
        with torch.no_grad():
            # `out` and `lse` include any attention sinks, and the recomputed ones don't. `share` is the part of each
            # query's softmax that the sinks leave to the keys. Without sinks it is 1, and `dlse` is 0.
            share = (own_lse - lse).exp_()
            dlse = share * (dout * (own_out.to(lse.dtype) - out)).sum(-1)
            douts = (dout * share[..., None]).to(dout.dtype)
        grads = torch.autograd.grad((own_out, own_lse), leaves, (douts, dlse))
    dq, dk, dv = (_unflattened(grad, x.shape).contiguous() for grad, x in zip(grads, (q, k, v), strict=True))
    return dq, dk, dv


def _padded_length(tokens: int) -> int:
    """Round up to full blocks, and to at least two, because the compiler treats a size of 1 as a constant."""
    return max(2, -(-tokens // _BLOCK)) * _BLOCK


def _leaves(*tensors: Tensor) -> list[Tensor]:
    """Copy each tensor into an autograd leaf that is one padded sequence, of shape [token, head, head_dim]."""
    leaves = []
    for x in tensors:
        batch, length, heads, head_dim = x.shape
        leaf = x.new_zeros(_padded_length(batch * length), heads, max(head_dim, _MIN_HEAD_DIM))
        _unflattened(leaf, x.shape).copy_(x.detach())
        leaves.append(leaf.requires_grad_())
    return leaves


def _unflattened(flat: Tensor, shape: torch.Size) -> Tensor:
    return flat[: shape[:2].numel(), :, : shape[3]].unflatten(0, shape[:2])


def _attend(
    leaves: list[Tensor], q: Tensor, k: Tensor, v: Tensor, seed: Tensor, documents: Documents, scoring: ScoreOptions
) -> tuple[Tensor, Tensor]:
    """Return the output and the lse, both differentiable. The lse of a query that sees no key is -inf."""
    first, last, real = _visible_keys(q.shape[1], k.shape[1], documents, scoring)
    blocks = _block_lists(first, last, real)
    for tensor in (*leaves, first, last, real):
        compiler_compat.mark_dynamic(tensor, 0)
    for tensor in blocks:
        compiler_compat.mark_dynamic(tensor, *range(2, tensor.ndim))
    out, lse = _compiled()(*leaves, first, last, real, blocks, seed, scoring.scale, scoring.softcap, scoring.dropout)
    tokens = q.shape[:2]
    return _unflattened(out, q.shape[:-1] + v.shape[-1:]), lse[: tokens.numel()].unflatten(0, tokens)


def _visible_keys(
    queries: int, keys: int, documents: Documents, scoring: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each query's first and last visible key, and which keys are real, all in the flattened batch.

    The queries that pad the last block see what the last real query sees.
    """
    ids = documents.ids[:, :keys].contiguous()
    batch = len(ids)
    device = ids.device
    own_keys = (
        torch.arange(keys - queries, keys, device=device) if documents.token_slots is None else documents.token_slots
    )
    last = own_keys.expand(batch, queries)
    first = torch.searchsorted(ids, ids.gather(1, last))  # This is the start of the query's document.
    if scoring.window:
        first = torch.maximum(first, last - int(scoring.window) + 1)
    sequence_starts = torch.arange(0, batch * keys, keys, device=device)[:, None]
    source = torch.arange(_padded_length(batch * queries), device=device).clamp_(max=batch * queries - 1)
    first, last = ((x + sequence_starts).flatten()[source].int() for x in (first, last))
    real = torch.ones_like(ids, dtype=torch.bool) if documents.real is None else documents.real[:, :keys]
    return first, last, F.pad(real.flatten(), (0, _padded_length(batch * keys) - batch * keys))


def _block_lists(first: Tensor, last: Tensor, real: Tensor) -> list[Tensor]:
    """Return the eight tensors of a `BlockMask`, in the order of its constructor.

    For each block of queries, they hold the number and the indices of the key blocks that it sees in part, and then of
    those that it sees in full. The other four hold the same for each block of keys.
    """
    first = first.view(-1, _BLOCK)
    last = last.view(-1, _BLOCK)
    starts = torch.arange(0, len(real), _BLOCK, device=real.device)
    ends = starts + _BLOCK - 1
    some = (first.amin(1, keepdim=True) <= ends) & (last.amax(1, keepdim=True) >= starts)
    full = (first.amax(1, keepdim=True) <= starts) & (last.amin(1, keepdim=True) >= ends) & real.view(-1, _BLOCK).all(1)
    partial = some & ~full
    lists = []
    for seen in (partial, full, partial.t(), full.t()):
        seen = seen.to(torch.int32, memory_format=torch.contiguous_format)[None, None]
        lists += [seen.sum(-1, dtype=torch.int32), seen.argsort(dim=-1, descending=True, stable=True).int()]
    return lists


@cache
def _compiled() -> Callable[..., Any]:
    return compiler_compat.compiled_with_constants(_flex)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    last: Tensor,
    real: Tensor,
    blocks: list[Tensor],
    seed: Tensor,
    scale: float,
    softcap: float,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query]) & real[key]

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap) if softcap else score

    def dropped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        counter = seed[0] + (head.long() << 48) + (query.long() << 24) + key
        return torch.where(tiles.survives_dropout(counter, dropout), capped(score, batch, head, query, key), -torch.inf)

    mask = BlockMask((len(q), len(k)), *blocks, (_BLOCK, _BLOCK), visible)  # type: ignore[call-arg,arg-type]
    options: Any = _WIDE_TILES if max(q.shape[-1], v.shape[-1]) > 256 else None
    operands = [x.transpose(0, 1)[None] for x in (q, k, v)]

    def run(scores: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        attend: Any = flex_attention
        out, aux = attend(*operands, scores, mask, scale, True, kernel_options=options, return_aux=AuxRequest(lse=True))
        return out[0].transpose(0, 1), aux.lse[0].t()

    out, lse = run(capped)
    if dropout:
        # Flex attention has no dropout. So take a softmax over only the kept keys, and scale it by their share of the
        # softmax over all keys.
        kept_out, kept_lse = run(dropped)
        share = (kept_lse - lse.nan_to_num(neginf=0.0)).exp() / (1 - dropout)
        # Inductor can't compile the backward of a call whose output is unused.
        out = (kept_out * share[..., None]).to(q.dtype) + 0 * out
    return out, lse

"""Causal attention within documents, as an op that is opaque to the compiler and has its own backward.

Tensors are [batch, sequence, head, head_dim]. Keys and values may have fewer heads than the queries. Under context
parallelism they may also be longer. The keys are then the first tokens of `documents`, and the queries are the last of
those tokens. Only where images see later tokens may `later_keys` more keys follow the last query.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradloom.attention import cpu, cudnn, flash, flex, tiles
from gradloom.attention.checks import Case, check_kernel
from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.images import WithImages
from gradloom.attention.prefixes import WithPrefixes
from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError
from gradloom.core.handles import new_handle

_TILE_BYTES = 128 << 20
"""Backward takes queries of at least this size at a time, which is enough to fill a GPU."""


def kernel_for(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> ModuleType:
    """Return the module of the fastest kernel that computes this attention exactly."""
    if documents.selected is not None:
        return tiles
    order = (flash, cudnn, flex) if flash.uses_flash4(q, v, documents, scoring) else (cudnn, flash, flex, cpu)
    return next((kernel for kernel in order if kernel.serves(q, v, documents, scoring)), tiles)


def kernel_name(q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions) -> str:
    kernel = kernel_for(q, v, documents, scoring)
    if kernel is flash:
        return "FlashAttention 4" if flash.uses_flash4(q, v, documents, scoring) else "FlashAttention 2"
    return {cudnn: "cuDNN", flex: "flex attention", cpu: "torch's CPU kernel", tiles: "plain PyTorch"}[kernel]


def check_attention(device: torch.device, dtype: torch.dtype, case: Case) -> tuple[str, str | None]:
    """Check the kernel that would run this case. Return its name, and what is wrong with its results, if anything."""
    q, _, v, _ = case.tensors(device, dtype)
    arguments = q, v, case.documents(device), case.scores()
    return kernel_name(*arguments), check_kernel(WithPrefixes(kernel_for(*arguments)), device, dtype, case)


def _runner(
    q: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions, later_keys: int
) -> WithImages | WithPrefixes:
    if documents.sees_next is not None:
        return WithImages(kernel_for, later_keys)
    return WithPrefixes(kernel_for(q, v, documents, scoring))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    documents: Documents,
    scoring: ScoreOptions,
    later_keys: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the lse and dropout's seed. A query that sees no key gets an output of 0 and an lse of
    +inf."""
    run = _runner(q, v, documents, scoring, later_keys).forward
    with torch.autocast(q.device.type, enabled=False):
        out, lse, seed = run(q, k, v, documents, scoring)
    if sinks is not None:
        # An attention sink is one more key, whose value is zero. Given this output and lse, the kernels' backward is
        # right without knowing of it.
        out.mul_((lse - sinks).sigmoid_()[..., None])
        lse = torch.logaddexp(lse, sinks.to(lse.dtype))
    return out, lse, seed


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    documents: Documents,
    scoring: ScoreOptions,
    later_keys: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the sinks. The last has the dtype of `lse`, and is empty without sinks."""
    run = _runner(q, v, documents, scoring, later_keys).backward
    with torch.autocast(q.device.type, enabled=False):
        count = 1 if scoring.dropout else _head_tiles(q, k)
        if count == 1:
            dq, dk, dv = run(dout, q, k, v, out, lse, seed, documents, scoring)
        else:
            dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
            for tile in zip(*(x.chunk(count, dim=2) for x in (dq, dk, dv, dout, q, k, v, out, lse)), strict=True):
                grads = run(*[x.contiguous() for x in tile[3:]], seed, documents, scoring)  # type: ignore[call-arg]
                for target, grad in zip(tile[:3], grads, strict=True):
                    target.copy_(grad)
    if sinks is None:
        return dq, dk, dv, lse.new_empty(0)
    sink_weights = (sinks - lse).exp_()
    dsinks = -(sink_weights * (dout.to(lse.dtype) * out).sum(-1)).sum((0, 1))
    return dq, dk, dv, dsinks


def _head_tiles(q: Tensor, k: Tensor) -> int:
    """Return into how many groups of heads to divide backward, whose kernels need four times the queries' memory.

    Each group is copied, so fewer than four would save nothing.
    """
    key_heads = k.shape[2]
    count = max((n for n in range(1, key_heads + 1) if key_heads % n == 0 and q.nbytes >= n * _TILE_BYTES), default=1)
    return count if count >= 4 else 1


@compiler_compat.opaque_op("document_attention", random=True)
def document_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: list[Tensor], scoring: list[float]
) -> tuple[Tensor, Tensor, Tensor]:
    """`scoring` holds the fields of `ScoreOptions`. Selective recompute reads it by that name, to find dropout."""
    return forward(q, k, v, sinks, Documents.from_tensors(documents), ScoreOptions(*scoring))


@torch.library.register_fake(document_attention)
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*q.shape[:-1], v.shape[-1]), lse, q.new_empty(2, dtype=torch.int64)


@compiler_compat.opaque_op("document_attention_backward")
def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    documents: list[Tensor],
    scoring: list[float],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return backward(dout, q, k, v, sinks, out, lse, seed, Documents.from_tensors(documents), ScoreOptions(*scoring))


@torch.library.register_fake(_backward)
def _(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, *_: Any) -> Any:
    return *(x.new_empty(x.shape) for x in (q, k, v)), lse.new_empty(0 if sinks is None else sinks.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: list[Tensor], scoring: list[float]
    ) -> Tensor:
        out, lse, seed = document_attention(q, k, v, sinks, documents, scoring)
        ctx.save_for_backward(q, k, v, sinks, out, lse, seed, *documents)
        ctx.scoring = scoring
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        q, k, v, sinks, out, lse, seed, *documents = ctx.saved_tensors
        dq, dk, dv, dsinks = _backward(dout, q, k, v, sinks, out, lse, seed, documents, ctx.scoring)
        return dq, dk, dv, None if sinks is None else dsinks.to(sinks.dtype), None, None


def refuse_double_backward() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise GradloomError(
            "gradloom's attention and recurrences have no second derivative. Pass chunked=False to causal_lm_loss, and "
            "use cp=1. For a direct call of the model, give it attn_implementation='eager'."
        )


class Route:
    """How a layer that mixes tokens reaches all of them. Here they are all on this rank, and in order.

    Context parallelism subclasses it to reach other ranks. Tokens lie along dimension 1, and heads along dimension 2.
    """

    size = 1
    rank = 0

    def __init__(self) -> None:
        self.handle = new_handle(self)

    def all_tokens(self, shard: Tensor) -> Tensor:
        """Return full sequences. Their gradient is partial, and backward sums it."""
        return shard

    def own_tokens(self, full: Tensor) -> Tensor:
        return full

    def to_heads(self, tensors: list[Tensor]) -> list[Tensor]:
        """Exchange all heads of this rank's tokens for all tokens of its heads. Autograd doesn't follow this."""
        return tensors

    def to_tokens(self, tensors: list[Tensor]) -> list[Tensor]:
        """Undo `to_heads`."""
        return tensors

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, scoring: ScoreOptions
    ) -> Tensor:
        return _Attention.apply(q, k, v, sinks, documents.tensors, [float(value) for value in scoring])


LOCAL = Route()

"""Causal attention within documents, as an opaque op with its own backward.

Tensors are [batch, sequence, head, width]. Keys and values may have fewer heads than the queries. They may also be
longer: the queries are then the last of their tokens, which are the first of `documents`.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradloom.attention import cudnn, flash, flex, tiles
from gradloom.attention.checks import Case, check_kernel
from gradloom.attention.documents import Documents, Scores
from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError


def kernel_for(q: Tensor, v: Tensor, documents: Documents, how: Scores) -> ModuleType:
    """The fastest kernel that computes this attention exactly."""
    order = (flash, cudnn, flex) if flash.uses_flash4(q, v, documents, how) else (cudnn, flash, flex)
    return next((kernel for kernel in order if kernel.serves(q, v, documents, how)), tiles)


def kernel_name(q: Tensor, v: Tensor, documents: Documents, how: Scores) -> str:
    kernel = kernel_for(q, v, documents, how)
    if kernel is flash:
        return "FlashAttention 4" if flash.uses_flash4(q, v, documents, how) else "FlashAttention 2"
    return {cudnn: "cuDNN", flex: "flex attention", tiles: "plain PyTorch"}[kernel]


def check_attention(device: torch.device, dtype: torch.dtype, case: Case) -> tuple[str, str | None]:
    """The name of the kernel that serves this case, and what is wrong with its results, if anything."""
    q, _, v, _ = case.tensors(device, dtype)
    arguments = q, v, case.documents(device), case.scores()
    return kernel_name(*arguments), check_kernel(kernel_for(*arguments), device, dtype, case)


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, how: Scores
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each query's log-sum-exp, and dropout's seed. A query that sees no key has 0 and +inf."""
    with torch.autocast(q.device.type, enabled=False):
        out, lse, seed = kernel_for(q, v, documents, how).forward(q, k, v, documents, how)
    if sinks is not None:
        # A sink is one more key, whose value is zero. Given the merged results, the kernels' backward needn't know.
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
    how: Scores,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the sinks. The last has the dtype of `lse`, and is empty if there are none."""
    with torch.autocast(q.device.type, enabled=False):
        dq, dk, dv = kernel_for(q, v, documents, how).backward(dout, q, k, v, out, lse, seed, documents, how)
    if sinks is None:
        return dq, dk, dv, lse.new_empty(0)
    return dq, dk, dv, -((sinks - lse).exp_() * (dout.to(lse.dtype) * out).sum(-1)).sum((0, 1))


@compiler_compat.opaque_op("document_attention", random=True)
def document_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: list[Tensor], how: list[float]
) -> tuple[Tensor, Tensor, Tensor]:
    return forward(q, k, v, sinks, Documents(*documents), Scores(*how))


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
    how: list[float],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return backward(dout, q, k, v, sinks, out, lse, seed, Documents(*documents), Scores(*how))


@torch.library.register_fake(_backward)
def _(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, *_: Any) -> Any:
    return *(x.new_empty(x.shape) for x in (q, k, v)), lse.new_empty(0 if sinks is None else sinks.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: list[Tensor], how: list[float]
    ) -> Tensor:
        out, lse, seed = document_attention(q, k, v, sinks, documents, how)
        ctx.save_for_backward(q, k, v, sinks, out, lse, seed, *documents)
        ctx.how = how
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        q, k, v, sinks, out, lse, seed, *documents = ctx.saved_tensors
        dq, dk, dv, dsinks = _backward(dout, q, k, v, sinks, out, lse, seed, documents, ctx.how)
        return dq, dk, dv, None if sinks is None else dsinks.to(sinks.dtype), None, None


def refuse_double_backward() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise GradloomError(
            "gradloom's attention has no second derivative. Pass chunked=False to causal_lm_loss, and use cp=1."
        )


class Route:
    """How a layer's queries meet their keys. Here all are on this rank, in order."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, how: Scores
    ) -> Tensor:
        return _Attention.apply(q, k, v, sinks, documents.tensors, [float(value) for value in how])


LOCAL = Route()

"""The head's GEMM and the cross-entropy, a chunk of tokens at a time.

Forward computes each chunk's logits, turns them into their gradient in place, and at once uses that for the gradients
of the hidden state and of the head. Backward only scales those by the loss's own gradient, so the logits are never
whole and never computed twice. The price is an fp32 gradient of the head between forward and backward. Where
that gradient is reduced in every micro-batch, it is computed in the very buffer from which it will be sent.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gradloom.comm.group import Group
from gradloom.grads.ledger import gradient_sink, matmul_into
from gradloom.kernels.cross_entropy import REFERENCE, CrossEntropy, LogitTransform
from gradloom.tensor_parallel.graph_check import takes_sharded_weights

_ROW_ALIGNMENT = 64  # GEMMs are slow on rows of odd length, such as GPT-2's 50,257


@dataclass(frozen=True, kw_only=True)
class ChunkedHead:
    """A linear head, and how to compute its loss."""

    module: nn.Linear
    dtype: torch.dtype
    """The GEMMs' dtype, which differs from the weight's under autocast."""
    rows: slice
    """The local rows of the weight that are not padding."""
    first_token: int = 0
    group: Group | None = None
    """The ranks among which the vocabulary is split."""
    kernel: CrossEntropy = REFERENCE
    chunk_tokens: int | None = None

    def losses(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the tokens' losses, and each one's own loss (no gradient; zero where ignored)."""
        weight, bias = self.module.weight, self.module.bias
        return _ChunkedLoss.apply(hidden, weight, bias, targets, weights, transform, self, torch.is_grad_enabled())

    def chunk_size(self, tokens: int, device: torch.device, share: int = 1) -> int:
        """Equal chunks, of the same size on all tensor-parallel ranks. `share` divides a GPU's default."""
        limit = self.chunk_tokens
        if limit is None:
            # Each chunk reads and writes the head's whole gradient, so chunks are large. Eager code has fp32 copies.
            elements = 2**25 if device.type == "cpu" else (2**28 if self.kernel is REFERENCE else 2**29) // share
            limit = max(elements // self.module.weight.shape[0], 128)
        chunks = -(-tokens // limit)
        return -(-tokens // chunks)

    def logits(
        self, hidden: Tensor, matrix: Tensor, bias: Tensor | None, share: int = 1
    ) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's place and logits, all in one buffer. `matrix` is the weight's `rows`, in `dtype`."""
        size, columns = self.chunk_size(len(hidden), hidden.device, share), len(matrix)
        offsets = None if bias is None else bias[self.rows].to(self.dtype)
        buffer = hidden.new_empty(size, columns + -columns % _ROW_ALIGNMENT)
        for start in range(0, len(hidden), size):
            x = hidden[start : start + size]
            logits = buffer[: len(x), :columns]
            if offsets is None:
                torch.mm(x, matrix.t(), out=logits)
            else:
                torch.addmm(offsets, x, matrix.t(), out=logits)
            yield slice(start, start + size), logits

    def statistics(self, logits: Tensor, targets: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp over the whole vocabulary, and its target's logit."""
        if logits.shape[1]:
            mine = self.kernel.statistics(logits, targets, transform)
        else:
            mine = logits.new_zeros(2, len(logits), dtype=torch.promote_types(self.dtype, torch.float32))
            mine[0].fill_(-torch.inf)
        if self.group is None:
            return mine[0], mine[1]
        # One small gather does the work of a max and two sums, and leaves equal bits on every rank.
        everyone = mine.new_empty(self.group.size, *mine.shape)
        self.group.all_gather(everyone.view(-1), mine.view(-1), "the loss's statistics").wait()
        return torch.logsumexp(everyone[:, 0], dim=0), everyone[:, 1].sum(dim=0)

    def zero_padding(self, gradient: Tensor) -> None:
        if self.rows.stop - self.rows.start < len(gradient):
            gradient[: self.rows.start].zero_()
            gradient[self.rows.stop :].zero_()


@takes_sharded_weights
class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        transform: LogitTransform,
        head: ChunkedHead,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        needs = [training and needed for needed in ctx.needs_input_grad[:3]]
        with torch.autocast(hidden.device.type, enabled=False):
            losses, *gradients = _sweep(head, hidden.to(head.dtype), weight, bias, targets, weights, transform, needs)
        ctx.save_for_backward(*gradients)
        ctx.sinks = [gradient_sink(param) if param is not None else None for param in (weight, bias)]
        ctx.group = head.group
        ctx.mark_non_differentiable(losses)
        return (losses * weights).sum(), losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, *head_grads = ctx.saved_tensors
        sent = None
        if hidden_grad is not None:
            hidden_grad = hidden_grad * scale
            if ctx.group is not None:
                sent = ctx.group.all_reduce(hidden_grad, "the gradient of the head's input")
        returned: list[Tensor | None] = []
        for sink, grad in zip(ctx.sinks, head_grads, strict=True):
            if grad is not None and sink.open:
                sink.add_borrowed(grad, scale)
                grad = None
            returned.append(None if grad is None else grad * scale)
        if sent is not None:
            sent.wait()
        return hidden_grad, *returned, None, None, None, None, None


def _sweep(
    head: ChunkedHead,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    transform: LogitTransform,
    needs: list[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each token's loss, and the gradients of the hidden state, the weight and the bias where they are needed."""
    precise, rows = weights.dtype, head.rows
    matrix = weight[rows].to(head.dtype)
    hidden_grad = hidden.new_empty(hidden.shape) if needs[0] else None
    weight_grad = _head_gradient(weight, precise) if needs[1] else None
    bias_grad = hidden.new_zeros(weight.shape[0], dtype=precise) if needs[2] else None
    if weight_grad is not None:
        head.zero_padding(weight_grad)

    local_targets, losses = targets - head.first_token, []
    for chunk, logits in head.logits(hidden, matrix, bias):
        losses.append(_cross_entropy_(head, logits, local_targets[chunk], transform, weights[chunk], any(needs)))
        if hidden_grad is not None:
            torch.mm(logits, matrix, out=hidden_grad[chunk])
        if weight_grad is not None:
            matmul_into(weight_grad[rows], chunk.start == 0, logits.t(), hidden[chunk])
        if bias_grad is not None:
            bias_grad[rows] += logits.sum(dim=0, dtype=precise)
    return torch.cat(losses).masked_fill_(targets < 0, 0), hidden_grad, weight_grad, bias_grad


def _head_gradient(weight: Tensor, dtype: torch.dtype) -> Tensor:
    borrowed = gradient_sink(weight).borrow()
    return borrowed if borrowed is not None and borrowed.dtype == dtype else weight.new_empty(weight.shape, dtype=dtype)


def _cross_entropy_(
    head: ChunkedHead, logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor, training: bool
) -> Tensor:
    """The chunk's losses. In training, `logits` become their gradient."""
    if training and head.group is None:
        found = head.kernel.both_(logits, targets, transform, weights)
        return found[0] - found[1]
    log_sum, picked = head.statistics(logits, targets, transform)
    if training and logits.shape[1]:
        head.kernel.gradient_(logits, targets, transform, weights, log_sum)
    return log_sum - picked

"""The LM head's GEMM fused with the cross-entropy, a chunk of tokens at a time.

For each chunk, forward computes the logits, overwrites them with their own gradient, and at once runs the dgrad and
wgrad GEMMs. Backward only scales the results by the loss's gradient. So the full logits never exist, and none are
computed twice.

The price is an fp32 gradient of the head that lives from forward to backward. If that gradient is reduce-scattered in
every micro-batch, it is computed directly in the reduce-scatter's input buffer.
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

_ROW_ALIGNMENT = 64  # GEMMs are slow on rows of odd length, such as GPT-2's 50,257.


@dataclass(frozen=True, kw_only=True)
class ChunkedHead:
    """A linear LM head, and the settings for computing its loss in chunks."""

    module: nn.Linear
    dtype: torch.dtype
    """The GEMMs' dtype, which differs from the weight's under autocast."""
    rows: slice
    """The local rows of the weight that are not padding."""
    first_token: int = 0
    """The token id of the first of those rows."""
    group: Group | None = None
    """The tensor-parallel group, if the vocabulary is sharded."""
    kernel: CrossEntropy = REFERENCE
    chunk_tokens: int | None = None

    def losses(
        self, hidden: Tensor, targets: Tensor, token_weights: Tensor, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the tokens' losses, and each token's loss, which has no gradient and is 0 if
        ignored."""
        weight = self.module.weight
        bias = self.module.bias
        return _ChunkedLoss.apply(
            hidden, weight, bias, targets, token_weights, transform, self, torch.is_grad_enabled()
        )

    def chunk_size(self, tokens: int, device: torch.device, divisor: int = 1) -> int:
        """Return a size that splits `tokens` evenly, the same on all `tp` ranks. `divisor` shrinks a GPU's default."""
        limit = self.chunk_tokens
        if limit is None:
            # Each chunk reads and writes the head's full gradient, so chunks are large.
            if device.type == "cpu":
                max_logits = 2**25
            elif self.kernel is REFERENCE:  # Eager code makes fp32 copies of the chunk.
                max_logits = 2**28 // divisor
            else:
                max_logits = 2**29 // divisor
            limit = max(max_logits // self.module.weight.shape[0], 128)
        chunks = -(-tokens // limit)
        return -(-tokens // chunks)

    def logits(
        self, hidden: Tensor, matrix: Tensor, bias: Tensor | None, divisor: int = 1
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's slice of the tokens and its logits, reusing one buffer. `matrix` is `weight[rows]` in
        `dtype`."""
        size = self.chunk_size(len(hidden), hidden.device, divisor)
        columns = len(matrix)
        local_bias = None if bias is None else bias[self.rows].to(self.dtype)
        buffer = hidden.new_empty(size, columns + -columns % _ROW_ALIGNMENT)
        for start in range(0, len(hidden), size):
            x = hidden[start : start + size]
            logits = buffer[: len(x), :columns]
            if local_bias is None:
                torch.mm(x, matrix.t(), out=logits)
            else:
                torch.addmm(local_bias, x, matrix.t(), out=logits)
            yield slice(start, start + size), logits

    def statistics(self, logits: Tensor, targets: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
        """Return each token's log-sum-exp over the full vocabulary, and its target's logit."""
        if logits.shape[1]:
            local = self.kernel.statistics(logits, targets, transform)
        else:  # This rank's shard of the vocabulary is all padding.
            local = logits.new_zeros(2, len(logits), dtype=torch.promote_types(self.dtype, torch.float32))
            local[0].fill_(-torch.inf)
        if self.group is None:
            return local[0], local[1]
        # One small all-gather replaces three all-reduces (a max and two sums), and is bit-equal on all ranks.
        gathered = local.new_empty(self.group.size, *local.shape)
        self.group.all_gather(gathered.view(-1), local.view(-1), "the loss's statistics").wait()
        return torch.logsumexp(gathered[:, 0], dim=0), gathered[:, 1].sum(dim=0)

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
        token_weights: Tensor,
        transform: LogitTransform,
        head: ChunkedHead,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        needs = [training and needed for needed in ctx.needs_input_grad[:3]]
        with torch.autocast(hidden.device.type, enabled=False):
            losses, *gradients = _losses_and_gradients(
                head, hidden.to(head.dtype), weight, bias, targets, token_weights, transform, needs
            )
        ctx.save_for_backward(*gradients)
        # A sink is the engine's gradient buffer for a parameter. While it is open, autograd gets None in its place.
        ctx.sinks = [gradient_sink(param) if param is not None else None for param in (weight, bias)]
        ctx.group = head.group
        ctx.mark_non_differentiable(losses)
        return (losses * token_weights).sum(), losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, *head_grads = ctx.saved_tensors
        all_reduce_handle = None
        if hidden_grad is not None:
            hidden_grad = hidden_grad * scale
            if ctx.group is not None:
                all_reduce_handle = ctx.group.all_reduce(hidden_grad, "the gradient of the head's input")
        returned: list[Tensor | None] = []
        for sink, grad in zip(ctx.sinks, head_grads, strict=True):
            if grad is not None and sink.open:
                sink.add_borrowed(grad, scale)
                grad = None
            returned.append(None if grad is None else grad * scale)
        if all_reduce_handle is not None:
            all_reduce_handle.wait()
        return hidden_grad, *returned, None, None, None, None, None


def _losses_and_gradients(
    head: ChunkedHead,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    token_weights: Tensor,
    transform: LogitTransform,
    needs: list[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Return each token's loss, and those gradients of the hidden state, weight and bias that `needs` asks for."""
    sum_dtype = token_weights.dtype
    rows = head.rows
    matrix = weight[rows].to(head.dtype)
    hidden_grad = hidden.new_empty(hidden.shape) if needs[0] else None
    weight_grad = _head_gradient(weight, sum_dtype) if needs[1] else None
    bias_grad = hidden.new_zeros(weight.shape[0], dtype=sum_dtype) if needs[2] else None
    if weight_grad is not None:
        head.zero_padding(weight_grad)

    local_targets = targets - head.first_token
    losses = []
    for chunk, logits in head.logits(hidden, matrix, bias):
        losses.append(_cross_entropy_(head, logits, local_targets[chunk], transform, token_weights[chunk], any(needs)))
        # From here on, `logits` holds its own gradient.
        if hidden_grad is not None:
            torch.mm(logits, matrix, out=hidden_grad[chunk])
        if weight_grad is not None:
            matmul_into(weight_grad[rows], chunk.start == 0, logits.t(), hidden[chunk])
        if bias_grad is not None:
            bias_grad[rows] += logits.sum(dim=0, dtype=sum_dtype)
    return torch.cat(losses).masked_fill_(targets < 0, 0), hidden_grad, weight_grad, bias_grad


def _head_gradient(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a buffer for the weight's gradient: the engine's own if it can lend one, and else a new one."""
    borrowed = gradient_sink(weight).borrow()
    return borrowed if borrowed is not None and borrowed.dtype == dtype else weight.new_empty(weight.shape, dtype=dtype)


def _cross_entropy_(
    head: ChunkedHead, logits: Tensor, targets: Tensor, transform: LogitTransform, token_weights: Tensor, training: bool
) -> Tensor:
    """Return the chunk's losses. In training, also overwrite `logits` with their gradient."""
    if training and head.group is None:
        statistics = head.kernel.both_(logits, targets, transform, token_weights)
        return statistics[0] - statistics[1]
    lse, target_logits = head.statistics(logits, targets, transform)
    if training and logits.shape[1]:
        head.kernel.gradient_(logits, targets, transform, token_weights, lse)
    return lse - target_logits

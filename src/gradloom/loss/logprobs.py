"""Each token's log-probability, without ever holding all of the logits.

Unlike a summed loss, these get a different gradient for each token, which is known only in backward. So forward keeps
just each row's log-sum-exp, and backward computes each chunk's logits again and adds its part of the head's gradient
straight into the engine's buffer.
"""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from gradloom.context_parallel.ends import Share
from gradloom.core.errors import GradloomError, UsageError
from gradloom.grads.ledger import gradient_sink, matmul_into
from gradloom.kernels.cross_entropy import LogitTransform
from gradloom.loss.batch import IGNORED, ahead
from gradloom.loss.call import model_arguments, output_logits, read_tokens
from gradloom.loss.chunks import ChunkedHead
from gradloom.loss.deferred import DeferredLogits, real
from gradloom.loss.head import check_labels, chunked_head, deferring
from gradloom.loss.masks import attending, can_keep_output_sharded
from gradloom.loss.skipped import count_scored, scored_rows
from gradloom.model.layers import language_model, output_head
from gradloom.tensor_parallel.graph_check import takes_sharded_weights

# Chunks are a quarter the size of the summed loss's, since post-training also holds a reference model.
_CHUNK_DIVISOR = 4


def token_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0, chunk_tokens: int | None = None
) -> Tensor:
    """Return a [batch, sequence] tensor in fp32, whose entry t is the log-probability of label t given the tokens
    before it.

    It is 0 at position 0 and wherever nothing is scored. The logits are divided by `temperature` first. `batch` and
    `chunk_tokens` are as for `causal_lm_loss`.
    """
    if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
        raise UsageError(f"temperature must be a positive number, not {temperature!r}.")
    lm = language_model(model)
    tokens = read_tokens(model, batch)
    head = chunked_head(model, output_head(lm), chunk_tokens)
    targets = ahead(tokens.labels, 1, IGNORED)
    share = Share()

    def finish(output: Any) -> Tensor:
        logits, mine = output_logits(output), share.own(targets, IGNORED)
        if logits.shape[:-1] != mine.shape or share.length not in (0, targets.shape[1]):
            raise GradloomError(
                f"{type(lm).__name__} gave logits of shape {tuple(logits.shape)} for tokens of shape "
                f"{tuple(targets.shape)}. token_logprobs needs one row of logits for each token."
            )
        logprobs = _score(logits, mine.flatten(), head, temperature, count_scored(tokens, share))
        return F.pad(share.gather(logprobs.view(mine.shape))[:, :-1], (1, 0))

    kept = share if can_keep_output_sharded(model, lm) else None
    with attending(model, lm, tokens, kept), deferring(model, head, finish) if head else nullcontext():
        output = model(tokens.input_ids, **model_arguments(lm, tokens))
    if head and output is not None:
        return output  # `deferring` has already passed the model's output through `finish`.
    return finish(output)


def _score(logits: Tensor, targets: Tensor, head: ChunkedHead | None, temperature: float, scored: int | None) -> Tensor:
    if head is None or not isinstance(logits, DeferredLogits) or logits.call.values:
        scaled = LogitTransform(1 / temperature)(real(logits))
        return -F.cross_entropy(scaled.flatten(0, -2), targets, ignore_index=IGNORED, reduction="none")
    check_labels(targets, head)
    scale, cap = logits.transform
    transform = LogitTransform(scale / temperature) if cap is None else LogitTransform(scale, cap / temperature)
    hidden = logits.call.hidden.flatten(0, -2).to(head.dtype)
    weight, bias = head.module.weight, head.module.bias
    with torch.autocast(hidden.device.type, enabled=False):
        if (rows := scored_rows(targets, scored)) is None:
            return _LogProbs.apply(hidden, weight, bias, targets, transform, head)
        logprobs = _LogProbs.apply(hidden.index_select(0, rows), weight, bias, targets[rows], transform, head)
        return logprobs.new_zeros(len(targets)).index_copy(0, rows, logprobs)


@takes_sharded_weights
class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        head: ChunkedHead,
    ) -> Tensor:
        local_targets = targets - head.first_token
        chunks = head.logits(hidden, weight[head.rows].to(head.dtype), bias, _CHUNK_DIVISOR)
        statistics = [head.statistics(logits, local_targets[chunk], transform) for chunk, logits in chunks]
        lse, target_logits = (torch.cat(parts) for parts in zip(*statistics, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, lse)
        ctx.head = head
        ctx.transform = transform
        ctx.sink = gradient_sink(weight)
        return (target_logits - lse).masked_fill_(targets < 0, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, lse = ctx.saved_tensors
        head = ctx.head
        needs_hidden_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3]
        token_weights = (-grad).masked_fill_(targets < 0, 0)  # A log-probability is the negative of the cross-entropy.
        local_targets = targets - head.first_token
        matrix = weight[head.rows].to(head.dtype)
        hidden_grad = hidden.new_empty(hidden.shape) if needs_hidden_grad else None
        bias_grad = grad.new_zeros(bias.shape) if needs_bias_grad else None
        fused = needs_weight_grad and ctx.sink.open
        if fused:  # The wgrad GEMMs write straight into the engine's gradient buffer.
            weight_grad, overwrite = ctx.sink.claim()
        else:
            weight_grad = grad.new_empty(weight.shape) if needs_weight_grad else None
            overwrite = True
        if weight_grad is not None and overwrite:
            head.zero_padding(weight_grad)
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk, logits in head.logits(hidden, matrix, bias, _CHUNK_DIVISOR):
                if logits.shape[1]:
                    head.kernel.gradient_(logits, local_targets[chunk], ctx.transform, token_weights[chunk], lse[chunk])
                if hidden_grad is not None:
                    torch.mm(logits, matrix, out=hidden_grad[chunk])
                if weight_grad is not None:
                    matmul_into(weight_grad[head.rows], overwrite and chunk.start == 0, logits.t(), hidden[chunk])
                if bias_grad is not None:
                    bias_grad[head.rows] += logits.sum(dim=0, dtype=grad.dtype)
        if hidden_grad is not None and head.group is not None:
            hidden_grad = hidden_grad.to(grad.dtype)
            head.group.all_reduce(hidden_grad, "the gradient of the head's input").wait()
        return hidden_grad, None if fused else weight_grad, bias_grad, None, None, None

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
from gradloom.loss.routing import replaying
from gradloom.loss.skipped import count_scored, scored_rows
from gradloom.model.layers import language_model, output_head
from gradloom.tensor_parallel.graph_check import takes_sharded_weights

# Chunks are a quarter the size of the summed loss's, since post-training also holds a reference model.
_CHUNK_DIVISOR = 4


def token_logprobs(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    temperature: float = 1.0,
    chunk_tokens: int | None = None,
    entropies: bool = False,
) -> Any:
    """Return a [batch, sequence] tensor in fp32, whose entry t is the log-probability of label t given the tokens
    before it.

    It is 0 at position 0 and wherever nothing is scored. The logits are divided by `temperature` first. `batch` and
    `chunk_tokens` are as for `causal_lm_loss`. With `entropies`, the result is a pair, whose second tensor has the
    entropy of the distribution from which each scored label is predicted.
    """
    if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
        raise UsageError(f"temperature must be a positive number, not {temperature!r}.")
    lm = language_model(model)
    tokens = read_tokens(model, batch)
    head = chunked_head(model, output_head(lm), chunk_tokens)
    targets = ahead(tokens.labels, 1, IGNORED)
    share = Share()

    def finish(output: Any) -> Any:
        logits, mine = output_logits(output), share.own(targets, IGNORED)
        if logits.shape[:-1] != mine.shape or share.length not in (0, targets.shape[1]):
            raise GradloomError(
                f"{type(lm).__name__} gave logits of shape {tuple(logits.shape)} for tokens of shape "
                f"{tuple(targets.shape)}. token_logprobs needs one row of logits for each token."
            )
        scores = _score(logits, mine.flatten(), head, temperature, count_scored(tokens, share), entropies)
        shifted = tuple(F.pad(share.gather(score.view(mine.shape))[:, :-1], (1, 0)) for score in scores)
        return shifted if entropies else shifted[0]

    kept = share if can_keep_output_sharded(model, lm) else None
    with (
        replaying(model, tokens.routes),
        attending(model, lm, tokens, kept),
        deferring(model, head, finish) if head else nullcontext(),
    ):
        output = model(tokens.input_ids, **model_arguments(lm, tokens))
    if head and output is not None:
        return output  # `deferring` has already passed the model's output through `finish`.
    return finish(output)


def _score(
    logits: Tensor, targets: Tensor, head: ChunkedHead | None, temperature: float, scored: int | None, entropies: bool
) -> list[Tensor]:
    """Return the flat log-probabilities, and then the entropies if they are asked for."""
    if head is None or not isinstance(logits, DeferredLogits) or logits.call.values:
        scaled = LogitTransform(1 / temperature)(real(logits)).flatten(0, -2)
        scores = [-F.cross_entropy(scaled, targets, ignore_index=IGNORED, reduction="none")]
        if entropies:
            logs = scaled.log_softmax(1).clamp(min=torch.finfo(scaled.dtype).min)
            scores.append(-(logs.exp() * logs).sum(1).masked_fill(targets == IGNORED, 0))
        return scores
    check_labels(targets, head)
    scale, cap = logits.transform
    transform = LogitTransform(scale / temperature) if cap is None else LogitTransform(scale, cap / temperature)
    hidden = logits.call.hidden.flatten(0, -2).to(head.dtype)
    weight, bias = head.module.weight, head.module.bias
    with torch.autocast(hidden.device.type, enabled=False):
        if (rows := scored_rows(targets, scored)) is None:
            return list(_LogProbs.apply(hidden, weight, bias, targets, transform, head, entropies))
        scores = _LogProbs.apply(hidden.index_select(0, rows), weight, bias, targets[rows], transform, head, entropies)
        return [score.new_zeros(len(targets)).index_copy(0, rows, score) for score in scores]


def _entropy_terms(logits: Tensor, transform: LogitTransform, lse: Tensor) -> Tensor:
    """Return -sum(p log p) over this rank's part of the vocabulary."""
    return torch.special.entr((transform(logits) - lse[:, None]).exp_()).sum(1)


def _entropy_gradient(logits: Tensor, transform: LogitTransform, lse: Tensor, entropy: Tensor, grad: Tensor) -> Tensor:
    """The entropy H has the derivative -p (log p + H) in each transformed logit."""
    transformed = transform(logits)
    probabilities = (transformed - lse[:, None]).exp_()
    result = torch.special.entr(probabilities).addcmul_(probabilities, entropy[:, None], value=-1)
    result *= (grad * transform.scale)[:, None]
    return result if transform.cap is None else result.mul_(transform.cap - transformed.square() / transform.cap)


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
        entropies: bool,
    ) -> tuple[Tensor, ...]:
        local_targets = targets - head.first_token
        chunks = head.logits(hidden, weight[head.rows].to(head.dtype), bias, _CHUNK_DIVISOR)
        statistics = []
        for chunk, logits in chunks:
            lse, target_logits = head.statistics(logits, local_targets[chunk], transform)
            terms = [_entropy_terms(logits, transform, lse)] if entropies else []
            statistics.append((lse, target_logits, *terms))
        lse, target_logits, *entropy = (torch.cat(parts) for parts in zip(*statistics, strict=True))
        if entropies and head.group is not None:
            head.group.all_reduce(entropy[0], "the entropies").wait()
        ctx.save_for_backward(hidden, weight, bias, targets, lse, *entropy)
        ctx.set_materialize_grads(False)  # Entropies that are only logged then cost nothing in backward.
        ctx.head = head
        ctx.transform = transform
        ctx.sink = gradient_sink(weight)
        return tuple(score.masked_fill(targets < 0, 0) for score in (target_logits - lse, *entropy))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, entropy_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, lse, *entropy = ctx.saved_tensors
        grad = torch.zeros_like(lse) if grad is None else grad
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
                from_entropy = None
                if entropy_grad is not None:
                    scored_grad = entropy_grad[chunk].masked_fill(targets[chunk] < 0, 0)
                    from_entropy = _entropy_gradient(logits, ctx.transform, lse[chunk], entropy[0][chunk], scored_grad)
                if logits.shape[1]:
                    head.kernel.gradient_(logits, local_targets[chunk], ctx.transform, token_weights[chunk], lse[chunk])
                if from_entropy is not None:
                    logits.add_(from_entropy)
                if hidden_grad is not None:
                    torch.mm(logits, matrix, out=hidden_grad[chunk])
                if weight_grad is not None:
                    matmul_into(weight_grad[head.rows], overwrite and chunk.start == 0, logits.t(), hidden[chunk])
                if bias_grad is not None:
                    bias_grad[head.rows] += logits.sum(dim=0, dtype=grad.dtype)
        if hidden_grad is not None and head.group is not None:
            hidden_grad = hidden_grad.to(grad.dtype)
            head.group.all_reduce(hidden_grad, "the gradient of the head's input").wait()
        return hidden_grad, None if fused else weight_grad, bias_grad, None, None, None, None

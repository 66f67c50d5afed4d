"""The next-token loss of a causal language model, without ever holding all of its logits.

The model runs its own forward, hooks and all. For that one call its head returns deferred logits
(`deferred.py`), and transformers' `loss_function` is ours, which scores them in chunks (`chunks.py`).
Whatever the model then adds to the loss, such as a router's term, it adds itself.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention.probe import find_decoder
from gradloom.context_parallel.ends import Share
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.loss.batch import IGNORED, Tokens, ahead
from gradloom.loss.call import has_standard_loss, model_arguments, output_field, output_logits, read_tokens
from gradloom.loss.deferred import DeferredLogits, real
from gradloom.loss.head import chunked_head, chunked_losses, deferring, following, plain_loss
from gradloom.loss.masks import attending, can_score_shares
from gradloom.loss.mtp import BlockCall, find_mtp, last_block_call
from gradloom.loss.parts import calls_loss_function, is_traced, output_head
from gradloom.model.layers import language_model
from gradloom.model.patches import overridden

Metrics = dict[str, tuple[Tensor, Tensor]]


def causal_lm_loss(
    model: nn.Module, batch: Mapping[str, Any], *, chunked: bool = True, chunk_tokens: int | None = None
) -> tuple[Tensor, Tensor, Metrics]:
    """The summed loss of a micro-batch, its number of scored tokens, and its metrics as `{name: (sum, count)}`.

    `batch` has `input_ids`, and may have `labels` (unshifted, -100 ignored), `attention_mask` and `position_ids`.
    Positions that restart mark packed documents. A 0 in `loss_mask`, `completion_mask` or `assistant_masks`
    ignores that label. Other keys go to the model. A model's own auxiliary loss is included, weighted by the count,
    and the metrics are then `lm_loss` and `router_loss`. After `add_mtp` the depths are included too, with the metrics
    `lm_loss` and `mtp_1_loss` onwards. Otherwise there are no metrics.

    `chunked=False` uses the model's real logits and own attention. `chunk_tokens` limits the tokens whose logits exist
    at one time; by default that follows from the vocabulary and the device.
    """
    tokens = read_tokens(model, batch)
    call = _LossCall(model, tokens, chunked, chunk_tokens)
    loss = call.run()
    return loss, call.count, call.metrics


class _LossCall:
    """One forward of the model, with our stand-ins in place."""

    def __init__(self, model: nn.Module, tokens: Tokens, chunked: bool, chunk_tokens: int | None) -> None:
        self.model, self.tokens, self.plain, self.share = model, tokens, not chunked, Share()
        self.lm: Any = language_model(model)
        self.head = output_head(self.lm)
        self.chunked = chunked_head(model, self.head if chunked else None, chunk_tokens)
        self.mtp = find_mtp(self.lm)
        if self.mtp is not None and is_traced(model, find_decoder(self.lm)):
            raise UsageError(
                "Multi-token prediction doesn't work on a model that is compiled whole. Use parallelize(compile=True)."
            )
        self.block_call = BlockCall()
        self.gives_labels = calls_loss_function(self.lm)
        self.count = (tokens.labels[:, 1:] != IGNORED).sum()
        self.metrics: Metrics = {}
        self.scored: tuple[Tensor, Tensor, Tensor] | None = None
        """The sum that our `loss_function` computed, the mean, and the copy of that which it handed to the model."""

    def run(self) -> Tensor:
        with ExitStack() as stack:
            scores = self.gives_labels and has_standard_loss(self.lm) and not is_traced(self.model, self.lm)
            in_shares = (scores or not self.gives_labels) and can_score_shares(self.model, self.lm)
            if self.mtp is not None and scores and not in_shares:
                raise UsageError(
                    "Under cp, multi-token prediction can't show whole rows to a hook or a changed forward on the "
                    "model, its decoder or its head. Remove that, or use cp=1."
                )
            kept = self.share if in_shares else None
            stack.enter_context(attending(self.model, self.lm, self.tokens, kept, dense=self.plain))
            if scores:
                stack.enter_context(overridden(self.lm, "_loss_function", self._loss_function))
            if self.mtp is not None:
                stack.enter_context(last_block_call(self.lm, self.block_call))
            if self.chunked is not None:
                stack.enter_context(deferring(self.model, self.chunked, self._finish))
            elif self.mtp is not None and self.head is not None:
                stack.enter_context(following(self.head))
            labels = {"labels": self.tokens.labels} if self.gives_labels else {}
            output = self.model(self.tokens.input_ids, **model_arguments(self.lm, self.tokens), **labels)
        return self._finish(output) if self.chunked is None or output is None else output

    def _loss_function(self, logits: Tensor, labels: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        """transformers' ForCausalLMLoss. The labels are the model's, since a wrapper may have lengthened them."""
        targets = kwargs.get("shift_labels")
        total = self._score(logits, ahead(labels, 1, IGNORED) if targets is None else targets)
        mean = total / self.count.clamp(min=1)
        self.scored = total, mean, mean.clone()  # models add to it in place
        return self.scored[2]

    def _finish(self, output: Any) -> Tensor:
        if self.mtp is not None and self.scored is None:
            raise GradloomError(
                f"{type(self.lm).__name__} has its own loss function, so multi-token prediction can't be added to it. "
                "Leave model.loss_function as it is, or don't call add_mtp."
            )
        if not self.gives_labels:
            if output_field(output, "aux_loss") is not None:
                raise GradloomError(
                    f"{type(self.lm).__name__} returns an aux_loss, and causal_lm_loss can't tell its weight. "
                    "Write a loss function that adds it."
                )
            if isinstance(output, Mapping) and (more := [key for key in output if key.startswith("logits_")]):
                raise GradloomError(
                    f"{type(self.lm).__name__} also returns {more[0]}, so its own loss is more than next-token loss. "
                    "Write a loss function that calls the model with labels."
                )
            return self._score(output_logits(output), ahead(self.tokens.labels, 1, IGNORED))
        if self.scored is None:
            return torch.where(self.count > 0, output["loss"] * self.count, 0)  # a mean over no tokens is NaN
        total, mean, handed = self.scored
        if output["loss"] is handed and not handed.is_inference() and not torch_compat.version(handed):
            return total
        if isinstance(router_loss := output_field(output, "aux_loss"), Tensor):
            self.metrics.setdefault("lm_loss", (total.detach(), self.count))
            self.metrics["router_loss"] = router_loss.detach() * self.count, self.count
        return total + (output["loss"] - mean) * self.count

    def _score(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of the main prediction and of any MTP depths. Sets the count and the metrics."""
        self.count = (targets != IGNORED).sum()
        share, mine = self.share, self.share.own(targets, IGNORED)
        if logits.shape[:-1].numel() != mine.numel():
            raise GradloomError(
                f"{type(self.lm).__name__} gave logits of shape {tuple(logits.shape)} for labels of shape "
                f"{tuple(targets.shape)}. causal_lm_loss needs one row of logits for each token."
            )
        if not isinstance(logits, DeferredLogits) or logits.call.changed_in_place:
            if self.mtp is not None:
                raise GradloomError(
                    f"{type(self.lm).__name__}, or a hook, does more to the head's output than scale and soft-cap it, "
                    "so multi-token prediction can't do the same. Remove the hook, or don't call add_mtp."
                )
            return share.sum(plain_loss(real(logits), mine))

        states, all_targets, factors = [logits.call.hidden], [targets], [1.0]
        if self.mtp is not None:
            depths = self.mtp.predict(self.lm, states[0], self.tokens, self.block_call, share)
            states += [state for state, _ in depths]
            all_targets += [target for _, target in depths]
            factors += [self.mtp.loss_scaling_factor / len(depths)] * len(depths)
        own_targets = [mine, *(share.own(target, IGNORED) for target in all_targets[1:])]
        if self.chunked is not None and not logits.call.values:
            total, sums = chunked_losses(self.chunked, states, own_targets, factors, logits.transform)
        else:
            others = [logits.transform(real(self.head(state))) for state in states[1:]]  # type: ignore[misc]
            sums = [plain_loss(*pair) for pair in zip([real(logits), *others], own_targets, strict=True)]
            total = sum((factor * part for factor, part in zip(factors[1:], sums[1:], strict=True)), sums[0])
        if self.mtp is not None:
            names = ["lm_loss", *(f"mtp_{depth}_loss" for depth in range(1, len(sums)))]
            for name, part, target in zip(names, share.sum(torch.stack(sums).detach()), all_targets, strict=True):
                self.metrics[name] = part, (target != IGNORED).sum()
        return share.sum(total)

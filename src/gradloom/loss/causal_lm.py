"""The next-token loss of a causal language model, without ever holding all of its logits.

The model runs its own forward, with its hooks. Two things are patched for that one call. Its LM head returns deferred
logits (`deferred.py`), and transformers' `loss_function` is replaced by ours, which computes their cross-entropy in
chunks (`chunks.py`). Anything else that the model adds to the loss, such as a router's auxiliary loss, it still adds
itself.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.context_parallel.ends import Share
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.overrides import overridden
from gradloom.core.transformers_compat import LOSS_ATTRIBUTE, has_standard_loss
from gradloom.loss.batch import IGNORED, Tokens, ahead
from gradloom.loss.call import model_arguments, output_field, output_logits, read_tokens
from gradloom.loss.deferred import DeferredLogits, real
from gradloom.loss.head import chunked_head, chunked_losses, deferring, following, plain_loss
from gradloom.loss.masks import attending, can_keep_output_sharded
from gradloom.loss.mtp import BlockCall, find_mtp, last_block_call
from gradloom.loss.parts import is_traced
from gradloom.loss.routing import replaying
from gradloom.loss.skipped import count_scored
from gradloom.model.call_order import calls_loss_function
from gradloom.model.layers import find_decoder, language_model, output_head

Metrics = dict[str, tuple[Tensor, Tensor]]


def causal_lm_loss(
    model: nn.Module, batch: Mapping[str, Any], *, chunked: bool = True, chunk_tokens: int | None = None
) -> tuple[Tensor, Tensor, Metrics]:
    """Return a micro-batch's summed loss, its number of scored tokens, and its metrics as `{name: (sum, count)}`.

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


class _ComputedLoss(NamedTuple):
    """What our `loss_function` computed during the model's forward."""

    total: Tensor
    mean: Tensor
    returned: Tensor
    """The copy of `mean` that the model got. Models add their auxiliary losses to it in place."""


class _LossCall:
    """One forward of the model, with its head, its loss function and its attention patched."""

    def __init__(self, model: nn.Module, tokens: Tokens, chunked: bool, chunk_tokens: int | None) -> None:
        self.model = model
        self.tokens = tokens
        self.plain = not chunked
        self.share = Share()
        """Under `cp`, this rank's shard of the tokens. Otherwise its methods change nothing."""
        self.lm: Any = language_model(model)
        self.head = output_head(self.lm)
        self.chunked = chunked_head(model, self.head if chunked else None, chunk_tokens)
        self.mtp = find_mtp(self.lm)
        if self.mtp is not None and is_traced(model, find_decoder(self.lm)):
            raise UsageError(
                "Multi-token prediction doesn't work on a model that is compiled whole. Use parallelize(compile=True)."
            )
        if self.mtp is not None and tokens.image_arguments is not None:
            raise UsageError("Multi-token prediction can't embed images. Train on them without load_mtp or add_mtp.")
        self.block_call = BlockCall()
        self.gives_labels = calls_loss_function(self.lm)
        self.count = (tokens.labels[:, 1:] != IGNORED).sum()
        self.metrics: Metrics = {}
        self.scored: _ComputedLoss | None = None

    def run(self) -> Tensor:
        with ExitStack() as stack:
            replaces_loss = self.gives_labels and has_standard_loss(self.lm) and not is_traced(self.model, self.lm)
            # Under cp the logits can stay sharded, unless a loss function of the model's own will read them.
            in_shares = (replaces_loss or not self.gives_labels) and can_keep_output_sharded(self.model, self.lm)
            if self.mtp is not None and replaces_loss and not in_shares:
                raise UsageError(
                    "Under cp, multi-token prediction can't show full sequences to a hook or a changed forward on the "
                    "model, its decoder or its head. Remove that, or use cp=1."
                )
            kept = self.share if in_shares else None
            skip = self.mtp is None
            stack.enter_context(replaying(self.model, self.tokens.routes))
            stack.enter_context(attending(self.model, self.lm, self.tokens, kept, dense=self.plain, skip=skip))
            if replaces_loss:
                stack.enter_context(overridden(self.lm, LOSS_ATTRIBUTE, self._loss_function))
            if self.mtp is not None:
                stack.enter_context(last_block_call(self.lm, self.block_call))
            if self.chunked is not None:
                stack.enter_context(deferring(self.model, self.chunked, self._finish))
            elif self.mtp is not None and self.head is not None:
                stack.enter_context(following(self.head))
            labels = {"labels": self.tokens.labels} if self.gives_labels else {}
            output = self.model(self.tokens.input_ids, **model_arguments(self.lm, self.tokens), **labels)
        if self.chunked is not None and output is not None:
            return output  # `deferring` has already passed the model's output through `_finish`.
        return self._finish(output)

    def _loss_function(self, logits: Tensor, labels: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        """Replace transformers' ForCausalLMLoss. A wrapper may have lengthened `labels`, so they override the
        batch's."""
        targets = kwargs.get("shift_labels")
        is_own = targets is None and labels is self.tokens.labels
        total = self._score(logits, ahead(labels, 1, IGNORED) if targets is None else targets, is_own)
        mean = total / self.count.clamp(min=1)
        self.scored = _ComputedLoss(total, mean, mean.clone())
        return self.scored.returned

    def _finish(self, output: Any) -> Tensor:
        """Turn the model's output into the summed loss."""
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
            if isinstance(output, Mapping) and (extra_logits := [key for key in output if key.startswith("logits_")]):
                raise GradloomError(
                    f"{type(self.lm).__name__} also returns {extra_logits[0]}, so its own loss is more than next-token "
                    "loss. Write a loss function that calls the model with labels."
                )
            return self._score(output_logits(output), ahead(self.tokens.labels, 1, IGNORED), is_own=True)
        if self.scored is None:
            return torch.where(self.count > 0, output["loss"] * self.count, 0)  # A mean over no tokens is NaN.
        total, mean, returned = self.scored
        if output["loss"] is returned and not returned.is_inference() and not torch_compat.version(returned):
            return total  # The model added nothing.
        if isinstance(router_loss := output_field(output, "aux_loss"), Tensor):
            self.metrics.setdefault("lm_loss", (total.detach(), self.count))
            self.metrics["router_loss"] = router_loss.detach() * self.count, self.count
        return total + (output["loss"] - mean) * self.count

    def _score(self, logits: Tensor, targets: Tensor, is_own: bool) -> Tensor:
        """Return the summed loss of the main prediction and of any MTP depths, and set the count and the metrics.

        `is_own` says that the targets are the batch's, which the host may have counted.
        """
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

        states = [logits.call.hidden]
        all_targets = [targets]
        factors = [1.0]
        if self.mtp is not None:
            depths = self.mtp.predict(self.lm, states[0], self.tokens, self.block_call, share)
            states += [state for state, _ in depths]
            all_targets += [target for _, target in depths]
            factors += [self.mtp.loss_scaling_factor / len(depths)] * len(depths)
        own_targets = [mine, *(share.own(target, IGNORED) for target in all_targets[1:])]
        if self.chunked is not None and not logits.call.values:  # Nothing has needed the real logits.
            scored = count_scored(self.tokens, share) if is_own and self.mtp is None else None
            total, sums = chunked_losses(self.chunked, states, own_targets, factors, logits.transform, scored)
        else:
            others = [logits.transform(real(self.head(state))) for state in states[1:]]  # type: ignore[misc]
            sums = [plain_loss(*pair) for pair in zip([real(logits), *others], own_targets, strict=True)]
            total = sum((factor * part for factor, part in zip(factors[1:], sums[1:], strict=True)), sums[0])
        if self.mtp is not None:
            names = ["lm_loss", *(f"mtp_{depth}_loss" for depth in range(1, len(sums)))]
            for name, part, target in zip(names, share.sum(torch.stack(sums).detach()), all_targets, strict=True):
                self.metrics[name] = part, (target != IGNORED).sum()
        return share.sum(total)

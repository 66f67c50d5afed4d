"""A transformers model's own loss, computed in chunks, for a caller that passes `labels=` and reads only `.loss`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.context_parallel.ends import Share
from gradloom.core.overrides import overridden
from gradloom.core.transformers_compat import LOSS_ATTRIBUTE, has_standard_loss
from gradloom.engine.engine import Engine
from gradloom.loss.batch import IGNORED, ahead
from gradloom.loss.deferred import DeferredLogits, real
from gradloom.loss.head import chunked_head, chunked_losses, deferring
from gradloom.loss.masks import can_keep_output_sharded
from gradloom.loss.parts import is_traced, is_watched
from gradloom.loss.skipped import count_targets
from gradloom.model.call_order import calls_loss_function
from gradloom.model.layers import language_model, output_head
from gradloom.skipping.host import on_host


@contextmanager
def without_logits(model: nn.Module) -> Iterator[None]:
    """Compute the loss of one call of the model in chunks. A model whose loss can't be chunked runs unchanged."""
    lm = language_model(model)
    standard = calls_loss_function(lm) and has_standard_loss(lm) and not (is_traced(model, lm) or is_watched(model, lm))
    if not standard or (head := chunked_head(model, output_head(lm), None)) is None:
        yield
        return
    share, engine = Share(), Engine.of(model)
    skipping = None if engine is None else engine.skipping
    context_parallel = engine.context_parallel if engine is not None and can_keep_output_sharded(model, lm) else None

    def loss_function(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        from transformers.loss.loss_utils import ForCausalLMLoss

        has_default_options = not args[1:] and kwargs.get("ignore_index", IGNORED) == IGNORED
        if not has_default_options or not isinstance(logits, DeferredLogits) or logits.call.values:
            return ForCausalLMLoss(share.gather(real(logits)), labels, *args, **kwargs)
        is_shifted = kwargs.get("shift_labels") is not None
        labels = kwargs["shift_labels"] if is_shifted else labels
        targets = labels if is_shifted else ahead(labels, 1, IGNORED)
        host = skipping.labels_on_host(labels) if skipping else on_host(labels)
        scored = None if host is None else count_targets(host if is_shifted else ahead(host, 1, IGNORED), share)
        own_targets = [share.own(targets, IGNORED)]
        total, _ = chunked_losses(head, [logits.call.hidden], own_targets, [1.0], logits.transform, scored)
        count = kwargs.get("num_items_in_batch")
        count = (targets != IGNORED).sum() if count is None else torch.as_tensor(count)
        # As in transformers, a mean over no tokens is NaN, and its gradient zero.
        return share.sum(total) / count.masked_fill(count == 0, 1) + (count * 0) / count

    with (
        overridden(lm, LOSS_ATTRIBUTE, loss_function),
        deferring(model, head, lambda output: output),
        context_parallel.told(None, share) if context_parallel else nullcontext(),
    ):
        yield

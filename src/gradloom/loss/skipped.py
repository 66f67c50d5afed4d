"""Telling the decoder and the LM head which of a loss's tokens they need not compute."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.attention.documents import document_starts
from gradloom.context_parallel.ends import Share
from gradloom.core import torch_compat
from gradloom.core.errors import UsageError
from gradloom.expert_parallel.balancing import GIVEN_MASK
from gradloom.loss.batch import IGNORED, Tokens, ahead
from gradloom.model.mixing import behaviour_of
from gradloom.skipping.apply import Skipping
from gradloom.skipping.host import host_batch
from gradloom.skipping.plan import SkipPlan, rounded
from gradloom.skipping.tree import HostBatch

_MOST_SCORED = 15 / 16
"""With a larger share of the rows scored, selecting them costs more than it saves."""


def what_to_skip(decoder: nn.Module, tokens: Tokens, knows_embeddings: bool) -> HostBatch | SkipPlan | None:
    """Return what `Skipping.told` takes. `knows_embeddings` says that equal tokens get equal embeddings."""
    if tokens.facts.graph_plan is not None:
        return tokens.facts.graph_plan.decoder if knows_embeddings else None
    batch = None if tokens.host is None else _describe(decoder, tokens.host)
    return batch if batch is None or knows_embeddings else batch._replace(ids=None)


def read_for_graphs(skipping: Skipping, decoder: nn.Module, model_takes: Any) -> None:
    """Let later steps read their micro-batches as the loss does, before they choose a CUDA graph."""
    skipping.read_batch = partial(_read_before_step, decoder, model_takes)


def _read_before_step(decoder: nn.Module, model_takes: Any, batch: Any) -> tuple[HostBatch, int] | None:
    if not isinstance(batch, Mapping):
        return None
    try:
        host = Tokens.read_on_host(batch, model_takes, read_device=True)
    except UsageError:  # It is meant for another loss function. If not, the loss will raise this again.
        return None
    described = None if host is None else _describe(decoder, host)
    return None if host is None or described is None else (described, _count_labels(host.labels[:, 1:]))


def _describe(decoder: nn.Module, host: Tokens) -> HostBatch | None:
    shape = host.input_ids.shape
    mask = getattr(host.inputs.get("attention_mask"), GIVEN_MASK, None)
    if mask is not None and not mask.numpy().any():
        return None
    positions = host.inputs.get("position_ids")
    starts = None
    if positions is not None:
        starts = document_starts(positions, mask, shape, jumps=behaviour_of(decoder).finds_documents)
    used = None if mask is None else ahead(host.labels, 1, IGNORED) != IGNORED
    ids = host.input_ids if host.routes is None else _ids_with_routes(host.input_ids, host.routes)
    return host_batch(shape, ids, mask, positions, starts, used)


def _ids_with_routes(ids: Tensor, routes: Tensor) -> Tensor:
    """Return numbers that are equal only for equal tokens that go to the same experts."""
    rows = np.concatenate([ids.numpy().reshape(-1, 1), routes.numpy().reshape(ids.numel(), -1)], axis=1, dtype=np.int32)
    _, numbers = np.unique(np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}"), return_inverse=True)
    return torch.from_numpy(numbers).view(ids.shape)


def count_scored(tokens: Tokens, share: Share) -> int | None:
    """Return an upper bound on the number of this rank's scored tokens, if the host knows one."""
    if tokens.facts.graph_plan is not None:
        return tokens.facts.graph_plan.head_rows
    return None if tokens.host is None else count_targets(ahead(tokens.host.labels, 1, IGNORED), share)


def count_targets(host_targets: Tensor, share: Share) -> int:
    return rounded(_count_labels(share.own(host_targets, IGNORED)))


def _count_labels(host_labels: Tensor) -> int:
    return int((host_labels.numpy() != IGNORED).sum())


def scored_rows(targets: Tensor, bound: int | None) -> Tensor | None:
    """Return the indices of `bound` of the flat `targets`, among them all that are scored. None means all rows."""
    if bound is None or bound > _MOST_SCORED * len(targets):
        return None
    is_ignored, order = (targets == IGNORED).to(torch.uint8).sort(stable=True)
    torch_compat.assert_on_device(is_ignored[bound] == 1, "The labels were changed during the model's call.")
    return order[:bound]

"""Moving a micro-batch to the device, along with facts about it that are cheap to learn only on the host.

The choice of attention kernel depends on the number of documents and on where the padding lies. Reading either from the
device would synchronize. So they are worked out from the CPU batch, and cached as an attribute of the device's
`input_ids`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradloom.attention.documents import Bounds, document_starts, measure
from gradloom.core import torch_compat
from gradloom.core.trees import map_leaves
from gradloom.skipping.graphs import GraphPlan
from gradloom.skipping.host import remember_source

LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_CACHE_ATTRIBUTE = "_gradloom_facts"
_IGNORED = -100
# A CUDA graph has room for a fixed number of documents: the larger of what these two give. Even empty ones cost time.
_GRAPH_DOCUMENTS = 128
_GRAPH_TOKENS_PER_DOCUMENT = 64


class BatchInfo(NamedTuple):
    """What the host knows about a batch's padding and documents."""

    mask_is_causal: bool = False
    """True if the batch has an `attention_mask` that is known to change no scored token, so that it can be dropped."""
    bounds: Bounds | None = None
    """The number and length of its documents, if it has `position_ids`."""
    mask_was_read: bool = False
    """True if the host has seen the mask. These facts are then worth caching even if all the others are unset."""
    left_padded: bool = False
    """True if only the padding before each sequence's first real token can change a scored token."""
    graph_plan: GraphPlan | None = None
    """If the batch is a CUDA graph's input, what it skips. The host must then not look at its values."""


def to_device(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return remember_source(value.to(device, non_blocking=value.is_cpu), value)

    if torch.is_inference_mode_enabled():
        # An inference tensor has no version, so an edit in place would leave the host's copy and facts stale.
        with torch.inference_mode(False), torch.no_grad():
            return to_device(batch, device)
    moved = map_leaves(batch, move)
    return moved if moved is batch else _with_facts(moved, batch_info(batch))


def graph_inputs(batches: Sequence[Any], plans: Sequence[GraphPlan], device: torch.device) -> list[Any]:
    """Copy a step's micro-batches into static buffers, to which later steps' micro-batches can be written.

    `plans` must be on the device already.
    """

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.detach().to(device, copy=True, non_blocking=value.is_cpu)

    facts = graph_batch_info(batches) or [batch_info(batch, read_device=True) for batch in batches]
    inputs = []
    for batch, known, plan in zip(batches, facts, plans, strict=True):
        has_tokens = isinstance(batch, Mapping) and all(isinstance(value, Tensor | None) for value in _tensors(batch))
        if has_tokens and batch.get("input_ids") is not None:
            known = known._replace(graph_plan=plan)
        inputs.append(_with_facts(map_leaves(batch, copy), known))
    return inputs


def _with_facts(batch: Any, facts: BatchInfo) -> Any:
    if any(facts):
        setattr(batch["input_ids"], _CACHE_ATTRIBUTE, (_versions(batch), facts))
    return batch


def batch_info(batch: Any, *, read_device: bool = False) -> BatchInfo:
    """Return the batch's cached facts, or work them out from its CPU tensors.

    With `read_device`, a mask or positions that are only on the GPU are copied back, which synchronizes.
    """
    if not isinstance(batch, Mapping) or not all(isinstance(value, Tensor | None) for value in _tensors(batch)):
        return BatchInfo()
    ids, mask, positions, labels = _tensors(batch)
    if ids is None or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        return BatchInfo()
    if (cached := getattr(ids, _CACHE_ATTRIBUTE, None)) is not None:
        versions, facts = cached
        if versions == _versions(batch):
            return facts
    if positions is not None and positions.shape not in (ids.shape, (1, ids.shape[1])):
        positions = None
    if read_device and ids.is_cuda and not torch.cuda.is_current_stream_capturing():
        mask = None if mask is None else mask.cpu()
        positions = None if positions is None else positions.cpu()
        labels = None if labels is None or mask is None or mask.all() else labels.cpu()
    if mask is not None and not mask.is_cpu:
        return BatchInfo()
    bounds = None
    if positions is not None and positions.is_cpu:
        bounds = measure(document_starts(positions, mask, ids.shape), mask)
        if mask is None and (jumps := int((np.diff(positions.expand(ids.shape).numpy()) > 1).sum())):
            # Whether a position that skips ahead starts a document depends on the model, so the bounds allow for both.
            bounds = bounds._replace(documents=bounds.documents + jumps, packed=True)
    if mask is None:
        return BatchInfo(bounds=bounds)
    real = (mask != 0).numpy()
    if _padding_is_harmless(real, labels):
        return BatchInfo(mask_is_causal=True, bounds=bounds, mask_was_read=True)
    left_padding = real.cumsum(1) == 0
    left_padded = _padding_is_harmless(real | left_padding, labels)
    return BatchInfo(bounds=bounds, mask_was_read=True, left_padded=left_padded)


def has_restarts(batch: Any) -> bool:
    """Whether a document starts inside a sequence: after another one, or after padding."""
    bounds = batch_info(batch, read_device=True).bounds
    return bounds is not None and bounds.documents > len(batch["input_ids"])


def graph_batch_info(batches: Sequence[Any]) -> tuple[BatchInfo, ...] | None:
    """Return facts that hold for every step that can replay this step's graph, or None if it has too many documents.

    All micro-batches are treated like the most general one, or each combination of them would need its own graph.
    """
    facts = [batch_info(batch, read_device=True) for batch in batches]
    packed = any(known.bounds is not None and known.bounds.packed for known in facts)
    left_padded = any(known.left_padded for known in facts)
    for index, (batch, known) in enumerate(zip(batches, facts, strict=True)):
        if left_padded and known.mask_is_causal:
            known = known._replace(mask_is_causal=False, left_padded=True)
        if known.bounds is not None:
            tokens = batch["input_ids"].numel()
            length = batch["input_ids"].shape[1]
            room = min(tokens, max(_GRAPH_DOCUMENTS, tokens // _GRAPH_TOKENS_PER_DOCUMENT))
            if known.bounds.documents > room:
                return None
            known = known._replace(bounds=Bounds(room, length, packed))
        facts[index] = known
    return tuple(facts)


def _padding_is_harmless(real: np.ndarray, labels: Tensor | None) -> bool:
    """Return whether all padding is on the right and unscored, so that causal attention alone hides it."""
    if (real[:, 1:] & ~real[:, :-1]).any():
        return False
    if labels is None or real.all():
        return True
    if not labels.is_cpu or labels.shape != real.shape:
        return False
    scored = labels[:, 1:].numpy() != _IGNORED  # Position t is scored against label t + 1.
    return not scored[~real[:, :-1]].any()


def _versions(batch: Mapping[str, Any]) -> list[tuple[int, int] | None]:
    """Identify the batch's tensors and their versions. Cached facts are valid only while these stay the same."""
    tensors = *_tensors(batch), *map(batch.get, LOSS_MASKS)
    return [
        (id(tensor), torch_compat.any_version(tensor)) if isinstance(tensor, Tensor) else None for tensor in tensors
    ]


def _tensors(batch: Mapping[str, Any]) -> tuple[Any, Any, Any, Any]:
    """Return the tokens, the mask under either of its names, the positions and the labels."""
    mask = batch.get("attention_mask")
    mask = batch.get("packed_mask") if mask is None else mask
    return batch.get("input_ids"), mask, batch.get("position_ids"), batch.get("labels")

"""Moving a micro-batch to the device, with what could only be learnt of it on the host.

Attention's kernel is chosen by the number of documents and by where the padding lies. To see either on the device makes
the host wait.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradloom.attention.documents import Bounds, document_starts, measure
from gradloom.core import torch_compat
from gradloom.core.trees import map_leaves

_NOTE = "_gradloom_facts"
_KEYS = ("input_ids", "attention_mask", "position_ids", "labels")
_IGNORED = -100
# A graph has room for this many documents, or for one in so many tokens. Each costs a little, also if it is empty.
_GRAPH_DOCUMENTS, _GRAPH_TOKENS_EACH = 128, 64


class Facts(NamedTuple):
    mask_is_causal: bool = False
    """The batch has an `attention_mask` that is known to change no scored token."""
    bounds: Bounds | None = None
    """It has `position_ids`, and these are its documents."""
    mask_was_read: bool = False
    """So that it isn't read again, from the device."""
    left_padded: bool = False
    """Only the padding before each sequence's first real token can change a scored token."""


def to_device(batch: Any, device: torch.device) -> Any:
    moved = map_leaves(batch, lambda x: x.to(device, non_blocking=x.is_cpu) if isinstance(x, Tensor) else x)
    return moved if moved is batch else _noted(moved, facts_of(batch))


def graph_inputs(batches: Sequence[Any], device: torch.device) -> list[Any]:
    """Copies of a step's micro-batches, into which later ones can be written."""

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.detach().to(device, copy=True, non_blocking=value.is_cpu)

    facts = graph_facts(batches) or [facts_of(batch, read_device=True) for batch in batches]
    return [_noted(map_leaves(batch, copy), known) for batch, known in zip(batches, facts, strict=True)]


def _noted(batch: Any, facts: Facts) -> Any:
    if any(facts):
        setattr(batch["input_ids"], _NOTE, (_versions(batch), facts))
    return batch


def facts_of(batch: Any, *, read_device: bool = False) -> Facts:
    """With `read_device`, a mask or positions that didn't come from the CPU are read back, and the host waits."""
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(key), Tensor | None) for key in _KEYS):
        return Facts()
    ids, mask, positions, labels = map(batch.get, _KEYS)
    if ids is None or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        return Facts()
    if (note := getattr(ids, _NOTE, None)) is not None and note[0] == _versions(batch):
        return note[1]
    if positions is not None and positions.shape not in (ids.shape, (1, ids.shape[1])):
        positions = None
    if read_device and ids.is_cuda and not torch.cuda.is_current_stream_capturing():
        mask, positions = (None if x is None else x.cpu() for x in (mask, positions))
        labels = None if labels is None or mask is None or mask.all() else labels.cpu()
    if mask is not None and not mask.is_cpu:
        return Facts()
    bounds = None
    if positions is not None and positions.is_cpu:
        bounds = measure(document_starts(positions, mask, ids.shape), mask)
        if mask is None and (jumps := int((np.diff(positions.expand(ids.shape).numpy()) > 1).sum())):
            # Whether those start documents depends on the model, so the bounds allow for either.
            bounds = bounds._replace(documents=bounds.documents + jumps, packed=True)
    if mask is None:
        return Facts(bounds=bounds)
    real = (mask != 0).numpy()
    if _is_causal(real, labels):
        return Facts(mask_is_causal=True, bounds=bounds, mask_was_read=True)
    left_padded = _is_causal(real | (real.cumsum(1) == 0), labels)
    return Facts(bounds=bounds, mask_was_read=True, left_padded=left_padded)


def graph_facts(batches: Sequence[Any]) -> tuple[Facts, ...] | None:
    """What holds for every step that can replay this one's graph. None if it has too many documents for a graph.

    All micro-batches are treated like the most general one, or each combination of them would need its own graph.
    """
    facts = [facts_of(batch, read_device=True) for batch in batches]
    packed = any(known.bounds is not None and known.bounds.packed for known in facts)
    left_padded = any(known.left_padded for known in facts)
    for index, (batch, known) in enumerate(zip(batches, facts, strict=True)):
        if left_padded and known.mask_is_causal:
            known = known._replace(mask_is_causal=False, left_padded=True)
        if known.bounds is not None:
            tokens, length = batch["input_ids"].numel(), batch["input_ids"].shape[1]
            room = min(tokens, max(_GRAPH_DOCUMENTS, tokens // _GRAPH_TOKENS_EACH))
            if known.bounds.documents > room:
                return None
            known = known._replace(bounds=Bounds(room, length, packed))
        facts[index] = known
    return tuple(facts)


def _is_causal(real: np.ndarray, labels: Tensor | None) -> bool:
    if (real[:, 1:] & ~real[:, :-1]).any():
        return False
    if labels is None or real.all():
        return True
    # Position t is scored against label t + 1.
    return labels.is_cpu and labels.shape == real.shape and not (labels[:, 1:].numpy() != _IGNORED)[~real[:, :-1]].any()


def _versions(batch: Mapping[str, Any]) -> list[tuple[int, int] | None]:
    """The note holds for these very tensors, as they are now."""
    tensors = map(batch.get, _KEYS)
    return [None if t is None else (id(t), torch_compat.any_version(t)) for t in tensors]

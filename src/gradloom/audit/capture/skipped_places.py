"""Placing the activations of a call that has skipped tokens in the caller's micro-batch.

A shared token's value is saved for each of its sequences, and skipped padding is saved as zeros. A shared token's
gradient exists only as the sum over its sequences, so it has no place.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from torch import Tensor

from gradloom.audit.capture.sources import ActivationPlace
from gradloom.core.boxes import Box
from gradloom.skipping.plan import SkipPlan
from gradloom.skipping.tree import SKIPPED


def in_callers_batch(place: ActivationPlace, stride: tuple[int, ...], plan: SkipPlan) -> ActivationPlace | None:
    """Return None if the tensor has the tokens along a dimension that isn't known."""
    rows, length = plan.sizes.shape
    tokens = plan.sizes.tokens
    shape = place.shape
    if len(shape) > 1 and shape[0] == tokens:  # The batch is flattened, as in an MoE layer.
        dim = 0
        full = Box.full(shape).along(0, 0, rows * length)
    elif dims := [dim for dim in (1, 2) if len(shape) > dim + 1 and shape[0] == 1 and shape[dim] == tokens]:
        dim = max(dims, key=stride.__getitem__) if len(stride) == len(shape) else dims[0]
        full = Box.full(shape).along(0, 0, rows).along(dim, 0, length)
    else:
        return None if tokens in shape else place

    def pieces(tensor: Tensor) -> Iterator[tuple[Box, Tensor]]:
        for box, piece in place.pieces(tensor):
            for first_token, first_place, count in _runs(plan):
                if (shared := box.overlap(box.along(dim, first_token, count))).numel:
                    start = shared.offset[dim] - first_token + first_place
                    moved = shared.along(dim, start % length if dim else start, shared.size[dim])
                    yield moved.along(0, start // length, 1) if dim else moved, piece[shared.within(box)]

    return replace(place, shape=full.size, pieces=lambda tensor: list(pieces(tensor)))


def _runs(plan: SkipPlan) -> Iterator[tuple[int, int, int]]:
    """Yield the first token, the first place and the length of each run of consecutive tokens within a sequence."""
    tokens = plan.tree.place_tokens
    starts = np.diff(tokens, prepend=SKIPPED) != 1
    starts |= np.roll(tokens == SKIPPED, 1)
    starts[:: plan.sizes.shape[1]] = True
    bounds = np.append(np.flatnonzero(starts), len(tokens))
    for start, end in pairwise(bounds.tolist()):
        if tokens[start] != SKIPPED:
            yield int(tokens[start]), start, end - start

"""Where a micro-batch's states start and fork. This is arithmetic on the host.

Tokens are numbered through the flattened batch. Each has a *parent*, the token before it in its document, so the batch
is a forest. A *branch* is a run of tokens that each follow their parent directly. Packed documents are branches without
a parent, and a document that shares a prefix is a branch whose parent is the prefix's last token.

    tokens    a b c d | e f | g         documents   a b c d     a b c e f     a b g
    level 0   a b
    level 1   c | g
    level 2   d | e f

A kernel gives the state only at the end of a sequence. So branches are split into *segments* wherever another forks
off, and these run level by level, each from the final state of its parent in the level before.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

NONE = -1


class Branch(NamedTuple):
    prefix: np.ndarray
    """The tokens of its document that come before it."""
    start: int
    end: int

    @property
    def document(self) -> np.ndarray:
        return np.concatenate([self.prefix, np.arange(self.start, self.end)])


class Level:
    """Segments that can run side by side, laid end to end."""

    def __init__(self, spans: list[tuple[int, int]], parents: list[int], device: torch.device) -> None:
        self.spans = spans
        self.lengths = [end - start for start, end in spans]
        self._parents = parents
        self._device = device
        self.kept: dict[str, Any] = {}
        """What a kernel has worked out from the lengths, for the next layer."""

    @cached_property
    def parents(self) -> Tensor:
        """For each segment, the index of its parent in the level before."""
        return to_device(self._parents, self._device)


class Forest:
    """The documents of one micro-batch. Its index tensors are made once, and serve all layers."""

    def __init__(self, parents: np.ndarray, device: torch.device) -> None:
        self._parents = parents
        self._device = device
        self._starts = np.flatnonzero((parents == NONE) | (parents != np.arange(len(parents)) - 1))
        self._histories: dict[int, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def of(distances: Tensor, device: torch.device) -> "Forest":
        """Return the forest that `Documents.distances` describes."""
        return _forest(distances.numpy().tobytes(), device)

    def branches(self) -> Iterator[Branch]:
        for start, end in pairwise([*self._starts.tolist(), len(self._parents)]):
            runs = []
            last = self._parents[start]
            while last != NONE:
                first = self._starts[np.searchsorted(self._starts, last, side="right") - 1]
                runs.append(np.arange(first, last + 1))
                last = self._parents[first]
            yield Branch(np.concatenate([np.arange(0), *reversed(runs)]), start, end)

    @cached_property
    def levels(self) -> list[Level]:
        forks = self._parents[self._starts] + 1
        edges = np.unique([*self._starts, *forks, len(self._parents)]).tolist()
        levels: list[tuple[list[tuple[int, int]], list[int]]] = []
        places = {NONE: (-1, 0)}  # Each segment's level and its index there, by its last token.
        for start, end in pairwise(edges):
            parent_level, parent_index = places[int(self._parents[start])]
            if parent_level + 1 == len(levels):
                levels.append(([], []))
            spans, parents = levels[parent_level + 1]
            places[end - 1] = parent_level + 1, len(spans)
            spans.append((start, end))
            parents.append(parent_index)
        return [Level(spans, parents, self._device) for spans, parents in levels]

    @cached_property
    def by_level(self) -> tuple[Tensor, Tensor]:
        """The order that sorts the tokens by level, and its inverse."""
        order = np.concatenate([np.arange(*span) for level in self.levels for span in level.spans])
        return to_device(order, self._device), to_device(order.argsort(), self._device)

    def with_history(self, reach: int) -> tuple[Tensor, Tensor]:
        """Lay the tokens out with the `reach` tokens before each branch in front of it, as a convolution needs them.

        This returns the token in each place, and each token's own place. One past the last token stands for a zero.
        """
        if reach not in self._histories:
            count = len(self._parents)
            history = np.empty((len(self._starts), reach), np.int64)
            tokens = self._starts
            for column in reversed(range(reach)):
                tokens = np.where(tokens == NONE, NONE, self._parents[tokens])
                history[:, column] = np.where(tokens == NONE, count, tokens)
            own = np.arange(count)
            sources = np.insert(own, np.repeat(self._starts, reach), history.flatten())
            places = own + reach * np.searchsorted(self._starts, own, side="right")
            self._histories[reach] = to_device(sources, self._device), to_device(places, self._device)
        return self._histories[reach]


@lru_cache(maxsize=16)
def _forest(distances: bytes, device: torch.device) -> Forest:
    steps = np.frombuffer(distances, np.int32)
    return Forest(np.where(steps == 0, NONE, np.arange(len(steps)) - steps), device)


def to_device(indices: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy indices without a wait. They outlive the call, so they are never inference tensors."""
    with torch.inference_mode(False):
        host = torch.as_tensor(indices, dtype=dtype, device="cpu")
        return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)

"""The distinct tokens of a micro-batch, as a tree of prefixes. This is arithmetic on the host.

In a causal model, a token's hidden state depends only on the tokens and positions up to it in its document. So
documents that start alike need that start only once. Sorting the documents puts each next to the one with which it has
most in common. Each then adds a *branch*: its tokens after that common prefix. The decoder runs on the branches, laid
end to end.

    documents   a b c d     a b c e f     a b g         tokens   a b c d | e f | g
                                                        slots    a b c d | a b c e f | a b g

A branch's queries attend to its document's slots, as `attention/prefixes.py` describes.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

SKIPPED = -1


class HostBatch(NamedTuple):
    """A micro-batch as the host knows it. Each array is [batch, sequence]."""

    ids: np.ndarray | None
    """None if equal tokens aren't known to have equal embeddings."""
    positions: np.ndarray
    starts: np.ndarray
    """True at the first token of each document."""
    real: np.ndarray
    """False at padding."""
    needed: np.ndarray
    """True wherever the caller may use the output. That includes all real tokens."""


@dataclass(frozen=True, kw_only=True)
class TokenTree:
    """A *place* is an index into the flattened micro-batch, and a *token* is an index into the branches."""

    token_places: np.ndarray
    """For each token, a place from which to take it."""
    place_tokens: np.ndarray
    """For each place, the token that stands for it, or `SKIPPED`."""
    slot_tokens: np.ndarray
    branch_lengths: np.ndarray
    document_lengths: np.ndarray
    """For each branch, its number of slots."""

    @property
    def shares(self) -> bool:
        """Whether some branch has a prefix."""
        return len(self.slot_tokens) > len(self.token_places)

    @property
    def merges_places(self) -> bool:
        """Whether some token stands for several places. Unlike `shares`, it counts a repeated document."""
        tokens = self.place_tokens[self.place_tokens != SKIPPED]
        return len(tokens) > tokens.max() + 1

    @property
    def token_slots(self) -> np.ndarray:
        copies_so_far = np.cumsum(self.document_lengths - self.branch_lengths)
        return np.arange(len(self.token_places)) + np.repeat(copies_so_far, self.branch_lengths)

    @property
    def scores(self) -> int:
        """The number of pairs of a query and a key that it sees, without a window."""
        prefix_lengths = self.document_lengths - self.branch_lengths
        return int((self.branch_lengths * (2 * prefix_lengths + self.branch_lengths + 1)).sum()) // 2


def needed_spans(starts: np.ndarray, needed: np.ndarray) -> list[tuple[int, int]]:
    """Return the range of places from each document's first needed token to its last.

    Padding between those stays, so that a sliding window spans the same tokens as before.
    """
    places = np.flatnonzero(needed)
    if not len(places):
        return []
    document_starts = np.append(np.flatnonzero(starts), starts.size)
    bounds = np.unique(np.searchsorted(places, document_starts))
    return list(zip(places[bounds[:-1]].tolist(), (places[bounds[1:] - 1] + 1).tolist(), strict=True))


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def sort_by_prefix(sequences: list[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return the sequences' indices in a lexicographic order, and how much each has in common with the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared = [common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order)]
    return order, [0, *shared][: len(order)]


def build_tree(batch: HostBatch, min_shared: float = 0.0) -> TokenTree | None:
    """Return None if nothing is needed. Prefixes are shared only if that saves more than `min_shared` of the tokens."""
    spans = needed_spans(batch.starts, batch.needed)
    if not spans:
        return None
    prefix_lengths = [0] * len(spans)
    if batch.ids is not None and len(spans) > 1:
        # A token matches another only at the same position, and padding matches only padding.
        keys = batch.ids.astype(np.int64) << 33 | (batch.positions.astype(np.int64) & 0xFFFFFFFF) << 1 | batch.real
        order, shared = sort_by_prefix([keys.reshape(-1)[start:end] for start, end in spans])
        if sum(shared) > min_shared * sum(end - start for start, end in spans):
            spans = [spans[index] for index in order]
            prefix_lengths = shared

    place_tokens = np.full(batch.needed.size, SKIPPED)
    branches = []
    documents = []
    tokens = 0
    previous_start = 0
    for (start, end), prefix in zip(spans, prefix_lengths, strict=True):
        length = end - start - prefix
        place_tokens[start : start + prefix] = place_tokens[previous_start : previous_start + prefix]
        place_tokens[start + prefix : end] = np.arange(tokens, tokens + length)
        if length:  # A document that repeats another has no branch.
            branches.append(np.arange(start + prefix, end))
            documents.append(place_tokens[start:end])
        tokens += length
        previous_start = start
    return TokenTree(
        token_places=np.concatenate(branches),
        place_tokens=place_tokens,
        slot_tokens=np.concatenate(documents),
        branch_lengths=np.array([len(branch) for branch in branches]),
        document_lengths=np.array([len(document) for document in documents]),
    )


def with_fillers(tree: TokenTree, count: int, place: int, longest: int) -> TokenTree:
    """Add `count` copies of the token at `place`, in documents of at most `longest`. No place takes their outputs."""
    lengths = np.diff([*range(0, count, longest), count]).astype(np.int64)
    tokens = len(tree.token_places)
    return TokenTree(
        token_places=np.append(tree.token_places, np.full(count, place)),
        place_tokens=tree.place_tokens,
        slot_tokens=np.append(tree.slot_tokens, np.arange(tokens, tokens + count)),
        branch_lengths=np.append(tree.branch_lengths, lengths),
        document_lengths=np.append(tree.document_lengths, lengths),
    )

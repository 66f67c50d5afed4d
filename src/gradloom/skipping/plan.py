"""Deciding whether skipping pays, and giving a tree sizes that compiled code and CUDA graphs can reuse.

All of a plan's indices travel to the device in one tensor. A CUDA graph takes that tensor as one more input, so its
replays can skip other tokens than its capture did.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradloom.attention.documents import Bounds, Documents
from gradloom.skipping.tree import SKIPPED, HostBatch, TokenTree, build_tree, with_fillers

_MIN_STEP = 16
_SIZES_IN_AN_OCTAVE = 32
_MIN_SAVING = 0.03
"""Less than this share of the work isn't worth the copies."""
_FILLER_DOCUMENT = 128
# A layer's GEMMs take about 24 h² FLOPs for each token, and attention takes 4 h for each score.
_SCORES_LIKE_A_TOKEN = 6
_VARLEN_SLOWDOWN = 1.6
"""On a GPU, sequences of one document each can use cuDNN, which is this much faster than a variable-length kernel."""
# A CUDA graph has room for a fixed number of documents: the larger of what these two give.
_GRAPH_DOCUMENTS = 128
_GRAPH_TOKENS_PER_DOCUMENT = 32


def rounded(count: int, multiple: int = 1) -> int:
    """Round up to one of 32 sizes between two powers of two, and to a multiple of 16 and of `multiple`."""
    power_of_two = 1 << max(count.bit_length() - 1, 0)
    step = math.lcm(max(_MIN_STEP, power_of_two // _SIZES_IN_AN_OCTAVE), multiple)
    return max(1, -(-count // step)) * step


def work(tokens: int, scores: float, width: int) -> float:
    """Estimate a decoder's time, in units of one token's GEMMs. `width` is its hidden size."""
    return tokens + scores / (_SCORES_LIKE_A_TOKEN * width)


class PlanSizes(NamedTuple):
    """All that the host must know of a plan. A CUDA graph bakes it in."""

    shape: tuple[int, int]
    """That of the caller's micro-batch."""
    tokens: int
    slots: int
    """0 if no prefix is shared."""
    documents: int
    longest: int
    keeps_padding: bool


class FlatBatch(NamedTuple):
    """A plan's indices, on the device. For the words, see `TokenTree`."""

    token_places: Tensor
    positions: Tensor
    copies: Tensor
    """For each token, the number of real places that it stands for."""
    place_tokens: Tensor
    """[batch, sequence]. A skipped place has the last token, which is most often a filler.

    The first would hide a maximum over a sequence's padding: sequences tend to start with it, and a tie goes to the
    earlier place.
    """
    is_skipped: Tensor
    documents: Documents


@dataclass(frozen=True)
class SkipPlan:
    sizes: PlanSizes
    indices: Tensor
    tree: TokenTree

    def distances(self) -> Tensor:
        """Return `Documents.distances`. A CUDA graph can't use these, since they choose its kernels."""
        tree = self.tree
        slots = tree.token_slots
        distances = np.arange(len(slots)) - tree.slot_tokens[slots - 1]
        distances[np.isin(slots, np.cumsum(tree.document_lengths) - tree.document_lengths)] = 0
        return torch.from_numpy(distances.astype(np.int32))[None]

    def sees_next(self, by_place: Tensor) -> Tensor:
        """Return `Documents.sees_next`, given that of the caller's batch. Documents with images share no prefixes."""
        places = self.tree.token_places
        is_followed = np.diff(places, append=-1) == 1
        return torch.from_numpy(by_place.numpy().reshape(-1)[places] & is_followed)[None]

    def on_device(self, device: torch.device, flash4: bool) -> FlatBatch:
        sizes = self.sizes
        tokens = sizes.tokens
        slots = sizes.slots or tokens
        lengths = [tokens, tokens, tokens, math.prod(sizes.shape), slots, slots, slots, tokens]
        parts = self.indices.to(device, non_blocking=True).split(lengths)
        token_places, positions, copies, place_tokens, ids, real, slot_tokens, token_slots = parts
        documents = Documents(
            ids.int()[None],
            torch.tensor(Bounds(sizes.documents, sizes.longest, flash4=flash4), device="cpu"),
            real.bool()[None] if sizes.keeps_padding else None,
            # A compiled block guards on a view's offset.
            *((slot_tokens.clone(), token_slots.clone()) if sizes.slots else ()),
        )
        place_tokens = place_tokens.view(sizes.shape)
        flat_positions = positions[None].clone()
        is_skipped = place_tokens == SKIPPED
        place_tokens = place_tokens.masked_fill(is_skipped, tokens - 1)
        return FlatBatch(token_places, flat_positions, copies, place_tokens, is_skipped, documents)


@dataclass(frozen=True, kw_only=True)
class Planner:
    unpad: bool
    share_prefixes: bool
    multiple: int
    """The number of tokens is a multiple of this, so that ranks can shard them evenly."""
    width: int
    on_gpu: bool
    keeps_left_padding: bool = False

    def tree(self, batch: HostBatch) -> TokenTree | None:
        if self.keeps_left_padding:
            batch = batch._replace(needed=np.logical_or.accumulate(batch.needed[:, ::-1], axis=1)[:, ::-1])
        if not self.unpad:
            batch = batch._replace(needed=np.ones_like(batch.needed))
        return build_tree(batch if self.share_prefixes else batch._replace(ids=None), _MIN_SAVING)

    def plan(self, batch: HostBatch, always: bool = False) -> SkipPlan | None:
        """Return None if skipping wouldn't pay, unless a plan is `always` wanted."""
        tree = self.tree(batch)
        if tree is None:
            return None
        tokens = rounded(least_tokens(tree, batch), self.multiple)
        if not (always or self.pays(tree, batch, tokens)):
            return None
        tree = _filled(tree, batch, tokens)
        sizes = PlanSizes(
            shape=(batch.real.shape[0], batch.real.shape[1]),
            tokens=tokens,
            slots=rounded(len(tree.slot_tokens)) if tree.shares else 0,
            documents=len(tree.branch_lengths),
            longest=int(tree.document_lengths.max()),
            keeps_padding=keeps_padding(tree, batch),
        )
        return self._with_indices(tree, batch, sizes)

    def pays(self, tree: TokenTree, batch: HostBatch, tokens: int) -> bool:
        places = batch.real.size
        if tokens >= places:
            return False
        lengths = np.diff(np.flatnonzero(batch.starts), append=places)
        slowdown = _VARLEN_SLOWDOWN if self.on_gpu and len(lengths) == len(batch.real) else 1
        before = work(places, int((lengths * (lengths + 1)).sum()) / 2, self.width)
        return work(tokens, slowdown * tree.scores, self.width) < (1 - _MIN_SAVING) * before

    def fits_graph(self, tree: TokenTree, batch: HostBatch, tokens: int) -> bool:
        """Return whether `plan_for_graph` can run this tree as that many tokens, and gains by it."""
        fillers = tokens - len(tree.token_places)
        documents = len(tree.branch_lengths) + -(-fillers // _filler_length(batch))
        fits = least_tokens(tree, batch) <= tokens and documents <= _graph_documents(tokens)
        return fits and not keeps_padding(tree, batch) and self.pays(tree, batch, tokens)

    def plan_for_graph(self, tree: TokenTree, batch: HostBatch, tokens: int) -> SkipPlan:
        """Return a plan whose sizes depend only on the batch's shape and on `tokens`."""
        rows, length = batch.real.shape
        slots = rows * length + tokens if self.share_prefixes else 0
        sizes = PlanSizes((rows, length), tokens, slots, _graph_documents(tokens), length, keeps_padding=False)
        tree = _filled(tree, batch, tokens)
        return self._with_indices(tree, batch, sizes)

    def _with_indices(self, tree: TokenTree, batch: HostBatch, sizes: PlanSizes) -> SkipPlan:
        indices = _indices(tree, batch, sizes)
        # A copy from pageable memory would make the host wait.
        return SkipPlan(sizes, indices.pin_memory() if self.on_gpu else indices, tree)


def least_tokens(tree: TokenTree, batch: HostBatch) -> int:
    """Some rotary embeddings scale with the largest position. If only padding had that, a filler must have it."""
    keeps_largest = batch.positions.flat[tree.token_places].max() == batch.positions.max()
    return len(tree.token_places) + (0 if keeps_largest else 1)


def keeps_padding(tree: TokenTree, batch: HostBatch) -> bool:
    """Return whether a token stands for padding. A filler doesn't count, wherever it was copied from."""
    return bool(((tree.place_tokens != SKIPPED) & ~batch.real.reshape(-1)).any())


def _graph_documents(tokens: int) -> int:
    return max(_GRAPH_DOCUMENTS, tokens // _GRAPH_TOKENS_PER_DOCUMENT)


def _filler_length(batch: HostBatch) -> int:
    return min(_FILLER_DOCUMENT, batch.real.shape[1])


def _filled(tree: TokenTree, batch: HostBatch, tokens: int) -> TokenTree:
    return with_fillers(tree, tokens - len(tree.token_places), int(batch.positions.argmax()), _filler_length(batch))


def _indices(tree: TokenTree, batch: HostBatch, sizes: PlanSizes) -> Tensor:
    """Return the parts that `SkipPlan.on_device` takes apart, end to end. Unused slots repeat the last one."""
    real = batch.real.reshape(-1)
    unused = (0, (sizes.slots or sizes.tokens) - len(tree.slot_tokens))
    slot_tokens = np.pad(tree.slot_tokens, unused, mode="edge")
    slot_documents = np.repeat(np.arange(len(tree.document_lengths)), tree.document_lengths)
    parts = [
        tree.token_places,
        batch.positions.flat[tree.token_places],
        np.bincount(tree.place_tokens[real], minlength=sizes.tokens),
        tree.place_tokens,
        np.pad(slot_documents, unused, mode="edge"),
        real[tree.token_places[slot_tokens]],
        slot_tokens,
        tree.token_slots,
    ]
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))

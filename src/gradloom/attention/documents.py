"""Which tokens of a batch may attend to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Bounds(NamedTuple):
    """What the host knows about a batch, from which it chooses a kernel."""

    documents: int
    """An upper bound on the number of documents, or 0 if it isn't known."""
    longest: int
    """An upper bound on a document's length, or 0 if it isn't known."""
    packed: bool = True
    """False if each sequence's real tokens are known to be one document."""
    left_padded: bool = False
    """True if all masked keys are known to come before their sequence's first real token."""
    flash4: bool = False
    """Whether the engine has turned FlashAttention 4 on."""


def restarts(positions: Tensor, mask: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """Mark each token whose position is 0, or is no larger than that of the real token just before it."""
    positions = positions.expand(shape)
    falls = positions[:, 1:] <= positions[:, :-1]
    if mask is not None:
        falls = falls & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return (positions == 0) | F.pad(falls, (1, 0), value=False)


def document_starts(positions: Tensor, mask: Tensor | None, shape: tuple[int, ...], jumps: bool = False) -> Tensor:
    """Mark the first token of each sequence, and each real token whose position restarts.

    With `jumps`, a position that skips ahead starts a document too. Most of transformers' models follow that rule when
    they are given no mask.
    """
    starts = restarts(positions, mask, shape)[:, 1:]
    if mask is not None:
        starts = starts & (mask[:, 1:] != 0)
    elif jumps:
        starts = starts | (positions.diff() > 1)
    return F.pad(starts, (1, 0), value=True)


def measure(starts: Tensor, mask: Tensor | None = None) -> Bounds:
    """Count and measure the documents that `starts` marks. On a GPU this synchronizes."""
    is_start = starts.cpu().numpy()
    offsets = np.flatnonzero(is_start)
    longest = int(np.diff(offsets, append=starts.numel()).max(initial=0))
    # A document that follows nothing but padding doesn't make its sequence a packed one.
    follows_real = True if mask is None else (mask[:, :-1].cpu().numpy() != 0).cumsum(1) > 0
    packed = bool((is_start[:, 1:] & follows_real).any())
    return Bounds(len(offsets), longest, packed)


@dataclass(frozen=True)
class Documents:
    """A batch's documents and padding. No shape depends on the number of documents, so compiled code doesn't either.

    If documents share prefixes, the batch is one sequence that has each shared token once. `ids` and `real` then
    describe the documents laid end to end, each with its own copy of its prefix. A place in that layout is a *slot*.
    """

    ids: Tensor
    """[batch, sequence], int32: each token's document, numbered from 0 through the flattened batch."""
    bounds: Tensor
    """`Bounds`, as a CPU tensor. Only opaque ops read it, so compiled code doesn't depend on it."""
    real: Tensor | None = None
    """[batch, sequence]: False at padding, whose keys no query sees. None means that nothing is masked."""
    slot_tokens: Tensor | None = None
    """With shared prefixes, the token that each slot holds."""
    token_slots: Tensor | None = None
    """With shared prefixes, the first slot that holds each token. These ascend, and in each document they are the last
    slots. Slots past the last token's are unused."""
    selected: Tensor | None = None
    """[batch, sequence, k]: under sparse attention, the keys that each token sees. They are counted from its document's
    start, and -1 is none."""
    distances: Tensor | None = None
    """[batch, sequence], int32, on the CPU: how far before each token the previous one of its document lies, or 0 at a
    document's start. Only layers with a state need it. None means that each sequence is one document."""
    sees_next: Tensor | None = None
    """[batch, sequence], uint8, on the CPU: 1 where a token and the next lie in one image, all of whose tokens see each
    other. None means that attention is causal."""
    image_windows: frozenset[int] = frozenset()
    """The windows of the layers to which `sees_next` applies, with 0 for those without one."""

    @classmethod
    def one_per_sequence(cls, like: Tensor, real: Tensor | None = None) -> "Documents":
        """Make one document of each sequence of `like`."""
        batch, length = like.shape[:2]
        ids = torch.arange(batch, dtype=torch.int32, device=like.device)[:, None].expand(batch, length)
        return cls(ids.contiguous(), torch.tensor(Bounds(batch, length, packed=False), device="cpu"), real)

    @classmethod
    def packed(cls, starts: Tensor, bounds: Bounds | None = None, real: Tensor | None = None) -> "Documents":
        """Make documents that begin where `starts` is true. Without `bounds` this synchronizes, except in a capture."""
        if bounds is None:
            bounds = Bounds(0, 0) if starts.is_cuda and torch.cuda.is_current_stream_capturing() else measure(starts)
        ids = starts.flatten().cumsum(0, dtype=torch.int32).view(starts.shape) - 1
        return cls(ids, torch.tensor(bounds, device="cpu"), real)

    @property
    def known(self) -> Bounds:
        return Bounds(*self.bounds.tolist())

    def knowing(self, **facts: Any) -> "Documents":
        """Return the same documents, with these fields of `Bounds` changed."""
        return replace(self, bounds=torch.tensor(self.known._replace(**facts), device="cpu"))

    @property
    def tensors(self) -> list[Tensor]:
        """The fields that attention needs, to pass to an op. The op gets this object back from `from_tensors`."""
        fields = self.ids, self.bounds, self.real, self.slot_tokens, self.token_slots, self.selected, self.sees_next
        return [tensor for tensor in fields if tensor is not None]

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "Documents":
        ids, bounds, *optional = tensors
        sees_next = optional.pop() if optional and optional[-1].dtype == torch.uint8 else None
        selected = optional.pop() if optional and optional[-1].ndim == 3 else None
        real = optional.pop(0) if len(optional) % 2 else None
        slot_tokens, token_slots = optional or (None, None)
        return cls(ids, bounds, real, slot_tokens, token_slots, selected, sees_next=sees_next)

    def with_distances(self, host_starts: Tensor | None = None) -> "Documents":
        """Return the same documents with their `distances`. Without `host_starts`, this may synchronize."""
        if self.distances is not None or not self.known.packed:
            return self
        if host_starts is None:
            host_starts = self.ids.cpu().diff(prepend=torch.full((len(self.ids), 1), -1, device="cpu")) != 0
        return replace(self, distances=(~host_starts).to(torch.int32, memory_format=torch.contiguous_format))

    def by_token(self, x: Tensor) -> Tensor:
        """Given a value for each slot, such as `real`, return that of each token."""
        return x if self.token_slots is None else x[:, self.token_slots]

    def indices(self, from_first_real: bool = False) -> Tensor:
        """Return each slot's index in its document. Padding before its first real token may get negative ones."""
        index = torch.arange(self.ids.numel(), device=self.ids.device)
        ids = self.ids.flatten().long()
        counted = index
        if from_first_real and self.real is not None:
            counted = index.where(self.real.flatten(), len(index))
        firsts = torch.full_like(index, len(index)).scatter_reduce(0, ids, counted, "amin")
        return (index - firsts[ids]).view(self.ids.shape)

    def chunked(self, size: int) -> "Documents":
        """Split each document after every `size` tokens, counted from its first real one."""
        known = self.known
        if 0 < known.longest <= size:
            return self
        indices = self.indices(from_first_real=True)
        starts = (self.indices() == 0) | ((indices > 0) & (indices % size == 0))
        ids = starts.flatten().cumsum(0, dtype=torch.int32).view(starts.shape) - 1
        documents = known.documents and known.documents + ids.numel() // size
        longest = size if self.real is None else known.longest
        return replace(self, ids=ids).knowing(documents=documents, longest=longest, packed=True)

    def offsets(self) -> Tensor:
        """Return `cu_seqlens` for the flattened batch. Documents that the upper bound has to spare are empty."""
        numbers = torch.arange(self.known.documents + 1, dtype=torch.int32, device=self.ids.device)
        return torch.searchsorted(self.ids.flatten(), numbers, out_int32=True)

    def cu_seqlens(self, num_queries: int, num_keys: int, split_left_padding: bool = False) -> tuple[Tensor, Tensor]:
        """Return `cu_seqlens` for the queries and for the keys. A document's last query belongs to its last key.

        With `split_left_padding`, the padding before each sequence's first real token is a document of its own.
        """
        offsets = self.offsets()
        if self.token_slots is not None:
            offsets = offsets.clamp(max=self.token_slots[-1:].int() + 1)
            return torch.searchsorted(self.token_slots, offsets, out_int32=True), offsets
        length = self.ids.shape[1]
        if split_left_padding:
            sequence_starts = torch.arange(0, self.ids.numel(), length, dtype=torch.int32, device=offsets.device)
            offsets = torch.cat([offsets, sequence_starts + self.left_padding()]).sort().values
        if num_queries == length:
            return offsets, offsets
        # The keys are each sequence's first tokens, and the queries are the last of those. Clip the documents to both.
        sequence = offsets // length
        position = offsets % length
        cu_seqlens_q = sequence * num_queries + (position - num_keys + num_queries).clamp(0, num_queries)
        return cu_seqlens_q, sequence * num_keys + position.clamp(max=num_keys)

    def lengthened(self, length: int) -> "Documents":
        """Extend each sequence's last document up to `length`. No earlier token can see the new ones."""
        added = length - (self.ids.shape[1] if self.token_slots is None else len(self.token_slots))
        if not added:
            return self
        known = self.known
        ids = torch.cat([self.ids, self.ids[:, -1:].expand(-1, added)], dim=1)
        real = None if self.real is None else F.pad(self.real, (0, added), value=bool(known.left_padded))
        longest = known.longest + added if known.longest else 0
        distances = None if self.distances is None else F.pad(self.distances, (0, added), value=1)
        sees_next = None if self.sees_next is None else F.pad(self.sees_next, (0, added))
        lengthened = Documents(ids, self.bounds, real, distances=distances, sees_next=sees_next)
        return replace(lengthened, image_windows=self.image_windows).knowing(longest=longest)

    def left_padding(self) -> Tensor:
        """Count the tokens before each sequence's first real one. The batch must be `left_padded`."""
        assert self.real is not None
        return self.real.logical_not().sum(1, dtype=torch.int32)


def replace_selected(documents: Documents, selected: Tensor) -> Documents:
    """This is `dataclasses.replace`, which the compiler can't trace."""
    return Documents(
        documents.ids, documents.bounds, documents.real, documents.slot_tokens, documents.token_slots, selected
    )


class ScoreOptions(NamedTuple):
    """How a layer turns queries and keys into attention weights. A window, cap or dropout of 0 is off."""

    scale: float
    window: float = 0
    """A query sees this many keys, its own included."""
    softcap: float = 0
    dropout: float = 0

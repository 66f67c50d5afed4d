"""Which tokens of a batch may attend to each other."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Bounds(NamedTuple):
    """What the host knows of a batch, from which it chooses a kernel."""

    documents: int
    """There are at most so many, or 0 if that isn't known."""
    longest: int
    packed: bool = True
    """False if each sequence's real tokens are known to be one document."""
    left_padded: bool = False
    """True if all hidden keys are known to come before their sequence's first real token."""
    flash4: bool = False
    """Whether the engine has turned FlashAttention 4 on."""


def restarts(positions: Tensor, mask: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """True at each token whose position is 0, or is no larger than that of the real token just before it."""
    positions = positions.expand(shape)
    falls = positions[:, 1:] <= positions[:, :-1]
    if mask is not None:
        falls = falls & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return (positions == 0) | F.pad(falls, (1, 0), value=False)


def document_starts(positions: Tensor, mask: Tensor | None, shape: tuple[int, ...], jumps: bool = False) -> Tensor:
    """True at the start of each row, and at each real token whose position restarts.

    With `jumps`, a position that skips ahead starts a document too. That is the rule of most of transformers' models,
    when they are given no mask.
    """
    starts = restarts(positions, mask, shape)[:, 1:]
    if mask is not None:
        starts = starts & (mask[:, 1:] != 0)
    elif jumps:
        starts = starts | (positions.diff() > 1)
    return F.pad(starts, (1, 0), value=True)


def measure(starts: Tensor, mask: Tensor | None = None) -> Bounds:
    """On a GPU this makes the host wait."""
    flags = starts.cpu().numpy()
    at = np.flatnonzero(flags)
    follows_real = True if mask is None else (mask[:, :-1].cpu().numpy() != 0).cumsum(1) > 0
    packed = bool((flags[:, 1:] & follows_real).any())
    return Bounds(len(at), int(np.diff(at, append=starts.numel()).max(initial=0)), packed)


@dataclass(frozen=True)
class Documents:
    """No shape in here depends on the number of documents, so neither does compiled code."""

    ids: Tensor
    """[batch, sequence], int32: each token's document, numbered through all rows from 0."""
    bounds: Tensor
    """`Bounds`, on the CPU. Only opaque ops read it, so compiled code doesn't depend on it."""
    real: Tensor | None = None
    """[batch, sequence]: False at the keys that no query sees."""

    @classmethod
    def of_rows(cls, like: Tensor, real: Tensor | None = None) -> "Documents":
        """One document in each row of `like`."""
        rows, length = like.shape[:2]
        ids = torch.arange(rows, dtype=torch.int32, device=like.device)[:, None].expand(rows, length)
        return cls(ids.contiguous(), torch.tensor(Bounds(rows, length, packed=False), device="cpu"), real)

    @classmethod
    def packed(cls, starts: Tensor, bounds: Bounds | None = None, real: Tensor | None = None) -> "Documents":
        if bounds is None:
            bounds = Bounds(0, 0) if starts.is_cuda and torch.cuda.is_current_stream_capturing() else measure(starts)
        ids = starts.flatten().cumsum(0, dtype=torch.int32).view(starts.shape) - 1
        return cls(ids, torch.tensor(bounds, device="cpu"), real)

    @property
    def known(self) -> Bounds:
        return Bounds(*self.bounds.tolist())

    def knowing(self, **facts: Any) -> "Documents":
        """The same documents, with these fields of `Bounds` changed."""
        return replace(self, bounds=torch.tensor(self.known._replace(**facts), device="cpu"))

    @property
    def tensors(self) -> list[Tensor]:
        """For an op, which gets this object back as `Documents(*tensors)`."""
        return [self.ids, self.bounds] if self.real is None else [self.ids, self.bounds, self.real]

    def offsets(self) -> Tensor:
        """Where each document starts in the flattened batch, and where the last ends. Those to spare are empty."""
        numbers = torch.arange(self.known.documents + 1, dtype=torch.int32, device=self.ids.device)
        return torch.searchsorted(self.ids.flatten(), numbers, out_int32=True)

    def lengthened(self, length: int) -> "Documents":
        """Each row's last document goes on up to `length`. No earlier token can see the new ones."""
        if not (more := length - self.ids.shape[1]):
            return self
        known = self.known
        ids = torch.cat([self.ids, self.ids[:, -1:].expand(-1, more)], dim=1)
        real = None if self.real is None else F.pad(self.real, (0, more), value=bool(known.left_padded))
        return Documents(ids, self.bounds, real).knowing(longest=known.longest and known.longest + more)

    def left_padding(self) -> Tensor:
        """[batch]: the number of tokens before each sequence's first real one. It needs `left_padded`."""
        assert self.real is not None
        return self.real.logical_not().sum(1, dtype=torch.int32)


class Scores(NamedTuple):
    """How a layer scores its keys. 0 turns a window, a cap or dropout off."""

    scale: float
    window: float = 0
    """A query sees this many keys, its own included."""
    softcap: float = 0
    dropout: float = 0

"""Samples of one length: windows cut from a stream of text, or conversations packed side by side."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradloom.data import image_tokens
from gradloom.data.cache import CacheEntry
from gradloom.data.image_batches import ExampleImages, ImageNotes
from gradloom.data.order import permute, shuffle_key

Open = Callable[[Path, str], np.ndarray]
"""Maps a file into memory as an array of a dtype."""

_PACK_AMONG = 8192  # examples


class Segment(NamedTuple):
    """Tokens that attend to each other, and which of them are scored (None: all but the first)."""

    tokens: np.ndarray
    scored: np.ndarray | None
    images: ExampleImages | None = None


@dataclass(frozen=True)
class TextWindows:
    """Tokens `start` to `stop` of a file, cut every `seq_len`. The last window may be short.

    With `overlaps`, a short last window instead begins early enough to be full. The tokens that it shares with the
    window before are context only, so the rest of the text is learnt once and without padding.
    """

    path: Path
    dtype: str
    start: int
    stop: int
    seq_len: int
    overlaps: bool = False

    def __len__(self) -> int:
        full, rest = divmod(self.stop - self.start, self.seq_len)
        scores_rest = rest > 1 or (rest == 1 and full > 0 and self.overlaps)
        return full + 1 if scores_rest else full

    @property
    def is_ragged(self) -> bool:
        """Whether its last window has padding, or tokens that are only context."""
        return len(self) * self.seq_len > self.stop - self.start

    @property
    def is_padded(self) -> bool:
        return self.is_ragged and not (self.overlaps and len(self) > 1)

    def sample(self, index: int, open_: Open) -> list[Segment]:
        at = self.start + index * self.seq_len
        tokens = open_(self.path, self.dtype)
        rest = self.stop - at
        if rest < self.seq_len and self.overlaps and index > 0:
            scored = np.arange(self.seq_len) >= self.seq_len - rest
            return [Segment(tokens[self.stop - self.seq_len : self.stop], scored)]
        return [Segment(tokens[at : min(at + self.seq_len, self.stop)], None)]


@dataclass(frozen=True)
class PackedChats:
    """The packed samples that `plan_packs` wrote for one split."""

    tokens: Path
    plan: Path
    split: str
    dtype: str
    count: int
    seq_len: int
    images: ImageNotes | None = None

    is_ragged = True
    is_padded = True

    def __len__(self) -> int:
        return self.count

    def sample(self, index: int, open_: Open) -> list[Segment]:
        first, stop = open_(self.plan / f"{self.split}-rows.bin", "<i8")[index : index + 2]
        members = open_(self.plan / f"{self.split}-members.bin", "<i8")[first:stop]
        examples = open_(self.tokens / "index.bin", "<i8").reshape(-1, 3)[members]
        tokens = open_(self.tokens / "chat.bin", self.dtype)
        mask = open_(self.tokens / "mask.bin", "u1")
        spans = [slice(start, start + min(length, self.seq_len)) for start, length, _ in examples.tolist()]
        images = [self.images.of(example, open_) if self.images else None for example in members.tolist()]
        return [Segment(tokens[span], mask[span], some) for span, some in zip(spans, images, strict=True)]


class SampleChain:
    """Several runs of samples, numbered as one."""

    def __init__(self, runs: Sequence[TextWindows | PackedChats]) -> None:
        self.runs = [run for run in runs if len(run)]
        self._starts = [0, *accumulate(len(run) for run in self.runs)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def has_chat(self) -> bool:
        return any(isinstance(run, PackedChats) for run in self.runs)

    @property
    def has_images(self) -> bool:
        return any(isinstance(run, PackedChats) and run.images is not None for run in self.runs)

    @property
    def is_ragged(self) -> bool:
        return any(run.is_ragged for run in self.runs)

    @property
    def is_padded(self) -> bool:
        return any(run.is_padded for run in self.runs)

    def sample(self, index: int, open_: Open) -> list[Segment]:
        at = bisect_right(self._starts, index) - 1
        return self.runs[at].sample(index - self._starts[at], open_)


def held_out_count(total: int, fraction: float) -> int:
    """How many of `total` to hold out. Each side gets at least one, if there are two."""
    return min(max(round(total * fraction), 1), total - 1) if fraction and total > 1 else 0


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: the positions in `lengths` that share each sample."""
    samples: list[list[int]] = []
    free: list[tuple[int, int]] = []  # (room, sample), sorted
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        at = bisect_left(free, (lengths[item], 0))
        if at == len(free):
            room = capacity
            sample = len(samples)
            samples.append([])
        else:
            room, sample = free.pop(at)
        samples[sample].append(item)
        insort(free, (room - lengths[item], sample))
    return samples


def conversation_lengths(tokens: CacheEntry) -> np.ndarray:
    """For each conversation of an entry, the tokens of all its examples together."""
    lengths = np.memmap(tokens.folder / "index.bin", "<i8", "r")[1::3]
    return np.bincount(np.memmap(tokens.folder / "origin.bin", "<i8", "r"), lengths).astype(np.int64)


def plan_packs(
    folder: Path, tokens: CacheEntry, seq_len: int, pack: bool, fraction: float, version: int, pairs: bool = False
) -> dict[str, Any]:
    """Assign an entry's chat examples to the samples of the splits "train" and "eval".

    A conversation can become several examples, each of which repeats the earlier answers in its prompt. From
    `version` 2, all of them go to the same split. From 3, as many as fit go to the same sample, where the engine
    computes what they have in common once. With `pairs`, a sample is a record's chosen and rejected example.
    """
    by_conversation = version > 1
    counts: Counter[str] = Counter()
    for split in ("train", "eval"):
        _append(folder / f"{split}-rows.bin", [0])
    total = tokens.meta["examples"]
    if by_conversation:
        conversations = tokens.meta["counts"]["conversations"]
        held_conversations = _choose(held_out_count(conversations, fraction), conversations, shuffle_key("held out"))
    for start in range(0, total, _PACK_AMONG):
        stop = min(start + _PACK_AMONG, total)
        index = np.fromfile(tokens.folder / "index.bin", "<i8", 3 * (stop - start), offset=24 * start).reshape(-1, 3)
        lengths = np.minimum(index[:, 1], seq_len)
        kept = index[:, 2] < seq_len
        losses: dict[str, Any] = {"dropped": ~kept, "truncated": kept & (index[:, 1] > seq_len)}
        if tokens.meta.get("images"):  # An example is never cut before the end of its last image.
            ends = np.fromfile(tokens.folder / image_tokens.INDEX, "<i8", 4 * (stop - start), offset=32 * start)[2::4]
            losses["image_cut"] = kept & (ends > seq_len)
            losses["truncated"] &= ~losses["image_cut"]
            kept = kept & ~losses["image_cut"]
        if pairs:  # Each counts once, and neither side is of use alone.
            losses = {name: flags.reshape(-1, 2).any(1) for name, flags in losses.items()}
            is_whole = kept[::2] & kept[1::2]
            losses["truncated"] &= is_whole
            kept = is_whole.repeat(2)
        counts.update({name: int(flags.sum()) for name, flags in losses.items()})
        if by_conversation:
            origins = np.fromfile(tokens.folder / "origin.bin", "<i8", stop - start, offset=8 * start)
            is_held = held_conversations[origins]
        else:
            held = held_out_count(total, fraction)
            is_held = _choose(stop * held // total - start * held // total, len(index), shuffle_key("held out", start))
        for split, chosen in (("train", np.flatnonzero(kept & ~is_held)), ("eval", np.flatnonzero(kept & is_held))):
            samples = [[i] for i in range(len(chosen))]
            if pairs:
                samples = [[i, i + 1] for i in range(0, len(chosen), 2)]
            elif pack:
                sizes = lengths[chosen].tolist()
                groups = _by_conversation(origins[chosen].tolist(), sizes, seq_len) if version > 2 else samples
                packs = best_fit([sum(sizes[item] for item in group) for group in groups], seq_len)
                samples = [[item for group in members for item in groups[group]] for members in packs]
            _append(folder / f"{split}-members.bin", start + chosen[[item for sample in samples for item in sample]])
            _append(
                folder / f"{split}-rows.bin",
                counts[f"{split}_members"] + np.cumsum([len(sample) for sample in samples]),
            )
            counts.update({f"{split}_members": len(chosen), f"{split}_rows": len(samples)})
            counts[f"{split}_filled"] += int(lengths[chosen].sum()) // (2 if pairs else 1)
    return dict(counts)


def _by_conversation(origins: Sequence[int], lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Groups consecutive examples of one conversation that fit a sample, from its last, which share the most."""
    groups: list[list[int]] = []
    room = 0
    for item in reversed(range(len(origins))):
        if not groups or origins[item] != origins[item + 1] or lengths[item] > room:
            groups.append([])
            room = capacity
        groups[-1].append(item)
        room -= lengths[item]
    return groups[::-1]


def _choose(count: int, total: int, key: int) -> np.ndarray:
    """A mask of `total` elements, with a random `count` of them set."""
    chosen = np.zeros(total, bool)
    chosen[[permute(number, total, key) for number in range(count)]] = True
    return chosen


def _append(path: Path, values: Any) -> None:
    with path.open("ab") as file:
        file.write(np.asarray(values, "<i8").tobytes())

"""Batches by sample number."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradloom.core.errors import GradloomError
from gradloom.data.image_batches import IMAGE_KEYS, ExampleImages, image_inputs, image_key
from gradloom.data.order import Blend, permute, shuffle_key
from gradloom.data.processor import Processor
from gradloom.data.report import summary_lines
from gradloom.data.samples import SampleChain, Segment

if TYPE_CHECKING:
    import torch

IGNORED = -100
_OPEN_FILES = 128


class _Maps:
    """The most recently used files, mapped into memory. Each map holds a file descriptor."""

    def __init__(self) -> None:
        self._maps: OrderedDict[Path, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()  # Several threads make the batches that have images.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Maps, ()

    def __call__(self, path: Path, dtype: str) -> np.ndarray:
        with self._lock:
            return self._mapped(path, dtype)

    def _mapped(self, path: Path, dtype: str) -> np.ndarray:
        mapped = self._maps.pop(path, None)
        if mapped is None:
            try:
                mapped = np.asarray(np.memmap(path, dtype, "r"))
            except (OSError, ValueError) as error:
                raise GradloomError(
                    f"Can't read the tokens in {path}: {error}. Keep the data cache in place while a run uses it."
                ) from None
        self._maps[path] = mapped
        if len(self._maps) > _OPEN_FILES:
            self._maps.popitem(last=False)
        return mapped


@dataclass(kw_only=True, eq=False, repr=False)
class Dataset:
    """What `prepare` returns. It has no position: a sample depends only on the data, the seed and its number.

    It is small and can be pickled, so it can be sent to other processes of the same machine.
    """

    sources: Sequence[SampleChain]
    weights: Sequence[Fraction]
    held_out: SampleChain
    seq_len: int
    seed: int
    pack: bool
    pad_id: int
    pairs: bool = False
    """A sample is a preference pair. A batch then has its chosen sequences, followed by the rejected ones."""
    stats: dict[str, Any]
    """Counts of records, tokens and samples, as plain values."""
    fingerprint: dict[str, Any]
    """Identifies the stream of samples. Compare two with `fingerprint_changes`."""
    stop_token_ids: tuple[int, ...] = ()
    """The tokens that end the learnt answers. The tuned model must stop on each: add them to its `eos_token_id`."""
    processor: Processor | None = None
    """It is set if any sample has images. Each batch then has the processor's keys for those that are in it."""
    _maps: _Maps = field(default_factory=_Maps, init=False)

    def __post_init__(self) -> None:
        self._blend = Blend(self.weights)

    @property
    def chat(self) -> bool:
        """Some training samples are conversations."""
        return any(source.has_chat for source in self.sources)

    @property
    def samples_per_epoch(self) -> int:
        return sum(len(source) for source in self.sources)

    @property
    def eval_samples(self) -> int:
        return len(self.held_out)

    @property
    def is_padded(self) -> bool:
        """Some training samples are shorter than `seq_len`."""
        return any(source.is_padded for source in self.sources)

    def batch(
        self, indices: Iterable[int], *, mask_padding: bool = True, trim_padding: bool | Sequence[int] = False
    ) -> "dict[str, torch.Tensor]":
        """Training samples, for `causal_lm_loss`. Numbers run on through the epochs, each in a new order.

        Short samples are padded on the right. `mask_padding` marks that in an `attention_mask`. Packed sequences have a
        `packed_mask` instead, and their padding has position 0. `trim_padding=True` ends the batch with its longest
        sample, so a single sample has no padding. Given several lengths instead, it takes the shortest of them that
        holds that sample.
        """
        samples = self._sequences([self._sample(int(index)) for index in indices])
        labels = any(source.is_ragged for source in self.sources)
        arrays = self._collate(samples, labels=labels, positions=self.chat and self.pack)
        return self._tensors(arrays, samples, self.chat, mask_padding, trim_padding)

    def eval_batch(
        self, indices: Iterable[int], *, mask_padding: bool = True, trim_padding: bool | Sequence[int] = False
    ) -> "dict[str, torch.Tensor]":
        """Held-out samples, in a fixed, shuffled order. A number beyond the last gives one with nothing scored."""
        size = self.eval_samples
        key = shuffle_key("evaluation")
        samples = [self.held_out.sample(permute(int(i), size, key), self._maps) if i < size else [] for i in indices]
        samples = self._sequences(samples)
        arrays = self._collate(samples, labels=True, positions=self.pack and self.held_out.has_chat)
        return self._tensors(arrays, samples, self.held_out.has_chat, mask_padding, trim_padding)

    def unshuffled_batch(self, indices: Iterable[int], trim_padding: bool | Sequence[int]) -> "dict[str, torch.Tensor]":
        """Unpacked samples as they are stored: each source's, then the held-out ones, and then empty ones."""
        chain = SampleChain([run for source in (*self.sources, self.held_out) for run in source.runs])
        samples = self._sequences([chain.sample(index, self._maps) if index < len(chain) else [] for index in indices])
        return self._tensors(self._collate(samples, labels=True, positions=False), samples, True, True, trim_padding)

    def _sequences(self, samples: list[list[Segment]]) -> list[list[Segment]]:
        return [sample[side : side + 1] for side in range(2) for sample in samples] if self.pairs else samples

    def documents(self, index: int) -> list[np.ndarray]:
        """The tokens of each document in a training sample."""
        return [segment.tokens for segment in self._sample(index)]

    def images(self, index: int) -> list[ExampleImages]:
        """The images of each document that has any, in a training sample. This opens none of them."""
        return [segment.images for segment in self._sample(index) if segment.images is not None]

    def summary(self) -> list[str]:
        """What was read, truncated and dropped, as plain text."""
        return summary_lines(self.stats)

    def _sample(self, index: int) -> list[Segment]:
        if index < 0:
            raise IndexError(f"Samples are numbered from 0, not {index}.")
        number, drawn = self._blend.locate(index)
        source = self.sources[number]
        epoch, at = divmod(drawn, len(source))
        return source.sample(permute(at, len(source), shuffle_key(self.seed, number, epoch)), self._maps)

    def _collate(self, samples: list[list[Segment]], labels: bool, positions: bool) -> dict[str, np.ndarray]:
        shape = (len(samples), self.seq_len)
        arrays = {"input_ids": np.full(shape, self.pad_id, np.int64)}
        if labels:
            arrays["labels"] = np.full(shape, IGNORED, np.int64)
        if positions:
            arrays["position_ids"] = np.empty(shape, np.int64)
        for number, segments in enumerate(samples):
            at = 0
            for tokens, scored, _ in segments:
                here = np.s_[number, at : at + len(tokens)]
                arrays["input_ids"][here] = tokens
                if labels:
                    wide = arrays["input_ids"][here]
                    arrays["labels"][here] = wide if scored is None else np.where(scored, wide, IGNORED)
                    arrays["labels"][number, at] = IGNORED
                if positions:
                    arrays["position_ids"][here] = np.arange(len(tokens))
                at += len(tokens)
            if positions:
                arrays["position_ids"][number, at:] = np.arange(self.seq_len - at)
        return arrays

    def _tensors(
        self,
        arrays: dict[str, np.ndarray],
        samples: list[list[Segment]],
        chat: bool,
        mask: bool,
        trim: bool | Sequence[int],
    ) -> "dict[str, torch.Tensor]":
        import torch

        lengths = np.array([sum(len(segment.tokens) for segment in segments) for segments in samples], np.int64)
        longest = int(lengths.max(initial=2))  # An empty sample keeps a token and one to predict.
        if isinstance(trim, bool):
            width = longest if trim else self.seq_len
        else:
            width = min([self.seq_len, *(length for length in trim if length >= longest)])
        real = np.arange(self.seq_len) < lengths[:, None]
        # Conversations get a mask even where they happen to fill the batch, so that all batches have the same keys.
        if mask and (chat or not real[:, :width].all()):
            # A transformers model that is given an `attention_mask` lets packed conversations see each other.
            is_packed = "position_ids" in arrays
            arrays["packed_mask" if is_packed else "attention_mask"] = real.astype(np.int64)
            if is_packed:
                arrays["position_ids"] *= real
        batch = {name: torch.from_numpy(np.ascontiguousarray(values[:, :width])) for name, values in arrays.items()}
        if self.processor is not None:
            documents = [[(len(segment.tokens), segment.images) for segment in segments] for segments in samples]
            batch |= image_inputs(self.processor, documents, width)
            if self.pairs:
                batch[IMAGE_KEYS] = torch.tensor([image_key([images for _, images in row]) for row in documents])
        return batch

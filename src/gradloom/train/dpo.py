"""`--loss dpo`: direct preference optimisation, with no second model.

The reference is the model as the run starts. One pass without gradients gives its log-probability of every answer. Each
checkpoint stores those, 12 bytes for an answer, so a run that resumes needs neither the pass nor the starting weights.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradloom
from gradloom.core.errors import UsageError
from gradloom.core.remote import first_remote_origin
from gradloom.data.dataset import IGNORED
from gradloom.data.image_batches import IMAGE_KEYS
from gradloom.train.build import Batch, pinned
from gradloom.train.images import Prefetcher, batches_at_once
from gradloom.train.job import Job

_VERSION = 1


def answer_keys(batch: Batch) -> np.ndarray:
    """Returns a hash of each sequence's tokens, labels and images. It depends on neither its number nor padding."""
    rows = zip(*(batch[name].numpy() for name in ("input_ids", "labels", "attention_mask")), strict=True)
    texts = [np.stack([ids, labels])[:, mask != 0].astype("<i8").tobytes() for ids, labels, mask in rows]
    if IMAGE_KEYS in batch:
        texts = [
            text + b"%d" % key if key else text for text, key in zip(texts, batch[IMAGE_KEYS].tolist(), strict=True)
        ]
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), "<i8")


class Reference:
    """The reference's summed log-probability of each answer, by its key."""

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        self._keys, first = np.unique(keys, return_index=True)
        self._values = values[first]

    @classmethod
    def compute(cls, job: Job, engine: gradloom.Engine, *, held_out_only: bool = False) -> "Reference":
        """Runs the engine's model over all pairs. Collective."""
        data = job.data
        size = job.eval_micro_batch_size
        numbers = range(data.samples_per_epoch if held_out_only else 0, data.samples_per_epoch + data.eval_samples)
        starts = range(0, len(numbers), size * engine.data_size)
        firsts = (numbers.start + start + engine.data_rank * size for start in starts)

        def make(first: int) -> Batch:
            return data.unshuffled_batch(range(first, first + size), job.trim_padding)

        prefetcher = Prefetcher(make, engine.device, threaded=data.processor is not None)
        return cls.of_batches(engine, prefetcher.in_chunks(firsts, batches_at_once(data)))

    @classmethod
    def of_batches(cls, engine: gradloom.Engine, chunks: Iterable[Sequence[Batch]]) -> "Reference":
        """Runs the engine's model over chunks of batches, of which each data rank has equally many. Collective."""
        parts = [(np.zeros(0, "<i8"), np.zeros(0, np.float32))]
        engine.model.eval()
        for batches in chunks:
            parts += _summed_logprobs(engine, batches)
        engine.model.train()
        mine = tuple(np.concatenate(column) for column in zip(*parts, strict=True))
        keys, values = engine.all_reduce_object(mine, _joined, "the reference's log-probabilities")
        return cls(keys, values)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Reference":
        if stored["version"] != _VERSION:
            raise UsageError(f"The stored reference has version {stored['version']}. Upgrade gradloom.")
        return cls(stored["keys"].numpy(), stored["values"].numpy())

    def to_stored(self) -> dict[str, Any]:
        return {"version": _VERSION, "keys": torch.from_numpy(self._keys), "values": torch.from_numpy(self._values)}

    def added_to(self, batch: Batch) -> Batch:
        keys = answer_keys(batch)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        is_filler = (batch["labels"] == IGNORED).all(1).numpy()
        if not ((self._keys[places] == keys) | is_filler).all():
            raise UsageError(
                "The run has no log-probabilities of its reference for some of these pairs. Give it the held-out data "
                "and --seq-len that it began with. To score other pairs, use gradloom eval --reference."
            )
        return batch | {"reference_logprobs": torch.from_numpy(np.where(is_filler, 0, self._values[places]))}


def _summed_logprobs(engine: gradloom.Engine, batches: Sequence[Batch]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the keys and sums of the batches whose loss this rank computes."""
    sums: dict[int, Tensor] = {}

    def record(model: nn.Module, numbered: tuple[int, Batch]) -> Tensor:
        number, batch = numbered
        totals = gradloom.token_logprobs(model, _for_model(batch)).sum(1)
        if first_remote_origin(totals) is None:  # Under pp, only the last stage has them.
            sums[number] = totals
        return totals.sum()

    engine.evaluate(record, [(number, pinned(batch, engine.device)) for number, batch in enumerate(batches)])
    return [(answer_keys(batches[number]), totals.float().cpu().numpy()) for number, totals in sums.items()]


def _for_model(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in ("reference_logprobs", IMAGE_KEYS)}


def _joined(first: Any, second: Any) -> Any:
    return tuple(map(np.concatenate, zip(first, second, strict=True)))


def dpo_loss(
    model: nn.Module, batch: Batch, *, beta: float, token_logprobs: Callable[[nn.Module, Batch], Tensor] | None = None
) -> tuple[Tensor, Tensor, dict[str, tuple[Tensor, Tensor]]]:
    """A batch has its chosen sequences, and then the rejected ones. The metrics are TRL's."""
    logprobs = (token_logprobs or gradloom.token_logprobs)(model, _for_model(batch)).sum(1)
    chosen, rejected = (beta * (logprobs - batch["reference_logprobs"])).chunk(2)
    is_scored = batch["labels"] != IGNORED
    is_pair = is_scored.any(1).chunk(2)[0]  # An evaluation's last batch is filled up with empty ones.
    count = is_pair.sum()
    margins = chosen - rejected
    metrics = {"margin": margins, "accuracy": margins > 0, "chosen_reward": chosen, "rejected_reward": rejected}
    sums = {name: (values.detach().sum(), count) for name, values in metrics.items()}
    sums["scored_tokens"] = is_scored.sum(), count
    return -(F.logsigmoid(margins) * is_pair).sum(), count, sums

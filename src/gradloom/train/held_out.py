"""The loss on the held-out data."""

import torch
from torch import Tensor

import gradloom
from gradloom.train.build import pinned
from gradloom.train.job import Job

_BATCHES_AT_ONCE = 64


def held_out_batches(job: Job, data_rank: int, data_size: int) -> list[list[int]]:
    """The sample numbers of one data rank's evaluation. Each held-out sample is in exactly one rank's.

    All ranks get equally many, equally large micro-batches, filled up with a row in which nothing is scored.
    """
    count = min(job.data.eval_samples, job.config.eval_samples or job.data.eval_samples)
    size, filler = job.eval_micro_batch_size, job.data.eval_samples
    starts = [at + data_rank * size for at in range(0, count, size * data_size)]
    return [[index if index < count else filler for index in range(at, at + size)] for at in starts]


def held_out_loss(job: Job, engine: gradloom.Engine) -> tuple[Tensor, Tensor]:
    """The sum over all scored tokens divided once by their number, and that number. Collective."""
    rows = held_out_batches(job, engine.data_rank, engine.data_size)
    total, count = torch.zeros(2, dtype=torch.float64, device=engine.device)
    engine.model.eval()
    for at in range(0, len(rows), _BATCHES_AT_ONCE):
        batches = [job.data.eval_batch(some, **job.padding) for some in rows[at : at + _BATCHES_AT_ONCE]]
        result = engine.evaluate(gradloom.causal_lm_loss, [pinned(batch, engine.device) for batch in batches])
        total = total + result.metrics.get("lm_loss", result.loss).double() * result.count
        count = count + result.count
    engine.model.train()
    return total / count, count

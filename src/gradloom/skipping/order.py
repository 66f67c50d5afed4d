"""An order for a step's samples, in which neighbours share prefixes and cost about the same.

Consecutive samples make a micro-batch, and consecutive micro-batches go to consecutive data ranks. So a prefix is
computed in as few micro-batches as possible, and the ranks that meet in a micro-batch's collectives are equally busy.
The order depends on the samples alone, and not on the layout.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from gradloom.skipping.plan import work
from gradloom.skipping.tree import sort_by_prefix

_RELATED = 0.25
"""Samples stay together if they have this share of the shorter one in common."""


def sample_cost(documents: Sequence[np.ndarray], width: int) -> float:
    """Estimate the decoder's time for one sample's documents, whose common prefixes count once."""
    order, prefixes = sort_by_prefix(list(documents))
    lengths = [len(documents[index]) for index in order]
    scores = sum(length**2 - prefix**2 for length, prefix in zip(lengths, prefixes, strict=True)) / 2
    return work(sum(lengths) - sum(prefixes), scores, width)


def arrange(samples: Sequence[Sequence[np.ndarray]], width: int, tower_costs: Sequence[float] = ()) -> list[int]:
    """Return the samples' indices, dearest first. Each sample is a list of documents, and the first one places it.

    `tower_costs` has the work for each sample's images, in tokens. A sample with images shares no prefix.
    """
    costs = [sample_cost(documents, width) for documents in samples]
    with_images = {index for index, cost in enumerate(tower_costs) if cost}
    for index in with_images:
        costs[index] = tower_costs[index] + sum(sample_cost([document], width) for document in samples[index])
    firsts = [documents[0] for documents in samples]
    groups: list[list[int]] = []
    for index, prefix in zip(*sort_by_prefix(firsts), strict=True):
        is_alone = not groups or not prefix or not with_images.isdisjoint((index, groups[-1][-1]))
        if is_alone or prefix < _RELATED * min(len(firsts[index]), len(firsts[groups[-1][-1]])):
            groups.append([])
        groups[-1].append(index)
    groups.sort(key=lambda group: -fmean(costs[index] for index in group))
    return [index for group in groups for index in sorted(group, key=lambda index: -costs[index])]


def deal(order: Sequence[int], micro_batch_size: int, data_rank: int, data_size: int) -> list[Sequence[int]]:
    """Return one data rank's micro-batches."""
    starts = range(data_rank * micro_batch_size, len(order), data_size * micro_batch_size)
    return [order[start : start + micro_batch_size] for start in starts]

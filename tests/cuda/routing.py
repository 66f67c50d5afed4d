"""The null driver's device holds only zeros, so a router there chooses nothing. This stands in for an even one."""

import math
from contextlib import contextmanager
from unittest.mock import patch

from gradloom.expert_parallel import dispatch
from gradloom.grads.grouped import Groups


@contextmanager
def even_routing():
    """Every set of experts is as likely as any other. The host still waits where it would."""
    read_counts, read_sizes = dispatch.read_counts, Groups.sizes

    def counts(counted, rank, index):
        read_counts(counted, rank, index)
        (tokens, k), ranks, slots = index.shape, len(counted), counted.shape[2] - 1
        rows = math.ceil(tokens * (1 - math.comb((ranks - 1) * slots, k) / math.comb(ranks * slots, k)))
        return [rows] * ranks, [rows] * ranks, [tokens * k // slots] * slots

    def sizes(groups, rows):
        count = len(read_sizes(groups, rows))
        return [rows * (i + 1) // count - rows * i // count for i in range(count)]

    with patch.object(dispatch, "read_counts", counts), patch.object(Groups, "sizes", sizes):
        yield

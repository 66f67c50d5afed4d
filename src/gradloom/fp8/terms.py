"""Outputs that several tensor-parallel ranks compute, such as scarce key-value heads.

Each copy gets one term of their gradient. Terms would round to FP8 otherwise than their sum does, so before the cast
the first copy gets the sum, and the others zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group
from gradloom.core.param_state import ParamState
from gradloom.core.spec import Strip
from gradloom.model.layers import is_conv1d


def copied_outputs(layer: nn.Module, entry: ParamState) -> list[Strip]:
    slicings = (cut.slicing for cut in entry.spec.cuts if cut.slicing.dim == is_conv1d(layer))
    return [strip for slicing in slicings for strip in slicing.strips if strip.partial and strip.copies > 1]


@dataclass(frozen=True)
class Terms:
    strips: Sequence[Sequence[Strip]]
    """Of each layer of a set."""
    group: Group

    def summed(self, dy: Tensor, members: Sequence[int], entries: Sequence[ParamState]) -> Tensor:
        """`dy` has these layers' columns side by side."""
        dy, group = dy.clone(memory_format=torch.contiguous_format), self.group
        parts = dy.split([entry.spec.local_shape[0] for entry in entries], 1) if len(members) > 1 else [dy]
        for member, entry, part in zip(members, entries, parts, strict=True):
            for strip in self.strips[member]:
                mine, (place, copy) = part.narrow(1, strip.local, strip.length), divmod(group.rank, strip.copies)
                sums = mine.new_zeros(group.size // strip.copies, *mine.shape)
                sums[place] = mine
                group.all_reduce(sums, f"the output gradient of {entry.spec.name}").wait()
                mine[...] = 0 if copy else sums[place]
        return dy

"""Gathering full parameters or gradients from the ranks' shards, under any layout."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.comm.redistribute import boxes_of, start_redistribute
from gradloom.core.boxes import Box
from gradloom.core.param_state import ParamState

_BATCH_BYTES = 32 << 20


class FullTensors:
    """Gathers one tensor for each parameter. Making one and reading from it are collective.

    `stored` returns this rank's flat shard of the tensor to gather, which by default is the master weight.
    """

    def __init__(
        self, entries: Sequence[ParamState], mesh: Mesh, stored: Callable[[ParamState], Tensor] = attrgetter("master")
    ) -> None:
        self._entries = entries
        self._mesh = mesh
        self._stored = stored
        local_boxes = boxes_of({entry.spec.name: _owned(entry, entry.master) for entry in entries})
        # Only rank 0 receives shards, or each rank would open a connection to every other. So only it needs the boxes.
        self._boxes_by_rank = mesh.host.gather(local_boxes, "the boxes of full tensors")
        self._owners: dict[str, list[int]] = {}
        for rank, boxes in enumerate(self._boxes_by_rank):
            for name in boxes:
                self._owners.setdefault(name, []).append(rank)

    def read(self, batch: Sequence[ParamState], rank0_only: bool = True) -> list[Tensor]:
        """Return these parameters' full tensors on the CPU. With `rank0_only`, other ranks get an empty list."""
        mesh = self._mesh
        tag = f"the full {batch[0].spec.name}"
        sources = {entry.spec.name: _owned(entry, self._stored(entry)) for entry in batch}
        source_boxes = {rank: self._boxes_by_rank[rank] for name in sources for rank in self._owners.get(name, ())}
        target_boxes = {0: {entry.spec.name: [Box.full(entry.spec.shape)] for entry in batch}}
        full_tensors = []
        if mesh.rank == 0 or not rank0_only:
            full_tensors = [entry.master.new_empty(entry.spec.shape, device=mesh.device) for entry in batch]
        targets = {}
        if mesh.rank == 0:
            for entry, full in zip(batch, full_tensors, strict=True):
                targets[entry.spec.name] = [(Box.full(entry.spec.shape), full)]
        finish = start_redistribute(mesh.world, sources, source_boxes, targets, target_boxes, mesh.device, tag)
        finish()
        if not rank0_only and mesh.size > 1:
            for full in full_tensors:
                mesh.world.broadcast(full.view(-1).view(torch.uint8), tag).wait()
        return [full.cpu() for full in full_tensors]

    def each(self, rank0_only: bool) -> Iterator[tuple[ParamState, Tensor]]:
        """Yield every parameter with its full tensor, gathering one large tensor or a few small ones at a time."""
        batch = []
        nbytes = 0
        for entry in self._entries:
            batch.append(entry)
            nbytes += math.prod(entry.spec.shape) * 4
            if nbytes >= _BATCH_BYTES or entry is self._entries[-1]:
                yield from zip(batch, self.read(batch, rank0_only), strict=False)
                batch = []
                nbytes = 0


def _owned(entry: ParamState, stored: Tensor) -> list[tuple[Box, Tensor]]:
    return [(piece.box, piece.tensor) for piece in entry.spec.owned(stored)]

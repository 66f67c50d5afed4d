"""Putting whole parameters or gradients together from the ranks' pieces."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.comm.redistribute import boxes_of, redistribute
from gradloom.core.boxes import Box
from gradloom.core.param_state import ParamState

_BATCH_BYTES = 32 << 20


class FullTensors:
    """`stored` gives an entry's span of the tensor. Making one and reading are collective."""

    def __init__(
        self, entries: Sequence[ParamState], mesh: Mesh, stored: Callable[[ParamState], Tensor] = attrgetter("master")
    ) -> None:
        self._entries, self._mesh, self._stored = entries, mesh, stored
        mine = boxes_of({entry.spec.name: _owned(entry, entry.master) for entry in entries})
        # Only rank 0 receives, or each rank would open a connection to every other. So only it needs the boxes.
        self._held = mesh.host.gather(mine, "the boxes of whole tensors")
        self._holders: dict[str, list[int]] = {}
        for rank, boxes in enumerate(self._held):
            for name in boxes:
                self._holders.setdefault(name, []).append(rank)

    def read(self, batch: Sequence[ParamState], rank0_only: bool = True) -> list[Tensor]:
        """On the CPU. With `rank0_only`, the other ranks get none."""
        mesh, first = self._mesh, batch[0].spec.name
        sources = {entry.spec.name: _owned(entry, self._stored(entry)) for entry in batch}
        held = {rank: self._held[rank] for name in sources for rank in self._holders.get(name, ())}
        wanted = {0: {e.spec.name: [Box.whole(e.spec.shape)] for e in batch}}
        wanting = batch if mesh.rank == 0 or not rank0_only else ()
        wholes = [entry.master.new_empty(entry.spec.shape, device=mesh.device) for entry in wanting]
        receiving = zip(batch, wholes, strict=True) if mesh.rank == 0 else ()
        targets = {entry.spec.name: [(Box.whole(entry.spec.shape), whole)] for entry, whole in receiving}
        redistribute(mesh.world, sources, held, targets, wanted, mesh.device, f"the whole of {first}")
        for whole in () if rank0_only or mesh.size == 1 else wholes:
            mesh.world.broadcast(whole.view(-1).view(torch.uint8), f"the whole of {first}").wait()
        return [whole.cpu() for whole in wholes]

    def each(self, rank0_only: bool) -> Iterator[tuple[ParamState, Tensor]]:
        """One large tensor, or a few small ones, at a time."""
        batch, nbytes = [], 0
        for entry in self._entries:
            batch.append(entry)
            nbytes += math.prod(entry.spec.shape) * 4
            if nbytes >= _BATCH_BYTES or entry is self._entries[-1]:
                yield from zip(batch, self.read(batch, rank0_only), strict=False)
                batch, nbytes = [], 0


def _owned(entry: ParamState, stored: Tensor) -> list[tuple[Box, Tensor]]:
    return [(piece.box, piece.tensor) for piece in entry.spec.owned(stored)]

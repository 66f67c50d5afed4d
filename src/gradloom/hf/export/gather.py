"""Whole weights on rank 0, one at a time, from the ranks that own their parts."""

import torch
from torch import Tensor

from gradloom.checkpoint.state import ModelState
from gradloom.comm.full_tensors import FullTensors


class LiveWeights:
    """A running model's masters, frozen weights and rank 0's buffers. Making one and reading are collective."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        entries = state.exact_entries()
        self._entries = {name: entry for entry in entries for name in entry.spec.names}
        self._full = FullTensors(entries, state.mesh)

    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        if entry := self._entries.get(name):
            return tuple(entry.spec.shape), entry.master.dtype
        return tuple(self._state.buffers[name].shape), self._state.buffers[name].dtype

    def read(self, name: str) -> Tensor | None:
        mesh = self._state.mesh
        if not (entry := self._entries.get(name)):
            return self._state.buffers[name].detach().cpu() if mesh.rank == 0 else None
        return next(iter(self._full.read([entry])), None)

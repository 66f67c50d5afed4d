"""Keeping a model's persistent buffers equal on its data ranks, as DDP's `broadcast_buffers` does.

A forward may update a buffer from this rank's data, as batch norm does. So with each update, and before an evaluation,
all data ranks take the first one's buffers. Those are the ones that an export holds. Buffers that aren't persistent are
caches, such as a rotary table that depends on this rank's longest sequence, and stay as they are.
"""

import operator

from torch import nn

from gradloom.comm.buffers import TAG, broadcast_buffers, persistent_buffers, schema_of
from gradloom.comm.mesh import Mesh
from gradloom.core.axis_runtime import AxisRuntime


class BufferBroadcast(AxisRuntime):
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model = model
        self._mesh = mesh
        self._has_buffers = bool(persistent_buffers(model))
        """The same on all ranks. A forward may register the first one, so each evaluation asks again."""

    def before_update(self) -> None:
        if self._has_buffers:
            self._broadcast()

    def before_evaluation(self) -> None:
        self._broadcast()

    def _broadcast(self) -> None:
        mesh = self._mesh
        declared = persistent_buffers(self._model)
        if not self._has_buffers:
            self._has_buffers = mesh.host.combine(bool(declared), operator.or_, TAG)
        if self._has_buffers:
            schema = mesh.host_group(mesh.layout.batch_axes).broadcast_object(schema_of(declared), TAG)
            broadcast_buffers(self._model, schema, mesh.group(mesh.layout.batch_axes), mesh.device)

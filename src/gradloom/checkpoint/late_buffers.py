"""Persistent buffers that got their first value after `parallelize`, as one that the first batch sets.

Ranks may differ in which of these they have, and in their shapes. A checkpoint marks them, so that a model that has
yet to make them can be given them.
"""

from collections.abc import Container

from torch import Tensor, nn

from gradloom.checkpoint.index import StateKey
from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat


def marker(name: str) -> StateKey:
    """Returns the key whose presence in a checkpoint says that this buffer was set late."""
    return "late_buffers", name


def late_buffers(model: nn.Module, known: Container[str]) -> dict[str, Tensor]:
    """Returns this rank's late buffers. `known` has the names in the model's state at `parallelize`."""
    buffers = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        parent, _, leaf = name.rpartition(".")
        if name not in known and torch_compat.is_persistent(model.get_submodule(parent), leaf):
            buffers[name] = buffer
    return buffers


def share(own: dict[str, Tensor], mesh: Mesh) -> dict[str, Tensor]:
    """Returns each buffer that any rank has, with the value of the first rank that has it. Collective."""
    mine = {name: buffer.detach().to("cpu", copy=True) for name, buffer in own.items()}
    return mesh.host.combine(mine, lambda first, later: later | first, "the buffers that were set late")


def set_buffer(model: nn.Module, name: str, value: Tensor | None) -> None:
    parent, _, leaf = name.rpartition(".")
    model.get_submodule(parent).register_buffer(leaf, value)

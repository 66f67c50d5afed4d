"""Giving the masters and buffers their first values, without any rank holding the whole model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.export.origin import weights_for
from gradloom.checkpoint.sources import initial_values
from gradloom.comm.mesh import Mesh
from gradloom.core.errors import UsageError
from gradloom.core.param_state import ParamState


class Filler:
    """A tensor's value comes from `weights` if it is there, else from rank 0, or if on meta, from initialisation.

    Make this before anything changes the model.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[nn.Parameter, Sequence[str]],
        weights: Any,
        seed: int,
        elsewhere: Collection[str] = (),
    ) -> None:
        """No value is made for the parameters that only other stages hold, `elsewhere`."""
        self._model = model
        stored = weights_for(model, weights) if weights is not None else {}
        buffers: dict[Tensor, list[str]] = {}
        for name, buffer in model.named_buffers(remove_duplicate=False):
            buffers.setdefault(buffer, []).append(name)
        self._buffer_names = list(buffers.values())
        self._stored: dict[str, Any] = {}
        fresh = set()
        for tensor, aliases in (*names.items(), *buffers.items()):
            key = next((name for name in aliases if name in stored), None)
            if key is not None:
                if tuple(stored[key].shape) != tuple(tensor.shape):
                    found, wanted = tuple(stored[key].shape), tuple(tensor.shape)
                    raise UsageError(f"{key} has shape {found} in `weights`, but {wanted} in the model.")
                self._stored[aliases[0]] = stored[key]
            elif tensor.is_meta:
                if weights is not None and not isinstance(weights, Mapping) and tensor in names:
                    raise UsageError(
                        f"{weights} has no tensor named {aliases[0]}. To initialise the missing ones or rename the "
                        "stored ones, pass a mapping as `weights`."
                    )
                fresh.add(aliases[0])
        if weights is not None and not self._stored:
            raise UsageError(f"No name in `weights` is one of the model's, such as {next(iter(names.values()))[0]}.")
        self._fresh = fresh
        here = fresh.difference(elsewhere)
        self._initial: Iterator[tuple[str, Tensor]] = initial_values(model, seed, only=here) if here else iter(())

    @torch.no_grad()
    def fill(self, entries: Sequence[ParamState], mesh: Mesh) -> None:
        by_name = {entry.spec.name: entry for entry in entries}
        buffers = {}
        for name, value in self._initial:
            if name in by_name:
                _fill(by_name[name], value)
            else:
                buffers[name] = value
        for name, entry in by_name.items():
            if name not in self._fresh:
                _fill(entry, self._stored[name] if name in self._stored else from_rank0(entry.param, name, mesh))
        for aliases in self._buffer_names:
            name, buffer = aliases[0], self._model.get_buffer(aliases[0])
            if name in self._stored:
                value = self._stored[name][(slice(None),) * buffer.ndim]
            else:
                value = buffers[name] if name in self._fresh else from_rank0(buffer, name, mesh)
            value = value.to(mesh.device, buffer.dtype, copy=True)
            for alias in aliases:
                parent, _, leaf = alias.rpartition(".")
                setattr(self._model.get_submodule(parent), leaf, value)


def _fill(entry: ParamState, whole: Any) -> None:
    for piece in entry.spec.pieces(entry.master):
        piece.tensor.copy_(whole[piece.box.slices])


def from_rank0(tensor: Tensor, name: str, mesh: Mesh) -> Tensor:
    if mesh.size == 1 or not tensor.numel():
        return tensor.detach()
    copy = tensor.detach().to(mesh.device, copy=True, memory_format=torch.contiguous_format)
    mesh.world.broadcast(copy.view(-1).view(torch.uint8), name).wait()
    return copy

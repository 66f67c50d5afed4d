"""Giving the masters and buffers their first values, without any rank holding the full model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.state import Originals, can_round, with_edits
from gradloom.comm.mesh import Mesh
from gradloom.core.errors import UsageError
from gradloom.core.param_state import ParamState
from gradloom.hf.initial import initial_values
from gradloom.hf.lazy import SourceTensor, read_full
from gradloom.hf.source import find_loaded_source, source_of, tied_value, weights_for


class Filler:
    """Finds each tensor's first value, and later copies this rank's shard of it into the engine's buffers.

    A tensor that `weights` has takes that value. Any other is initialised if it is on the meta device, and otherwise
    is broadcast from rank 0. Create this before anything changes the model, whose names and shapes it reads.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[nn.Parameter, Sequence[str]],
        weights: Any,
        seed: int,
        elsewhere: Collection[str] = (),
    ) -> None:
        """`elsewhere` names the parameters that only other pipeline stages hold, which are not initialised here."""
        self._model = model
        self.originals = Originals()
        stored = weights_for(model, weights) if weights is not None else {}
        self._loaded_from = find_loaded_source(model)
        buffers: dict[Tensor, list[str]] = {}
        for name, buffer in model.named_buffers(remove_duplicate=False):
            buffers.setdefault(buffer, []).append(name)
        self._buffer_names = list(buffers.values())
        self._stored: dict[str, SourceTensor] = {}
        to_initialise = set()
        for tensor, aliases in (*names.items(), *buffers.items()):
            if present := {name: stored[name] for name in aliases if name in stored}:
                value = tied_value("`weights`", present)
                self._stored[aliases[0]] = value
                if tuple(value.shape) != tuple(tensor.shape):
                    raise UsageError(
                        f"{next(iter(present))} has shape {tuple(value.shape)} in `weights`, but "
                        f"{tuple(tensor.shape)} in the model."
                    )
            elif tensor.is_meta:
                if weights is not None and not isinstance(weights, Mapping) and tensor in names:
                    raise UsageError(
                        f"{weights} has no tensor named {aliases[0]}. To initialise the missing ones or rename the "
                        "stored ones, pass a mapping as `weights`."
                    )
                to_initialise.add(aliases[0])
        if weights is not None and not self._stored:
            raise UsageError(f"No name in `weights` is one of the model's, such as {next(iter(names.values()))[0]}.")
        self._to_initialise = to_initialise
        here = to_initialise.difference(elsewhere)
        self._initial: Iterator[tuple[str, Tensor]] = initial_values(model, seed, only=here) if here else iter(())

    @torch.no_grad()
    def fill(self, entries: Sequence[ParamState], mesh: Mesh) -> None:
        """Fills the masters and the buffers. Collective."""
        by_name = {entry.spec.name: entry for entry in entries}
        buffers = {}
        for name, value in self._initial:
            if name in by_name:
                for piece in by_name[name].spec.pieces(by_name[name].master):
                    piece.tensor.copy_(value[piece.box.slices])
            else:
                buffers[name] = value
        for name, entry in by_name.items():
            if name in self._stored:
                self._fill(entry, self._stored[name])
            elif name not in self._to_initialise:
                self._fill(entry, from_rank0(entry.param, name, mesh))
                self._recover_stored_bits(entry)
        self._agree_on_originals(entries, mesh)
        self._fill_buffers(buffers, mesh)
        if mesh.rank == 0 and (source := source_of(self._model)):
            source.read_carried()

    def _fill_buffers(self, initial: Mapping[str, Tensor], mesh: Mesh) -> None:
        for aliases in self._buffer_names:
            name = aliases[0]
            buffer = self._model.get_buffer(name)
            if name in self._stored:
                value = read_full(self._stored[name])
            elif name in self._to_initialise:
                value = initial[name]
            else:
                value = from_rank0(buffer, name, mesh)
            value = value.to(mesh.device, buffer.dtype, copy=True)
            for alias in aliases:
                parent, _, leaf = alias.rpartition(".")
                setattr(self._model.get_submodule(parent), leaf, value)

    def _fill(self, entry: ParamState, full: Any) -> None:
        """Copies this rank's pieces of a parameter, and keeps those of a frozen one if that rounds them."""
        values = []
        for piece in entry.spec.pieces(entry.master):
            value = full[piece.box.slices]
            piece.tensor.copy_(value)
            if not entry.trainable:
                values.append(value)
        if can_round(full.dtype, entry):
            self.originals.dtypes[entry.spec.name] = full.dtype
        self._keep_if_rounded(entry, values)

    def _recover_stored_bits(self, entry: ParamState) -> None:
        """`from_pretrained(dtype=...)` may have rounded a frozen weight before we saw it."""
        stored = next((self._loaded_from[name] for name in entry.spec.names if name in self._loaded_from), None)
        if stored is None or stored.shape != entry.spec.shape or not can_round(stored.dtype, entry):
            return
        if self.originals.get(entry) is None and entry.spec.primary:
            pieces = entry.spec.pieces(entry.master)
            self._keep_if_rounded(entry, [with_edits(stored[piece.box.slices], piece.tensor) for piece in pieces])

    def _keep_if_rounded(self, entry: ParamState, values: list[Tensor]) -> None:
        """Keeps `values`, one for each of the entry's pieces, in host memory if the compute dtype rounds any."""
        if not entry.spec.primary:
            return
        narrowed = [value.cpu() for value in values if can_round(value.dtype, entry)]
        rounded = [value for value in narrowed if not torch.equal(value.to(entry.master.dtype).to(value.dtype), value)]
        if rounded:
            shard = self.originals.add(entry, max((value.dtype for value in rounded), key=lambda dtype: dtype.itemsize))
            for piece, value in zip(entry.spec.pieces(shard), values, strict=True):
                piece.tensor.copy_(value)

    def _agree_on_originals(self, entries: Sequence[ParamState], mesh: Mesh) -> None:
        """If any rank's shard of a weight was rounded, all ranks save that weight in the wider dtype."""
        frozen = [entry for entry in entries if not entry.trainable]
        if not frozen:
            return
        shards = {entry.spec.name: shard for entry in frozen if (shard := self.originals.get(entry)) is not None}
        mine = {name: shard.dtype for name, shard in shards.items()}
        dtypes = mesh.host.combine(mine, _widest_dtypes, "the frozen weights' dtypes")
        for entry in frozen:
            name = entry.spec.name
            if name in dtypes and mine.get(name) != dtypes[name]:
                shard = self.originals.add(entry, dtypes[name])
                if name in shards:
                    shard.copy_(shards[name])


def _widest_dtypes(a: dict[str, torch.dtype], b: dict[str, torch.dtype]) -> dict[str, torch.dtype]:
    return a | {name: torch.promote_types(dtype, a.get(name, dtype)) for name, dtype in b.items()}


def from_rank0(tensor: Tensor, name: str, mesh: Mesh) -> Tensor:
    """Returns rank 0's value of the tensor. Collective."""
    if mesh.size == 1 or not tensor.numel():
        return tensor.detach()
    copy = tensor.detach().to(mesh.device, copy=True, memory_format=torch.contiguous_format)
    mesh.world.broadcast(copy.view(-1).view(torch.uint8), name).wait()
    return copy

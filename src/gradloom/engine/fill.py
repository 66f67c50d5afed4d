"""Giving the masters and buffers their first values, without any rank holding the full model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.state import Originals, can_round, with_edits
from gradloom.comm.mesh import Mesh
from gradloom.core.errors import UsageError
from gradloom.core.param_state import ParamState
from gradloom.hf.adapters.merging import has_adapters
from gradloom.hf.frozen import Origin, name_source
from gradloom.hf.initial import initial_values
from gradloom.hf.lazy import FileTensor, SourceTensor, read_full
from gradloom.hf.prediction_head import first_values
from gradloom.hf.quantised import in_chunks, read_box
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
        held: Mapping[str, SourceTensor] | None = None,
    ) -> None:
        """`elsewhere` names the parameters that only other pipeline stages hold, which are not initialised here.

        `held` has the values of the meta parameters that stand for weights which the model held packed.
        """
        self._model = model
        self.originals = Originals()
        stored = {**first_values(model), **(held or {}), **(weights_for(model, weights) if weights is not None else {})}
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

    def stored(self, name: str) -> SourceTensor | None:
        """Returns the lazy value from which a parameter will be filled, by its first name."""
        return self._stored.get(name)

    @torch.no_grad()
    def fill(self, entries: Sequence[ParamState], mesh: Mesh) -> None:
        """Fills the masters and the buffers. Collective."""
        by_name = {entry.spec.name: entry for entry in entries}
        buffers = {}
        for name, value in self._initial:
            if name in by_name:
                _copy(value, by_name[name], by_name[name].master, mesh.device)
            else:
                buffers[name] = value
            del value  # Otherwise it would stay while the next is made.
        for name, entry in by_name.items():
            if name in self._stored:
                self._fill(entry, self._stored[name], mesh.device)
            elif name not in self._to_initialise:
                self._fill(entry, from_rank0(entry.param, name, mesh), mesh.device)
                self._recover_stored_bits(entry)
        self._agree_on_originals(entries, mesh)
        self._name_source(entries, mesh)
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

    def _fill(self, entry: ParamState, full: Any, device: torch.device) -> None:
        """Copies this rank's pieces of a parameter, and keeps those of a frozen one if that rounds them."""
        rounded = _copy(full, entry, entry.master, device)
        if entry.spec.packing is not None or can_round(full.dtype, entry):
            self.originals.dtypes[entry.spec.name] = full.dtype
        if rounded is not None and entry.spec.primary:
            _copy(full, entry, self.originals.add(entry, rounded), device)

    def _name_source(self, entries: Sequence[ParamState], mesh: Mesh) -> None:
        origins = {}
        for entry in entries:
            stored = self._stored.get(entry.spec.name)
            loaded = next((self._loaded_from[name] for name in entry.spec.names if name in self._loaded_from), None)
            if isinstance(stored, FileTensor) and stored.files:
                origins[entry.spec.name] = Origin(lazy=stored, was_read=True)
            elif isinstance(loaded, FileTensor):
                origins[entry.spec.name] = Origin(lazy=loaded, was_read=False)
        exact = [
            entry if (shard := self.originals.get(entry)) is None else replace(entry, master=shard) for entry in entries
        ]
        self.originals.source = name_source(exact, origins, has_adapters(self._model), mesh)

    def _recover_stored_bits(self, entry: ParamState) -> None:
        """`from_pretrained(dtype=...)` may have rounded a frozen weight before we saw it."""
        stored = next((self._loaded_from[name] for name in entry.spec.names if name in self._loaded_from), None)
        if stored is None or stored.shape != entry.spec.shape or not can_round(stored.dtype, entry):
            return
        if self.originals.get(entry) is None and entry.spec.primary:
            pieces = entry.spec.pieces(entry.master)
            values = [with_edits(stored[piece.box.slices], piece.tensor) for piece in pieces]
            if rounded := next((value.dtype for value in values if _is_rounded(value, entry)), None):
                for piece, value in zip(entry.spec.pieces(self.originals.add(entry, rounded)), values, strict=True):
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


def _copy(full: Any, entry: ParamState, shard: Tensor, device: torch.device) -> torch.dtype | None:
    """Fills a shard a small part at a time. Returns the dtype of the values, if the weight's own rounds any.

    Packed bytes are made on `device`, also for a shard that is on the host.
    """
    packing = entry.spec.packing
    rounded = None
    for piece in entry.spec.pieces(shard):
        for box, target in in_chunks(full, packing, piece.box, piece.tensor):
            values = read_box(full, packing, box, device)
            target.copy_(values)
            if rounded not in (values.dtype, torch.float64) and _is_rounded(values, entry):
                rounded = torch.promote_types(values.dtype, rounded or values.dtype)
    return rounded


def _is_rounded(values: Tensor, entry: ParamState) -> bool:
    if not can_round(values.dtype, entry):
        return False
    values = values.cpu()
    return not torch.equal(values.to(entry.master.dtype).to(values.dtype), values)


def _widest_dtypes(a: dict[str, torch.dtype], b: dict[str, torch.dtype]) -> dict[str, torch.dtype]:
    return a | {name: torch.promote_types(dtype, a.get(name, dtype)) for name, dtype in b.items()}


def from_rank0(tensor: Tensor, name: str, mesh: Mesh) -> Tensor:
    """Returns rank 0's value of the tensor. Collective."""
    if mesh.size == 1 or not tensor.numel():
        return tensor.detach()
    copy = tensor.detach().to(mesh.device, copy=True, memory_format=torch.contiguous_format)
    mesh.world.broadcast(copy.view(-1).view(torch.uint8), name).wait()
    return copy

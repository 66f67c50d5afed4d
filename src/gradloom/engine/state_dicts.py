"""A model's own `state_dict`, `load_state_dict` and `save_pretrained`, which work as in one process under any layout.

Each runs the module's own method, while plain full tensors stand in for the parameters. So hooks and overrides see what
they would see without an engine. If a parameter is here in full, in the dtype that it came in, its stand-in shares its
memory. Any other is a copy on the CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, update_wrapper
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.state import Originals, can_round, with_edits
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.overrides import replaced
from gradloom.core.param_state import ParamState
from gradloom.core.spec import Piece
from gradloom.engine.lone_reads import LoneReads
from gradloom.engine.metadata import checked_barrier
from gradloom.hf.adapters.saving import saved_by_peft
from gradloom.hf.quantization.encode import unpack
from gradloom.model.copies import OwnMethod
from gradloom.model.patches import Patches
from gradloom.pipeline.apply import Pipeline
from gradloom.sharding.edits import same_values, uncounted_edit
from gradloom.sharding.scopes import GATHER_ADVICE
from gradloom.sharding.serving import WEIGHT, ToHost
from gradloom.sharding.sharder import Sharder


class StateDicts:
    """Replaces these methods on each of the model's modules."""

    def __init__(
        self, model: nn.Module, sharder: Sharder, originals: Originals, patches: Patches, pipeline: Pipeline | None
    ) -> None:
        self._sharder = sharder
        self._pipeline = pipeline
        self._originals = originals
        quantised = {entry.spec.name: torch.float32 for entry in sharder.entries if entry.spec.packing}
        self._given_dtypes = originals.given_dtypes | quantised
        self._entry_of = {id(entry.param): entry for entry in sharder.entries}
        self._loading: object = None
        """Identifies the call of `load_state_dict` for which the ranks last met."""
        layout = sharder.mesh.layout
        is_split = layout.gathers_weights or layout.tp > 1 or layout.ep > 1 or layout.pp > 1
        self._is_read_from_peers = any(
            entry.is_sharded and (is_split or self._is_cast(entry)) for entry in sharder.entries
        )
        self._lone_reads = LoneReads(sharder, self._local_weights)
        sharder.server.start(partial(_exact_shard, originals))
        for module in model.modules():
            if next(module.parameters(), None) is None:
                continue
            patches.set(module, "state_dict", self._reading(module, module.state_dict))
            if callable(getattr(type(module), "save_pretrained", None)):
                patches.set(module, "save_pretrained", self._reading(module, module.save_pretrained, saves=True))
            if next(module.parameters(recurse=False), None) is not None:
                patches.set(
                    module, torch_compat.LOADER, OwnMethod(self._load, module, getattr(module, torch_compat.LOADER))
                )

    def _is_cast(self, entry: ParamState) -> bool:
        return entry.weight.dtype != self._given_dtypes[entry.spec.name]

    def _is_here(self, entry: ParamState) -> bool:
        """Whether the parameter holds the full weight on this rank now."""
        return self._sharder.is_unsharded(entry) and not (entry.spec.is_model_parallel or entry.spec.packing)

    def _entries_in(self, module: nn.Module, recurse: bool = True) -> list[ParamState]:
        return [entry for param in module.parameters(recurse) if (entry := self._entry_of.get(id(param)))]

    # Reading

    def _reading(self, module: nn.Module, method: Any, saves: bool = False) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            # Each submodule's `state_dict` comes here too, and then has only stand-ins.
            entries = self._entries_in(module)
            if entries and self._sharder.has_master_edits:
                raise GradloomError(
                    f"An optimizer's parameters were changed, and the model's are yet to follow. {GATHER_ADVICE}"
                )
            casts = not kwargs.get("keep_vars")
            copied = {entry: not self._is_here(entry) or (casts and self._is_cast(entry)) for entry in entries}
            entries = [entry for entry in copied if copied[entry]]
            shared = [entry for entry in copied if casts and not copied[entry]]
            if entries and self._pipeline is not None:
                self._pipeline.buffers.check_shared(module)
            needed = _to_be_saved(module, entries, kwargs) if saves else entries
            full = dict(zip(needed, self.full_weights(needed), strict=True))
            values = [full[entry] if entry in full else self._placeholder(entry) for entry in entries]
            with _with_placeholders(module, entries + shared, values + [_own_storage(entry.param) for entry in shared]):
                return method(*args, **kwargs)

        return update_wrapper(OwnMethod(call), method)

    def _placeholder(self, entry: ParamState) -> Tensor:
        return torch.zeros((), dtype=self._given_dtypes[entry.spec.name], device="cpu").expand(_full_shape(entry))

    def full_weights(self, entries: Sequence[ParamState]) -> list[Tensor]:
        """Returns full CPU copies in the dtypes that they came in, with this rank's own edits. Not collective."""
        weights = self._exact_weights(entries)
        return [weights.pop(entry).to(self._given_dtypes[entry.spec.name]) for entry in entries]

    def _exact_weights(self, entries: Sequence[ParamState]) -> dict[ParamState, Tensor]:
        for entry in entries:
            is_partly_here = entry.spec.is_model_parallel or self._sharder.mesh.layout.pp > 1
            if is_partly_here and self._lone_reads.was_edited(entry):
                raise uncounted_edit(entry.spec.name)
        remote = [entry for entry in entries if entry.is_sharded or self._originals.get(entry) is not None]
        states = self._sharder.server.read(remote)
        weights = {}
        for entry in entries:
            if entry.spec.name in states:
                full = states.pop(entry.spec.name).get(WEIGHT)
                if full is None:  # The parameter has no elements, or the other ranks are only simulated.
                    full = torch.zeros(entry.spec.shape, dtype=entry.master.dtype, device="cpu")
            else:
                full = entry.master.to("cpu", copy=True).view(entry.spec.shape)
            local = entry.param.detach() if self._sharder.is_unsharded(entry) else self._lone_reads.edited_copy(entry)
            for piece in () if local is None else _local_pieces(entry, local.cpu().contiguous()):
                served = full[piece.box.slices]
                if not entry.spec.is_model_parallel:
                    full[piece.box.slices] = with_edits(served, piece.tensor)
                elif self._sharder.mesh.has_peers and not same_values(served.to(piece.tensor.dtype), piece.tensor):
                    raise uncounted_edit(entry.spec.name)
            weights[entry] = unpack(full, entry.spec.packing)
        return weights

    def _local_weights(self, entries: Sequence[ParamState]) -> list[Tensor]:
        """Returns on the CPU what the parameters would hold if they were gathered."""
        states = self._sharder.server.read(entries)
        return [_as_local(entry, states.pop(entry.spec.name).get(WEIGHT)) for entry in entries]

    # Loading

    def _load(self, module: nn.Module, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Loads one module's own parameters. Each rank has the full values, so it needs nothing from another."""
        sharder = self._sharder
        entries = [
            entry
            for entry in self._entries_in(module, recurse=False)
            if not self._is_here(entry) or self._is_cast(entry)
        ]
        # The last argument is torch's list of errors, of which each call of `load_state_dict` has one.
        if self._entries_in(module, recurse=False) and (errors := args[-1] if args else object()) is not self._loading:
            self._loading = errors
            if self._is_read_from_peers:  # Another rank may not have finished its `state_dict()`.
                checked_barrier(sharder, "load_state_dict")
            sharder.apply_master_edits()
        targets = [torch.empty(_full_shape(entry), dtype=self._widest(entry), device="cpu") for entry in entries]
        with _with_placeholders(module, entries, targets) as placeholders:
            slots = torch_compat.tensor_tables(module)[0]
            names = [
                next(name for name, param in slots.items() if param is placeholder) for placeholder in placeholders
            ]
            versions = list(map(torch_compat.version, placeholders))
            load(*args, **kwargs)
            loaded = {
                entry: slots[name].detach()
                for entry, name, placeholder, version in zip(entries, names, placeholders, versions, strict=True)
                if slots[name] is not placeholder or torch_compat.version(placeholder) != version
            }
        for entry in [entry for entry in loaded if entry.spec.packing]:
            self._check_same_quantised(entry, loaded.pop(entry))
        with torch.no_grad(), sharder.server.changing() if self._is_read_from_peers else nullcontext():
            for entry, full in loaded.items():
                self._write(entry, full)

    def _widest(self, entry: ParamState) -> torch.dtype:
        given = self._given_dtypes[entry.spec.name]
        return given if entry.spec.packing else torch.promote_types(given, entry.master.dtype)

    def _check_same_quantised(self, entry: ParamState, full: Tensor) -> None:
        is_same = torch.equal(self.full_weights([entry])[0], full.cpu())
        if self._is_read_from_peers:
            checked_barrier(self._sharder, "load_state_dict")
        if not is_same:
            raise GradloomError(
                f"{entry.spec.name} is quantised, and can't be given other values. Leave it out of the state dict, "
                "with strict=False, or load it before parallelize."
            )

    def _write(self, entry: ParamState, full: Tensor) -> None:
        self._lone_reads.forget(entry)
        if entry.weight.device != self._sharder.mesh.device:
            self._sharder.mesh.host_link.wait_for_fetches()
        if self._sharder.is_unsharded(entry):
            entry.param.copy_(_as_local(entry, full))  # This also waits for the gather of the last update.
        for shard in (entry.master, entry.weight):
            for piece in entry.spec.pieces(shard):
                piece.tensor.copy_(full[piece.box.slices])
        self._originals.discard(entry)
        if can_round(full.dtype, entry) and not torch.equal(full.to(entry.master.dtype).to(full.dtype), full):
            exact = self._originals.add(entry, full.dtype)
            for piece in entry.spec.pieces(exact) if entry.spec.primary else ():
                piece.tensor.copy_(full[piece.box.slices])
        self._sharder.note_loaded(entry)


@contextmanager
def _with_placeholders(
    module: nn.Module, entries: Sequence[ParamState], values: Sequence[Tensor]
) -> Iterator[list[Tensor]]:
    """Replaces these parameters with plain ones that have `values`, wherever `module` has them. Ties are kept."""
    with torch.inference_mode(False):
        plain: dict[int, Tensor] = {
            id(entry.param): nn.Parameter(value.clone() if value.is_inference() else value, entry.param.requires_grad)
            for entry, value in zip(entries, values, strict=True)
        }
    with ExitStack() as stack:
        for inner in list(module.modules()) if plain else ():
            slots = torch_compat.tensor_tables(inner)[0]
            for name, param in list(slots.items()):
                if id(param) in plain:
                    stack.enter_context(replaced(slots, name, plain[id(param)]))
        yield list(plain.values())


def _to_be_saved(module: nn.Module, entries: list[ParamState], kwargs: dict[str, Any]) -> list[ParamState]:
    """Returns the weights whose values `save_pretrained` needs. Of the others it reads only shapes and dtypes."""
    if kwargs.get("state_dict") is not None:
        return []
    if (saved := saved_by_peft(module)) is not None:
        return [entry for entry in entries if id(entry.param) in saved]
    if quantised := next((entry for entry in entries if entry.spec.packing), None):
        raise GradloomError(
            f"{quantised.spec.name} stays quantised, so save_pretrained can't write it. Use engine.export."
        )
    return entries


def _own_storage(param: Tensor) -> Tensor:
    """Returns an alias whose storage is just the parameter. Code that saves takes the views of one buffer for tied
    weights, and accelerate then keeps only one of them."""
    with torch.inference_mode(False):
        return torch.from_dlpack(param.detach()) if param.numel() else param.detach().clone()


def _full_shape(entry: ParamState) -> tuple[int, ...]:
    return (entry.spec.packing or entry.spec).shape


def _local_pieces(entry: ParamState, local: Tensor) -> list[Piece]:
    """Returns the boxes of the full parameter in a tensor of the shape with which the module computes."""
    return replace(entry.spec, span=(0, prod(entry.spec.local_shape))).pieces(local)


def _as_local(entry: ParamState, full: Tensor | None) -> Tensor:
    local = torch.zeros(entry.spec.local_shape, dtype=entry.weight.dtype, device="cpu")
    if full is not None:
        for piece in _local_pieces(entry, local):
            piece.tensor.copy_(full[piece.box.slices])
    return local


def _exact_shard(originals: Originals, entry: ParamState, to_host: ToHost) -> Tensor:
    """Returns this rank's flat shard at full precision, with the edits of its weight that the master has yet to get."""
    values = to_host(entry.master)
    if entry.master.data_ptr() != entry.weight.data_ptr():
        values = with_edits(values, to_host(entry.weight))
    return originals.exact(entry, values)

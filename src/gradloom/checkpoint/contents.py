"""What a rank has to save, under the keys of PyTorch's own state dicts."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradloom.checkpoint import late_buffers
from gradloom.checkpoint.index import Key
from gradloom.checkpoint.plain import encode_checked
from gradloom.checkpoint.state import ModelState, OptimizerState
from gradloom.core.boxes import Box
from gradloom.core.errors import UsageError
from gradloom.core.param_state import COUNTERS, ParamState
from gradloom.core.spec import ParamSpec, Slicing

Optimizers = Optimizer | Mapping[str, Optimizer] | None

CHUNK_BYTES = 64 << 20
"""The most that is copied or read at once."""


@dataclass(frozen=True, kw_only=True)
class SaveItem:
    """This rank's parts of one tensor or, without a dtype, one serialised Python value."""

    key: Key
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    parts: list[tuple[Box, Tensor | bytes]]
    replicated: bool = False
    """Every rank has its own whole copy. Rank 0's is saved, and the others' where they differ from it."""

    def digest(self) -> bytes:
        found = hashlib.sha256(f"{self.shape}{self.dtype}".encode())
        for _, part in self.parts:
            found.update(part if isinstance(part, bytes) else raw_bytes(part))
        return found.digest()[:16]

    def of_rank(self, rank: int) -> "SaveItem":
        return replace(self, key=rank_key(rank, self.key))


def rank_key(rank: int, key: Key) -> Key:
    return ("ranks", str(rank), *key)


def raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def split(box: Box, tensor: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Cuts a box into chunks of at most CHUNK_BYTES."""
    if tensor.nbytes <= CHUNK_BYTES:
        yield from [(box, tensor)] if tensor.numel() else []
        return
    dim = next(dim for dim, size in enumerate(box.size) if size > 1)
    rows = max(1, CHUNK_BYTES // (tensor.nbytes // box.size[dim]))
    for start in range(0, box.size[dim], rows):
        size = min(rows, box.size[dim] - start)
        yield from split(box.along(dim, box.offset[dim] + start, size), tensor.narrow(dim, start, size))


def sharded_item(key: Key, entry: ParamState, stored: Tensor) -> SaveItem:
    pieces = entry.spec.owned(stored.contiguous())
    parts = [part for piece in pieces for part in split(piece.box, piece.tensor)]
    return SaveItem(key=key, shape=tuple(entry.spec.shape), dtype=stored.dtype, parts=list(parts))


def value_item(key: Key, value: Any) -> SaveItem:
    return SaveItem(key=key, parts=[(Box.whole(()), encode_checked(value, ".".join(key)))], replicated=True)


def replicated_item(key: Key, value: Any) -> SaveItem:
    if not isinstance(value, Tensor):
        return value_item(key, value)
    parts = split(Box.whole(value.shape), value.detach())
    return SaveItem(key=key, shape=tuple(value.shape), dtype=value.dtype, parts=list(parts), replicated=True)


def model_items(state: ModelState) -> Iterator[SaveItem]:
    for entry in state.exact_entries():
        yield sharded_item(("model", entry.spec.name), entry, entry.master)
    for name, buffer in state.buffers.items():
        own = state.late_buffers.get(name)
        yield replicated_item(("model", name), buffer if own is None else own)
    for name in state.late_buffers:
        yield value_item(late_buffers.marker(name), True)
    for name, module in with_extra_state(state.model).items():
        yield value_item(("model", name), module.get_extra_state())


def engine_items(state: ModelState) -> list[SaveItem]:
    """Only rank 0 has any."""
    found = state.engine_state.items() if state.mesh.rank == 0 else ()
    return [replace(replicated_item(("engine", name), tensor), replicated=False) for name, tensor in found]


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that define `get_extra_state`, by its key in the model's state dict."""
    return {
        f"{name}._extra_state" if name else "_extra_state": module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def partition(state: ModelState) -> str:
    """Returns a digest of which elements of each parameter this rank stores."""
    return hashlib.sha256(partition_text(entry.spec for entry in state.entries).encode()).hexdigest()


def partition_text(specs: Iterable[ParamSpec]) -> str:
    """Returns the text that `partition` hashes.

    Stored checkpoints hold its digest, so the words in it are part of the format, whatever the classes are called.
    """
    described = []
    for spec in specs:
        fields = [repr(spec.name), *map(_slicing_text, spec.slicings), repr(spec.span)]
        described.append(f"({', '.join(fields)})")
    return f"[{', '.join(described)}]"


def _slicing_text(slicing: Slicing) -> str:
    strips = ", ".join(
        f"Strip(local={strip.local}, whole={strip.whole}, length={strip.length}, "
        f"copies={strip.copies}, partial={strip.partial})"
        for strip in slicing.strips
    )
    if len(slicing.strips) == 1:
        strips += ","
    return f"Slicing(dim={slicing.dim}, size={slicing.size}, strips=({strips}))"


def named_optimizers(state: ModelState, given: Optimizers) -> dict[Key, OptimizerState]:
    """Each optimizer by the key that it is saved under."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        found: dict[Key, Any] = {("optimizer",): given}
    elif all(isinstance(name, str) for name in given):
        found = {("optimizers", name): optimizer for name, optimizer in given.items()}
    else:
        raise UsageError(f"The names of optimizers must be strings, not {list(given)}.")
    for key, optimizer in found.items():
        if id(optimizer) not in state.optimizers:
            raise UsageError(
                f"{'.'.join(key)} is a {type(optimizer).__name__} that is no optimizer of this engine's model. "
                "Pass one, or a mapping of names to several. Put other state in `extra`."
            )
    return {key: state.optimizers[id(optimizer)] for key, optimizer in found.items()}


ElementwiseStates = dict[Key, frozenset[tuple[str, torch.dtype]] | None]
"""For each optimizer and parameter, its states that have one element for each of the parameter's. None where ranks
differ in that, as with an 8-bit optimizer that keeps small shards in fp32."""


def state_forms(optimizers: Mapping[Key, OptimizerState]) -> ElementwiseStates:
    forms: ElementwiseStates = {}
    for key, optimizer in optimizers.items():
        known = [(master, states) for master, states in optimizer.state.items() if isinstance(master, Tensor)]
        counters = COUNTERS | {
            name for master, states in known if master.ndim for name, value in states.items() if _shape(value) == ()
        }
        for master, states in known:
            alike = [name for name, value in states.items() if _shape(value) == master.shape]
            form = frozenset((name, states[name].dtype) for name in alike if master.ndim or name not in counters)
            forms[*key, optimizer.entries[master].spec.name] = form
    return forms


def merge_forms(a: ElementwiseStates, b: ElementwiseStates) -> ElementwiseStates:
    return a | {key: form if a.get(key, form) == form else None for key, form in b.items()}


def optimizer_items(key: Key, optimizer: OptimizerState, forms: ElementwiseStates) -> tuple[list[SaveItem], set[str]]:
    """An optimizer's state, and the names of those states that are saved by boxes. The rest are each rank's own."""
    entries = optimizer.entries
    items, elementwise = [], set()
    for master, states in optimizer.state.items():
        if not isinstance(master, Tensor):
            continue
        entry = entries[master]
        by_boxes = {name for name, _ in forms[*key, entry.spec.name] or ()}
        elementwise |= by_boxes
        for name, value in states.items():
            if not isinstance(name, str):
                raise UsageError(f"The optimizer's state of {entry.spec.name} has the key {name!r}: use strings.")
            at = (*key, "state", entry.spec.name, name)
            items.append(sharded_item(at, entry, value) if name in by_boxes else replicated_item(at, value))
    shared = {name: value for name, value in optimizer.state.items() if not isinstance(name, Tensor)}
    groups = [group | {"params": [entries[m].spec.name for m in group["params"]]} for group in optimizer.param_groups]
    items.append(replicated_item((*key, "param_groups"), groups))
    if shared:
        items.append(replicated_item((*key, "shared_state"), shared))
    return items, elementwise


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None

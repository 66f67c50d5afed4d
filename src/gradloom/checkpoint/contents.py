"""Lists what a rank has to save, under the keys of PyTorch's own state dicts."""

import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradloom.checkpoint.index import StateKey
from gradloom.checkpoint.plain import encode_checked
from gradloom.checkpoint.state import ModelState, OptimizerState
from gradloom.comm.buffers import with_extra_state
from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.boxes import Box, split_box
from gradloom.core.errors import UsageError
from gradloom.core.param_state import COUNTERS, ParamState
from gradloom.core.spec import ParamSpec

OptimizerArgument = Optimizer | Mapping[str, Optimizer] | None

CHUNK_BYTES = 64 << 20
"""The largest chunk, which bounds the memory that one copy or read takes."""


@dataclass(frozen=True, kw_only=True)
class SaveItem:
    """This rank's parts of one tensor or, without a dtype, one serialised Python value."""

    key: StateKey
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    parts: list[tuple[Box, Tensor | bytes]]
    replicated: bool = False
    """Whether every rank has a full copy. Rank 0's is saved, and another rank's only if it differs from that."""

    def digest(self) -> bytes:
        checksum = hashlib.sha256(f"{self.shape}{self.dtype}".encode())
        for _, part in self.parts:
            checksum.update(part if isinstance(part, bytes) else raw_bytes(part))
        return checksum.digest()[:16]

    def of_rank(self, rank: int) -> "SaveItem":
        return replace(self, key=rank_key(rank, self.key))


def rank_key(rank: int, key: StateKey) -> StateKey:
    """Returns the key for a rank's own copy of a replicated value."""
    return ("ranks", str(rank), *key)


def raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def split(box: Box, tensor: Tensor, nbytes: int | None = None) -> Iterator[tuple[Box, Tensor]]:
    """Splits a box, and the tensor that holds it, into chunks of at most `nbytes`, by default CHUNK_BYTES."""
    for part in split_box(box, max(1, (nbytes or CHUNK_BYTES) // tensor.itemsize)):
        yield part, tensor if part == box else tensor[part.within(box)]


def sharded_item(key: StateKey, entry: ParamState, shard: Tensor) -> SaveItem:
    """Returns the boxes that this rank owns of a tensor that is sharded like the parameter `entry`."""
    pieces = entry.spec.owned(shard.contiguous())
    parts = [part for piece in pieces for part in split(piece.box, piece.tensor)]
    return SaveItem(key=key, shape=tuple(entry.spec.shape), dtype=shard.dtype, parts=list(parts))


def value_item(key: StateKey, value: Any) -> SaveItem:
    return SaveItem(key=key, parts=[(Box.full(()), encode_checked(value, ".".join(key)))], replicated=True)


def replicated_item(key: StateKey, value: Any) -> SaveItem:
    if not isinstance(value, Tensor):
        return value_item(key, value)
    parts = split(Box.full(value.shape), value.detach())
    return SaveItem(key=key, shape=tuple(value.shape), dtype=value.dtype, parts=list(parts), replicated=True)


def late_marker(name: str) -> StateKey:
    """Returns the key whose presence in a checkpoint says that this buffer was set late."""
    return "late_buffers", name


def find_late_buffers(model: nn.Module, known: Container[str]) -> dict[str, Tensor]:
    """Returns this rank's *late* buffers: persistent ones that got their first value after `parallelize`.

    Ranks may differ in which of these they have, and in their shapes. A checkpoint marks them, so that a model that has
    yet to make them can be given them. `known` has the names in the model's state at `parallelize`.
    """
    buffers = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        parent, _, leaf = name.rpartition(".")
        if name not in known and torch_compat.is_persistent(model.get_submodule(parent), leaf):
            buffers[name] = buffer
    return buffers


def share_late_buffers(own: dict[str, Tensor], mesh: Mesh) -> dict[str, Tensor]:
    """Returns each buffer that any rank has, with the value of the first rank that has it. Collective."""
    mine = {name: buffer.detach().to("cpu", copy=True) for name, buffer in own.items()}
    return mesh.host.combine(mine, lambda first, later: later | first, "the buffers that were set late")


def model_items(state: ModelState, left_out: Container[str]) -> Iterator[SaveItem]:
    for entry in state.exact_entries(without=left_out):
        yield sharded_item(("model", entry.spec.name), entry, entry.master)
    for name, buffer in state.buffers.items():
        own = state.late_buffers.get(name)
        yield replicated_item(("model", name), buffer if own is None else own)
    for name in state.late_buffers:
        yield value_item(late_marker(name), True)
    for name, module in with_extra_state(state.model).items():
        yield value_item(("model", name), module.get_extra_state())


def engine_items(state: ModelState) -> list[SaveItem]:
    """Returns the engine's own tensors. They are equal on all ranks, so rank 0 saves them without comparing."""
    if state.mesh.rank != 0:
        return []
    items = [replicated_item(("engine", name), tensor) for name, tensor in state.engine_state.items()]
    return [replace(item, replicated=False) for item in items]


def partition(state: ModelState) -> str:
    """Returns a digest of which elements of each parameter this rank stores."""
    return hashlib.sha256(partition_text(entry.spec for entry in state.entries).encode()).hexdigest()


def partition_text(specs: Iterable[ParamSpec]) -> str:
    """Returns the text that `partition` hashes.

    Stored checkpoints hold its digest, so the words in it are part of the format, whatever the classes are called.
    """
    described = []
    for spec in specs:
        fields = [repr(spec.name), *map(str, spec.slicings), repr(spec.span)]
        described.append(f"({', '.join(fields)})")
    return f"[{', '.join(described)}]"


def named_optimizers(state: ModelState, optimizers: OptimizerArgument) -> dict[StateKey, OptimizerState]:
    """Returns each optimizer's state by the key that it is saved under."""
    if optimizers is None:
        return {}
    if not isinstance(optimizers, Mapping):
        by_key: dict[StateKey, Any] = {("optimizer",): optimizers}
    elif all(isinstance(name, str) for name in optimizers):
        by_key = {("optimizers", name): optimizer for name, optimizer in optimizers.items()}
    else:
        raise UsageError(f"The names of optimizers must be strings, not {list(optimizers)}.")
    for key, optimizer in by_key.items():
        if id(optimizer) not in state.optimizers:
            raise UsageError(
                f"{'.'.join(key)} is a {type(optimizer).__name__} that is no optimizer of this engine's model. "
                "Pass one, or a mapping of names to several. Put other state in `extra`."
            )
    return {key: state.optimizers[id(optimizer)] for key, optimizer in by_key.items()}


ElementwiseStates = dict[StateKey, frozenset[tuple[str, torch.dtype]] | None]
"""The names and dtypes of the states that have one value for each element of a parameter, such as Adam's moments.

The key is the optimizer's key and then the parameter's name. Only these states can be resharded. The value is None
where ranks disagree, as with an 8-bit optimizer that keeps small shards in fp32."""


def elementwise_states(optimizers: Mapping[StateKey, OptimizerState]) -> ElementwiseStates:
    """Returns this rank's states that have the shape of their master weight."""
    result: ElementwiseStates = {}
    for key, optimizer in optimizers.items():
        by_master = {master: states for master, states in optimizer.state.items() if isinstance(master, Tensor)}
        # A step counter has the shape of a scalar parameter. The other parameters show which states are counters.
        counters = set(COUNTERS)
        for master, states in by_master.items():
            if master.ndim:
                counters.update(name for name, value in states.items() if _shape(value) == ())
        for master, states in by_master.items():
            names = [name for name, value in states.items() if _shape(value) == master.shape]
            if not master.ndim:
                names = [name for name in names if name not in counters]
            result[*key, optimizer.entries[master].spec.name] = frozenset((name, states[name].dtype) for name in names)
    return result


def merge_elementwise(first: ElementwiseStates, second: ElementwiseStates) -> ElementwiseStates:
    """Joins two ranks' findings, with None for each parameter on which they disagree."""
    return first | {key: states if first.get(key, states) == states else None for key, states in second.items()}


def optimizer_items(
    key: StateKey, optimizer: OptimizerState, elementwise: ElementwiseStates
) -> tuple[list[SaveItem], set[str]]:
    """Returns an optimizer's state, and the names of the states that are saved as shards of a full tensor.

    Any other state is saved like a replicated value, so each rank whose copy differs gets its own back.
    """
    entries = optimizer.entries
    items = []
    all_sharded = set()
    for master, states in optimizer.state.items():
        if not isinstance(master, Tensor):
            continue
        entry = entries[master]
        sharded = {name for name, _ in elementwise[*key, entry.spec.name] or ()}
        all_sharded |= sharded
        for name, value in states.items():
            if not isinstance(name, str):
                raise UsageError(f"The optimizer's state of {entry.spec.name} has the key {name!r}: use strings.")
            item_key = (*key, "state", entry.spec.name, name)
            items.append(sharded_item(item_key, entry, value) if name in sharded else replicated_item(item_key, value))
    shared = {name: value for name, value in optimizer.state.items() if not isinstance(name, Tensor)}
    groups = [group | {"params": [entries[m].spec.name for m in group["params"]]} for group in optimizer.param_groups]
    items.append(replicated_item((*key, "param_groups"), groups))
    if shared:
        items.append(replicated_item((*key, "shared_state"), shared))
    return items, all_sharded


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None

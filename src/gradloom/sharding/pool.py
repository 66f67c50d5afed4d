"""Transient buffers: gathered weights, and gradients on their way to a reduction."""

import gc
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(numel, dtype=dtype, device=device)


class Slot:
    """A flat buffer, with the views that were built into it. They live and die together, so none is ever stale."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.holder: object = None
        """The object whose data it holds, or held last."""
        self.in_graph = False
        """Whether a CUDA graph's replay writes to it, whoever else has a view of it."""
        self._views: dict[Hashable, list[Tensor]] = {}
        self._own_users = torch_compat.storage_users(tensor)
        self.known_aliases: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """The tensors that `outside_aliases` has seen in this memory, by id."""

    def assign(self, holder: object, in_graph: bool) -> None:
        self.holder = holder
        self.in_graph |= in_graph

    def views(self, key: Hashable, build: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        views = self._views.get(key)
        if views is None:
            with torch.inference_mode(False):
                views = build(self.tensor)
            self._views[key] = views
            self._own_users += len(views)
        return views

    @property
    def referenced(self) -> bool:
        """Whether a view got out: into autograd's saved tensors, a module's output, the user's hands."""
        return torch_compat.storage_users(self.tensor) > self._own_users


def outside_aliases(params: Mapping[Slot, Sequence[Tensor]]) -> list[Tensor]:
    """Returns the user's tensors that share memory with these slots, such as an earlier `param.data`.

    `params` gives the parameters that point into each slot. A storage knows how many tensors use it, but not which.
    Finding them takes a search of all Python objects, so the search is skipped while those that were found last time
    account for every use.
    """
    slots = {torch_compat.storage_id(slot.tensor): slot for slot in params}
    managed = {id(param) for slot in params for param in params[slot]}

    def slot_of(tensor: Tensor) -> Slot | None:
        if (slot := slots.get(torch_compat.storage_id(tensor))) is None and type(tensor) is Tensor:
            with suppress(RuntimeError):  # A state dict's tensors have storages of their own, inside a slot's memory.
                return next((s for s in params if 0 <= tensor.data_ptr() - s.tensor.data_ptr() < s.tensor.nbytes), None)
        return slot

    def aliases(slot: Slot) -> list[Tensor]:
        return [tensor for tensor in slot.known_aliases.values() if slot_of(tensor) is slot]

    # Asking for the count makes one more use.
    if any(torch_compat.storage_users(slot.tensor) > len(aliases(slot)) + len(params[slot]) + 1 for slot in params):
        objects = gc.get_objects()
        tensor_types = {cls for cls in set(map(type, objects)) if issubclass(cls, Tensor)}
        for tensor in objects:
            if type(tensor) in tensor_types and id(tensor) not in managed:
                slot = slot_of(tensor)
                if slot is not None:
                    slot.known_aliases[id(tensor)] = tensor

    def is_users(tensor: Tensor, slot: Slot) -> bool:
        # The engine's own tensors are views of the flat buffer, or masters, which have a class of their own.
        is_view = tensor is slot.tensor or torch_compat.view_base(tensor) is slot.tensor
        return type(tensor) in (Tensor, nn.Parameter) and not is_view

    return [tensor for slot in params for tensor in aliases(slot) if is_users(tensor, slot)]


class Views:
    """How a unit's tensors lie in a flat buffer."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], offsets: Sequence[int]) -> None:
        self._places = tuple(zip(shapes, offsets, strict=True))
        self._key = repr(self._places)  # Blocks of one kind share their views into a slot.

    def of(self, slot: Slot) -> list[Tensor]:
        return slot.views(self._key, self._build)

    def _build(self, flat: Tensor) -> list[Tensor]:
        return [flat[offset : offset + math.prod(shape)].view(shape) for shape, offset in self._places]


class Pool:
    """Hands out the same few slots again and again, but never one that something still looks into."""

    def __init__(self, device: torch.device) -> None:
        self.slots: dict[int, Slot] = {}
        """All slots, by the id of their storage."""
        self.nbytes = 0
        self.peak_bytes = 0
        self._keep_all = False
        self._for_user = False
        self._device = device
        self._idle: list[Slot] = []
        self._largest = 0

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Surrounds the capture of a CUDA graph, which goes on using every slot that it has seen."""
        self._keep_all = True
        try:
            yield
        finally:
            self._keep_all = False

    @contextmanager
    def for_user(self) -> Iterator[None]:
        """Surrounds the taking of slots whose views the user may keep, so that no graph may write to them."""
        self._for_user = True
        try:
            yield
        finally:
            self._for_user = False

    def take(self, numel: int, dtype: torch.dtype, holder: object) -> Slot:
        """Returns the fitting slot that was given back last, or else a new one."""
        fitting = (slot for slot in reversed(self._idle) if slot.tensor.numel() == numel and slot.tensor.dtype == dtype)
        free = (slot for slot in fitting if not (slot.referenced or (self._for_user and slot.in_graph)))
        slot = next(free, None)
        if slot is None:
            self._largest = max(self._largest, numel * dtype.itemsize)
            self.trim()
            slot = Slot(allocate(numel, dtype, self._device))
            self.slots[torch_compat.storage_id(slot.tensor)] = slot
            self.nbytes += slot.tensor.nbytes
            self.peak_bytes = max(self.peak_bytes, self.nbytes)
        else:
            self._idle.remove(slot)
        slot.assign(holder, self._keep_all)
        return slot

    def is_lent(self, holder: object) -> bool:
        """Whether something still looks into an idle slot of this holder's."""
        return any(slot.holder is holder and slot.referenced for slot in self._idle)

    def take_again(self, view: Tensor, holder: object) -> Slot | None:
        """Takes the idle slot of this holder's that `view` looks into, if there is one."""
        slot = self.slots.get(torch_compat.storage_id(view))
        if slot is None or slot.holder is not holder or slot not in self._idle:
            return None
        self._idle.remove(slot)
        return slot

    def give(self, slot: Slot) -> None:
        self._idle.append(slot)

    def trim(self, everything: bool = False) -> None:
        """Frees the longest-idle slots. Otherwise a model whose units all differ in size would keep one for each."""
        if self._keep_all:
            return
        spare = [slot for slot in self._idle if not slot.referenced]
        excess = sum(slot.tensor.nbytes for slot in spare) - (0 if everything else 2 * self._largest)
        for slot in spare:
            if excess <= 0:
                break
            excess -= slot.tensor.nbytes
            self.nbytes -= slot.tensor.nbytes
            self._idle.remove(slot)
            del self.slots[torch_compat.storage_id(slot.tensor)]

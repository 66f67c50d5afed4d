"""Initial values for a model on the meta device, one layer at a time.

The work happens on a copy of the module tree whose tensors are all meta. One group of tensors at a time gets real
memory, and the initialisers of their modules run, children first, and then those of their ancestors, which may write
into them too. What they write elsewhere falls on meta tensors and costs nothing. A group is one module's tensors,
joined with any others of its block that an initialiser uses together with them. Large stacks of experts are made one by
one.

The memory starts as NaN, or a byte pattern for integers, so a tensor that no initialiser writes is noticed. Each
initialiser's seed comes from its module's name, so every rank gets the same values whichever parts it makes.
"""

import hashlib
import inspect
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloom.core import torch_compat
from gradloom.core.errors import UsageError
from gradloom.core.trees import tensors_in
from gradloom.model.blocks import repeated_blocks
from gradloom.model.copies import empty_like, meta_copy
from gradloom.model.names import ancestors

_UNWRITTEN_BYTE = 0xA5
_SMALL_PART_BYTES = 4 << 20
"""A part of this size is not worth the time of dividing it."""
_LARGE_STACK_BYTES = 64 << 20
_REMEDY = "Build that module on a real device, or pass its values in `weights`."


class _Registration(NamedTuple):
    """One place where a module registers a tensor."""

    owner: str
    table: dict[str, Any]
    key: str
    meta: Tensor


_Slots = dict[str, _Registration]


def _children_first(slots: _Slots) -> list[str]:
    """Returns the names of the modules whose initialisers can reach these tensors, in the order in which they run."""
    names = {name for slot in slots.values() for name in ancestors(slot.owner)}
    return sorted(names, key=lambda name: (-len(ancestors(name)), name))


def _large_stacks(group: _Slots) -> list[str]:
    """Returns the tensors of a module of experts, if they are worth making one at a time."""
    large = [name for name, slot in group.items() if slot.meta.ndim == 3 and slot.meta.nbytes >= _LARGE_STACK_BYTES]
    is_one_module = len({slot.owner for slot in group.values()}) == 1
    return large if len(large) > 1 and is_one_module else []


class _UsedTensors(TorchFunctionMode):
    """Notes each tensor of which anything is asked."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tensors_in((args, kwargs))))
        return func(*args, **kwargs or {})


def initial_values(model: nn.Module, seed: int, only: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yields full CPU values for the model's meta parameters and buffers, or for those of them named in `only`.

    The model's structure is copied by this call, so it may change before the iteration. A tied tensor comes once,
    under its first name. Values depend on `seed` and the names alone.
    """
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    first: dict[int, str] = {}
    for name, tensor in tensors:
        first.setdefault(id(tensor), name)
    wanted = {first[id(tensor)] for name, tensor in tensors if tensor.is_meta and (only is None or name in only)}
    if not wanted:
        return iter(())
    return _BlockInitialiser(meta_copy(model), seed, list(repeated_blocks(model))).values(wanted)


def _is_in_adapter(name: str) -> bool:
    return any(word.startswith("lora_") for word in name.split("."))


def _blank(meta: Tensor) -> Tensor:
    tensor = empty_like(meta, "cpu")
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.detach().fill_(torch.nan)
    else:
        tensor.detach().view(-1).view(torch.uint8).fill_(_UNWRITTEN_BYTE)
    return tensor


def _unwritten(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.is_meta or not tensor.numel():
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any() if tensor.is_complex() else tensor.amax().isnan())
    return bool((tensor.contiguous().view(-1).view(torch.uint8) == _UNWRITTEN_BYTE).all())


@contextmanager
def _private_randomness() -> Iterator[None]:
    """Restores the user's random states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _BlockInitialiser:
    """Initialises a meta model part by part. A part is a repeated block, or one module outside the blocks."""

    def __init__(self, model: nn.Module, seed: int, blocks: list[str]) -> None:
        self.seed = seed
        self.modules = dict(model.named_modules())
        self.registrations: dict[int, list[_Registration]] = {}  # By the id of the tensor. A tied one has several.
        self.parts: dict[str, dict[str, _Registration]] = {}
        for owner, module in self.modules.items():
            part = next((name for name in ancestors(owner) if name in blocks), owner)
            for table in torch_compat.tensor_tables(module):
                for key, tensor in table.items():
                    if tensor is None:
                        continue
                    slot = _Registration(owner, table, key, tensor)
                    if id(tensor) not in self.registrations:
                        self.parts.setdefault(part, {})[f"{owner}.{key}" if owner else key] = slot
                    self.registrations.setdefault(id(tensor), []).append(slot)

    def values(self, wanted: set[str]) -> Iterator[tuple[str, Tensor]]:
        for part, slots in self.parts.items():
            for group in () if wanted.isdisjoint(slots) else self._groups(part):
                stacks = _large_stacks(group)
                for name in filter(wanted.__contains__, stacks):
                    yield from self._values_of(part, {name: group[name]}, {name: group[name]}, draw=name)
                rest = {name: slot for name, slot in group.items() if name not in stacks}
                yield from self._values_of(part, rest, {name: slot for name, slot in rest.items() if name in wanted})

    def _values_of(self, part: str, group: _Slots, chosen: _Slots, draw: str = "") -> Iterator[tuple[str, Tensor]]:
        """A tensor that is made without the others of its module has its own name, `draw`, in its seed."""
        if not chosen:
            return
        slots = self.parts[part]
        values = self._initialise(draw or part, group, chosen, chosen)
        if len(chosen) < len(slots) and any(map(_unwritten, values.values())):
            values = self._initialise(part, slots, slots, chosen)  # They derive from the tensors that were left out.
        for name, slot in chosen.items():
            if _unwritten(values[name]) or values[name].is_meta:
                kind = type(self.modules[slot.owner]).__name__
                raise UsageError(
                    f"{name} is on the meta device and no initialiser gave it a value. Set it in "
                    f"{kind}.reset_parameters(), build that module on a real device, or pass it in `weights`."
                )
            yield name, values.pop(name)

    def _groups(self, part: str) -> list[_Slots]:
        """Divides a part's tensors by a dry run of its initialisers. Each then draws as it would for the full part."""
        slots = self.parts[part]
        owner_of = {id(slot.meta): slot.owner for slot in slots.values()}
        together = {owner: frozenset([owner]) for owner in owner_of.values()}
        if len(together) == 1 or sum(slot.meta.nbytes for slot in slots.values()) <= _SMALL_PART_BYTES:
            return [slots]
        try:
            with _private_randomness():
                for name in _children_first(slots):
                    with _UsedTensors() as used:
                        self._run(name, part, always_reset=True)
                    owners = {owner_of[key] for key in used.ids if key in owner_of} | (together.keys() & {name})
                    joined = frozenset().union(*(together[owner] for owner in owners))
                    together |= dict.fromkeys(joined, joined)
        except UsageError:  # An initialiser needs values.
            return [slots]
        finally:
            self._free()
        groups = dict.fromkeys(together.values())
        return [{name: slot for name, slot in slots.items() if slot.owner in owners} for owners in groups]

    def _initialise(self, part: str, real: _Slots, needed: _Slots, returned: _Slots) -> dict[str, Tensor]:
        """Gives `real` memory, runs the initialisers that can reach `needed`, and takes the memory away again."""
        for slot in real.values():
            self._bind(slot, _blank(slot.meta))
        try:
            with _private_randomness():
                for name in _children_first(needed):
                    self._run(name, part)
            return {name: slot.table[slot.key].detach() for name, slot in returned.items()}
        finally:
            self._free()

    def _free(self) -> None:
        for slots in self.registrations.values():
            self._bind(slots[0], slots[0].meta)

    def _bind(self, slot: _Registration, tensor: Tensor) -> None:
        for place in self.registrations[id(slot.meta)]:
            place.table[place.key] = tensor

    def _run(self, name: str, part: str, always_reset: bool = False) -> None:
        """Runs the model's `_init_weights` on a module, and the module's own reset if that leaves a tensor out."""
        module = self.modules[name]
        # The part is in the seed too, or an ancestor would draw the same numbers for every block.
        seed = int.from_bytes(hashlib.sha256(f"{self.seed}/{part}/{name}".encode()).digest()[:4], "little")
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        reset = getattr(type(module), "reset_parameters", None) or getattr(type(module), "_reset_parameters", None)
        scheme = self._scheme(name)
        try:
            if hasattr(type(module), "reset_lora_parameters"):
                self._reset_adapters(name, module)
                return
            if scheme:
                scheme(module)
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if reset and (not scheme or (always_reset and own) or any(map(_unwritten, own))):
                reset(module)
                if scheme:
                    scheme(module)  # It has the last word, as it does after a constructor.
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"Initialising {part or 'the model'} by itself failed in the initialiser of {name or 'the model'} "
                f"({type(module).__name__}): {error}. {_REMEDY}"
            ) from error

    def _scheme(self, name: str) -> Callable[[nn.Module], None] | None:
        """Returns the `_init_weights(module)` of the nearest enclosing model."""
        if _is_in_adapter(name):
            return None
        for ancestor in ancestors(name):
            model: Any = self.modules[ancestor]
            if hasattr(type(model), "_init_weights") and inspect.signature(model._init_weights).parameters:
                return model._init_weights
        return None

    def _reset_adapters(self, name: str, layer: Any) -> None:
        """peft adds its layers to a finished model, whose own scheme would make them start as a random change."""
        configs: Any = next((c for at in ancestors(name) if (c := getattr(self.modules[at], "peft_config", None))), {})
        for adapter in (*layer.lora_A, *layer.lora_embedding_A):
            method = getattr(configs.get(adapter), "init_lora_weights", True)
            if method not in (True, False, "gaussian"):
                raise UsageError(f"{name}: init_lora_weights={method!r} needs the base model's values. {_REMEDY}")
            layer.reset_lora_parameters(adapter, method)

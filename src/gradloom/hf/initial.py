"""Initial values for a model on the meta device, one block or module at a time.

The work happens on a copy of the module tree whose tensors are all meta. One part of it at a time gets real memory,
and the initialisers of that part's modules run, children first, and then those of its ancestors, which may write
into it too. What they write to other parts falls on meta tensors and costs nothing.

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

from gradloom.core import torch_compat
from gradloom.core.errors import UsageError
from gradloom.model.blocks import repeated_blocks
from gradloom.model.copies import empty_like, meta_copy
from gradloom.model.names import ancestors

_UNWRITTEN_BYTE = 0xA5
_REMEDY = "Build that module on a real device, or pass its values in `weights`."


class _Registration(NamedTuple):
    """One place where a module registers a tensor."""

    owner: str
    table: dict[str, Any]
    key: str
    meta: Tensor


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
        return bool(tensor.isnan().any())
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
            chosen = {name: slot for name, slot in slots.items() if name in wanted}
            if not chosen:
                continue
            values = self._initialise_alone(part, chosen) or self._initialise(part, chosen, chosen)
            if len(chosen) < len(slots) and any(map(_unwritten, values.values())):
                values = self._initialise(part, slots, chosen)  # They derive from the tensors that were left out.
            for name, slot in chosen.items():
                if _unwritten(values[name]) or values[name].is_meta:
                    kind = type(self.modules[slot.owner]).__name__
                    raise UsageError(
                        f"{name} is on the meta device and no initialiser gave it a value. Set it in "
                        f"{kind}.reset_parameters(), build that module on a real device, or pass it in `weights`."
                    )
                yield name, values.pop(name)

    def _initialise_alone(self, part: str, chosen: dict[str, _Registration]) -> dict[str, Tensor] | None:
        """Returns the values of adapters and buffers, which a stored block lacks, without memory for its weights."""
        weights = {
            name: slot
            for name, slot in self.parts[part].items()
            if isinstance(slot.meta, nn.Parameter) and not _is_in_adapter(name)
        }
        if not weights or weights.keys() & chosen.keys():
            return None
        try:
            values = self._initialise(part, chosen, chosen, left_out=weights)
        except UsageError:  # They may derive from the weights.
            return None
        return None if any(value.is_meta or _unwritten(value) for value in values.values()) else values

    def _initialise(
        self,
        part: str,
        needed: dict[str, _Registration],
        returned: dict[str, _Registration],
        left_out: Collection[str] = (),
    ) -> dict[str, Tensor]:
        """Gives `part` memory, runs the initialisers that can reach `needed`, and takes the memory away again."""
        for name, slot in self.parts[part].items():
            if name not in left_out:
                self._bind(slot, _blank(slot.meta))
        names = {name for slot in needed.values() for name in ancestors(slot.owner)}
        try:
            with _private_randomness():
                for name in sorted(names, key=lambda name: (-len(ancestors(name)), name)):
                    self._run(name, part)
            return {name: slot.table[slot.key].detach() for name, slot in returned.items()}
        finally:
            for slots in self.registrations.values():
                self._bind(slots[0], slots[0].meta)

    def _bind(self, slot: _Registration, tensor: Tensor) -> None:
        for place in self.registrations[id(slot.meta)]:
            place.table[place.key] = tensor

    def _run(self, name: str, part: str) -> None:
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
            if reset and (not scheme or any(map(_unwritten, own))):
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

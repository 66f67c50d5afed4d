"""Uses of a sharded weight outside the model, such as an EMA's, which a rank may make without the others.

No all-gather can serve those, so the operation runs on a copy that is read from the other ranks' shards. A change to
the copy stays on this rank, where later reads and state dicts see it. That is enough to save an EMA's weights through
the model, and to put the old ones back. If they are not put back, the engine's next use of its weights raises.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.operations import operation_name
from gradloom.core.param_state import ParamState
from gradloom.core.trees import tensors_in
from gradloom.sharding.edits import same_values
from gradloom.sharding.sharder import Sharder

_SLOW_READS_PER_WEIGHT = 8


@dataclass(eq=False)
class _Copy:
    entry: ParamState
    before: Tensor
    """On the CPU."""
    values: Tensor
    edited: "dict[ParamState, _Copy]"
    """Where the copy is kept once it has been changed."""
    was_written: bool = False


class _WatchedCopy(Tensor):
    """A copy of a sharded weight, or a view of one. Any result that doesn't share its memory is a plain tensor."""

    _copy: _Copy

    @staticmethod
    def of(tensor: Tensor, copy: _Copy) -> Tensor:
        watched = tensor.as_subclass(_WatchedCopy)
        watched._copy = copy
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        with torch_compat.no_torch_function():
            if name in ("__reduce_ex__", "__deepcopy__"):
                return func(args[0].as_subclass(Tensor).clone(), *args[1:], **kwargs)
            watched = [tensor for tensor in tensors_in([args, kwargs]) if isinstance(tensor, _WatchedCopy)]
            versions = list(map(torch_compat.version, watched))
            result = func(*args, **kwargs)
            for tensor, version in zip(watched, versions, strict=True):
                tensor._copy.was_written |= torch_compat.version(tensor) != version
                if tensor._copy.was_written or name in ("numpy", "__array__"):
                    tensor._copy.edited[tensor._copy.entry] = tensor._copy
            copies = {torch_compat.storage_id(tensor): tensor._copy for tensor in watched}

            def watch(tensor: Tensor) -> Tensor:
                copy = copies.get(torch_compat.storage_id(tensor))
                return tensor if copy is None else _WatchedCopy.of(tensor, copy)

            return (
                torch_compat.map_instances(Tensor, watch, result) if any(True for _ in tensors_in(result)) else result
            )


class LoneReads:
    """`read` returns on the CPU what some parameters would hold if they were gathered."""

    def __init__(self, sharder: Sharder, read: Callable[[Sequence[ParamState]], list[Tensor]]) -> None:
        self._read = read
        self._device = sharder.mesh.device
        self._entry_of = {id(entry.param): entry for entry in sharder.entries}
        self._edited: dict[ParamState, _Copy] = {}
        self._reads = 0
        sharder.guard.copies_of = self._copies_of
        sharder.before_use = self._check_restored

    def _copies_of(self, params: Sequence[nn.Parameter]) -> dict[int, Tensor]:
        entries = list(dict.fromkeys(self._entry_of[id(param)] for param in params))
        missing = [entry for entry in entries if entry not in self._edited]
        copies = dict(self._edited)
        with torch.inference_mode(False):
            for entry, before in zip(missing, self._read(missing), strict=True):
                copies[entry] = _Copy(entry, before, before.to(self._device, copy=True), self._edited)
        limit = _SLOW_READS_PER_WEIGHT * len(self._entry_of)
        if self._reads < limit <= self._reads + len(missing):
            warnings.warn(
                "Sharded weights are often read outside the model, each time through the ranks' hosts. If all ranks "
                "read them, as for an EMA, it is much faster inside `with engine.gathered():`.",
                stacklevel=1,
            )
        self._reads += len(missing)
        return {id(entry.param): _WatchedCopy.of(copies[entry].values, copies[entry]) for entry in entries}

    def edited_copy(self, entry: ParamState) -> Tensor | None:
        return self._edited[entry].values if entry in self._edited else None

    def _is_changed(self, entry: ParamState) -> bool:
        return not same_values(self._edited[entry].values.cpu(), self._edited[entry].before)

    def was_edited(self, entry: ParamState) -> bool:
        """Whether the copy was written to, even if that changed no value of this rank's part."""
        return entry in self._edited and (self._edited[entry].was_written or self._is_changed(entry))

    def forget(self, entry: ParamState) -> None:
        self._edited.pop(entry, None)

    def _check_restored(self) -> None:
        changed = next(filter(self._is_changed, self._edited), None)
        self._edited.clear()
        if changed is not None:
            raise GradloomError(
                f"{changed.spec.name} is sharded, so the change that was made to it outside the model has reached "
                "only this rank's state dicts. On all ranks, make it inside `with engine.gathered():`."
            )

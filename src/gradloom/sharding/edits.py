"""Finding in-place edits of the weights of which each rank has another part, as under `tp`, `ep` and `pp`.

A rank that reads such weights alone can't know whether the others have made the same edit yet, so it must refuse. An
edit is found in either of two ways:

- It moves a version counter. That finds it even if it changes no value on this rank, as a `clamp_` may. Edits through
  `.data`, and of another stage's weight, leave the parameter's own counter alone, and move its record's `edit_counter`.
- It changes this rank's values, which finds it whatever it was made through. The shard then differs from its master, or
  from its checksum.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_records import record_of
from gradloom.core.param_state import ParamState
from gradloom.sharding.guard import set_data


def uncounted_edit(name: str) -> GradloomError:
    return GradloomError(
        f"{name} was changed in place, and under this layout one rank can't tell whether the others have changed their "
        "parts yet. On all ranks, make the change inside `with engine.gathered():`, and read after that block."
    )


class EditWatch:
    """Knows the weights as they were when all ranks last changed them. It refers to parameters only weakly.

    The server's thread calls `current` and `check`.
    """

    def __init__(self, entries: Sequence[ParamState]) -> None:
        self._params = {entry.spec.name: weakref.ref(entry.param) for entry in entries}
        self._counters: dict[str, Tensor] = {}
        self._resident: dict[str, ParamState] = {}
        """The weights that stay in memory. The user reaches the others only through copies, or inside a scope."""
        for entry in entries:
            record = record_of(entry.param)
            record.edit_counter = self._counters[entry.spec.name] = torch.empty(0, device="cpu")
            if entry.weight.numel() and not record.scopes.unit_of[id(entry.param)].plan.transient:
                self._resident[entry.spec.name] = replace(entry, param=None, grad=None)  # type: ignore[arg-type]
        self.close = _watch_data(self) if entries else lambda: None
        """Stops counting the edits through `.data`."""
        self._counted = self._versions(self._params)
        self._assigned: dict[str, Tensor] = {}
        """The `.data` that was assigned inside `engine.gathered()`, until the engine copies it into its buffers."""
        self._checksums: dict[str, Tensor] = {}
        self.blocks = 0
        """How many `engine.gathered()` blocks have ended."""
        self._latest_edits: dict[str, int] = {}
        """For a weight that was edited inside such a block, the value of `blocks` after it."""

    def _versions(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        with torch_compat.no_torch_function():
            return {
                name: (torch_compat.version(param), torch_compat.version(self._counters[name]))
                for name in names
                if (param := self._params[name]()) is not None
            }

    def current(self, entry: ParamState) -> ParamState:
        """Returns the entry with this rank's span of the weight with which the model computes."""
        assigned = self._assigned.get(entry.spec.name)
        return entry if assigned is None else replace(entry, weight=assigned.view(-1)[slice(*entry.spec.span)])

    def reset(self, mark_ready: Callable[[], None], *, after_block: bool) -> None:
        """Notes that all ranks have made the edits so far, in an update or a load, or else in a gathered block.

        `mark_ready` lets the server's thread see what has been computed on the device.
        """
        versions = self._versions(self._params)
        changed = {name for name, version in versions.items() if version != self._counted[name]}
        if after_block:
            self._latest_edits.update(dict.fromkeys(changed, self.blocks + 1))
        self._assigned = self._find_assigned(self._resident if after_block else self._assigned)
        checksums = dict(self._checksums)
        for name, entry in self._resident.items():
            # After a block, the masters may lack its edits. Otherwise they save a pass over the weights in each step.
            if after_block or name in self._assigned or (name in changed and not _has_own_master(entry)):
                checksums[name] = _checksum(self.current(entry).weight)
            elif name in changed:
                checksums.pop(name, None)
        mark_ready()
        self._checksums = checksums
        self._counted = versions
        self.blocks += after_block

    def _find_assigned(self, names: Iterable[str]) -> dict[str, Tensor]:
        params = [param for name in names if (param := self._params[name]()) is not None]
        units = {record_of(param).scopes.unit_of[id(param)] for param in params}
        with torch_compat.no_torch_function():
            assigned = [entry for unit in units for entry, _ in unit.assigned() if entry.spec.name in self._params]
            return {entry.spec.name: entry.param.detach().contiguous() for entry in assigned}

    def check_versions(self, names: Iterable[str] | None = None) -> None:
        for name, version in self._versions(self._params if names is None else names).items():
            if version != self._counted[name]:
                raise uncounted_edit(name)

    def check(self, name: str, fetch: Callable[[Tensor], Tensor], readers_blocks: int) -> None:
        """Raises unless the weight is as a reader expects it, which has ended so many gathered blocks.

        `fetch` brings a tensor to the device on which this thread may compute.
        """
        if name not in self._params:
            return
        self.check_versions([name])
        if self._latest_edits.get(name, 0) > readers_blocks:
            raise uncounted_edit(name)
        if name not in self._resident:
            return
        entry = self.current(self._resident[name])
        weight = fetch(entry.weight)
        if (checksum := self._checksums.get(name)) is not None:
            is_unchanged = same_values(_checksum(weight), fetch(checksum))
        else:
            is_unchanged = same_values(fetch(entry.master).to(weight.dtype), weight)
        if not is_unchanged:
            raise uncounted_edit(name)


def same_values(first: Tensor, second: Tensor) -> bool:
    differs = first != second
    return not (differs.any() and (differs & ~(first.isnan() & second.isnan())).any())


def _has_own_master(entry: ParamState) -> bool:
    return entry.master.data_ptr() != entry.weight.data_ptr()


def _checksum(flat: Tensor) -> Tensor:
    """Sums a shard's 64-bit words, which gives the same on any device and needs no memory. Shards start aligned."""
    data = flat.view(torch.uint8)
    in_words = len(data) // 8 * 8
    total = data[in_words:].sum()
    return total + data[:in_words].view(torch.int64).sum() if in_words else total


def _edit_counter(param: Tensor) -> Tensor | None:
    """Returns None inside the model, where aliases that share a counter could trip autograd's checks."""
    record = record_of(param)
    if record.edit_counter is None or record.scopes is None:
        return None
    is_in_model = record.scopes.running_call is not None or torch_compat.graph_task_id() != -1
    return None if is_in_model else record.edit_counter


_get_data: Any = Tensor.data.__get__  # type: ignore[attr-defined]
_open_watches: set[int] = set()


def _watch_data(watch: EditWatch) -> Callable[[], object]:
    """Wraps `.data` of all parameters, until for every watch the returned function was called or the watch has died.

    An instance can't override that attribute, and a subclass would cost the parameters torch's foreach kernels and
    their compiled graphs, both of which test the exact type.
    """
    _open_watches.add(id(watch))
    nn.Parameter.data = property(_read_data, _assign_data)  # type: ignore[assignment]
    return weakref.finalize(watch, _stop_watching_data, id(watch))


def _stop_watching_data(key: int) -> None:
    _open_watches.discard(key)
    if not _open_watches and "data" in vars(nn.Parameter):
        del nn.Parameter.data


def _read_data(param: Tensor) -> Tensor:
    alias = _get_data(param)
    counter = _edit_counter(param)
    if counter is None or type(alias) is not Tensor:
        return alias
    counted = counter.detach()
    set_data(counted, alias)  # A tensor keeps its version counter when it gets other data.
    return counted


def _assign_data(param: Tensor, value: Tensor) -> None:
    set_data(param, value)
    if (counter := _edit_counter(param)) is not None:
        torch.autograd.graph.increment_version(counter)

"""Bringing offloaded masters and optimizer state to the device, a window at a time.

The update then runs where it would without offload, and gives the same bits. While one window is updated, the next
comes in and the last goes out, so the link is busy in both directions.
"""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradloom.comm.host_link import HostLink
from gradloom.comm.transport import Finish
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import COUNTERS, ParamState
from gradloom.core.trees import tensors_in
from gradloom.sharding.placement import WINDOW_ELEMENTS

State = dict[str, Any]


@dataclass(eq=False)
class Window:
    """A run of one parameter's elements, all on the device."""

    key: Tensor
    """The whole master, as the optimizer's groups and state know it."""
    span: slice
    entry: ParamState
    """With that run of the weight, master and gradient."""
    state: State


class Windows:
    """For one update. What is not offloaded comes as it is, in the first batch."""

    def __init__(self, link: HostLink, states: MutableMapping[Tensor, State]) -> None:
        self._link, self._states = link, states

    def each(
        self, active: Mapping[Tensor, ParamState], masters: bool = True, states: bool = True
    ) -> Iterator[list[Window]]:
        """Every window of a parameter starts from the counters that it had, as if it were the only one."""
        away = {key: entry for key, entry in active.items() if entry.offloaded}
        before = {key: self._at_home(key) if states else {} for key in away}
        batches = _batches(away)
        coming = self._fetch(batches.pop(0), away, before, masters) if batches else None
        if here := [key for key in active if key not in away]:
            yield [Window(key, slice(None), active[key], self._states[key] if states else {}) for key in here]
        leaving: Finish | None = None
        try:
            while coming is not None:
                (windows, arrive), coming = coming, None
                coming = self._fetch(batches.pop(0), away, before, masters) if batches else None
                arrive()
                yield windows
                earlier, leaving = leaving, self._store(windows, away, masters, states)
                if earlier is not None:
                    earlier()
                del earlier
        finally:
            for finish in filter(None, (leaving, coming and coming[1])):
                finish()

    def _at_home(self, key: Tensor) -> State:
        """Loading leaves state in memory that isn't pinned."""
        state = self._states[key]
        state |= {name: self._link.pinned(value) for name, value in state.items() if _is_elementwise(name, value, key)}
        return dict(state)

    def _fetch(
        self, runs: list[tuple[Tensor, slice]], entries: Mapping[Tensor, ParamState], before: Any, masters: bool
    ) -> tuple[list[Window], Finish]:
        copies = []

        def fetched(whole: Tensor, span: slice) -> Tensor:
            source = whole.view(-1)[span]
            copies.append((torch.empty_like(source, device=self._link.device), source))
            return copies[-1][0]

        windows = []
        for key, span in runs:
            entry, state = entries[key], {}
            for name, value in before[key].items():
                state[name] = fetched(value, span) if _is_elementwise(name, value, key) else copy.deepcopy(value)
            # A weight as wide as its master has all its bits.
            master = weight = entry.weight[span]
            if masters and weight.dtype != entry.master.dtype:
                master = fetched(entry.master, span)
            windows.append(
                Window(key, span, replace(entry, weight=weight, master=master, grad=entry.grad[span]), state)
            )
        return windows, self._link.fetch(copies)

    def _store(
        self, windows: list[Window], entries: Mapping[Tensor, ParamState], masters: bool, states: bool
    ) -> Finish:
        copies = []
        for window in windows:
            key, entry = window.key, entries[window.key]
            copies += [(entry.master[window.span], window.entry.master)] * masters
            for name in self._states[key].keys() - window.state.keys() if states else ():
                del self._states[key][name]
            for name, value in window.state.items():
                state = self._states[key]
                if not any(tensor.ndim for tensor in tensors_in(value)):
                    state[name] = value
                    continue
                if not isinstance(value, Tensor) or value.shape != window.entry.grad.shape:
                    raise GradloomError(
                        f"The optimizer's {name} for {entry.spec.name} is not one tensor with a value for each "
                        "element, so it can't be offloaded. Use another optimizer, or turn offload_optimizer off."
                    )
                if not isinstance(old := state.get(name), Tensor) or (old.shape, old.dtype) != (key.shape, value.dtype):
                    state[name] = self._link.empty(key.shape, value.dtype)
                copies.append((state[name].view(-1)[window.span], value))
        return self._link.store(copies)


def _is_elementwise(name: str, value: Any, key: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == key.shape and (key.ndim > 0 or name not in COUNTERS)


def _batches(entries: Mapping[Tensor, ParamState]) -> list[list[tuple[Tensor, slice]]]:
    """An empty shard has a window too: all ranks' counters must go on alike."""
    batches: list[list[tuple[Tensor, slice]]] = []
    room = -1
    for key, entry in entries.items():
        for start in range(0, max(1, numel := entry.master.numel()), WINDOW_ELEMENTS):
            if (size := min(WINDOW_ELEMENTS, numel - start)) > room:
                batches.append([])
                room = WINDOW_ELEMENTS
            batches[-1].append((key, slice(start, start + size)))
            room -= size
    return batches

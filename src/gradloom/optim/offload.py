"""Updating offloaded masters and optimizer state, by bringing them to the device a window at a time.

The update then runs where it would without offload, and gives the same bits. While one window is updated, the next
comes in and the last goes out, so the link is busy in both directions.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, optim

from gradloom.comm.host_link import HostLink
from gradloom.comm.transport import Finish
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import COUNTERS, ParamState, stays_on_host
from gradloom.core.trees import tensors_in
from gradloom.kernels.adamw import copy_edits_to_master
from gradloom.optim.fused_adamw import FusedAdamW
from gradloom.optim.gradient import Gradient
from gradloom.sharding.placement import WINDOW_ELEMENTS

StateItems = dict[str, Any]
"""An optimizer's state for one parameter."""


@dataclass(eq=False)
class Window:
    """A run of one parameter's elements, all on the device."""

    key: Tensor
    """The master of which it is a part, as the optimizer's groups and state know it."""
    span: slice
    entry: ParamState
    """The parameter's state, narrowed to this run of the weight, the master and the gradient."""
    state: StateItems


class Windows:
    """Moves the masters and the state of one update to the device and back."""

    def __init__(self, link: HostLink, states: MutableMapping[Tensor, StateItems]) -> None:
        self._link = link
        self._states = states

    def batches(
        self, active: Mapping[Tensor, ParamState], masters: bool = True, states: bool = True
    ) -> Iterator[list[Window]]:
        """Yields windows for the caller to update, with their `masters` and their `states` if those are wanted.

        What is not offloaded comes as it is, in the first batch. Every window of a parameter starts from the counters
        that the parameter had, as if it were the only one.
        """
        offloaded = {key: entry for key, entry in active.items() if entry.offloaded}
        old_states = {key: self._pinned_state(key) if states else {} for key in offloaded}
        fetches = (self._fetch(runs, offloaded, old_states, masters) for runs in _batches(offloaded))
        incoming = next(fetches, None)
        if on_device := [key for key in active if key not in offloaded]:
            yield [Window(key, slice(None), active[key], self._states[key] if states else {}) for key in on_device]
        wait_for_store: Finish | None = None
        try:
            while incoming is not None:
                windows, wait_for_fetch = incoming
                incoming = None  # In case the next fetch raises.
                incoming = next(fetches, None)
                wait_for_fetch()
                yield windows
                wait_for_previous_store = wait_for_store
                wait_for_store = self._store(windows, offloaded, masters, states)
                if wait_for_previous_store is not None:
                    wait_for_previous_store()
                del wait_for_previous_store  # It holds that batch's device memory.
        finally:
            if wait_for_store is not None:
                wait_for_store()
            if incoming is not None:
                incoming[1]()

    def _pinned_state(self, key: Tensor) -> StateItems:
        """Returns a shallow copy of a parameter's state, after pinning what a load has left in ordinary memory."""
        state = self._states[key]
        state |= {name: self._link.pinned(value) for name, value in state.items() if _is_elementwise(name, value, key)}
        return dict(state)

    def _fetch(
        self,
        runs: list[tuple[Tensor, slice]],
        entries: Mapping[Tensor, ParamState],
        old_states: Mapping[Tensor, StateItems],
        masters: bool,
    ) -> tuple[list[Window], Finish]:
        copies = []

        def on_device(on_host: Tensor, span: slice) -> Tensor:
            source = on_host.view(-1)[span]
            target = torch.empty_like(source, device=self._link.device)
            copies.append((target, source))
            return target

        windows = []
        for key, span in runs:
            entry = entries[key]
            state = {
                name: on_device(value, span) if _is_elementwise(name, value, key) else copy.deepcopy(value)
                for name, value in old_states[key].items()
            }
            weight = entry.weight[span]
            # A weight as wide as its master has all its bits, and serves as the master.
            master = on_device(entry.master, span) if masters and weight.dtype != entry.master.dtype else weight
            narrowed = replace(entry, weight=weight, master=master, grad=entry.grad[span])
            windows.append(Window(key, span, narrowed, state))
        return windows, self._link.fetch(copies)

    def _store(
        self, windows: list[Window], entries: Mapping[Tensor, ParamState], masters: bool, states: bool
    ) -> Finish:
        copies = []
        for window in windows:
            if masters:
                copies.append((entries[window.key].master[window.span], window.entry.master))
            if states:
                copies += self._state_copies(window)
        return self._link.store(copies)

    def _state_copies(self, window: Window) -> Iterator[tuple[Tensor, Tensor]]:
        """Stores a window's counters, and yields a (target, source) pair for each item that has elements."""
        key = window.key
        state = self._states[key]
        for name in state.keys() - window.state.keys():
            del state[name]
        for name, value in window.state.items():
            if not any(tensor.ndim for tensor in tensors_in(value)):
                state[name] = value
                continue
            if not isinstance(value, Tensor) or value.shape != window.entry.grad.shape:
                raise GradloomError(
                    f"The optimizer's {name} for {window.entry.spec.name} is not one tensor with a value for each "
                    "element, so it can't be offloaded. Use another optimizer, or turn offload_optimizer off."
                )
            old = state.get(name)
            if not isinstance(old, Tensor) or old.shape != key.shape or old.dtype != value.dtype:
                state[name] = self._link.empty(key.shape, value.dtype)
            yield state[name].view(-1)[window.span], value


def _is_elementwise(name: str, value: Any, key: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == key.shape and (key.ndim > 0 or name not in COUNTERS)


def _batches(entries: Mapping[Tensor, ParamState]) -> list[list[tuple[Tensor, slice]]]:
    """Divides the masters into batches of at most `WINDOW_ELEMENTS`.

    An empty shard has a window too, since all ranks' counters must go on alike.
    """
    batches: list[list[tuple[Tensor, slice]]] = []
    room = -1
    for key, entry in entries.items():
        numel = entry.master.numel()
        for start in range(0, max(1, numel), WINDOW_ELEMENTS):
            size = min(WINDOW_ELEMENTS, numel - start)
            if size > room:
                batches.append([])
                room = WINDOW_ELEMENTS
            batches[-1].append((key, slice(start, start + size)))
            room -= size
    return batches


def update_in_windows(
    optimizer: optim.Optimizer,
    base: type[optim.Optimizer],
    kernel: FusedAdamW | None,
    gradient: Gradient,
    active: Mapping[Tensor, ParamState],
    link: HostLink,
) -> None:
    """Runs an elementwise optimizer's step once for each batch of windows, each time on a temporary optimizer.

    An optimizer may count its steps in its attributes or its groups, and must count this one once. So the first batch
    works on the real values, which are kept, and each other batch on a copy of what they were before.
    """
    if kernel is None:
        gradient.apply_scale()
    group_index = {key: index for index, group in enumerate(optimizer.param_groups) for key in group["params"]}
    attributes = _attributes_without_params(optimizer)
    old_attributes = _copy_counters(attributes)
    first = None
    for windows in Windows(link, optimizer.state).batches(active):
        starting_point = attributes if first is None else _copy_counters(old_attributes)
        temporary, params = _optimizer_for(windows, base, starting_point, group_index)
        first = first or temporary
        if kernel is not None:
            kernel.update(temporary, gradient, {p: replace(window.entry, master=p) for p, window in params.items()})
        else:
            _step_windows(temporary, params)
    if first is not None:
        _keep_attributes(optimizer, first)


def _step_windows(temporary: optim.Optimizer, params: Mapping[Tensor, Window]) -> None:
    for param, window in params.items():
        if window.entry.weight.dtype != param.dtype:
            copy_edits_to_master(window.entry.master, window.entry.weight)
        param.grad = window.entry.grad.view(param.shape)
    torch_compat.without_step_hooks(type(temporary).step)(temporary)
    for param, window in params.items():
        # Some optimizers assign `.data`, or a parameter's whole state.
        for target in (window.entry.master, window.entry.weight):
            if target.data_ptr() != param.data_ptr():
                target.copy_(param.view(-1))
        if (state := temporary.state[param]) is not window.state:
            window.state.clear()
            window.state |= state


def _attributes_without_params(optimizer: optim.Optimizer) -> dict[str, Any]:
    groups: list[Any] = [group | {"params": []} for group in optimizer.param_groups]
    state = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    return vars(optimizer) | {"param_groups": groups, "state": state}


def _copy_counters(value: Any) -> Any:
    """Copies plain containers, and the one-element tensors in them."""
    if type(value) is dict:
        return {key: _copy_counters(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_counters, value))
    return value.clone() if type(value) is Tensor and value.numel() == 1 else value


def _optimizer_for(
    windows: list[Window], base: type[optim.Optimizer], attributes: dict[str, Any], group_index: Mapping[Tensor, int]
) -> tuple[optim.Optimizer, dict[Tensor, Window]]:
    """Returns an optimizer whose parameters are just these windows, and the window of each."""
    temporary = object.__new__(base)
    vars(temporary).update(attributes, state=defaultdict(dict, attributes["state"]))
    params = {}
    for window in windows:
        group = temporary.param_groups[group_index[window.key]]
        master = window.entry.master
        param = master.detach() if window.entry.offloaded else master.view(window.key.shape)
        for name, value in window.state.items():
            if isinstance(value, Tensor) and not value.ndim and not stays_on_host(name, group):
                window.state[name] = value.to(param.device)
        group["params"].append(param)
        temporary.state[param] = window.state
        params[param] = window
    return temporary, params


def _keep_attributes(optimizer: optim.Optimizer, temporary: optim.Optimizer) -> None:
    """Copies back all that a step has counted outside of its parameters' state."""
    for group, stepped in zip(optimizer.param_groups, temporary.param_groups, strict=True):
        group |= {name: value for name, value in stepped.items() if name != "params"}
    shared: dict[Any, Any] = {key: value for key, value in temporary.state.items() if not isinstance(key, Tensor)}
    optimizer.state.update(shared)
    vars(optimizer).update({k: v for k, v in vars(temporary).items() if k not in ("state", "param_groups")})

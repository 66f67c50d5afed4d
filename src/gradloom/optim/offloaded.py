"""An elementwise optimizer's step on offloaded state: its own `step`, once for each batch of windows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, optim

from gradloom.comm.host_link import HostLink
from gradloom.core import torch_compat
from gradloom.core.param_state import ParamState, stays_on_host
from gradloom.kernels.adamw import take_edits
from gradloom.optim.fused_adamw import FusedAdamW
from gradloom.optim.gradient import Gradient
from gradloom.optim.windows import Window, Windows


def update_in_windows(
    optimizer: optim.Optimizer,
    base: type[optim.Optimizer],
    kernel: FusedAdamW | None,
    gradient: Gradient,
    active: Mapping[Tensor, ParamState],
    link: HostLink,
) -> None:
    if kernel is None:
        gradient.apply_scale()
    groups = {key: index for index, group in enumerate(optimizer.param_groups) for key in group["params"]}
    # The first batch counts for the optimizer itself. Each other starts from a copy of what that started from.
    shared = _shared(optimizer)
    before, first = _copied(shared), None
    for windows in Windows(link, optimizer.state).each(active):
        stand_in, params = _stand_in(shared if first is None else _copied(before), base, windows, groups)
        first = first or stand_in
        if kernel is not None:
            kernel.update(stand_in, gradient, {p: replace(w.entry, master=p) for p, w in params.items()})
            continue
        for param, window in params.items():
            if window.entry.weight.dtype != param.dtype:
                take_edits(window.entry.master, window.entry.weight)
            param.grad = window.entry.grad.view(param.shape)
        torch_compat.without_step_hooks(base.step)(stand_in)
        for param, window in params.items():
            # Some optimizers assign `.data`, or a parameter's whole state.
            for target in (window.entry.master, window.entry.weight):
                if target.data_ptr() != param.data_ptr():
                    target.copy_(param.view(-1))
            if (state := stand_in.state[param]) is not window.state:
                window.state.clear()
                window.state |= state
    if first is not None:
        _take_over(optimizer, first)


def _shared(optimizer: optim.Optimizer) -> dict[str, Any]:
    """Its attributes, without any parameter or a parameter's state."""
    groups: list[Any] = [group | {"params": []} for group in optimizer.param_groups]
    state = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    return vars(optimizer) | {"param_groups": groups, "state": state}


def _copied(value: Any) -> Any:
    """As deep as a counter may lie."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.clone() if type(value) is Tensor and value.numel() == 1 else value


def _stand_in(
    shared: dict[str, Any], base: type[optim.Optimizer], windows: list[Window], groups: Mapping[Tensor, int]
) -> tuple[optim.Optimizer, dict[Tensor, Window]]:
    """An optimizer that has only these windows."""
    stand_in = object.__new__(base)
    vars(stand_in).update(shared, state=defaultdict(dict, shared["state"]))
    params = {}
    for window in windows:
        master, group = window.entry.master, stand_in.param_groups[groups[window.key]]
        param = master.detach() if window.entry.offloaded else master.view(window.key.shape)
        for name, value in window.state.items():
            if isinstance(value, Tensor) and not value.ndim and not stays_on_host(name, group):
                window.state[name] = value.to(param.device)
        group["params"].append(param)
        params[param], stand_in.state[param] = window, window.state
    return stand_in, params


def _take_over(optimizer: optim.Optimizer, stand_in: optim.Optimizer) -> None:
    """What a step counts outside of its parameters' state."""
    for group, stepped in zip(optimizer.param_groups, stand_in.param_groups, strict=True):
        group |= {name: value for name, value in stepped.items() if name != "params"}
    shared: dict[Any, Any] = {key: value for key, value in stand_in.state.items() if not isinstance(key, Tensor)}
    optimizer.state.update(shared)
    vars(optimizer).update({k: v for k, v in vars(stand_in).items() if k not in ("state", "param_groups")})

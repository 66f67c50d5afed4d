"""Telling the user's forward hooks that only look, as for a log, from those that change a module's input or output."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.trees import tensors_in
from gradloom.model.patches import foreign_hooks


def users_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return foreign_hooks(module) if any(torch_compat.hook_tables(module)[:2]) else []


def refuse_acting_hook(name: str) -> None:
    raise GradloomError(
        f"A hook on {name} changes the model's result, and has access to state that changes on an earlier stage of the "
        "pipeline, which this stage doesn't see. Give it state of its own, or use pp=1."
    )


def watch_hooks(module: nn.Module, on_action: Callable[[], None], stack: ExitStack) -> None:
    """Until `stack` closes, call `on_action` if one of the user's hooks on this module changes its input or output."""
    if not (hooks := users_hooks(module)):
        return
    for table in torch_compat.hook_tables(module)[:2]:
        for key, hook in table.items():
            if any(hook is other for other in hooks):
                table[key] = watched = _WatchedHook(hook)
                watched.on_action = on_action
                stack.callback(_restore_hook, table, key, hook)


def _restore_hook(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:
        table[key] = hook


class _WatchedHook(partial[Any]):
    """This is a partial, so that it is still known for the user's hook."""

    on_action: Callable[[], None]

    def __call__(self, module: nn.Module, *call: Any) -> Any:
        tensors = tensors_in(call)
        versions = list(map(torch_compat.any_version, tensors))
        result = super().__call__(module, *call)
        if (result is not None and result is not call[-1]) or versions != list(map(torch_compat.any_version, tensors)):
            self.on_action()
        return result

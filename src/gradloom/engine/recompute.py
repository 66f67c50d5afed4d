"""Running a block's forward a second time, in backward, as if nothing had happened since the first."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.model.replay import Replay

Table = dict[str, Any]


def repeatable(
    fn: Callable[..., Any], name: str, block: nn.Module, scope: Callable[[], AbstractContextManager[object]]
) -> Callable[..., Any]:
    """`fn`, such that a later call sees the modules' buffers, attributes and modes as the first did, and leaves no
    trace in them."""
    tables = [table for module in block.modules() for table in (vars(module), torch_compat.tensor_tables(module)[1])]
    before = _copies(tables)
    with torch_compat.no_torch_function():
        params = [(param, param.requires_grad, torch_compat.version(param)) for param in block.parameters()]
    edited: list[Tensor] | None = None
    replay = Replay()

    def again(*args: Any) -> Any:
        with replay.running(again=True):
            return fn(*args)

    def call(*args: Any) -> Any:
        nonlocal edited
        if edited is None:
            with scope(), replay.running(again=False):
                result = fn(*args)
            with torch_compat.no_torch_function():
                edited = [param for param, _, version in params if torch_compat.version(param) != version]
            return result
        then = _copies(before) if torch_compat.keeps_graph() else before
        with scope(), _as_before(tables, then), _trainable_as_before(params), _unchanged(edited, name):
            return again(*args)

    return call


def _copies(tables: list[Table]) -> list[Table]:
    """Tensors that several modules share stay shared."""
    copies = [dict(table) for table in tables]
    clones: dict[int, Tensor] = {}
    for table in copies:
        for key, value in table.items():
            if type(value) is Tensor and not value.requires_grad:
                table[key] = clones[id(value)] = clones[id(value)] if id(value) in clones else value.clone()
    return copies


@contextmanager
def _as_before(tables: list[Table], before: list[Table]) -> Iterator[None]:
    now = [dict(table) for table in tables]
    for table, then in zip(tables, before, strict=True):
        restore_table(table, then)
    try:
        yield
    finally:
        for table, later in zip(tables, now, strict=True):
            restore_table(table, later)


def restore_table(table: Table, before: Table) -> None:
    for added in table.keys() - before.keys():
        del table[added]
    table.update(before)


@contextmanager
def _trainable_as_before(params: list[tuple[nn.Parameter, bool, int]]) -> Iterator[None]:
    with torch_compat.no_torch_function():
        changed = [param for param, trainable, _ in params if param.requires_grad != trainable]
    for param in changed:
        param.requires_grad_(not param.requires_grad)
    try:
        yield
    finally:
        for param in changed:
            param.requires_grad_(not param.requires_grad)


@contextmanager
def _unchanged(params: list[Tensor], name: str) -> Iterator[None]:
    """A block may change its own weights if doing so twice is the same as once, as with a mask or a clamp."""
    with torch_compat.no_dispatch_modes():
        values = [param.detach().clone() for param in params]
    try:
        yield
    finally:
        with torch_compat.no_dispatch_modes():
            if not all(map(torch.equal, params, values)):
                raise GradloomError(
                    f"{name} changes its own parameters in every forward, so recomputing it gives other values. Make "
                    "them buffers, or turn recompute off."
                )

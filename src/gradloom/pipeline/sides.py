"""Reading from a module's source whether its forward uses an attribute before its blocks, among them or after them.

This is only a guess at which stages need what. A wrong one ends in an error, and never in another result.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache

from torch import nn

Place = tuple[int, int]
"""A line and a column."""

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)


class Side(Enum):
    BEFORE = auto()
    AMONG = auto()
    AFTER = auto()


def sides_in(module: nn.Module, inner: list[str]) -> dict[str, set[Side]]:
    """By attribute. `inner` are the children that are blocks, or lead to some."""
    if type(module).forward is nn.Sequential.forward:
        names = [name for name, _ in module.named_children()]
        first = min(map(names.index, inner))
        return {name: {Side.BEFORE if at < first else Side.AFTER} for at, name in enumerate(names)}
    kind: type = type(module)
    uses, loops = _uses(kind, "forward")
    places = [max(uses[name]) for name in inner if name in uses]
    around = [loop for loop in loops if any(loop[0] <= at <= loop[1] for name in inner for at in uses.get(name, ()))]
    if not places:
        return {}
    start, end = max(around, key=lambda loop: loop[1]) if around else (min(places), max(places))
    start = min(start, *places)
    return {
        name: {Side.BEFORE if at < start else Side.AFTER if at > end else Side.AMONG for at in found}
        for name, found in uses.items()
    }


@cache
def _uses(kind: type, method: str) -> tuple[dict[str, list[Place]], list[tuple[Place, Place]]]:
    """Where a method, or a method that it calls, uses each attribute; and where its loops are."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(getattr(kind, method)))))
    except (OSError, TypeError, SyntaxError):
        return {}, []
    uses = defaultdict(list)
    for name, place in _attributes(tree, None):
        is_helper = method == "forward" != name and inspect.isfunction(inspect.getattr_static(kind, name, None))
        for used in _uses(kind, name)[0] if is_helper else [name]:
            uses[used].append(place)
    loops = [((node.lineno, node.col_offset), _end(node)) for node in ast.walk(tree) if isinstance(node, _LOOPS)]
    return dict(uses), loops


def _attributes(node: ast.AST, call: Place | None) -> Iterator[tuple[str, Place]]:
    """A module acts where its call ends, which is after its arguments."""
    if isinstance(node, ast.Attribute) and node.attr in ("dtype", "device", "shape"):
        return
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        yield node.attr, call or _end(node)
    for child in ast.iter_child_nodes(node):
        inside = (_end(node) if child is node.func else None) if isinstance(node, ast.Call) else call
        yield from _attributes(child, inside)


def _end(node: ast.stmt | ast.expr) -> Place:
    return node.end_lineno or 0, node.end_col_offset or 0

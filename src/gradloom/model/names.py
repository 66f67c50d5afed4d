"""Names of modules, and the patterns by which options choose among them."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from gradloom.core.errors import Option, OptionError

T = TypeVar("T")

Modules = Iterable[nn.Module | type[nn.Module] | str] | nn.Module | type[nn.Module] | str
"""Modules, their classes, or patterns for their names."""


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def ancestors(name: str) -> list[str]:
    """Return `name` itself and each module above it up to the root, nearest first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def nearest(name: str, named: Mapping[str, T]) -> T | None:
    """Return the entry for `name`, or else for the nearest module above it that has one."""
    return next((named[above] for above in ancestors(name) if above in named), None)


def relative(named: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Return the entries inside the module `prefix`, by their names within it."""
    return {name[len(prefix) :].lstrip("."): value for name, value in named.items() if within(name, prefix)}


def matching(pattern: str, names: Iterable[str], *, anywhere: bool = True) -> list[str]:
    """Return the names that fit a pattern of a tensor-parallel plan, in which `*` stays within one word.

    With `anywhere`, a pattern that fits no full name chooses the names that end in it.
    """
    body = "[^.]*".join(re.escape(part) for part in pattern.split("*"))
    names = [name for name in names if name]
    full_matches = list(filter(re.compile(body).fullmatch, names))
    if full_matches or not anywhere:
        return full_matches
    return list(filter(re.compile(rf".*\.{body}").fullmatch, names))


def _outermost_matches(pattern: str, names: Iterable[str]) -> list[str]:
    """A module stands for all that is in it, so a shell pattern doesn't also name the modules inside its matches."""
    matches = {name for name in names if name and fnmatchcase(name, pattern)}
    return [name for name in matches if matches.isdisjoint(ancestors(name)[1:])]


def select(model: nn.Module, wanted: Modules, option: str) -> dict[str, nn.Module]:
    """Return the modules that an option names, in the model's order."""
    items: list[object]
    if isinstance(wanted, nn.ModuleList | nn.ModuleDict):
        items = list(wanted.children())
    elif isinstance(wanted, nn.Module | type | str):
        items = [wanted]
    else:
        items = list(wanted)
    modules = dict(model.named_modules())
    selected: set[str] = set()
    for item in items:
        if isinstance(item, str):
            names = _outermost_matches(item, modules)
        elif isinstance(item, type):
            names = [name for name, module in modules.items() if isinstance(module, item)]
        else:
            names = [name for name, module in modules.items() if module is item]
        if not names:
            shown = item if isinstance(item, type | str) else f"a {type(item).__name__}"
            raise OptionError(Option(option), f" names {shown!r}, but the model has no such module.")
        selected.update(names)
    return {name: module for name, module in modules.items() if name in selected}

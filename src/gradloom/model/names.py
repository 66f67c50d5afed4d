"""Names of modules, and the patterns by which options choose among them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from gradloom.core.errors import Option, OptionError

Modules = Iterable[nn.Module | type[nn.Module] | str] | nn.Module | type[nn.Module] | str
"""Modules, their classes, or patterns for their names."""


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def matching(pattern: str, names: Iterable[str], *, anywhere: bool = True) -> list[str]:
    """The names that fit a pattern in the style of transformers' plans, in which `*` stays within one component.
    Failing that, those that end in it."""
    body = "[^.]*".join(re.escape(part) for part in pattern.split("*"))
    names = [name for name in names if name]
    found = list(filter(re.compile(body).fullmatch, names))
    return found or (list(filter(re.compile(rf".*\.{body}").fullmatch, names)) if anywhere else [])


def select(model: nn.Module, wanted: Modules, option: str) -> dict[str, nn.Module]:
    """The modules that an option names, in the model's order. Here a pattern is shell-style."""
    items: list[object]
    if isinstance(wanted, nn.ModuleList | nn.ModuleDict):
        items = list(wanted.children())
    else:
        items = [wanted] if isinstance(wanted, nn.Module | type | str) else list(wanted)
    named = dict(model.named_modules())
    found: set[str] = set()
    for item in items:
        matches = {name for name, module in named.items() if _matches(item, name, module)}
        if not matches:
            shown = item if isinstance(item, type | str) else f"a {type(item).__name__}"
            raise OptionError(Option(option), f" names {shown!r}, but the model has no such module.")
        found |= matches
    return {name: module for name, module in named.items() if name in found}


def _matches(item: object, name: str, module: nn.Module) -> bool:
    if isinstance(item, str):
        return fnmatchcase(name, item)
    return isinstance(module, item) if isinstance(item, type) else module is item

"""Names of modules, and the patterns by which options choose among them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase, translate

from torch import nn

from gradloom.core.errors import Option, OptionError

Modules = Iterable[nn.Module | type[nn.Module] | str] | nn.Module | type[nn.Module] | str
"""Modules, their classes, or patterns for their names."""


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def lineage(name: str) -> list[str]:
    """Return the names of the modules around `name`, outermost first, and then `name` itself."""
    words = name.split(".")
    return [".".join(words[:count]) for count in range(1, len(words) + 1)]


def matching(pattern: str, names: Iterable[str], *, anywhere: bool = True) -> list[str]:
    """Return the names that a pattern chooses. All options use this one rule.

    The wildcards are the shell's, and each stays within one word of a dotted name. The first of these steps that
    matches anything decides. Without `anywhere`, only the first is taken.

    1. Full names. A pattern that starts with `*` skips this step, so that `*.bias` doesn't stop at `head.bias`.
    2. The ends of names.
    3. The ends of names, where a `*` may span several words.
    """
    names = [name for name in names if name]
    words = [re.compile(translate(word)) for word in pattern.split(".")]

    def ends_in_pattern(name: str) -> bool:
        last_words = name.split(".")[-len(words) :]
        return len(last_words) == len(words) and all(map(re.match, words, last_words))

    ends = list(filter(ends_in_pattern, names))
    full = [name for name in ends if name.count(".") + 1 == len(words)]
    if not anywhere or (full and not pattern.startswith("*")):
        return full
    return ends or [name for name in names if fnmatchcase(f".{name}", f"*.{pattern}")]


def matching_tensors(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the tensors' names that a pattern chooses, directly or through a module around them."""
    lineages = {name: lineage(name) for name in names}
    chosen = set(matching(pattern, {scope for scopes in lineages.values() for scope in scopes}))
    return [name for name, scopes in lineages.items() if not chosen.isdisjoint(scopes)]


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
            names = matching(item, modules)
        elif isinstance(item, type):
            names = [name for name, module in modules.items() if isinstance(module, item)]
        else:
            names = [name for name, module in modules.items() if module is item]
        if not names:
            shown = item if isinstance(item, type | str) else f"a {type(item).__name__}"
            raise OptionError(Option(option), f" names {shown!r}, but the model has no such module.")
        selected.update(names)
    return {name: module for name, module in modules.items() if name in selected}

"""A user's corrections to what gradloom finds in a model.

They are marks on the modules themselves. So they reach everything that reads the model, and its copies too.
"""

from typing import Literal

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.names import Modules, select

Role = Literal["blocks", "routers", "shared_experts", "towers", "tables"]
_MARKS = "_gradloom_roles"


def annotate(
    model: nn.Module,
    *,
    blocks: Modules | None = None,
    routers: Modules | None = None,
    shared_experts: Modules | None = None,
    towers: Modules | None = None,
    tables: Modules | None = None,
) -> None:
    """Tell gradloom which modules have a role, in place of those that it would find. Call it before `parallelize`.

    Each argument takes modules, classes or name patterns. An empty list says that no module has the role.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"annotate takes an nn.Module, not a {type(model).__name__}.")
    wanted = {
        "blocks": blocks,
        "routers": routers,
        "shared_experts": shared_experts,
        "towers": towers,
        "tables": tables,
    }
    chosen = {role: set(select(model, named, role).values()) for role, named in wanted.items() if named is not None}
    for module in chosen.get("blocks", ()):
        if module is model or not chosen["blocks"].isdisjoint(list(module.modules())[1:]):
            raise UsageError(f"blocks= names a {type(module).__name__} that is the model, or holds another block.")
    for module in model.modules():
        marks = {role: module in modules for role, modules in chosen.items()}
        vars(module)[_MARKS] = vars(module).get(_MARKS, {}) | marks


def annotated(module: nn.Module, role: Role) -> bool | None:
    """Return whether the user gave a module this role, or None if they said nothing about the role."""
    return vars(module).get(_MARKS, {}).get(role)


def annotated_modules(model: nn.Module, role: Role) -> dict[str, nn.Module] | None:
    """Return the modules that the user gave this role, or None if they said nothing about the role."""
    marks = [(name, module, annotated(module, role)) for name, module in model.named_modules()]
    if all(mark is None for _, _, mark in marks):
        return None
    return {name: module for name, module, mark in marks if mark}

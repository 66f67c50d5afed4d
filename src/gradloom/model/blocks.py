"""Finding a model's repeated blocks."""

from collections import Counter

from torch import nn

from gradloom.core import torch_compat
from gradloom.model.layers import is_callable
from gradloom.model.roles import annotated_modules

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost modules of a class that repeats in a list, or that a Hugging Face model keeps unsplit.

    Single layers don't count: a block has submodules with parameters.
    """
    if (corrected := annotated_modules(model, "blocks")) is not None:
        return corrected
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    # A few models declare only parts of their blocks, which no list holds.
    declared &= {type(inner).__name__ for m in model.modules() if isinstance(m, _CONTAINERS) for inner in m}
    listed_blocks: set[nn.Module] = set()

    def search(module: nn.Module) -> None:
        candidates = set(filter(_is_block, module.children())) if isinstance(module, _CONTAINERS) else set()
        repeats = Counter(map(type, candidates))
        for child in module.children():
            if child in candidates and (
                type(child).__name__ in declared or (repeats[type(child)] > 1 and not holds_declared(child))
            ):
                listed_blocks.add(child)
            else:
                search(child)

    def holds_declared(module: nn.Module) -> bool:
        return any(type(inner).__name__ in declared and _is_block(inner) for inner in module.modules())

    search(model)
    # A block's class may turn up outside the list too, as in multi-token prediction.
    classes = {type(block) for block in listed_blocks if not isinstance(block, _CONTAINERS)}
    return outermost(
        {name: module for name, module in model.named_modules() if module in listed_blocks or type(module) in classes}
    )


def outermost(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Leave out the root, and each module that is inside another. They must be in the order of `named_modules`."""
    kept: dict[str, nn.Module] = {}
    for name, module in modules.items():
        # That order is depth first, so only the latest module that was kept can be an ancestor.
        if name and not (kept and name.startswith(next(reversed(kept)) + ".")):
            kept[name] = module
    return kept


def with_neighbours(model: nn.Module, blocks: set[nn.Module]) -> dict[str, nn.Module]:
    """Return these blocks and the other layers in their lists, as a hybrid model has, in the model's order."""
    layers = set(blocks)
    for container in model.modules():
        if not isinstance(container, _CONTAINERS):
            continue
        members = list(container)
        if indices := [index for index, member in enumerate(members) if member in blocks]:
            if isinstance(container, nn.Sequential):  # It may begin with a stem and end in a head.
                members = members[indices[0] : indices[-1]]
            layers.update(member for member in members if is_callable(member) and has_state(member))
    return {name: module for name, module in model.named_modules() if module in layers}


def has_state(module: nn.Module) -> bool:
    """Return whether a checkpoint would hold anything of this module."""
    buffers = ((inner, name) for inner in module.modules() for name, _ in inner.named_buffers(recurse=False))
    return any(True for _ in module.parameters()) or any(torch_compat.is_persistent(*buffer) for buffer in buffers)


def _is_block(module: nn.Module) -> bool:
    return is_callable(module) and any(next(child.parameters(), None) is not None for child in module.children())

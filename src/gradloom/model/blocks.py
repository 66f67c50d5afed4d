"""Finding a model's repeated blocks."""

from collections import Counter

from torch import nn

from gradloom.model.layers import is_callable

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules of a class that repeats in a list, or that a Hugging Face model keeps unsplit.

    Single layers don't count: a block has submodules with parameters.
    """
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    # A few models declare only parts of their blocks, which no list holds.
    declared &= {type(inner).__name__ for each in model.modules() if isinstance(each, _CONTAINERS) for inner in each}
    classes: set[type] = set()

    def learn(module: nn.Module) -> None:
        listed = [child for child in module.children() if _is_block(child)] if isinstance(module, _CONTAINERS) else []
        repeats = Counter(type(child) for child in listed)
        for child in module.children():
            in_list = any(child is other for other in listed)
            if in_list and (
                type(child).__name__ in declared or (repeats[type(child)] > 1 and not holds_declared(child))
            ):
                classes.add(type(child))
                found[id(child)] = child
            else:
                learn(child)

    def holds_declared(module: nn.Module) -> bool:
        return any(type(inner).__name__ in declared and _is_block(inner) for inner in module.modules())

    found: dict[int, nn.Module] = {}
    learn(model)
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        # A block's class may turn up outside the list too, as in multi-token prediction.
        alike = type(module) in classes and not isinstance(module, _CONTAINERS) and module is not model
        if (id(module) in found or alike) and not _inside(name, blocks):
            blocks[name] = module
    return blocks


def _is_block(module: nn.Module) -> bool:
    return is_callable(module) and any(next(child.parameters(), None) is not None for child in module.children())


def _inside(name: str, blocks: dict[str, nn.Module]) -> bool:
    # named_modules is depth first, so only the latest block can be an ancestor.
    return bool(blocks) and name.startswith(next(reversed(blocks)) + ".")

"""Which modules of a model are watched, under which names."""

from collections.abc import Iterable
from itertools import chain

from torch import nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import ParametrizationList

from gradloom.core import compiler_compat, torch_compat
from gradloom.model.blocks import repeated_blocks
from gradloom.model.experts import find_moe_layers, find_routers
from gradloom.model.families import is_basic_layer
from gradloom.model.layers import is_callable


def clean_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module under each of its names, without what DDP, torch.compile and checkpoint wrappers add to them."""
    modules = []

    def visit(name: str, module: nn.Module) -> None:
        modules.append((name, module))
        wrapped = "module" if isinstance(module, DistributedDataParallel) else compiler_compat.wrapped_name(module)
        for attribute, child in torch_compat.registered_children(module):
            visit(name if attribute == wrapped else f"{name}.{attribute}".lstrip("."), child)

    visit("", model)
    return modules


def clean_parameters(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Each parameter's names, of which a tied one has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for prefix, module in clean_modules(model):
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            names.setdefault(param, []).append(f"{prefix}.{name}".lstrip("."))
    return names


def watched_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Linears, embeddings, norms and repeated blocks, in the order of registration."""
    blocks = set(repeated_blocks(model).values())
    watched = {}
    taken = set()
    blocks |= {
        module for module in model.modules() if compiler_compat.compiles_children(module) and module is not model
    }
    for name, module in clean_modules(model):
        if (module in blocks or is_basic_layer(module)) and module not in watched and name not in taken:
            watched[module] = name
            taken.add(name)
    return watched


def parameter_owners(model: nn.Module) -> dict[nn.Module, str]:
    """The modules below the root that have parameters of their own and can be hooked, such as routers and experts."""
    owners: dict[nn.Module, str] = {}
    for name, module in clean_modules(model):
        has_parameters = next(module.parameters(recurse=False), None) is not None
        if name and has_parameters and not isinstance(module, ScriptModule):
            owners.setdefault(module, name)
    return owners


def activation_modules(model: nn.Module) -> dict[nn.Module, str]:
    """The watched modules, and all others that have a parameter or a buffer in them and no block."""
    watched = watched_modules(model)
    blocks = set(repeated_blocks(model).values())
    # Experts see only some tokens, and a router returns its choices in any order. `ROUTING` stands for both.
    hidden = inside(layer.called for layer in find_moe_layers(model))
    hidden |= {router for router in find_routers(model).values() if router not in watched}
    hidden |= inside(module for module in model.modules() if isinstance(module, ParametrizationList))
    chosen = {}
    taken = set()
    for name, module in clean_modules(model):
        has_state = next(chain(module.parameters(), module.buffers()), None) is not None
        is_part = name and is_callable(module) and has_state and blocks.isdisjoint(module.modules())
        if isinstance(module, ParametrizationList | ScriptModule) or module in hidden:
            continue
        if module in chosen or name in taken:
            continue
        if module in watched or is_part:
            chosen[module] = name
            taken.add(name)
    return chosen


def inside(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {inner for module in modules for inner in module.modules() if inner is not module}


def compiled_modules(model: nn.Module) -> set[nn.Module]:
    """The modules whose hooks torch.compile would trace, or ignore."""
    in_place = {module for module in model.modules() if compiler_compat.compiles_own_call(module)}
    return in_place | inside(in_place) | inside(filter(compiler_compat.compiles_children, model.modules()))

"""Finding out whether an optimizer's own code knows the model's parameters by identity.

Masters normally take the parameters' place in `param_groups`. Code that keeps a table keyed by the parameters, such as
Lookahead's slow weights or a rate for each parameter, would then no longer find them, and often without an error. So
everything that the optimizer's code can reach is searched once: attributes, hooks, classes, closures and the globals
that its functions name. If a parameter or its `id` turns up, the parameters stay in the groups.
"""

import gc
import sys
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn, optim

from gradloom.core.errors import UsageError
from gradloom.core.packages import package_of
from gradloom.model.patches import is_ours

# The classes and globals of these packages hold no table of a user's parameters.
_FRAMEWORKS = frozenset({"torch", "gradloom", "accelerate", "transformers", *sys.stdlib_module_names} - {"__main__"})


@dataclass
class ParamReferences:
    """What an optimizer's code knows of the parameters, apart from `param_groups` and `state`."""

    exist: bool = False
    tables: dict[int, str] = field(default_factory=dict)
    """For the id of each parameter that is a key of some dict or set, the name under which that was reached."""
    uses_groups: bool = False
    """Whether the code can get at `param_groups` or `state`, where it would meet masters."""


def find_in_attributes(attributes: Mapping[str, Any], ignored: Sequence[Any], ids: Container[int]) -> ParamReferences:
    """Searches the `attributes_of` some optimizers. A step hook that never looks at their groups meets no master, so
    its tables don't count. An EMA's is one."""
    hook_tables = {name: value for name, value in attributes.items() if name.endswith(("pre_hooks", "post_hooks"))}
    others = {name: value for name, value in attributes.items() if name not in hook_tables}
    references = find_references(others, ignored, ids)
    for name, table in hook_tables.items():
        for hook in table.values() if isinstance(table, dict) else [table]:
            of_hook = find_references({name: hook}, ignored, ids)
            if of_hook.uses_groups and not is_ours(hook):
                references.exist |= of_hook.exist
                references.tables |= of_hook.tables
    return references


def find_references(roots: Mapping[str, Any], ignored: Iterable[Any], param_ids: Container[int]) -> ParamReferences:
    """Searches breadth first from `roots`, which are given by name, and never looks into what is `ignored`."""
    references = ParamReferences()
    # The values are kept, so that no id is used again during the search.
    seen = {id(value): value for value in ignored}
    of_groups = {key for key, value in seen.items() if isinstance(value, dict | list)}
    queue = deque(roots.items())
    while queue:
        name, value = queue.popleft()
        references.uses_groups |= id(value) in of_groups
        if id(value) in seen:
            continue
        seen[id(value)] = value
        references.exist |= _param_id(value) in param_ids
        if type(value) is FunctionType:
            references.uses_groups |= not {"param_groups", "state"}.isdisjoint(_names_in(value.__code__))
        if type(value) is int and value in param_ids:
            references.tables[value] = name
        elif issubclass(type(value), dict | set | frozenset):
            keys = dict.keys(value) if isinstance(value, dict) else value  # A subclass may load its keys lazily.
            references.tables |= {key: name for key in map(_param_id, keys) if key in param_ids}
        queue.extend(_reachable(name, value))
    return references


def _param_id(value: Any) -> int:
    """Code names a parameter by the tensor, by a weak reference, or by its `id`."""
    if issubclass(type(value), weakref.ref):
        return id(value())
    return value if type(value) is int else id(value)


def _reachable(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    """Returns what code can get from `value` in one step, each with a name for error messages."""
    cls = type(value)
    if issubclass(cls, Tensor | ModuleType | FrameType | optim.Optimizer):
        return ()
    if cls is FunctionType:
        return _used_by(value)
    if issubclass(cls, type):
        own_classes = (base for base in value.__mro__ if package_of(str(base.__module__)) not in _FRAMEWORKS)
        return [(f"{base.__name__}.{key}", member) for base in own_classes for key, member in vars(base).items()]
    if issubclass(cls, nn.Module):
        return [(name, param) for param in value.parameters()]
    if package_of(str(cls.__module__)) == "gradloom":  # Of an engine, users reach only its model.
        return [(name, getattr(value, "__dict__", {}).get("model"))]
    return [(name, inner) for inner in gc.get_referents(value)]


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yields a function's closure and defaults, the globals that it names, and what it names in global modules."""
    code = function.__code__
    yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
    yield function.__qualname__, (function.__defaults__, function.__kwdefaults__)
    if package_of(function.__globals__.get("__name__")) in _FRAMEWORKS:
        return
    names = set(_names_in(code))
    namespaces = [function.__globals__]
    namespaces += [vars(module) for key in names if type(module := function.__globals__.get(key)) is ModuleType]
    for namespace in namespaces:
        yield from ((key, namespace[key]) for key in sorted(names & namespace.keys()))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def family_of(optimizer: optim.Optimizer) -> list[Any]:
    """Returns the optimizer, those that it wraps, and those that wrap it, which need not derive from torch's class."""
    objects = gc.get_objects()  # An optimizer has no reference to its wrappers.
    classes = {cls for cls in set(map(type, objects)) if any("step" in vars(base) for base in cls.__mro__)}
    classes = {cls for cls in classes if not issubclass(cls, nn.Module)}
    others = [other for other in objects if type(other) in classes and hasattr(other, "__dict__")]
    family = [optimizer]
    for member in family:
        for other in others:
            is_related = _holds(other, member) or _holds(member, other)
            if is_related and hasattr(other, "param_groups") and not any(other is known for known in family):
                family.append(other)
    return family


def attributes_of(family: Sequence[Any]) -> dict[str, Any]:
    """Returns each member's class and attributes, by name."""
    attributes = {}
    for index, member in enumerate(family):
        prefix = type(member).__name__
        if prefix in attributes:
            prefix += f"[{index}]"
        attributes[prefix] = type(member)
        attributes |= {f"{prefix}.{key}": value for key, value in vars(member).items()}
    return attributes


def _held_by(outer: Any) -> list[Any]:
    values = list(vars(outer).values())
    return values + [item for value in values if isinstance(value, list | tuple) for item in value]


def _holds(outer: Any, inner: Any) -> bool:
    return any(value is inner for value in _held_by(outer))


def check_no_lists_by_position(
    attributes: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], trainable_ids: set[int]
) -> None:
    """Raises for a list with one tensor for each parameter, if taking the frozen ones out would shift its places."""
    param_lists = [group["params"] for group in groups]
    param_lists.append([param for params in param_lists for param in params])
    shapes = [[param.shape for param in params] for params in param_lists if set(map(id, params)) - trainable_ids]
    for name, value in attributes.items():
        nested = value if isinstance(value, list | tuple) else ()
        for items in (value, *nested):
            if isinstance(items, list | tuple) and [getattr(item, "shape", None) for item in items] in shapes:
                raise UsageError(
                    f"{name} lists a tensor for each parameter, frozen ones too, which the engine takes out of "
                    "param_groups. Give the optimizer only the parameters that require a gradient."
                )


def check_single_state(outer: optim.Optimizer, saved: optim.Optimizer) -> None:
    """Raises if `outer`, or an optimizer inside it, has state that a checkpoint of `saved` would leave out."""
    members = [outer]
    for member in members:
        members += [inner for inner in _held_by(member) if isinstance(inner, optim.Optimizer) and inner not in members]
        if (state := getattr(member, "state", None)) and state is not saved.state:
            raise UsageError(
                f"{type(outer).__name__} wraps another optimizer, and each has state of its own. A checkpoint would "
                f"lose that of {type(member).__name__}. Leave the optimizer out of engine.save and engine.load, and "
                "under zero=0 use its state_dict() and load_state_dict(). Give a Trainer an optimizer with one state."
            )

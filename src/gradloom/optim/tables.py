"""The tables of parameters that an optimizer, or a wrapper around it, keeps beside its `param_groups`.

Masters take the parameters' place in the groups. A table that was made before that, such as Lookahead's slow weights or
a rate for each parameter, would not find them. So its lists get the masters too, and its dicts and sets take either.
"""

import copy
import gc
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn, optim

from gradloom.core.errors import UsageError
from gradloom.core.param_state import ParamState


def family_of(optimizer: optim.Optimizer) -> list[Any]:
    """The optimizer, those that it wraps, and those that wrap it, which need not derive from torch's class."""
    objects = gc.get_objects()  # An optimizer has no reference to its wrappers.
    kinds = {kind for kind in set(map(type, objects)) if any("step" in vars(base) for base in kind.__mro__)}
    kinds = {kind for kind in kinds if not issubclass(kind, nn.Module)}
    others = [each for each in objects if type(each) in kinds and hasattr(each, "__dict__") and each is not optimizer]
    family = [optimizer]
    for member in family:
        related = [other for other in others if _holds(other, member) or _holds(member, other)]
        others = [other for other in others if not any(other is each for each in related)]
        family += [other for other in related if hasattr(other, "param_groups")]
    return family


def _held(outer: Any) -> list[Any]:
    values = list(vars(outer).values())
    return values + [item for value in values if isinstance(value, list | tuple) for item in value]


def _holds(outer: Any, inner: Any) -> bool:
    return any(value is inner for value in _held(outer))


def check_whole_state(given: optim.Optimizer, saved: optim.Optimizer) -> None:
    """Raise if `given`, or an optimizer inside it, has state that a checkpoint of `saved` would leave out."""
    members = [given]
    for member in members:
        members += [inner for inner in _held(member) if isinstance(inner, optim.Optimizer) and inner not in members]
        if (state := getattr(member, "state", None)) and state is not saved.state:
            raise UsageError(
                f"{type(given).__name__} wraps another optimizer, and each has state of its own. A checkpoint would "
                f"lose that of {type(member).__name__}. Leave the optimizer out of engine.save and engine.load, and "
                "under zero=0 use its state_dict() and load_state_dict(). Give a Trainer an optimizer with one state."
            )


def _attributes(member: Any, optimizer: optim.Optimizer) -> dict[str, Any]:
    """Those that may be tables. The engine itself looks after the optimizer's groups and state."""
    own = optimizer.param_groups, optimizer.state
    return {name: value for name, value in vars(member).items() if not any(value is each for each in own)}


def _containers(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | list | tuple | set | frozenset) and id(value) not in seen:
            seen.add(id(value))
            yield value
            yield from _containers(value.values() if isinstance(value, dict) else value, seen)


def _address(key: Any) -> int:
    """Tables name a parameter by the tensor, or by its `id`."""
    return key if type(key) is int else id(key)


def check_tables(optimizer: optim.Optimizer, family: list[Any], entries: list[ParamState]) -> None:
    """Raise for a table that the masters can't be fitted into."""
    trained = {id(entry.param) for entry in entries}
    sharded = {id(entry.param) for entry in entries if entry.is_sharded}
    lists = [group["params"] for group in optimizer.param_groups]
    lists.append([param for params in lists for param in params])
    with_frozen = [[param.shape for param in params] for params in lists if not trained.issuperset(map(id, params))]
    for member in family:
        for name, value in _attributes(member, optimizer).items():
            where = f"{type(member).__name__}.{name}"
            for table in _containers([value], set(map(id, optimizer.param_groups))):
                if isinstance(table, dict) and not sharded.isdisjoint(map(_address, table)):
                    raise UsageError(
                        f"{where} is a table of full parameters, and this layout gives the optimizer only shards of "
                        "them. Use zero=0 without tp, pp or weight_shards."
                    )
                if isinstance(table, list | tuple) and [getattr(item, "shape", None) for item in table] in with_frozen:
                    raise UsageError(
                        f"{where} lists a tensor for each parameter, frozen ones too, which the engine takes out of "
                        "param_groups. Give the optimizer only the parameters that require a gradient."
                    )


def carry_over_tables(optimizer: optim.Optimizer, family: list[Any], masters: Mapping[Tensor, ParamState]) -> None:
    """Make the family's tables work with these masters."""
    for master, entry in masters.items():  # Some optimizers read marks, such as `param.use_muon`.
        vars(master).update({name: value for name, value in vars(entry.param).items() if not name.startswith("_")})
    converter = _Converter(masters, optimizer.param_groups)
    for member in family:
        for name, value in _attributes(member, optimizer).items():
            vars(member)[name] = converter.converted(value)


class _Converter:
    def __init__(self, masters: Mapping[Tensor, ParamState], groups: list[dict[str, Any]]) -> None:
        self._masters = {id(entry.param): master for master, entry in masters.items()}
        self._params = {id(master): entry.param for master, entry in masters.items()}
        self._sharded = {id(entry.param) for entry in masters.values() if entry.is_sharded}
        self._done: dict[int, tuple[Any, Any]] = {id(group): (group, group) for group in groups}
        """Each container with what replaces it, so that one which several objects share stays shared."""

    def to_master(self, key: Any) -> Any:
        return _swapped(key, self._masters)

    def to_param(self, key: Any) -> Any:
        return _swapped(key, self._params)

    def converted(self, value: Any) -> Any:
        if not isinstance(value, dict | list | tuple | set | frozenset):
            # The holder of a sharded parameter needs the full tensor, and the engine sees its edits of that.
            return value if id(value) in self._sharded else self.to_master(value)
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._converted_container(value)
        return self._done[id(value)][1]

    def _converted_container(self, table: Any) -> Any:
        has_params = not self._masters.keys().isdisjoint(map(_address, table))
        if isinstance(table, set | frozenset):
            return _EitherSet(table, self) if has_params else table
        if isinstance(table, dict) and has_params:
            for key, value in list(table.items()):
                if (master := self._masters.get(_address(key))) is not None:
                    table[key] = _like_master(value, master)
            return _EitherDict(table, self)
        # The others are copied, since the user's script may need the parameters in the original.
        if isinstance(table, dict):
            changed = {key: new for key, old in table.items() if (new := self.converted(old)) is not old}
            if changed:
                table = copy.copy(table)
                table.update(changed)
            return table
        items = [self.converted(item) for item in table]
        if all(new is old for new, old in zip(items, table, strict=True)):
            return table
        return getattr(table, "_make", type(table))(items)


def _swapped(key: Any, others: Mapping[int, Any]) -> Any:
    if (other := others.get(_address(key))) is None:
        return key
    return id(other) if type(key) is int else other


def _like_master(value: Any, master: Tensor) -> Any:
    """A copy of a bf16 weight has to become fp32, as the master is."""
    if isinstance(value, dict):
        value.update({key: _like_master(item, master) for key, item in value.items()})
    elif isinstance(value, Tensor) and value.shape == master.shape and not value.requires_grad:
        return value.to(master.device, master.dtype if value.is_floating_point() else value.dtype)
    return value


class _EitherDict(MutableMapping[Any, Any]):
    """A view of a dict whose keys are parameters. It takes their masters as keys too, and lists those."""

    def __init__(self, table: dict[Any, Any], converter: _Converter) -> None:
        self._table, self._converter = table, converter

    def __getitem__(self, key: Any) -> Any:
        return self._table[self._converter.to_param(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._table[self._converter.to_param(key)] = value

    def __delitem__(self, key: Any) -> None:
        del self._table[self._converter.to_param(key)]

    def __iter__(self) -> Iterator[Any]:
        return map(self._converter.to_master, self._table)

    def __len__(self) -> int:
        return len(self._table)

    # The inherited versions of the next four would make a defaultdict add the key.
    def __contains__(self, key: Any) -> bool:
        return self._converter.to_param(key) in self._table

    def get(self, key: Any, default: Any = None) -> Any:
        return self._table.get(self._converter.to_param(key), default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._table.setdefault(self._converter.to_param(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._table.pop(self._converter.to_param(key), *default)

    def __reduce__(self) -> Any:
        return self._table.__reduce__() if type(self._table) is not dict else (dict, (self._table,))


class _EitherSet(set[Any]):
    """A set of masters, which also answers for their parameters."""

    def __init__(self, members: Iterable[Any], converter: _Converter) -> None:
        super().__init__(map(converter.to_master, members))
        self._converter = converter

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._converter.to_master(key))

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)

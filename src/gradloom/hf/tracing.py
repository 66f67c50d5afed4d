"""Recording how a function rearranges tensors, as plain JSON, and doing the same again later.

transformers converts a full state dict at once, and needs the model for it. An export has one tensor at a time, and
may have no model. So `record` runs the conversion once on meta tensors, and notes for each result which call made it
and which inputs it derives from. Results with the same inputs form one `Conversion`, such as one layer's experts.
`replay` runs that on real tensors, under any version of transformers. This one splits a fused weight in two:

    {"inputs": ["gate_up"], "steps": [["chunk", [{"value": 0}, 2], {"dim": 0}]], "outputs": {"gate": 1, "up": 2}}
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradloom.core.errors import UsageError

_FUNCTIONS = ("cat", "stack")
_METHODS = (
    *("__getitem__", "chunk", "flatten", "flip", "movedim", "narrow", "new_zeros", "permute", "reshape", "select"),
    *("split", "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze"),
)
_OPERATIONS: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _FUNCTIONS}
_OPERATIONS |= {name: getattr(Tensor, name) for name in _METHODS}
"""The only operations that a recording can run. It comes from a checkpoint, so they do nothing but move values."""
_SAME_VALUES = ("clone", "contiguous", "detach")
_SYNONYMS = {"view": "reshape", "concat": "cat", "concatenate": "cat"}


class Conversion(TypedDict):
    """Tensors that are made together. The values are numbered: the inputs first, then each step's results."""

    inputs: list[str]
    steps: list[tuple[str, list[Any], dict[str, Any]]]
    """An operation's name, arguments and keyword arguments."""
    outputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class _TracedCall:
    operation: str
    args: Any
    kwargs: dict[str, Any]
    num_results: int


@dataclass(frozen=True)
class _TracedValue:
    """A tensor that derives from `inputs`. It is result number `position` of `call`, or without one, an input."""

    inputs: frozenset[str]
    call: _TracedCall | None = None
    position: int = 0


def _mapped(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(item, leaf) for item in value)
    return leaf(value)


class _ConversionTracer(TorchFunctionMode):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = {id(tensor): _TracedValue(frozenset([name])) for name, tensor in tensors.items()}
        self._alive = list(tensors.values())  # So that no id is used twice.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs: set[str] = set()

        def as_traced(item: Any) -> Any:
            value = self.values.get(id(item)) if isinstance(item, Tensor) else None
            inputs.update(value.inputs if value else ())
            return value or item

        kwargs = kwargs or {}
        traced_args = _mapped(args, as_traced)
        traced_kwargs = {key: _mapped(item, as_traced) for key, item in kwargs.items()}
        result = func(*args, **kwargs)
        results = [t for t in (result if isinstance(result, list | tuple) else [result]) if isinstance(t, Tensor)]
        name = _SYNONYMS.get(func.__name__, func.__name__)
        if not inputs or not (results or name == "__setitem__"):
            return result  # It uses none of our tensors, or only asks for a shape or the like.
        if name in _SAME_VALUES:
            self.values[id(result)] = traced_args[0]
        elif name in _OPERATIONS:
            call = _TracedCall(name, traced_args, traced_kwargs, len(results))
            roots = frozenset(inputs)
            self.values |= {id(tensor): _TracedValue(roots, call, at) for at, tensor in enumerate(results)}
        else:
            raise NotImplementedError(f"it applies {name} to {min(inputs)}")
        self._alive += results
        return result


def record(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], shapes: Mapping[str, Sequence[int]]
) -> list[Conversion]:
    """Returns what `convert` does to tensors of these shapes. Raises NotImplementedError if it changes any value."""
    tensors = {name: torch.empty(tuple(shape), device="meta") for name, shape in shapes.items()}
    with _ConversionTracer(tensors) as recorder:
        converted = convert(dict(tensors))
    groups: dict[frozenset[str], dict[str, _TracedValue]] = {}
    for name, tensor in converted.items():
        if (value := recorder.values.get(id(tensor))) is None:
            raise NotImplementedError(f"it makes {name} from none of the model's tensors")
        groups.setdefault(value.inputs, {})[name] = value
    if lost := tensors.keys() - {name for inputs in groups for name in inputs}:
        raise NotImplementedError(f"it leaves out {min(lost)}")
    return [_to_json(sorted(inputs), outputs) for inputs, outputs in groups.items()]


def _to_json(inputs: list[str], outputs: dict[str, _TracedValue]) -> Conversion:
    """Walks back from the outputs, and lists each call after the calls that make its arguments."""
    steps: list[Any] = []
    first_result: dict[_TracedCall, int] = {}
    count = len(inputs)

    def number(value: _TracedValue) -> int:
        nonlocal count
        if (call := value.call) is None:
            return inputs.index(min(value.inputs))
        if call not in first_result:
            step = [call.operation, [*map(encode, call.args)], {key: encode(item) for key, item in call.kwargs.items()}]
            steps.append(step)
            first_result[call] = count
            count += call.num_results
        return first_result[call] + value.position

    def encode(item: Any) -> Any:
        if isinstance(item, _TracedValue):
            return {"value": number(item)}
        if isinstance(item, slice):
            return {"slice": [item.start, item.stop, item.step]}
        if isinstance(item, list | tuple):
            return [*map(encode, item)] if isinstance(item, list) else {"tuple": [*map(encode, item)]}
        if item is None or isinstance(item, int):
            return item
        raise NotImplementedError(f"it converts {inputs[0]} with a {type(item).__name__}")

    return Conversion(inputs=inputs, outputs={name: number(value) for name, value in outputs.items()}, steps=steps)


def replay(conversion: Conversion, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Returns the conversion's outputs, which may be views of `inputs`."""
    values = list(inputs)

    def decode(item: Any) -> Any:
        match item:
            case {"value": int(number)}:
                return values[number]
            case {"slice": bounds}:
                return slice(*bounds)
            case {"tuple": items}:
                return tuple(map(decode, items))
        return [*map(decode, item)] if isinstance(item, list) else item

    for operation, args, kwargs in conversion["steps"]:
        if operation not in _OPERATIONS:
            raise UsageError(f"The checkpoint converts its tensors with {operation!r}. Upgrade gradloom.")
        result = _OPERATIONS[operation](*map(decode, args), **{key: decode(item) for key, item in kwargs.items()})
        values += [result] if isinstance(result, Tensor) else result
    outputs = {name: values[number] for name, number in conversion["outputs"].items()}
    values.clear()  # `decode` refers to itself, so the list would live until the next garbage collection.
    return outputs

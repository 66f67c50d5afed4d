"""Tensors that only another pipeline stage has.

A *remote* tensor has a shape and no values. Whatever is computed from it is remote too, and keeps its *origin*: the
name of the module or parameter that it came from. So a stage can run all of a model's own code, and still tell for
certain whether a result depends on something that it lacks.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.operations import NEEDS_NO_DATA, operation_name
from gradloom.core.param_records import record_of
from gradloom.core.trees import map_tensors, tensors_in

_ORIGIN = "_gradloom_origin"
_EDIT_COUNTER = "_gradloom_edit_counter"
_METADATA = NEEDS_NO_DATA | {"stride", "is_contiguous", "storage_offset"}
_IMITATING = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_FILLING = frozenset({"new_tensor", "new_full", "full_like"})
_WRITING = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ior", "iand"))
_DRAWING = ("dropout", "normal", "uniform", "bernoulli", "random", "exponential")
_SIZED_BY_VALUES = frozenset({"nonzero", "argwhere", "unique", "unique_consecutive", "bincount"})

pipelined: WeakSet[nn.Module] = WeakSet()
"""The models whose state no remote value may be written to."""
_origin_of_storage: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()


class RemoteTensor(Tensor):
    __slots__ = ()

    @classmethod
    @compiler_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        kwargs = kwargs or {}
        first = args[0] if args else None
        with torch_compat.no_torch_function():
            # 1. An operation that reads only a shape, a dtype or a device gives a real result.
            reads = name in _FILLING and first_remote_origin((args[1:], kwargs))
            imitates = name.endswith("_like") or (name in _IMITATING and not isinstance(first, RemoteTensor))
            if (name in _METADATA or imitates) and not reads:
                return func(*args, **kwargs)
            origin = first_remote_origin((args, kwargs)) or "a tensor"
            if name in ("__repr__", "__format__"):
                return f"<remote: {origin} is on another pipeline stage>"
            # 2. A write into a remote tensor changes nothing.
            writes = name in _WRITING or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
            target = kwargs.get("tensor", first) if writes or name == "data=" else kwargs.get("out")
            for written in tensors_in(target):
                if (counter := _edit_counter(written)) is not None:
                    torch.autograd.graph.increment_version(counter)
            if isinstance(target, RemoteTensor):
                if any(word in name for word in _DRAWING):  # So that every stage's generator stays in step.
                    _run(func, args, kwargs, like=lambda x: x.new_zeros(x.shape))
                return target
            if name == "_assert_async":
                return None
            # 3. Any other result is remote, unless its shape needs values or it would become the model's state.
            if (
                _shape_needs_values(name, args, kwargs)
                or name == "data="
                or any(map(_is_model_state, tensors_in(target)))
            ):
                raise remote_value_error(f"`{name}`", origin)
            return _propagate(name, func, args, kwargs, target, origin)


def _edit_counter(tensor: Tensor) -> Tensor | None:
    """Return the counter of the parameter that this tensor is or, on its own stage, would be a view of."""
    return vars(tensor).get(_EDIT_COUNTER, record_of(tensor).edit_counter)


def _shape_needs_values(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the shape of the result depends on remote values."""
    if name in ("__getitem__", "masked_select", "repeat_interleave"):
        later = (x for x in tensors_in((args[1:], kwargs)) if isinstance(x, RemoteTensor))
        return any(name != "__getitem__" or x.dtype == torch.bool for x in later)
    return name in _SIZED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1)


def _is_model_state(tensor: Tensor) -> bool:
    """Whether the tensor is, or views, a parameter or a buffer."""
    memory = torch_compat.storage_id(tensor)
    held = (x for model in pipelined for x in (*model.parameters(), *model.buffers()))
    return isinstance(tensor, nn.Parameter) or any(torch_compat.storage_id(x) == memory for x in held)


def _run(func: Any, args: Any, kwargs: dict[str, Any], like: Callable[[Tensor], Tensor]) -> Any:
    args, kwargs = map_tensors((args, kwargs), lambda x: like(x) if isinstance(x, RemoteTensor) else x)
    with torch.no_grad():
        return func(*args, **kwargs)


def _propagate(name: str, func: Any, args: Any, kwargs: dict[str, Any], target: Any, origin: str) -> Any:
    """Run the operation on dummy values, for its shapes and its random draws, and make its results remote."""
    counters: dict[int, tuple[Tensor, Tensor]] = {}

    def dummy_for(tensor: Tensor) -> Tensor:
        dummy = tensor.new_full((), 0.5 if tensor.is_floating_point() else 0).expand(tensor.shape)
        if (counter := _edit_counter(tensor)) is not None:
            counters[torch_compat.storage_id(dummy)] = (
                counter,
                dummy,
            )  # The dummy is kept, so that its id stays its own.
        return dummy

    def as_remote(tensor: Tensor) -> Tensor:
        remote = remote_tensor(tensor.shape, tensor.dtype, tensor.device, origin)
        if viewed := counters.get(torch_compat.storage_id(tensor)):
            vars(remote)[_EDIT_COUNTER] = viewed[0]
        return remote

    result = _run(func, args, kwargs, dummy_for)
    if target is not None:
        for written in tensors_in([target, *map(torch_compat.view_base, tensors_in(target))]):
            if written.is_floating_point():  # For other views of it.
                written.data.fill_(torch.nan)
            make_remote(written, origin)
        return result
    if not tensors_in(result):
        raise remote_value_error(f"`{name}`", origin)
    inputs = {id(tensor) for tensor in tensors_in((args, kwargs))}
    return map_tensors(result, lambda x: x if id(x) in inputs else as_remote(x))


def remote_value_error(what: str, origin: str) -> GradloomError:
    return GradloomError(
        f"Under pp, {what} needs {origin}, which is on another stage. If that is no part of a block, name its module "
        "in pp_shared=. Blocks can hand on only what they return to the next, and a penalty on their weights is the "
        "optimizer's weight decay. Full weights are in engine.full_state_dict()."
    )


def empty_placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor of this shape that takes no memory. Floats in it are NaN."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(tuple(shape))


def remote_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device, origin: str) -> Tensor:
    tensor = empty_placeholder(shape, dtype, device).data
    _origin_of_storage[tensor.untyped_storage()] = origin
    return make_remote(tensor, origin)


def origin_in_memory(tensor: Tensor) -> str | None:
    """Return `first_remote_origin`, also for a tensor whose `.data` has been assigned a remote one."""
    return first_remote_origin(tensor) or (
        None if tensor.is_sparse else _origin_of_storage.get(tensor.untyped_storage())
    )


def make_remote(tensor: Tensor, origin: str) -> Tensor:
    if not isinstance(tensor, RemoteTensor):
        tensor.__class__ = _remote_class(type(tensor))
        vars(tensor)[_ORIGIN] = origin
    return tensor


@cache
def _remote_class(original: type) -> type:
    return (
        RemoteTensor
        if original is Tensor
        else type(original)(original.__name__, (RemoteTensor, original), {"__slots__": ()})
    )


def materialize(tensor: Tensor, value: Tensor) -> None:
    """Make a remote tensor real, for all who refer to it. Its gradient goes to `value`."""
    tensor.__class__ = Tensor
    del vars(tensor)[_ORIGIN]
    tensor.data = torch.empty_like(value)
    tensor.requires_grad_(False)
    with torch.enable_grad():
        tensor.copy_(value)


def first_remote_origin(value: Any) -> str | None:
    """Return the origin of the first remote tensor in these containers."""
    return next((vars(x).get(_ORIGIN, "a tensor") for x in tensors_in(value) if isinstance(x, RemoteTensor)), None)

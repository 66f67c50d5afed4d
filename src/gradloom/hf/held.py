"""Models that hold packed weights already: from `load_in_4bit`, or from an engine that has closed.

Such a weight becomes a plain meta parameter, and its bytes become its lazy value. From there on, the model is like
one that is built on the meta device and filled from a quantised source.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import UsageError
from gradloom.grads.packed import PackedWeight
from gradloom.hf.formats import Quantised, find_quantised
from gradloom.hf.lazy import SourceTensor, open_weights, read_full
from gradloom.hf.quantised import transposed_by_bitsandbytes
from gradloom.model.names import join


@contextmanager
def unpacked(model: nn.Module) -> Iterator[dict[str, SourceTensor]]:
    """Yields the values of the weights that it has replaced, by name. An exception puts the model back as it was."""
    with ExitStack() as undo:
        yield _take_from_bitsandbytes(model, undo) | _take_our_own(model, undo)
        undo.pop_all()


def decode_in_place(model: nn.Module) -> None:
    """Makes a plain model of one that holds packed weights."""
    with unpacked(model) as values:
        for name, lazy in values.items():
            parent, _, leaf = name.rpartition(".")
            weight = read_full(lazy).to(model.get_parameter(name).dtype).contiguous()
            model.get_submodule(parent).register_parameter(leaf, nn.Parameter(weight, requires_grad=False))


def _replace(module: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, undo: ExitStack) -> None:
    parameters = torch_compat.tensor_tables(module)[0]
    undo.callback(parameters.__setitem__, name, parameters[name])
    parameters[name] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def _set(target: object, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


def _take_our_own(model: nn.Module, undo: ExitStack) -> dict[str, SourceTensor]:
    values: dict[str, SourceTensor] = {}
    for prefix, module in model.named_modules():
        for leaf, weight in [item for item in vars(module).items() if isinstance(item[1], PackedWeight)]:
            name = join(prefix, leaf)
            read = partial(_packed_rows, weight.param.detach())
            values[name] = Quantised(name=name, format="", layout=weight.packing, parts={}, read=read)
            undo.callback(vars(module).__setitem__, leaf, vars(module).pop(leaf))
            _replace(module, leaf, weight.packing.shape, weight.dtype, undo)
    return values


def _packed_rows(packed: Tensor, rows: tuple[slice, ...], device: torch.device) -> Tensor:
    return packed[rows].to(device)


def _take_from_bitsandbytes(model: nn.Module, undo: ExitStack) -> dict[str, SourceTensor]:
    library = sys.modules.get("bitsandbytes.nn")
    modules: dict[str, Any] = dict(model.named_modules()) if library else {}
    layers = {name: layer for name, layer in modules.items() if library and isinstance(layer, library.Linear4bit)}
    if not layers:
        return {}
    packed = {layer.weight for layer in layers.values()}
    others = (param.dtype for param in model.parameters() if param.is_floating_point() and param not in packed)
    dtype = next(others, torch.float32)
    _make_room(packed, undo)
    values: dict[str, SourceTensor] = {}
    for prefix, layer in layers.items():
        name = join(prefix, "weight")
        values[name] = _value_of(name, layer)
        _replace(layer, "weight", values[name].shape, dtype, undo)
        _set(layer, "__class__", nn.Linear, undo)
    for module in modules.values():
        if vars(module).get("is_quantized") is True:
            _set(module, "is_quantized", False, undo)
        # This wrapper computes what the plain one does, but copies each result and merges through bitsandbytes.
        if (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.bnb", "Linear4bit"):
            _set(module, "__class__", sys.modules["peft.tuners.lora"].Linear, undo)
    return values


def _value_of(name: str, layer: Any) -> Quantised:
    weight = layer.weight
    if getattr(layer, "source_cls", nn.Linear).__name__ == "Conv1D":
        raise transposed_by_bitsandbytes(name.removesuffix(".weight"))
    state = getattr(weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        raise UsageError(
            f"bitsandbytes has not quantised {name} yet, or has repacked it for inference. Pass the model as "
            "from_pretrained returns it."
        )
    stored = {name: weight.data} | {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    if (value := next(find_quantised(open_weights(stored), {}), None)) is None:
        raise UsageError(f"{name} has bitsandbytes' {state.quant_type} in a form that is not read. Load it as nf4.")
    return value


def _make_room(weights: set[Tensor], undo: ExitStack) -> None:
    """The engine allocates its buffers before it frees these, so they wait on the host if a GPU can't hold both."""
    on_gpu = [weight for weight in weights if weight.is_cuda]
    if on_gpu and torch.cuda.mem_get_info(on_gpu[0].device)[0] < 1.5 * sum(weight.nbytes for weight in on_gpu):
        for weight in on_gpu:
            undo.callback(_move, weight, weight.device)
            _move(weight, "cpu")
        torch.cuda.empty_cache()


def _move(weight: Tensor, device: torch.device | str) -> None:
    weight.data = weight.data.to(device)

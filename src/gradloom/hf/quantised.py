"""Stored models with quantised weights: reading them as if they had none, and refusing what can't be read."""

import json
import re
from collections.abc import Collection, Container, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.contents import split
from gradloom.core.boxes import Box
from gradloom.core.errors import Option, OptionError, UsageError
from gradloom.core.packing import Packing, swapped
from gradloom.hf import tracing
from gradloom.hf.formats import Quantised, find_quantised, weight_schemes
from gradloom.hf.lazy import FileTensor, LazyTensor, SourceTensor
from gradloom.hf.quantization.apply import Candidate, candidates
from gradloom.hf.quantization.encode import nf4_codec, quantize_nf4
from gradloom.hf.rearranged import Rearranged
from gradloom.hf.shards import dtype_name
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_conv1d
from gradloom.model.names import parent

_PACKED_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
# GPTQ's and AWQ's qweight, compressed-tensors' weight_packed, MXFP4's blocks and HQQ's W_q, besides a plain weight.
_WEIGHT = re.compile(r"(weight|weight_packed|_blocks|\.W_q)$")
_SCALE = re.compile(r"(weight_scale|_scale_inv|weight_global_scale|weight_scale_2|qscale_weight|weight\.absmax)$")
_ANY_SCALE = re.compile(r"(scale|zero_point|absmax|g_idx)[^.]*$")
_FOR_ACTIVATIONS = re.compile(
    r"[._]((activation|input|output|[qkv]|kv|prob)_(global_)?(scale(_ub|_inv)?|zero_point)|qscale_act|scale_input)$"
)
_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "nvfp4", "modelopt", "bitsandbytes", "compressed-tensors")
_READ = (
    "gradloom reads FP8, MXFP8, MXFP4, NVFP4, bitsandbytes' NF4 and FP4, and compressed-tensors' int4, each with its "
    "scales. Use the unquantised original, or dequantise the model and save it in bf16."
)
_READ_AT_ONCE = 16 << 20
_QUANTISED_AT_ONCE = 2 << 20
"""In bytes of the result. Quantising takes forty times as many on the way."""


class QuantisedSource(UsageError):
    """The stored tensors of a model's weights are codes that can't be read."""


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def holds_codes(dtype: torch.dtype) -> bool:
    """Returns whether a weight of this dtype needs a scale or a table to give its values."""
    return is_float8(dtype) or dtype in _PACKED_DTYPES


def packing_of(lazy: object) -> Packing | None:
    return lazy.packing() if isinstance(lazy, FileTensor) else None


def is_quantised(lazy: object) -> bool:
    """Returns whether any stored tensor of which this one is made is quantised."""
    return any(map(is_quantised, lazy.inputs)) if isinstance(lazy, Rearranged) else isinstance(lazy, Quantised)


# A model's files


def quantisation_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a config.json that describes its quantisation."""
    parts = (part.get("quantization_config") for part in (config, config.get("text_config")) if isinstance(part, dict))
    return next((part for part in parts if isinstance(part, dict)), {})


def _model_config_beside(files: Mapping[str, SourceTensor]) -> dict[str, Any]:
    paths = (path for lazy in files.values() if isinstance(lazy, FileTensor) for path in lazy.files)
    try:
        return dict(json.loads(Path(next(paths)).with_name("config.json").read_bytes()))
    except (StopIteration, OSError, ValueError, TypeError):
        return {}


def unread_format(config: Mapping[str, Any]) -> str | None:
    """Returns the name of the format that a `quantization_config` describes, unless that is read."""
    method = config.get("quant_method")
    if method == "bitsandbytes" and (config.get("load_in_8bit") or config.get("_load_in_8bit")):
        return "bitsandbytes' 8 bits"
    if config.get("transform_config"):
        return "compressed-tensors with rotated weights"
    for scheme in weight_schemes(config):
        kind = f"{scheme.get('type')}{scheme.get('num_bits')}"
        if scheme and kind not in ("int4", "float4", "float8"):
            return f"{method}' {kind}"
    return None if method is None or method in _METHODS else str(method)


def check_format(source: str, config: Mapping[str, Any]) -> None:
    if kind := unread_format(config):
        raise QuantisedSource(f"{source} is quantised in the format of {kind}. {_READ}")


def decoded(
    source: str, files: Mapping[str, SourceTensor], state: Mapping[str, Tensor] | None = None
) -> Mapping[str, SourceTensor]:
    """Returns `files` with one lazy tensor in place of each quantised weight's codes and scales.

    Scales of activations are left out, since training computes in its own dtype. A tensor that the model's `state` has
    in the stored form stays as it is.
    """
    if not any(holds_codes(lazy.dtype) for lazy in files.values()):
        return files
    state = state or {}
    model_config = _model_config_beside(files)
    config = quantisation_config(model_config)
    weights = [
        weight
        for weight in find_quantised(files, config)
        if not any(key in state and state[key].dtype == part.dtype for key, part in weight.parts.items())
    ]
    if not weights:
        return files
    if config.get("transform_config"):  # The layers' inputs would have to be rotated too.
        check_format(source, config)
    used = {key for weight in weights for key in weight.parts}
    rest = {key: lazy for key, lazy in files.items() if key not in used}
    if twice := next((weight.name for weight in weights if weight.name in rest), None):
        raise UsageError(f"{source} holds {twice} both quantised and not. Remove the files that don't belong to it.")
    # They lie beside a quantised weight, or for keys and values in the attention module around it.
    modules = {parent(weight.name) for weight in weights}
    modules |= set(map(parent, modules))
    for key in [key for key in rest if key not in state and parent(key) in modules and _FOR_ACTIVATIONS.search(key)]:
        del rest[key]
    result = rest | {weight.name: weight for weight in weights}
    if model_config.get("model_type") in ("llama4", "llama4_text"):
        _stack_llama4_experts(result)
    return result


def _stack_llama4_experts(files: dict[str, SourceTensor]) -> None:
    """compressed-tensors stores each expert as linear layers, and transformers has no conversion that undoes this.

    A layer stays as it is, and so matches no model, unless its experts have only weights, all in one format.
    """
    layers: dict[str, dict[str, Any]] = {}
    for key, lazy in files.items():
        if match := re.match(r"(.*\.experts\.)\d+\.", key):
            layers.setdefault(match[1], {})[key] = lazy
    for prefix, stored in layers.items():
        names = [
            [f"{prefix}{n}.{part}_proj.weight" for n in range(len(stored) // 3)] for part in ("gate", "up", "down")
        ]
        if set(chain(*names)) != stored.keys() or not all(isinstance(lazy, Quantised) for lazy in stored.values()):
            continue
        stacked = (
            _stacked(f"{prefix}gate_up_proj", names[:2], stored),
            _stacked(f"{prefix}down_proj", names[2:], stored),
        )
        if all(stacked):
            for key in stored:
                del files[key]
            files.update((weight.name, weight) for weight in stacked if weight)


def _stacked(name: str, projections: list[list[str]], stored: Mapping[str, Quantised]) -> Quantised | None:
    """Returns [experts, inputs, outputs], with the outputs of one projection after those of the other."""

    def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: torch.cat([torch.stack([tensors[key] for key in keys]) for keys in projections], 1).transpose(1, 2)
        }

    inputs = {key: stored[key] for key in chain(*projections)}
    if len({lazy.shape for lazy in inputs.values()}) > 1:
        return None
    (conversion,) = tracing.record(convert, {key: lazy.shape for key, lazy in inputs.items()})
    moved = Rearranged(name, conversion, inputs, {})
    if (packing := moved.packing()) is None:
        return None
    parts = {key: part for lazy in inputs.values() for key, part in lazy.parts.items()}
    return Quantised(name=name, format=inputs[projections[0][0]].format, layout=packing, parts=parts, read=moved.packed)


def without_activation_scales(unused: Collection[str], files: Mapping[str, SourceTensor]) -> list[str]:
    """A quantised model may also have such scales in layers whose weights are plain, as for a quantised KV cache."""
    has_codes = any(isinstance(lazy, Quantised) for lazy in files.values())
    return [name for name in unused if not (has_codes and _FOR_ACTIVATIONS.search(name))]


def quantised_tensors(files: Mapping[str, SourceTensor], state: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the stored codes and scales, except those that the model's `state` has in the same form."""
    quantised = []
    for name, stored in files.items():
        if name in state:
            # Only parameters count: a mask that is a float buffer in memory may be stored as bytes.
            held = state[name]
            is_weight = isinstance(held, torch.nn.Parameter) and held.is_floating_point()
            if is_weight and holds_codes(stored.dtype) and held.dtype != stored.dtype:
                quantised.append(name)
        elif is_float8(stored.dtype) or _SCALE.search(name) or (holds_codes(stored.dtype) and _WEIGHT.search(name)):
            quantised.append(name)
    return quantised


def refusal(source: str, name: str, files: Mapping[str, SourceTensor]) -> QuantisedSource:
    kind = unread_format(quantisation_config(_model_config_beside(files)))
    problem = "and no weight that goes with that scale" if _SCALE.search(name) else "with no scale of a known kind"
    return QuantisedSource(
        f"{source} is quantised: it holds {name} as {dtype_name(files[name].dtype)}, "
        f"{f'in the format of {kind}' if kind else problem}. {_READ}"
    )


def check_decoded(
    source: str,
    model: nn.Module,
    files: Mapping[str, SourceTensor],
    unused: Collection[str],
    tensors: Mapping[str, Any],
) -> None:
    """Raises if a decoded weight may not be what its publisher meant. `tensors` are by the model's names."""
    used = files.keys() - set(unused)
    modules = {parent(name) for name in used if isinstance(files[name], Quantised)}
    if not modules:
        return
    used_modules = {parent(name) for name in used}
    for name in without_activation_scales(unused, files):
        module = parent(name)
        if module in modules or parent(module) in modules or (module in used_modules and _ANY_SCALE.search(name)):
            raise QuantisedSource(f"{source} is quantised, and no known format has a use for its {name}. {_READ}")
    for name, module in model.named_modules():
        packing = packing_of(tensors.get(f"{name}.weight"))
        if packing is not None and is_conv1d(module) and packing.codec.codes in ("nf4", "fp4"):
            raise transposed_by_bitsandbytes(name)


def transposed_by_bitsandbytes(name: str) -> UsageError:
    return UsageError(
        f"bitsandbytes has transposed {name}, which is a Conv1D layer. Load the unquantised model, and have gradloom "
        'quantise it with quantize="nf4".'
    )


def formats_in(files: Mapping[str, SourceTensor]) -> list[str]:
    return sorted({lazy.format for lazy in files.values() if isinstance(lazy, Quantised)})


# Which weights stay quantised


def choose_packed(
    info: ModelInfo,
    stored: Mapping[nn.Parameter, LazyTensor | None],
    quantize: str | None,
    precise: Container[nn.Parameter],
) -> dict[nn.Parameter, tuple[Candidate, Packing]]:
    """Returns the frozen weights that keep their stored bytes, and those that `quantize` packs as they load.

    It leaves out the `precise` ones, which the model keeps in a wider dtype than the rest.
    """
    if not quantize and not any(packing_of(lazy) for param, lazy in stored.items() if not param.requires_grad):
        return {}
    packed = {}
    for param, candidate in candidates(info).items():
        lazy: Any = stored.get(param)
        if packing := packing_of(lazy):
            if candidate.is_experts or packing.transposed == candidate.transposed:
                packed[param] = candidate, packing
        elif quantize and param not in precise:
            codec = nf4_codec((param if lazy is None else lazy).dtype)
            packed[param] = (
                candidate,
                Packing(codec=codec, shape=tuple(param.shape), transposed=candidate.transposed, on_load=True),
            )
    if quantize and not packed:
        raise OptionError(
            Option("quantize"),
            " stores frozen weights in 4 bits, and no linear layer or expert in the model's blocks is frozen. Add LoRA "
            "adapters, or freeze some.",
        )
    return packed


# Reading a part of a weight


def read_box(lazy: LazyTensor, packing: Packing | None, box: Box, device: torch.device) -> Tensor:
    """Returns a box of the weight, or with a `packing` of its packed bytes, which are made on `device`."""
    if packing is None:
        return lazy[box.slices]
    *leading, columns = box.slices
    if isinstance(lazy, FileTensor) and packing.has_bytes_of(lazy.packing()):
        return lazy.packed(tuple(leading), device)[..., columns]
    rows = (*leading, slice(None))
    values = lazy[swapped(rows)].mT if packing.transposed else lazy[rows]
    return quantize_nf4(values.to(device), packing.codec)[..., columns]


def can_read_as(lazy: LazyTensor, packing: Packing | None) -> bool:
    """Returns whether `read_box` takes these two."""
    if packing is None:
        return True
    is_nf4 = (packing.codec.codes, packing.codec.zero_points) == ("nf4", False) and packing_of(lazy) is None
    return tuple(lazy.shape) == packing.shape and (is_nf4 or packing.has_bytes_of(packing_of(lazy)))


def in_chunks(lazy: LazyTensor, packing: Packing | None, box: Box, target: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Divides a box, and the tensor that has its shape, so that reading one part takes little memory."""
    if packing is not None and not packing.has_bytes_of(packing_of(lazy)):
        return split(box, target, _QUANTISED_AT_ONCE)
    return split(box, target, _READ_AT_ONCE) if isinstance(lazy, FileTensor) else iter([(box, target)])

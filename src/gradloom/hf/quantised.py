"""Recognising quantised weights by their stored tensors. A config may not mention them, or do so in another file."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from gradloom.core.errors import UsageError
from gradloom.hf.lazy import SourceTensor
from gradloom.hf.shards import dtype_name

_PACKED_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
# GPTQ's and AWQ's qweight, compressed-tensors' weight_packed, MXFP4's blocks and HQQ's W_q, besides a plain weight.
_WEIGHT = re.compile(r"(weight|weight_packed|_blocks|\.W_q)$")
_SCALE = re.compile(r"weight_scale(_inv)?$")


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def holds_codes(dtype: torch.dtype) -> bool:
    """Returns whether a weight of this dtype needs a scale or a table to give its values."""
    return is_float8(dtype) or dtype in _PACKED_DTYPES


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


class QuantisedSource(UsageError):
    """The stored tensors of a model's weights are codes."""


def refusal(source: str, name: str, dtype: torch.dtype) -> QuantisedSource:
    return QuantisedSource(
        f"{source} is quantised: it holds {name} as {dtype_name(dtype)}. gradloom can't train "
        "quantised weights. Use the unquantised original, or dequantise the model and save it in bf16."
    )

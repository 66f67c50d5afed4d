"""FlashAttention 4, an optional extra, behind the signatures of torch's variable-length kernel in `torch_ops`.

It is called directly, because torch's own switch for it would change every attention in the process. Its public
functions hide the backward pass, which attention across ranks must call by itself.
"""

import importlib
import importlib.metadata
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradloom.attention.torch_ops import VarlenArguments
from gradloom.core import torch_compat

# The largest head size, by major compute capability.
_MAX_HEAD_DIM = {9: 256, 10: 128}


@cache
def unavailable(device: torch.device) -> str | None:
    """Name what FlashAttention 4 needs and doesn't have on this device, or return None if it can run."""
    if torch_compat.nvidia_capability(device)[0] not in _MAX_HEAD_DIM:
        return "a Hopper or Blackwell GPU"
    try:
        importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return "FlashAttention 4, which gradloom's extra `flash` installs"
    return None


@cache
def takes(device: torch.device, head_dim: int) -> bool:
    return unavailable(device) is None and head_dim <= _MAX_HEAD_DIM[torch_compat.nvidia_capability(device)[0]]


def flash_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    keywords = _keywords(VarlenArguments(*arguments))
    out, lse, *_ = _interface()._flash_attn_fwd(*_detached(q, k, v), return_lse=True, **keywords)
    return out, lse, q.new_zeros(2, dtype=torch.int64)


def flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    tensors = _detached(q, k, v, out, dout, lse)
    return _interface()._flash_attn_bwd(*tensors, deterministic=deterministic, **_keywords(VarlenArguments(*arguments)))


@cache
def _interface() -> ModuleType:
    return importlib.import_module("flash_attn.cute.interface")


def _detached(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors]


def _keywords(arguments: VarlenArguments) -> dict[str, Any]:
    window = arguments.window
    return {
        "cu_seqlens_q": arguments.cu_seqlens_q,
        "cu_seqlens_k": arguments.cu_seqlens_k,
        "max_seqlen_q": arguments.max_seqlen_q,
        "max_seqlen_k": arguments.max_seqlen_k,
        "softmax_scale": arguments.scale,
        "causal": not window,
        "window_size_left": window - 1 if window else None,
        "window_size_right": 0 if window else None,
    }

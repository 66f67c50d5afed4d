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

from gradloom.core import torch_compat

# By the major compute capability.
_WIDEST_HEAD = {9: 256, 10: 128}


@cache
def unavailable(device: torch.device) -> str | None:
    """What it lacks on this device."""
    if torch_compat.nvidia_capability(device)[0] not in _WIDEST_HEAD:
        return "a Hopper or Blackwell GPU"
    try:
        importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return "FlashAttention 4, which gradloom's extra `flash` installs"
    return None


@cache
def takes(device: torch.device, width: int) -> bool:
    return unavailable(device) is None and width <= _WIDEST_HEAD[torch_compat.nvidia_capability(device)[0]]


def flash_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, *_ = _interface()._flash_attn_fwd(*_detached(q, k, v), return_lse=True, **_named(*arguments))
    return out, lse, q.new_zeros(2, dtype=torch.int64)


def flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    tensors = _detached(q, k, v, out, dout, lse)
    return _interface()._flash_attn_bwd(*tensors, deterministic=deterministic, **_named(*arguments))


@cache
def _interface() -> ModuleType:
    return importlib.import_module("flash_attn.cute.interface")


def _detached(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors]


def _named(
    of_queries: Tensor, of_keys: Tensor, most_queries: int, most_keys: int, dropout: float, scale: float, window: int
) -> dict[str, Any]:
    return {
        "cu_seqlens_q": of_queries,
        "cu_seqlens_k": of_keys,
        "max_seqlen_q": most_queries,
        "max_seqlen_k": most_keys,
        "softmax_scale": scale,
        "causal": not window,
        "window_size_left": window - 1 if window else None,
        "window_size_right": 0 if window else None,
    }

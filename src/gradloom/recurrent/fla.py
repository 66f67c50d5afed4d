"""The kernels of flash-linear-attention, which is an optional extra. Importing this doesn't import that.

Tensors are [batch, token, head, ...]. Given a `Level`, the batch is one sequence that holds its segments.
"""

import importlib.util
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from gradloom.kernels import runtime
from gradloom.recurrent.segments import Level, to_device

_CHUNK = 64
_WIDEST_KEY = 256


@cache
def unavailable(device: torch.device) -> str | None:
    """Name what the kernels need and don't have, or return None."""
    if importlib.util.find_spec("fla") is None:
        return 'flash-linear-attention, from pip install ".[linear]"'
    return runtime.unavailable(device)


def takes(x: Tensor, key_width: int = 0) -> bool:
    """On a GPU the kernels multiply fp32 in TF32, which is too coarse for an fp32 run."""
    dtypes = (torch.bfloat16, torch.float16) if x.is_cuda else runtime.DTYPES
    return x.dtype in dtypes and key_width <= _WIDEST_KEY


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, level: Level | None) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(x, weight, bias, activation=activation, **_bounds(level, x.device))[0]


def delta_rule(
    tensors: list[Tensor], normalises: bool, level: Level | None, initial: Tensor | None, wants_final: bool
) -> tuple[Tensor, Tensor | None]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    v, q, k, g, beta = tensors
    states = {"initial_state": initial, "output_final_state": wants_final}
    return chunk_gated_delta_rule(
        q, k, v, g, beta, use_qk_l2norm_in_kernel=normalises, **states, **_bounds(level, v.device)
    )


def mamba2(
    tensors: list[Tensor], a: Tensor, level: Level | None, initial: Tensor | None, wants_final: bool
) -> tuple[Tensor, Tensor | None]:
    """Mamba-2 is linear attention with a decay for each head: C are its queries, B its keys, and dt x its values."""
    from fla.ops.simple_gla import chunk_simple_gla

    x, dt, b, c = tensors
    k, q = (grouped[:, :, :, None].expand(-1, -1, -1, x.shape[2] // b.shape[2], -1).flatten(2, 3) for grouped in (b, c))
    v = (x * dt[..., None]).to(x.dtype)
    bounds = {name: value for name, value in _bounds(level, x.device).items() if name != "chunk_indices"}
    states = {"initial_state": initial, "output_final_state": wants_final}
    return chunk_simple_gla(q, k, v, a.float() * dt.float(), scale=1.0, **states, **bounds)


def _bounds(level: Level | None, device: torch.device) -> dict[str, Any]:
    """Return the arguments that describe the segments. Left to itself, the library would wait for the device."""
    if level is None:
        return {}
    if not level.kept:
        offsets = list(accumulate(level.lengths, initial=0))
        chunks = [(index, at) for index, length in enumerate(level.lengths) for at in range(-(-length // _CHUNK))]
        level.kept["cu_seqlens"] = to_device(offsets, device, torch.int32)
        level.kept["cu_seqlens_cpu"] = to_device(offsets, torch.device("cpu"), torch.int32)
        level.kept["chunk_indices"] = to_device(chunks, device, torch.int32)
    return level.kept

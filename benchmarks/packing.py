"""How a peer keeps packed documents apart. Its masks and offsets are made once, outside of the timed steps."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from gradloom.attention.documents import Documents, ScoreOptions, measure
from gradloom.attention.function import LOCAL

_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def model_arguments(attention: str, positions: Tensor, device: torch.device) -> dict[str, Any]:
    """For a model whose `attn_implementation` is "varlen", "flex_attention" or "fa4"."""
    starts = positions == 0
    documents = Documents.packed(starts.to(device), measure(starts))
    arguments: dict[str, Any] = {"position_ids": positions.to(device)}
    if attention == "varlen":
        return arguments | {"offsets": documents.offsets(), "longest": documents.known.longest}
    if attention == "fa4":
        return arguments | {"documents": documents.knowing(flash4=True)}

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (documents.ids[row, query] == documents.ids[row, key])

    rows, length = positions.shape
    return arguments | {"attention_mask": create_block_mask(visible, rows, None, length, length, device=device)}


def _varlen(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, offsets: Tensor, longest: int, **options: Any
) -> tuple[Tensor, None]:
    flat = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out = varlen_attn(
        *flat, offsets, offsets, longest, longest, scale=options["scaling"], window_size=(-1, 0), **_GROUPED
    )
    return out.unflatten(0, (len(q), -1)), None


def _flash4(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, documents: Documents, **options: Any
) -> tuple[Tensor, None]:
    """FlashAttention 4 through gradloom's op, which unlike the library's own function compiles without a break."""
    return LOCAL.attend(
        *(x.transpose(1, 2) for x in (q, k, v)), None, documents, ScoreOptions(options["scaling"])
    ), None


AttentionInterface.register("varlen", _varlen)
AttentionInterface.register("fa4", _flash4)

"""The dtype in which each parameter computes."""

from collections import Counter

import torch
from torch import nn

from gradloom.core import torch_compat
from gradloom.core.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
"""The compute dtypes, by the names that flags give them."""


def main_dtype(model: nn.Module) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for param in model.parameters():
        sizes[param.dtype] += param.numel() * param.is_floating_point()
    return sizes.most_common(1)[0][0]


def _check_unquantised(model: nn.Module) -> None:
    remedy = (
        "Of the ways in which from_pretrained keeps weights quantised, gradloom takes only load_in_4bit. Build the "
        "model on the meta device and pass its folder as `weights`, or have from_pretrained dequantise it."
    )
    if any(vars(module).get("is_quantized") is True for module in model.modules()):
        raise UsageError(f"The model is quantised. {remedy}")
    for name, param in model.named_parameters():
        if param.is_floating_point() and param.itemsize == 1:
            raise UsageError(f"{name} is quantised to {param.dtype}. {remedy}")


def compute_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[nn.Parameter, torch.dtype]:
    """Batch norms, and modules that the model keeps in fp32, aren't narrowed."""
    _check_unquantised(model)
    kept = {
        part
        for module in model.modules()
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for part in getattr(module, attribute, None) or ()
    }
    norms = {p for m in model.modules() if isinstance(m, torch_compat.BATCH_NORMS) for p in m.parameters()}
    # A model that is mostly in `dtype` already has the rest in another on purpose.
    cast = dtype is not None and dtype != main_dtype(model)
    dtypes = {}
    for name, param in model.named_parameters():
        chosen = (
            dtype if dtype and (cast or param.dtype == torch.float16) and param.is_floating_point() else param.dtype
        )
        if chosen.itemsize < 4 and (param in norms or any(f".{part}." in f".{name}." for part in kept)):
            chosen = torch.promote_types(chosen, param.dtype)
        if chosen == torch.float16:
            raise UsageError(f"{name} is fp16, which needs loss scaling. Pass dtype=torch.bfloat16 or torch.float32.")
        dtypes[param] = chosen
    return dtypes

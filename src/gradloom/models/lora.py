"""LoRA adapters, through peft."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.models.loading import first_line


def add_lora(model: Any, *, base: str, rank: int, alpha: float, dropout: float, targets: Sequence[str]) -> Any:
    """Freezes `model` and wraps it in a PeftModel. `base` is the name under which the adapter will look for it."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise UsageError("LoRA needs peft: pip install peft.") from None

    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D"
    }
    # peft is content when one target of several matches.
    for target in targets:
        if not any(name == target or name.endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise UsageError(f"--lora-targets: the model has no layer named {target!r}. It has {known}.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=list(targets) or "all-linear",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")  # peft sets it by itself for GPT-2.
        try:
            wrapped = get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"peft can't add adapters to this model: {first_line(error)}.") from error
    wrapped.peft_config["default"].base_model_name_or_path = base
    return wrapped.train()

"""What gradloom knows of the wrappers that peft puts around a model's layers."""

from typing import Any

from torch import nn

_INNER = "base_layer"
DELTA_METHODS = ("get_delta_weight", "get_delta_factors")
"""The methods by which a LoRA wrapper around experts computes what it adds to their weights."""


def unwrap(module: nn.Module) -> list[Any]:
    """Return a module and those that it wraps, outermost first. So the last is the model's own layer."""
    inner = getattr(module, _INNER, None)
    return [module, *unwrap(inner)] if isinstance(inner, nn.Module) else [module]


def base_model(model: Any) -> Any:
    """Return the model inside a PeftModel, or else `model`. Adapters can also be injected, with no wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def outer_name(name: str) -> str:
    """Return the name of the outermost wrapper around a layer, which is the name that the layer had before."""
    while name.endswith(f".{_INNER}"):
        name = name.removesuffix(f".{_INNER}")
    return name


def find_adapters(model: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost wrapper of each adapted layer."""
    wrappers = ((name, module) for name, module in model.named_modules() if len(unwrap(module)) > 1)
    return {name: module for name, module in wrappers if name == outer_name(name)}


def is_tokenwise_adapter(module: nn.Module) -> bool:
    """Return whether this is a part of LoRA or DoRA. Other variants, such as aLoRA, look at the whole sequence."""
    variants = vars(module).get("lora_variant", {}).values()
    is_lora = type(module).__module__.startswith(("peft.tuners.lora", "peft.utils"))
    return is_lora and all(type(variant).__name__.startswith("Dora") for variant in variants)

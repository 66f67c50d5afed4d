"""What gradloom knows of the wrappers that peft puts around a model's layers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradloom.model.layers import is_plain_linear
from gradloom.model.names import join
from gradloom.model.patches import Patches

_INNER = "base_layer"
_DELTA_METHODS = ("get_delta_weight", "get_delta_factors")


def wrappers(module: nn.Module) -> list[Any]:
    """Return `module` and the wrappers inside it, outermost first. There are none if `module` is no wrapper."""
    inner = getattr(module, _INNER, None)
    return [module, *wrappers(inner)] if isinstance(inner, nn.Module) else []


def unwrap(module: nn.Module) -> Any:
    """Return the model's own layer inside any wrappers."""
    inner = getattr(module, _INNER, None)
    return unwrap(inner) if isinstance(inner, nn.Module) else module


def own_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what `named_modules` did before the model got adapters."""
    yield prefix, unwrap(module)
    if not wrappers(module):
        for name, child in module.named_children():
            yield from own_modules(child, join(prefix, name))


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
    return {name: module for name, module in model.named_modules() if wrappers(module) and name == outer_name(name)}


def is_tokenwise_adapter(module: nn.Module) -> bool:
    """Return whether this is a part of LoRA or DoRA. Other variants, such as aLoRA, look at the whole sequence."""
    variants = vars(module).get("lora_variant", {}).values()
    is_lora = type(module).__module__.startswith(("peft.tuners.lora", "peft.utils"))
    return is_lora and all(type(variant).__name__.startswith("Dora") for variant in variants)


class LoraParts(NamedTuple):
    """The modules of a peft LoRA layer. The factors A and B of its adapters go by their names within it."""

    base: Any
    a: dict[str, Any]
    b: dict[str, Any]
    dropouts: list[nn.Module]
    is_plain: bool
    """False for variants such as DoRA."""


def lora_parts(layer: Any) -> LoraParts | None:
    if not all(hasattr(layer, name) for name in ("base_layer", "lora_A", "lora_B", "lora_dropout")):
        return None
    a = dict(layer.lora_A.named_children())
    b = dict(layer.lora_B.named_children())
    factors = [*a.values(), *b.values()]
    known = {param for module in (layer.base_layer, *factors) for param in module.parameters()}
    is_variant = getattr(layer, "lora_variant", None) or set(layer.parameters()) - known
    return LoraParts(
        base=layer.base_layer,
        a={f"lora_A.{key}": factor for key, factor in a.items()},
        b={f"lora_B.{key}": factor for key, factor in b.items()},
        dropouts=list(layer.lora_dropout.values()),
        is_plain=not is_variant and all(map(is_plain_linear, factors)),
    )


def expert_lora_factors(wrapper: Any) -> tuple[str, dict[int, tuple[list[nn.Parameter], int]]] | None:
    """peft adds a product of two factors to one weight of the experts. Return that weight's name, and for each of its
    dimensions 1 and 2, the factors that span it and their own dimension. None for any other wrapper."""
    if not hasattr(wrapper, "lora_A") or not hasattr(wrapper, "parameter_name"):
        return None
    a = [factor.weight for factor in wrapper.lora_A.values()], 1
    b = [factor.weight for factor in wrapper.lora_B.values()], 0
    swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    return wrapper.parameter_name, {1: b, 2: a} if swapped else {1: a, 2: b}


def adapts_by_factors(wrapper: nn.Module, weights: Sequence[str]) -> bool:
    """Whether a wrapper around experts is LoRA on one of these weights, and can give its update as two factors."""
    return vars(wrapper).get("parameter_name") in weights and hasattr(wrapper, _DELTA_METHODS[1])


def active_factors(wrapper: Any) -> list[tuple[Tensor, Tensor, float]]:
    """Return what such a wrapper adds to its weight now: `scale * left @ right` for each triple."""
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # As its own forward does.
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [wrapper.get_delta_factors(adapter) for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]


def adds_to_weights(wrapper: nn.Module) -> bool:
    """Whether a wrapper around experts adapts them by adding a delta to their weights, as LoRA's does."""
    return hasattr(wrapper, _DELTA_METHODS[0])


def transform_deltas(wrapper: nn.Module, transform: Callable[[Any], Any], patches: Patches) -> None:
    """Pass that delta, or the tuple of its factors, through `transform` whenever the wrapper computes it."""

    def transformed(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: transform(method(*args, **kwargs))

    for name in _DELTA_METHODS:
        if hasattr(wrapper, name):
            patches.set(wrapper, name, transformed(getattr(wrapper, name)))

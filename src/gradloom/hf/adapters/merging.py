"""Adding peft adapters into the weights that they change, one tensor at a time."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from gradloom.core.errors import UsageError


class LoraUpdate(TypedDict):
    """Adds `scale * b @ a`, or its transpose, to a weight."""

    a: str
    b: str
    scale: float
    transpose: bool
    experts: NotRequired[int]
    """The weight is a stack of this many matrices, and each has its own part of `a` and `b`."""


class NewRows(TypedDict):
    """Replaces some rows of a weight."""

    rows: list[int]
    values: str


WeightChange = LoraUpdate | NewRows


def operands(changes: Sequence[WeightChange]) -> list[str]:
    """The tensors that `merged` needs beside the weight."""
    return [name for change in changes for key in ("a", "b", "values") if isinstance(name := change.get(key), str)]


def merged(weight: Tensor, changes: Sequence[Any], tensors: Sequence[Tensor]) -> Tensor:
    """The changed weight, in fp32 or wider. `tensors` are the values of `operands(changes)`."""
    if not changes:
        return weight
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    rest = (tensor.to(weight.dtype) for tensor in tensors)
    for change in changes:
        if "rows" in change:
            weight[change["rows"]] = next(rest)
            continue
        a, b = next(rest), next(rest)
        if count := change.get("experts"):
            a, b = a.reshape(count, -1, a.shape[1]), b.reshape(b.shape[0], -1, count).permute(2, 0, 1)
        left, right = (a.mT, b.mT) if change["transpose"] else (b, a)
        (weight.baddbmm_ if count else weight.addmm_)(left, right, alpha=change["scale"])
    return weight


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def is_wrapper(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


class Merger:
    """Maps a model's names to those that it has without its adapters. A model with none keeps its names."""

    def __init__(self, model: Any) -> None:
        self.base = model.get_base_model() if is_wrapper(model) else model
        self._configs = model.peft_config if has_adapters(model) else {}
        modules = dict(model.named_modules(remove_duplicate=False)) if self._configs else {"": model}
        self._prefix = next(f"{name}." if name else "" for name, module in modules.items() if module is self.base)
        self._layers: dict[str, Any] = {n: m for n, m in modules.items() if hasattr(type(m), "adapter_layer_names")}

    def check(self) -> None:
        for name, config in self._configs.items():
            if config.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
                raise _unmergeable(f"The adapter {name!r} is of the kind {config.peft_type.value}")

    def plain_prefix(self, module: str) -> str:
        """The plain name of a module's parent, with its dot."""
        parent = module.removeprefix(self._prefix).rpartition(".")[0]
        return f"{parent}." if parent else ""

    def plain_name(self, name: str) -> str | None:
        """None for an adapter's own tensor."""
        found = self._unwrapped(name)
        return found[0].removeprefix(self._prefix) if found else None

    def changes(self, name: str) -> list[WeightChange]:
        found = self._unwrapped(name)
        leaf, paths = name.rpartition(".")[2], found[1] if found else []
        return [change for path in reversed(paths) for change in _changes(path, self._layers[path], leaf)]

    def _unwrapped(self, name: str) -> tuple[str, list[str]] | None:
        """The name without the steps into adapter layers, and those layers, outermost first. They may be nested."""
        words, plain, paths, at = name.split("."), [], [], 0
        while at < len(words):
            if (path := ".".join(words[:at])) in self._layers:
                inner = _inner(self._layers[path])
                if words[at : at + len(inner)] != inner:
                    return None
                paths.append(path)
                at += len(inner)
            else:
                plain.append(words[at])
                at += 1
        return ".".join(plain), paths


def _inner(layer: Any) -> list[str]:
    """The way from an adapter layer to the module that it stands for."""
    if "modules_to_save" in layer.adapter_layer_names:
        active = [adapter for adapter in _active(layer) if adapter in layer.modules_to_save]
        return ["modules_to_save", active[0]] if active else ["original_module"]
    return ["token_adapter"] if layer.adapter_layer_names[0].startswith("token_adapter.") else ["base_layer"]


def _changes(path: str, layer: Any, leaf: str) -> list[WeightChange]:
    kinds = layer.adapter_layer_names
    if _inner(layer) != ["base_layer"]:
        return []
    if "lora_A" not in kinds and "trainable_tokens_delta" not in kinds:
        raise _unmergeable(f"{path} is a {type(layer).__name__}")
    if leaf != vars(layer).get("parameter_name", "weight"):
        return []
    active = [adapter for adapter in _active(layer) if adapter not in layer.merged_adapters]
    if "lora_A" in kinds:
        return [_update(path, layer, adapter) for adapter in active if adapter in layer.scaling]
    return [
        NewRows(rows=[*map(int, layer.token_indices[adapter])], values=f"{path}.trainable_tokens_delta.{adapter}")
        for adapter in active
        if adapter in layer.token_indices
    ]


def _update(path: str, layer: Any, adapter: str) -> LoraUpdate:
    if adapter in layer.lora_variant or layer.lora_bias.get(adapter):
        raise _unmergeable(f"{path} uses DoRA, a bias or another variant of LoRA")
    scale = float(layer.scaling[adapter])
    if adapter in layer.lora_embedding_A:
        a, b = f"{path}.lora_embedding_A.{adapter}", f"{path}.lora_embedding_B.{adapter}"
        return LoraUpdate(a=a, b=b, scale=scale, transpose=True)
    if not isinstance(layer.lora_A[adapter], nn.Linear) or isinstance(layer.get_base_layer(), nn.MultiheadAttention):
        raise _unmergeable(f"{path} is a {type(layer).__name__}")
    a, b = f"{path}.lora_A.{adapter}.weight", f"{path}.lora_B.{adapter}.weight"
    if "parameter_name" in vars(layer) and layer.get_param().ndim == 3:
        transpose = not getattr(layer, "_did_swap_in_out_features", False)
        return LoraUpdate(a=a, b=b, scale=scale, transpose=transpose, experts=layer.num_experts)
    return LoraUpdate(a=a, b=b, scale=scale, transpose=layer.fan_in_fan_out)


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else list(layer.active_adapters)


def _unmergeable(found: str) -> UsageError:
    return UsageError(
        f"{found}, and only plain LoRA on linear layers, embeddings and experts is merged here. Export the adapter "
        'alone (lora="adapter", --lora adapter) and merge it with peft\'s merge_and_unload().'
    )

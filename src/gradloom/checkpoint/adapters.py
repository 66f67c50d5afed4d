"""Exporting a model that has peft adapters: merged into its weights, or the adapter alone."""

import json
from typing import Any, TypedDict

from torch import Tensor, nn

from gradloom.core.errors import UsageError

_PEFT_PREFIX = "base_model.model."


class Update(TypedDict):
    """Adds `scale * b @ a`, or its transpose, to a weight."""

    a: str
    b: str
    scale: float
    transpose: bool


def present(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def adapter_of(model: Any, tensors: dict[str, Tensor]) -> tuple[dict[str, str], dict[str, Any]]:
    """The model's name for each tensor of peft's adapter file, and the adapter's config.

    `tensors` has a distinct placeholder for each of the model's names.
    """
    from peft import get_peft_model_state_dict

    if len(model.peft_config) != 1:
        raise UsageError(f"The model has the adapters {list(model.peft_config)}, and an adapter folder holds one.")
    ((adapter, config),) = model.peft_config.items()
    if config.is_prompt_learning:
        raise UsageError("A learned prompt can't be exported. Save it from engine.full_state_dict().")
    names = {id(tensor): name for name, tensor in tensors.items()}
    chosen = get_peft_model_state_dict(model, tensors, adapter, save_embedding_layers=False)
    prefix = "" if _is_wrapper(model) else _PEFT_PREFIX
    document = json.loads(json.dumps(config.to_dict(), default=sorted)) | {"inference_mode": True}
    document["base_model_name_or_path"] = config.base_model_name_or_path or getattr(model, "name_or_path", None) or None
    return {prefix + name: names[id(tensor)] for name, tensor in chosen.items()}, document


def _is_wrapper(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


class Merger:
    """Maps a model's names to those that it has without its adapters. A model with none keeps its names."""

    def __init__(self, model: Any) -> None:
        self.base = model.get_base_model() if _is_wrapper(model) else model
        self._configs = model.peft_config if present(model) else {}
        modules = dict(model.named_modules(remove_duplicate=False)) if self._configs else {"": model}
        self._prefix = next(f"{name}." if name else "" for name, module in modules.items() if module is self.base)
        self._layers: dict[str, Any] = {n: m for n, m in modules.items() if hasattr(type(m), "adapter_layer_names")}

    def check(self) -> None:
        for name, config in self._configs.items():
            if config.peft_type != "LORA":
                raise _unmergeable(f"The adapter {name!r} is of the kind {config.peft_type.value}")

    def plain_prefix(self, module: str) -> str:
        """The plain name of a module's parent, with its dot."""
        parent = module.removeprefix(self._prefix).rpartition(".")[0]
        return f"{parent}." if parent else ""

    def plain_name(self, name: str) -> str | None:
        """None for an adapter's own tensor."""
        path, rest = self._split(name)
        if not rest:
            return name.removeprefix(self._prefix)
        layer = self._layers[path]
        if "modules_to_save" in layer.adapter_layer_names:
            active = [adapter for adapter in _active(layer) if adapter in layer.modules_to_save]
            kept = f"modules_to_save.{active[0]}." if active else "original_module."
        elif "lora_A" in layer.adapter_layer_names and not hasattr(type(layer), "get_param"):
            kept = "base_layer."
        else:
            raise _unmergeable(f"{path} is a {type(layer).__name__}")
        return f"{path}.{rest.removeprefix(kept)}".removeprefix(self._prefix) if rest.startswith(kept) else None

    def updates(self, name: str) -> list[Update]:
        path, rest = self._split(name)
        if rest != "base_layer.weight":
            return []
        layer, found = self._layers[path], []
        for adapter in _active(layer):
            if adapter in layer.merged_adapters or adapter not in layer.scaling:
                continue
            if adapter in layer.lora_variant or layer.lora_bias.get(adapter):
                raise _unmergeable(f"{path} uses DoRA, a bias or another variant of LoRA")
            if adapter in layer.lora_embedding_A:
                a, b, transpose = f"{path}.lora_embedding_A.{adapter}", f"{path}.lora_embedding_B.{adapter}", True
            elif isinstance(layer.lora_A[adapter], nn.Linear):
                a, b = f"{path}.lora_A.{adapter}.weight", f"{path}.lora_B.{adapter}.weight"
                transpose = layer.fan_in_fan_out
            else:
                raise _unmergeable(f"{path} is a {type(layer).__name__}")
            found.append(Update(a=a, b=b, scale=float(layer.scaling[adapter]), transpose=transpose))
        return found

    def _split(self, name: str) -> tuple[str, str]:
        """The outermost adapter layer that holds a tensor, and the tensor's name within it."""
        words = name.split(".")
        for count in range(1, len(words)) if self._layers else ():
            if (path := ".".join(words[:count])) in self._layers:
                return path, ".".join(words[count:])
        return name, ""


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else list(layer.active_adapters)


def _unmergeable(found: str) -> UsageError:
    return UsageError(
        f"{found}, and only plain LoRA on linear and embedding layers is merged here. Export the adapter alone "
        '(lora="adapter", --lora adapter) and merge it with peft\'s merge_and_unload().'
    )

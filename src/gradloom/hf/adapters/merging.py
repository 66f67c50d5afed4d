"""Merging peft adapters into the weights that they change, one tensor at a time.

peft's own merge needs the full model in memory. Here `Merger` reads only the model's structure, and describes each
weight's changes as plain JSON that names the adapter's tensors. `merged` applies those later, without the model.
"""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from gradloom.checkpoint.state import ModelState
from gradloom.core.errors import UsageError
from gradloom.model.adapters import base_model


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
    """Returns the names of the tensors that `merged` needs besides the weight."""
    return [name for change in changes for key in ("a", "b", "values") if isinstance(name := change.get(key), str)]


def merged(weight: Tensor, changes: Sequence[Any], tensors: Sequence[Tensor]) -> Tensor:
    """Returns the changed weight, in fp32 or wider. `tensors` are the values of `operands(changes)`."""
    if not changes:
        return weight
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    rest = (tensor.to(weight.dtype) for tensor in tensors)
    for change in changes:
        if "rows" in change:
            weight[change["rows"]] = next(rest)
            continue
        a = next(rest)
        b = next(rest)
        if experts := change.get("experts"):
            # peft stacks the experts along the rank: a is [experts * rank, in], and b is [out, rank * experts].
            a = a.reshape(experts, -1, a.shape[1])
            b = b.reshape(b.shape[0], -1, experts).permute(2, 0, 1)
        add_product = weight.baddbmm_ if experts else weight.addmm_
        if change["transpose"]:
            add_product(a.mT, b.mT, alpha=change["scale"])
        else:
            add_product(b, a, alpha=change["scale"])
    return weight


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def check_not_unloaded(state: ModelState) -> None:
    """Raises if peft has removed adapters that the engine still holds."""
    present = set(map(id, state.model.parameters()))
    for entry in state.entries:
        if id(entry.param) not in present and "lora_" in entry.spec.name:
            raise UsageError(
                f"{entry.spec.name} has been unloaded. Export before merge_and_unload(), with lora='merged'."
            )


class Merger:
    """Maps a model's names to its *plain* names, which it has without adapters. A model with none keeps its names."""

    def __init__(self, model: Any) -> None:
        self.base = base_model(model)
        self._configs = model.peft_config if has_adapters(model) else {}
        modules = dict(model.named_modules(remove_duplicate=False)) if self._configs else {"": model}
        self._prefix = next(f"{name}." if name else "" for name, module in modules.items() if module is self.base)
        self._layers: dict[str, Any] = {n: m for n, m in modules.items() if hasattr(type(m), "adapter_layer_names")}

    def check(self) -> None:
        """Raises if the model has a kind of adapter that can't be merged here."""
        for name, config in self._configs.items():
            if config.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
                raise _unmergeable(f"The adapter {name!r} is of the kind {config.peft_type.value}")

    def plain_prefix(self, module: str) -> str:
        """Returns the plain name of a module's parent, with a dot at its end."""
        parent = module.removeprefix(self._prefix).rpartition(".")[0]
        return f"{parent}." if parent else ""

    def plain_name(self, name: str) -> str | None:
        """Returns the tensor's name without adapters, or None for an adapter's own tensor."""
        unwrapped = self._unwrapped(name)
        return unwrapped[0].removeprefix(self._prefix) if unwrapped else None

    def changes(self, name: str) -> list[WeightChange]:
        """Returns what the active adapters change in this tensor, innermost first."""
        unwrapped = self._unwrapped(name)
        if unwrapped is None:
            return []
        leaf = name.rpartition(".")[2]
        return [change for path in reversed(unwrapped[1]) for change in _changes(path, self._layers[path], leaf)]

    def _unwrapped(self, name: str) -> tuple[str, list[str]] | None:
        """Returns the name without its steps into adapter layers, and the paths of those layers, outermost first.

        So `q_proj.base_layer.weight` gives `q_proj.weight` and `["q_proj"]`. A name that enters an adapter layer by
        another way, such as `q_proj.lora_A.default.weight`, gives None.
        """
        words = name.split(".")
        plain = []
        paths = []
        position = 0
        while position < len(words):
            path = ".".join(words[:position])
            if path in self._layers:
                inner = _wrapped_path(self._layers[path])
                if words[position : position + len(inner)] != inner:
                    return None
                paths.append(path)
                position += len(inner)
            else:
                plain.append(words[position])
                position += 1
        return ".".join(plain), paths


def _wrapped_path(layer: Any) -> list[str]:
    """Returns the path from an adapter layer to the module that it wraps."""
    if "modules_to_save" in layer.adapter_layer_names:
        active = [adapter for adapter in _active(layer) if adapter in layer.modules_to_save]
        return ["modules_to_save", active[0]] if active else ["original_module"]
    return ["token_adapter"] if layer.adapter_layer_names[0].startswith("token_adapter.") else ["base_layer"]


def _changes(path: str, layer: Any, leaf: str) -> list[WeightChange]:
    """Returns what the adapter layer at `path` changes in the parameter `leaf` of the module that it wraps."""
    kinds = layer.adapter_layer_names
    if _wrapped_path(layer) != ["base_layer"]:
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
        a = f"{path}.lora_embedding_A.{adapter}"
        b = f"{path}.lora_embedding_B.{adapter}"
        return LoraUpdate(a=a, b=b, scale=scale, transpose=True)
    if not isinstance(layer.lora_A[adapter], nn.Linear) or isinstance(layer.get_base_layer(), nn.MultiheadAttention):
        raise _unmergeable(f"{path} is a {type(layer).__name__}")
    a = f"{path}.lora_A.{adapter}.weight"
    b = f"{path}.lora_B.{adapter}.weight"
    if "parameter_name" in vars(layer) and layer.get_param().ndim == 3:
        transpose = not getattr(layer, "_did_swap_in_out_features", False)
        return LoraUpdate(a=a, b=b, scale=scale, transpose=transpose, experts=layer.num_experts)
    return LoraUpdate(a=a, b=b, scale=scale, transpose=layer.fan_in_fan_out)


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else list(layer.active_adapters)


def _unmergeable(problem: str) -> UsageError:
    return UsageError(
        f"{problem}, and only plain LoRA on linear layers, embeddings and experts is merged here. Export the adapter "
        'alone (lora="adapter", --lora adapter) and merge it with peft\'s merge_and_unload().'
    )

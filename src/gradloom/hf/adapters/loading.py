"""A stored peft adapter: its config, its tensors, and its base model's weights with it merged in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradloom.core.errors import UsageError, first_line
from gradloom.hf.adapters import merging
from gradloom.hf.adapters.merging import Merger, WeightChange
from gradloom.hf.export.saved import open_files
from gradloom.hf.lazy import Computed, LazyTensor, open_weights, read_full
from gradloom.hf.loading import ModelSource
from gradloom.hf.lora import peft_library, wrap
from gradloom.model.copies import meta_copy

_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""


def adapter_config(source: ModelSource) -> Any:
    """Returns the stored adapter's config, ready to train."""
    peft = peft_library()
    values = json.loads(json.dumps(source.adapter))
    if values.get("peft_type") != "LORA" or values.get("layer_replication"):
        raise UsageError(
            f"{source.name} is not a plain LoRA adapter. Merge it with peft's merge_and_unload(), and name the result."
        )
    if (start := values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UsageError(
            f"The adapter {source.name} began with init_lora_weights={start!r}, which changes the base model's "
            "weights. Merge it with peft's merge_and_unload(), and name the result."
        )
    try:
        return peft.LoraConfig.from_peft_type(**values | {"inference_mode": False, "init_lora_weights": True})
    except (TypeError, ValueError) as error:
        raise UsageError(f"{source.name} has no valid adapter_config.json: {first_line(error)}.") from None


def adapter_tensors(source: ModelSource, model: Any) -> tuple[Any, dict[str, LazyTensor]]:
    """Returns a meta copy of `model` with the stored adapter added, and the adapter's tensors by that copy's names."""
    wrapped = wrap(meta_copy(model), adapter_config(source))
    state = wrapped.state_dict(keep_vars=True)
    values = {}
    for name, tensor in _placed(source, wrapped).items():
        if f"{name}.default" in state:  # peft saves a tied head's token rows too, and never reads them.
            continue
        if name not in state:
            raise _misfit(source, f"that has no {name}")
        if tensor.shape != state[name].shape:
            raise _misfit(source, f"{name} has shape {tuple(tensor.shape)}, not {tuple(state[name].shape)}")
        values[id(state[name])] = tensor
    for name, param in wrapped.named_parameters():
        if param.requires_grad and id(param) not in values:
            raise _misfit(source, f"it has no value for {name}")
    return wrapped, dict(
        open_weights({name: values[id(tensor)] for name, tensor in state.items() if id(tensor) in values})
    )


def _placed(source: ModelSource, wrapped: Any) -> dict[str, Tensor]:
    """Returns the state dict that peft would load into `wrapped`, by intercepting its call of `load_state_dict`.

    Only peft knows the names and layouts that its earlier versions wrote.
    """
    assert source.weights is not None
    stored = {name: read_full(lazy) for name, lazy in open_files(source.weights, "adapter").items()}
    placed: dict[str, Tensor] = {}
    vars(wrapped)["load_state_dict"] = lambda tensors, **_: placed.update(tensors)
    try:
        peft_library().set_peft_model_state_dict(wrapped, stored)
    except (KeyError, RuntimeError, ValueError) as error:
        raise _misfit(source, f"peft can't place {first_line(error)}") from error
    return placed


def _misfit(source: ModelSource, problem: str) -> UsageError:
    return UsageError(
        f"The adapter {source.name} does not fit its base model: {problem}. Check base_model_name_or_path in its "
        "adapter_config.json, or merge it with peft's merge_and_unload() and name the result."
    )


def with_adapter_merged(source: ModelSource, model: Any, base: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns `base`, the base model's lazy weights by the names of `model`, with the stored adapter merged in."""
    wrapped, adapter = adapter_tensors(source, model)
    merger = Merger(wrapped)
    cache: dict[str, Tensor] = {}
    weights = dict(base)
    for name in wrapped.state_dict(keep_vars=True):
        # An adapter has its own copy of each of its modules_to_save.
        if (plain := merger.plain_name(name)) and (weight := adapter.get(name) or base.get(plain)):
            weights[plain] = weight
            if changes := merger.changes(name):
                operands = [adapter[operand] for operand in merging.operands(changes)]
                merge = partial(_merge, plain, weight, changes, operands)
                weights[plain] = Computed(plain, weight.shape, torch.float32, merge, cache)
    return weights


def _merge(name: str, weight: LazyTensor, changes: list[WeightChange], operands: list[LazyTensor]) -> dict[str, Tensor]:
    return {name: merging.merged(read_full(weight), changes, [read_full(operand) for operand in operands])}


@dataclass(frozen=True)
class _Rows:
    """Some rows of a lazy matrix."""

    weight: LazyTensor
    rows: list[int]
    shape: tuple[int, ...]

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        first = min(self.rows)
        block = self.weight[slice(first, max(self.rows) + 1), slice(None)]
        return block[[row - first for row in self.rows]][slices]


def token_rows(model: Any, names: dict[int, str], tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns first values for peft's trained token rows. It copied them from a weight that had no values yet."""
    values: dict[str, LazyTensor] = {}
    for layer in model.modules():
        if "trainable_tokens_delta" not in dict(layer.named_children()):
            continue
        if weight := tensors.get(names[id(layer.base_layer.weight)]):
            rows = list(layer.token_indices["default"])
            for copy in (layer.trainable_tokens_delta["default"], layer.trainable_tokens_original["default"]):
                values[names[id(copy)]] = _Rows(weight, rows, tuple(copy.shape))
    return values

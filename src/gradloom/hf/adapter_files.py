"""A stored peft adapter: its config, its tensors, and its base model's weights with it merged in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradloom.checkpoint.export import merging
from gradloom.checkpoint.export.merging import Change, Merger
from gradloom.checkpoint.lazy import LazyTensor, open_weights, read_whole
from gradloom.core.errors import UsageError, first_line
from gradloom.hf.files import open_files
from gradloom.hf.loading import ModelSource
from gradloom.hf.lora import peft_library, wrap
from gradloom.model.copies import meta_copy

_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def adapter_config(source: ModelSource) -> Any:
    """The stored adapter's config, ready to train."""
    peft, values = peft_library(), json.loads(json.dumps(source.adapter))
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
    """A meta copy of `model`, which has no adapter yet, with the stored one; and its tensors by that copy's names."""
    wrapped = wrap(meta_copy(model), adapter_config(source))
    state, values = wrapped.state_dict(keep_vars=True), {}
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
    return wrapped, dict(open_weights({name: values[id(each)] for name, each in state.items() if id(each) in values}))


def _placed(source: ModelSource, wrapped: Any) -> dict[str, Tensor]:
    """What peft would load into `wrapped`. It knows the names and layouts that its earlier versions wrote."""
    assert source.weights is not None
    stored = {name: read_whole(lazy) for name, lazy in open_files(source.weights, "adapter").items()}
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
    """`base` has the base model's weights under each of the names of `model`. So has the result."""
    wrapped, own = adapter_tensors(source, model)
    merger, last = Merger(wrapped), dict[str, Tensor]()
    found = dict(base)
    for name in wrapped.state_dict(keep_vars=True):
        if (plain := merger.plain_name(name)) and (weight := own.get(name) or base.get(plain)):
            changes = merger.changes(name)
            operands = [own[operand] for operand in merging.operands(changes)]
            found[plain] = _Merged(plain, weight, changes, operands, last, weight.shape) if changes else weight
    return found


@dataclass(frozen=True)
class _Merged:
    name: str
    weight: LazyTensor
    changes: list[Change]
    operands: list[LazyTensor]
    last: dict[str, Tensor]
    """The newest result for this model, so that reading a tensor box by box merges it once."""
    shape: tuple[int, ...]

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        if self.name not in self.last:
            self.last.clear()
            operands = [*map(read_whole, self.operands)]
            self.last[self.name] = merging.merged(read_whole(self.weight), self.changes, operands)
        return self.last[self.name][slices].clone(memory_format=torch.contiguous_format)

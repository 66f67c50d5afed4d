"""Maps between the tensors of a transformers model in memory and those in its files, by transformers' own rules.

GPT-2's files lack the `transformer.` prefix, old ones say `gamma`, and an MoE's experts are stored one by one but
built as one tensor. Every call into transformers' conversion code is here.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gradloom.core.errors import UsageError
from gradloom.hf import tracing
from gradloom.hf.lazy import Computed, FileTensor, SourceTensor, read_full
from gradloom.hf.rearranged import Rearranged
from gradloom.hf.tracing import Conversion

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class _PlaceholderModel:
    """All that converters ask of a model. The real one may be sharded, or wrapped by peft."""

    config: Any
    shapes: Shapes
    _weight_conversions: Sequence[Any] = ()

    def get_parameter(self, name: str) -> Tensor:
        return torch.empty(self.shapes[name], device="meta")


@dataclass
class _PendingConversion:
    """Stored tensors that one of transformers' converters turns into one or more of the model's."""

    converter: Any
    target: str
    model: _PlaceholderModel
    sources: list[tuple[str, str, SourceTensor]] = field(default_factory=list)
    """Each stored tensor, after its name and the converter's pattern that matched it."""

    def lazy_results(self, cache: dict[str, Tensor]) -> dict[str, SourceTensor]:
        """Returns the model's tensors. If the converter only moves values, a part of one costs only that part."""
        stored = {key: lazy for key, _, lazy in self.sources}
        in_files = {key: lazy for key, lazy in stored.items() if isinstance(lazy, FileTensor)}
        if len(in_files) == len(stored):
            with suppress(NotImplementedError, UsageError):
                conversions = tracing.record(self._convert, {key: lazy.shape for key, lazy in stored.items()})
                return {
                    name: Rearranged(name, each, in_files, cache) for each in conversions for name in each["outputs"]
                }
        dtype = reduce(torch.promote_types, {lazy.dtype for lazy in stored.values()})
        metas = self._convert({key: torch.empty(lazy.shape, device="meta") for key, lazy in stored.items()})
        return {name: Computed(name, tuple(meta.shape), dtype, self._read, cache) for name, meta in metas.items()}

    def _read(self) -> dict[str, Tensor]:
        return self._convert({key: read_full(lazy) for key, _, lazy in self.sources})

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, _ in self.sources:
            converter.add_tensor(self.target, key, pattern, tensors.pop(key))
        try:
            results = converter.convert(self.target, model=self.model, config=self.model.config)
        except Exception as error:
            raise UsageError(f"Can't convert the stored weights to {self.target}: {error}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


@dataclass(frozen=True, kw_only=True)
class NameMatch:
    """Stored tensors, matched to those of a model."""

    tensors: dict[str, SourceTensor]
    """The values of the model's tensors, by the model's names."""
    renamed: dict[str, str]
    """The stored name of each of those that needs no converter."""
    unused: list[str]
    """The stored names for which the model has no use."""
    rules: list[Any]
    """The conversion rules of transformers that applied."""


def match(model: Any, shapes: Shapes, files: Mapping[str, SourceTensor], *, convert: bool = True) -> NameMatch:
    """Matches `files` to a model whose tensors have `shapes`, as `from_pretrained` would, but reads no values."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model) if convert else []
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    placeholder = _PlaceholderModel(model.config, shapes)
    pending: dict[str, _PendingConversion] = {}
    renamed = {}
    unused = []
    for key in sorted(files, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
        if name not in shapes and key in shapes:
            name = key
            pattern = None
        if name not in shapes:
            unused.append(key)
        elif pattern is None:
            renamed[name] = key
        else:
            conversion = pending.setdefault(name, _PendingConversion(by_pattern[pattern], name, placeholder))
            conversion.sources.append((key, pattern, files[key]))
    tensors = {name: files[key] for name, key in renamed.items()}
    cache: dict[str, Tensor] = {}
    for conversion in pending.values():
        tensors |= conversion.lazy_results(cache)
    return NameMatch(tensors=tensors, renamed=renamed, unused=unused, rules=[rule for rule in rules if rule.was_used()])


def saving_rules(model: Any, *, as_loaded: bool = True) -> list[Any]:
    """Returns the rules that `save_pretrained` undoes: those that loaded the model, or else its architecture's."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    if as_loaded and (rules := getattr(model, "_weight_conversions", None)) is not None:
        return list(rules)
    return [
        rule for rule in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(rule, PrefixChange)
    ]


def was_loaded(model: Any) -> bool:
    """Returns whether the model came from `from_pretrained`. One built from a config has the same `name_or_path`."""
    # Dequantising removes the first mark, and leaves the second.
    return hasattr(model, "_weight_conversions") or "is_quantized" in vars(model)


def record_saving(model: Any, rules: Sequence[Any], shapes: Shapes, stored: Shapes) -> list[Conversion]:
    """Records how `rules` are undone for tensors of these shapes. `stored` has the source's shapes, if known."""
    from transformers.core_model_loading import revert_weight_conversion

    # A converter that transposes only where the shape is not yet right then aims for the source's.
    placeholder = _PlaceholderModel(model.config, {**shapes, **stored}, list(rules))
    conversions = tracing.record(partial(revert_weight_conversion, placeholder), shapes)
    for conversion in conversions:
        _as_stored(conversion, model.base_model_prefix, shapes, stored)
    return conversions


def _as_stored(conversion: Conversion, prefix: str, shapes: Shapes, stored: Shapes) -> None:
    """Restores what loading forgets: whether the names had the prefix, and the sizes of parts that it joined."""
    outputs = {}
    for name, number in conversion["outputs"].items():
        spellings = (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
        outputs[next((spelling for spelling in spellings if spelling in stored), name)] = number
    conversion["outputs"] = outputs
    # transformers undoes a concatenation by splitting evenly, which is wrong where the parts had different sizes.
    match conversion["steps"]:
        case [["chunk", [value, count], {"dim": dim}]] if count == len(outputs) and outputs.keys() <= stored.keys():
            sizes = [stored[name][dim] for name in sorted(outputs, key=outputs.__getitem__)]
            if sum(sizes) == shapes[conversion["inputs"][0]][dim]:
                conversion["steps"] = [("split", [value, sizes], {"dim": dim})]

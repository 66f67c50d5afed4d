"""Between the tensors of a transformers model in memory and those in its files, by transformers' own tables.

GPT-2's files lack the `transformer.` prefix, old ones say `gamma`, and a mixture's experts are stored one by one but
built as one tensor. Every call into transformers' conversion code is here.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gradloom.core.errors import UsageError
from gradloom.hf import tracing
from gradloom.hf.lazy import SourceTensor, read_full
from gradloom.hf.tracing import Conversion

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class _PlaceholderModel:
    """All that converters ask of a model. The real one may be cut up, or wrapped by peft."""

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
    last: dict[str, Tensor]
    """The newest result of any of this model's conversions, so that reading a tensor box by box converts it once."""
    sources: list[tuple[str, str, SourceTensor]] = field(default_factory=list)

    def run(self, *, meta: bool) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, lazy in self.sources:
            tensor = torch.empty(lazy.shape, device="meta") if meta else read_full(lazy)
            converter.add_tensor(self.target, key, pattern, tensor)
        try:
            results = converter.convert(self.target, model=self.model, config=self.model.config)
        except Exception as error:
            raise UsageError(f"Can't convert the stored weights to {self.target}: {error}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


@dataclass(frozen=True)
class _Converted:
    loading: _PendingConversion
    name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, {lazy.dtype for _, _, lazy in self.loading.sources})

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        last = self.loading.last
        if self.name not in last:
            last.clear()
            last.update(self.loading.run(meta=False))
        return last[self.name][slices].clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True, kw_only=True)
class NameMatch:
    """Stored tensors, as a model sees them."""

    tensors: dict[str, SourceTensor]
    """By the model's names."""
    renamed: dict[str, str]
    """The stored name of each of those that needs no converter."""
    unused: list[str]
    """The stored names for which the model has no use."""
    rules: list[Any]
    """Those of transformers' rules that applied."""


def match(model: Any, shapes: Shapes, files: Mapping[str, SourceTensor], *, convert: bool = True) -> NameMatch:
    """As `from_pretrained` would read `files` into a model with these tensors, but reading nothing yet."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model) if convert else []
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    loadings: dict[str, _PendingConversion] = {}
    last: dict[str, Tensor] = {}
    placeholder, renamed, unused = _PlaceholderModel(model.config, shapes), {}, []
    for key in sorted(files, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
        if name not in shapes and key in shapes:
            name, pattern = key, None
        if name not in shapes:
            unused.append(key)
        elif pattern is None:
            renamed[name] = key
        else:
            loading = loadings.setdefault(name, _PendingConversion(by_pattern[pattern], name, placeholder, last))
            loading.sources.append((key, pattern, files[key]))
    tensors = {name: files[key] for name, key in renamed.items()}
    for loading in loadings.values():
        for name, meta in loading.run(meta=True).items():
            tensors[name] = _Converted(loading, name, tuple(meta.shape))
    return NameMatch(tensors=tensors, renamed=renamed, unused=unused, rules=[rule for rule in rules if rule.was_used()])


def saving_rules(model: Any, *, as_loaded: bool = True) -> list[Any]:
    """The rules that `save_pretrained` undoes: those that loaded the model, or else its architecture's."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    if as_loaded and (rules := getattr(model, "_weight_conversions", None)) is not None:
        return list(rules)
    return [
        rule for rule in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(rule, PrefixChange)
    ]


def was_loaded(model: Any) -> bool:
    """Whether the model came from `from_pretrained`. One built from a config has the same `name_or_path`."""
    # Dequantising removes the first mark, and leaves the second.
    return hasattr(model, "_weight_conversions") or "is_quantized" in vars(model)


def saving(model: Any, rules: Sequence[Any], shapes: Shapes, stored: Shapes) -> list[Conversion]:
    """How `rules` are undone for tensors of these shapes. `stored` has the shapes in the source's files, if known."""
    from transformers.core_model_loading import revert_weight_conversion

    # A converter that transposes only where the shape is not yet right then aims for the source's.
    placeholder = _PlaceholderModel(model.config, {**shapes, **stored}, list(rules))
    conversions = tracing.record(partial(revert_weight_conversion, placeholder), shapes)
    for conversion in conversions:
        _as_stored(conversion, model.base_model_prefix, shapes, stored)
    return conversions


def _as_stored(conversion: Conversion, prefix: str, shapes: Shapes, stored: Shapes) -> None:
    """Restores what loading forgets: whether the names had the prefix, and the sizes of parts that it joined."""
    outputs = conversion["outputs"] = {
        next((key for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}") if key in stored), name): at
        for name, at in conversion["outputs"].items()
    }
    match conversion["steps"]:
        case [["chunk", [value, count], {"dim": dim}]] if count == len(outputs) and outputs.keys() <= stored.keys():
            sizes = [stored[name][dim] for name in sorted(outputs, key=outputs.__getitem__)]
            if sum(sizes) == shapes[conversion["inputs"][0]][dim]:
                conversion["steps"] = [("split", [value, sizes], {"dim": dim})]

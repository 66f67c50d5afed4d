"""A Hugging Face model's stored weights as lazy tensors, under the names that the built model uses.

Files and models disagree about names: GPT-2's files lack the `transformer.` prefix, old ones say `gamma`, and a
mixture's experts are stored one by one but built as one tensor. transformers' own tables say how to convert.
"""

import copy
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradloom.checkpoint.sources import LazyTensor, open_weights
from gradloom.core.errors import UsageError
from gradloom.models.loading import ModelSource, first_line, shard_names

_HARMLESS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, LazyTensor]
    """By the model's names; a tied weight once, under its first."""
    notes: list[str]


@dataclass
class _Conversion:
    """Stored tensors that one of transformers' converters turns into one or more of the model's."""

    converter: Any
    target: str
    model: Any
    last: dict[str, Tensor]
    """The newest result of any of this model's conversions, so that reading a tensor box by box converts it once."""
    sources: list[tuple[str, str, LazyTensor]] = field(default_factory=list)

    def run(self, *, meta: bool) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, lazy in self.sources:
            tensor = torch.empty(lazy.shape, device="meta") if meta else _whole(lazy)
            converter.add_tensor(self.target, key, pattern, tensor)
        try:
            results = converter.convert(self.target, model=self.model, config=self.model.config)
        except Exception as error:
            raise UsageError(f"Can't convert the stored weights to {self.target}: {first_line(error)}.") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


@dataclass(frozen=True)
class _Converted:
    conversion: _Conversion
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        last = self.conversion.last
        if self.name not in last:
            last.clear()
            last.update(self.conversion.run(meta=False))
        return last[self.name][slices].clone(memory_format=torch.contiguous_format)


def _whole(lazy: LazyTensor) -> Tensor:
    return lazy[(slice(None),) * len(lazy.shape)]


def _corner(lazy: LazyTensor) -> Tensor:
    return lazy[(slice(0, 16),) * len(lazy.shape)].double()


def open_files(weights: Path) -> Mapping[str, LazyTensor]:
    if "safetensors" in weights.name:
        return open_weights(weights)
    tensors: dict[str, Tensor] = {}
    for file in [weights.with_name(name) for name in shard_names(weights)] or [weights]:
        try:
            with file.open("rb") as opened:
                can_map = opened.read(2) == b"PK"
            tensors.update(torch.load(file, map_location="cpu", weights_only=True, mmap=can_map))
        except Exception as error:
            raise UsageError(f"{file} is not a file of plain tensors ({first_line(error)}).") from None
    return open_weights(tensors)


def weights_digest(weights: Path) -> str:
    """Tells one set of weights from another without reading them whole: a hash of a corner of each tensor."""
    files = open_files(weights)
    digest = hashlib.sha256()
    for name in sorted(files)[:: len(files) // 1024 + 1]:
        digest.update(name.encode() + _corner(files[name]).numpy().tobytes())
    return digest.hexdigest()[:16]


def stored_weights(source: ModelSource, model: Any) -> StoredWeights:
    """Matches the source's files to `model`, which is as `empty_model` built it. Reads next to nothing."""
    if source.weights is None:
        return StoredWeights({}, [])
    state = model.state_dict(keep_vars=True)
    found = _renamed(open_files(source.weights), model, state)
    for name in found.keys() & state.keys():
        if tuple(found[name].shape) != tuple(state[name].shape):
            raise UsageError(
                f"{source.name}: {name} is stored with shape {tuple(found[name].shape)}, but config.json makes it "
                f"{tuple(state[name].shape)}. Use the config that belongs to these weights."
            )
    ties: dict[int, list[str]] = {}
    for name, tensor in state.items():
        ties.setdefault(id(tensor), []).append(name)
    tensors = {}
    for names in ties.values():
        present = [name for name in names if name in found]
        if any(not torch.equal(_corner(found[present[0]]), _corner(found[other])) for other in present[1:]):
            raise UsageError(
                f"{source.name}: config.json ties {' and '.join(present)}, but their stored values differ. "
                'Set "tie_word_embeddings": false in it.'
            )
        if present:
            tensors[names[0]] = found[present[0]]
    return StoredWeights(tensors, _check_cover(source, model, tensors, sorted(found.keys() - state.keys())))


def _renamed(files: Mapping[str, LazyTensor], model: Any, state: dict[str, Tensor]) -> dict[str, LazyTensor]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, LazyTensor] = {}
    conversions: dict[str, _Conversion] = {}
    last: dict[str, Tensor] = {}
    # Converters may look at the model's shapes, and `model` itself is about to be cut up.
    skeleton = copy.deepcopy(model) if converters else None
    for key in sorted(files, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if pattern is None or name not in state:
            found[name] = files[key]
        else:
            conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name, skeleton, last))
            conversion.sources.append((key, pattern, files[key]))
    for conversion in conversions.values():
        for name, meta in conversion.run(meta=True).items():
            found[name] = _Converted(conversion, name, tuple(meta.shape))
    return found


def _check_cover(source: ModelSource, model: Any, tensors: dict[str, LazyTensor], spare: list[str]) -> list[str]:
    """A weight that silently stayed random would ruin a fine-tune, so only a base model's head may be missing."""
    head = model.get_output_embeddings()
    in_head = {id(param) for param in head.parameters()} if head is not None else set()
    in_head -= {id(param) for param in model.get_input_embeddings().parameters()}
    missing = {name: param for name, param in model.named_parameters() if name not in tensors}
    vital = [name for name, param in missing.items() if id(param) not in in_head]
    ignored = (*_HARMLESS, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()))
    spare = [name for name in spare if not any(re.search(pattern, name) for pattern in ignored)]
    if vital:
        others = f" They do hold {_some(spare)}, which the model lacks." if spare else ""
        raise UsageError(
            f"The files of {source.name} hold no value for {_some(vital)}.{others} "
            "Use the config.json that belongs to these weights."
        )
    notes = [f"{source.name} has no {_some(list(missing))}, which starts at random."] if missing else []
    return notes + ([f"The model has no use for the stored {_some(spare)}."] if spare else [])


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")

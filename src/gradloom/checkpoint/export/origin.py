"""What a model remembers of the folder that it was loaded from, so that its export is that folder with new values."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from gradloom.checkpoint.contents import raw_bytes
from gradloom.checkpoint.export import naming, shards
from gradloom.checkpoint.export.companions import read_companions
from gradloom.checkpoint.export.naming import Match, Shapes
from gradloom.checkpoint.export.shards import TensorInfo, read_mark
from gradloom.checkpoint.sources import LazyTensor, open_weights, read_whole
from gradloom.core.errors import GradloomError, UsageError
from gradloom.modules.layers import is_pretrained

_ATTRIBUTE = "_gradloom_origin"


@dataclass(frozen=True, kw_only=True)
class Origin:
    folder: Path | None
    config: dict[str, Any]
    """The source's config.json."""
    companions: dict[str, bytes] = field(default_factory=dict)
    rules: list[Any] | None = None
    """Those of transformers' rules that the export undoes. None for the architecture's own."""
    follows: bool = False
    """Whether the model is the stored one, or its text part, so that the export has just the stored names."""
    found: frozenset[str] = frozenset()
    """The model's tensors that the files hold."""
    renamed: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """By the stored names."""
    carried: dict[str, "Carried"] = field(default_factory=dict)
    """Stored tensors that the model has no use for, such as a prediction head. They are exported unchanged."""
    restored: dict[str, Any] = field(default_factory=dict)
    """Config values, nested like the config, that training overrides and the export has as they were."""
    legacy: bool = False
    """The model is built as gradloom 0.1.0 did, and must be again to load its checkpoints."""

    def __deepcopy__(self, memo: object) -> "Origin":
        return self

    def carried_file(self) -> Iterator[bytes | memoryview]:
        """The carried tensors as a safetensors file, in pieces."""
        slots = shards.in_file_order([TensorInfo(name, each.shape, each.dtype) for name, each in self.carried.items()])
        yield shards.header(slots, {"format": "pt"})
        for slot in slots:
            yield raw_bytes(read_whole(self.carried[slot.name]))


@dataclass(frozen=True)
class Carried:
    """A tensor that is read from the source long after the model was, by when its files may have changed."""

    name: str
    source: Path
    lazy: LazyTensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        # An export over the source has the same tensor, but perhaps in another file.
        for find in (lambda: self.lazy, lambda: open_weights(self.source)[self.name]):
            with suppress(OSError, KeyError, SafetensorError, GradloomError):
                if (whole := read_whole(find())).shape == self.shape and whole.dtype == self.dtype:
                    return whole[slices]
        raise UsageError(
            f"{self.name} is copied from {self.source} into the export, and is no longer there. Put that model back, "
            "or leave such tensors out with exclude= (--exclude)."
        )


def remember(model: nn.Module, origin: Origin) -> None:
    vars(model)[_ATTRIBUTE] = origin


def describe(model: Any, shapes: Shapes, files: Mapping[str, LazyTensor], found: Match, /, **known: Any) -> Origin:
    """The origin of a model whose tensors have `shapes`. `known` has its folder, its config and any other fields."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    missing = shapes.keys() - found.tensors.keys() - {*tied, *tied.values()}
    parameters = {name for name, _ in model.named_parameters()}
    # Buffers that the files lack are derived, but a parameter that they lack makes this another model.
    missing = {name for name in missing if name in parameters or name.endswith(("weight", "bias"))}
    if missing or not _is_stored_architecture(model, known["config"]):
        return Origin(**known, rules=found.rules)
    return Origin(
        **known,
        rules=found.rules,
        follows=True,
        found=frozenset(found.tensors),
        renamed=found.renamed,
        shapes={name: tuple(lazy.shape) for name, lazy in files.items()},
        carried={name: _carried(name, known["folder"], files[name]) for name in found.spare},
    )


def _carried(name: str, source: Path, lazy: LazyTensor) -> Carried:
    return Carried(name, source, lazy, tuple(lazy.shape), lazy[(slice(0, 0),) * len(lazy.shape)].dtype)


def is_text_part(model: Any, config: Mapping[str, Any]) -> bool:
    """Whether `model` is only the language model of the multimodal one that `config` describes."""
    return config.get("model_type") != model.config.model_type and isinstance(config.get("text_config"), dict)


def _is_stored_architecture(model: Any, config: Mapping[str, Any]) -> bool:
    import transformers

    text, ours = config.get("text_config") or config, model.config.get_text_config()
    for key in ("num_hidden_layers", ours.attribute_map.get("num_hidden_layers")):
        if key in text and text[key] != getattr(ours, key, None):
            return False
    if is_text_part(model, config):
        return bool(model.can_generate())
    known = [name for name in config.get("architectures") or () if hasattr(transformers, name)]
    return not known or any(cls.__name__ in known for cls in type(model).__mro__)


def has_memory_names(weights: Path) -> bool:
    """Whether gradloom 0.1.0 exported these weights. It wrote them as they are in memory."""
    folder = weights if weights.is_dir() else weights.parent
    files = [weights] if weights.suffix == ".safetensors" else sorted(folder.glob("model*.safetensors"))[:1]
    return any((mark := read_mark(file)) and mark["version"] == 1 for file in files)


def origin_of(model: Any, shapes: Shapes) -> Origin | None:
    """What loading left on the model, or else what can still be found of the folder that `from_pretrained` read."""
    if _ATTRIBUTE not in vars(model) and is_pretrained(model) and naming.was_loaded(model):
        folder = _loaded_folder(model)
        if folder is not None and (config := _config_for(model, folder)):
            known: dict[str, Any] = {"folder": folder, "config": config, "companions": read_companions(folder)}
            if has_memory_names(folder):
                remember(model, Origin(**known))
            else:
                remember(model, _from_files(model, shapes, folder, known))
    return vars(model).get(_ATTRIBUTE)


def _from_files(model: Any, shapes: Shapes, folder: Path, known: dict[str, Any]) -> Origin:
    with suppress(UsageError):  # The folder has changed since, or its weights are not safetensors.
        files = open_weights(folder)
        if (origin := describe(model, shapes, files, naming.match(model, shapes, files), **known)).follows:
            return origin
    return Origin(**known, rules=naming.saving_rules(model))


def _loaded_folder(model: Any) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    name = str(model.name_or_path or "")
    if os.path.isdir(name):
        return Path(name).absolute()
    try:
        file = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
    except ValueError:  # not a hub name
        return None
    return Path(file).parent if isinstance(file, str) else None


def _config_for(model: Any, folder: Path) -> dict[str, Any] | None:
    """The folder's config.json, if it is of this kind of model."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        kinds = config["model_type"], (config.get("text_config") or {}).get("model_type")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return config if model.config.model_type in kinds else None


def weights_for(model: nn.Module, weights: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, LazyTensor]:
    """`open_weights`, under the model's own names. A transformers model remembers the folder for its export."""
    files = open_weights(weights)
    if isinstance(weights, Mapping) or not is_pretrained(model):
        return files
    path = Path(weights).absolute()
    folder = path if path.is_dir() else path.parent
    config, as_in_memory = _config_for(model, folder), has_memory_names(path)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict(keep_vars=True).items()}
    if config is None and all(name in files for name, _ in model.named_parameters()):
        return files  # a state dict that someone saved
    found = naming.match(model, shapes, files, convert=not as_in_memory)
    if config is not None:
        known: dict[str, Any] = {"folder": folder, "config": config, "companions": read_companions(folder)}
        remember(model, Origin(**known) if as_in_memory else describe(model, shapes, files, found, **known))
    return {name: files[name] for name in found.spare} | found.tensors

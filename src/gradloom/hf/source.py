"""The stored model that training starts from, described once for loading and for exporting.

A model gets stored weights in three ways: from the trainer (`load_source`), from `weights=` (`weights_for`), or from
`from_pretrained` before gradloom sees it (`find_loaded_source`). Each matches the files to the model and makes a
`Source` with `_describe`. The model remembers that, so that its export is the stored folder with new values.
"""

import json
import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.checkpoint.export.destination import read_mark
from gradloom.core.errors import UsageError
from gradloom.hf import naming, quantised, shards
from gradloom.hf.adapters.merging import Merger
from gradloom.hf.carried import kept
from gradloom.hf.companions import read_companions
from gradloom.hf.lazy import Resized, SourceTensor, have_equal_values, open_weights
from gradloom.hf.naming import NameMatch, Shapes
from gradloom.model.adapters import base_model
from gradloom.model.layers import is_pretrained

_ATTRIBUTE = "_gradloom_source"
_log = logging.getLogger("gradloom")


@dataclass(frozen=True, kw_only=True)
class Source:
    """What the files of a stored model hold, and how that maps to one model in memory."""

    config: dict[str, Any]
    """The source's config.json."""
    companions: dict[str, bytes] = field(default_factory=dict)
    """The other files that an export keeps, such as the licence."""
    restored: dict[str, Any] = field(default_factory=dict)
    """Config values, nested like the config, that training overrides and the export has as they were."""
    dtype: torch.dtype | None = None
    """The dtype of most stored weights."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """The stored dtype of each of the model's tensors that the files hold, by the model's name for it."""
    rules: list[Any] | None = None
    """The transformers conversion rules that the export undoes. None stands for the architecture's own."""
    keeps_names: bool = False
    """Whether the model is the stored one, or its text part, so that the export has just the stored names."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The stored name of each tensor that needs no conversion, by the model's name."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The stored shapes, by the stored names."""
    carried: dict[str, SourceTensor] = field(default_factory=dict)
    """Stored tensors that the model has no use for, such as a prediction head. An export has them too."""
    formats: list[str] = field(default_factory=list)
    """The names of the formats in which weights are quantised. The other fields describe those as decoded."""

    def __deepcopy__(self, memo: object) -> "Source":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model has None here, so that it loads without gradloom."""
        return type(None), ()

    def read_carried(self) -> None:
        """Reads each carried tensor once, for a checksum or a copy. The source's folder may then move or go."""
        self.carried.update(kept(self.carried))


def remember(model: nn.Module, source: Source) -> None:
    vars(model)[_ATTRIBUTE] = source


def source_of(model: nn.Module) -> Source | None:
    """Returns the source of this model, or of the one inside its peft wrapper."""
    return vars(base_model(model)).get(_ATTRIBUTE)


# Reading a source's weights


def load_source(model: Any, name: str, files: Mapping[str, SourceTensor], known: Source, *, convert: bool) -> NameMatch:
    """Matches `files` to the transformers model that will be filled from them, and has it remember its source.

    `known` has the fields that don't depend on the tensors. Without `convert`, the files are taken to have the
    names that the model has in memory.
    """
    state = _main_state(model)
    files = quantised.decoded(name, files, state)
    match = _match_decoded(model, state, name, files, convert=convert)
    remember(model, _describe(model, _shapes(state), files, match, known, convert=convert))
    return match


def weights_for(model: nn.Module, weights: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, SourceTensor]:
    """Returns the tensors of `weights=`, under the model's own names."""
    stored = open_weights(weights)
    state = model.state_dict(keep_vars=True)
    name = "`weights`" if isinstance(weights, Mapping) else os.fspath(weights)
    files = quantised.decoded(name, stored, state)
    if isinstance(weights, Mapping) or not is_pretrained(model):
        if codes := quantised.quantised_tensors(files, state):
            raise quantised.refusal(name, codes[0], files)
        quantised.check_decoded(name, model, files, files.keys() - state.keys(), files)
        return files
    path = Path(weights).absolute()
    convert = not has_memory_names(path)
    if known := _read_folder(model, path if path.is_dir() else path.parent):
        match = load_source(model, name, files, known, convert=convert)
    else:
        # A state dict that someone saved has the model's own names.
        convert = convert and not all(key in files for key, _ in model.named_parameters())
        match = _match_decoded(model, state, name, files, convert=convert)
    return {key: files[key] for key in match.unused} | match.tensors


def _match_decoded(
    model: Any, state: Mapping[str, Tensor], name: str, files: Mapping[str, SourceTensor], *, convert: bool
) -> NameMatch:
    """Matches the files, and raises if they still have codes for a weight of the model. An unused tensor may be any."""
    shapes = _shapes(state)
    match = None
    if codes := quantised.quantised_tensors(files, state):
        with suppress(UsageError):  # A converter may fail for lack of the quantised tensors.
            match = _match_without(codes, model, shapes, files, convert=convert)
        left = [key for key in codes if match is None or key not in match.unused]
        if match is None or left or _lacks_parameters(model, shapes, match):
            raise quantised.refusal(name, (left or codes)[0], files)
    match = match or naming.match(model, shapes, files, convert=convert)
    quantised.check_decoded(name, model, files, match.unused, match.tensors)
    return replace(match, unused=quantised.without_activation_scales(match.unused, files))


def _match_without(
    left_out: Collection[str], model: Any, shapes: Shapes, files: Mapping[str, SourceTensor], *, convert: bool
) -> NameMatch:
    """Matches the files without `left_out`, the scales and packed weights that would confuse transformers' converters.

    Those that belong to a layer which the model doesn't have count as unused.
    """
    rest = {name: files[name] for name in files.keys() - set(left_out)}
    match = naming.match(model, shapes, rest, convert=convert)
    used_modules = {name.rpartition(".")[0] for name in (*(rest.keys() - set(match.unused)), *shapes)}
    unused = [name for name in left_out if name.rpartition(".")[0] not in used_modules]
    return replace(match, unused=[*match.unused, *unused])


def tied_value(source: str, aliases: Mapping[str, SourceTensor]) -> SourceTensor:
    """Returns the one value of a tied weight that the files may hold under several of its names."""
    first, *others = aliases.values()
    if not all(have_equal_values(first, other) for other in others):
        raise UsageError(
            f"The model ties {' and '.join(aliases)}, but their stored values differ in {source}. Untie them: for a "
            'transformers model, set "tie_word_embeddings": false in its config.json.'
        )
    return first


def find_loaded_source(model: nn.Module) -> dict[str, SourceTensor]:
    """Has a model from `from_pretrained` remember the folder that it came from.

    Returns the stored tensors by the names of `model`, which may have been wrapped by peft since.
    """
    merger = Merger(model)
    base = merger.base
    if source_of(model) is not None or not is_pretrained(base) or not naming.was_loaded(base):
        return {}
    folder = loaded_folder(base)
    is_trained = any(param.requires_grad for param in model.parameters())
    if is_trained and base.name_or_path and not _is_on_this_machine(str(base.name_or_path)):
        raise UsageError(
            f"The model was loaded from {base.name_or_path}, which is neither a folder nor in the default Hugging Face "
            "cache. An export copies the licence and any unused tensors from there. Set model.name_or_path to the "
            "folder that has the model's files now, or to '' to do without them. In place of a cache_dir of your own, "
            "you can also set HF_HUB_CACHE."
        )
    if folder is None or (known := _read_folder(base, folder)) is None:
        return {}
    named = _main_state(model)
    plain_names = {name: plain for name in named if (plain := merger.plain_name(name))}
    state = {plain: named[name] for name, plain in plain_names.items()}
    source, stored = _describe_loaded(base, state, folder, known)
    remember(base, source)
    return {name: stored[plain] for name, plain in plain_names.items() if plain in stored}


def _describe_loaded(
    model: Any, state: Mapping[str, Tensor], folder: Path, known: Source
) -> tuple[Source, dict[str, SourceTensor]]:
    """Returns the source, and those of its tensors that hold the model's values."""
    shapes = _shapes(state)
    convert = not has_memory_names(folder)
    as_loaded = naming.saving_rules(model) if convert else None
    # transformers leaves this mark where it has dequantised. Otherwise it has taken the codes for the weights.
    was_decoded = vars(model).get("is_quantized") is False
    dequantised = False
    try:
        files = quantised.decoded(str(folder), open_weights(folder), state)
        match = _match_decoded(model, state, str(folder), files, convert=convert)
    except quantised.QuantisedSource:
        if not was_decoded:
            raise
        files = open_weights(folder)
        scales = [name for name in quantised.quantised_tensors(files, state) if not name.endswith(".weight")]
        match = _match_without(scales, model, shapes, files, convert=convert)
        dequantised = True
    except UsageError:  # The folder has changed since, or its weights are in a format that only transformers reads.
        return replace(known, rules=as_loaded), {}
    coded = [name for name, lazy in match.tensors.items() if quantised.is_quantised(lazy) and not state[name].is_meta]
    if coded and not was_decoded:
        raise quantised.QuantisedSource(
            f"{folder} is quantised: it holds {coded[0]} as codes and scales, and from_pretrained has left the scales "
            "out. Build the model on the meta device, and pass that folder as `weights`."
        )
    source = _describe(model, shapes, files, match, known, convert=convert, dequantised=dequantised)
    if not source.keeps_names:
        source = replace(source, rules=as_loaded)
    return source, ({} if dequantised else match.tensors)


# Describing a source


def _describe(
    model: Any,
    shapes: Shapes,
    files: Mapping[str, SourceTensor],
    match: NameMatch,
    known: Source,
    *,
    convert: bool,
    dequantised: bool = False,
) -> Source:
    """Returns `known` with the fields that depend on the stored tensors. The model's own tensors have `shapes`.

    The dtypes always apply. The stored names and the unused tensors apply only if the model is still the stored one:
    the same class and depth, with no parameter that the files lack.
    """
    main = shards.commonest_dtype(lazy for lazy in files.values() if not quantised.holds_codes(lazy.dtype))
    dtypes = {name: lazy.dtype for name, lazy in match.tensors.items()}
    if dequantised:
        main = torch.bfloat16  # The scales are often fp32, and say nothing of the weights.
        dtypes = {name: torch.bfloat16 if quantised.holds_codes(dtype) else dtype for name, dtype in dtypes.items()}
    source = replace(known, dtype=main, dtypes=dtypes, rules=match.rules if convert else None)
    source = replace(source, formats=quantised.formats_in(files))
    # Packed weights have other names than the parameters that were made from them.
    incomplete = not dequantised and _lacks_parameters(model, shapes, match)
    if incomplete or not _is_stored_architecture(model, known.config):
        return source
    if (carried := _carried(model, shapes, files, match, known.config)) is None:
        return source
    if not convert:
        return replace(source, carried=carried)
    return replace(source, keeps_names=True, renamed=match.renamed, shapes=_shapes(files), carried=carried)


def _lacks_parameters(model: Any, shapes: Shapes, match: NameMatch) -> bool:
    """Buffers that the files lack are derived, but a parameter that they lack makes this another model."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    missing = shapes.keys() - match.tensors.keys() - {*tied, *tied.values()}
    parameters = {name for name, _ in model.named_parameters()}
    return any(name in parameters or name.endswith(("weight", "bias")) for name in missing)


def _carried(
    model: Any, shapes: Shapes, files: Mapping[str, SourceTensor], match: NameMatch, config: Mapping[str, Any]
) -> dict[str, SourceTensor] | None:
    """Returns the unused tensors, resized for the model's vocabulary.

    Returns None if the model has changed another size that one of them has too, since it would then no longer fit.
    """
    old_vocabulary, new_vocabulary = vocabulary_sizes(model, config)
    changed_sizes = {
        old
        for name, stored in match.tensors.items()
        for old, new in zip(stored.shape, shapes[name], strict=False)
        if old != new and (old, new) != (old_vocabulary, new_vocabulary)
    }
    carried: dict[str, SourceTensor] = {}
    for name in match.unused:
        stored = files[name]
        if changed_sizes.intersection(stored.shape):
            _log.warning("The stored %s no longer fits the model, so an export has only the model's tensors.", name)
            return None
        if new_vocabulary and new_vocabulary != old_vocabulary and stored.shape[:1] == (old_vocabulary,):
            stored = Resized(stored, (new_vocabulary, *stored.shape[1:]))
        carried[name] = stored
    return carried


def vocabulary_sizes(model: Any, config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Returns the size of the vocabulary in a source's `config`, and in the model."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    return (config.get("text_config") or config).get("vocab_size", size), size


def is_text_part(model: Any, config: Mapping[str, Any]) -> bool:
    """Returns whether `model` is only the language model of the multimodal one that `config` describes."""
    return config.get("model_type") != model.config.model_type and isinstance(config.get("text_config"), dict)


def _is_stored_architecture(model: Any, config: Mapping[str, Any]) -> bool:
    """Returns whether the model has the depth and the class that `config` names."""
    import transformers

    text = config.get("text_config") or config
    ours = model.config.get_text_config()
    for key in ("num_hidden_layers", ours.attribute_map.get("num_hidden_layers")):
        if key in text and text[key] != getattr(ours, key, None):
            return False
    if is_text_part(model, config):
        return bool(model.can_generate())
    known = [name for name in config.get("architectures") or () if hasattr(transformers, name)]
    return not known or any(cls.__name__ in known for cls in type(model).__mro__)


def side_modules(model: nn.Module) -> dict[str, Any]:
    """Returns the submodules that are exported to files of their own, and are no part of the source's model."""
    # hasattr would be answered by the module that a wrapper forwards to.
    return {
        name: module
        for name, module in model.named_modules()
        if "gradloom_export_file" in vars(module) or hasattr(type(module), "gradloom_export_file")
    }


def _main_state(model: nn.Module) -> dict[str, Tensor]:
    sides = tuple(f"{name}." for name in side_modules(model))
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if not name.startswith(sides)}


def _shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if hasattr(tensor, "shape")}


# A source's folder


def has_memory_names(weights: Path) -> bool:
    """Returns whether these weights are an export of version 1, which has the names of the model in memory."""
    folder = weights if weights.is_dir() else weights.parent
    files = [weights] if weights.suffix == ".safetensors" else sorted(folder.glob("model*.safetensors"))[:1]
    return any((mark := read_mark(file)) and mark["version"] == 1 for file in files)


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config.json for the same model with plain weights."""
    return {
        key: without_quantisation(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def _is_on_this_machine(name: str) -> bool:
    """Returns whether `name` is a path or a cached hub repository, even if the model came from a subfolder of it."""
    from huggingface_hub import constants

    return os.path.exists(name) or Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").is_dir()


def loaded_folder(model: Any) -> Path | None:
    """Returns the folder that the model's `name_or_path` stands for, if it is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    name = str(model.name_or_path or "")
    if os.path.isdir(name):
        return Path(name).absolute()
    try:
        file = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
    except ValueError:  # It is not a hub name.
        return None
    return Path(file).parent if isinstance(file, str) else None


def _read_folder(model: Any, folder: Path) -> Source | None:
    """Returns a source with the folder's config and companions, if it holds this kind of model."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        model_types = config["model_type"], (config.get("text_config") or {}).get("model_type")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    if model.config.model_type not in model_types:
        return None
    return Source(config=config, companions=read_companions(folder))

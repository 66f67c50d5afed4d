"""Finds a Hugging Face language model and builds it without its weights."""

import copy
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gradloom.checkpoint.export.destination import adapter_base, read_mark
from gradloom.checkpoint.export.documents import keep_stop_tokens
from gradloom.checkpoint.folders import RECIPE_FILE, TOKENIZER_FOLDER, locate, newest_checkpoint
from gradloom.core.errors import UsageError, first_line
from gradloom.hf import hub
from gradloom.hf.adapters.saving import ADAPTER_CONFIG, ADAPTER_FILE
from gradloom.hf.export.configs import CONFIG, GENERATION, parse_config
from gradloom.hf.export.saved import SavedModel, check_export_is_not_newer, open_files
from gradloom.hf.lazy import WEIGHT_FILES
from gradloom.hf.locations import MODEL_FORMS, check_model_path, looks_like_a_path
from gradloom.hf.quantised import check_format, quantisation_config
from gradloom.hf.source import has_memory_names, without_quantisation
from gradloom.model import families
from gradloom.model.names import within
from gradloom.model.roles import annotate
from gradloom.model.towers import towers


@dataclass(frozen=True, kw_only=True)
class Build:
    """The choices that decide which tensors a model has and trains. A run records them, and keeps them for good."""

    causal_lm_class: bool = False
    """Whether AutoModelForCausalLM builds a multimodal model too. That leaves out the towers of some."""
    train_towers: bool = False
    towers: Sequence[str] = ()
    """The names of the modules to take for towers, in place of those that would be found."""
    adapt_routers: bool = False
    """Whether LoRA's default targets include an MoE's routers."""
    adapt_all_experts: bool = True
    """Whether LoRA's targets take in the experts of every architecture alike. Otherwise peft decides."""
    grow_vocabulary: bool = True


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model's config, and where its weights are on this machine."""

    name: str
    config: Any
    weights: Path | None = None
    """A weights file, an index of them, or a checkpoint's export.json. None means random weights."""
    generation: dict[str, Any] | None = None
    """The contents of its generation_config.json."""
    from_hub: str | None = None
    """The model's name on the hub, if it came from there."""
    adapter: dict[str, Any] | None = None
    """The adapter_config.json of an adapter, or of a checkpoint that has one."""
    base: "ModelSource | None" = None
    """If set, `weights` are an adapter for this model."""
    added_rows: int = 0
    """How many more tokens `config` has than the stored weights, or than those of `base`."""
    new_tokens: tuple[int, ...] = ()
    """The ids of tokens that the weights have not been trained on. A LoRA adapter trains their rows."""
    build: Build = Build()
    quantization: dict[str, Any] | None = None
    """What its config.json says of its quantisation. `config` has none of that, and the stored tensors decide."""
    moved_source: Path | None = None
    """The new place of the model in which a checkpoint has left its frozen weights, or that an adapter is for."""
    checked_bases: set[Path] = field(default_factory=set, compare=False)
    """The folders that were found to hold a checkpoint's frozen weights, so that each rank needn't read them again."""

    @property
    def checkpoint(self) -> Path | None:
        return self.weights.parent if self.weights and self.weights.name == RECIPE_FILE else None

    @property
    def companion_folder(self) -> Path | None:
        """Where its tokenizer and its licence are, if it has weights."""
        if self.checkpoint is not None:
            return self.checkpoint / TOKENIZER_FOLDER
        return self.weights.parent if self.weights else None

    @property
    def is_plain(self) -> bool:
        """Whether transformers can load it by itself."""
        if self.weights is None:
            return True
        return not (self.checkpoint or self.base or self.added_rows or has_memory_names(self.weights))


def find_model(name: str, *, side_files: Sequence[str] = (), base_model: str | None = None) -> ModelSource:
    """Reads what --model names. Weights and any `side_files` are downloaded, but not loaded.

    `base_model` is the new place of the model that an adapter or a checkpoint depends on. Other models ignore it.
    """
    base = None if base_model is None else _find(base_model, (), adapters=False)
    if base is not None and (base.weights is None or base.checkpoint is not None):
        raise UsageError(f"--base-model must be a model's folder or hub name, and {base_model} is neither.")
    return _find(name, side_files, adapters=True, base=base)


def find_config(name: str) -> ModelSource:
    """Reads what --model names, but neither needs nor downloads its weights."""
    path = Path(name).expanduser()
    if (path / CONFIG).is_file():
        path /= CONFIG
    elif not path.exists() and not looks_like_a_path(name):
        with quiet_transformers():
            path = hub.fetch_config(name)
    return replace(find_model(str(path.absolute())), name=name)


def _find(name: str, side_files: Sequence[str], adapters: bool, base: ModelSource | None = None) -> ModelSource:
    path = Path(name).expanduser()
    from_hub = None
    if os.path.isfile(path):
        values = _read_json(path)
        return ModelSource(name=name, config=_config(values, path), quantization=quantisation_config(values))
    if not os.path.isdir(path):
        check_model_path(name)
        with quiet_transformers():
            config_file = hub.fetch_config(name)
        if config_file.name == CONFIG:
            _check_before_download(name, config_file)
        path = config_file.parent
        hub.fetch_weights(name, path, side_files)
        with quiet_transformers():
            hub.fetch_companions(name, path)
        from_hub = name
    if _export_in(path) != path:
        check_export_is_not_newer(path, base.companion_folder if base else None)
    path = _model_folder(path).absolute()
    if _has_adapter(path) or (adapters and _has_adapter_beside_base(path)):
        if not adapters:
            raise UsageError(f"{name} is an adapter itself.")
        return replace(_from_adapter(name, path, base), from_hub=from_hub)
    if (path / CONFIG).is_file():
        return replace(_from_folder(name, path), from_hub=from_hub)
    if newest_checkpoint(path):
        return _from_checkpoint(name, locate(path), base)
    raise UsageError(f"The folder {name} holds no config.json. {MODEL_FORMS}")


def _check_before_download(name: str, config_file: Path) -> None:
    values = _read_json(config_file)
    _config(values, config_file)
    check_format(name, quantisation_config(values))


def _has_adapter(folder: Path) -> bool:
    """Returns whether the folder holds an adapter and no full model, which would take precedence."""
    has_model = (folder / CONFIG).is_file() and any((folder / file).is_file() for file in WEIGHT_FILES)
    return (folder / ADAPTER_CONFIG).is_file() and not has_model


def _has_adapter_beside_base(folder: Path) -> bool:
    """Returns whether gradloom has exported an adapter into the folder of its own base model."""
    return read_mark(folder / ADAPTER_FILE) is not None and adapter_base(folder) == folder.resolve()


def _export_in(path: Path) -> Path | None:
    """Returns the folder itself if it holds a model or an adapter, else its `model` folder if that does."""
    folders = (path, path / "model")
    return next((folder for folder in folders if (folder / CONFIG).is_file() or _has_adapter(folder)), None)


def _model_folder(path: Path) -> Path:
    """A run's folder stands for its newest checkpoint, or else for its export."""
    export = _export_in(path)
    if export == path:
        return path
    return newest_checkpoint(path) or export or path


def _generation(folder: Path) -> dict[str, Any] | None:
    return _read_json(folder / GENERATION) if (folder / GENERATION).is_file() else None


def _from_folder(name: str, folder: Path) -> ModelSource:
    config = _config(_read_json(folder / CONFIG), folder / CONFIG)
    for file in WEIGHT_FILES:
        if (folder / file).is_file():
            return ModelSource(name=name, config=config, weights=folder / file, generation=_generation(folder))
    raise UsageError(
        f"The folder {name} holds no weights ({WEIGHT_FILES[0]} or its index). "
        f"To start from random weights, pass --model {folder / CONFIG}."
    )


def _from_checkpoint(name: str, folder: Path, base: ModelSource | None) -> ModelSource:
    saved = SavedModel(folder)
    for file in saved.files:
        saved.reader.verify(file)
    adapter = saved.documents("adapter")
    merged = saved.documents("merged")
    source = ModelSource(
        name=name,
        config=None,
        weights=folder / RECIPE_FILE,
        generation=(merged or adapter).get(GENERATION),
        adapter=adapter.get(ADAPTER_CONFIG),
    )
    if source.adapter is not None or saved.reader.frozen.left_out:
        source = _with_moved(source, base)
    if source.adapter is not None and not merged:
        return as_adapter(source)
    if CONFIG not in saved.recipe("merged")["documents"]:
        raise UsageError(f"{folder} is not of a transformers model. Load it from Python with engine.load().")
    return replace(source, config=_config(merged[CONFIG], folder))


def _from_adapter(name: str, folder: Path, base: ModelSource | None) -> ModelSource:
    weights = next((folder / file for file in hub.ADAPTER_FILES if (folder / file).is_file()), None)
    if weights is None:
        raise UsageError(f"The adapter {name} holds no weights ({hub.ADAPTER_FILES[0]}). Copy its folder again.")
    adapter = _read_json(folder / ADAPTER_CONFIG)
    source = ModelSource(name=name, config=None, weights=weights, generation=_generation(folder), adapter=adapter)
    return as_adapter(_with_moved(source, base))


def _with_moved(source: ModelSource, base: ModelSource | None) -> ModelSource:
    if base is None:
        return source
    name = {"base_model_name_or_path": base.from_hub or str(base.companion_folder)}
    return replace(source, moved_source=base.companion_folder, adapter=source.adapter and source.adapter | name)


def as_adapter(source: ModelSource) -> ModelSource:
    """Returns a source that has an adapter as that adapter, with `base` set to the model that it names."""
    if source.base is not None:
        return source
    assert source.adapter is not None and source.weights is not None
    name = source.adapter.get("base_model_name_or_path")
    try:
        if not name or not isinstance(name, str):
            raise UsageError("It names none.")
        if (base := _find(name, (), adapters=False)).weights is None:
            raise UsageError(f"{name} has no weights.")
    except UsageError as error:
        remedy = "add --lora-merge" if source.checkpoint else f"correct base_model_name_or_path in its {ADAPTER_CONFIG}"
        raise UsageError(
            f"The adapter of {source.name} needs its base model. {error} Name that with --base-model of train, eval or "
            f"verify, or {remedy}."
        ) from None
    source = replace(source, config=base.config, base=base, generation=source.generation or base.generation)
    return with_vocabulary(source, base.config.get_text_config().vocab_size + _rows_added_by_adapter(source, base))


def _rows_added_by_adapter(source: ModelSource, base: ModelSource) -> int:
    """peft stores resized embeddings in full, and says nothing of them in its config."""
    assert source.weights is not None
    model = empty_model(base)
    embedding = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is embedding)
    stored = open_files(source.weights, "adapter")
    names = [f"base_model.model.{path}{layer}.weight" for layer in ("", ".base_layer", ".token_adapter.base_layer")]
    return max((stored[name].shape[0] - len(embedding.weight) for name in names if name in stored), default=0)


def with_vocabulary(source: ModelSource, size: int) -> ModelSource:
    """Returns the source with at least `size` tokens."""
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    if size <= (old := text.vocab_size):
        return source
    for part in (config, text):
        for key in ("vocab_size", "vocab_size_per_layer_input"):
            if vars(part).get(key) == old:
                setattr(part, key, size)
    text.vocab_size = size
    return replace(source, config=config, added_rows=source.added_rows + size - old if source.weights else 0)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > 1 << 26:
            raise ValueError("it is over 64 MiB")
        if not isinstance(values := json.loads(file.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        kind = file.name if file.name in (GENERATION, ADAPTER_CONFIG) else CONFIG
        raise UsageError(f"{file} is not a model's {kind}: {first_line(error)}. {MODEL_FORMS}") from None
    return values


def _config(values: dict[str, Any], file: Path) -> Any:
    from transformers import CONFIG_MAPPING

    if not isinstance(kind := values.get("model_type"), str):
        raise UsageError(f'{file} has no "model_type". Add one, such as "model_type": "llama".')
    if kind not in CONFIG_MAPPING:
        raise UsageError(
            f"{file} has the model_type {kind!r}, which this version of transformers doesn't know. Check it, or "
            "upgrade transformers. Code that comes with a model is never run."
        )
    try:
        # Whether the weights are quantised is judged by their tensors.
        config = parse_config(CONFIG_MAPPING[kind], without_quantisation(values))
    except Exception as error:
        raise UsageError(f"{file} is not a valid {kind} config: {first_line(error)}.") from None
    if _auto_class(config) is None:
        raise UsageError(
            f"{file} describes a {kind} model, which is not a causal language model. "
            "Train it from Python with gradloom.parallelize and your own loss."
        )
    return config


def _auto_class(config: Any) -> Any:
    """Returns the auto class that builds a causal language model with all its towers, or None for any other model."""
    import transformers
    from transformers.models.auto import modeling_auto

    kind = config.model_type
    text = getattr(config, "text_config", None)
    is_encoder_decoder = any(getattr(part, "is_encoder_decoder", False) for part in (config, text))
    if kind in families.NOT_CAUSAL_ON_TEXT or is_encoder_decoder:
        return None
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        return None
    if text is not None or kind in families.LISTED_AS_MULTIMODAL:
        if kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return transformers.AutoModelForImageTextToText
        if kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
            return transformers.AutoModelForMultimodalLM
    # BERT has a language-model head too, but its attention would see the token that it is asked to predict.
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        return None
    return transformers.AutoModelForCausalLM if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def tokenizer_of(source: ModelSource) -> str:
    """Returns the name of the source's tokenizer, for `load_tokenizer`. An adapter without one has its base's."""
    if (folder := source.companion_folder) is None:
        return source.name
    if source.base and not any(folder.glob("tokenizer*")):
        return tokenizer_of(source.base)
    return source.from_hub or str(folder)


def load_tokenizer(name: str) -> Any:
    """Loads the tokenizer of a hub model, a folder, a checkpoint, a run or a tokenizer.json."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = Path(name).expanduser()
    remedy = "--tokenizer takes a hub name, a folder with a tokenizer.json, or `bytes`."
    if not os.path.exists(path) and looks_like_a_path(name):
        raise UsageError(f"The tokenizer {name} does not exist. {remedy}")
    if path.is_dir() and not any(path.glob("tokenizer*.json")):
        path = _model_folder(path)
        path = path / TOKENIZER_FOLDER if (path / RECIPE_FILE).is_file() else path
    try:
        if path.is_file() and not path.with_name("tokenizer_config.json").exists():
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
        else:
            place: str | Path = name
            if path.is_file():
                place = path.parent
            elif os.path.isdir(Path(name).expanduser()):
                place = path
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"Can't load a tokenizer from {name} ({first_line(error)}). {remedy}") from None
    # Given only a config.json, transformers returns a tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{name} holds no tokenizer. {remedy}")
    return tokenizer


def position_limit(source: ModelSource) -> int:
    """Returns the longest sequence that the model takes."""
    limit = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else sys.maxsize


def model_config(source: ModelSource, *, dropout: bool = True) -> Any:
    """Returns a copy of the source's config, for one model to own."""
    config = copy.deepcopy(source.config)
    if not dropout:
        for part in (config, config.get_text_config()):
            for key in dropout_rates(part):
                setattr(part, key, 0.0)
    return config


def dropout_rates(config: Any) -> dict[str, float]:
    words = ("dropout", "pdrop", "layerdrop", "jitter")
    return {key: rate for key, rate in vars(config).items() if isinstance(rate, float) and any(w in key for w in words)}


def _model_class(source: ModelSource) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM if source.build.causal_lm_class else _auto_class(source.config)


def empty_model(source: ModelSource, *, dropout: bool = True, device: str = "meta") -> Any:
    """Builds the source's architecture in fp32: without memory on the meta device, else with random weights."""
    try:
        with torch.device(device):
            config = model_config(source, dropout=dropout)
            model = _model_class(source).from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"Can't build the model that {source.name} describes: {first_line(error)}.") from error
    return _prepare_for_training(model, source)


def pretrained_model(source: ModelSource, *, dropout: bool = True) -> Any:
    """Has transformers itself load the model, in fp32 on the CPU. `assemble(on_cpu=True)` takes any source."""
    if source.weights is None:
        return empty_model(source, dropout=dropout, device="cpu")
    if source.checkpoint or source.base:
        raise UsageError(
            f"transformers can't load {source.name} by itself. Export the full model, and name the export."
        )
    with quiet_transformers():
        config = model_config(source, dropout=dropout)
        model = _model_class(source).from_pretrained(source.weights.parent, config=config, dtype=torch.float32)
    return _prepare_for_training(model, source)


def _prepare_for_training(model: Any, source: ModelSource) -> Any:
    from transformers import GenerationConfig

    if source.generation is not None:
        model.generation_config = GenerationConfig.from_dict(copy.deepcopy(source.generation))
        if source.base and source.generation != source.base.generation:
            keep_stop_tokens(model)
    if source.build.towers:
        annotate(model, towers=[module for name, module in model.named_modules() if name in source.build.towers])
    frozen = [] if source.build.train_towers else towers(model)
    for name, param in model.named_parameters():
        if any(within(name, tower) for tower in frozen):
            param.requires_grad_(False)
    return model.train()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Holds back transformers' advice and progress bars, which every rank would repeat."""
    from transformers.utils import logging as their_logging

    level = their_logging.get_verbosity()
    bars = their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity(logging.ERROR)
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        their_logging.set_verbosity(level)
        if bars:
            their_logging.enable_progress_bar()

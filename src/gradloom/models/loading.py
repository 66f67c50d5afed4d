"""Finds a Hugging Face language model and builds it without its weights."""

import copy
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gradloom.core.errors import UsageError

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_GENERATION_FILE = "generation_config.json"
_MODEL_FORMS = "--model takes a hub name such as HuggingFaceTB/SmolLM2-135M, a folder, or a config.json."


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model's config, and where its weights are on this machine."""

    name: str
    config: Any
    weights: Path | None = None
    """A weights file or an index of them. None means random weights."""


def find_model(name: str, *, side_files: Sequence[str] = ()) -> ModelSource:
    """Reads a hub name, a folder or a config.json. Weights and any `side_files` are downloaded, but not loaded."""
    path = Path(name).expanduser()
    if os.path.isfile(path):
        return ModelSource(name=name, config=_read_config(path))
    if os.path.isdir(path):
        return _from_folder(name, path)
    if _looks_like_a_path(name):
        raise UsageError(f"The model {name} does not exist. {_MODEL_FORMS}")
    return _from_hub(name, side_files)


def _looks_like_a_path(name: str) -> bool:
    run_folder = name.endswith("/model") and os.path.isdir(name.removesuffix("/model"))
    return name.startswith((".", "/", "~")) or name.endswith((".json", "/")) or name.count("/") > 1 or run_folder


def _from_folder(name: str, folder: Path) -> ModelSource:
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            hint = "It is a LoRA adapter: name its base model, or a model written with --lora-merge."
        elif (folder / "model" / "config.json").is_file():
            hint = f"Did you mean {folder / 'model'}?"
        else:
            hint = _MODEL_FORMS
        raise UsageError(f"The folder {name} holds no config.json. {hint}")
    config = _read_config(folder / "config.json")
    for file in _WEIGHT_FILES:
        if (folder / file).is_file():
            return ModelSource(name=name, config=config, weights=folder.absolute() / file)
    raise UsageError(
        f"The folder {name} holds no weights ({_WEIGHT_FILES[0]} or its index). "
        f"To start from random weights, pass --model {folder / 'config.json'}."
    )


def _from_hub(name: str, side_files: Sequence[str]) -> ModelSource:
    from huggingface_hub import hf_hub_download

    try:
        config_file = Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        raise UsageError(
            f"Can't find the model {name}: there is no such file or folder, and the hub did not give its config.json "
            f"({first_line(error)}). Check the name, the network and, for a gated model, `hf auth login`."
        ) from None
    config = _read_config(config_file)
    snapshot = config_file.parent
    # What is here already comes first, so that a machine without a network asks for nothing more.
    for file in sorted(_WEIGHT_FILES, key=lambda file: not (snapshot / file).exists()):
        if _download(name, snapshot, file):
            for other in (*shard_names(snapshot / file), _GENERATION_FILE, *side_files):
                _download(name, snapshot, other)
            return ModelSource(name=name, config=config, weights=snapshot / file)
    raise UsageError(f"The hub model {name} has no PyTorch weights ({_WEIGHT_FILES[0]} or its index).")


def _download(name: str, snapshot: Path, file: str) -> bool:
    """Fetches a file of the snapshot's own commit. False if the model has none of that name."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        hf_hub_download(name, file, revision=snapshot.name)
    except RemoteEntryNotFoundError:
        return False
    except Exception as error:
        if file == _GENERATION_FILE:
            return False
        raise UsageError(
            f"Can't download {file} of {name} ({first_line(error)}). Check the network and the disk."
        ) from None
    return True


def shard_names(weights: Path) -> list[str]:
    """The files that an index lists; none for a single weights file."""
    if weights.suffix != ".json":
        return []
    try:
        return sorted(set(json.loads(weights.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{weights} is not an index with a weight_map ({error!r}).") from None


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300].rstrip(".") or type(error).__name__


def _read_config(file: Path) -> Any:
    from transformers import CONFIG_MAPPING

    try:
        if file.stat().st_size > 1 << 26:
            raise ValueError("it is over 64 MiB")
        values = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not a model's config.json: {first_line(error)}. {_MODEL_FORMS}") from None
    kind = values.get("model_type") if isinstance(values, dict) else None
    if not isinstance(kind, str):
        raise UsageError(f'{file} has no "model_type". Add one, such as "model_type": "llama".')
    if kind not in CONFIG_MAPPING:
        raise UsageError(
            f"{file} has the model_type {kind!r}, which this version of transformers doesn't know. Check it, or "
            "upgrade transformers. Code that comes with a model is never run."
        )
    if values.get("quantization_config"):
        raise UsageError(f"{file} describes a quantised model, which can't be trained. Use its unquantised original.")
    try:
        config = CONFIG_MAPPING[kind].from_dict(values)
    except Exception as error:
        raise UsageError(f"{file} is not a valid {kind} config: {first_line(error)}.") from None
    _check_causal(config, file)
    return config


def _check_causal(config: Any, file: Path) -> None:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    kind = config.model_type
    # BERT has a language-model head too, but its attention would see the token that it is asked to predict.
    sees_ahead = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or sees_ahead or getattr(config, "is_encoder_decoder", False):
        raise UsageError(
            f"{file} describes a {kind} model, which is not a causal language model. "
            "Train it from Python with gradloom.parallelize and your own loss."
        )


def load_tokenizer(name: str) -> Any:
    """The tokenizer of a hub model, a folder or a tokenizer.json."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = Path(name).expanduser()
    remedy = "--tokenizer takes a hub name, a folder with a tokenizer.json, or `bytes`."
    if not os.path.exists(path) and _looks_like_a_path(name):
        raise UsageError(f"The tokenizer {name} does not exist. {remedy}")
    try:
        if path.is_file() and not path.with_name("tokenizer_config.json").exists():
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
        else:
            place = path.parent if path.is_file() else path if path.is_dir() else name
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"Can't load a tokenizer from {name} ({first_line(error)}). {remedy}") from None
    # Given only a config.json, transformers returns a tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{name} holds no tokenizer. {remedy}")
    return tokenizer


def position_limit(source: ModelSource) -> int:
    """The longest sequence that the model takes."""
    limit = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else sys.maxsize


def model_config(source: ModelSource, *, dropout: bool = True) -> Any:
    """A copy of the source's config, for one model to own."""
    config = copy.deepcopy(source.config)
    if not dropout:
        for part in (config, config.get_text_config()):
            for key, value in list(vars(part).items()):
                if isinstance(value, float) and any(
                    word in key for word in ("dropout", "pdrop", "layerdrop", "jitter")
                ):
                    setattr(part, key, 0.0)
    return config


def empty_model(source: ModelSource, *, dropout: bool = True, device: str = "meta") -> Any:
    """The source's architecture in fp32: without memory on the meta device, else with random weights."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    try:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(
                model_config(source, dropout=dropout), dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:
        raise UsageError(f"Can't build the model that {source.name} describes: {first_line(error)}.") from error
    if source.weights is not None and source.weights.with_name(_GENERATION_FILE).is_file():
        model.generation_config = GenerationConfig.from_pretrained(source.weights.parent)
    return model.train()


def whole_model(source: ModelSource, *, dropout: bool = True) -> Any:
    """The model in fp32 on the CPU, loaded by transformers itself."""
    from transformers import AutoModelForCausalLM

    if source.weights is None:
        return empty_model(source, dropout=dropout, device="cpu")
    with quiet_transformers():
        config = model_config(source, dropout=dropout)
        model = AutoModelForCausalLM.from_pretrained(source.weights.parent, config=config, dtype=torch.float32)
    return model.train()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Holds back transformers' advice and progress bars, which every rank would repeat."""
    from transformers.utils import logging as their_logging

    level, bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity(logging.ERROR)
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        their_logging.set_verbosity(level)
        if bars:
            their_logging.enable_progress_bar()

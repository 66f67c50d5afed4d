"""Works out the files that peft's `save_pretrained` would write, for a model whose weights are sharded."""

import copy
import json
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from gradloom.core.errors import UsageError
from gradloom.model.adapters import base_model
from gradloom.model.copies import meta_copy

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True, kw_only=True)
class AdapterFiles:
    """The weights file and the config of one adapter."""

    folder: str
    """Empty, or a subfolder's name and a slash."""
    sources: dict[str, str]
    """The model's name for each tensor of the file."""
    config: dict[str, Any]


def adapters_of(model: Any, names: list[str], resized: bool) -> list[AdapterFiles]:
    """Returns the files of each of the model's adapters.

    `names` are those of the model's tensors, and `resized` says that its vocabulary is not its base model's.
    Of several adapters, each but the one called "default" has a subfolder, as with peft.
    """
    skeleton: Any = meta_copy(model)  # peft asks modules for their state dicts, of which it needs only the names.
    adapters = []
    for adapter, config in model.peft_config.items():
        folder = f"{adapter}/" if adapter != "default" and len(model.peft_config) > 1 else ""
        sources = _sources(skeleton, adapter, names, resized)
        adapters.append(AdapterFiles(folder=folder, sources=sources, config=_document(model, config)))
    return adapters


def saved_by_peft(model: Any) -> set[int] | None:
    """Returns the ids of the parameters that a peft model's `save_pretrained` may write. None means any of them."""
    if not type(model).save_pretrained.__module__.startswith("peft."):
        return None
    params = dict(model.named_parameters(remove_duplicate=False))
    try:
        adapters = adapters_of(model, list(meta_copy(model).state_dict()), resized=True)
    except UsageError:  # peft computes what this method saves.
        return None
    return {id(params[name]) for adapter in adapters for name in adapter.sources.values() if name in params}


def _sources(skeleton: Any, adapter: str, names: list[str], resized: bool) -> dict[str, str]:
    """Returns the model's name for each tensor that peft saves, by its name in the file.

    peft is given a state dict of empty placeholders. Which of them come back, and under which names, is the answer.
    """
    from peft import get_peft_model_state_dict

    config = skeleton.peft_config[adapter]
    if config.is_prompt_learning:
        own = [name for name in names if name.startswith(f"prompt_encoder.{adapter}.")]
        if own != [f"prompt_encoder.{adapter}.embedding.weight"]:
            raise _computed(config)
        return {"prompt_embeddings": own[0]}
    # Given a base model's name, peft would ask the hub for its vocabulary at every save.
    config = copy.copy(config)
    skeleton.peft_config[adapter] = config
    config.base_model_name_or_path = None
    tensors = {name: torch.empty(0, device="meta") for name in names}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*save_embedding_layers.*")
        chosen = get_peft_model_state_dict(skeleton, dict(tensors), adapter, save_embedding_layers=resized or "auto")
    known = {id(tensor): name for name, tensor in tensors.items()}
    if not all(id(tensor) in known for tensor in chosen.values()):
        raise _computed(config)
    prefix = _PEFT_PREFIX if base_model(skeleton) is skeleton else ""
    return {prefix + name: known[id(tensor)] for name, tensor in chosen.items()}


def _document(model: Any, config: Any) -> dict[str, Any]:
    base = base_model(model)
    document = json.loads(json.dumps(config.to_dict(), default=sorted)) | {"inference_mode": True}
    document["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    if config.task_type is None and base is not model:
        document["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return document


def _computed(config: Any) -> UsageError:
    return UsageError(
        f"peft computes what it saves of this {config.peft_type.value} adapter, so it can't be exported in parts. "
        "On all ranks, call model.save_pretrained(folder, is_main_process=engine.rank == 0) inside "
        "`with engine.gathered():`."
    )

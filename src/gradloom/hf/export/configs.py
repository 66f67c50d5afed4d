"""An export's config.json and generation_config.json."""

import json
from collections.abc import Mapping
from typing import Any

from gradloom.checkpoint.export.documents import has_own_stop_tokens
from gradloom.hf.source import Source, is_text_part, without_quantisation

CONFIG = "config.json"
GENERATION = "generation_config.json"


def parse_config(cls: Any, document: Mapping[str, Any]) -> Any:
    """Returns a config of class `cls`. JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""

    def decoded(item: dict[str, Any]) -> Any:
        return float(item["__float__"]) if item.keys() == {"__float__"} else item

    return cls.from_dict(json.loads(json.dumps(document), object_hook=decoded))


def adapter_documents(model: Any) -> dict[str, Any]:
    """Returns an adapter's generation config, which it has only if its stop tokens differ from its base model's."""
    return _generation(model) if has_own_stop_tokens(model) else {}


def model_documents(model: Any, source: Source | None, *, untied: bool) -> dict[str, Any]:
    """Returns the JSON files by name. `untied` says that the export has two values for weights that the config ties."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    if source and source.keeps_names and is_text_part(model, source.config):
        # The export has the towers too, so it keeps the multimodal config around the trained text config.
        top_level_only = ("architectures", "transformers_version")
        text = source.config["text_config"] | {key: item for key, item in config.items() if key not in top_level_only}
        config = source.config | {"text_config": text}
        if "vocab_size" in config and config["vocab_size"] == source.config["text_config"].get("vocab_size"):
            config["vocab_size"] = text["vocab_size"]
    config = _updated(without_quantisation(config), source.restored if source else {})
    if untied:
        for part in (config, config.get("text_config")):
            if isinstance(part, dict):
                part["tie_word_embeddings"] = False
    return {CONFIG: config} | _generation(model)


def _generation(model: Any) -> dict[str, Any]:
    if not (generation := getattr(model, "generation_config", None)):
        return {}
    return {GENERATION: {k: v for k, v in json.loads(generation.to_json_string()).items() if k != "compile_config"}}


def _updated(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` with the nested `changes` applied to the keys that it already has."""
    return values | {
        key: _updated(values[key], change) if isinstance(change, Mapping) else change
        for key, change in changes.items()
        if key in values
    }

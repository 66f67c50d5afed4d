"""Telling a local path from a name on the hub. This imports no torch, so a mistyped path is reported at once."""

import os

from gradloom.core.errors import UsageError

MODEL_FORMS = (
    "--model takes a hub name such as HuggingFaceTB/SmolLM2-135M, the folder of a model, an adapter, a checkpoint or "
    "a run, or a config.json."
)


def looks_like_a_path(name: str) -> bool:
    run_folder = name.endswith("/model") and os.path.isdir(name.removesuffix("/model"))
    return name.startswith((".", "/", "~")) or name.endswith((".json", "/")) or name.count("/") > 1 or run_folder


def check_model_path(name: str | None) -> None:
    """Raise if `name` can only be a path, and nothing is there."""
    if name is not None and looks_like_a_path(name) and not os.path.exists(os.path.expanduser(name)):
        raise UsageError(f"The model {name} does not exist. {MODEL_FORMS}")

"""Fetching a model's or an adapter's files from the Hugging Face hub into its cache."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gradloom.core.errors import UsageError, first_line
from gradloom.hf import companions
from gradloom.hf.adapters.saving import ADAPTER_CONFIG, ADAPTER_FILE
from gradloom.hf.export.configs import CONFIG, GENERATION
from gradloom.hf.lazy import WEIGHT_FILES, read_index

ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin")


def fetch_config(name: str) -> Path:
    """Returns the repository's config.json, or else its adapter_config.json."""
    try:
        snapshot = _download(name, None, [])
    except UsageError as error:
        raise UsageError(f"Can't find the model {name}: there is no such file or folder. {error}") from None
    for file in (CONFIG, ADAPTER_CONFIG):
        if (snapshot / file).exists():
            return snapshot / file
    raise UsageError(f"The hub model {name} has no {CONFIG}, so it is not a transformers model.")


def fetch_weights(name: str, snapshot: Path, side_files: Sequence[str]) -> None:
    """Puts the weights, and those of the `side_files` that the model has, in the snapshot of the model's config."""

    def fetch(files: Sequence[str]) -> bool:
        """Returns whether the model has all these files."""
        if not all((snapshot / file).exists() for file in files):
            _download(name, snapshot.name, files)
        return all((snapshot / file).exists() for file in files)

    kinds = [*WEIGHT_FILES] if (snapshot / CONFIG).exists() else []
    if (snapshot / ADAPTER_CONFIG).exists():
        kinds += ADAPTER_FILES
    # What is here already comes first, so that a machine without a network asks for nothing more.
    ordered = sorted(kinds, key=lambda file: not (snapshot / file).exists())
    if (weights := next((file for file in ordered if fetch([file])), None)) is None:
        raise UsageError(f"The hub model {name} has no PyTorch weights ({kinds[0]}), or the hub can't be reached.")
    shards = sorted(set(read_index(snapshot / weights).values())) if weights.endswith(".json") else []
    fetch([*shards, *side_files])


def fetch_companions(name: str, snapshot: Path) -> None:
    with suppress(UsageError):  # Without a network, those in the cache must do.
        _download(name, snapshot.name, [GENERATION, *companions.PATTERNS])


def _download(name: str, commit: str | None, patterns: Sequence[str]) -> Path:
    """Fetches the configs and the files that match, and returns their folder. Offline, that is what the cache has."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=[CONFIG, ADAPTER_CONFIG, *patterns]))
    except Exception as error:
        raise UsageError(
            f"The hub did not give the files of {name} ({first_line(error)}). Check the name, the network, the disk "
            "and, for a gated model, `hf auth login`."
        ) from None

"""Fetching a model's or an adapter's files from the Hugging Face hub into its cache."""

from collections.abc import Sequence
from pathlib import Path

from gradloom.core.errors import UsageError, first_line
from gradloom.hf import companions
from gradloom.hf.adapters.saving import ADAPTER_CONFIG, ADAPTER_FILE
from gradloom.hf.export.configs import CONFIG, GENERATION
from gradloom.hf.lazy import WEIGHT_FILES, read_index

ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin")


def fetch_config(name: str) -> Path:
    """The repository's config.json, or else its adapter_config.json."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        try:
            is_adapter = isinstance(try_to_load_from_cache(name, ADAPTER_CONFIG), str)
            return Path(hf_hub_download(name, ADAPTER_CONFIG if is_adapter else CONFIG))
        except Exception as error:
            if not _is_missing(error):
                raise
            return Path(hf_hub_download(name, ADAPTER_CONFIG))
    except Exception as error:
        raise UsageError(
            f"Can't find the model {name}: there is no such file or folder, and the hub did not give its config.json "
            f"({first_line(error)}). Check the name, the network and, for a gated model, `hf auth login`."
        ) from None


def fetch_weights(name: str, config_file: Path, side_files: Sequence[str]) -> None:
    """Puts the weights, any `side_files` and the files that an export keeps beside `config_file`."""
    snapshot = config_file.parent
    kinds = WEIGHT_FILES if config_file.name == CONFIG else ADAPTER_FILES
    # What is here already comes first, so that a machine without a network asks for nothing more.
    ordered = sorted(kinds, key=lambda file: not (snapshot / file).exists())
    if (weights := next((file for file in ordered if _download(name, snapshot, file)), None)) is None:
        raise UsageError(f"The hub model {name} has no PyTorch weights ({kinds[0]} or its index).")
    shards = sorted(set(read_index(snapshot / weights).values())) if weights.endswith(".json") else []
    for file in (*shards, *side_files):
        _download(name, snapshot, file)
    try:
        for file in (GENERATION, *companions.NAMES):
            _download(name, snapshot, file)
    except UsageError:  # Without a network, those in the cache must do.
        return


def _download(name: str, snapshot: Path, file: str) -> bool:
    """Fetches a file of the snapshot's own commit. False if the model has none of that name."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(name, file, revision=snapshot.name)) is not None:
        return isinstance(cached, str)
    try:
        hf_hub_download(name, file, revision=snapshot.name)
    except Exception as error:
        if _is_missing(error):
            return False
        raise UsageError(
            f"Can't download {file} of {name} ({first_line(error)}). Check the network and the disk."
        ) from None
    return True


def _is_missing(error: BaseException) -> bool:
    """Whether the answer was 404. A mirror's reaches us as the cause of an error about the connection."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)

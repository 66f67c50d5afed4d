"""The tensors in a model's files, of whatever kind those are, read lazily and under their stored names."""

from collections.abc import Mapping
from pathlib import Path

from gradloom.checkpoint.folders import RECIPE_FILE
from gradloom.hf.adapters.saving import ADAPTER_FILE
from gradloom.hf.export.saved import SavedModel
from gradloom.hf.lazy import SourceTensor, open_weights


def open_files(weights: Path, kind: str = "merged") -> Mapping[str, SourceTensor]:
    """`weights` is a weights file, an index, or a checkpoint's export.json, which stands for this `kind` of export."""
    if weights.name == RECIPE_FILE:
        return SavedModel(weights.parent).tensors(kind, ADAPTER_FILE if kind == "adapter" else None)
    return open_weights(weights)

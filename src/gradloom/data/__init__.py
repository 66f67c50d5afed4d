"""From files to batches: find, read, tokenise once into a cache, then serve any sample by its number.

`pipeline.prepare` runs the stages: `sources` lists files, `readers` and `records` turn them into documents, `build`
tokenises those into the `cache`, `samples` cuts or packs tokens into samples, and `order` shuffles and blends them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradloom.data.config import DataConfig as DataConfig
    from gradloom.data.dataset import Dataset as Dataset
    from gradloom.data.encode import byte_tokenizer as byte_tokenizer
    from gradloom.data.fingerprint import fingerprint_changes as fingerprint_changes
    from gradloom.data.pipeline import prepare as prepare
    from gradloom.data.preview import preview_samples as preview_samples
    from gradloom.data.processor import Processor as Processor

# Imported on first use, so that the command line can read `config` without waiting for numpy.
_EXPORTS = {
    "DataConfig": "config",
    "Dataset": "dataset",
    "Processor": "processor",
    "byte_tokenizer": "encode",
    "fingerprint_changes": "fingerprint",
    "prepare": "pipeline",
    "preview_samples": "preview",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'gradloom.data' has no attribute {name!r}")
    return getattr(import_module(f"gradloom.data.{_EXPORTS[name]}"), name)

"""Distributed training for unmodified PyTorch models, with gradients you can check."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradloom.core.config import Layout as Layout
    from gradloom.core.config import Overlap as Overlap

__version__ = "0.1.0"

# Imported on first use, so that `gradloom --help` does not wait for torch.
_EXPORTS = {
    "Layout": "core.config",
    "Overlap": "core.config",
    "GradloomError": "core.errors",
    "RankError": "core.errors",
    "UsageError": "core.errors",
    "gradient_sink": "grads.sink",
    "Engine": "engine.engine",
    "StepResult": "engine.totals",
    "DamagedCheckpoint": "checkpoint.manifest",
    "backward": "engine.engine",
    "parallelize": "engine.build",
    "causal_lm_loss": "models.loss",
    "add_mtp": "models.mtp",
    "capture": "audit.capture",
    "diff": "audit.diff",
    "load_gradients": "audit.load",
    "verify": "audit.verify",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'gradloom' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gradloom.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

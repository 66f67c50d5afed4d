"""Distributed training for unmodified PyTorch models, with gradients you can check."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradloom.audit.capture.capture import capture as capture
    from gradloom.audit.diff import diff as diff
    from gradloom.audit.dump.load import load_gradients as load_gradients
    from gradloom.audit.verify.verify import verify as verify
    from gradloom.checkpoint.folders import list_checkpoints as list_checkpoints
    from gradloom.checkpoint.reader import read_extra as read_extra
    from gradloom.checkpoint.reader import verify_checkpoint as verify_checkpoint
    from gradloom.core.config import Layout as Layout
    from gradloom.core.config import Overlap as Overlap
    from gradloom.core.errors import DamagedCheckpoint as DamagedCheckpoint
    from gradloom.core.errors import GradloomError as GradloomError
    from gradloom.core.errors import RankError as RankError
    from gradloom.core.errors import UsageError as UsageError
    from gradloom.engine.build import parallelize as parallelize
    from gradloom.engine.engine import Engine as Engine
    from gradloom.engine.engine import backward as backward
    from gradloom.engine.inspection import inspect as inspect
    from gradloom.engine.totals import StepResult as StepResult
    from gradloom.grads.ledger import gradient_sink as gradient_sink
    from gradloom.hf.trainer.subclass import parallel_trainer as parallel_trainer
    from gradloom.loss.causal_lm import causal_lm_loss as causal_lm_loss
    from gradloom.loss.logprobs import token_logprobs as token_logprobs
    from gradloom.loss.mtp import add_mtp as add_mtp
    from gradloom.loss.stored_mtp import load_mtp as load_mtp
    from gradloom.model.roles import annotate as annotate
    from gradloom.optim.matrices.groups import matrix_groups as matrix_groups
    from gradloom.optim.matrices.rule import MatrixOptimizer as MatrixOptimizer

__version__ = "0.2.0"

# Imported on first use, so that `gradloom --help` does not wait for torch.
_EXPORTS = {
    "Layout": "core.config",
    "Overlap": "core.config",
    "GradloomError": "core.errors",
    "RankError": "core.errors",
    "UsageError": "core.errors",
    "gradient_sink": "grads.ledger",
    "Engine": "engine.engine",
    "StepResult": "engine.totals",
    "DamagedCheckpoint": "core.errors",
    "list_checkpoints": "checkpoint.folders",
    "read_extra": "checkpoint.reader",
    "verify_checkpoint": "checkpoint.reader",
    "backward": "engine.engine",
    "inspect": "engine.inspection",
    "annotate": "model.roles",
    "parallelize": "engine.build",
    "causal_lm_loss": "loss.causal_lm",
    "token_logprobs": "loss.logprobs",
    "parallel_trainer": "hf.trainer.subclass",
    "add_mtp": "loss.mtp",
    "load_mtp": "loss.stored_mtp",
    "matrix_groups": "optim.matrices.groups",
    "MatrixOptimizer": "optim.matrices.rule",
    "capture": "audit.capture.capture",
    "diff": "audit.diff",
    "load_gradients": "audit.dump.load",
    "verify": "audit.verify.verify",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'gradloom' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gradloom.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""Which of a run's models is the newest: its export, or its last checkpoint."""

from pathlib import Path

import torch

from gradloom.checkpoint.folders import list_checkpoints, newest_checkpoint
from gradloom.core.errors import UsageError
from gradloom.hf.adapters.saving import ADAPTER_FILE
from gradloom.hf.export.saved import SavedModel
from gradloom.hf.lazy import WEIGHT_FILES, open_weights, read_in_parts


def check_export_is_not_newer(run: Path) -> None:
    """Raises if the folder has checkpoints and a `model` folder that is the export of none of them.

    An export records no step, and files' times don't survive copying, so this compares the weights.
    """
    export, newest = run / "model", newest_checkpoint(run)
    if newest is None or newest == run or not any((export / name).is_file() for name in (*WEIGHT_FILES, ADAPTER_FILE)):
        return
    if not any(_is_export_of(export, checkpoint) for checkpoint in reversed(list_checkpoints(newest.parent))):
        raise UsageError(
            f"The model in {export} is not that of the checkpoint {newest}, and either may be the later one. "
            "Name the one that you want, in place of the run's folder."
        )


def _is_export_of(export: Path, checkpoint: Path) -> bool:
    saved, is_adapter = SavedModel(checkpoint), (export / ADAPTER_FILE).is_file()
    kind = "adapter" if is_adapter else "merged"
    if not saved.documents(kind):
        return False
    exported = open_weights(export / ADAPTER_FILE if is_adapter else export)
    trained = saved.tensors(kind, ADAPTER_FILE if is_adapter else None)
    # Merging an adapter takes a GEMM, whose last bit depends on the machine.
    merges = any(output["updates"] for output in saved.recipe(kind)["outputs"])
    for name, stored in exported.items():
        if name not in trained or trained[name].shape != stored.shape:
            return False
        for ours, theirs in zip(read_in_parts(trained[name]), read_in_parts(stored), strict=True):
            slack = 0.0
            if merges and theirs.is_floating_point() and theirs.numel():
                slack = torch.finfo(theirs.dtype).eps * float(theirs.abs().max())
            if not torch.allclose(ours.to(theirs.dtype), theirs, rtol=0, atol=slack, equal_nan=True):
                return False
    return True

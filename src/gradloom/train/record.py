"""Reading what a checkpoint records of its run. `gradloom.train.resume` writes that record."""

from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from gradloom.checkpoint.folders import list_checkpoints, local_folder, newest_checkpoint
from gradloom.checkpoint.reader import read_extra
from gradloom.core.errors import DamagedCheckpoint, UsageError
from gradloom.hf.export.saved import SavedModel
from gradloom.hf.loading import Build
from gradloom.model.families import FORMER_TOWERS
from gradloom.train.config import OptimizerOptions
from gradloom.train.folder import RunFolder

FORMAT = 1
SHAPING = (
    "mtp_num_layers",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "freeze",
    "optimizer",
    "quantize",
    "mtp_head",
    "train_towers",
)
"""The settings that decide which tensors a checkpoint holds."""
STEERING = (
    "steps",
    "global_batch_size",
    "loss",
    "beta",
    "dtype",
    "fp8",
    "dropout",
    "lora_dropout",
    "mtp_loss_scaling_factor",
    "balance",
    "balance_rate",
    "image_settings",
    *(field.name for field in fields(OptimizerOptions)),
)
"""The settings that change a run's result, but may change when it resumes."""
_TEXT_MARKS = ("bos_token_id", "eos_token_id")


def run_record(checkpoint: Path, extra: Any) -> dict[str, Any]:
    """A checkpoint's record in the current form, whichever release wrote it. Nothing else upgrades one."""
    if not isinstance(extra, dict) or "gradloom_train" not in extra:
        raise UsageError(
            f"{checkpoint} was not written by `gradloom train`, so it can't be resumed. Name another --out, and to "
            "start from its weights, pass it as --model."
        )
    if (version := extra["gradloom_train"]) != FORMAT:
        raise UsageError(f"{checkpoint} has run format {version}, and this gradloom reads {FORMAT}. Upgrade gradloom.")
    record: dict[str, Any] = {"decays_by_shape": True, "has_tokenizer": True} | extra
    record["settings"] = {"freeze": [], "optimizer": "adamw", "fp8": "none", "quantize": None}
    record["settings"] |= {"loss": "lm", "beta": 0.1, "train_towers": False} | extra["settings"]
    if "has_tokenizer" not in extra and extra["weights"] is None:
        # These were the byte tokenizer's even where the data had other tokens, and they don't affect training.
        record["model"] = {key: value for key, value in extra["model"].items() if key not in _TEXT_MARKS}
    if "build" not in extra:
        record["build"] = asdict(unrecorded_build(checkpoint, extra["model"]["model_type"]))
    record["build"] = record["build"] | {"adapt_all_experts": extra.get("build", {}).get("adapt_all_experts", False)}
    return record


def unrecorded_build(checkpoint: Path, model_type: str) -> Build:
    """How a run built its model before runs recorded that.

    0.2.0 marked the runs that 0.1.0 had begun among its export recipes, and 0.1.0 marked nothing.
    """
    recipes = SavedModel(checkpoint).recipes
    if "version" not in recipes and recipes.get("legacy", True):
        return Build(causal_lm_class=True, train_towers=True, adapt_routers=True, grow_vocabulary=False)
    return Build(towers=FORMER_TOWERS.get(model_type, ()))


def earlier_run(out: str | None, continue_from: str | None) -> tuple[Path | None, dict[str, Any]]:
    """The newest intact checkpoint that a run goes on from, if there is one, and its record."""
    own_checkpoints = list_checkpoints(RunFolder(out).checkpoints) if out else []
    for path in reversed(own_checkpoints):
        with suppress(DamagedCheckpoint):
            return path, run_record(path, read_extra(path))
    if continue_from is None:
        return None, {}
    followed = newest_checkpoint(local_folder(continue_from, "--continue-from"))
    if followed is None:
        raise UsageError(f"--continue-from {continue_from} holds no checkpoint. Name a run's folder, or one.")
    return followed, run_record(followed, read_extra(followed))


def is_own(checkpoint: Path | None, out: str | None) -> bool:
    """Whether the checkpoint is in the folder `out`, and not that of an earlier phase."""
    return checkpoint is not None and out is not None and checkpoint.parent == RunFolder(out).checkpoints


def goes_on_in_place(out: str | None, continue_from: str | None) -> bool:
    """Whether --continue-from names the run's own folder, or a checkpoint in it."""
    if continue_from is None or out is None:
        return False
    named = Path(continue_from).expanduser().resolve()
    folder = RunFolder(out)
    return named == folder.path.resolve() or folder.checkpoints.resolve() in (named, named.parent)


def inherited_settings(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that --continue-from takes over from the earlier run, for those that are not `given`.

    The model, the tokenizer and the samples' length are not among them: `prepare_job` takes those from the record.
    """
    out = given.get("out")
    continue_from = given.get("continue_from")
    _, record = earlier_run(out, continue_from)
    # How to compute depends on the machine, as the layout does.
    left_out = {"dtype", "fp8"}
    if not goes_on_in_place(out, continue_from) or given.get("steps") or given.get("epochs"):
        left_out |= {"steps", "warmup_steps"}
    if given.get("loss", record["settings"]["loss"]) != record["settings"]["loss"]:
        left_out |= {"lr", "beta", "dropout", "global_batch_size"}  # What suits one loss doesn't suit the other.
    settings = record["settings"] | {"seed": record["data"]["seed"]}
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in settings.items()
        if name not in left_out
    }

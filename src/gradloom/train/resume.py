"""What a checkpoint records of its run, and going on from the newest whole one."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from gradloom.checkpoint.folders import list_checkpoints, set_aside
from gradloom.checkpoint.manifest import DamagedCheckpoint
from gradloom.checkpoint.reader import read_extra
from gradloom.core.errors import GradloomError, UsageError
from gradloom.data import fingerprint_changes
from gradloom.models.stored import weights_digest
from gradloom.train.config import OptimizerOptions, flag
from gradloom.train.folder import RunFolder
from gradloom.train.job import Job

FORMAT = 1
_SHAPING = ("mtp_num_layers", "lora_rank", "lora_alpha", "lora_targets")
_STEERING = (
    "steps",
    "global_batch_size",
    "dtype",
    "dropout",
    "lora_dropout",
    "mtp_loss_scaling_factor",
    *(field.name for field in fields(OptimizerOptions)),
)
_INCIDENTAL = ("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache")


@dataclass
class Position:
    """How far a run has come. The rate, the random state and the next samples all follow from it."""

    step: int = 0
    samples: int = 0
    skipped_in_a_row: int = 0


def identify(job: Job) -> dict[str, Any]:
    """What makes this run this run, by content: files may move, and the layout may change."""
    weights = job.source.weights
    identity = {
        "model": {key: value for key, value in job.source.config.to_dict().items() if key not in _INCIDENTAL},
        "weights": weights_digest(weights) if weights else None,
        "model_name": job.source.name,
        "data": job.data.fingerprint,
        "settings": {name: getattr(job.config, name) for name in (*_SHAPING, *_STEERING)},
    }
    identity["settings"]["lora_targets"] = sorted(job.config.lora_targets)
    return json.loads(json.dumps(identity, default=str))


def checkpoint_extra(identity: dict[str, Any], position: Position) -> dict[str, Any]:
    return {"gradloom_train": FORMAT, **asdict(position), **identity}


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The changes that make it another model or another stream of samples."""
    old, new = saved["model"], now["model"]
    # A key on one side only comes from another version of transformers.
    keys = ["model_type"] if old["model_type"] != new["model_type"] else sorted(old.keys() & new.keys())
    found = [f"the model's {key} was {old[key]!r} and is now {new[key]!r}" for key in keys if old[key] != new[key]]
    if saved["weights"] != now["weights"]:
        found.append(f"the starting weights were those of {_origin(saved)}, and those of {_origin(now)} differ")
    return found + _changed_settings(saved, now, _SHAPING) + fingerprint_changes(saved["data"], now["data"])


def _origin(identity: dict[str, Any]) -> str:
    return identity["model_name"] + ("" if identity["weights"] else " (random)")


def _changed_settings(saved: dict[str, Any], now: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    old, new = saved["settings"], now["settings"]
    return [
        f"{flag(name)} was {old[name]} and is now {new[name]}"
        for name in names
        if old.get(name, new[name]) != new[name]
    ]


def _check(path: Path, extra: Any, identity: dict[str, Any]) -> None:
    version = extra.get("gradloom_train") if isinstance(extra, dict) else None
    if version is None:
        raise UsageError(f"{path} was not written by `gradloom train`, so it can't be resumed. Name another --out.")
    if version != FORMAT:
        raise UsageError(f"{path} has run format {version}, and this gradloom reads {FORMAT}. Upgrade gradloom.")
    if found := differences(extra, identity):
        listed = "".join(f"\n  - {change.rstrip('.')}" for change in found)
        raise UsageError(
            f"{path} belongs to a run with another model or data set:{listed}\n"
            "Undo the change to resume, or name another --out to start a new run."
        )
    if extra["step"] > identity["settings"]["steps"]:
        raise UsageError(
            f"{path} is already past step {identity['settings']['steps']}, where this run would end. "
            "Ask for more --steps, or name another --out."
        )


def check_resumable(folder: RunFolder, identity: dict[str, Any]) -> None:
    """Refuses a changed model or data set without starting a rank. Damage is left for the ranks to find."""
    for path in reversed(list_checkpoints(folder.checkpoints)):
        try:
            extra = read_extra(path)
        except DamagedCheckpoint:
            continue
        _check(path, extra, identity)
        return


def resume(
    engine: Any, optimizer: Any, folder: RunFolder, identity: dict[str, Any], say: Callable[[str], None]
) -> Position:
    """Collective. Loads the newest whole checkpoint, if there is any."""
    mine = [path.name for path in list_checkpoints(folder.checkpoints)] if engine.rank == 0 else None
    names = engine.mesh.host.all_gather_object(mine, "the list of checkpoints")[0]
    settings = [{key: group[key] for key in ("betas", "eps", "weight_decay")} for group in optimizer.param_groups]
    damaged: list[Path] = []
    for path in (folder.checkpoints / name for name in reversed(names)):
        try:
            extra = engine.load(path, optimizer)
        except DamagedCheckpoint as error:
            if path.name == names[0]:
                raise GradloomError(
                    f"{error}\nNo older checkpoint is left to fall back on. Restore the file, or name another --out."
                ) from None
            say(f"{error}\nFalling back to the previous checkpoint.")
            damaged.append(path)
            continue
        _check(path, extra, identity)
        for group, ours in zip(optimizer.param_groups, settings, strict=True):
            group.update(ours)  # Loading brought back the saved ones, but the flags decide.
        for broken in damaged if engine.rank == 0 else ():
            say(f"The damaged checkpoint is now {set_aside(broken)}.")
        say(f"Resuming from {path}, after step {extra['step']}.")
        for change in _changed_settings(extra, identity, _STEERING):
            say(f"Note: {change}.")
        return Position(**{field.name: extra[field.name] for field in fields(Position)})
    return Position()

"""What a checkpoint records of its run, and going on from the newest intact one."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import gradloom
from gradloom.checkpoint.folders import list_checkpoints, newest_checkpoint, set_aside
from gradloom.core.errors import DamagedCheckpoint, GradloomError, UsageError, flag
from gradloom.data import fingerprint_changes
from gradloom.hf.stored import weights_checksum, weights_digest
from gradloom.train.build import Optimizers, as_stored
from gradloom.train.config import TrainConfig
from gradloom.train.folder import RunFolder
from gradloom.train.job import Job
from gradloom.train.record import FORMAT, SHAPING, STEERING, earlier_run, goes_on_in_place, is_own, run_record

_INCIDENTAL = ("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache")


@dataclass
class Position:
    """How far a run has come. The rate, the random state and the next samples all follow from it."""

    step: int = 0
    samples: int = 0
    skipped_in_a_row: int = 0
    recent_norms: tuple[float | None, ...] = ()
    """The gradient's norms in the last steps, with None where one was not finite."""
    reference: dict[str, Any] | None = None
    """For --loss dpo, the stored log-probabilities of its reference."""


def identify(job: Job) -> dict[str, Any]:
    """What makes this run this run, by content: files may move, and the layout may change."""
    weights = job.source.weights
    identity: dict[str, Any] = {
        "model": {key: value for key, value in job.source.config.to_dict().items() if key not in _INCIDENTAL},
        "weights": weights_digest(weights) if weights else None,
        "base_weights": weights_digest(base.weights) if (base := job.source.base) and base.weights else None,
        "weights_checksum": weights_checksum(job.source),
        "build": asdict(job.source.build),
        "model_name": job.source.name,
        "tokenizer_name": job.config.tokenizer,
        "has_tokenizer": job.tokenizer is not None,
        "decays_by_shape": job.decays_by_shape,
        "data": job.data.fingerprint,
        "settings": {name: getattr(job.config, name) for name in (*SHAPING, *STEERING)},
    }
    identity["settings"] |= {name: sorted(getattr(job.config, name)) for name in ("lora_targets", "freeze")}
    return json.loads(json.dumps(identity, default=str))


def checkpoint_extra(identity: dict[str, Any], position: Position) -> dict[str, Any]:
    return {"gradloom_train": FORMAT, **vars(position), **identity}


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The changes that make it another model."""
    old = saved["model"]
    new = now["model"]
    # A key on one side only comes from another version of transformers.
    keys = ["model_type"] if old["model_type"] != new["model_type"] else sorted(old.keys() & new.keys())
    changes = [f"the model's {key} was {old[key]!r} and is now {new[key]!r}" for key in keys if old[key] != new[key]]
    # Early records have only the digests, which sample the weights.
    keys = ["weights_checksum"] if "weights_checksum" in saved else ["weights", "base_weights"]
    if any(saved.get(key) != now[key] for key in keys):
        changes.append(f"the starting weights were those of {_origin(saved)}, and those of {_origin(now)} differ")
    return changes + _changed_settings(saved, now, SHAPING)


def _origin(identity: dict[str, Any]) -> str:
    return identity["model_name"] + ("" if identity["weights"] else " (random)")


def _changed_settings(saved: dict[str, Any], now: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    old = saved["settings"]
    new = now["settings"]
    return [
        f"{flag(name)} was {old[name]} and is now {new[name]}"
        for name in names
        if old.get(name, new[name]) != new[name]
    ]


def _check_model(path: Path, extra: dict[str, Any], identity: dict[str, Any], remedy: str) -> None:
    if changes := differences(extra, identity):
        raise UsageError(f"{path} belongs to a run with another model:{_listed(changes)}\n{remedy}")


def _listed(changes: list[str]) -> str:
    return "".join(f"\n  - {change.rstrip('.')}" for change in changes)


def _check_own(path: Path, extra: dict[str, Any], identity: dict[str, Any], config: TrainConfig) -> list[str]:
    """Raises unless the run can resume from this checkpoint in its own folder. Returns allowed changes of its data."""
    _check_model(path, extra, identity, "Undo the change to resume, or name another --out to start a new run.")
    changes = fingerprint_changes(extra["data"], identity["data"])
    if changes and not goes_on_in_place(config.out, config.continue_from):
        raise UsageError(
            f"{path} belongs to a run with another data set:{_listed(changes)}\nUndo the change to resume, add "
            f"--continue-from {shlex.quote(str(config.out))} to go on with this data, "
            "or name another --out to start a new run."
        )
    if extra["step"] > identity["settings"]["steps"]:
        raise UsageError(
            f"{path} is already past step {identity['settings']['steps']}, where this run would end. "
            "Ask for more --steps, or name another --out."
        )
    if extra["step"] == identity["settings"]["steps"]:
        # Fewer --steps end a run at its checkpoint, and the default warm-up follows them.
        ends_early = extra["settings"]["steps"] != extra["step"]
        names = tuple(name for name in STEERING if not (ends_early and name in ("steps", "warmup_steps")))
        if unused := [*changes, *_changed_settings(extra, identity, names)]:
            raise UsageError(
                f"The run in {config.out} has finished at step {extra['step']}, so these changes would train nothing:"
                f"{_listed(unused)}\nName another --out to start a new run, or ask for more --steps to go on."
            )
    return changes


def check_resumable(config: TrainConfig, folder: RunFolder, identity: dict[str, Any]) -> None:
    """Refuses a changed model or data set without starting a rank. Damage is left for the ranks to find."""
    path, extra = earlier_run(config.out, config.continue_from)
    if path is None:
        return
    if not is_own(path, config.out):
        _check_model(path, extra, identity, "Give this phase the model's flags that the last one had.")
        return
    _check_own(path, extra, identity, config)
    in_place = goes_on_in_place(config.out, config.continue_from)
    named = newest_checkpoint(config.continue_from) if in_place and config.continue_from else None
    if named is not None and named.resolve() != list_checkpoints(folder.checkpoints)[-1].resolve():
        raise UsageError(f"{folder.path} has later checkpoints than {named}. To go back to it, name another --out.")


def resume(
    job: Job, engine: gradloom.Engine, optimizers: Optimizers, identity: dict[str, Any], say: Callable[[str], None]
) -> Position:
    """Collective. Loads the run's newest intact checkpoint, or else the one that this phase follows, if any."""
    groups = [group for optimizer in optimizers.values() for group in optimizer.param_groups]
    settings: list[dict[str, Any]] = [
        {key: group[key] for key in ("betas", "eps", "weight_decay", "momentum") if key in group} for group in groups
    ]
    position = _resume_own(job.config, engine, optimizers, identity, say)
    if position is None and job.config.continue_from:
        mine = str(earlier_run(job.config.out, job.config.continue_from)[0]) if engine.rank == 0 else ""
        path = engine.broadcast_object(mine, "the checkpoint to go on from")
        step = engine.load(path, as_stored(optimizers))["step"]
        say(f"A new phase, with the weights and the optimizer's state of {path}, after its step {step}.")
    for group, ours in zip(groups, settings, strict=True):
        group.update(ours)  # Loading brought back the saved ones, but the flags decide.
    return position or Position()


def _resume_own(
    config: TrainConfig,
    engine: gradloom.Engine,
    optimizers: Optimizers,
    identity: dict[str, Any],
    say: Callable[[str], None],
) -> Position | None:
    assert config.out is not None
    folder = RunFolder(config.out)
    mine = [path.name for path in list_checkpoints(folder.checkpoints)] if engine.rank == 0 else []
    names = engine.broadcast_object(mine, "the list of checkpoints")
    damaged: list[Path] = []
    for path in (folder.checkpoints / name for name in reversed(names)):
        try:
            extra = run_record(path, engine.load(path, as_stored(optimizers)))
        except DamagedCheckpoint as error:
            if path.name == names[0]:
                raise GradloomError(
                    f"{error}\nNo older checkpoint is left to fall back on. Restore the file, or name another --out."
                ) from None
            say(f"{error}\nFalling back to the previous checkpoint.")
            damaged.append(path)
            continue
        changes = _check_own(path, extra, identity, config)
        if engine.rank == 0:
            for broken in damaged:
                say(f"The damaged checkpoint is now {set_aside(broken)}.")
        say(f"Resuming from {path}, after step {extra['step']}.")
        for change in (*changes, *_changed_settings(extra, identity, STEERING)):
            say(f"Note: {change.rstrip('.')}.")
        position = Position(**{field.name: extra[field.name] for field in fields(Position) if field.name in extra})
        if changes and position.reference is not None:
            say("Note: the weights of this step are the reference for the new data.")
            position.reference = None
        return position
    return None

"""`gradloom eval`"""

import contextlib
import gc
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradloom.cli.flags import check_data_paths, parse_config
from gradloom.core.errors import DamagedCheckpoint, UsageError
from gradloom.hf.locations import check_model_path
from gradloom.launch.environment import is_main_process
from gradloom.launch.workers import fork_server
from gradloom.train.config import OptimizerOptions, OutputOptions, TrainConfig

if TYPE_CHECKING:
    from gradloom.train.job import Job


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """What to score, and where the result goes."""

    samples: int | None = None
    """Score at most this many samples. Default: all."""
    reference: str | None = None
    """For --loss dpo, the model that was tuned. Default: what --model's run has stored of it, for its own pairs."""
    json: Path | None = None
    """Also write the result to this file."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(EvalOptions, TrainConfig):
    """The loss and perplexity of a model, an adapter, a checkpoint or a run on all of --data, under any layout. With
    --eval-data or --eval-fraction, as in a run's --config, on the held-out data instead. The flags that only training
    needs have no effect. With --loss dpo: that loss, the mean margin and the accuracy."""


def main(argv: list[str]) -> int:
    parsed = parse_config(EvalConfig, argv, prog="gradloom eval", leave_out=(OptimizerOptions, OutputOptions))
    config = _for_scoring(parsed)
    check_data_paths(config)
    check_model_path(config.model)
    with fork_server(needed=config.starts_ranks):
        from gradloom.data.report import summary_lines
        from gradloom.hf.assembly import CONTINUED
        from gradloom.train.job import prepare_job

        config = _as_trained(config, parsed)
        job = prepare_job(config, held_out_only=True, data_version=_data_version(parsed))
        stats: dict[str, Any] = job.data.stats | ({"train": []} if config.eval_data else {})
        if is_main_process():
            notes = [note for note in job.notes if not note.endswith(CONTINUED)]
            if config.quantize:
                notes.append(f"The adapter is scored on its base model with --quantize {config.quantize}.")
            for line in (*summary_lines(stats), *(f"Note: {note}" for note in notes)):
                print(line, flush=True)
        result = job.launch(_score, _reference(parsed, config) if job.data.pairs else None)
    if is_main_process():
        _deliver(result, config.json)
    return 0


def _as_trained(config: EvalConfig, parsed: EvalConfig) -> EvalConfig:
    """An adapter whose base is quantised is not merged, so that the base keeps its codes and its size."""
    from gradloom.hf.loading import find_model
    from gradloom.train.model import quantised_as_trained

    assert config.model is not None
    settings = {}
    with contextlib.suppress(DamagedCheckpoint):  # The export beside it can still be scored.
        settings = _own_run(replace(parsed, out=None)).get("settings", {})
    if settings and not settings["lora_rank"]:  # Opening a large checkpoint a second time would take long.
        return config
    quantize = parsed.quantize or settings.get("quantize")
    source = find_model(config.model, base_model=config.base_model)
    return replace(config, **quantised_as_trained(source, quantize, is_of_run=bool(settings)))


def _data_version(config: EvalConfig) -> int:
    """--eval-fraction must hold out what the model's own run held out, whichever release began that run."""
    from gradloom.data.fingerprint import VERSION

    record = _own_run(config) if config.eval_fraction else {}
    return record["data"]["version"] if record else VERSION


def _own_run(config: EvalConfig) -> dict[str, Any]:
    """The record of the run that --model comes from, if there is one."""
    from gradloom.checkpoint.folders import newest_checkpoint
    from gradloom.train.record import earlier_run

    if config.model:
        model = Path(config.model).expanduser()
        for folder in (model, model.parent if model.name == "model" else None, config.out):
            if folder is not None and (checkpoint := newest_checkpoint(folder)):
                with contextlib.suppress(UsageError):  # It is not of `gradloom train`.
                    return earlier_run(None, str(checkpoint))[1]
    return {}


def _reference(parsed: EvalConfig, config: EvalConfig) -> "Job | dict[str, Any]":
    """The job of the reference model, or its stored log-probabilities."""
    from gradloom.hf.loading import find_model
    from gradloom.train.job import prepare_job
    from gradloom.train.model import quantised_as_trained

    if config.reference is not None:
        # After QLoRA, the reference was the quantised base.
        source = find_model(config.reference, base_model=config.base_model)
        base_model = config.base_model if source.moved_source else None
        plain = replace(config, model=config.reference, base_model=base_model, lora_rank=0)
        plain = replace(plain, **quantised_as_trained(source, config.quantize, is_of_run=False))
        return prepare_job(plain, held_out_only=True)
    if stored := _own_run(parsed).get("reference"):
        return stored
    raise UsageError("gradloom eval --loss dpo needs --reference, the model that --model was tuned from.")


def _for_scoring(config: EvalConfig) -> EvalConfig:
    if config.model is None or not (config.data or config.eval_data):
        raise UsageError("gradloom eval needs --model and --data.")
    if config.reference is not None and config.loss != "dpo":
        raise UsageError("--reference has no effect without --loss dpo.")
    if config.samples is not None and config.samples < 1:
        raise UsageError(f"--samples must be at least 1, not {config.samples}.")
    if config.json is not None and (config.json.is_dir() or not config.json.parent.is_dir()):
        raise UsageError(f"--json {config.json} must be a file in a folder that exists.")
    usual = vars(TrainConfig())
    # A stored adapter is merged in, and prediction depths are no part of the language loss.
    unused = (
        "lora_",
        "quantize",  # It would round most of a merged adapter away. See `_as_trained`.
        "mtp_",
        "balance",
        "freeze",
        "train_towers",
        "continue_from",
        "out",
        "steps",
        "epochs",
        "recompute",
        "tile_tokens",
        "offload_optimizer",
        "offload_share",
        "cuda_graph",
    )
    changes: dict[str, Any] = {name: value for name, value in usual.items() if name.startswith(unused)}
    if not config.eval_fraction:
        changes |= dict.fromkeys(("data", "eval_data"), config.eval_data or config.data)
    return replace(config, **changes, eval_samples=config.samples, tune=False, compile=bool(config.compile))


def _score(job: "Job", source: "Job | dict[str, Any] | None") -> dict[str, Any]:
    from gradloom.train.build import build_engine
    from gradloom.train.dpo import Reference
    from gradloom.train.loop import held_out_figures

    reference = None
    if isinstance(source, dict):
        reference = Reference.from_stored(source)
    elif source is not None:
        with contextlib.closing(build_engine(source, frozen=True)) as engine:
            reference = Reference.compute(job, engine, held_out_only=True)
        del engine
        gc.collect()  # So that only one model is held at a time.
    with contextlib.closing(build_engine(job, frozen=True)) as engine:
        means, count = held_out_figures(job, engine, reference)
        figures: dict[str, Any] = {name: float(value) for name, value in means.items()}
    if reference is None:
        perplexity = math.inf if figures["loss"] > 700 else math.exp(figures["loss"])
        figures |= {"perplexity": perplexity, "scored_tokens": int(count)}
    samples = min(job.data.eval_samples, job.config.eval_samples or job.data.eval_samples)
    return figures | {"samples": samples, "seq_len": job.config.seq_len}


def _deliver(result: dict[str, Any], file: Path | None) -> None:
    from gradloom.train.report import describe_held_out

    amount = f"{result['scored_tokens']:,} tokens" if "scored_tokens" in result else f"{result['samples']:,} pairs"
    print(f"{describe_held_out(result)}  over {amount}")
    if file is not None:
        figures = {key: value if math.isfinite(value) else None for key, value in result.items()}  # JSON has no NaN.
        try:
            file.write_text(json.dumps({"format": "gradloom-eval", "version": 1} | figures, indent=1) + "\n")
        except OSError as error:
            raise UsageError(f"Can't write --json {file}: {error.strerror}.") from None

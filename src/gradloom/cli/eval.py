"""`gradloom eval`"""

import contextlib
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradloom.cli.flags import check_data_paths, parse_config
from gradloom.core.errors import UsageError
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
    json: Path | None = None
    """Also write the result to this file."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(EvalOptions, TrainConfig):
    """The loss and perplexity of a model, an adapter, a checkpoint or a run on all of --data, under any layout. With
    --eval-data or --eval-fraction, as in a run's --config, on the held-out data instead. The flags that only training
    needs have no effect."""


def main(argv: list[str]) -> int:
    parsed = parse_config(EvalConfig, argv, prog="gradloom eval", leave_out=(OptimizerOptions, OutputOptions))
    config = _for_scoring(parsed)
    check_data_paths(config)
    with fork_server(needed=config.starts_ranks):
        from gradloom.data.report import summary_lines
        from gradloom.train.job import prepare_job

        job = prepare_job(config, held_out_only=True, data_version=_data_version(parsed))
        stats: dict[str, Any] = job.data.stats | ({"train": []} if config.eval_data else {})
        if is_main_process():
            for line in (*summary_lines(stats), *(f"Note: {note}" for note in job.notes)):
                print(line, flush=True)
        result = job.launch(_score)
    if is_main_process():
        _deliver(result, config.json)
    return 0


def _data_version(config: EvalConfig) -> int:
    """--eval-fraction must hold out what the model's own run held out, whichever release began that run."""
    from gradloom.checkpoint.folders import newest_checkpoint
    from gradloom.data.fingerprint import VERSION
    from gradloom.train.record import earlier_run

    if config.eval_fraction and config.model:
        model = Path(config.model).expanduser()
        for folder in (model, model.parent if model.name == "model" else None, config.out):
            if folder is not None and (checkpoint := newest_checkpoint(folder)):
                with contextlib.suppress(UsageError):  # It is not of `gradloom train`.
                    return earlier_run(None, str(checkpoint))[1]["data"]["version"]
    return VERSION


def _for_scoring(config: EvalConfig) -> EvalConfig:
    if config.model is None or not (config.data or config.eval_data):
        raise UsageError("gradloom eval needs --model and --data.")
    if config.samples is not None and config.samples < 1:
        raise UsageError(f"--samples must be at least 1, not {config.samples}.")
    if config.json is not None and (config.json.is_dir() or not config.json.parent.is_dir()):
        raise UsageError(f"--json {config.json} must be a file in a folder that exists.")
    usual = vars(TrainConfig())
    # A stored adapter is merged in, and prediction depths are no part of the language loss.
    unused = (
        "lora_",
        "quantize",  # It would round most of a merged adapter away.
        "mtp_",
        "balance",
        "freeze",
        "continue_from",
        "out",
        "steps",
        "epochs",
        "recompute",
        "offload_",
        "cuda_graph",
    )
    changes: dict[str, Any] = {name: value for name, value in usual.items() if name.startswith(unused)}
    if not config.eval_fraction:
        changes |= dict.fromkeys(("data", "eval_data"), config.eval_data or config.data)
    return replace(config, **changes, eval_samples=config.samples, tune=False, compile=bool(config.compile))


def _score(job: "Job") -> dict[str, Any]:
    from gradloom.train.build import build_engine
    from gradloom.train.loop import held_out_loss

    with contextlib.closing(build_engine(job, frozen=True)) as engine:
        loss, tokens = map(float, held_out_loss(job, engine))
    samples = min(job.data.eval_samples, job.config.eval_samples or job.data.eval_samples)
    return {"loss": loss, "scored_tokens": int(tokens), "samples": samples, "seq_len": job.config.seq_len}


def _deliver(result: dict[str, Any], file: Path | None) -> None:
    loss = result["loss"]
    perplexity = math.inf if loss > 700 else math.exp(loss)
    print(f"loss {loss:.4f}  perplexity {perplexity:.4g}  over {result['scored_tokens']:,} tokens")
    if file is not None:
        # JSON has no NaN.
        figures = {key: x if math.isfinite(x) else None for key, x in (("loss", loss), ("perplexity", perplexity))}
        try:
            file.write_text(json.dumps({"format": "gradloom-eval", "version": 1} | result | figures, indent=1) + "\n")
        except OSError as error:
            raise UsageError(f"Can't write --json {file}: {error.strerror}.") from None

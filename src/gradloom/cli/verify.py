"""`gradloom verify`"""

import os
import sys
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from gradloom.cli.flags import check_data_paths, parse_config
from gradloom.cli.reports import ReportOptions
from gradloom.core.errors import flag
from gradloom.hf.locations import check_model_path
from gradloom.launch.environment import under_torchrun
from gradloom.launch.workers import fork_server
from gradloom.train.config import OutputOptions, TrainConfig

if TYPE_CHECKING:
    from torch import nn

    from gradloom.audit.diff import Report
    from gradloom.audit.verify.verify import Variant
    from gradloom.engine.engine import Engine
    from gradloom.train.build import Batch
    from gradloom.train.dpo import Reference
    from gradloom.train.job import Job

_LENGTH_AND_SCHEDULE = ("steps", "epochs", "schedule", "warmup_steps", "decay_fraction", "min_lr_ratio")


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """What to compare."""

    include: tuple[str, ...] = ()
    """Only tensors whose name, or that of a module around them, matches one of these globs."""
    exclude: tuple[str, ...] = ()
    """Skip the tensors that match one of these globs."""
    keep: Path | None = None
    """Keep both sides' dumps in this folder. On several machines, give one that they share."""


@dataclass(frozen=True, kw_only=True)
class VerifyConfig(VerifyOptions, ReportOptions, TrainConfig):
    """Run two steps under a layout and in plain PyTorch in one process, with dropout off, and compare the
    activations, the loss, all gradients, their norm and the updated weights. A model with dropout is then checked with
    it, by finite differences. Takes train's flags; those for the length of a run, its schedule and its output have no
    effect. Exit codes: 0 equal, 1 different or unchecked, 2 bad usage or input."""


def main(argv: list[str]) -> int:
    config = parse_config(VerifyConfig, argv, prog="gradloom verify")
    config.check_html()
    check_data_paths(config)
    check_model_path(config.model)
    defaults = TrainConfig()
    unused = (*_LENGTH_AND_SCHEDULE, *(field.name for field in fields(OutputOptions)))
    if ignored := [flag(name) for name in unused if getattr(config, name) != getattr(defaults, name)]:
        print(f"gradloom verify runs two steps and writes no run, so it ignores {', '.join(ignored)}.", file=sys.stderr)
    if config.balance in ("global", "bias"):
        print(f"Plain PyTorch has no --balance {config.balance}, so gradloom verify runs without.", file=sys.stderr)
        config = replace(config, balance=None, balance_rate=None)
    with fork_server(needed=config.starts_ranks):
        from gradloom.audit.verify.memory import check_memory
        from gradloom.train.job import prepare_job

        job = prepare_job(replace(config, steps=2, epochs=None, warmup_steps=0))
        check_memory(
            job.parameters,
            job.trainable,
            on_gpu=job.config.device == "cuda",
            world_size=job.world_size,
            local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else job.world_size,
        )
        report = job.launch(_verify_rank)
    if isinstance(report, bool):
        return 0 if report else 1
    return config.deliver(report)


def _verify_rank(job: "Job") -> "Report | bool":
    """Rank 0 returns the report, and the others whether it is ok."""
    import torch
    import torch.distributed as dist

    from gradloom.audit.dump.names import NameFilter
    from gradloom.audit.verify.plain import plain_causal_lm_loss, plain_token_logprobs
    from gradloom.audit.verify.verify import Sides, VerifySteps, check
    from gradloom.model.layers import dropout_rates
    from gradloom.train import build
    from gradloom.train.loop import loss_function

    config = job.config
    assert isinstance(config, VerifyOptions)
    threads = min(torch.get_num_threads() * job.world_size, os.cpu_count() or 1)
    skeleton, stored = build.assemble_model(config, job.source)
    loss_fn: Any = loss_function(job)
    steps = VerifySteps(
        loss_fn=loss_fn,
        plain_loss_fn=partial(loss_fn, token_logprobs=plain_token_logprobs) if job.data.pairs else plain_causal_lm_loss,
        batches=_Batches(job).of_step,
        optimizers=lambda factory: list(build.build_optimizers(job, cast("Engine", factory)).values()),
        max_norm=config.clip_grad,
        names=NameFilter.of(config.include, config.exclude),
        keep=config.keep,
        threads=None if under_torchrun() or "OMP_NUM_THREADS" in os.environ else threads,
        has_dropout=any(dropout_rates(skeleton, ("drop", "jitter"))),
    )
    sides = Sides(partial(_make_engine, job), partial(_make_plain, job, set(stored.tensors)))
    report = check(sides, steps)
    return report if dist.get_rank() == 0 else report.ok


class _Batches:
    """For --loss dpo, the first engine is the reference before its first step. Both sides get its values."""

    def __init__(self, job: "Job") -> None:
        self._job = job
        self._reference: Reference | None = None

    def _read(self, engine: "Engine", step: int) -> "list[Batch]":
        from gradloom.train.build import microbatches

        first_sample = (step - 1) * self._job.config.global_batch_size
        return microbatches(self._job, first_sample, engine.data_rank, engine.data_size)

    def of_step(self, engine: "Engine", step: int) -> "list[Batch]":
        from gradloom.train.dpo import Reference

        if not self._job.data.pairs:
            return self._read(engine, step)
        if self._reference is None:
            with engine.eager():
                self._reference = Reference.of_batches(engine, [self._read(engine, 1) + self._read(engine, 2)])
        return [self._reference.added_to(batch) for batch in self._read(engine, step)]


def _make_engine(job: "Job", variant: "Variant") -> "Engine":
    from gradloom.audit.verify.plain import without_dropout
    from gradloom.audit.verify.verify import FOR_DROPOUT
    from gradloom.train import build

    config = job.config if variant == "as asked" else replace(job.config, dtype="fp32")
    if variant == "dropout":
        changes: dict[str, Any] = FOR_DROPOUT | {"fp8": "none"}
        changes |= {name: getattr(TrainConfig, name) for name in ("fp8_log_interval", "offload_share")}
        engine = build.build_engine(replace(job, config=replace(config, **changes)))
    else:
        engine = build.build_engine(replace(job, config=replace(config, dropout=False)))
        without_dropout(engine.model)
    engine.model.train()
    return engine


def _make_plain(job: "Job", stored: set[str], engine: "Engine") -> "nn.Module | None":
    """transformers itself loads the `stored` tensors. Random weights have to be the engine's."""
    from gradloom.audit.verify.plain import without_dropout
    from gradloom.train import build

    job = replace(job, config=replace(job.config, dropout=False))
    plain = without_dropout(build.build_plain_model(job).train()) if engine.rank == 0 else None
    random = {entry.spec.name for entry in engine.entries if stored.isdisjoint(entry.spec.names)}
    for name, tensor in engine.iter_state_dict(rank0_only=True) if random else ():
        if plain is not None and name in random:
            plain.get_parameter(name).detach().copy_(tensor)
    return plain

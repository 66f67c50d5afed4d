"""`gradloom train`, from a config to an exit code. The command checks its input, and then each rank sets up, trains
and writes the model."""

import contextlib
import hashlib
import json
import os
import shlex
import signal
import time
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from rich.console import Console

import gradloom
from gradloom.checkpoint.export.destination import free_destination
from gradloom.core.claims import Claim, holding
from gradloom.core.config import Layout
from gradloom.core.errors import GradloomError, RankError, UsageError, first_line, flag, printable
from gradloom.data import fingerprint_changes, preview_samples
from gradloom.hf.loading import position_limit, quiet_transformers
from gradloom.launch.environment import stop_requests, torchrun_job_id, under_torchrun
from gradloom.launch.rendezvous import settings_of_rank0, torchrun_store
from gradloom.model.dtypes import DTYPES
from gradloom.train import fitting
from gradloom.train.build import build_engine, build_optimizers
from gradloom.train.config import TrainConfig
from gradloom.train.folder import RunFolder, default_folder
from gradloom.train.job import Job, prepare_job
from gradloom.train.loop import Loop
from gradloom.train.out_of_memory import StepDown
from gradloom.train.report import NullReporter, Reporter
from gradloom.train.resume import check_resumable, identify, resume
from gradloom.train.trackers import check_installed

_MAY_DIFFER_BY_NODE = (
    "model",
    "tokenizer",
    "data",
    "eval_data",
    "chat_template",
    "cache_dir",
    "out",
    "nproc",
    "continue_from",
)
# The closing sample never starts from the training data, which would then be wherever the output is kept.
_TEXT_PROMPT = "The"
_CHAT_PROMPT = "Hello! What can you help me with?"


def train(config: TrainConfig, given: Collection[str] | None = None, arguments: Sequence[str] = ()) -> int:
    """Checks all input, then trains or resumes. Returns 0, or 128 plus the signal that stopped the run.

    `given` names the settings that the command's `arguments` set. With it, a run on GPUs chooses its other memory
    settings, and starts the command again with smaller ones if it runs out of memory.
    """
    store = None  # Rank 0 may be its server, so it is kept until the run ends.
    if config.out is None and under_torchrun() and torchrun_job_id() is None:
        store = torchrun_store(config.timeout)[0].underlying_store
    out = config.out or default_folder(store)
    folder = RunFolder(out)
    folder.check()
    check_installed(config)
    job = prepare_job(replace(config, out=out))
    identity = identify(job)
    check_resumable(job.config, folder, identity)
    step_down = None
    if given is not None and job.config.device == "cuda":
        if under_torchrun() and not config.dry_run:
            store, rank = torchrun_store(config.timeout)
            choice, note = fitting.choose_on_rank0(job, given, store, rank)
        else:
            choice, note = fitting.choose(job, given)
        job = fitting.with_choice(job, choice, note)
        step_down = StepDown(choice, fitting.choice_file(job), [*arguments, *([] if config.out else ["--out", out])])
    if config.dry_run:
        _show(job)
        return 0
    with step_down.in_launcher() if step_down else contextlib.nullcontext():
        return job.launch(train_rank, identity, step_down)


def _show(job: Job) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    samples = [] if job.tokenizer is None else ["", *preview_samples(job.data, job.tokenizer)]
    for line in (*map(printable, introduction(job)), *samples):
        console.print(line)


def train_rank(job: Job, identity: dict[str, Any], step_down: StepDown | None = None) -> int:
    assert job.config.out is not None
    config = job.config
    folder = RunFolder(job.config.out)
    with contextlib.ExitStack() as stack:
        report = NullReporter()
        claim = None
        if dist.get_rank() == 0:
            claim = stack.enter_context(folder.owned())
            report = stack.enter_context(contextlib.closing(Reporter(job, folder)))
            if step_down is not None:
                step_down.choice.save(step_down.file)
        if step_down is not None:
            stack.enter_context(step_down.in_rank())
        if under_torchrun():
            _check_ranks_agree(job, identity, folder, claim)
        for line in introduction(job):
            report.say(line)
        engine = build_engine(job)
        claim = engine.broadcast_object(claim, "the run's folder")
        if engine.rank and claim:
            stack.enter_context(holding(replace(claim, folder=folder.path.absolute())))
        optimizers = build_optimizers(job, engine)
        position = resume(job, engine, optimizers, identity, report.say)
        if finished := position.step == config.steps:
            report.say("This run has finished. Ask for more --steps to go on, or name another --out to start again.")
        if engine.rank == 0:
            folder.write_config(config, replace=not finished)
        # Until here a signal simply ends the job, which has nothing to save yet.
        stop = stack.enter_context(stop_requests())
        stopped_by = Loop(job, engine, optimizers, folder, report, identity, position).run(stop)
        if stopped_by:
            report.say(
                f"Stopped by {signal.Signals(stopped_by).name} after step {position.step}, with a checkpoint. "
                f"To go on, run the same command with --out {shlex.quote(str(config.out))}."
            )
        else:
            _write_model(job, engine, folder, report)
        engine.close()
    return 128 + stopped_by if stopped_by else 0


def introduction(job: Job) -> list[str]:
    config = job.config
    weights = "" if job.source.weights else ", random weights"
    trained = f", {job.trainable:,} trained" if job.trainable != job.parameters else ""
    where = torch.cuda.get_device_name() if config.device == "cuda" else "CPU"
    layout = [
        f"{field.name}={value}"
        for field in fields(Layout)
        if (value := getattr(config, field.name)) != field.default or field.name == "zero"
    ]
    options = [
        name for name in ("tune", "compile", "cuda_graph", "kernels", "tp_comm_overlap") if getattr(config, name)
    ]
    options += [f"{name}={getattr(config, name)}" for name in ("recompute", "fp8") if getattr(config, name) != "none"]
    if config.quantize:
        options.append(f"quantize={config.quantize}")
    options += [name for name in ("offload_weights", "offload_optimizer") if getattr(config, name)]
    if config.optimizer == "muon":
        options.append("muon")
    count = config.global_batch_size // (config.layout.data_size(job.world_size)) // config.micro_batch_size
    shape = f"2 x {config.seq_len}" if job.data.pairs else config.seq_len
    epochs = config.steps * config.global_batch_size / job.data.samples_per_epoch
    return [
        f"Model: {job.source.name}: {job.parameters:,} parameters{trained}{weights}",
        *job.data.summary(),
        f"Ranks: {job.world_size} x {where}, {', '.join([config.dtype, *layout, *options])}",
        *([job.choice] if job.choice else []),
        *([f"Pipeline: {job.pipeline}"] if job.pipeline else []),
        f"Steps: {config.steps:,} of {config.global_batch_size} x {shape} tokens ({epochs:.2f} epochs), "
        f"micro-batches {count} x {config.micro_batch_size} a rank, peak lr {config.lr:g}",
        f"Out: {config.out}",
        *(f"Note: {note}" for note in job.notes),
    ]


def _check_ranks_agree(job: Job, identity: dict[str, Any], folder: RunFolder, claim: Claim | None) -> None:
    """Under torchrun each rank has read the flags and files for itself, and nodes may hold different ones."""
    names = [field.name for field in fields(job.config) if field.name not in _MAY_DIFFER_BY_NODE]
    settings = {flag(name): getattr(job.config, name) for name in names}
    settings["the model"] = _digest([identity["model"], identity["weights_checksum"]])
    settings["held-out samples"] = job.data.eval_samples
    rank0_settings, rank0_data, rank0_claim = settings_of_rank0([settings, identity["data"], claim], job.world)
    differences = fingerprint_changes(rank0_data, identity["data"])
    for name, value in rank0_settings.items():
        if settings.get(name) != value:
            differences.append(f"{name}: {settings.get(name)}, not {value}.")
    if differences:
        raise UsageError(
            f"Rank {dist.get_rank()} differs from rank 0. {' '.join(differences)} "
            "Give every node the same command and the same files."
        )
    deadline = time.monotonic() + min(job.config.timeout / 2, 60)
    while not _is_visible(replace(rank0_claim, folder=folder.path)):
        if time.monotonic() > deadline:
            raise UsageError(
                f"Rank {dist.get_rank()} can't see rank 0's files in {folder.path}. "
                "--out must be on a file system that all nodes share."
            )
        time.sleep(0.2)


def _is_visible(claim: Claim) -> bool:
    """Whether this node sees the token that rank 0 has just written. Any other file may be from an earlier run."""
    try:
        os.listdir(claim.folder)  # A network file system may take a while to show a new file, and this hurries it.
        claim.check()
    except (OSError, GradloomError):
        return False
    return True


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _write_model(job: Job, engine: gradloom.Engine, folder: RunFolder, report: NullReporter) -> None:
    config = job.config
    adapter = bool(config.lora_rank) and not config.lora_merge
    # What was put there during the run must neither be lost nor cost the run its result.
    destination = free_destination(folder.model) if engine.rank == 0 else folder.model
    path = engine.broadcast_object(destination, "the model's folder")
    with quiet_transformers():
        engine.export(
            path,
            tokenizer=job.saved_tokenizer,
            dtype=DTYPES.get(config.export_dtype),
            lora="adapter" if adapter else "merged",
        )
    report.say(f"The {'adapter' if adapter else 'model'} is in {path}.")
    if config.sample_tokens and job.tokenizer is not None:
        try:
            # A model can repeat its training data, so this goes to no file.
            report.show(f"\nA sample:\n{_sample(job, engine)}")
        except RankError:
            raise
        except Exception as error:  # The run has succeeded, whatever generate() makes of it.
            report.say(f"No text sample: {first_line(error)}.")


def _sample_prompt(job: Job) -> list[int]:
    if job.data.chat and job.tokenizer.chat_template:
        question = [{"role": "user", "content": _CHAT_PROMPT}]
        return job.tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    return job.tokenizer.encode(_TEXT_PROMPT)


def _sample(job: Job, engine: gradloom.Engine) -> str:
    """Generates a text. Weights stay sharded, so all ranks must draw the same tokens and stop together."""

    def rank0_scores(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return engine.broadcast_object(scores.cpu(), "the sample's scores").to(scores.device)

    prompt = _sample_prompt(job)
    room = min(job.config.sample_tokens, position_limit(job.source) - len(prompt))
    ids = torch.tensor([prompt], device=engine.device)
    torch.manual_seed(job.config.seed)
    engine.model.eval()
    with engine.eager(), torch.no_grad(), quiet_transformers():
        tokens = cast(Any, engine.model).generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=room,
            do_sample=True,
            temperature=0.6,
            top_k=10,
            logits_processor=[rank0_scores],
            **({"use_cache": False} if engine.pipeline else {}),
        )
    return job.tokenizer.decode([token for token in tokens[0].tolist() if token < len(job.tokenizer)])

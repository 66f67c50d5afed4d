"""What fits: the longest sequence, the largest model, the trainer's own choice, and what that costs."""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.measure import Place, on_ranks, time_steps
from benchmarks.options import Options
from benchmarks.qlora import RANK, lora_setup, trainer_of, write_empty_source
from benchmarks.report import Report
from gradloom.comm.network import environment
from gradloom.data import byte_tokenizer
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.loading import find_model
from gradloom.planner.plan import make_plan
from gradloom.planner.remedies import SEARCHED
from gradloom.train import fitting
from gradloom.train.build import build_engine, build_optimizers
from gradloom.train.config import TrainConfig
from gradloom.train.folder import RunFolder
from gradloom.train.job import Job, prepare_job
from gradloom.train.loop import Loop
from gradloom.train.report import NullReporter
from gradloom.train.resume import Position

_GIB = 2**30
# What torch's allocator can have of each card, once CUDA's context has its part.
CARD_GIB = {"24 GB": 23.0, "80 GB": 78.5}
_LONG = {"recompute": "offload"}
LIMITS: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "8B, 156k tokens, 24 GB": ("8b", "24 GB", 156 << 10, _LONG),
    "8B, 200k tokens, 24 GB, offload_weights": ("8b", "24 GB", 200 << 10, _LONG | {"offload_weights": True}),
    "8B, 686k tokens, 80 GB": ("8b", "80 GB", 686 << 10, _LONG),
    "70B, 2k tokens, 24 GB, offload_weights": ("70b", "24 GB", 2048, {"recompute": True, "offload_weights": True}),
}


@contextmanager
def card_of(gib: float) -> Iterator[None]:
    """Limits the allocator to a card's memory. The null driver's pinned memory then takes none of the host's."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * _GIB / total))
    try:
        with environment({"NULL_DRIVER_PINNED": "aliased"}):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def limits(options: Options) -> Report:
    from tests.cuda import null

    report = Report(f"fit-limits: real memory of QLoRA at rank {RANK} on one card, whose limit the allocator enforces")
    for name, (size, card, tokens, settings) in options.choose(LIMITS).items():
        tokens = 64 if options.tiny else tokens
        config = replace(workload_for(size, options), sequence=tokens).config()
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder, null.first_rank_of(1), card_of(CARD_GIB[card]):
            write_empty_source(Path(folder), config)
            model, stored = assemble(find_model(folder), lora=Lora(rank=RANK))
            engine = gradloom.parallelize(
                model, weights=stored.tensors, dtype=torch.bfloat16, quantize="nf4", **settings
            )
            trainer = trainer_of(engine)
            try:
                for _ in range(2):
                    trainer.step([(torch.arange(tokens)[None] % config.vocab_size).pin_memory()])
            except torch.OutOfMemoryError as error:
                report.failures[name] = str(error)
            else:
                report.rows[name] = {
                    "limit GiB": CARD_GIB[card],
                    "allocated GiB": torch.cuda.max_memory_allocated() / _GIB,
                    "reserved GiB": torch.cuda.max_memory_reserved() / _GIB,
                }
            engine.close()
        del model, stored, engine, trainer
    return report


# The model, the card's name and memory, the GPUs, and flags besides the model and the data.
UNAIDED: dict[str, tuple[str, str, float, int, dict[str, Any]]] = {
    "8B, LoRA, one 24 GB card": ("8b", "NVIDIA GeForce RTX 4090", 23.5, 1, {"lora_rank": RANK}),
    "8B, one H100": ("8b", "NVIDIA H100", 79, 1, {}),
    "8B, 8 H100s": ("8b", "NVIDIA H100", 79, 8, {}),
    "70B, 64 H100s": ("70b", "NVIDIA H100", 79, 64, {}),
    "30B-A3B, 16 H100s": ("30b-a3b", "NVIDIA H100", 79, 16, {}),
}
_CONTEXT_GIB = 0.5


def unaided(options: Options) -> Report:
    """The trainer's own choice, tuning and steps, as the first rank of the job."""
    report = Report("fit-unaided: the trainer with no flag for memory; real memory, MODELLED time")
    rows = list(options.choose(UNAIDED).items())
    for name, (size, card, gib, gpus, flags) in rows[: 2 if options.tiny else None]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.scratch)))
            write_empty_source(folder, replace(workload_for(size, options), sequence=8192).config())
            byte_tokenizer().save_pretrained(folder)
            ranks = {"RANK": "0", "WORLD_SIZE": str(gpus), "LOCAL_WORLD_SIZE": str(min(gpus, 8))}
            stack.enter_context(environment(ranks | {"MASTER_ADDR": "unused", "MASTER_PORT": "0"}))
            stack.enter_context(patch.object(torch.cuda, "get_device_name", lambda *_, card=card: card))
            stack.enter_context(
                patch.multiple(fitting, _gpu_memory_gib=lambda gib=gib: gib, host_memory=lambda: 1 << 40)
            )
            paths = {"model": str(folder), "cache_dir": str(folder / "cache"), "out": str(folder / "run")}
            flags = flags | ({"tune": False, "compile": False} if options.tiny else {})
            requested = TrainConfig(data=(f"{Path(__file__).parents[1]}/docs/*.md@all",), **paths, **flags)
            job = prepare_job(requested)
            choice, note = fitting.choose(job, flags)
            report.notes.append(f"{name}. {note}")
            report.rows[name] = {"planned GiB": (choice.estimated_bytes or 0) / _GIB}
            chosen = fitting.with_choice(job, choice, note)
            report.rows[name]["chosen / fastest"] = _against_the_fastest(job, chosen)
            report.rows[name] |= _run_steps(chosen, gib - _CONTEXT_GIB)
    return report


def _against_the_fastest(job: Job, chosen: Job) -> float:
    config = replace(fitting.plan_config(job, SEARCHED), all=True)
    fastest = min(estimate.step_seconds for estimate in make_plan(config).estimates if estimate.fits)
    (estimate,) = make_plan(fitting.plan_config(chosen, ())).estimates
    return estimate.step_seconds / fastest


def _run_steps(job: Job, gib: float) -> dict[str, float]:
    from tests.cuda import null
    from tests.cuda.neighbours import simulated_neighbours
    from tests.cuda.routing import even_routing

    torch.compiler.reset()
    config = job.config
    stages = simulated_neighbours(config.micro_batch_size, config.seq_len) if config.pp > 1 else nullcontext()
    with null.first_rank_of(job.world_size, max(1, job.world_size // 8)), even_routing(), stages, card_of(gib):
        engine = build_engine(job)
        folder = RunFolder(job.config.out or "")
        loop = Loop(job, engine, build_optimizers(job, engine), folder, NullReporter(), {}, Position())
        if job.config.tune:
            engine.tune(loop.loss_fn, loop.batches(), report=lambda _: None)
        for _ in range(2):
            loop.step()
        engine.close()
        peaks = {"allocated GiB": torch.cuda.max_memory_allocated(), "reserved GiB": torch.cuda.max_memory_reserved()}
    return {name: nbytes / _GIB for name, nbytes in peaks.items()}


def cost(options: Options) -> Report:
    report = Report("fit-cost: QLoRA on 1b with recompute, uncompiled, in turns")
    place = Place(device="cuda" if torch.cuda.is_available() else "cpu")
    plain = partial(lora_setup, quantize="nf4", recompute=True)
    for tokens in (16,) if options.tiny else (4096, 16384):
        workload = replace(workload_for("1b", options), sequence=tokens, micro_batch=1, count=1)
        names = [f"{tokens:,} tokens{more}" for more in ("", ", offload_weights", ", four tiles")]
        setups = [plain, partial(plain, offload_weights=True), partial(plain, tile_tokens=tokens // 4)]
        chosen = options.choose(dict(zip(names, setups, strict=True)))
        (timings,) = on_ranks(place, time_steps, workload, chosen, options.warmup, options.steps)
        for name, timing in timings.items():
            report.rows[name] = {"ms/step": 1e3 * timing.median, "first loss": timing.first_loss}
            if not timing.finite:
                report.failures[name] = "a loss or a gradient is not finite"
        for name in names[1:]:
            report.compare("ms/step", name, names[0])
    return report

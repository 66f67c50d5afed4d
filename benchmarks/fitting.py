"""What fits on one card: the longest sequence, the largest model, and the time that offloaded weights cost."""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.measure import Place, on_ranks, time_steps
from benchmarks.options import Options
from benchmarks.qlora import RANK, lora_setup, trainer_of, write_empty_source
from benchmarks.report import Report
from gradloom.comm.network import environment
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.loading import find_model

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

"""The suites that need no GPU: step time, host overhead, passing memory, and the pause for a save."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from benchmarks.measure import Place, Timing, on_ranks, slowest, time_steps, timed
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import ddp, fsdp2, ours, plain_loop, single
from benchmarks.workloads import WORKLOADS, Workload


def workload_for(name: str, options: Options) -> Workload:
    workload = WORKLOADS[name].tiny() if options.tiny else WORKLOADS[name]
    return replace(workload, layers=options.layers or workload.layers)


def add_timings(report: Report, timings: dict[str, Timing], tokens: int, real_values: bool) -> None:
    for name, timing in timings.items():
        spread = 100 * (max(timing.seconds) - min(timing.seconds)) / timing.median
        row = report.rows[name] = {"tokens/s": tokens / timing.median, "ms/step": 1e3 * timing.median}
        row["spread %"] = round(spread, 1)
        if timing.reserved_gib is not None:
            row["reserved GiB"] = timing.reserved_gib
        if timing.tuned is not None:
            report.notes.append(f"{name} chose {', '.join(timing.tuned) or 'nothing'}.")
        if real_values:
            row["first loss"] = timing.first_loss
        if not timing.finite:
            report.notes.append(f"{name} met non-finite values, so it may have skipped work.")


def throughput(options: Options) -> Report:
    report = Report("cpu: 2 ranks of 1 thread on gloo, fp32, in turns step by step")
    setups = {
        "DDP": ddp,
        "FSDP2": fsdp2,
        "FSDP2, reducing once a step": partial(fsdp2, reduce_once=True),
        **{f"gradloom zero={zero}": partial(ours, layout={"zero": zero}) for zero in range(4)},
        "gradloom zero=3, negotiate=False": partial(ours, layout={"zero": 3}, negotiate=False),
        **{f"gradloom zero={z}, merged GEMMs": partial(ours, layout={"zero": z}, merge_gemms=True) for z in (1, 3)},
        **{f"gradloom zero={zero}, plain loop": partial(plain_loop, layout={"zero": zero}) for zero in (1, 3)},
        "gradloom weight_shards=2": partial(ours, layout={"weight_shards": 2}),
    }
    workload = workload_for("cpu", options)
    found = on_ranks(Place(ranks=2), time_steps, workload, options.choose(setups), options.warmup, options.steps)
    add_timings(report, slowest(found), 2 * workload.tokens, real_values=True)
    report.compare("tokens/s", "gradloom zero=1", "DDP")
    report.compare("tokens/s", "gradloom zero=3", "FSDP2")
    report.compare("tokens/s", "gradloom zero=3, negotiate=False", "FSDP2")
    for zero in (1, 3):
        report.compare("tokens/s", f"gradloom zero={zero}, plain loop", f"gradloom zero={zero}")
    report.compare("tokens/s", "gradloom weight_shards=2", "FSDP2")
    return report


def overhead(options: Options) -> Report:
    report = Report("overhead: a very narrow model of 32 blocks, rank 0 of a fake group of 8, the same loss for all")
    setups = {"plain": single, "FSDP2": fsdp2, "gradloom zero=3": partial(ours, layout={"zero": 3}, fused_loss=False)}
    workload = workload_for("narrow", options)
    (found,) = on_ranks(Place(fake=8), time_steps, workload, options.choose(setups), options.warmup, 3 * options.steps)
    add_timings(report, found, workload.tokens, real_values=False)
    for name in found.keys() - {"plain"} if "plain" in found else ():
        pairs = zip(found[name].seconds, found["plain"].seconds, strict=True)
        report.rows[name]["added ms"] = 1e3 * statistics.median(own - plain for own, plain in pairs)
    report.compare("added ms", "gradloom zero=3", "FSDP2")
    return report


def memory(options: Options) -> Report:
    report = Report("memory: peak of gathered weights and gradient staging, 4 blocks of 1b, fake group of 8, bf16")
    # With so few tokens and so small a vocabulary, all that is large is in the blocks.
    workload = replace(workload_for("1b", options), layers=4, vocabulary=64, sequence=4, micro_batch=1, count=2)
    layouts = {"gradloom zero=3": {"zero": 3}, "gradloom weight_shards=8": {"weight_shards": 8}}
    for name, layout in options.choose(layouts).items():
        (peaks,) = on_ranks(Place(fake=8), _passing_peaks, workload, layout)
        report.rows[name] = peaks | {"peak MiB": sum(peaks.values())}
    report.compare("peak MiB", "gradloom weight_shards=8", "gradloom zero=3")
    return report


def _passing_peaks(device: torch.device, workload: Workload, layout: dict[str, int]) -> dict[str, float]:
    trainer = ours(workload, device, layout)
    for _ in range(2):  # Prefetching starts once the order is known.
        trainer.step(workload.batches(device, 0))
    sizes = trainer.engine.memory()
    return {"gathered MiB": sizes["gathered"] / 2**20, "staging MiB": sizes["staging"] / 2**20}


def save_pause(options: Options) -> Report:
    report = Report("save: how long a background save holds training up; SmolLM2-135M's shape with AdamW, 2 CPU ranks")
    workload = replace(workload_for("135m", options), sequence=8, micro_batch=1, count=1, dtype=torch.float32)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        found = on_ranks(Place(ranks=2), _time_saves, workload, Path(folder), 2 if options.tiny else 4)
    for name in found[0]:
        pauses, totals = ([max(r[name][n][part] for r in found) for n in range(len(found[0][name]))] for part in (0, 1))
        report.rows[name] = {
            "pause ms": 1e3 * statistics.median(pauses[1:]),
            "first pause ms": 1e3 * pauses[0],
            "ms until on disk": 1e3 * statistics.median(totals[1:]),
        }
    report.compare("pause ms", "gradloom zero=3", "FSDP2 + async_save")
    report.compare("first pause ms", "gradloom zero=3", "FSDP2 + async_save")
    return report


def _time_saves(device: torch.device, workload: Workload, folder: Path, saves: int) -> dict[str, list[Any]]:
    peer, own = fsdp2(workload, device), ours(workload, device, {"zero": 3})
    for trainer in (peer, own):
        trainer.step(workload.batches(device, dist.get_rank()))
    background = dist.new_group(backend="gloo")

    def peer_save(path: Path) -> Callable[[], object]:
        model, optimizer = get_state_dict(peer.model, peer.optimizer)
        state = {"model": model, "optimizer": optimizer}
        return dcp.async_save(state, checkpoint_id=path, process_group=background).result

    def own_save(path: Path) -> Callable[[], object]:
        return own.engine.save(path, own.optimizer, background=True).wait

    found: dict[str, list[Any]] = {}
    for _ in range(saves):
        for name, start in {"FSDP2 + async_save": peer_save, "gradloom zero=3": own_save}.items():
            pause, wait = timed(device, partial(start, folder / "checkpoint"))
            returned = time.perf_counter()
            wait()
            found.setdefault(name, []).append((pause, pause + time.perf_counter() - returned))
            dist.barrier()
            if dist.get_rank() == 0:
                shutil.rmtree(folder / "checkpoint")
    return found

"""Memory of packed rows, and memory and balance under context parallelism."""

import gc
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import profile

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.measure import Place, on_ranks
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.workloads import Workload
from tests.cuda import null

_RANKS = 8


def _batch(length: int, document: int | None = None) -> dict[str, torch.Tensor]:
    # Random tokens, so that documents share no prefix.
    batch = {"input_ids": torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))}
    return batch | ({"position_ids": torch.arange(length)[None] % document} if document else {})


def _packed_rows(report: Report, length: int, measure: Any) -> Report:
    rows = {"unpacked": None, "packed, long documents": length * 5 // 8, "packed, short documents": length // 16 + 2}
    for name, document in rows.items():
        report.rows[name] = {"peak MiB": measure(_batch(length, document)) / 2**20}
    for name in list(rows)[1:]:
        report.compare("peak MiB", name, "unpacked")
    return report


def packed_on_cpu(options: Options) -> Report:
    report = Report("packed: what a step of one row of 16,384 tokens allocates at its peak, 2 blocks of `cpu`")
    workload = replace(workload_for("cpu", options), layers=2, sequence=32 if options.tiny else 1 << 14)
    return _packed_rows(report, workload.sequence, lambda batch: on_ranks(Place(), _cpu_peak, workload, batch)[0])


def _cpu_peak(device: torch.device, workload: Workload, batch: dict[str, torch.Tensor]) -> int:
    engine = gradloom.parallelize(workload.model(device))
    with profile(profile_memory=True) as profiler:
        engine.forward_backward(gradloom.causal_lm_loss, [batch])
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def packed(options: Options) -> Report:
    report = Report("packed-gpu: what a step of one row of 16,384 tokens allocates at its peak, 1b, zero=3 of 8")
    workload = replace(workload_for("1b", options), sequence=32 if options.tiny else 1 << 14)
    return _packed_rows(report, workload.sequence, lambda batch: _step(workload, batch, 1)["passing GiB"] * 2**30)


def context(options: Options) -> Report:
    report = Report("context: real memory of Llama 3 8B at 131,072 tokens, zero=3 on 8 ranks, recompute and kernels")
    workload = replace(workload_for("8b", options), sequence=64 if options.tiny else 1 << 17)
    whole, documents = _batch(workload.sequence), _batch(workload.sequence, workload.sequence // 5 + 1)
    rows = {"cp=1": (whole, 1), "cp=2": (whole, 2), "cp=8": (whole, 8), "cp=8, packed": (documents, 8)}
    for name, (batch, cp) in options.choose(rows).items():
        report.rows[name] = _step(workload, batch, cp, recompute=True, kernels=True)
    for column in ("kept GiB", "passing GiB"):
        report.compare(column, "cp=8", "cp=1")
    for cp in (2, 8):  # Keys are gathered under the first, and heads exchanged under the second.
        block = replace(workload, layers=1)
        flops = [_step(block, whole, cp, rank, kernels=True)["attention PFLOP"] for rank in range(cp)]
        report.ratios[f"attention FLOPs under cp={cp}: the busiest rank's / the mean"] = max(flops) * cp / sum(flops)
    return report


def _step(
    workload: Workload, batch: dict[str, torch.Tensor], cp: int, rank: int = 0, **options: Any
) -> dict[str, float]:
    from tests.cuda.kernels import ATTENTION, each_kernel

    gc.collect()
    kept, flops = [], []

    def loss_fn(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> Any:
        found = gradloom.causal_lm_loss(model, batch)
        kept.append(torch.cuda.memory_allocated())
        return found

    with null.first_rank_of(_RANKS):
        model = workload.model(torch.device("cuda"))
        engine = gradloom.parallelize(model, gradloom.Layout(zero=3, cp=cp), dtype=workload.dtype, **options)
        if rank:  # The null driver is always rank 0, but may take another's tokens and heads.
            engine.context_parallel.group.rank = rank
        optimizer = engine.optimizer(torch.optim.AdamW)
        for _ in range(3):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            flops.clear()
            with each_kernel(lambda kernel: flops.append(kernel.flops * (kernel.kind in ATTENTION))):
                engine.forward_backward(loss_fn, [batch])
            optimizer.step()
            optimizer.zero_grad()
        engine.close()
    sizes = {
        "kept GiB": kept[-1] - before,
        "passing GiB": torch.cuda.max_memory_allocated() - before,
        "reserved GiB": torch.cuda.max_memory_reserved(),
    }
    return {name: size / 2**30 for name, size in sizes.items()} | {"attention PFLOP": sum(flops) / 1e15}

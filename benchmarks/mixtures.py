"""Mixtures of experts: real steps on CPU ranks, and modelled ones of a large model."""

import gc
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import gradloom
from benchmarks.cpu import add_timings, workload_for
from benchmarks.measure import Place, on_ranks, slowest, time_steps
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import fsdp2, ours, transformers_ep
from benchmarks.workloads import Workload
from tests.cuda import null

_NODES, _RANKS = 8, 64


def throughput(options: Options) -> Report:
    report = Report("mixture: 4 of 32 experts a token, 2 ranks of 1 thread on gloo, fp32, in turns step by step")
    spread = "gradloom zero=3, ep=2"
    setups = {
        "FSDP2": fsdp2,
        "FSDP2, reducing once a step": partial(fsdp2, reduce_once=True),
        "transformers' ep": transformers_ep,
        "gradloom zero=3": partial(ours, layout={"zero": 3}),
        spread: partial(ours, layout={"zero": 3, "ep": 2}),
        "gradloom zero=1, ep=2": partial(ours, layout={"ep": 2}),
    }
    workload = workload_for("moe-cpu", options)
    found = on_ranks(Place(ranks=2), time_steps, workload, options.choose(setups), options.warmup, options.steps)
    add_timings(report, slowest(found), 2 * workload.tokens, real_values=True)
    for peer in list(setups)[:3]:
        report.compare("tokens/s", spread, peer)
    report.compare("tokens/s", "gradloom zero=3", "FSDP2")
    return report


def modelled_experts(options: Options) -> Report:
    report = Report("experts: MODELLED time and real memory, Qwen3-30B-A3B as rank 0 of 64 in 8 nodes, even routing")
    workload = workload_for("30b-a3b", options)
    for size in (1, 2):
        rows = {f"zero={zero}, ep={ep}, micro-batch {size}": (zero, ep) for zero, ep in ((3, 1), (3, 8), (1, 8))}
        for name, (zero, ep) in options.choose(rows).items():
            layout = gradloom.Layout(zero=zero, ep=ep)
            report.rows[name] = _modelled(replace(workload, micro_batch=size, count=8 // size), layout)
            if ep > 1:
                report.compare("tokens/s", name, next(iter(rows)))
    return report


def _modelled(workload: Workload, layout: gradloom.Layout) -> dict[str, float]:
    from tests.cuda.costs import modelled
    from tests.cuda.routing import even_routing

    gc.collect()
    torch.compiler.reset()
    with null.first_rank_of(_RANKS, _NODES), even_routing():
        fast: dict[str, Any] = {"compile": True, "kernels": True, "dtype": workload.dtype}
        model = workload.model(torch.device("meta"))
        blank = {name: torch.zeros((), device="cuda").expand(param.shape) for name, param in model.named_parameters()}
        engine = gradloom.parallelize(model, layout, weights=blank, **fast)
        optimizer = engine.optimizer(torch.optim.AdamW)
        batches = [{"input_ids": ids} for ids in workload.batches(torch.device("cuda"), 0)]

        def step() -> None:
            engine.forward_backward(gradloom.causal_lm_loss, batches)
            engine.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()

        step()
        step()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with modelled() as costs, null.counting() as counts:
            spent = costs.measure(step)
        engine.close()
    return {
        "tokens/s": 1e3 * workload.tokens / spent.total,
        "ms/step": spent.total,
        "idle ms": spent.idle,
        "host syncs a layer's call": (counts["host sync"] + counts["event sync"]) / (workload.layers * workload.count),
        "reserved GiB": torch.cuda.max_memory_reserved() / 2**30,
    }

"""The suites that run on the null driver: a model of the device's time, and the host's real time."""

import gc
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.measure import Setup
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import Trainer, fsdp2, ours
from benchmarks.workloads import Workload
from tests.cuda import null
from tests.cuda.costs import modelled
from tests.cuda.symmetric import symmetric_memory

PEER, COMPILED, TUNED = "FSDP2 + compile", "gradloom + compile", "gradloom, tuned"
# Tokens per second of `1b` on one H200, with torch 2.11.
MEASURED = {"FSDP2": 44_000, PEER: 56_900}
_TRUSTED = 0.1
# The model has no host, so it can't tell when a graph pays.
_tuned = partial(ours, tune=True, cuda_graph=False)


@contextmanager
def _started(setup: Setup, workload: Workload) -> Iterator[Trainer]:
    """After its first steps, in which tuning chooses by modelled times."""
    device = torch.device("cuda", torch.cuda.current_device())
    trainer = setup(workload, device)
    with modelled() if trainer.engine and trainer.engine.options.tune else nullcontext():
        trainer.step(workload.batches(device, 0))
    trainer.step(workload.batches(device, 0))
    yield trainer
    if trainer.engine:
        trainer.engine.close()


def model_step(setup: Setup, workload: Workload, ranks: int, nodes: int = 1) -> dict[str, float]:
    torch.compiler.reset()
    gc.collect()
    with null.first_rank_of(ranks, nodes), _started(setup, workload) as trainer:
        step = partial(trainer.step, workload.batches(torch.device("cuda"), 0))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with modelled() as costs:
            step()
            spent = costs.measure(step)
    return {
        "tokens/s": 1e3 * workload.tokens / spent.total,
        "ms/step": spent.total,
        "idle ms": spent.idle,
        "idle / busy": spent.idle / (spent.total - spent.idle),
        "allocated GiB": torch.cuda.max_memory_allocated() / 2**30,
        "reserved GiB": torch.cuda.max_memory_reserved() / 2**30,
    }


def calibration(options: Options) -> Report:
    report = Report("calibration: the cost model against a real H200, 1b on one rank")
    for name, setup in options.choose({"FSDP2": fsdp2, PEER: partial(fsdp2, compile=True)}).items():
        rate = model_step(setup, workload_for("1b", options), 1)["tokens/s"]
        report.rows[name] = {"modelled tokens/s": rate, "measured tokens/s": MEASURED[name]}
        ratio = report.ratios[f"modelled / measured: {name}"] = rate / MEASURED[name]
        if abs(ratio - 1) > _TRUSTED and not options.tiny:
            report.failures[name] = f"the model is off by more than {_TRUSTED:.0%}, so don't trust its other figures"
    return report


def throughput(options: Options) -> Report:
    report = Report("1b-modelled: MODELLED time and real memory, zero=3 as rank 0 of 8")
    setups = {
        PEER: partial(fsdp2, compile=True),
        COMPILED: partial(ours, layout={"zero": 3}, compile=True),
        TUNED: partial(_tuned, layout={"zero": 3}),
    }
    for name, setup in options.choose(setups).items():
        report.rows[name] = model_step(setup, workload_for("1b", options), 8)
    packed = {f"packed: {PEER}": partial(fsdp2, compile=True, attention="varlen"), f"packed: {TUNED}": setups[TUNED]}
    for name, setup in options.choose(packed).items():
        report.rows[name] = model_step(setup, workload_for("1b-packed", options), 8)
    for column in ("tokens/s", "allocated GiB", "reserved GiB"):
        report.compare(column, TUNED, PEER)
        report.compare(column, *reversed(packed))
    return report


def idle(options: Options) -> Report:
    report = Report("idle: MODELLED waits of the compute stream, Llama 3 8B, compiled")
    workload, split = workload_for("8b", options), {"tp": 2 if options.tiny else 8, "sequence_parallel": True}
    rows = {
        "tp=8, no overlap": (split, {}, 1),
        "tp=8, overlap by NCCL": (split, {"tp_overlap": True}, 1),
        "tp=8, overlap by symmetric memory": (split, {"tp_overlap": True}, 1),
        "zero=1, two nodes as replicas": ({"zero": 1, "replicas": 2}, {}, 2),
    }
    for name, (layout, more, nodes) in options.choose(rows).items():
        with symmetric_memory() if "symmetric" in name else nullcontext():
            found = model_step(partial(ours, layout=layout, compile=True, **more), workload, 8 * nodes, nodes)
        report.rows[name] = {column: found[column] for column in ("ms/step", "idle ms", "idle / busy")}
    report.compare("ms/step", "tp=8, overlap by symmetric memory", "tp=8, no overlap")
    return report


def host(options: Options) -> Report:
    report = Report("host: the host's real time for a step of 135m, zero=3 as rank 0 of 8, no graph, in turns")
    workload = workload_for("135m", options)
    setups = options.choose({TUNED: partial(_tuned, layout={"zero": 3}), PEER: partial(fsdp2, compile=True)})
    batches = workload.batches(torch.device("cuda"), 0)
    seconds: dict[str, list[float]] = {name: [] for name in setups}
    with null.first_rank_of(8), ExitStack() as stack:
        trainers = {name: stack.enter_context(_started(setup, workload)) for name, setup in setups.items()}
        for _ in range(options.warmup + 3 * options.steps):
            for name, trainer in trainers.items():
                with null.counting() as counts:
                    start = time.perf_counter()
                    trainer.step(batches)
                    seconds[name].append(time.perf_counter() - start)
                report.rows[name] = {"launches": counts["launches"]}
    for name, found in seconds.items():
        report.rows[name]["host ms"] = 1e3 * statistics.median(found[options.warmup :])
    report.compare("host ms", TUNED, PEER)
    return report


def _whole_logprobs(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    ids = batch["input_ids"]
    logits = model(ids).logits.float().flatten(0, 1)
    return -F.cross_entropy(logits, F.pad(ids[:, 1:], (0, 1), value=-100).flatten(), reduction="none").view(ids.shape)


def dpo(options: Options) -> Report:
    report = Report("dpo: the loss's real peak memory, for one pair of 2 x 2,048 tokens at Llama 3 8B's head, zero=1")
    # With no blocks, all that a step adds is the loss's.
    workload, device = workload_for("8b", options), torch.device("cuda")
    workload = replace(workload, layers=0, micro_batch=2, sequence=min(workload.sequence, 2048), count=1)
    ours = gradloom.token_logprobs
    rows = {
        "whole logits": (_whole_logprobs, False),
        "token_logprobs": (ours, False),
        "token_logprobs, kernels": (ours, True),
    }
    for name, (logprobs, kernels) in options.choose(rows).items():
        gc.collect()
        with null.first_rank_of(8):
            models = workload.model(device), workload.model(device).requires_grad_(False)
            engines = [gradloom.parallelize(model, dtype=workload.dtype, kernels=kernels) for model in models]
            batch = {"input_ids": workload.batches(device, 0)[0]}
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with torch.no_grad():
                reference = logprobs(models[1], batch)
            chosen, rejected = (logprobs(models[0], batch) - reference).sum(dim=1)
            (-F.logsigmoid(0.1 * (chosen - rejected))).backward()
            report.rows[name] = {"peak GiB": (torch.cuda.max_memory_allocated() - before) / 2**30}
            for engine in engines:
                engine.close()
    for name in list(rows)[1:]:
        report.compare("peak GiB", name, "whole logits")
    return report


def muon(options: Options) -> Report:
    report = Report("muon: MODELLED time and real memory, Llama 3 8B, half a million tokens a step, rank 0 of 8")
    workload = replace(workload_for("8b", options), count=2 if options.tiny else 8)
    fast = dict.fromkeys(("compile", "kernels", "merge_gemms"), torch.cuda.is_available())
    for zero in (1, 3):
        rows = {f"zero={zero}, {name}": name == "Muon" for name in ("AdamW", "Muon")}
        for name, muon in options.choose(rows).items():
            with null.peers_hold_the_rest():
                report.rows[name] = model_step(partial(ours, layout={"zero": zero}, muon=muon, **fast), workload, 8)
        report.compare("ms/step", *reversed(rows))
    return report

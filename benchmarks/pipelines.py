"""Pipelines: real steps on CPU ranks beside torch's, and single stages of a large model on the null driver."""

import gc
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

import gradloom
from benchmarks.cpu import add_timings, workload_for
from benchmarks.measure import Place, on_ranks, slowest, time_steps
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import ADAMW, Trainer, cross_entropy, ours
from benchmarks.workloads import Workload
from gradloom.pipeline.schedules import NAMES, Name, PipelineSchedule

_PEERS: dict[str, tuple[type, Name]] = {
    "torch 1F1B": (pipelining.Schedule1F1B, "1f1b"),
    "torch interleaved": (pipelining.ScheduleInterleaved1F1B, "interleaved"),
    "torch interleaved zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, "interleaved"),
    "torch ZBV": (pipelining.ScheduleZBVZeroBubble, "zbv"),
}


def throughput(options: Options) -> Report:
    report = Report("pipeline: 2 stages of 1 thread on gloo, 4 micro-batches, fp32, in turns step by step")
    setups = {name: partial(_torch, kind=kind, like=like) for name, (kind, like) in _PEERS.items()}
    setups |= {f"gradloom {name}": partial(_ours, pp_schedule=name) for name in NAMES}
    workload = workload_for("cpu", options)
    workload = replace(workload, layers=max(workload.layers, 4), count=4)
    found = on_ranks(Place(ranks=2), time_steps, workload, options.choose(setups), options.warmup, options.steps)
    add_timings(report, slowest(found), workload.tokens, real_values=False)
    for peer in _PEERS:
        report.compare("tokens/s", "gradloom zbv", peer)
    report.compare("tokens/s", "gradloom 1f1b", "torch 1F1B")
    return report


def _ours(workload: Workload, device: torch.device, **options: Any) -> Trainer:
    trainer, batches = ours(workload, device, {"pp": dist.get_world_size()}, **options), workload.batches(device, 0)
    return replace(trainer, step=lambda _: trainer.step(batches))


class _Chunk(nn.Module):
    """A Llama cut by hand, as torch needs it."""

    def __init__(self, model: Any, number: int, count: int) -> None:
        super().__init__()
        decoder, size = model.model, len(model.model.layers) // count
        self.embed = decoder.embed_tokens if number == 0 else nn.Identity()
        self.layers, self.rotary = decoder.layers[number * size : (number + 1) * size], decoder.rotary_emb
        self.head = nn.Sequential(decoder.norm, model.lm_head) if number == count - 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        positions = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=positions)
        return self.head(x)


def _torch(workload: Workload, device: torch.device, kind: type, like: Name) -> Trainer:
    size, model, ids = dist.get_world_size(), workload.model(device), torch.cat(workload.batches(device, 0))
    shape, group = PipelineSchedule(like, size, size * (1 + (like != "1f1b"))), dist.new_group()
    own = shape.chunks_of(dist.get_rank())
    chunks = nn.ModuleList(_Chunk(model, number, shape.chunks) for number in own)
    stages = [
        pipelining.PipelineStage(chunk, number, shape.chunks, device, group=group)
        for chunk, number in zip(chunks, own, strict=True)
    ]
    schedule = kind(stages if len(stages) > 1 else stages[0], workload.count, loss_fn=cross_entropy)
    optimizer = torch.optim.AdamW(params := list(chunks.parameters()), **ADAMW)

    def step(_: list[Tensor]) -> Tensor:
        losses: list[Tensor] = []
        scoring = {"target": ids, "losses": losses} if shape.chunks - 1 in own else {}
        schedule.step(*[ids] * (0 in own), **scoring, return_outputs=False)
        square = nn.utils.get_total_norm([param.grad for param in params], foreach=True).square()
        dist.all_reduce(square, group=group)
        nn.utils.clip_grads_with_norm_(params, 1.0, square.sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().detach() if losses else square

    return Trainer(step, chunks, optimizer)


def stages(options: Options) -> Report:
    report = Report("stages: real memory and host syncs of Llama 3 70B, tp=8 and pp=4, 8 rows of 8,192 tokens")
    workload = workload_for("70b", options)
    workload = replace(workload, layers=max(workload.layers, 8))
    rows = {f"{name}, stage {stage}": (name, stage) for name in ("1f1b", "zbv") for stage in (0, 1, 3)}
    for name, (schedule, stage) in options.choose(rows).items():
        report.rows[name] = _stage(workload, schedule, stage, 2 if options.tiny else 8)
    return report


def _stage(workload: Workload, schedule: Name, stage: int, tp: int) -> dict[str, float]:
    from tests.cuda import null
    from tests.cuda.neighbours import simulated_neighbours
    from tests.cuda.races import checking_races

    gc.collect()
    torch.cuda.empty_cache()
    with null.first_rank_of(4 * tp, 4, rank=stage * tp), simulated_neighbours(workload.micro_batch, workload.sequence):
        model, layout = workload.model(torch.device("meta")), gradloom.Layout(tp=tp, sequence_parallel=True, pp=4)
        blank = {name: torch.zeros((), device="cuda").expand(param.shape) for name, param in model.named_parameters()}
        settings: dict[str, Any] = {"dtype": workload.dtype, "kernels": True, "tp_overlap": True}
        engine = gradloom.parallelize(model, layout, weights=blank, pp_schedule=schedule, **settings)
        optimizer = engine.optimizer(torch.optim.AdamW)
        batches = [{"input_ids": ids.pin_memory()} for ids in workload.batches(torch.device("cpu"), 0)]

        def step() -> None:
            engine.forward_backward(gradloom.causal_lm_loss, batches)
            engine.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()

        step()
        step()
        with null.counting() as counts:
            torch.cuda.reset_peak_memory_stats()
            step()
        peaks = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
        with checking_races():
            step()
        engine.close()
    return {
        "allocated GiB": peaks[0],
        "reserved GiB": peaks[1],
        "host syncs": counts["host sync"] + counts["event sync"],
        "races": null.take_faults().total(),
    }

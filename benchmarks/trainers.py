"""transformers' Trainer on gradloom, beside the same Trainer on FSDP2."""

import os
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradloom
from benchmarks.cpu import add_timings, workload_for
from benchmarks.measure import Place, Timing, on_ranks, slowest
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.workloads import Workload

PEER, ONCE = "Trainer on FSDP2", "Trainer on FSDP2, reducing once a step"
ALIKE = "Trainer on gradloom zero=3, negotiate=False"
ROWS = {
    PEER: False,
    ONCE: True,
    **{f"Trainer on gradloom zero={zero}": {"layout": gradloom.Layout(zero=zero)} for zero in (1, 3)},
    # Like FSDP2, and like gradloom on GPUs, this takes for granted that all ranks run the same modules.
    ALIKE: {"layout": gradloom.Layout(zero=3), "negotiate": False},
}
_TURN = 3
"""Steps in one call of `train`. The first warms up."""


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        now = time.perf_counter()
        if state.global_step > 1:
            self.seconds.append(now - self._last)
        self._last = now


def _on_fsdp2(model: Any, reduce_once: bool, **arguments: Any) -> transformers.Trainer:
    """By hand, because accelerate has FSDP only on accelerators."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    trainer = transformers.Trainer(model, **arguments)
    accelerator = trainer.accelerator
    accelerator.prepare_model = lambda model, *_, **__: model
    if reduce_once:
        model.register_forward_pre_hook(lambda *_: model.set_requires_gradient_sync(accelerator.sync_gradients))
    return trainer


def _time(device: torch.device, workload: Workload, rows: dict[str, Any], turns: int) -> dict[str, Timing]:
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    samples = [row for source in range(2 * _TURN) for ids in workload.batches(device, source) for row in ids]
    trainers, clocks, losses = {}, {name: _Clock() for name in rows}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, how in rows.items():
            args = transformers.TrainingArguments(
                folder,
                use_cpu=True,
                max_steps=_TURN,
                per_device_train_batch_size=workload.micro_batch,
                gradient_accumulation_steps=workload.count,
                save_strategy="no",
                disable_tqdm=True,
            )
            data = [{"input_ids": row, "labels": row} for row in samples]
            given = {"model": workload.model(device), "args": args, "train_dataset": data, "callbacks": [clocks[name]]}
            if isinstance(how, dict):
                trainers[name] = gradloom.parallel_trainer(transformers.Trainer, **how)(**given)
            else:
                trainers[name] = _on_fsdp2(reduce_once=how, **given)
            trainers[name].remove_callback(transformers.PrinterCallback)
        for _ in range(turns):
            for name, trainer in trainers.items():
                losses.setdefault(name, trainer.train().training_loss)
    return {
        name: Timing(seconds=clock.seconds, first_loss=losses[name], finite=True, reserved_gib=None, tuned=None)
        for name, clock in clocks.items()
    }


def throughput(options: Options) -> Report:
    report = Report("trainer: transformers' Trainer on 2 ranks of 1 thread on gloo, fp32, in turns")
    workload = workload_for("cpu", options)
    found = on_ranks(Place(ranks=2), _time, workload, options.choose(ROWS), -(-options.steps // (_TURN - 1)))
    add_timings(report, slowest(found), 2 * workload.tokens, real_values=True)
    report.compare("tokens/s", "Trainer on gradloom zero=3", PEER)
    report.compare("tokens/s", ALIKE, PEER)
    report.compare("tokens/s", "Trainer on gradloom zero=1", ONCE)
    return report

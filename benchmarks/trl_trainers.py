"""TRL's trainers on gradloom, beside the stock classes with the same arguments, in one process."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import transformers
import trl
from datasets import Dataset

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.measure import Place, on_ranks
from benchmarks.options import Options
from benchmarks.post_training import EOS, Texts, spelt
from benchmarks.report import Report
from benchmarks.workloads import Workload

STOCK, OURS, KERNELS = "TRL", "gradloom", "gradloom, kernels"
_OUR_OPTIONS: dict[str, dict[str, Any]] = {OURS: {}, KERNELS: {"kernels": True}}
_GROUP = 8
_MOST_DISTANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
Made = tuple[type, dict[str, Any], dict[str, Any]]
"""A trainer's class, the arguments of its config, and its own other arguments."""


def _sft(texts: Texts) -> Made:
    rows = [{"prompt": spelt(texts.tokens()), "completion": spelt(texts.tokens())} for _ in range(24)]
    return trl.SFTTrainer, {"per_device_train_batch_size": 8, "max_length": 1100}, {"train_dataset": rows}


def _dpo(texts: Texts) -> Made:
    rows = [{key: spelt(texts.tokens()) for key in ("prompt", "chosen", "rejected")} for _ in range(12)]
    return trl.DPOTrainer, {"per_device_train_batch_size": 4, "max_length": 1100}, {"train_dataset": rows}


def _grpo(texts: Texts, accumulated: int = 1) -> Made:
    """The answers are fixed instead of generated."""
    prompts = {spelt(tokens): tokens for tokens in (texts.long_prompt() for _ in range(3))}
    answers = {prompt: [[*texts.tokens(), EOS] for _ in range(_GROUP)] for prompt in prompts}

    def rollout(asked: list[str], trainer: Any) -> dict[str, Any]:
        completions = [answers[prompt][index % _GROUP] for index, prompt in enumerate(asked)]
        return {"prompt_ids": [prompts[prompt] for prompt in asked], "completion_ids": completions, "logprobs": None}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(tokens[0] % 7) for tokens in completion_ids]

    settings = {"per_device_train_batch_size": _GROUP, "num_generations": _GROUP}
    given = {"train_dataset": [{"prompt": prompt} for prompt in prompts], "rollout_func": rollout}
    return trl.GRPOTrainer, settings | {"gradient_accumulation_steps": accumulated}, given | {"reward_funcs": reward}


WORKLOADS: dict[str, tuple[Callable[[Texts], Made], dict[str, dict[str, Any]]]] = {
    # With the changes of arguments for each further row of the stock class.
    "sft": (
        _sft,
        {"with packing": {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}},
    ),
    "dpo": (_dpo, {"one pair at a time": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}}),
    "grpo": (_grpo, {}),
    "grpo, shuffled groups": (lambda texts: _grpo(texts, accumulated=3), {}),
}


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.epochs: list[float] = []

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._began = _now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.epochs.append(_now() - self._began)


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _make(made: Made, workload: Workload, texts: Texts, folder: str, row: str, changes: dict[str, Any]) -> Any:
    cls, settings, given = made
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    common = {
        "use_cpu": device.type == "cpu",
        "bf16": workload.dtype == torch.bfloat16,
        "gradient_checkpointing": False,
        "num_train_epochs": 1,
        # With so large an epsilon the update is linear in the gradient, and doesn't magnify its rounding.
        "adam_epsilon": 1.0,
        "learning_rate": 0.1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = getattr(trl, cls.__name__.replace("Trainer", "Config"))(folder, **common | settings | changes)
    args._n_gpu = min(args.n_gpu, 1)  # With several GPUs in sight, the stock class would use DataParallel.
    given = given | {"train_dataset": Dataset.from_list(given["train_dataset"]), "processing_class": texts.tokenizer()}
    if cls is trl.DPOTrainer:
        given["ref_model"] = workload.model(device)
    if row in _OUR_OPTIONS:
        cls = gradloom.parallel_trainer(cls, **_OUR_OPTIONS[row])
    trainer = cls(model=workload.model(device), args=args, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _weights(trainer: Any, device: torch.device) -> torch.Tensor:
    state = trainer.engine.full_state_dict() if hasattr(trainer, "engine") else trainer.model.state_dict()
    return torch.cat([state[name].detach().to(device, torch.float32).flatten() for name in sorted(state)])


def _time(device: torch.device, name: str, workload: Workload, scale: float, turns: int) -> dict[str, dict[str, float]]:
    """Each row trains for one epoch in each turn. The first turn warms up, and gives the update."""
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", TQDM_DISABLE="1")
    texts = Texts(workload.vocabulary, scale)
    draw, others = WORKLOADS[name]
    made = draw(texts)
    ours = [OURS, KERNELS] if device.type == "cuda" else [OURS]
    rows = {STOCK: {}, **{f"{STOCK}, {label}": changes for label, changes in others.items()}}
    rows |= {row: {} for row in ours}
    clocks = {row: _Clock() for row in rows}
    distances = {}
    with tempfile.TemporaryDirectory() as folder, patch("trl.trainer.base_trainer.send_telemetry"):
        trainers = {row: _make(made, workload, texts, folder, row, changes) for row, changes in rows.items()}
        start = _weights(trainers[STOCK], device)
        for row, trainer in trainers.items():
            trainer.add_callback(clocks[row])
            trainer.train()
        expected = _weights(trainers[STOCK], device)
        for row in ours:
            distances[row] = float(torch.dist(_weights(trainers[row], device), expected) / torch.dist(start, expected))
        del start, expected
        for _ in range(turns):
            for trainer in trainers.values():
                trainer.train()
    results = {row: {"s/epoch": statistics.median(clock.epochs[1:])} for row, clock in clocks.items()}
    for row in ours:
        results[row] |= {"skipped": trainers[row].engine.skipped_share(), "update's distance": distances[row]}
    return results


def throughput(options: Options) -> Report:
    on_gpu = torch.cuda.is_available()
    workload = workload_for("1b" if on_gpu else "post-cpu", options)
    report = Report(f"trl: one process, {'1b in bf16' if on_gpu else '1 thread, fp32'}, in turns epoch by epoch")
    for name in options.choose(WORKLOADS):
        arguments = name, workload, 0.05 if options.tiny else 1.0, -(-options.steps // 3)
        (rows,) = on_ranks(Place(device="cuda" if on_gpu else "cpu"), _time, *arguments)
        report.rows |= {f"{name}: {row}": values for row, values in rows.items()}
        for own in (row for row in rows if row in _OUR_OPTIONS):
            for peer in (row for row in rows if row not in _OUR_OPTIONS):
                report.compare("s/epoch", f"{name}: {peer}", f"{name}: {own}")
            if not rows[own]["update's distance"] < _MOST_DISTANCE[workload.dtype]:
                report.failures[name] = "the updates differ"
    return report

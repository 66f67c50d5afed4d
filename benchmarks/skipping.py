"""Steps with `unpad` and `share_prefixes`, beside the same steps without. This needs no TRL, so it runs anywhere."""

import gc
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.measure import Place, on_ranks, timed
from benchmarks.options import Options
from benchmarks.post_training import Texts
from benchmarks.report import Report
from benchmarks.setups import ADAMW
from benchmarks.workloads import Workload
from gradloom.data import DataConfig, prepare
from gradloom.skipping.order import arrange

Batch = dict[str, Tensor]
ALL, SKIPS = "every token", "skipping"
_MICRO_BATCHES = 3
_MOST_DISTANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}


def _padded(pairs: list[tuple[list[int], list[int]]]) -> Batch:
    """From each sequence's prompt and answer."""
    ids = [torch.tensor(prompt + answer) for prompt, answer in pairs]
    labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in pairs]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def _answers(prompts: Callable[[Texts], list[list[int]]], count: int, texts: Texts) -> list[Batch]:
    """Each micro-batch has `count` answers to each of its prompts."""
    draws = (prompts(texts) for _ in range(_MICRO_BATCHES))
    return [_padded([(prompt, texts.tokens()) for _ in range(count) for prompt in drawn]) for drawn in draws]


def _chats(texts: Texts, seq_len: int) -> list[Batch]:
    """As `gradloom train` makes its micro-batches, of 4,096 tokens or one sample."""
    seq_len = max(int(seq_len * texts.scale), 128)
    size = max(1, int(4096 * texts.scale) // seq_len)
    with tempfile.TemporaryDirectory() as folder:
        texts.write_chats(Path(folder) / "chats.jsonl", 64)
        config = DataConfig(data=(f"{folder}/chats.jsonl",), cache_dir=folder)
        data = prepare(config, texts.tokenizer(), seq_len=seq_len, progress=False)
        order = arrange([data.documents(index) for index in range(_MICRO_BATCHES * size)], width=1024)
        return [data.batch(order[start : start + size]) for start in range(0, len(order), size)]


def _dense(texts: Texts) -> list[Batch]:
    shape = _MICRO_BATCHES, 4, max(int(512 * texts.scale), 8)
    ids = torch.randint(texts.vocabulary, shape, generator=torch.Generator().manual_seed(0))
    return [{"input_ids": rows, "attention_mask": torch.ones_like(rows)} for rows in ids]


def _dpo_loss(reference: Any, model: Any, batch: Batch) -> tuple[Tensor, int]:
    with torch.no_grad():
        before = gradloom.token_logprobs(reference, batch)
    chosen, rejected = (gradloom.token_logprobs(model, batch) - before).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).sum(), len(chosen)


def _grpo_loss(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    logprobs = gradloom.token_logprobs(model, batch)
    advantages = torch.linspace(-1, 1, len(logprobs), device=logprobs.device)
    return -(logprobs.sum(1) * advantages).sum(), (batch["labels"] != -100).sum()


WORKLOADS: dict[str, Callable[[Texts], list[Batch]]] = {
    "sft": partial(_answers, lambda texts: [texts.tokens() for _ in range(8)], 1),
    "dpo": partial(_answers, lambda texts: [texts.tokens() for _ in range(4)], 2),
    "grpo": partial(_answers, lambda texts: [texts.long_prompt()], 8),
    "chats": partial(_chats, seq_len=4096),  # To which the trainer's samples grow by default.
    "chats in 8k samples": partial(_chats, seq_len=8192),
    "nothing to skip": _dense,
}


class _Run:
    """One engine, with a reference for DPO."""

    def __init__(self, workload: Workload, device: torch.device, skips: bool, with_reference: bool) -> None:
        options: dict[str, Any] = {"dtype": workload.dtype, "device": device, "unpad": skips, "share_prefixes": skips}
        self.engine = gradloom.parallelize(workload.model(device), **options)
        self._optimizer = self.engine.optimizer(torch.optim.AdamW, **ADAMW | {"lr": 0.0})
        self._reference = workload.model(device).requires_grad_(False) if with_reference else None
        self._engines = [self.engine, *([gradloom.parallelize(self._reference, **options)] if with_reference else [])]

    def forward_backward(self, name: str, batches: list[Batch]) -> None:
        losses: dict[str, Any] = {"dpo": partial(_dpo_loss, self._reference), "grpo": _grpo_loss}
        self.engine.zero_grad()
        self.engine.forward_backward(losses.get(name, gradloom.causal_lm_loss), batches)

    def step(self, name: str, batches: list[Batch]) -> None:
        self.forward_backward(name, batches)
        self.engine.clip_grad_norm_(1.0)
        self.engine.step(self._optimizer)

    def close(self) -> None:
        for engine in self._engines:
            engine.close()


def _batches(name: str, workload: Workload, options: Options, pinned: bool) -> list[Batch]:
    batches = WORKLOADS[name](Texts(workload.vocabulary, 0.05 if options.tiny else 1.0))
    return [{key: value.pin_memory() if pinned else value for key, value in batch.items()} for batch in batches]


def _time(device: torch.device, workload: Workload, options: Options) -> dict[str, dict[str, float]]:
    names = options.choose(WORKLOADS)
    runs = {row: _Run(workload, device, row == SKIPS, "dpo" in names) for row in (ALL, SKIPS)}
    results = {}
    for name in names:
        batches = _batches(name, workload, options, pinned=device.type == "cuda")
        gradients = {}
        for row, run in runs.items():  # This also warms up.
            run.forward_backward(name, batches)
            gradients[row] = torch.cat([entry.grad.flatten() for entry in run.engine.entries])
        distance = float((gradients[SKIPS] - gradients[ALL]).norm() / gradients[ALL].norm())
        del gradients
        seconds: dict[str, list[float]] = {row: [] for row in runs}
        for _ in range(-(-options.steps // 3)):
            for row, run in runs.items():
                run.engine.skipped_share()
                seconds[row].append(timed(device, partial(run.step, name, batches))[0])
        results |= {f"{name}: {row}": {"ms/step": 1e3 * statistics.median(seconds[row])} for row in runs}
        results[f"{name}: {SKIPS}"] |= {"skipped": runs[SKIPS].engine.skipped_share(), "gradient's distance": distance}
    return results


def measured(size: str, options: Options) -> Report:
    workload = workload_for(size, options)
    device = "cuda" if size == "1b" and torch.cuda.is_available() else "cpu"
    report = Report(f"skipping: {size} on one rank, uncompiled, {_MICRO_BATCHES} micro-batches a step, in turns")
    (report.rows,) = on_ranks(Place(device=device), _time, workload, options)
    for name in options.choose(WORKLOADS):
        report.compare("ms/step", f"{name}: {ALL}", f"{name}: {SKIPS}")
        if report.rows[f"{name}: {SKIPS}"]["gradient's distance"] > _MOST_DISTANCE[workload.dtype]:
            report.failures[name] = "the gradients differ"
    return report


def modelled(options: Options) -> Report:
    from tests.cuda import costs, null

    report = Report("skipping-modelled: 1b on one rank, uncompiled. Times are modelled, and memory is real")
    workload, device = workload_for("1b", options), torch.device("cuda", torch.cuda.current_device())
    for name in options.choose(WORKLOADS):
        batches = _batches(name, workload, options, pinned=True)
        for row in (ALL, SKIPS):
            gc.collect()
            torch.cuda.empty_cache()
            with null.first_rank_of(1):
                run = _Run(workload, device, row == SKIPS, with_reference=name == "dpo")
                run.step(name, batches)
                torch.cuda.reset_peak_memory_stats()
                with costs.modelled() as model:
                    spent = model.measure(partial(run.step, name, batches))
                run.close()
            del run
            report.rows[f"{name}: {row}"] = {
                "ms/step": spent.total,
                "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
            }
        report.compare("ms/step", f"{name}: {ALL}", f"{name}: {SKIPS}")
    return report

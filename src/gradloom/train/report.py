"""Turns a step's readings into its record, and sends that to metrics.jsonl, the display and TensorBoard."""

import math
from typing import Any

import torch

from gradloom.train.curves import draw_curves
from gradloom.train.display import Display
from gradloom.train.folder import MetricsFile, RunFolder
from gradloom.train.job import Job
from gradloom.train.meter import flops_per_token, peak_flops, peak_memory
from gradloom.train.trackers import Trackers


class NullReporter:
    """The report of every rank but 0."""

    def say(self, text: str) -> None: ...
    def show(self, text: str) -> None: ...
    def start(self, done: int) -> None: ...
    def step(self, reading: dict[str, Any]) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Reporter(NullReporter):
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._job, self._folder = job, folder
        self._device = torch.device(job.config.device)
        self._display = Display(folder.path / "log.txt", job.config.steps, job.config.log_interval)
        self._metrics: MetricsFile | None = None
        self._trackers: Trackers | None = None
        known = job.config.device == "cuda" and job.config.dtype == "bf16"
        peak, work = peak_flops(torch.cuda.get_device_name()) if known else None, flops_per_token(job)
        self._mfu_per_token_per_s = work / (peak * job.world_size) if peak and work else None

    def say(self, text: str) -> None:
        self._display.say(text)

    def show(self, text: str) -> None:
        self._display.show(text)

    def start(self, done: int) -> None:
        """`done` is the step that the run goes on from; records of later ones are dropped."""
        self._metrics = MetricsFile(self._folder.metrics, done)
        self._trackers = Trackers(self._job.config, self._folder, done, self.say)
        self._display.start(done)

    def step(self, reading: dict[str, Any]) -> None:
        assert self._metrics is not None
        record = self._record(reading)
        step = record["step"]
        self._metrics.write(record)
        self._say_held_out(record, "initial_eval", 0)
        self._display.step(record)
        if record.get("skipped"):
            self._say_skipped(record)
        self._say_held_out(record, "eval", step)
        if self._trackers is not None:
            self._trackers.log(record)

    def _record(self, reading: dict[str, Any]) -> dict[str, Any]:
        config = self._job.config
        speed = config.global_batch_size * config.seq_len / max(reading["step_time_s"], 1e-9)
        record = {key: reading[key] for key in ("step", "loss", "grad_norm", "lr")} | {"tokens_per_s": speed} | reading
        record["scored_tokens"] = int(record["scored_tokens"])
        record["tokens"] = record["samples"] * config.seq_len
        record["epoch"] = record["samples"] / self._job.data.samples_per_epoch
        record["memory_gib"] = peak_memory(self._device) / 2**30
        if self._mfu_per_token_per_s:
            record["mfu"] = speed * self._mfu_per_token_per_s
        for name in ("initial_eval", "eval"):
            if (loss := record.get(f"{name}_loss")) is not None:
                record[f"{name}_perplexity"] = math.inf if loss > 700 else math.exp(loss)
        return record

    def _say_skipped(self, record: dict[str, Any]) -> None:
        job, step = self._job, record["step"]

        def sample(number: int) -> dict[str, Any]:
            ids = job.data.batch([number])["input_ids"][0].tolist()
            text = None if job.tokenizer is None else job.tokenizer.decode([i for i in ids if i < known])
            return {"sample": number, "text": text, "input_ids": ids}

        known = 0 if job.tokenizer is None else len(job.tokenizer)
        numbers = range(record["samples"] - job.config.global_batch_size, record["samples"])
        file = self._folder.write_skipped(step, map(sample, numbers))
        if record.get("spike"):
            why = f"the gradient's norm of {record['grad_norm']:.3g} is far above its recent values"
        else:
            why = f"the gradient is not finite, first in {record['first_nonfinite']}"
        self.say(f"Skipped step {step}: {why}. Its samples are in {file}.")

    def _say_held_out(self, record: dict[str, Any], name: str, step: int) -> None:
        if f"{name}_loss" in record:
            when = f"after step {step}" if step else "before training"
            self.say(
                f"held-out loss {record[f'{name}_loss']:.4f}  perplexity {record[f'{name}_perplexity']:.4g}  {when}"
            )

    def sync(self) -> None:
        assert self._metrics is not None
        self._metrics.sync()

    def close(self) -> None:
        self._display.stop()
        if self._trackers is not None:
            self._trackers.close()
            self._trackers = None
        if self._metrics is not None:
            self._metrics.close()
            self._metrics = None
            try:
                draw_curves(self._folder.metrics, self._folder.path / "curves.png")
            except Exception as error:  # A picture must not cost the model, or hide the error that ended the run.
                self.say(f"No picture of the curves: {error}")

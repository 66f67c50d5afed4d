"""What rank 0 tells of a run: each step's record, the lines and the bar that it shows, and the closing picture."""

import contextlib
import math
import re
import sys
import time
from collections import defaultdict, deque
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from gradloom.core.claims import check_owned
from gradloom.core.errors import GradloomError, printable
from gradloom.planner.hardware import peak_flops
from gradloom.train.folder import MetricsFile, RunFolder, read_metrics, writing
from gradloom.train.job import Job
from gradloom.train.meter import flops_per_token, peak_memory
from gradloom.train.trackers import Trackers

_SECONDS_BETWEEN_LINES = 3.0
_STEPS_REMEMBERED = 5000
_MOST_POINTS = 2000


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
        self._job = job
        self._folder = folder
        self._device = torch.device(job.config.device)
        self._display = Display(folder.path / "log.txt", job.config.steps, job.config.log_interval)
        self._metrics: MetricsFile | None = None
        self._trackers: Trackers | None = None
        known = job.config.device == "cuda" and job.config.dtype == "bf16"
        peak = peak_flops(torch.cuda.get_device_name()) if known else None
        work = flops_per_token(job)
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
        speed = config.global_batch_size * config.sample_size / max(reading["step_time_s"], 1e-9)
        record = {key: reading[key] for key in ("step", "loss", "grad_norm", "lr")} | {"tokens_per_s": speed} | reading
        record["scored_tokens"] = int(record["scored_tokens"])
        record["tokens"] = record["samples"] * config.sample_size
        record["epoch"] = record["samples"] / self._job.data.samples_per_epoch
        record["memory_gib"] = peak_memory(self._device) / 2**30
        if self._mfu_per_token_per_s:
            record["mfu"] = speed * (1 - record.get("skipped_token_share", 0)) * self._mfu_per_token_per_s
        for name in ("initial_eval", "eval"):
            if (loss := record.get(f"{name}_loss")) is not None and not self._job.data.pairs:
                record[f"{name}_perplexity"] = math.inf if loss > 700 else math.exp(loss)
        return record

    def _say_skipped(self, record: dict[str, Any]) -> None:
        job = self._job
        step = record["step"]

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
            self.say(f"held-out {describe_held_out(record, f'{name}_')}  {when}")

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


def describe_held_out(record: dict[str, Any], prefix: str = "") -> str:
    formats = {"loss": ".4f", "perplexity": ".4g", "margin": ".4f", "accuracy": ".1%"}
    return "  ".join(f"{key} {record[prefix + key]:{form}}" for key, form in formats.items() if prefix + key in record)


def describe(record: dict[str, Any], *, brief: bool = False) -> str:
    parts = [f"loss {record['loss']:.4f}"]
    if "margin" in record:
        parts += [f"margin {record['margin']:.3f}", f"accuracy {record['accuracy']:.0%}"]
    if not brief:
        parts += [f"{key} {value:.4f}" for key, value in record.items() if re.fullmatch(r"mtp_\d+_loss", key)]
        parts += [f"grad norm {record['grad_norm']:.3g}", f"lr {record['lr']:.2e}"]
        if record.get("skipped_token_share"):
            parts.append(f"{record['skipped_token_share']:.0%} of tokens skipped")
    parts += [f"{record['tokens_per_s']:,.0f} tokens/s", f"{record['memory_gib']:.2f} GiB"]
    if "mfu" in record:
        parts.append(f"MFU {record['mfu']:.1%}")
    return "  ".join(parts)


class Pace:
    """Steps by the wall clock, so that evaluations and saves count. The first, which compiles, does not."""

    def __init__(self) -> None:
        self._marks: deque[tuple[int, float]] = deque(maxlen=_STEPS_REMEMBERED)

    def note(self, step: int, now: float) -> None:
        self._marks.append((step, now))

    def seconds_until(self, last_step: int) -> float | None:
        first, began = self._marks[0]
        step, now = self._marks[-1]
        return (now - began) / (step - first) * (last_step - step) if step > first else None


class Display:
    def __init__(self, log: Path, steps: int, interval: int | None) -> None:
        self._log = log
        self._steps = steps
        self._interval = interval
        self._progress: Progress | None = None
        self._last_line = -math.inf
        self._pace = Pace()

    def say(self, text: str) -> None:
        self._record(text)
        self.show(text)

    def show(self, text: str) -> None:
        """Prints `text`, and leaves it out of log.txt."""
        encoding = sys.stdout.encoding or "utf-8"
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        # A closed pipe or terminal is no reason to lose a run.
        with contextlib.suppress(OSError):
            if self._progress is not None:
                self._progress.console.out(text, highlight=False)
            else:
                print(text, flush=True)

    def _record(self, text: str) -> None:
        with contextlib.suppress(OSError, GradloomError):
            check_owned(self._log)
            with self._log.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(printable(text) + "\n")

    def start(self, done: int) -> None:
        console = Console()
        if not sys.stdout.isatty() or console.is_dumb_terminal or done >= self._steps:
            return
        self._progress = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=console,
            expand=True,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,
        )
        self._task = self._progress.add_task("starting", total=self._steps, completed=done)
        self._progress.start()

    def step(self, record: dict[str, Any]) -> None:
        step = record["step"]
        now = time.monotonic()
        self._pace.note(step, now)
        if self._progress is not None:
            self._progress.update(self._task, completed=step, description=describe(record, brief=True))
        if self._interval:
            due = step % self._interval == 0
        else:
            due = self._steps <= 20 or now - self._last_line >= _SECONDS_BETWEEN_LINES
        if due or step in (1, self._steps):
            self._last_line = now
            left = self._pace.seconds_until(self._steps)
            ending = f"  {timedelta(seconds=round(left))} left" if left else ""
            self.say(f"step {step:>{len(str(self._steps))}}/{self._steps}  {describe(record)}{ending}")
        if step == self._steps:
            self.stop()

    def stop(self) -> None:
        if self._progress is not None:
            with contextlib.suppress(OSError):
                self._progress.stop()
            self._progress = None


def draw_curves(metrics: Path, picture: Path) -> None:
    # No pyplot: it would choose a backend for the whole process.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

    series, skipped = _read(metrics)
    figure = Figure(figsize=(13, 3.8), dpi=110, layout="constrained")
    loss, norm, speed = figure.subplots(1, 3, sharex=True)
    _line(loss, series["loss"], label="training", color="#1f77b4")
    if series["eval_loss"]:
        loss.plot(*zip(*series["eval_loss"], strict=True), "o-", markersize=4, label="held-out", color="#ff7f0e")
    depths = sorted(key for key in series if key.startswith("mtp_"))
    for index, key in enumerate(depths):
        _line(loss, series[key], label=f"MTP depth {key.split('_')[1]}", color=f"C{index + 4}")
    if series["eval_loss"] or depths:
        loss.legend(frameon=False)
    _line(norm, series["grad_norm"], color="#2ca02c")
    _line(speed, series["tokens_per_s"], color="#555555")
    if skipped:
        where = norm.get_xaxis_transform()
        norm.plot(skipped, [0.96] * len(skipped), "x", color="#d62728", transform=where, label="skipped step")
        norm.legend(frameon=False)
    norm.set_ylim(bottom=0)
    speed.set_ylim(bottom=0)
    speed.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes, title in ((loss, "Loss"), (norm, "Gradient norm, before clipping"), (speed, "Tokens per second")):
        axes.set_title(title, loc="left")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    aside = picture.with_name(f".{picture.name}.partial")
    with writing(picture):
        figure.savefig(aside, format="png")
        aside.replace(picture)


def _read(metrics: Path) -> tuple[dict[str, list[tuple[int, float]]], list[int]]:
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    skipped = []
    for record, _ in read_metrics(metrics):
        if record.get("initial_eval_loss") is not None:
            series["eval_loss"].append((0, record["initial_eval_loss"]))
        for key, value in record.items():
            if value is not None and (key in ("loss", "eval_loss", "grad_norm", "tokens_per_s") or key[:4] == "mtp_"):
                series[key].append((record["step"], value))
        if record.get("skipped"):
            skipped.append(record["step"])
    return series, skipped


def _line(axes: Any, points: list[tuple[int, float]], *, color: str, label: str | None = None) -> None:
    """A long run is drawn as means, inside a band that keeps its spikes."""
    if not points:
        return
    steps, values = np.array(points, dtype=float).T
    if len(points) > _MOST_POINTS:
        starts = np.linspace(0, len(points), _MOST_POINTS, endpoint=False).astype(int)
        steps = steps[starts]
        low = np.minimum.reduceat(values, starts)
        high = np.maximum.reduceat(values, starts)
        values = np.add.reduceat(values, starts) / np.diff(starts, append=len(points))
        axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
    axes.plot(steps, values, color=color, label=label, linewidth=1.2, marker="." if len(points) < 30 else None)

"""What a run shows: a live bar on a terminal, plain lines anywhere else, and the same lines in log.txt."""

import contextlib
import math
import re
import sys
import time
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from gradloom.core.claims import check_owned
from gradloom.core.errors import GradloomError, printable

_SECONDS_BETWEEN_LINES = 3.0
_STEPS_REMEMBERED = 5000


def describe(record: dict[str, Any], *, brief: bool = False) -> str:
    parts = [f"loss {record['loss']:.4f}"]
    if not brief:
        parts += [f"{key} {value:.4f}" for key, value in record.items() if re.fullmatch(r"mtp_\d+_loss", key)]
        parts += [f"grad norm {record['grad_norm']:.3g}", f"lr {record['lr']:.2e}"]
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
        (first, began), (step, now) = self._marks[0], self._marks[-1]
        return (now - began) / (step - first) * (last_step - step) if step > first else None


class Display:
    def __init__(self, log: Path, steps: int, interval: int | None) -> None:
        self._log, self._steps, self._interval = log, steps, interval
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
        step, now = record["step"], time.monotonic()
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

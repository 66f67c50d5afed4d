"""A bar on a terminal, an occasional line elsewhere, and nothing at all for work that is over at once."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradloom.core.errors import printable

_QUIET_SECONDS = 0.5
_LINE_SECONDS = 10.0


class Progress:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def say(self, text: str) -> None:
        if self._enabled:
            print(printable(text), file=sys.stderr, flush=True)

    @contextmanager
    def task(self, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the bytes done so far."""
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        row = bar.add_task(printable(label), total=total_bytes)
        started = said = time.monotonic()

        def update(done: int) -> None:
            nonlocal said
            now = time.monotonic()
            if not self._enabled or now - started < _QUIET_SECONDS:
                return
            if console.is_terminal:
                bar.start()
                bar.update(row, completed=done)
            elif now - said >= _LINE_SECONDS:
                said = now
                self.say(f"{label}: {done / max(total_bytes, 1):.0%} of {total_bytes / 1e6:,.0f} MB")

        try:
            yield update
        finally:
            if bar.live.is_started:
                bar.stop()

"""The lock of a cache entry. Tokenising can take hours, so others wait as long as its holder shows that it is alive."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from gradloom.core.errors import RankError

_BEAT_SECONDS = 0.5


@contextmanager
def locked(folder: Path, timeout: float, on_wait: Callable[[], None]) -> Iterator[None]:
    lock, pulse, done = FileLock(f"{folder}.lock"), Path(f"{folder}.alive"), threading.Event()
    _acquire(lock, pulse, timeout, on_wait)
    beating = threading.Thread(target=_beat, args=(pulse, done), daemon=True)
    beating.start()
    try:
        yield
    finally:
        done.set()
        beating.join()
        with suppress(OSError):
            pulse.unlink()
        lock.release()


def _beat(pulse: Path, done: threading.Event) -> None:
    rank = f"rank {os.environ['RANK']}, " if "RANK" in os.environ else ""
    holder = f"{rank}process {os.getpid()} on {socket.gethostname()}"
    for number in count():
        with suppress(OSError):
            pulse.write_text(f"{holder}\n{number}")
        if done.wait(_BEAT_SECONDS):
            return


def _acquire(lock: FileLock, pulse: Path, timeout: float, on_wait: Callable[[], None]) -> None:
    last, quiet, period = "", 0.0, 2 * _BEAT_SECONDS
    for attempt in count():
        with suppress(Timeout):
            lock.acquire(timeout=period)
            return
        if attempt == 0:
            on_wait()
        quiet += period
        with suppress(OSError):
            if (beat := pulse.read_text(errors="replace")) not in ("", last):
                last, quiet = beat, 0.0
        if quiet >= timeout:
            holder = last.partition("\n")[0] or "another process"
            raise RankError(
                f"No sign of life for {timeout:g} s from {holder}, which is preparing the data in {pulse.parent}. "
                "End that process, or choose another --cache-dir."
            )

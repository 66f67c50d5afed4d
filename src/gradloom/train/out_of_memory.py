"""Stepping down when a rank runs out of memory: all ranks start the command again, which then chooses less.

The other ranks may be stuck in a collective that will never finish, and only a new process is sure to have all of the
GPU's memory. So nothing is recovered in place. The rank that ran out marks the choice in the run's folder. A command
that started the ranks itself ends them, and replaces itself. Under torchrun each rank watches for the mark, and
replaces itself under the same process id, so torchrun sees no failure.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from gradloom.core.errors import first_line
from gradloom.launch.environment import under_torchrun
from gradloom.train.fitting import Choice

_POLL_SECONDS = 1.0
_SIGNS = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "Cuda failure 2 ")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the GPU's memory is the cause, in torch's allocator, in CUDA, in cuBLAS or in NCCL."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS):
            return True
        error = error.__cause__
    return False


@dataclass(frozen=True)
class StepDown:
    choice: Choice
    file: Path
    arguments: Sequence[str]
    """The command's flags, with its --out."""

    @contextmanager
    def in_rank(self) -> Iterator[None]:
        """Surrounds one rank's work."""
        with _polling(self._restart_if_marked) if under_torchrun() else nullcontext():
            try:
                yield
            except Exception as error:
                if is_out_of_memory(error):
                    # The new process can't tell how much was asked for, or whether another program holds the card.
                    print(f"Rank {dist.get_rank()}: {first_line(error)}", file=sys.stderr, flush=True)
                    replace(self.choice, ran_out=True).save(self.file)
                if under_torchrun():  # Any other error may be that of a peer which has left for the same reason.
                    self._restart_if_marked()
                raise

    @contextmanager
    def in_launcher(self) -> Iterator[None]:
        """Surrounds the start of the ranks and their end."""
        try:
            yield
        except Exception:
            self._restart_if_marked()
            raise

    def _restart_if_marked(self) -> None:
        with suppress(OSError):
            os.listdir(self.file.parent)  # A network file system may take a while to show a new file.
        stored = Choice.read(self.file)
        if stored is not None and stored.ran_out and stored.attempt == self.choice.attempt:
            _restart(self.arguments)


def _restart(arguments: Sequence[str]) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os.execv(sys.executable, [sys.executable, "-m", "gradloom", "train", *arguments])


@contextmanager
def _polling(check: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_SECONDS):
            check()

    threading.Thread(target=poll, name="gradloom-out-of-memory", daemon=True).start()
    try:
        yield
    finally:
        done.set()

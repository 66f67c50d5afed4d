"""Writing one rank's pieces, and making a step appear whole or not at all."""

import re
import shutil
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from gradloom.audit.dump.manifest import MANIFEST, is_dump
from gradloom.audit.dump.statistics import Statistics, fold, project, summarise
from gradloom.core import files as core_files
from gradloom.core.errors import GradloomError, UsageError

FILE_BYTES = 256 << 20
_PASSING_FILE_BYTES = 16 << 20
"""For a dump that is read once and deleted. Reading reopens a file now and then, and parses its whole index."""
_RECENT = 3
_OUR_FILE = re.compile(r"rank\d+-\d+\.safetensors")


@dataclass(frozen=True, kw_only=True)
class Written:
    """A box that a rank has written, or summarised."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    double: bool
    file: str = ""
    key: str = ""
    statistics: Statistics | None = None
    rows: np.ndarray | None = None
    """An activation's sketch of each sample, whose place in the batch is known only when all ranks have finished."""


class Writer:
    """Collects a rank's boxes in host memory and writes a file whenever there are enough.

    It runs inside backward, where raising would strand the other ranks, so it keeps a failure for the end.
    """

    def __init__(self, folder: Path, token: str, rank: int, *, statistics_only: bool, durable: bool) -> None:
        self._durable = durable
        self.folder = folder
        self.token = token
        self.rank = rank
        self.statistics_only = statistics_only
        self.files: dict[str, int] = {}
        self.failure: str | None = None
        self._waiting: dict[str, Tensor] = {}
        self._recent = deque[tuple[Tensor, Written]](maxlen=_RECENT)
        """A module's output is usually the next one's input. Equal tensors are stored once."""
        self._bytes = 0

    def add(self, tensor: Tensor, offset: tuple[int, ...], batch_dim: int | None = None) -> Written:
        tensor = tensor.detach()
        size = tuple(tensor.shape)
        double = tensor.dtype == torch.float64
        if self.statistics_only:
            statistics = summarise(tensor)
            rows = project(tensor, offset, batch_dim or 0)
            if batch_dim is not None:
                return Written(offset=offset, size=size, double=double, statistics=statistics, rows=rows.numpy())
            statistics = replace(statistics, sketch=fold(rows, 0, offset[0] if offset else 0))
            return Written(offset=offset, size=size, double=double, statistics=statistics)
        on_host = tensor.cpu()
        for earlier, stored in reversed(self._recent):
            if earlier.dtype == on_host.dtype and torch.equal(earlier, on_host):
                return replace(stored, offset=offset)
        written = Written(offset=offset, size=size, double=double, file=self._file, key=str(len(self._waiting)))
        self._waiting[written.key] = on_host.to(copy=tensor.is_cpu, memory_format=torch.contiguous_format).contiguous()
        if batch_dim is not None:
            self._recent.append((self._waiting[written.key], written))
        self._bytes += tensor.nbytes
        if self._bytes >= (FILE_BYTES if self._durable else _PASSING_FILE_BYTES):
            self.flush()
        return written

    @property
    def _file(self) -> str:
        return f"rank{self.rank:05d}-{len(self.files):03d}.safetensors"

    def flush(self) -> None:
        waiting = self._waiting
        self._waiting = {}
        self._bytes = 0
        if not waiting or self.failure:
            return
        file = self.folder / self._file
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            save_file(waiting, file, {"id": self.token})
            # safetensors makes files that only their owner can read.
            file.chmod(self.folder.stat().st_mode & 0o666)
            if self._durable:
                core_files.sync(file)
            self.files[file.name] = file.stat().st_size
        except (OSError, SafetensorError) as error:
            self.failure = f"Rank {self.rank} could not write {file}: {error}"

    def publish(self, path: Path, manifest: str, files: dict[str, int]) -> None:
        """Give all ranks' finished dump its name. An older dump there is replaced, and other files there are kept."""
        if unseen := [name for name in files if not (self.folder / name).is_file()]:
            raise GradloomError(
                f"Rank 0 can't see {self.folder / unseen[0]}, which another rank wrote. "
                "Capture into a folder that all ranks share."
            )
        check_target(path)
        self.folder.mkdir(exist_ok=True)
        (self.folder / MANIFEST).write_text(manifest)
        if self._durable or path.exists():
            core_files.sync(self.folder / MANIFEST)
            core_files.publish(self.folder, path, _OUR_FILE)
        else:
            self.folder.rename(path)

    def discard(self) -> None:
        self._waiting.clear()
        self._recent.clear()
        shutil.rmtree(self.folder, ignore_errors=True)


def check_target(path: Path) -> None:
    """Refuse, before the step runs, a place that can't be written or that holds something else."""
    try:
        if path.exists() and not (path.is_dir() and (is_dump(path) or not any(path.iterdir()))):
            raise UsageError(f"{path} exists and is not a gradient dump. Capture into a new or an empty folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Can't save gradients in {path}: {error}. Choose another folder.") from None

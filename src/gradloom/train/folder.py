"""A run's folder: its lock, its config and its metrics."""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gradloom.checkpoint.export.destination import check_destination
from gradloom.checkpoint.folders import list_checkpoints, local_folder
from gradloom.core.claims import Claim, check_owned, holding
from gradloom.core.errors import GradloomError, UsageError
from gradloom.launch.environment import torchrun_job_id, under_torchrun
from gradloom.train.settings import dump_settings

_HEADER = "# gradloom run, format 1. `gradloom train --config THIS_FILE` resumes it.\n"
_LOCK_PATIENCE_SECONDS = 2.0
"""The ranks of a job that was just killed need a moment to go."""


def default_folder(store: Any = None) -> str:
    """A new folder. Under torchrun, all ranks and all restarts of the job must agree on it.

    They do by the job's id, or else through its `store`, which outlives a restart.
    """
    if (job := torchrun_job_id()) is not None:
        return f"runs/{Path(job).name}"
    stamp = time.strftime("runs/%Y%m%d-%H%M%S")
    mine = f"{stamp}-{os.getpid()}" if os.path.exists(stamp) else stamp
    return mine if store is None else store.compare_set("gradloom/out", "", mine).decode()


class RunFolder:
    def __init__(self, out: str) -> None:
        self.path = local_folder(out, "--out").expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.trackers = self.path / "trackers.json"
        self.lock_file = self.path / ".lock"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:07d}"

    def gradients(self, step: int) -> Path:
        check_owned(self.path)  # A capture makes any folder that it finds missing.
        return self.path / "gradients" / f"step_{step:07d}"

    def write_skipped(self, step: int, samples: Iterable[dict[str, Any]]) -> Path:
        file = self.path / "skipped" / f"step_{step:07d}.jsonl"
        with writing(file):
            file.parent.mkdir(mode=0o700, exist_ok=True)  # It holds training data.
            with file.open("w", encoding="utf-8") as opened:
                opened.writelines(f"{json.dumps(sample)}\n" for sample in samples)
        return file

    def check(self) -> None:
        """Refuses a folder that can't be written, that is in use, or whose files a new run would destroy."""
        try:
            str(self.path.resolve()).encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"--out {self.path.resolve()} is not valid UTF-8, and tokenizers and safetensors can't open such a "
                "path. Name another folder."
            ) from None
        existing = next(path for path in (self.path, *self.path.absolute().parents) if os.path.exists(path))
        if not existing.is_dir():
            raise UsageError(f"--out {self.path}: {existing} is a file. Name a folder.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise UsageError(f"--out {self.path}: {existing} is read-only. Make it writable, or name another folder.")
        if not under_torchrun() and self.lock_file.exists():
            with self.locked():
                pass
        if list_checkpoints(self.checkpoints):
            check_destination(self.model)
            return
        if self.model.exists() and not (self.model.is_dir() and not any(self.model.iterdir())):
            in_the_way = self.model
        elif self.metrics.exists() and not _is_ours(self._config_file()):
            in_the_way = self.metrics
        else:
            return
        raise UsageError(
            f"A new run would replace {in_the_way}, and there is no checkpoint to resume. Name another --out."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with the process, so a kill leaves no stale one."""
        lock = FileLock(self.lock_file)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_PATIENCE_SECONDS)
        except Timeout:
            raise UsageError(f"{self.path} is in use by another run. Stop that one, or name another --out.") from None
        except OSError as error:
            raise UsageError(f"Can't write to {self.path}: {error.strerror}. Name another --out.") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def owned(self) -> Iterator[Claim]:
        """Locks the folder, and guards every write against its being deleted or taken over meanwhile."""
        with self.locked():
            with writing(self.path):
                claim = Claim.take(self.path)
            with holding(claim):
                yield claim

    def _config_file(self) -> Path:
        """The user may keep a config.yaml of their own here."""
        file = self.path / "config.yaml"
        return file if _is_ours(file) or not file.exists() else self.path / "config.resolved.yaml"

    def write_config(self, config: Any, *, replace: bool = True) -> Path:
        file = self._config_file()
        if file.exists() and not replace:
            return file
        aside = file.with_name(f".{file.name}.partial")
        with writing(file):
            aside.write_text(_HEADER + dump_settings(config), encoding="utf-8")
            aside.replace(file)
        return file


def _is_ours(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            return opened.read(14) == _HEADER.encode()[:14]
    except OSError:
        return False


@contextmanager
def writing(file: Path) -> Iterator[None]:
    check_owned(file)
    try:
        yield
    except OSError as error:
        raise GradloomError(
            f"Can't write {file}: {error.strerror or error}. The finished checkpoints are untouched; "
            "put that right and run the same command again."
        ) from error


def read_metrics(file: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole record, and the offset at which its line ends. A kill or a full disk can tear the last line."""
    if not file.exists():
        return
    with file.open("rb") as opened:
        end = 0
        for line in opened:
            end += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record, end


class MetricsFile:
    """metrics.jsonl, cut back to the step that the run goes on from, so that each step is in it once."""

    def __init__(self, file: Path, last_step: int) -> None:
        self.file = file
        with writing(file):
            keep = max((end for record, end in read_metrics(file) if record["step"] <= last_step), default=0)
            self._opened = file.open("ab", buffering=0)
            self._opened.truncate(keep)

    def write(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        finite = {key: None if _is_non_finite(value) else value for key, value in record.items()}
        line = memoryview(f"{json.dumps(finite)}\n".encode())
        with writing(self.file):
            while line:
                line = line[self._opened.write(line) :]

    def sync(self) -> None:
        """Before a checkpoint: the steps that it covers will not be run, or logged, again."""
        with writing(self.file):
            os.fsync(self._opened.fileno())

    def close(self) -> None:
        self._opened.close()


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)

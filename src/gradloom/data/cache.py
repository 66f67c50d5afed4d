"""Folders that are built once and never change.

An entry is built under a lock in a scratch folder, synced, and renamed into place, so it is whole or absent whenever
a run is killed. Reading a finished entry takes no lock and writes nothing. It checks every byte against a checksum,
since a disk can lose a page and keep the file's size and date.

Tokens decode to the training data, so each user has a folder of their own, which nobody else can read.
"""

import hashlib
import json
import os
import shutil
import socket
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gradloom.core.errors import RankError, UsageError
from gradloom.core.files import sync

VERSION = 3  # Raise it when the files, or the tokens that some input gives, change.
_META = "entry"
# Backup programs pass over a folder that has this tag, and so does --data.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"
_BEAT_SECONDS = 0.5


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    meta: dict[str, Any]


class TokenCache:
    def __init__(self, folder: str | None, on_wait: Callable[[], None] = lambda: None, timeout: float = 600.0) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gradloom")
        self.root = Path(folder or default).expanduser().absolute() / f"data-v{VERSION}-{os.getuid()}"
        self._on_wait = on_wait
        self._timeout = timeout

    def entry(self, kind: str, key: Any, build: Callable[[Path], dict[str, Any]]) -> CacheEntry:
        """The entry for `key`. If there is none, `build` fills an empty folder and returns what to note about it."""
        folder = self.root / f"{kind}-{digest_of(key)}"
        if (entry := _read(folder)) is not None:
            return entry
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not (tag := self.root / "CACHEDIR.TAG").exists():
                tag.write_text(_TAG)
            with locked(folder, self._timeout, self._on_wait):
                return _read(folder) or self._build(folder, build)
        except OSError as error:
            raise UsageError(
                f"Can't write the data cache in {self.root.parent}: {error.strerror or error}. "
                "Make room there, or choose another folder with --cache-dir."
            ) from None

    def _build(self, folder: Path, build: Callable[[Path], dict[str, Any]]) -> CacheEntry:
        for stale in [folder, *self.root.glob(f"{folder.name}.partial-*")]:
            shutil.rmtree(stale, ignore_errors=True)
        scratch = self.root / f"{folder.name}.partial-{uuid.uuid4().hex[:8]}"
        scratch.mkdir(mode=0o700)
        try:
            meta = json.loads(json.dumps(build(scratch)))  # As a later run will read it.
            files = {path.name: _checksum(path) for path in scratch.iterdir()}
            (scratch / _META).write_text(json.dumps({"files": files, "meta": meta, "digest": digest_of([files, meta])}))
            for path in scratch.iterdir():
                with suppress(OSError):  # Some file systems have no modes.
                    path.chmod(0o600)
                sync(path)
            scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return CacheEntry(folder, meta)


def _checksum(path: Path) -> list[int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size += len(block)
            checksum = zlib.crc32(block, checksum)
    return [size, checksum]


def _read(folder: Path) -> CacheEntry | None:
    """None also for an entry that is damaged in any way, which is then built again."""
    try:
        stored = json.loads((folder / _META).read_bytes())
        files = stored["files"]
        meta = stored["meta"]
        if stored["digest"] == digest_of([files, meta]) and all(_checksum(folder / n) == files[n] for n in files):
            return CacheEntry(folder, meta)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


@contextmanager
def locked(folder: Path, timeout: float, on_wait: Callable[[], None]) -> Iterator[None]:
    lock = FileLock(f"{folder}.lock")
    pulse = Path(f"{folder}.alive")
    done = threading.Event()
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
    last = ""
    quiet = 0.0
    period = 2 * _BEAT_SECONDS
    for attempt in count():
        with suppress(Timeout):
            lock.acquire(timeout=period)
            return
        if attempt == 0:
            on_wait()
        quiet += period
        with suppress(OSError):
            if (beat := pulse.read_text(errors="replace")) not in ("", last):
                last = beat
                quiet = 0.0
        if quiet >= timeout:
            holder = last.partition("\n")[0] or "another process"
            raise RankError(
                f"No sign of life for {timeout:g} s from {holder}, which is preparing the data in {pulse.parent}. "
                "End that process, or choose another --cache-dir."
            )

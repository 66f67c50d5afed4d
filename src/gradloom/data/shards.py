"""Groups of files, each tokenised into one cache entry that is found again by content."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gradloom.core.errors import UsageError, abridged, printable
from gradloom.data.build import image_folder, tokenise_files
from gradloom.data.cache import CacheEntry, TokenCache, digest_of
from gradloom.data.config import DataConfig
from gradloom.data.encode import Encoder
from gradloom.data.image_tokens import PATHS, path_digest
from gradloom.data.images import locate
from gradloom.data.megatron import IndexedDataset
from gradloom.data.preferences import PreferenceFields
from gradloom.data.processor import Processor
from gradloom.data.records import Fields
from gradloom.data.sources import DataFile

BUILT_IN_DATA = "Python's help text"
# A large file has an entry to itself, so a killed run or one changed file costs only that file. Small ones share.
_ALONE_BYTES = 16 << 20
_SHARED_BYTES = 64 << 20
_SETTLED_NS = 2_000_000_000  # A file this fresh could change again within its clock's tick.
_MOST_CHANGES = 16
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


@dataclass(frozen=True)
class TokenFiles:
    files: Sequence[DataFile]
    contents: Sequence[str]
    """A digest of each file."""
    entry: CacheEntry

    @property
    def text_path(self) -> Path:
        first = self.files[0]
        return first.paths[1].absolute() if first.format == "megatron" else self.entry.folder / "text.bin"


class TokenStore:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: Any,
        progress: Progress,
        timeout: float,
        version: int,
        processor: Processor | None = None,
    ) -> None:
        self._processor = processor
        self._config = config
        self._progress = progress
        self._version = version
        self._encoder = Encoder(tokenizer)
        waiting = partial(progress.say, "Waiting for another process to prepare the data.")
        self.cache = TokenCache(config.cache_dir, waiting, timeout)

    @cached_property
    def reading(self) -> dict[str, Any]:
        """What a fingerprint can blame for other tokens, besides the files. Stored runs have exactly these keys."""
        return {
            "tokenizer": self._encoder.digest[:32],
            "chat_template": digest_of(self._encoder.tokenizer.chat_template),
            "text_field": self._config.text_field,
            "data_encoding": self._config.data_encoding,
        }

    def load(self, files: Sequence[DataFile]) -> list[TokenFiles]:
        return [self._scan(g[0]) if g[0].format == "megatron" else self._tokenise(g) for g in _groups(files)]

    def built_in(self) -> DataFile:
        from pydoc_data.topics import topics

        text = "".join(json.dumps(topic) + "\n" for topic in dict.fromkeys(topics[name] for name in sorted(topics)))

        def write(folder: Path) -> dict[str, Any]:
            (folder / "topics.jsonl").write_text(text, encoding="ascii")
            return {}

        return DataFile(self.cache.entry("help", text, write).folder / "topics.jsonl", "jsonl", BUILT_IN_DATA)

    def _tokenise(self, files: Sequence[DataFile]) -> TokenFiles:
        has_pairs = self._config.loss == "dpo"
        marks = _marks(files)
        if _settled(files):
            contents = self.cache.entry("digests", marks, lambda _: {"of": self._digests(files)}).meta["of"]
        else:
            contents = self._digests(files)

        def build(folder: Path) -> dict[str, Any]:
            images = self._processor is not None
            fields = PreferenceFields(images) if has_pairs else Fields(self._config.text_field, self._version, images)
            with self._progress.task(f"Tokenising {_label(files)}", sum(file.size for file in files)) as update:
                meta = tokenise_files(folder, files, self._encoder, self._config, fields, update, self._processor)
            _check_unchanged(files, marks)
            return meta

        settings = [self.reading, self._config.skip_bad_records, self._config.template_date, self._version]
        if has_pairs:
            settings.append("pairs")
        if self._processor is not None:
            settings.append(self._processor.digest)
        key = [contents, [file.format for file in files], settings]
        entry = self.cache.entry("tokens", key, build)
        # Only reading the data tells which images it names. If those have changed, they join the key.
        while (entry.folder / PATHS).exists():
            named = json.loads((entry.folder / PATHS).read_bytes())
            folders = [image_folder(file, self._config) for file in files]
            digests = self._image_digests([folders[number] / path for number, path, _ in named])
            if digests == [digest for _, _, digest in named]:
                break
            key = [*key, digest_of(digests)]
            if len(key) > _MOST_CHANGES:
                raise UsageError(f"The images of {_label(files)} keep changing. Wait until they are written.")
            entry = self.cache.entry("tokens", key, build)
        return TokenFiles(files, contents, entry)

    def _image_digests(self, paths: Sequence[Path]) -> list[str | None]:
        """A file is read again only if the file system shows a change in any of them."""

        def read(_: Path | None = None) -> dict[str, Any]:
            with ThreadPoolExecutor() as pool:
                chunks = [paths[at : at + 256] for at in range(0, len(paths), 256)]
                parts = pool.map(lambda chunk: [path_digest(path) for path in chunk], chunks)
                return {"of": [digest for part in parts for digest in part]}

        marks = hashlib.sha256()
        newest = 0
        for path in paths:
            mark: list[Any] = [str(path)]
            with suppress(OSError, ValueError):
                stat = locate(path).stat()
                mark += [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
                newest = max(newest, stat.st_ctime_ns)
            marks.update(json.dumps(mark).encode())
        is_settled = abs(time.time_ns() - newest) > _SETTLED_NS
        return (self.cache.entry("images", marks.hexdigest(), read).meta if is_settled else read())["of"]

    def _scan(self, file: DataFile) -> TokenFiles:
        marks = _marks([file])

        def scan(_: Path | None = None) -> dict[str, Any]:
            with self._progress.task(f"Checking {file.name}", file.size) as update:
                meta = IndexedDataset(file.path).scan(update)
            _check_unchanged([file], marks)
            return meta

        entry = self.cache.entry("megatron", marks, scan) if _settled([file]) else CacheEntry(file.path.parent, scan())
        return TokenFiles([file], [entry.meta["digest"]], entry)

    def _digests(self, files: Sequence[DataFile]) -> list[str]:
        digests = []
        done = 0
        with self._progress.task(f"Reading {_label(files)}", sum(file.size for file in files)) as update:
            for file in files:
                digest = hashlib.sha256()
                with file.path.open("rb") as raw:
                    while block := raw.read(1 << 22):
                        digest.update(block)
                        update(done := done + len(block))
                digests.append(digest.hexdigest()[:32])
        return digests


def _groups(files: Sequence[DataFile]) -> Iterator[list[DataFile]]:
    small: list[DataFile] = []
    size = 0
    for file in files:
        if file.format == "megatron" or file.size >= _ALONE_BYTES:
            yield [file]
            continue
        small.append(file)
        if (size := size + file.size) >= _SHARED_BYTES:
            yield small
            small = []
            size = 0
    if small:
        yield small


def _label(files: Sequence[DataFile]) -> str:
    return abridged([file.name for file in files], 1)


def _marks(files: Sequence[DataFile]) -> list[Any]:
    """What the file system knows of each file. While it stays the same, so does the content."""
    marks = []
    for path in (path for file in files for path in file.paths):
        path.open("rb").close()  # An unreadable file is reported here as that, not later as a fault of the cache.
        stat = path.stat()
        marks.append([str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino])
    return marks


def _settled(files: Sequence[DataFile]) -> bool:
    return all(abs(time.time_ns() - path.stat().st_ctime_ns) > _SETTLED_NS for file in files for path in file.paths)


def _check_unchanged(files: Sequence[DataFile], marks: list[Any]) -> None:
    for before, now in zip(marks, _marks(files), strict=True):
        if before != now:
            raise UsageError(f"{now[0]} changed while it was being read. Wait until it is written, and run again.")

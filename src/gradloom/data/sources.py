"""From the words after --data to lists of files with weights.

The `datasets` library finds, downloads and converts data sets on the Hub and those saved with `save_to_disk`. Their
Arrow files are then read, and cached by content, like any others.
"""

import difflib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from gradloom.core.errors import UsageError, abridged

_FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".bin", ".idx"], "megatron"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_NOT_DATA = re.compile(r"(readme|license|licence)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_SPLIT = re.compile(r"(.+)@(\w+(?:\.\w+)*)")
_SPLIT_NAMES = "train|training|test|testing|validation|valid|val|dev|eval|evaluation"
FORMAT_NAMES = ".txt, .md, .jsonl, .json, .csv, .tsv, .parquet, or Megatron .bin and .idx"
_PREFIX = "hf:"


@dataclass(frozen=True)
class DataFile:
    path: Path
    """For Megatron's pair, the .idx."""
    format: str
    """One of `_FORMATS`' values, or "unknown"."""
    name: str
    """What messages call it."""
    named: bool = True
    """The user gave this very file, not a folder or glob that holds it."""
    inner: str = ""
    """The file's path below the folder, or the fixed part of the glob, that found it. Splits are told by this.

    It is empty if the user has chosen the file, by its name or by its split.
    """

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path, self.path.with_suffix(".bin")) if self.format == "megatron" else (self.path,)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)


@dataclass
class DataSource:
    """Files that are shuffled together. Without weights, all the data is one source."""

    name: str
    weight: Fraction | None
    files: list[DataFile]
    notes: list[str] = field(default_factory=list)


def find_sources(arguments: Sequence[str], flag: str) -> list[DataSource]:
    weighted = _split_weights(arguments, flag)
    groups: list[tuple[list[str], Fraction | None]] = [
        ([path], weight) for path, weight in weighted if weight is not None
    ]
    sources = []
    for paths, weight in groups or [([path for path, _ in weighted], None)]:
        passed_over: list[Path] = []
        notes: list[str] = []
        files: dict[Path, DataFile] = {}
        for path in paths:
            for file in _files(path, flag, passed_over, notes):
                files.setdefault(file.path.resolve(), file)
        source = DataSource(abridged(paths), weight, list(files.values()), notes)
        if passed_over:
            source.notes.append(f"Not read, as their names are not those of data files: {abridged(passed_over)}.")
        sources.append(source)
    return sources


@contextmanager
def reading_data() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Can't read {error.filename or 'the data'}: {error.strerror or error}.") from None


@reading_data()
def check_paths(arguments: Sequence[str], flag: str) -> None:
    """Raises what `find_sources` would for a path that doesn't exist. It opens no file and imports nothing heavy."""
    for argument, _ in _split_weights(arguments, flag):
        path, _ = _path_and_split(argument)
        if not is_data_set(path) and not _is_found(os.path.expanduser(path)):
            _files(argument, flag, [], [])


@reading_data()
def formats_of(arguments: Sequence[str], flag: str) -> set[str]:
    """The formats of the files that `find_sources` would find. It opens and downloads nothing."""
    formats = set()
    for argument, _ in _split_weights(arguments, flag):
        if is_data_set(_path_and_split(argument)[0]):
            formats.add("arrow")
        else:
            formats.update(file.format for file in _files(argument, flag, [], []))
    return formats


def separate_splits(source: DataSource, flag: str) -> None:
    """Where a folder or glob has brought training files together with held-out ones, keeps the training files.

    The names in a corpus can look like splits by chance, so it chooses only if every file is in a split.
    """
    splits = {file: _split_of(file.inner, _SPLIT_NAMES) for file in source.files if file.inner}
    names = sorted({name for name in splits.values() if name})
    train = [name for name in names if name.startswith("train")]
    if not train or len(train) == len(names):
        return
    other = next(name for name in names if name not in train)
    held_out = {file: file.name for file, name in splits.items() if name and name not in train}
    shown = abridged(list(held_out.values()))
    has_others = None in splits.values()
    if has_others and "train" not in names and all(file.format == "text" for file in splits):
        source.notes.append(f"Read as documents, not as a held-out split: {shown}.")  # As training.md and testing.md.
        return
    if flag != "--data" or has_others:
        raise UsageError(
            f"{flag}: by their names, the files of {source.name} are of the splits {', '.join(names)}, such as "
            f"{shown}. Choose one, as in PATH@{train[0] if flag == '--data' else other}, or read every file with "
            "PATH@all."
        )
    source.files = [file for file in source.files if file not in held_out]
    source.notes.append(
        f"Not trained on, as not in the split {train[0]}: {shown}. --eval-data PATH@{other} scores that split, and "
        "--data PATH@all trains on every file."
    )


def _split_of(inner: str, names: str) -> str | None:
    """Which of `names` a file belongs to: that of a folder, as in test/a.jsonl, or else its path's last such word."""
    folders = [folder for folder in Path(inner.lower()).parent.parts if re.fullmatch(names, folder)]
    words = folders or re.findall(rf"(?<![a-z])(?:{names})(?![a-z])", inner.lower())
    return words[-1] if words else None


def _split_weights(arguments: Sequence[str], flag: str) -> list[tuple[str, Fraction | None]]:
    """Reads `a:0.7 b:0.3`, and Megatron's `0.7 a 0.3 b`. A name that exists is never taken apart."""
    pairs: list[tuple[str, Fraction | None]] = []
    if len(arguments) % 2 == 0 and all(_NUMBER.fullmatch(w) and not os.path.exists(w) for w in arguments[::2]):
        pairs = [(path, Fraction(weight)) for weight, path in zip(arguments[::2], arguments[1::2], strict=True)]
    else:
        for argument in arguments:
            path, _, number = argument.rpartition(":")
            has_weight = path and _NUMBER.fullmatch(number) and not os.path.exists(argument)
            pairs.append((path, Fraction(number)) if has_weight else (argument, None))
    bare = [path for path, weight in pairs if weight is None]
    if bare and len(bare) < len(pairs):
        raise UsageError(f"{flag}: {abridged(bare)} has no weight, but others do. Give every PATH:WEIGHT, or none.")
    for path, weight in pairs:
        if weight is not None and weight <= 0:
            raise UsageError(f"{flag}: the weight of {path} is {float(weight):g}. Weights must be above 0.")
    return pairs


def _path_and_split(argument: str) -> tuple[str, str | None]:
    """A name that exists is never taken apart."""
    if (match := _SPLIT.fullmatch(argument)) and not _is_found(os.path.expanduser(argument)):
        return match[1], match[2]
    return argument, None


def _files(argument: str, flag: str, passed_over: list[Path], notes: list[str]) -> list[DataFile]:
    """The files of PATH or PATH@SPLIT."""
    path, split = _path_and_split(argument)
    if is_data_set(path):
        split, paths, others = split_files(path, split, flag)
        name = f"{path}@{split}" if split else path
        if others and path == argument:
            notes.append(f"Read the split {split} of {path}, not {abridged(others)}. PATH@SPLIT chooses another.")
        names = [name] if len(paths) == 1 else [f"{name} (part {number + 1})" for number in range(len(paths))]
        return [DataFile(file, "arrow", name) for file, name in zip(paths, names, strict=True)]
    if split is None:
        return _expand(path, flag, passed_over)
    if not _is_found(os.path.expanduser(path)):
        raise UsageError(f"{flag}: {_not_found(argument, Path(argument).expanduser())}")
    files = _expand(path, flag, passed_over)
    names_known = f"{re.escape(split.lower())}|{_SPLIT_NAMES}"
    splits = [_split_of(file.inner, names_known) for file in files]
    # A folder all/, or a file all.jsonl, is a split of that name.
    if split == "all" and not any("all" in re.split(r"[/.]", file.inner) for file in files):
        return [replace(file, inner="") for file in files]
    if split.lower() in splits:
        if loose := [file.name for file, name in zip(files, splits, strict=True) if name is None]:
            notes.append(f"Not read, as they are in no split: {abridged(loose)}.")
        return [replace(file, inner="") for file, name in zip(files, splits, strict=True) if name == split.lower()]
    raise UsageError(
        f"{flag}: {path} has no split {split!r}: no file or folder in it has that word in its name. "
        f"It has {abridged([file.inner or file.name for file in files])}."
    )


def _is_found(text: str) -> bool:
    return any(os.path.exists(text + suffix) for suffix in ("", ".idx", ".bin")) or bool(_glob(text)[1])


def _glob(text: str) -> tuple[Path, list[str]]:
    """The folder that a glob starts in, and its matches. Characters that spell an existing name are not wildcards."""
    if os.path.isdir(text):
        return Path(text), [text]
    base = next((parent for parent in Path(text).parents if os.path.isdir(parent)), Path())
    rest = os.path.join(*Path(text).parts[len(base.parts) :])
    if text.endswith(os.sep):
        rest += os.sep
    for pattern in dict.fromkeys([rest.replace("[", "[[]"), rest]):
        if matches := glob.glob(os.path.join(glob.escape(str(base)), pattern), recursive=True):
            return base, sorted(matches)
    return base, []


def _expand(argument: str, flag: str, passed_over: list[Path]) -> list[DataFile]:
    if not argument.strip():
        raise UsageError(f"{flag} has an empty path. Name a file, a folder or a glob.")
    text = os.path.expanduser(argument)
    if os.path.isfile(text):
        return [_data_file(Path(text), named=True)]
    if os.path.isfile(text + ".idx") or os.path.isfile(text + ".bin"):
        return [_data_file(Path(text + ".idx"), named=True)]
    if os.path.exists(text) and not os.path.isdir(text):
        raise UsageError(f"{flag}: {argument} is a pipe or a device. The data is read twice, so save it to a file.")
    base, matches = _glob(text)
    if not matches:
        raise UsageError(f"{flag}: {_not_found(argument, Path(text))}")
    files = []
    before = len(passed_over)
    any_suffix = not Path(text).suffix or glob.has_magic(Path(text).suffix)
    for match in map(Path, matches):
        in_folder = match.is_dir()
        for path in _walk(match) if in_folder else [match]:
            # A glob that spells out its suffix, as *.py does, means just those files.
            if (in_folder or any_suffix) and not _looks_like_data(path):
                passed_over.append(path)
            else:
                files.append(replace(_data_file(path, named=False), inner=os.path.relpath(path, base)))
    if not files:
        held = f" It has {abridged(passed_over[before:])}." if passed_over[before:] else ""
        raise UsageError(
            f"{flag}: {argument} has no data files ({FORMAT_NAMES}).{held} "
            "To read other files as text, name them, or give a glob with their suffix, such as 'src/**/*.py'."
        )
    return files


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above or (folder / "CACHEDIR.TAG").exists():
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$")) or path.name in ("__MACOSX", "__pycache__"):
            continue
        if path.is_dir():
            yield from _walk(path, above | {real})
        else:
            yield path


def _format(path: Path) -> str:
    if path.suffix.lower() in _COMPRESSED:
        inner = _FORMATS.get(Path(path.stem).suffix.lower(), "unknown")
        if inner in ("parquet", "arrow", "megatron"):
            raise UsageError(f"{path} is read in place, so it can't be compressed. Decompress it first.")
        return inner
    return _FORMATS.get(path.suffix.lower(), "unknown")


def _looks_like_data(path: Path) -> bool:
    if path.suffix == ".bin":
        return path.with_suffix(".idx").exists()
    # The datasets library keeps intermediate results as Arrow files beside the data, so those must be named.
    return _format(path) not in ("unknown", "arrow") and not _NOT_DATA.fullmatch(path.name)


def _data_file(path: Path, named: bool) -> DataFile:
    kind = _format(path)
    if kind == "megatron":
        path = path.with_suffix(".idx")
    file = DataFile(path, kind, str(path), named)
    for part in file.paths:
        if not part.is_file():
            reason = "A Megatron data set is a .bin and an .idx of the same name." if kind == "megatron" else ""
            raise UsageError(f"{part} is missing or is not an ordinary file. {reason}".strip())
    return file


def _not_found(argument: str, path: Path) -> str:
    if glob.has_magic(argument):
        return f"no file matches {argument}."
    if "://" in argument:
        return f"{argument} is an address. Download the data and name the files, or name a data set as hf:OWNER/NAME."
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    close = difflib.get_close_matches(path.name, siblings[:10_000], n=1)
    hint = f" Did you mean {path.parent / close[0]}?" if close else ""
    if not os.path.isdir(path.parent) and re.fullmatch(r"\w[\w.-]*/[\w.@-]+", argument):
        hint = f" For a data set on the Hugging Face Hub, write hf:{argument}."
    return f"{argument} does not exist.{hint}"


def is_data_set(path: str) -> bool:
    folder = Path(os.path.expanduser(path))
    if path.startswith(_PREFIX) and "://" not in path and not os.path.exists(path):
        return True
    has_one = all(os.path.isfile(folder / name) for name in ("state.json", "dataset_info.json"))
    return has_one or os.path.isfile(folder / "dataset_dict.json")


def split_files(path: str, split: str | None, flag: str) -> tuple[str | None, list[Path], list[str]]:
    """The split that is read, its Arrow files, and the names of the other splits."""
    loaded = _load(path, flag)
    if not isinstance(loaded, dict):
        if split is not None:
            raise UsageError(f"{flag}: {path} was saved without splits. Leave out @{split}.")
        return None, _arrow_files(loaded, path, flag), []
    names = [str(name) for name in loaded]
    if split is None and len(names) == 1:
        split = names[0]
    elif split is None and flag == "--data" and "train" in names:
        split = "train"
    if split not in names:
        problem = "several splits" if split is None else f"no split {split!r}"
        raise UsageError(f"{flag}: {path} has {problem}. Name one of {', '.join(names)}, as in {path}@{names[-1]}.")
    return split, _arrow_files(loaded[split], path, flag), [name for name in names if name != split]


def _load(path: str, flag: str) -> Any:
    if path.startswith(_PREFIX) and "@" in path and not os.path.exists(path.removeprefix(_PREFIX)):
        raise UsageError(f"{flag}: after the @ in {path} must come a split's name, such as train, with no slice.")
    try:
        import datasets
    except ImportError:
        raise UsageError(
            f"{flag}: {path} is read with the datasets library, which is not installed. "
            'Run `pip install datasets`, or install gradloom as "gradloom[datasets]".'
        ) from None
    try:
        if os.path.exists(os.path.expanduser(path)):
            return datasets.load_from_disk(os.path.abspath(os.path.expanduser(path)), keep_in_memory=False)
        return datasets.load_dataset(*_name_and_subset(path.removeprefix(_PREFIX)), keep_in_memory=False)
    except Exception as error:  # The library passes on those of the network, the Hub and every file format.
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise UsageError(
            f"{flag}: the datasets library can't load {path}: {error}{cause}\n"
            "A data set is named as hf:OWNER/NAME@SPLIT or hf:OWNER/NAME/SUBSET@SPLIT, or by its save_to_disk folder."
        ) from None


def _name_and_subset(text: str) -> tuple[str, str | None]:
    """A local copy of a data set's repository may stand for OWNER/NAME."""
    text = os.path.expanduser(text)
    name, _, subset = text.rpartition("/")
    has_subset = not os.path.isdir(text) and (os.path.isfile(f"{name}/README.md") or text.count("/") == 2)
    return (name, subset) if has_subset else (text, None)


def _arrow_files(rows: Any, path: str, flag: str) -> list[Path]:
    if not len(rows):
        raise UsageError(f"{flag}: {path} has no rows in that split.")
    return [Path(file["filename"]) for file in rows.cache_files]

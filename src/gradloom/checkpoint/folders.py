"""Publishing, listing and pruning checkpoint folders.

A checkpoint is written in a hidden staging folder, `.NAME.RANDOM.partial`, and published by renaming that. Where the
file system can't swap two folders, the checkpoint that is replaced is at `.NAME.previous` for a moment. A kill can
leave it there, so the functions that find checkpoints look under both names.
"""

import os
import re
import shutil
from itertools import count
from pathlib import Path

from gradloom.checkpoint.manifest import MANIFEST
from gradloom.core import files
from gradloom.core.claims import check_owned
from gradloom.core.errors import UsageError
from gradloom.core.files import PREVIOUS, discard, previous_of, staging_for, sync

StrPath = str | os.PathLike[str]
EXTRA_FILE = "extra.distcp"
RECIPE_FILE = "export.json"
TOKENIZER_FOLDER = "tokenizer"
CARRIED_FILE = "carried.safetensors"
DCP_INDEX_FILE = ".metadata"
INDEX_FILE = "index.bin"
TUNING_FILE = "tuning.json"

_DATA_FILE = re.compile(r"rank\d+_\d+\.distcp")
_NUMBERED = re.compile(r"(.*?)(\d+)")
_STEP = re.compile(r"step_\d+")
_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{12}\.partial")

# pathlib has made one slash of the two. A single letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*::)*[A-Za-z][A-Za-z0-9+.-]+:/")


def local_folder(path: StrPath, what: str = "") -> Path:
    """Refuses a URL, which pathlib would take for a folder called `s3:`. `what` is the flag that gave it."""
    if _URL.match(os.fspath(path)):
        raise UsageError(
            f"{what} {path} is a URL, and gradloom uses only folders. Mount the bucket, or name a local folder and "
            "copy it there afterwards.".lstrip()
        )
    return Path(path)


def data_file(rank: int, number: int) -> str:
    return f"rank{rank:05}_{number:03}.distcp"


def is_checkpoint(path: Path) -> bool:
    """Returns whether gradloom wrote this folder, even if it has lost files since."""
    return path.is_dir() and any(name == MANIFEST or _DATA_FILE.fullmatch(name) for name in os.listdir(path))


def locate(path: StrPath) -> Path:
    """Returns the folder that holds the checkpoint called `path`, which may be its `.previous` folder."""
    path = local_folder(path)
    for candidate in (path, previous_of(path.resolve())):
        if is_checkpoint(candidate):
            return candidate
    if not path.exists():
        raise UsageError(f"There is no checkpoint at {path}.")
    inside = _checkpoints_of_run(path)
    hint = f"The newest one in it is {inside[-1]}." if inside else f"It has no {MANIFEST}."
    raise UsageError(f"{path} is not a gradloom checkpoint. {hint}")


def list_checkpoints(folder: StrPath, prefix: str = "step_") -> list[Path]:
    """Returns the published checkpoints in `folder` whose names are `prefix` and a number, oldest first."""
    folder = local_folder(folder)
    numbers = {}
    for child in folder.iterdir() if folder.is_dir() else ():
        hidden = PREVIOUS.fullmatch(child.name)
        name = hidden[1] if hidden else child.name
        if (match := _NUMBERED.fullmatch(name)) and match[1] == prefix and is_checkpoint(child):
            numbers[name] = int(match[2])
    return [folder / name for name in sorted(numbers, key=lambda name: (numbers[name], name))]


def newest_checkpoint(path: StrPath) -> Path | None:
    """Returns `path` if it is a checkpoint, else the newest one in it or in its `checkpoints` folder."""
    path = local_folder(path)
    try:
        if is_checkpoint(path):
            return path
        inside = _checkpoints_of_run(path)
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}.") from error
    return inside[-1] if inside else None


def _checkpoints_of_run(path: Path) -> list[Path]:
    return list_checkpoints(path) or list_checkpoints(path / "checkpoints")


def series(path: Path, keep: int) -> tuple[str, int]:
    """Returns the prefix and the number in a checkpoint's name. Raises unless `keep` can apply to that name."""
    if type(keep) is not int or keep < 1:
        raise UsageError(f"keep must be a whole number of at least 1, not {keep!r}.")
    if not (match := _NUMBERED.fullmatch(path.name)):
        raise UsageError(f"keep needs checkpoints whose names end in a number, such as step_10, not {path.name!r}.")
    return match[1], int(match[2])


def prune(newest: StrPath, keep: int) -> list[Path]:
    """Deletes older checkpoints beside `newest` until `keep` are left, counting it. Returns those deleted.

    Checkpoints with higher numbers, which a run has gone back from, are neither counted nor deleted.
    """
    newest = Path(newest)
    prefix, number = series(newest, keep)
    locate(newest)
    older = [path for path in list_checkpoints(newest.parent, prefix) if series(path, keep)[1] < number]
    surplus = older[: max(0, len(older) - keep + 1)]
    for path in surplus:
        discard(previous_of(path))
        discard(path)
    return surplus


def set_aside(path: StrPath) -> Path:
    """Renames a damaged checkpoint, so that it is neither listed nor counted when pruning. Returns its new name."""
    path = Path(path)
    check_owned(path)
    names = (path.with_name(f"{path.name}.damaged" + (f"-{n}" if n > 1 else "")) for n in count(1))
    return locate(path).rename(next(name for name in names if not name.exists()))


def begin(path: Path) -> Path:
    """Checks that a checkpoint may go to `path`, and makes the folder to write it in."""
    check_owned(path)
    path = path.resolve()
    if path.exists() and not is_checkpoint(path) and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not a gradloom checkpoint, so it is left alone. Save to another path.")
    if os.path.ismount(path) or Path.cwd().is_relative_to(path):
        raise UsageError(
            f"A checkpoint is published by renaming a folder, and {path} is a mount point or holds the working "
            f"directory. Save to a folder inside it, such as {path / 'step_1'}."
        )
    staging = staging_for(path)
    make_folder(staging)
    return staging


def make_folder(path: Path) -> None:
    """Makes a folder and its parents, and syncs the new parents so that they survive a crash."""
    check_owned(path)
    missing = [folder for folder in path.parents if not folder.exists()]
    path.mkdir(parents=True)
    for folder in missing:
        sync(folder.parent)


def sweep(path: Path, staging: Path) -> None:
    """Deletes what killed saves left of `path` and, if it is called step_N, of other steps.

    Other numbered names may be the work of jobs that run side by side (seed1, seed2).
    """
    for child in path.parent.glob(".*.partial"):
        if child == staging or not (match := _PARTIAL.fullmatch(child.name)):
            continue
        if match[1] == path.name or (_STEP.fullmatch(match[1]) and _STEP.fullmatch(path.name)):
            check_owned(child)
            shutil.rmtree(child, ignore_errors=True)


def publish(staging: Path, path: Path) -> None:
    files.publish(staging, path, _DATA_FILE)

"""Creating or replacing a folder atomically.

A folder is written under a hidden name, synced, and renamed. To replace a folder, the old and the new one swap names in
a single system call. File systems without that call (NFS, Lustre) take two renames. Between them, the old folder is
intact under the name `.NAME.previous`.
"""

import ctypes
import errno
import os
import re
import secrets
import shutil
from pathlib import Path

from gradloom.core.claims import check_owned

PREVIOUS = re.compile(r"\.(.*)\.previous")
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def staging_for(path: Path) -> Path:
    """Return a unique hidden path beside `path`, in which to write it."""
    return path.with_name(f".{path.name}.{secrets.token_hex(6)}.partial")


def publish(staging: Path, path: Path, own: re.Pattern[str]) -> None:
    """Rename a finished folder to `path`. If `path` exists, the old or the new folder is intact at every moment.

    `own` matches the names of the files that gradloom writes. Anything else in the old folder is the user's, and is
    carried over.
    """
    check_owned(path)
    previous = previous_of(path)
    if previous.is_dir() and not (path.exists() and any(path.iterdir())):
        previous.rename(path)  # An earlier call was killed between its two renames.
    discard(previous)
    for child in path.iterdir() if path.exists() else ():
        if not own.fullmatch(child.name) and not (staging / child.name).exists():
            _carry_over(child, staging / child.name)
    sync(staging)
    if not path.exists():
        staging.rename(path)
    elif not _exchange(staging, path):
        path.rename(previous)
        staging.rename(path)
    sync(path.parent)
    shutil.rmtree(staging, ignore_errors=True)
    discard(previous)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Some mounts can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def previous_of(path: Path) -> Path:
    return path.parent / f".{path.name}.previous"


def discard(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill never leaves half a checkpoint under a valid name."""
    check_owned(path)
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        match = PREVIOUS.fullmatch(path.name)
        visible_path = path.with_name(match[1]) if match else path
        shutil.rmtree(path.rename(staging_for(visible_path)), ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    if old.is_dir() and not old.is_symlink():
        shutil.copytree(old, new, symlinks=True, copy_function=_link)
    else:
        _link(old, new)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically. Return False, with nothing changed, if the system can't."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if rename is None:
        return False
    return rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0

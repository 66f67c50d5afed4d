"""Replacing several files of a folder in one step, while the folder itself and all else in it stay where they are.

The new files wait in `WORK/new`, a hidden folder inside. Then:

1. The old files get a second name in `WORK/old`, and the link `WORK/current` points there.
2. Each name, old or new, becomes a link to `WORK/current/NAME`. A reader still finds the old files, and only those.
3. `WORK/current` is pointed at `new`. This one rename is the switch.
4. Each link is replaced by the file that it points to, or deleted if there is none.

Step 4 changes nothing that a reader sees, whichever way `current` points, so it also clears up after a kill.
"""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from gradloom.core.files import sync

NEW = "new"
_OLD = "old"
_CURRENT = "current"
_SPARE = "link"


def files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def switch(work: Path, outdated: Collection[str], is_entry_point: Callable[[str], bool]) -> None:
    """Puts the files of `work/NEW` in the folder around `work`, in place of the `outdated` ones.

    Without symbolic links this can't be atomic. The files that a reader starts from are then deleted first and put
    back last, so that a kill leaves a folder that doesn't load, and never a mix that does.
    """
    folder = work.parent
    new = files_in(work / NEW)
    names = sorted({*new, *outdated})
    try:
        (work / _CURRENT).symlink_to(_OLD)
    except OSError:
        for name in sorted(names, key=is_entry_point, reverse=True):
            (folder / name).unlink(missing_ok=True)
        for name in sorted(new, key=is_entry_point):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (work / NEW / name).replace(folder / name)
        sync(folder)
        return
    # 1. Keep the old files.
    for name in names:
        (work / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).is_file():
            _second_name(folder / name, work / _OLD / name)
    for path in (*(work / _OLD).rglob("*"), work / _OLD, work):
        sync(path)
    # 2. Make every name a link.
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _point(folder / name, _target(work, name), work)
    for parent in {(folder / name).parent for name in names}:
        sync(parent)
    # 3. Switch.
    _point(work / _CURRENT, NEW, work)
    sync(work)


def settle(work: Path) -> None:
    """Runs step 4, which turns the links back into plain files, and deletes `work`."""
    folder = work.parent
    links = [
        name
        for name in {*files_in(work / _OLD), *files_in(work / NEW)}
        if (folder / name).is_symlink() and os.readlink(folder / name) == _target(work, name)
    ]
    for name in sorted(links):
        if (work / _CURRENT / name).is_file():
            (work / _CURRENT / name).replace(folder / name)
        else:
            (folder / name).unlink()
            if "/" in name:
                with suppress(OSError):  # It holds other files.
                    (folder / name).parent.rmdir()
    for parent in {(folder / name).parent for name in links}:
        sync(parent if parent.exists() else folder)
    shutil.rmtree(work, ignore_errors=True)


def _target(work: Path, name: str) -> str:
    return os.path.relpath(work / _CURRENT / name, (work.parent / name).parent)


def _point(link: Path, target: str, work: Path) -> None:
    """Atomically makes `link` a symbolic link to `target`, whatever it was before."""
    (work / _SPARE).symlink_to(target)
    (work / _SPARE).replace(link)


def _second_name(file: Path, name: Path) -> None:
    if file.is_symlink():
        name.symlink_to(file.resolve())
        return
    try:
        os.link(file, name)
    except OSError:
        shutil.copy2(file, name)

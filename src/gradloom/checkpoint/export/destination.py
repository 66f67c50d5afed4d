"""The folder that an export goes to, and what may be replaced in it.

Each weights file of an export carries a *mark* in its header, which lists the export's other files. A later export
replaces just those, and leaves the user's own files alone.
"""

import json
import os
import re
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from gradloom.checkpoint import folders
from gradloom.checkpoint.export import switch
from gradloom.checkpoint.folders import StrPath
from gradloom.checkpoint.manifest import is_inside
from gradloom.core.claims import check_owned
from gradloom.core.errors import UsageError
from gradloom.core.files import sync

_WEIGHTS = re.compile(r"(model|adapter_model)(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")
_WORK = re.compile(r"\.export\.[0-9a-f]{12}\.partial")
_MARK = "gradloom_export"
_LONGEST_HEADER = 100_000_000  # the format's limit


def mark(files: list[str]) -> dict[str, str]:
    """Returns the header entries that say that gradloom exported this file, and with which others.

    In version 1, tensors had the names and shapes of the model in memory.
    """
    return {"format": "pt", _MARK: json.dumps({"version": 2, "files": files})}


def read_mark(file: Path) -> dict[str, Any] | None:
    """Returns the file's mark, or None if it has none. Reads the header alone, so a truncated file is known too."""
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(length, _LONGEST_HEADER)))
        fields = json.loads(header["__metadata__"][_MARK])
        return {"version": fields["version"], "files": [*map(str, fields["files"])]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def adapter_base(folder: Path) -> Path | None:
    """Returns the base model that the adapter in this folder names, taken as a path."""
    try:
        base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        return Path(base).resolve() if base else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def check_destination(path: StrPath) -> None:
    """Raises UsageError unless an export can go to `path` without `overwrite`. Changes nothing, and needs no rank."""
    _replaceable_files(
        folders.local_folder(path).resolve(), False, "Move it away or delete it, and run the command again."
    )


def free_destination(path: StrPath) -> Path:
    """Returns `path` if an export can go there, else the first of `path-2`, `path-3` and so on where it can.

    Call it at the end of a run, when a refusal would lose the steps.
    """
    path = folders.local_folder(path)
    candidate = path
    numbers = count(2)
    while True:
        try:
            check_destination(candidate)
            return candidate
        except UsageError:
            if not os.path.lexists(candidate):
                raise
        candidate = path.with_name(f"{path.name}-{next(numbers)}")


def _replaceable_files(path: Path, overwrite: bool, remedy: str) -> set[str]:
    """Returns the files that an export to `path` removes, even if it has none of their names. Raises if it may not."""
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is a file, and an export is a folder. Move it away, or choose another path.")
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise UsageError(f"Can't write an export in {nearest}. Make it writable, or choose another path.")
    if folders.is_checkpoint(path):
        raise UsageError(f"{path} is a checkpoint. Export to another folder.")
    # A link to nothing may be what a killed export left.
    present = sorted(c.name for c in path.glob("*") if c.exists() and not _WORK.fullmatch(c.name))
    earlier = _earlier_export(path, present)
    foreign = [name for name in present if name not in earlier]
    weights = [name for name in foreign if _WEIGHTS.fullmatch(name)]
    if foreign and not overwrite and (weights or not earlier):
        reason = f"{weights[0]} is damaged or not gradloom's" if weights else f"it has {foreign[0]}"
        raise UsageError(f"{path} is not empty and is not an earlier export ({reason}), so it is left alone. {remedy}")
    # transformers would prefer a leftover adapter_config.json to the model beside it.
    return {name for name in (*earlier, *weights, "adapter_config.json") if (path / name).is_file()}


def _earlier_export(path: Path, present: list[str]) -> set[str]:
    """Returns the files that carry a mark, and those that their marks list."""
    names: set[str] = set()
    for name in present:
        if name.endswith(".safetensors") and (marked := read_mark(path / name)):
            names |= {name, *filter(is_inside, marked["files"])}
            if marked["version"] == 1:  # It listed a subfolder by its name alone.
                names |= {f"{top}/{file}" for top in marked["files"] if top in present for file in _below(path / top)}
    return names


def _below(path: Path) -> list[str]:
    return switch.files_in(path) if path.is_dir() and not path.is_symlink() else []


class Destination:
    """Stages an export, and then puts it in place of the earlier one. Files that no export wrote stay.

    A new folder is staged beside its path and renamed. An existing one may be a mount point or the working directory,
    so the files are staged in a hidden folder inside it, and `switch` puts them in place.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        check_owned(path)
        path = path.resolve()
        self.path = path
        remedy = "Choose another folder, or pass overwrite=True (--overwrite) to replace the model in it."
        self._outdated = _replaceable_files(path, overwrite, remedy)
        self._work = folders.staging_for(path / "export") if path.exists() else None
        self.staging = self._work / switch.NEW if self._work else folders.staging_for(path)

    def open(self) -> None:
        """Clears what killed exports left, and makes the staging folder."""
        for left in self.path.glob(".export.*.partial"):
            if _WORK.fullmatch(left.name):
                switch.settle(left)
        folders.make_folder(self.staging)
        folders.sweep(self.path, self.staging)

    def publish(self) -> None:
        for file in (*self.staging.rglob("*"), self.staging):
            sync(file)
        check_owned(self.path)
        if self._work is None:
            self.staging.rename(self.path)
            sync(self.path.parent)
            return
        for name in switch.files_in(self.staging):
            if (self.path / name).is_dir():
                raise UsageError(f"{self.path / name} is a folder, and the export has a file of that name. Move it.")
        outdated = self._outdated
        if adapter_base(self.staging) == self.path:  # It is useless without that model, so it goes beside it.
            outdated = {name for name in outdated if Path(name).name.startswith("adapter_")}
        switch.switch(self._work, outdated, _opens_model)

    def close(self) -> None:
        """Leaves plain files only: the new ones if `publish` came as far as the switch, else the old."""
        if self._work:
            switch.settle(self._work)
        else:
            shutil.rmtree(self.staging, ignore_errors=True)


def _opens_model(name: str) -> bool:
    """Returns whether a loader starts from this file: the only weights file, or the index of several."""
    return bool(_WEIGHTS.fullmatch(name)) and "-of-" not in name

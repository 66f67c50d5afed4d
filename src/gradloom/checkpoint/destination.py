"""The folder that an export goes to, and what may be replaced in it."""

import json
import os
import re
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open

from gradloom.checkpoint import folders
from gradloom.core.errors import UsageError

MARK = "gradloom_export"
"""In each safetensors header: the format version, and the names of the export's other files."""

_WEIGHTS = re.compile(r"(model|adapter_model)(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")
_STAGING = re.compile(r"\.export\.[0-9a-f]{12}\.partial")


def mark(other_files: list[str]) -> dict[str, str]:
    return {"format": "pt", MARK: json.dumps({"version": 1, "files": other_files})}


class Destination:
    """Stages an export, and then puts it in place of the earlier one. Files that no export wrote stay."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path = path.resolve()
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, and an export is a folder. Choose another path.")
        if folders.is_checkpoint(path):
            raise UsageError(f"{path} is a checkpoint. Export to another folder.")
        children = [child for child in path.iterdir() if not _STAGING.fullmatch(child.name)] if path.exists() else []
        self._earlier = _earlier_export(children)
        foreign = [child for child in children if child.name not in self._earlier]
        if foreign and not overwrite and (not self._earlier or any(_WEIGHTS.fullmatch(c.name) for c in foreign)):
            raise UsageError(
                f"{path} is not empty and is not an earlier export (it has {foreign[0].name}), so it is left alone. "
                "Choose another folder, or pass overwrite=True (--overwrite) to replace the model in it."
            )
        # Swapping the whole folder is atomic, but it would move other people's subfolders too.
        self._swap = not path.exists() or (
            folders.can_rename(path) and os.access(path.parent, os.W_OK) and not any(c.is_dir() for c in foreign)
        )
        anchor = path if self._swap else path / "export"
        self.staging = folders.staging_for(anchor)
        folders.make_folder(self.staging)
        folders.sweep(anchor, self.staging)

    def publish(self) -> None:
        for file in self.staging.rglob("*"):
            folders.sync(file)
        if self._swap:
            folders.publish(self.staging, self.path, self._outdated)
            return
        # The old weights go first and the file that makes the folder loadable comes last, so no mix ever loads.
        for child in sorted(self.path.iterdir(), key=_opens_model, reverse=True):
            if child != self.staging and (self._outdated(child.name) or (self.staging / child.name).exists()):
                shutil.rmtree(child) if child.is_dir() and not child.is_symlink() else child.unlink()
        for child in sorted(self.staging.iterdir(), key=_opens_model):
            child.replace(self.path / child.name)
        self.staging.rmdir()
        folders.sync(self.path)

    def abandon(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def _outdated(self, name: str) -> bool:
        # transformers would prefer a leftover adapter_config.json to the model beside it.
        stale = name == "adapter_config.json" or _WEIGHTS.fullmatch(name) or _STAGING.fullmatch(name)
        return name in self._earlier or bool(stale)


def _opens_model(file: Path) -> bool:
    return bool(_WEIGHTS.fullmatch(file.name)) and "-of-" not in file.name


def _earlier_export(children: list[Path]) -> set[str]:
    names: set[str] = set()
    for file in (child for child in children if child.suffix == ".safetensors"):
        try:
            with safe_open(file, framework="pt") as opened:
                names |= {file.name, *json.loads((opened.metadata() or {})[MARK])["files"]}
        except (SafetensorError, OSError, KeyError, ValueError):
            continue
    return names

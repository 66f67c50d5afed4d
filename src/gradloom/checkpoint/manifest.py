"""`gradloom.json`: a checkpoint's format version, its origin, and the size and checksum of each of its files."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from gradloom.checkpoint.frozen import FROZEN_FILE
from gradloom.core.errors import DamagedCheckpoint, UsageError

MANIFEST = "gradloom.json"
FORMAT = "gradloom-checkpoint"
VERSIONS = (1, 2)
"""Those of a checkpoint without `frozen.json`, and with it. A release that knows no such file can open the first."""


def damaged(file: Path, problem: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"The checkpoint is damaged: {file} {problem}. Restore that file from a copy, or use an earlier checkpoint."
    )


def fingerprint(file: Path) -> dict[str, Any]:
    """Returns a file's entry in the manifest: its checksum and size."""
    with file.open("rb") as stream:
        return {"sha256": hashlib.file_digest(stream, "sha256").hexdigest(), "bytes": stream.tell()}


def is_inside(name: str) -> bool:
    """Returns whether a name from a checkpoint stays in the folder that it is joined to."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a checkpoint needs beyond PyTorch's own index."""

    layout: dict[str, Any]
    world_size: int
    partition: str
    """A digest of which rank stored what. State that can't be resharded loads only where it is the same."""
    ties: dict[str, str]
    """The first name of each tied parameter, by its other names."""
    optimizers: dict[str, dict[str, Any]]
    """Each optimizer's "class", its "elementwise" states, and under "cut" whether any parameter was sharded."""
    files: dict[str, dict[str, Any]]

    @property
    def identity(self) -> str:
        """A digest that is equal only for checkpoints with the same contents."""
        return hashlib.sha256(json.dumps(self.files).encode()).hexdigest()

    def encode(self) -> bytes:
        return _encode({"format": FORMAT, "version": VERSIONS[FROZEN_FILE in self.files], **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        file = folder / MANIFEST
        try:
            raw = file.read_bytes()
            fields = json.loads(raw)
            del fields["sha256"]
        except FileNotFoundError:
            raise damaged(file, "is missing") from None
        except (ValueError, KeyError, TypeError):
            raise damaged(file, "is not a whole manifest") from None
        if _encode(fields) != raw:
            raise damaged(file, "does not match its checksum")
        format_name = fields.pop("format", None)
        version = fields.pop("version", None)
        if format_name != FORMAT or version not in VERSIONS:
            raise UsageError(
                f"{folder} has the format {format_name} version {version}, and this gradloom reads up to "
                f"{VERSIONS[-1]}. Upgrade gradloom."
            )
        manifest = cls(**fields)
        if not all(map(is_inside, manifest.files)):
            raise damaged(file, "lists a file outside its folder")
        return manifest

    def verify(self, folder: Path, name: str) -> None:
        """Raises DamagedCheckpoint unless the file is as it was written."""
        file = folder / name
        expected = self.files.get(name)
        if expected is None:
            raise damaged(folder / MANIFEST, f"does not list {name}")
        if not file.is_file():
            raise damaged(file, "is missing")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise damaged(file, f"has {size} bytes, but was written with {expected['bytes']}")
        if fingerprint(file) != expected:
            raise damaged(file, "does not match its checksum")


def _encode(fields: dict[str, Any]) -> bytes:
    """The manifest ends with a checksum of its other fields."""
    checksum = hashlib.sha256(json.dumps(fields).encode()).hexdigest()
    return json.dumps(fields | {"sha256": checksum}, indent=1).encode() + b"\n"

"""Folders that this process may change only for as long as they are its own.

A lock can't tell its holder that the folder was deleted, and that another run has made a new one of the same name. So
the owner also writes a random token there, and reads it back before it writes, renames or deletes anything.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gradloom.core.errors import GradloomError

_FILE = ".owner"


@dataclass(frozen=True)
class Claim:
    folder: Path
    token: str

    @classmethod
    def take(cls, folder: Path) -> "Claim":
        """Ends any earlier claim. Hold the folder's lock."""
        claim = cls(folder.absolute(), secrets.token_hex(16))
        (folder / _FILE).write_text(claim.token)
        return claim

    def check(self) -> None:
        try:
            if (self.folder / _FILE).read_bytes() == self.token.encode():
                return
            problem = "another run has taken it"
        except (FileNotFoundError, NotADirectoryError):
            problem = f"it was deleted or moved, or its {_FILE} was"
        except OSError as error:
            problem = f"its {_FILE} can't be read ({error.strerror})"
        raise GradloomError(
            f"{self.folder} is no longer this run's folder: {problem}. The run has stopped, and leaves what is there "
            "alone. If its checkpoints were moved, name their new folder as --out to resume."
        )


_held: list[tuple[Claim, list[Path]]] = []


@contextmanager
def holding(claim: Claim) -> Iterator[None]:
    """Inside, `check_owned` answers for the folder, and for the places that its links lead to."""
    try:
        linked = [child.resolve() for child in claim.folder.iterdir() if child.is_symlink()]
    except OSError:
        linked = []
    held = claim, [claim.folder, claim.folder.resolve(), *linked]
    _held.append(held)
    try:
        yield
    finally:
        _held.remove(held)


def check_owned(path: str | os.PathLike[str]) -> None:
    """Raises if `path` is in a folder that this process has claimed and lost."""
    for claim, roots in list(_held):
        if any(map(Path(path).absolute().is_relative_to, roots)):
            claim.check()

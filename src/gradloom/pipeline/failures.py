"""An error on its way to the other stages."""

import pickle
from contextlib import suppress
from typing import NamedTuple

from gradloom.core.errors import GradloomError


class Failure(NamedTuple):
    stage: int
    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: Exception, stage: int) -> "Failure":
        pickled = b""
        with suppress(Exception):  # An error may hold anything.
            pickled = pickle.dumps(error)
        return cls(stage, f"{type(error).__name__}: {error}", pickled)

    def error(self) -> Exception:
        """Return an error to raise on this stage. It has the original's class, if that can be unpickled."""
        error: Exception = GradloomError(self.text)
        with suppress(Exception):
            error = pickle.loads(self.pickled)
        error.add_note(f"This was raised on stage {self.stage} of the pipeline.")
        return error

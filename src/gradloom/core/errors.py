"""The errors that gradloom raises on purpose."""

import re

_MAX_RANKS_NAMED = 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names and samples are the user's or the model's text: never let them steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MAX_RANKS_NAMED} more" if len(ranks) > _MAX_RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MAX_RANKS_NAMED]))}{more}"


class GradloomError(RuntimeError):
    """Something that gradloom can't do correctly. The message says what was found, where, and what to do."""


class UsageError(GradloomError, ValueError):
    """A bad argument, setting or input file. The command line exits with code 2."""


class DamagedCheckpoint(GradloomError):
    """A file of a checkpoint is missing or is not what was written. Nothing has been loaded."""


class RankError(GradloomError):
    """Ranks disagree about what to run, or one is dead or stalled."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300].rstrip(".") or type(error).__name__

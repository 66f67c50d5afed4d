"""The errors that gradloom raises on purpose."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_MAX_RANKS_NAMED = 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TRAINER_NAMES = {"tp_overlap": "tp_comm_overlap"}
"""The trainer's settings that have Megatron's name, and not that of `parallelize`'s argument."""


class GradloomError(RuntimeError):
    """Something that gradloom can't do correctly. The message says what was found, where, and what to do."""


class UsageError(GradloomError, ValueError):
    """A bad argument, setting or input file. The command line exits with code 2."""


class DamagedCheckpoint(GradloomError):
    """A file of a checkpoint is missing or is not what was written. Nothing has been loaded."""


class RankError(GradloomError):
    """Ranks disagree about what to run, or one is dead or stalled."""


@dataclass(frozen=True)
class Option:
    """An option that a message names, perhaps with a value. Python shows it as an argument, and a command as a flag."""

    name: str
    value: object = None

    @property
    def setting(self) -> str:
        """The option's key in a config file."""
        return _TRAINER_NAMES.get(self.name, self.name)

    def as_argument(self) -> str:
        if self.value is None:
            return self.name
        return f'{self.name}="{self.value}"' if isinstance(self.value, str) else f"{self.name}={self.value}"

    def as_flag(self) -> str:
        if self.value is None or self.value is True:
            return flag(self.setting)
        return flag(f"no_{self.setting}") if self.value is False else f"{flag(self.setting)} {self.value}"


class OptionError(UsageError):
    """An error about options. Its arguments are the pieces of its message: text, and an `Option` for each name."""

    def __str__(self) -> str:
        return spell(self.args, Option.as_argument)

    @property
    def options(self) -> list[Option]:
        return [part for part in self.args if isinstance(part, Option)]


class NoEffectError(OptionError):
    """The first option that the message names does nothing unless one of the others turns its feature on."""


def spell(parts: Iterable[str | Option], spelling: Callable[[Option], str]) -> str:
    return "".join(spelling(part) if isinstance(part, Option) else part for part in parts)


def flag(name: str) -> str:
    """The flag that sets a field of a command's config."""
    return "--" + name.replace("_", "-")


def for_command_line(error: BaseException) -> str:
    """An error's message, with its options as flags."""
    return spell(error.args, Option.as_flag) if isinstance(error, OptionError) else str(error)


def printable(text: str) -> str:
    """Names and samples are the user's or the model's text: never let them steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def abridged(items: Sequence[object], limit: int = 3) -> str:
    shown = ", ".join(str(item) for item in items[:limit])
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_ranks(ranks: list[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {abridged(ranks, _MAX_RANKS_NAMED)}"


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300].rstrip(".") or type(error).__name__

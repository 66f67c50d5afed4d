"""Flags, and a YAML file beneath them, from a flat config dataclass."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from typing import Any, TypeVar

import tyro

from gradloom.train.config import flag
from gradloom.train.settings import read_settings

T = TypeVar("T")

_MARKERS = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
_BARE = {"--recompute": "full", "--fp8": "rowwise"}


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Settings from a file."""

    config: str | None = None
    """A YAML file whose keys are these flags' names. Flags override it."""


def parse_config(cls: type[T], argv: Sequence[str], *, prog: str, leave_out: Sequence[type] = ()) -> T:
    """Build `cls` from `argv` and the file that `--config` names.

    Each root base class of `cls` is one group of flags. Those in `leave_out` get no flags and keep their defaults.
    """
    groups = [base for base in cls.__mro__ if is_dataclass(base) and base.__bases__ == (object,)]
    groups = [FileOptions, *(group for group in groups if group not in leave_out)]
    page = make_dataclass("Flags", [(_title(group), _unchecked(group)) for group in groups])
    args = complete(list(argv))
    parsed: Any = tyro.cli(
        page, args=args, prog=prog, description=" ".join((cls.__doc__ or "").split()), config=_MARKERS
    )

    named = {arg.split("=")[0].replace("_", "-") for arg in args if arg.startswith("--")}
    given = {
        field.name: getattr(getattr(parsed, _title(group)), field.name)
        for group in groups
        for field in fields(group)
        if named & {flag(field.name), flag(f"no_{field.name}")}
    }
    path = given.pop("config", None)
    settings = read_settings(path, cls) if path is not None else {}
    if given.keys() & {"steps", "epochs"}:
        settings = {key: value for key, value in settings.items() if key not in ("steps", "epochs")}
    return cls(**settings | given)


def _unchecked(group: type) -> type:
    """The flags alone may be invalid: --sequence-parallel needs the `tp` that the file sets."""
    summary = (group.__doc__ or "").split("\n")[0]
    return dataclass(frozen=True, kw_only=True)(
        type(group.__name__, (group,), {"__doc__": summary, "__post_init__": lambda self: None})
    )


def _title(group: type) -> str:
    return group.__name__.removesuffix("Options").removesuffix("Config").lower()


def complete(args: list[str]) -> list[str]:
    """Give a flag that may stand alone its usual value."""
    completed = []
    for arg, following in zip(args, [*args[1:], "-"], strict=False):
        if arg in _BARE and following.startswith("-"):
            completed += [arg, _BARE[arg]]
        else:
            completed += [f"--{arg[5:]}", "none"] if arg.startswith("--no-") and f"--{arg[5:]}" in _BARE else [arg]
    return completed

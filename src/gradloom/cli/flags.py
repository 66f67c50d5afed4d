"""Flags, and a YAML file beneath them, from a flat config dataclass."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from typing import Any, TypeVar

import tyro

from gradloom.core.errors import NoEffectError, OptionError, UsageError, flag
from gradloom.data.config import DataConfig
from gradloom.data.sources import check_paths
from gradloom.train.settings import closest_setting, read_settings

T = TypeVar("T")
SettingValues = dict[str, Any]

_MARKERS = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
_BARE = {"--recompute": "full", "--fp8": "rowwise"}


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Settings from a file."""

    config: str | None = None
    """A YAML file whose keys are these flags' names. Flags override it."""


def parse_config(
    cls: type[T],
    argv: Sequence[str],
    *,
    prog: str,
    leave_out: Sequence[type] = (),
    inherit: Callable[[SettingValues], SettingValues] | None = None,
) -> T:
    """Build `cls` from `argv` and the file that `--config` names.

    Each root base class of `cls` is one group of flags. Those in `leave_out` get no flags and keep their defaults.
    `inherit` is given the settings of the flags and the file, and returns others for those to override.
    """
    groups = [base for base in cls.__mro__ if is_dataclass(base) and base.__bases__ == (object,)]
    groups = [FileOptions, *(group for group in groups if group not in leave_out)]
    page = make_dataclass("Flags", [(_title(group), _unchecked(group)) for group in groups])
    args = complete(list(argv))
    check_flags(args, [field.name for group in groups for field in fields(group)], prog)
    parsed: Any = tyro.cli(
        page, args=args, prog=prog, description=" ".join((cls.__doc__ or "").split()), config=_MARKERS
    )

    named = {arg.split("=")[0].replace("_", "-") for arg in args if arg.startswith("--")}
    flags = {
        field.name: getattr(getattr(parsed, _title(group)), field.name)
        for group in groups
        for field in fields(group)
        if named & {flag(field.name), flag(f"no_{field.name}")}
    }
    path = flags.pop("config", None)
    settings = read_settings(path, cls) if path is not None else {}
    if flags.keys() & {"steps", "epochs"}:
        settings = {key: value for key, value in settings.items() if key not in ("steps", "epochs")}
    inherited = inherit(settings | flags) if inherit else {}
    try:
        return _from_layers(cls, [inherited, settings, flags])
    except OptionError as error:
        at_fault = {option.setting for option in error.options}
        if in_file := [name for name in settings if name in at_fault and name not in flags]:
            raise OptionError(*error.args, f" {path} sets {', '.join(in_file)}.") from None
        raise


def _from_layers(cls: type[T], layers: list[SettingValues]) -> T:
    """Later layers override earlier ones. Turning a feature off also drops what earlier layers say about it."""
    merged = {name: value for layer in layers for name, value in layer.items()}
    level = {name: number for number, layer in enumerate(layers) for name in layer}
    while True:
        try:
            return cls(**merged)
        except NoEffectError as error:
            idle, *switches = (option.setting for option in error.options)
            switched_at = max(level.get(name, -1) for name in switches)
            if switched_at <= level[idle]:
                raise
            del merged[idle]
            level[idle] = switched_at


def check_flags(args: Sequence[str], known: Collection[str], prog: str) -> None:
    """Refuses a flag that sets none of the `known` settings, and suggests one."""
    for arg in args:
        written = arg.partition("=")[0]
        name = written.removeprefix("--").replace("-", "_")
        if not re.fullmatch(r"--\S+", written) or name in (*known, "help") or name.removeprefix("no_") in known:
            continue
        close = closest_setting(name, known)
        hint = f"Did you mean {flag(close)}? " if close else ""
        raise UsageError(f"There is no flag {written}. {hint}`{prog} --help` lists the flags.")


def check_data_paths(config: DataConfig) -> None:
    """Reports a mistyped path at once, before the seconds that importing torch and transformers takes."""
    check_paths(config.data, "--data")
    check_paths(config.eval_data, "--eval-data")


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

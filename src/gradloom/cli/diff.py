"""`gradloom diff`"""

from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from gradloom.cli.reports import DumpOptions


@dataclass(frozen=True, kw_only=True)
class DiffConfig(DumpOptions):
    """Compare two saved steps or runs, gradloom's or Megatron-LM's, and locate the first difference.

    Exit codes: 0 equal, 1 different or unchecked, 2 bad usage or input.
    """

    a: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="A")]
    """The reference: the folder of a step or of a run."""
    b: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="B")]
    """The step or run in question."""
    precision: Literal["fp64", "fp32", "tf32", "fp16", "bf16"] | None = None
    """Whose rounding to allow. By default the coarser of the two dumps'."""
    rtol: float | None = None
    """The relative error to allow for each tensor, in place of the precision's."""


def main(argv: list[str]) -> int:
    markers = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    config = tyro.cli(DiffConfig, args=argv, prog="gradloom diff", config=markers)
    config.check_html()
    from gradloom.audit.diff import diff

    report = diff(
        config.a,
        config.b,
        step=config.step,
        include=config.include,
        exclude=config.exclude,
        precision=config.precision,
        rtol=config.rtol,
    )
    return config.deliver(report)

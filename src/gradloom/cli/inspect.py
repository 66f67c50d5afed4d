"""`gradloom inspect MODEL`."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from gradloom.hf.locations import check_model_path


@dataclass(frozen=True, kw_only=True)
class InspectConfig:
    """Show what gradloom finds in a model, and whether packing, tp, cp, ep and pp work for it. Reads no weights."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """A hub name, a folder or a config.json."""


def main(argv: list[str]) -> int:
    config = tyro.cli(InspectConfig, args=argv, prog="gradloom inspect")
    check_model_path(config.model)

    from gradloom.engine.inspection import inspect
    from gradloom.hf.loading import empty_model, find_config

    print(inspect(empty_model(find_config(config.model))))
    return 0

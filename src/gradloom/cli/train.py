"""`gradloom train`."""

import os

from gradloom.cli.flags import SettingValues, check_data_paths, parse_config
from gradloom.hf.locations import check_model_path
from gradloom.launch.environment import under_torchrun
from gradloom.launch.workers import fork_server
from gradloom.train.config import TrainConfig


def _inherited(settings: SettingValues) -> SettingValues:
    if not settings.get("continue_from"):
        return {}
    from gradloom.train.record import inherited_settings

    return inherited_settings(settings)


def main(argv: list[str]) -> int:
    given: set[str] = set()

    def inherit(settings: SettingValues) -> SettingValues:
        given.update(name for name, value in settings.items() if value is not None)
        return _inherited(settings)

    config = parse_config(TrainConfig, argv, prog="gradloom train", inherit=inherit)
    check_data_paths(config)
    # A run that resumes has its model in its checkpoints. Under torchrun, the job's id may name its folder.
    may_resume = os.path.isdir(os.path.expanduser(config.out)) if config.out else under_torchrun()
    if not (may_resume or config.continue_from):
        check_model_path(config.model)
    with fork_server(needed=config.starts_ranks):
        from gradloom.train.run import train

        return train(config, given, argv)

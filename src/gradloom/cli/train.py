"""`gradloom train`."""

from gradloom.cli.flags import SettingValues, check_data_paths, parse_config
from gradloom.launch.workers import fork_server
from gradloom.train.config import TrainConfig


def _inherited(settings: SettingValues) -> SettingValues:
    if not settings.get("continue_from"):
        return {}
    from gradloom.train.record import inherited_settings

    return inherited_settings(settings)


def main(argv: list[str]) -> int:
    config = parse_config(TrainConfig, argv, prog="gradloom train", inherit=_inherited)
    check_data_paths(config)
    with fork_server(needed=config.starts_ranks):
        from gradloom.train.run import train

        return train(config)

"""`gradloom train`."""

from gradloom.cli.flags import Settings, check_data_paths, parse_config
from gradloom.launch.workers import fork_server
from gradloom.train.config import TrainConfig


def _inherited(given: Settings) -> Settings:
    if not given.get("continue_from"):
        return {}
    from gradloom.train.record import inherited_settings

    return inherited_settings(given)


def main(argv: list[str]) -> int:
    config = parse_config(TrainConfig, argv, prog="gradloom train", inherit=_inherited)
    check_data_paths(config)
    with fork_server(needed=config.starts_ranks):
        from gradloom.train.run import train

        return train(config)

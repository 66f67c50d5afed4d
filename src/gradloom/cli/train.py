"""`gradloom train`."""

from gradloom.cli.flags import parse_config
from gradloom.train.config import TrainConfig


def main(argv: list[str]) -> int:
    config = parse_config(TrainConfig, argv, prog="gradloom train")
    from gradloom.train.launch import rank_server

    with rank_server(config):
        from gradloom.train.run import train

        return train(config)

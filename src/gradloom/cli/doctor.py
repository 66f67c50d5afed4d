"""`gradloom doctor`"""

import time

import tyro

from gradloom.doctor.config import DoctorConfig
from gradloom.launch.environment import under_torchrun
from gradloom.launch.workers import fork_server


def main(argv: list[str]) -> int:
    began = time.monotonic()
    config = tyro.cli(DoctorConfig, args=argv, prog="gradloom doctor", config=(tyro.conf.DisallowNone,))
    config.check()
    with fork_server(needed=not under_torchrun()):
        from gradloom.doctor.run import examine

        return 0 if examine(config, began) else 1

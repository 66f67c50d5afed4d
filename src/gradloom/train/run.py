"""`gradloom train`, from a config to an exit code."""

from dataclasses import replace

from gradloom.train.config import TrainConfig
from gradloom.train.folder import RunFolder, default_folder
from gradloom.train.job import prepare_job
from gradloom.train.launch import launch
from gradloom.train.rank import train_rank
from gradloom.train.resume import check_resumable, identify


def train(config: TrainConfig) -> int:
    """Checks all input, then trains or resumes. Returns 0, or 128 plus the signal that stopped the run."""
    out = config.out or default_folder()
    folder = RunFolder(out)
    folder.check()
    job = prepare_job(replace(config, out=out))
    identity = identify(job)
    check_resumable(folder, identity)
    return launch(train_rank, job, identity)

"""`gradloom train`, from a config to an exit code."""

from dataclasses import replace

from rich.console import Console

from gradloom.core.errors import printable
from gradloom.data import preview_samples
from gradloom.launch.environment import torchrun_job_id, under_torchrun
from gradloom.launch.rendezvous import torchrun_store
from gradloom.train.config import TrainConfig
from gradloom.train.folder import RunFolder, default_folder
from gradloom.train.job import Job, prepare_job
from gradloom.train.rank import introduction, train_rank
from gradloom.train.resume import check_resumable, identify
from gradloom.train.trackers import check_installed


def train(config: TrainConfig) -> int:
    """Checks all input, then trains or resumes. Returns 0, or 128 plus the signal that stopped the run."""
    store = None  # Rank 0 may be its server, so it is kept until the run ends.
    if config.out is None and under_torchrun() and torchrun_job_id() is None:
        store = torchrun_store(config.timeout)[0].underlying_store
    out = config.out or default_folder(store)
    folder = RunFolder(out)
    folder.check()
    check_installed(config)
    job = prepare_job(replace(config, out=out))
    identity = identify(job)
    check_resumable(job.config, folder, identity)
    if config.dry_run:
        _show(job)
        return 0
    return job.launch(train_rank, identity)


def _show(job: Job) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    samples = [] if job.tokenizer is None else ["", *preview_samples(job.data, job.tokenizer)]
    for line in (*map(printable, introduction(job)), *samples):
        console.print(line)

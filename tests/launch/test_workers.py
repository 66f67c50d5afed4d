"""The pool of workers, through `RankPool`. The trainer's and the doctor's tests kill and stall it at other moments."""

import os
import signal

import pytest
import torch.distributed as dist

from gradloom.testing import RankPool


def pid():
    return os.getpid()


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail(how):
    if dist.get_rank() == 1 and how == "die":
        os._exit(3)
    if dist.get_rank() == 1:
        raise KeyError("the cause") if how == "raise" else NeedsTwoArguments(1, 2)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raise", KeyError, "the cause"),
        ("unpicklable", RuntimeError, "NeedsTwoArguments: 1 and 2"),
        ("die", RuntimeError, "Rank 1 died"),
    ],
)
@pytest.mark.tiers(quick="die-RuntimeError-Rank 1 died")
def test_workers_are_reused_until_one_fails(ranks, how, kind, words):
    before = ranks.run(2, pid)
    assert ranks.run(1, pid) == before[:1]
    with pytest.raises(kind, match=words):
        ranks.run(2, fail, how)
    assert not set(ranks.run(2, pid)) & set(before)


def test_a_worker_that_stalls_before_it_has_read_its_job_holds_nobody():
    with RankPool() as pool:
        (worker,) = pool.run(1, pid)
        os.kill(worker, signal.SIGSTOP)
        pool._timeout = 0.2
        with pytest.raises(TimeoutError, match=r"Ranks \[0\] did not finish"):
            pool.run(1, len, bytes(1 << 24))

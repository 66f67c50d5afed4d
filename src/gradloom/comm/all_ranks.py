"""Running host-side work on all ranks, so that an exception on one rank is raised on all of them."""

import errno
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol, TypeVar

from gradloom.comm.group import HostGroup
from gradloom.core.errors import DamagedCheckpoint, GradloomError, RankError, UsageError

T = TypeVar("T")

_ADVICE = {
    errno.ENOSPC: "Free some space or write to another disk.",
    errno.EDQUOT: "Free some space or write to another disk.",
    errno.EROFS: "Use a folder that is not read-only.",
    errno.EACCES: "Check the folder's permissions.",
    errno.EPERM: "Check the folder's permissions.",
}


class _RankFailure(NamedTuple):
    kind: type[GradloomError]
    message: str


_Outcome = tuple[Any, _RankFailure | None]
"""The merged result of some ranks, or the first of their failures."""


class Peers(Protocol):
    rank: int
    size: int

    def all_gather_object(self, value: T, tag: str) -> list[T]: ...


@dataclass(frozen=True, kw_only=True)
class AllRanks:
    """Runs the steps of one task, such as a save, on the ranks of a host group. With no group it runs them locally."""

    group: Peers | None
    task: str
    """The subject of "... failed on rank 3". If it is empty, a failure keeps its own message."""
    aftermath: str = ""
    """A sentence that ends each failure's message, and says what state the failure leaves."""

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size if self.group else 1

    def all_reduce(self, tag: str, work: Callable[[], T], merge: Callable[[T, T], T]) -> T:
        """Run `work` on every rank, and all-reduce the results with `merge`.

        If it fails on any ranks, the failure of the lowest one is raised on all.
        """
        result: Any = None
        failure = None
        cause = None
        try:
            result = work()
        except RankError:
            raise
        except Exception as error:
            failure = self._describe(error)
            cause = error

        def merge_outcomes(left: _Outcome, right: _Outcome) -> _Outcome:
            left_result, left_failure = left
            right_result, right_failure = right
            if left_failure or right_failure:
                return None, left_failure or right_failure
            return merge(left_result, right_result), None

        outcome: _Outcome = result, failure
        if isinstance(self.group, HostGroup):
            outcome = self.group.combine(outcome, merge_outcomes, tag)
        elif self.group:
            outcome = reduce(merge_outcomes, self.group.all_gather_object(outcome, tag))
        result, failure = outcome
        if failure:
            raise failure.kind(failure.message) from cause
        return result

    def share(self, tag: str, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and all-gather the results. The traffic grows with the number of ranks."""
        return self.all_reduce(tag, lambda: [work()], operator.add)

    def each(self, tag: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's own result."""
        results: list[T] = []
        self.all_reduce(tag, lambda: results.append(work()), _keep_left)
        return results[0]

    def first(self, tag: str, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and broadcast its result."""
        return self.all_reduce(tag, lambda: work() if self.rank == 0 else None, _keep_left)  # type: ignore[return-value]

    def rounds(self, tag: str, jobs: Sequence[Callable[[], T]], threads: int = 1) -> list[T]:
        """Run this rank's jobs, `threads` at a time, and return their results.

        The ranks synchronize after each round, so that a long task is not mistaken for a stalled rank.
        """
        results: list[T] = []

        def run(batch: Sequence[Callable[[], T]]) -> bool:
            if len(batch) > 1:
                with ThreadPoolExecutor(threads) as pool:
                    results.extend(pool.map(lambda job: job(), batch))
            else:
                results.extend(job() for job in batch)
            return len(results) < len(jobs)

        any_rank_has_more = True
        while any_rank_has_more:
            batch = jobs[len(results) : len(results) + threads]
            any_rank_has_more = self.all_reduce(tag, partial(run, batch), operator.or_)
        return results

    def _describe(self, error: Exception) -> _RankFailure:
        for kind in (DamagedCheckpoint, UsageError):
            if isinstance(error, kind):
                return _RankFailure(kind, str(error))
        if isinstance(error, OSError) and error.errno:
            place = f" ({error.filename})" if error.filename else ""
            problem = f"{error.strerror}{place}. {_ADVICE.get(error.errno, '')}".strip()
        else:
            problem = str(error) if isinstance(error, GradloomError) else f"{error!r}."
        if not self.task:
            return _RankFailure(GradloomError, problem)
        where = f" on rank {self.rank}" if self.size > 1 else ""
        return _RankFailure(GradloomError, f"{self.task} failed{where}: {problem} {self.aftermath}".strip())


def _keep_left(left: T, right: T) -> T:
    return left

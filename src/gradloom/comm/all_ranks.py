"""Work that all ranks do together, so that a failure on one of them is raised on all."""

import errno
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Protocol, TypeVar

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


class Peers(Protocol):
    rank: int
    size: int

    def all_gather_object(self, value: T, tag: str) -> list[T]: ...


@dataclass(frozen=True, kw_only=True)
class AllRanks:
    """The ranks of a host group, or one process alone, at one task."""

    group: Peers | None
    task: str
    """What they do, as the start of a sentence. Without one, failures keep their own words."""
    aftermath: str = ""
    """What is true after a failure."""

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size if self.group else 1

    def fold(self, tag: str, work: Callable[[], T], merge: Callable[[T, T], T]) -> T:
        """Runs `work` on every rank and merges their results. Raises the lowest rank's failure everywhere."""
        result, failure, cause = None, None, None
        try:
            result = work()
        except RankError:
            raise
        except Exception as error:
            failure, cause = self._describe(error), error

        def both(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
            return a if a[1] else b if b[1] else (merge(a[0], b[0]), None)

        outcome: tuple[Any, Any] = result, failure
        if isinstance(self.group, HostGroup):
            outcome = self.group.combine(outcome, both, tag)
        elif self.group:
            outcome = reduce(both, self.group.all_gather_object(outcome, tag))
        if outcome[1]:
            raise outcome[1][0](outcome[1][1]) from cause
        return outcome[0]

    def share(self, tag: str, work: Callable[[], T]) -> list[T]:
        """All ranks' results, on all. That costs each of them bytes for every rank."""
        return self.fold(tag, lambda: [work()], operator.add)

    def each(self, tag: str, work: Callable[[], T]) -> T:
        """Each rank keeps its result to itself."""
        kept: list[T] = []
        self.fold(tag, lambda: kept.append(work()), _former)
        return kept[0]

    def first(self, tag: str, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and returns its result on every rank."""
        return self.fold(tag, work if self.rank == 0 else type(None), _former)  # type: ignore[return-value]

    def rounds(self, tag: str, jobs: Sequence[Callable[[], T]], threads: int = 1) -> list[T]:
        """Runs this rank's jobs. Ranks meet after every few, so that a long task is not taken for a stalled rank."""
        results: list[T] = []

        def run(batch: Sequence[Callable[[], T]]) -> bool:
            if len(batch) > 1:
                with ThreadPoolExecutor(threads) as pool:
                    results.extend(pool.map(lambda job: job(), batch))
            else:
                results.extend(job() for job in batch)
            return len(results) < len(jobs)

        while self.fold(tag, partial(run, jobs[len(results) : len(results) + threads]), operator.or_):
            pass
        return results

    def _describe(self, error: Exception) -> tuple[type[GradloomError], str]:
        for kind in (DamagedCheckpoint, UsageError):
            if isinstance(error, kind):
                return kind, str(error)
        if isinstance(error, OSError) and error.errno:
            place = f" ({error.filename})" if error.filename else ""
            problem = f"{error.strerror}{place}. {_ADVICE.get(error.errno, '')}".strip()
        else:
            problem = str(error) if isinstance(error, GradloomError) else f"{error!r}."
        if not self.task:
            return GradloomError, problem
        where = f" on rank {self.rank}" if self.size > 1 else ""
        return GradloomError, f"{self.task} failed{where}: {problem} {self.aftermath}".strip()


def _former(a: T, _: T) -> T:
    return a

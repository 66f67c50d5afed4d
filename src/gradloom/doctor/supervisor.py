"""Running one job on all ranks' workers, within a time limit.

A supervisor never uses a device or a collective, so nothing that goes wrong in a check can hold it. Without torchrun,
one supervisor has all the workers. Under torchrun each has one: rank 0's posts numbered orders in torchrun's store, and
the others carry them out and post their answers.
"""

import os
import pickle
import re
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import torch

from gradloom.core.errors import RankError
from gradloom.doctor.report import Answer
from gradloom.doctor.worker import CheckJob, Rank, attempt, describe_error, isolated
from gradloom.launch.environment import StopRequest
from gradloom.launch.workers import COMMAND_PRELOAD, JobRaised, WorkerEvent, WorkerExited, WorkerPool, describe_exit

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0
"""How long the other ranks get to finish, once one has failed in a way that may leave them waiting."""
_ANSWER_SECONDS = 6.0
"""How long after its own workers rank 0 waits for the other supervisors."""
_LOG_CHARACTERS = 6000


@dataclass(frozen=True)
class Order:
    job: CheckJob
    seconds: float
    fresh: bool = False
    """The workers are replaced first."""
    last: bool = False
    """The workers exit afterwards, and their exit codes are the answers."""


class Supervisor:
    def __init__(self, ranks: Sequence[Rank], store: Any, stop: StopRequest) -> None:
        self._ranks = ranks
        self._remote_ranks = range(len(ranks), ranks[0].size)
        self._store = store
        self._stop = stop
        self._workers = WorkerPool(COMMAND_PRELOAD, spawn=torch.cuda.is_available())
        self._logs: dict[int, IO[str]] = {}
        """Each worker's standard error."""
        self._order_number = 0

    def lead(self, order: Order) -> dict[int, Answer]:
        """On rank 0: have all supervisors carry out an order, and return each rank's answer."""
        self._post(order)
        deadline = time.monotonic() + order.seconds + _ANSWER_SECONDS
        answers = self._carry_out(order)
        keys = {rank: f"answer/{self._order_number}/{rank}" for rank in self._remote_ranks}
        if keys:
            self._wait(lambda: self._store.check(list(keys.values())), deadline)
        for rank, key in keys.items():
            came = self._store.check([key])
            answers[rank] = pickle.loads(self._store.get(key)) if came else Answer("silent", "no answer from its node")
        return answers

    def dismiss(self, ok: bool) -> None:
        """On rank 0, once the report is written: torchrun ends all ranks as soon as one exits with an error."""
        self._post(ok)
        # The store may live in this process.
        self._wait(lambda: self._store.add("left", 0) == len(self._remote_ranks), time.monotonic() + 1.0)

    def follow(self, deadline: float) -> bool:
        """On the other ranks: carry out orders. Returns whether all is well."""
        while True:
            self._order_number += 1
            if not self._wait(lambda: self._store.check([f"order/{self._order_number}"]), deadline):
                raise RankError("The run was stopped." if self._stop.signal else "Rank 0 has stopped answering.")
            order = pickle.loads(self._store.get(f"order/{self._order_number}"))
            if isinstance(order, bool):
                self._store.add("left", 1)
                return order
            for rank, answer in self._carry_out(order).items():
                if self._stop.signal:
                    answer = Answer("silent", "a signal stopped its node")
                    self._store.set(f"broken/{self._order_number}", "")
                self._store.set(f"answer/{self._order_number}/{rank}", pickle.dumps(answer))

    def kill(self) -> None:
        self._workers.kill(timeout=2.0)
        while self._logs:
            self._logs.popitem()[1].close()

    def _post(self, order: Order | bool) -> None:
        self._order_number += 1
        self._store.set(f"order/{self._order_number}", pickle.dumps(order))

    def _restart_workers(self) -> None:
        self.kill()
        for rank in self._ranks:
            log = tempfile.NamedTemporaryFile("r", errors="replace", prefix="gradloom-doctor-")  # noqa: SIM115
            self._logs[rank.index] = log
            self._workers.start(rank.index, partial(isolated, rank, log.name))

    def _carry_out(self, order: Order) -> dict[int, Answer]:
        """Runs the order on this supervisor's workers. A failure on any node shortens the wait on all."""
        deadline = time.monotonic() + order.seconds
        broken_key = f"broken/{self._order_number}"
        if order.fresh:
            self._restart_workers()
        for log in self._logs.values():
            log.read()
        self._workers.submit(self._logs, order.job if order.last else partial(attempt, order.job), last=order.last)
        answers: dict[int, Answer] = {}

        def all_answered() -> bool:
            while event := self._workers.next_event(timeout=0.0):
                if event.rank not in answers and (answer := self._answer(event, order)):
                    answers[event.rank] = answer
                    # Fresh workers don't wait for each other to start.
                    if answer.end in ("raised", "died") and not order.fresh:
                        self._store.set(broken_key, "")
            return len(answers) == len(self._logs)

        self._wait(lambda: all_answered() or self._store.check([broken_key]), deadline)
        self._wait(all_answered, min(deadline, time.monotonic() + _GRACE_SECONDS))
        if stuck := sorted(self._logs.keys() - answers.keys()):
            self._workers.signal(signal.SIGUSR1, stuck)  # Each writes its stack to its log.
            time.sleep(0.5)
        return answers | {rank: self._stuck_answer(rank) for rank in stuck}

    def _answer(self, event: WorkerEvent, order: Order) -> Answer | None:
        """The answer that an event amounts to, or None if the worker's exit is still to come."""
        if isinstance(event, WorkerExited):
            code = self._workers.exit_code(event.rank, timeout=_GRACE_SECONDS)
            if code == 0 and order.last:
                return Answer("passed", "the workers ended cleanly")
            return Answer("died", f"its worker {describe_exit(code)}", log=self._log_tail(event.rank))
        if isinstance(event, JobRaised):
            return Answer("raised", describe_error(event.error), log=self._log_tail(event.rank) + event.traceback)
        if order.last:
            return None
        return event.value if event.value.end == "passed" else replace(event.value, log=self._log_tail(event.rank))

    def _stuck_answer(self, rank: int) -> Answer:
        log = self._log_tail(rank)
        frames = re.findall(r'most recent call first\):\n +File "(.*)", line (\d+) in (.*)', log)
        if not frames:
            return Answer("stuck", "still running", log=log)
        path, line, function = frames[-1]
        return Answer("stuck", f"still running in {function} ({os.path.basename(path)}:{line})", log=log)

    def _log_tail(self, rank: int) -> str:
        """The end of what the worker wrote during this order, with the innermost frames of a stack dump."""
        before, heading, after = self._logs[rank].read().rpartition("Stack (most recent call first)")
        if not heading:
            return after[-_LOG_CHARACTERS:]
        return before[-_LOG_CHARACTERS:] + heading + after[:_LOG_CHARACTERS]

    def _wait(self, done: Callable[[], bool], deadline: float) -> bool:
        while time.monotonic() < deadline and not self._stop.signal:
            if done():
                return True
            time.sleep(_POLL_SECONDS)
        return False

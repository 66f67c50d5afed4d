"""A whole run: which check comes next, for how long, and when the workers must be replaced."""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from gradloom.core.errors import RankError, UsageError
from gradloom.doctor import worker
from gradloom.doctor.checks import Check, all_checks, select
from gradloom.doctor.config import DoctorConfig
from gradloom.doctor.report import CheckResult, DoctorReport, merge
from gradloom.doctor.supervisor import Order, Supervisor
from gradloom.launch.environment import StopRequest, is_main_process, stop_requests, torchrun_world_size, under_torchrun
from gradloom.launch.rendezvous import LOOPBACK, start_local_store, torchrun_store, visible_gpus

_START_SECONDS = 120.0
_EXIT_SECONDS = 30.0
_SPARE_SECONDS = 10.0
"""The end of the time limit, which is kept for ending the workers."""
_MOST_RANKS_ON_A_GPU = 4
_OUT_OF_TIME = "no time was left; raise --time-limit"


def examine(config: DoctorConfig, began: float, plan: Callable[[int, int], list[Check]] = all_checks) -> bool:
    """Run the checks that `plan` lists for a job's ranks and its ranks per node. Returns whether all is well."""
    device, size = _device_and_size(config)
    checks = select(plan(size, int(os.environ.get("LOCAL_WORLD_SIZE", size))), config.include, config.exclude)
    if not is_main_process():
        with _supervising(config, size) as (supervisor, _):
            return supervisor.follow(time.monotonic() + config.time_limit + _START_SECONDS)
    report = DoctorReport(config, device, size, ["start", "connect", *(check.name for check in checks), "exit"], began)
    with _supervising(config, size) as (supervisor, stop):
        try:
            _Examination(config, device, supervisor, stop, report, began).check_all(checks)
        finally:
            report.finish()
        supervisor.dismiss(report.ok)
    if stop.signal:
        raise KeyboardInterrupt
    return report.ok


def _device_and_size(config: DoctorConfig) -> tuple[str, int]:
    gpus = visible_gpus()
    device = config.device or ("cuda" if gpus else "cpu")
    if under_torchrun():
        # A node without its GPUs is a finding, for the report.
        return device, torchrun_world_size(config.nproc)
    if device == "cpu":
        return device, config.nproc or 2
    if not gpus:
        raise UsageError("--device cuda: PyTorch sees no GPU here. Leave the flag out to check the CPU.")
    if (size := config.nproc or gpus) > _MOST_RANKS_ON_A_GPU * gpus:
        raise UsageError(
            f"--nproc {size} is too many: at most {_MOST_RANKS_ON_A_GPU} ranks can share a GPU, and PyTorch sees "
            f"{gpus}. Use fewer, or --device cpu."
        )
    return device, size


@contextmanager
def _supervising(config: DoctorConfig, size: int) -> Iterator[tuple[Supervisor, StopRequest]]:
    if under_torchrun():
        store, index = torchrun_store(min(config.time_limit, _START_SECONDS))
        address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        local_index = int(os.environ.get("LOCAL_RANK", 0))
        ranks = [worker.Rank(index=index, size=size, local_index=local_index, store=address, alone=False)]
    else:
        store = start_local_store()
        address = (LOOPBACK, store.port)
        ranks = [worker.Rank(index=i, size=size, local_index=i, store=address, alone=True) for i in range(size)]
    with stop_requests() as stop:
        supervisor = Supervisor(ranks, store, stop)
        try:
            yield supervisor, stop
        except dist.DistError as error:
            raise RankError(f"The ranks' store is gone: {str(error).splitlines()[0]}") from None
        finally:
            supervisor.kill()


class _Examination:
    def __init__(
        self,
        config: DoctorConfig,
        device: str,
        supervisor: Supervisor,
        stop: StopRequest,
        report: DoctorReport,
        began: float,
    ) -> None:
        self._config = config
        self._device = device
        self._supervisor = supervisor
        self._stop = stop
        self._report = report
        self._end = began + config.time_limit
        self._spare = min(_SPARE_SECONDS, config.time_limit / 4)
        self._warm = False
        """Whether the workers are connected and in step."""
        self._over: str | None = None
        """Why nothing more can run."""

    def check_all(self, checks: Sequence[Check]) -> None:
        for name, result in self._start():
            self._report.add(name, result)
        for check in checks:
            self._report.add(check.name, self._check(check))
        self._spare /= 3
        if self._warm or self._over:
            self._report.add("exit", self._run(Order(worker.leave, _EXIT_SECONDS, last=True)))
        else:
            self._report.add("exit", CheckResult("skipped", "the last check ended the workers"))

    def _check(self, check: Check) -> CheckResult:
        lacking = (rank.get("lacks", {}).get(need) for need in check.needs for rank in self._report.ranks)
        if reason := check.skip or next(filter(None, lacking), None):
            return CheckResult("skipped", reason)
        if not self._warm and not self._over:
            for _, result in self._start():
                if result.status in ("failed", "timed_out"):
                    self._over = f"the workers could not be restarted: {result.detail}"
                    break
        return self._run(Order(check.job, self._config.check_time_limit or check.seconds))

    def _start(self) -> Iterator[tuple[str, CheckResult]]:
        seconds = max(_START_SECONDS, self._config.check_time_limit or 0)
        orders = {
            "start": Order(partial(worker.start, device=self._device), seconds, fresh=True),
            # A new prefix, or the ranks would dial the addresses of the workers before them.
            "connect": Order(partial(worker.connect, prefix=f"gradloom/{uuid.uuid4().hex}"), seconds),
        }
        for name, order in orders.items():
            result = self._run(order)
            if result.status != "passed":
                self._over = self._over or f"the workers did not {name}"
            yield name, replace(result, values={})

    def _run(self, order: Order) -> CheckResult:
        began = time.monotonic()
        left = self._end - self._spare - began
        if self._over or left <= 0:
            self._over = self._over or _OUT_OF_TIME
            return CheckResult("not_run", self._over)
        answers = self._supervisor.lead(replace(order, seconds=min(order.seconds, left)))
        result = merge(answers, time.monotonic() - began)
        ends = {answer.end for answer in answers.values()}
        self._warm = ends <= {"passed", "wrong"}
        if order.fresh:
            for rank, answer in answers.items():
                self._report.ranks[rank] |= answer.values
        if self._stop.signal:
            self._over = "a signal stopped the run"
        elif result.status == "timed_out" and left < order.seconds:
            self._over = _OUT_OF_TIME
        elif "silent" in ends:
            self._over = "a node stopped answering"
        # Being cut short says nothing about the check.
        cut_short = not self._warm and (self._stop.signal or self._over == _OUT_OF_TIME)
        return replace(result, status="not_run", detail=str(self._over)) if cut_short else result

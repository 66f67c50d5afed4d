"""Running setups on ranks, and timing their steps."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from benchmarks.setups import Trainer
from benchmarks.workloads import Workload
from gradloom.testing import RankPool

T = TypeVar("T")
Setup = Callable[[Workload, torch.device], Trainer]

_TIMEOUT_S = 3600


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a measurement runs."""

    device: str = "cpu"
    ranks: int = 1
    fake: int = 0
    """If set, the one process is rank 0 of this many on PyTorch's fake process group: no wire time, no real values."""
    compiler: bool = True
    """Without it torch.compile runs its functions as they are, which makes a dry run quick."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    seconds: list[float]
    first_loss: float
    finite: bool
    """A step with a non-finite gradient may skip work."""
    reserved_gib: float | None
    tuned: list[str] | None
    """The fast paths that tuning turned on."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def on_ranks(place: Place, fn: Callable[..., T], *args: Any) -> list[T]:
    """Calls `fn(device, *args)` in fresh processes, so that no cache or allocator state carries over."""
    backend = "nccl" if place.device == "cuda" and not place.fake else "gloo"
    # An import that so much as looks for a GPU would spoil CUDA for the processes forked after it.
    preload = [] if torch.cuda.is_available() else ["benchmarks.setups"]
    with RankPool(backend=backend, preload=preload, timeout=_TIMEOUT_S) as pool:
        return pool.run(place.ranks, _enter, place, fn, *args)


def _enter(place: Place, fn: Callable[..., T], *args: Any) -> T:
    if place.fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=place.fake)
    if not place.compiler:
        torch.compiler.set_stance("force_eager")
    device = torch.device("cuda", torch.cuda.current_device()) if place.device == "cuda" else torch.device("cpu")
    return fn(device, *args)


def timed(device: torch.device, work: Callable[[], T]) -> tuple[float, T]:
    """The seconds that `work` takes on this rank, from a start that all ranks share."""
    if dist.get_backend() != "fake":
        dist.barrier()
    _synchronize(device)
    start = time.perf_counter()
    result = work()
    _synchronize(device)
    return time.perf_counter() - start, result


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_steps(
    device: torch.device, workload: Workload, setups: Mapping[str, Setup], warmup: int, steps: int, burst: int = 1
) -> dict[str, Timing]:
    """The setups take turns, so that a change in the machine's speed meets them all.

    A turn is `burst` steps with no wait for the device between them, as in a training loop.
    """
    trainers = {name: setup(workload, device) for name, setup in setups.items()}
    batches = workload.batches(device, dist.get_rank())
    seconds: dict[str, list[float]] = {name: [] for name in setups}
    losses: dict[str, list[float]] = {name: [] for name in setups}
    for turn in range(warmup + steps):
        for name, trainer in trainers.items():
            count = burst if turn >= warmup else 1
            spent, found = timed(device, lambda t=trainer, n=count: _run(t, batches, n))
            seconds[name].append(spent / count)
            losses[name].append(found.item())
    reserved = torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else None
    return {
        name: Timing(
            seconds=seconds[name][warmup:],
            first_loss=losses[name][0],
            finite=all(map(math.isfinite, losses[name])) and not (trainer.engine and trainer.engine.step_skipped),
            reserved_gib=reserved,
            tuned=_tuned_paths(trainer),
        )
        for name, trainer in trainers.items()
    }


def _tuned_paths(trainer: Trainer) -> list[str] | None:
    if trainer.engine is None or not trainer.engine.options.tune:
        return None
    return [path for path, on in trainer.engine.tuned.items() if on]


def _run(trainer: Trainer, batches: list[torch.Tensor], count: int) -> torch.Tensor:
    loss = [trainer.step(batches) for _ in range(count)][-1]
    if trainer.engine and not batches[0].is_cuda:
        # The new weights are still travelling. That must not be charged to whoever's turn is next.
        trainer.engine._sharder.synchronize()
    return loss


def slowest(of_ranks: list[dict[str, Timing]]) -> dict[str, Timing]:
    """A step takes as long as its slowest rank."""
    return {
        name: Timing(
            seconds=[max(step) for step in zip(*(rank[name].seconds for rank in of_ranks), strict=True)],
            first_loss=statistics.mean(rank[name].first_loss for rank in of_ranks),
            finite=all(rank[name].finite for rank in of_ranks),
            reserved_gib=first.reserved_gib,
            tuned=first.tuned,
        )
        for name, first in of_ranks[0].items()
    }

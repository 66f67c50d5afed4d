"""Trying the engine as it is now set, on one of the user's micro-batches: its gradient, and how long it takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.core.clock import timed
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.trees import map_tensors, tensors_in
from gradloom.engine.cuda_graph.graphs import WARM_UP_STEPS, Passes, describe_error
from gradloom.engine.dry_runs import REROUNDING_FACTORS, DryRuns, Reference, Sketch, rerounded
from gradloom.engine.forward_state import ForwardState
from gradloom.engine.step import Step
from gradloom.engine.totals import LossFn

_TURNS = 8
_LEAST_TURNS = 2
_SECONDS_TO_SPEND = 8.0


class TrialFailed(GradloomError):
    """Raised on all ranks, with the first one's cause, once they are ready for another step."""

    def __init__(self, cause: str, out_of_memory: bool = False) -> None:
        super().__init__(cause)
        self.out_of_memory = out_of_memory


class Cost(NamedTuple):
    seconds: float
    lag: float
    """For how many of those seconds the device went on after the host had launched everything."""
    memory: float
    """The peak on a GPU, and else 0."""

    def merge(self, other: "Cost") -> "Cost":
        """One slow host holds up all ranks."""
        return Cost(max(self.seconds, other.seconds), min(self.lag, other.lag), max(self.memory, other.memory))


@dataclass(frozen=True, kw_only=True)
class Trials:
    """All methods are collective, give the same answer on all ranks, and leave no trace."""

    model: nn.Module
    mesh: Mesh
    step: Step
    fast: FastPaths
    dry_runs: DryRuns
    passes: Passes
    run_step: Callable[[LossFn, Sequence[Any]], object]
    """Runs a full step, in a CUDA graph if those are on."""
    loss_fn: LossFn
    batches: Sequence[Any]
    """One micro-batch, or none on a rank that has none."""

    @property
    def tokens(self) -> int:
        """A guess at the rows of the micro-batch's activations."""
        tensors = tensors_in(list(self.batches))
        return max((t.shape[:-1].numel() if t.is_floating_point() else t.numel() for t in tensors), default=1)

    def reference(self, *, dropout: bool = True) -> tuple[Reference, bool]:
        """The gradient with its rounding noise, and whether random numbers went into it."""
        sketch, is_random = self.gradient(dropout=dropout)
        variants = [self.gradient(dropout=dropout, rerounding=factor)[0] for factor in REROUNDING_FACTORS]
        return self.dry_runs.reference(sketch, variants), is_random

    def gradient(self, *, dropout: bool = True, rerounding: float | None = None) -> tuple[Sketch, bool]:
        """The gradient, and whether random numbers went into it."""
        with self.dry_runs.traceless(self.loss_fn) as state, nullcontext() if dropout else _evaluating(self.model):
            with nullcontext() if rerounding is None else rerounded(rerounding):
                failure = self._attempt(self.passes)
            try:
                if failure is not None:
                    # The other ranks may not have failed, and need this one's part in their collectives.
                    self.step.finish_passes()
                sketch = self.dry_runs.sketch(self.step.close())
            finally:
                self.step.reset()
            self.agree(failure)
            return sketch, self.mesh.host.combine(state.drew, max, "a trial's random numbers")

    def costs(self, settings: Sequence[Callable[[], None]]) -> list[list[Cost]]:
        """A few steps under each of the `settings`, on the slowest rank.

        The settings take turns, in an order that reverses each time, because a card slows down as it warms up.
        """
        with self.dry_runs.traceless(self.loss_fn) as state:
            for apply in settings:
                apply()
                # The first step is still negotiated. A graph needs its warm-up and its capture too.
                for _ in range(WARM_UP_STEPS + 1 if self.fast.cuda_graph else 1):
                    self._timed_step(state)
            costs: list[list[Cost]] = [[] for _ in settings]
            for turn in range(_TURNS):
                if turn >= _LEAST_TURNS and sum(cost.seconds for row in costs for cost in row) > _SECONDS_TO_SPEND:
                    break
                order = list(zip(settings, costs, strict=True))
                for apply, row in reversed(order) if turn % 2 else order:
                    apply()
                    row.append(self._timed_step(state))
        return costs

    def _timed_step(self, state: ForwardState) -> Cost:
        state.restore()
        if on_gpu := self.mesh.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.mesh.device)
        self.mesh.host.barrier("a timed trial")
        failures: list[TrialFailed | None] = []
        timing = timed(self.mesh.device, lambda: failures.append(self._attempt(self.run_step)))
        self.step.grads.clear(self.step.layout.entries)
        self.agree(failures[0])
        cost = Cost(*timing, torch.cuda.max_memory_allocated(self.mesh.device) if on_gpu else 0)
        return self.mesh.host.combine(cost, Cost.merge, "a trial's cost")

    def _attempt(self, run: Callable[[LossFn, Sequence[Any]], object]) -> TrialFailed | None:
        # A loss function may change its batch.
        batches = map_tensors(list(self.batches), lambda x: x.detach().clone())
        return attempt(lambda: run(self.loss_fn, batches))

    def agree(self, failure: TrialFailed | None) -> None:
        """Raise on all ranks if any has failed."""
        mine = None if failure is None else (str(failure), failure.out_of_memory)
        if first := self.mesh.host.combine(mine, lambda a, b: a or b, "the outcome of a trial"):
            raise TrialFailed(*first)


def attempt(work: Callable[[], object]) -> TrialFailed | None:
    """The failure comes without its traceback, whose frames would hold on to their tensors."""
    try:
        work()
    except RankError:
        raise
    except Exception as error:
        return TrialFailed(describe_error(error), isinstance(error, torch.OutOfMemoryError))
    return None


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training

"""The forwards and backward passes that a pipeline asks its stage's engine for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradloom.engine.step import Step
from gradloom.engine.totals import Metrics, Number, Totals
from gradloom.pipeline.runner import Deferred
from gradloom.sharding.schedule import Schedule

Result = tuple[Tensor, Number, Metrics]


@dataclass(kw_only=True)
class StagePasses:
    """Trains, or with `evaluation` only adds the losses to those totals."""

    step: Step
    schedule: Schedule
    determinism: AbstractContextManager[object]
    forward: Callable[[Any], Result]
    evaluation: Totals | None = None

    @property
    def training(self) -> bool:
        return self.evaluation is None

    def scored(self, result: Result) -> list[Tensor]:
        if self.evaluation is not None:
            self.evaluation.add(*result)
            return []
        self.step.add_loss(*result)
        return [result[0]]

    def check(self, roots: Sequence[Tensor]) -> None:
        for axis in self.step.axes:
            for root in roots:
                axis.before_backward(root)

    def backward(self, roots: Sequence[Tensor], *, last: bool, defer: bool, then: Callable[[], None]) -> Deferred:
        roots = [root for root in roots if root.requires_grad]
        seeds = [torch.ones_like(root) for root in roots]
        options: dict[str, Any] = {"last": last, "seed": next(iter(seeds), None), "defer_wgrads": defer}
        with self.determinism, self.step.backward_pass(roots, **options) as running:
            if roots:
                torch.autograd.backward(roots, seeds)
            then()
            return running.take_deferred()

    def write(self, deferred: Deferred) -> None:
        with self.determinism, torch.no_grad():
            while deferred:  # Each frees its operands as soon as it has run.
                deferred.pop(0)()

    def serve(self) -> None:
        self.schedule.drain()

    def fail(self) -> None:
        if self.training:
            self.step.fail()

    def finish(self) -> None:
        self.step.finish_passes()
        self.step.after_passes()

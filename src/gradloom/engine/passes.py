"""Running the forward and backward passes of a call's micro-batches."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.engine.batches import to_device
from gradloom.engine.determinism import Determinism
from gradloom.engine.metadata import checked_barrier
from gradloom.engine.stage_passes import StagePasses
from gradloom.engine.step import Step
from gradloom.engine.totals import LossFn, Metrics, Number, StepResult, Totals, read_totals, split_result
from gradloom.fp8.apply import Fp8
from gradloom.model.using import in_loss
from gradloom.pipeline.apply import Pipeline
from gradloom.sharding.sharder import Sharder
from gradloom.skipping.apply import Skipping


class PassRunner:
    """Runs each micro-batch's backward right after its forward, unless a pipeline chooses the order."""

    def __init__(
        self,
        model: nn.Module,
        sharder: Sharder,
        step: Step,
        determinism: Determinism,
        pipeline: Pipeline | None,
        skipping: Skipping | None,
        fp8: Fp8 | None,
    ) -> None:
        self.step = step
        self.determinism = determinism
        self._model = model
        self._sharder = sharder
        self._pipeline = pipeline
        self._skipping = skipping
        self._fp8 = fp8

    def train(self, loss_fn: LossFn, batches: Sequence[Any], last: bool = True) -> None:
        """Adds the micro-batches' gradients to the step. After the `last` ones, the step is ready to be closed."""
        with self._fp8_casts(loss_fn):
            if self._pipeline is not None:
                self._run_pipeline(self._pipeline, loss_fn, batches, last)
                return
            for i, batch in enumerate(batches):
                loss, count, metrics = self._forward(loss_fn, batch)
                run_backward([self], loss, count, metrics, last and i == len(batches) - 1)
                del loss, metrics
        if last and not batches:
            self.step.finish_passes()

    def evaluate(self, loss_fn: LossFn, batches: Iterable[Any]) -> StepResult:
        sharder = self._sharder
        totals = Totals(sharder.mesh)
        sharder.apply_master_edits()
        if sharder.mesh.layout.gathers_weights or sharder.mesh.layout.ep > 1:
            sharder.schedule.drain()  # Another rank may still need this one for a forward of its own.
        for axis in self.step.axes:
            axis.before_evaluation()
        negotiating = sharder.negotiator.outside_training(negotiate=True, evaluating=True)
        with negotiating, torch.no_grad(), self._fp8_casts(loss_fn):
            if self._pipeline is not None:
                # Stages tell an in-place change by a tensor's version, which inference mode doesn't keep.
                with torch.inference_mode(False), torch.no_grad():
                    self._run_pipeline(self._pipeline, loss_fn, list(batches), False, totals)
            else:
                for batch in batches:
                    totals.add(*self._forward(loss_fn, batch))
            self.step.after_passes()
            names = sorted(checked_barrier(sharder, "the end of an evaluation", names=totals.names).names)
            result = read_totals(totals.reduce(names), names, self.step.layout.dtype)
        sharder.free_gathered()
        return result

    def _fp8_casts(self, loss_fn: LossFn) -> AbstractContextManager[None]:
        return self._fp8.one_cast(self._model, loss_fn) if self._fp8 else nullcontext()

    def _run_pipeline(
        self, pipeline: Pipeline, loss_fn: LossFn, batches: Sequence[Any], last: bool, totals: Totals | None = None
    ) -> None:
        passes = StagePasses(
            step=self.step,
            schedule=self._sharder.schedule,
            determinism=self.determinism,
            forward=partial(self._forward, loss_fn),
            evaluation=totals,
        )
        with self._skipping.in_pipeline() if self._skipping else nullcontext():
            pipeline.run(passes, batches, last)
        self._sharder.free_gathered()

    def _forward(self, loss_fn: LossFn, batch: Any) -> tuple[Tensor, Number, Metrics]:
        batch = to_device(batch, self._sharder.mesh.device)
        if self._fp8 is not None:
            self._fp8.next_micro_batch()
        token = in_loss.set(True)
        try:
            with self.determinism:
                return split_result(loss_fn(self._model, batch))
        finally:
            in_loss.reset(token)


def run_backward(
    runners: Sequence[PassRunner], loss: Tensor, count: Number, metrics: Metrics, last: bool, retain_graph: bool = False
) -> None:
    """Runs one backward from `loss` as a pass of each of these engines."""
    seed = torch.ones_like(loss) if loss.requires_grad else None
    for runner in runners:
        runner.step.add_loss(loss, count, metrics)
    with ExitStack() as stack:
        for runner in reversed(runners):  # So that their passes end in the order given.
            stack.enter_context(runner.determinism)
            stack.enter_context(runner.step.backward_pass([loss], last=last, seed=seed))
        if seed is not None:
            loss.backward(seed, retain_graph=retain_graph)

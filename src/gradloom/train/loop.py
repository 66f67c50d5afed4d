"""The training loop, with its learning rate and its held-out loss.

A steady step reads nothing from the device; see `Meter`.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

import gradloom
from gradloom.checkpoint.save import SaveHandle
from gradloom.core.clock import Mark
from gradloom.core.errors import GradloomError
from gradloom.core.seeds import derive_seed
from gradloom.launch.environment import StopRequest
from gradloom.train.build import Batch, Optimizers, arranges_samples, as_stored, microbatch, pinned, sample_numbers
from gradloom.train.config import TrainConfig
from gradloom.train.dpo import Reference, dpo_loss
from gradloom.train.folder import RunFolder
from gradloom.train.images import Prefetcher, batches_at_once
from gradloom.train.job import Job
from gradloom.train.meter import Meter
from gradloom.train.profile import Profile
from gradloom.train.report import NullReporter
from gradloom.train.resume import Position, checkpoint_extra
from gradloom.train.trouble import WINDOW, Spikes, Stragglers

_SECONDS_BETWEEN_SAVES = 15 * 60
_SECONDS_BETWEEN_ROUNDS = 1.0
_MOST_STEPS_BETWEEN_ROUNDS = 8


@dataclass
class Loop:
    """One rank's steps, evaluations and checkpoints.

    On a GPU the host runs ahead of the device, so a step's loss and norm arrive some steps later, and not at the same
    step on every rank. Signals and clocks differ between ranks too. So no rank acts on what it has seen itself. Every
    few steps all meet in `agree`, and decide there whether to save, to stop or to give up.
    """

    job: Job
    engine: gradloom.Engine
    optimizers: Optimizers
    folder: RunFolder
    report: NullReporter
    identity: dict[str, Any]
    position: Position

    def __post_init__(self) -> None:
        self.config = self.job.config
        self.device = self.engine.device
        self.loss_fn = loss_function(self.job)
        self.reference: Reference | None = None
        self.meter = Meter(self.device)
        self.saving: SaveHandle | None = None
        self.saved_step = self.position.step
        self.saved_at = time.monotonic()
        self.save_wanted = False
        self.next_round = 0
        """The step after which the ranks next meet in `agree`."""
        self.last_round = (self.position.step, time.monotonic())
        self.diverged: str | None = None
        """Why the run must end, once this rank knows that it must."""
        self.stragglers = Stragglers(self.engine)
        self.spikes = None
        if self.config.skip_spikes:
            self.spikes = Spikes(self.config.skip_spikes, self.position.recent_norms, self.device)
        self.has_copies = True
        self.prefetcher = Prefetcher(self._batch, self.device, threaded=self.job.data.processor is not None)

    def run(self, stop: StopRequest) -> int:
        """Trains to the last step and returns 0, or to the first boundary after a signal and returns its number."""
        with contextlib.closing(self.prefetcher):
            return self._run(stop)

    def _run(self, stop: StopRequest) -> int:
        position = self.position
        config = self.config
        first_step = position.step
        self.report.start(first_step)
        profile = Profile(config, self.folder, self.engine, first_step, self.report.say)
        if self.job.data.pairs and first_step < config.steps:
            self.find_reference()
        self.prefetcher.get((), self._numbers)
        if config.tune and first_step < config.steps:
            self.engine.tune(self.loss_fn, self.batches(), report=self.report.say)
        has_held_out = self.job.data.eval_samples > 0
        initial_values = self.evaluate("initial_eval") if has_held_out and first_step == 0 else {}
        stopped_by = 0
        start = Mark(self.device)
        while position.step < config.steps and not stopped_by:
            step = position.step + 1
            for line in self.stragglers.warnings(step):
                self.report.say(line)
            with profile.step(step), self.stragglers.timing(step):
                host_values, device_values = self.step()
                end = Mark(self.device)
            if step == 1:
                device_values |= initial_values

            # A step's time runs from the end of the one before, unless other work has come between.
            paused = profile.has_written(step)
            if has_held_out and (is_due(step, config.eval_interval) or step == config.steps):
                device_values |= self.evaluate("eval")
                paused = True
            if is_due(step, config.check_replicas_interval):
                self.check_replicas()
                paused = True
            self.meter.submit(host_values, device_values, start, end)
            self.take_readings()
            stopped_by = self.agree(stop)
            if self.save_wanted and not stopped_by and step < config.steps:
                self.save(last=False)
                paused = True
            start = Mark(self.device) if paused else end
        profile.finish()
        if position.step >= config.steps:
            stopped_by = 0
        self.settle()
        if not stopped_by:
            self.check_weights()
            if position.step > first_step:
                self.check_result()
        if self.saved_step != position.step and (stopped_by or config.save_interval != 0):
            self.save(last=True)
        self.finish_saving()
        return stopped_by

    def find_reference(self) -> None:
        is_stored = self.position.reference is not None
        if self.position.reference is None:
            self.report.say("Computing the reference's log-probabilities, once for the run.")
            with self.engine.eager():
                self.position.reference = Reference.compute(self.job, self.engine).to_stored()
        self.reference = Reference.from_stored(self.position.reference)
        if is_stored:  # Changed held-out data must be refused now, and not by an evaluation after unsaved steps.
            for numbers in held_out_batches(self.job, data_rank=0, data_size=1):
                self.reference.added_to(self.job.data.eval_batch(numbers, trim_padding=self.job.trim_padding))

    def step(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Runs one optimizer step. Returns its metrics: those that the host knows, and those on the device."""
        engine = self.engine
        config = self.config
        step = self.position.step + 1
        seed = step_seed(config.seed, step, engine.data_rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        lr = learning_rate(config, step)
        for group in (group for optimizer in self.optimizers.values() for group in optimizer.param_groups):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr
        counting: contextlib.AbstractContextManager[dict[str, Tensor]] = contextlib.nullcontext({})
        if is_due(step, config.fp8_log_interval):
            counting = engine.fp8_statistics()
        engine.skipped_share()  # It then counts this step alone, and not tuning's trials.
        self.prefetcher.waited = 0.0
        with self.capturing(step), counting as shares:
            result = engine.forward_backward(self.loss_fn, self.batches())
        norm = engine.clip_grad_norm_(config.clip_grad or float("inf"))
        values = {"loss": result.loss, "grad_norm": norm, "scored_tokens": result.count, **result.metrics}
        if self.reference is not None:  # The loss counts pairs.
            values["scored_tokens"] = (values["scored_tokens"] * result.count).round()
        values |= {f"fp8/{name}": share for name, share in shares.items()}
        if self.spikes is not None:
            values["spike"] = self.spikes.is_spike(norm) & ~engine.step_skipped
            engine.skip_step(values["spike"])
        engine.step(*self.optimizers.values())
        if "lm_loss" in values:
            values["total_loss"] = result.loss
            values["loss"] = values.pop("lm_loss")
        loads = {f"load/{name}": load.max() / load.mean().clamp(min=1e-30) for name, load in engine.expert_load.items()}
        if loads:
            values |= {"max_load": torch.stack(list(loads.values())).max(), **loads}
        values |= {"skipped": engine.step_skipped.clone(), "first_nonfinite": engine.nonfinite_index}
        engine.zero_grad()
        self.position.step = step
        self.position.samples += config.global_batch_size
        host_values = {"step": step, "lr": lr, "samples": self.position.samples}
        if self.job.data.chat:
            host_values["skipped_token_share"] = engine.skipped_share()
        if self.job.data.processor is not None:
            host_values["data_wait_seconds"] = self.prefetcher.waited
        return host_values, values

    def batches(self, steps_back: int = 0) -> list[Batch]:
        """This rank's part of the next step, or of an earlier one."""
        goes_on = not steps_back and self.position.step + 1 < self.config.steps
        return self.prefetcher.get(self._numbers(-steps_back), partial(self._numbers, 1) if goes_on else tuple)

    def _numbers(self, steps_on: int = 0) -> list[tuple[int, ...]]:
        first_sample = max(0, self.position.samples + steps_on * self.config.global_batch_size)
        return list(map(tuple, sample_numbers(self.job, first_sample, self.engine.data_rank, self.engine.data_size)))

    def _batch(self, numbers: tuple[int, ...]) -> Batch:
        return _for_loss(microbatch(self.job, numbers), self.reference, self.device)

    @contextlib.contextmanager
    def capturing(self, step: int) -> Iterator[None]:
        config = self.config
        wgrads = is_due(step, config.save_wgrads_interval)
        dgrads = is_due(step, config.save_dgrads_interval)
        activations = is_due(step, config.save_activations_interval)
        if not (wgrads or dgrads or activations):
            yield
            return
        with gradloom.capture(
            self.engine,
            self.folder.gradients(step),
            wgrads=wgrads,
            dgrads=dgrads,
            activations=activations,
            include=config.save_grads_include,
            exclude=config.save_grads_exclude,
            statistics_only=config.save_grads_stats_only,
            eager=config.save_grads_eager,
            interleaved=arranges_samples(self.job),
        ):
            yield

    def check_replicas(self) -> None:
        if not self.engine.check_replicas() and self.has_copies:
            self.has_copies = False
            self.report.say("Note: under this layout no weight has copies, so --check-replicas-interval finds nothing.")

    def evaluate(self, prefix: str) -> dict[str, Tensor]:
        figures = held_out_figures(self.job, self.engine, self.reference)[0]
        return {f"{prefix}_{name}": value for name, value in figures.items()}

    def take_readings(self, *, wait: bool = False) -> None:
        """Reports the steps whose metrics have reached the host, and notes if too many in a row were skipped."""
        position = self.position
        for reading in self.meter.arrived(wait=wait):
            skipped = bool(reading.pop("skipped"))
            index = int(reading.pop("first_nonfinite"))
            spike = bool(reading.pop("spike", False))
            norm = reading["grad_norm"]
            position.recent_norms = (*position.recent_norms, norm if math.isfinite(norm) else None)[-WINDOW:]
            position.skipped_in_a_row = position.skipped_in_a_row + 1 if skipped and not spike else 0
            if spike:
                reading |= {"skipped": True, "spike": True}
            elif skipped:
                names = [name for name, _ in self.engine.model.named_parameters()]
                culprit = names[index] if index >= 0 else "the loss or the total norm"
                reading |= {"skipped": True, "first_nonfinite": culprit}
                if position.skipped_in_a_row >= min(self.config.max_skipped_steps, self.config.steps):
                    self.diverged = self.diverged or (
                        f"{position.skipped_in_a_row} steps in a row, up to step {reading['step']}, had a non-finite "
                        f"gradient, the last one first in {culprit}."
                    )
            self.report.step(reading)

    def agree(self, stop: StopRequest) -> int:
        """Has the ranks pool what they have seen, if it is time to. Returns the signal that any has got, or 0."""
        step = self.position.step
        now = time.monotonic()
        if step < self.next_round and not is_due(step, self.config.save_interval):
            return 0
        by_clock = self.config.save_interval is None and now - self.saved_at > _SECONDS_BETWEEN_SAVES
        still_saving = self.saving is not None and not self.saving.done()
        signal, diverged, by_clock, still_saving, seconds_a_step = self.engine.all_reduce_object(
            (stop.signal, self.diverged is not None, by_clock, still_saving, self.pace(step, now)),
            lambda ours, theirs: cast(Any, tuple(map(max, ours, theirs))),
            f"the end of step {step}",
        )
        if self.device.type == "cuda":
            # Where steps are short the host is the limit, and this round would slow each of them.
            self.next_round = step + min(int(_SECONDS_BETWEEN_ROUNDS / seconds_a_step), _MOST_STEPS_BETWEEN_ROUNDS)
        if diverged:
            self.settle()
        if not still_saving:
            self.finish_saving()
        self.save_wanted |= by_clock or is_due(self.position.step, self.config.save_interval)
        return signal

    def pace(self, step: int, now: float) -> float:
        """The host's seconds for each step since the last round."""
        last_step, then = self.last_round
        self.last_round = (step, now)
        return max(now - then, 1e-6) / (step - last_step)

    def settle(self) -> None:
        """Waits for every reading, after which all ranks know the same, and ends a run that has diverged."""
        self.take_readings(wait=True)
        if self.diverged is None:
            return
        self.finish_saving()
        self.report.close()
        self.engine.broadcast_object(None, "the end of the run")
        kept = f"The last checkpoint is {self.folder.checkpoint(self.saved_step)}. " if self.saved_step else ""
        raise GradloomError(f"{self.diverged} The run has stopped. {kept}Try a lower --lr or a longer warm-up.")

    def check_result(self) -> None:
        """Ends a run whose last updates have ruined its weights, which too few later steps were left to show.

        The last samples that gave a finite gradient must still give one. A bad batch at the end is then no failure.
        """
        batches = self.batches(steps_back=self.position.skipped_in_a_row + 1)
        with self.engine.traceless():
            self.engine.forward_backward(self.loss_fn, batches)
            self.engine.clip_grad_norm_(float("inf"))
            is_finite = not bool(self.engine.step_skipped)
            self.engine.zero_grad()
        if not is_finite:
            self.diverged = (
                f"After step {self.position.step}, the weights give a non-finite gradient on samples that gave a "
                "finite one before."
            )
            self.settle()

    def check_weights(self) -> None:
        """Ends a run in which a finite gradient has led to non-finite weights. Collective."""
        groups = [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]
        masters = [master.detach() for group in groups for master in group["params"] if master.numel()]
        has_nonfinite = any(bool(~torch.stack(master.aminmax()).isfinite().all()) for master in masters)
        if self.engine.all_reduce_object(has_nonfinite, max, "the check of the weights"):
            self.diverged = f"After step {self.position.step}, some weights are not finite."
            self.settle()

    def save(self, *, last: bool) -> None:
        self.settle()
        # Weights that give non-finite gradients may be past saving: they must never push out a good checkpoint.
        in_doubt = self.position.skipped_in_a_row > 0
        if in_doubt and not last:
            return
        self.check_weights()
        self.finish_saving()
        self.report.sync()
        self.saving = self.engine.save(
            self.folder.checkpoint(self.position.step),
            as_stored(self.optimizers),
            checkpoint_extra(self.identity, self.position),
            background=not last,
            keep=None if in_doubt else self.config.keep_checkpoints or None,
            tokenizer=self.job.saved_tokenizer,
            store_frozen=self.config.store_frozen,
        )
        self.saved_step = self.position.step
        self.saved_at = time.monotonic()
        self.save_wanted = False
        if last:
            self.report.say(f"Saved {self.folder.checkpoint(self.saved_step)}.")

    def finish_saving(self) -> None:
        if self.saving is not None:
            self.saving.wait()
            self.saving = None
            self.report.say(f"Saved {self.folder.checkpoint(self.saved_step)}.")


def held_out_batches(job: Job, data_rank: int, data_size: int) -> list[list[int]]:
    """The sample numbers of one data rank's evaluation. Each held-out sample is in exactly one rank's.

    All ranks get equally many, equally large micro-batches, filled up with a sample in which nothing is scored.
    """
    count = min(job.data.eval_samples, job.config.eval_samples or job.data.eval_samples)
    size = job.eval_micro_batch_size
    filler = job.data.eval_samples
    starts = [at + data_rank * size for at in range(0, count, size * data_size)]
    return [[index if index < count else filler for index in range(at, at + size)] for at in starts]


def loss_function(job: Job) -> Callable[[Any, Batch], Any]:
    return partial(dpo_loss, beta=job.config.beta) if job.data.pairs else gradloom.causal_lm_loss


def _for_loss(batch: Batch, reference: Reference | None, device: torch.device) -> Batch:
    return pinned(batch if reference is None else reference.added_to(batch), device)


def held_out_figures(
    job: Job, engine: gradloom.Engine, reference: Reference | None = None
) -> tuple[dict[str, Tensor], Tensor]:
    """The mean loss over all scored tokens, or the means over all pairs, and their number. Collective."""
    numbers = held_out_batches(job, engine.data_rank, engine.data_size)
    names = ("loss", "margin", "accuracy") if job.data.pairs else ("loss",)
    totals = torch.zeros(len(names), dtype=torch.float64, device=engine.device)
    count = totals.new_zeros(())
    engine.model.eval()

    def make(some: tuple[int, ...]) -> Batch:
        return _for_loss(job.data.eval_batch(some, trim_padding=job.trim_padding), reference, engine.device)

    prefetcher = Prefetcher(make, engine.device, threaded=job.data.processor is not None)
    for batches in prefetcher.in_chunks(map(tuple, numbers), batches_at_once(job.data)):
        result = engine.evaluate(loss_function(job), batches)
        means = result.metrics | {"loss": result.metrics.get("lm_loss", result.loss)}
        totals = totals + torch.stack([means[name] for name in names]).double() * result.count
        count = count + result.count
    engine.model.train()
    return dict(zip(names, totals / count, strict=True)), count


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of `step`, counted from 1, under a resolved config. The last warm-up step has the peak rate."""
    peak = config.lr
    steps = config.steps
    warmup = config.warmup_steps
    assert peak is not None and steps is not None and warmup is not None
    if step <= warmup:
        return peak * step / warmup
    # Without warm-up the first step still has the peak rate.
    start = max(warmup, 1)
    if config.schedule == "wsd":
        start = max(start, steps - round(steps * config.decay_fraction))
    if config.schedule == "constant" or step <= start:
        return peak
    progress = min(1.0, (step - start) / max(1, steps - start))
    left = 1 - progress if config.schedule == "wsd" else (1 + math.cos(math.pi * progress)) / 2
    return peak * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


def step_seed(seed: int, step: int, data_rank: int) -> int:
    """Ranks that read the same data draw the same numbers; all other ranks and steps draw different ones."""
    return derive_seed(seed, step, data_rank)


def is_due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)

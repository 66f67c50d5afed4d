"""`gradloom plan`: estimate each layout that `search` lists, and choose among them."""

import gc
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any

from torch import nn

from gradloom.context_parallel.checks import check_cp
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError, first_line, flag, for_command_line
from gradloom.expert_parallel.apply import check_ep
from gradloom.hf.loading import ModelSource, find_config, position_limit, quiet_transformers
from gradloom.pipeline import stages as pipeline
from gradloom.pipeline.schedules import NAMES, Name
from gradloom.planner import ranking, search
from gradloom.planner.config import PlanConfig
from gradloom.planner.estimate import ROOMY, Estimate, Estimator, SharedEstimates
from gradloom.planner.model import RankModel, fp8_layers, layers_keeping_no_input, meta_model, packed_weights
from gradloom.planner.timing import Machine
from gradloom.planner.tower import TowerEstimate
from gradloom.planner.trace import Trace

_PASSED_ON = ("fp8", "kernels", "reduce_dtype", "bucket_mib", "lora_rank", "quantize")
_STEP_TOKENS = 1 << 19
_SMALL_SEARCH = 12_000
"""A search of up to this many layouts times parameters estimates every layout, since that takes a second or two."""


@dataclass(frozen=True, kw_only=True)
class Shortlist:
    config: PlanConfig
    """With the sequence length and the batch size filled in."""
    source: ModelSource
    parameters: int
    trainable: int
    active: int
    """The parameters without the experts that a token doesn't choose."""
    ideal_seconds: float
    """The model's own work for a step, at the GPUs' peak rate."""
    estimates: list[Estimate]
    """One for each layout. The one to take comes first, then those that fit by speed, then the others by size."""
    skipped: int
    """How many more layouts were not estimated, since they can't fit or can't be the one to take."""
    left_out: list[str]
    assumptions: list[str]

    def mfu(self, estimate: Estimate) -> float:
        return self.ideal_seconds / estimate.step_seconds

    def flags(self, estimate: Estimate) -> str:
        """The flags with which `gradloom train` runs this estimate's layout."""
        config = self.config
        words = ["--model", config.model]
        if config.gpus <= config.gpus_per_node:
            words += ["--nproc", str(config.gpus)]
        sizes = {"seq_len": config.seq_len, "global_batch_size": config.global_batch_size}
        passed_on = {name: getattr(config, name) for name in _PASSED_ON}
        usual = {field.name: field.default for field in (*fields(PlanConfig), *fields(Layout))} | {
            "pp_schedule": "1f1b"
        }
        # The trainer would choose for itself whichever of these is left out.
        always = ("micro_batch_size", "zero", "recompute", "dtype")
        for name, value in (sizes | estimate.settings | {"dtype": config.dtype} | passed_on).items():
            if value is True:
                words.append(flag(name))
            elif name in always or (value and value != usual[name]) or (name == "recompute_blocks" and value == 0):
                words += [flag(name), str(value)]
        if config.train_towers:
            words.append("--train-towers")
        if config.lora_targets:
            words += ["--lora-targets", *config.lora_targets]
        if not config.compile:
            words.append("--no-compile")
        return shlex.join(words)


@contextmanager
def _without_gc() -> Iterator[None]:
    """A plan keeps most of the objects that it makes, and collecting would take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_gc()
def make_plan(config: PlanConfig) -> Shortlist:
    with quiet_transformers():
        source = find_config(config.model)
        config = _with_batch(config, position_limit(source))
        planner = Planner(config, source, meta_model(source, config))
    return planner.plan(config)


class Planner:
    """Plans for one model and sequence length. The model is on the meta device, and becomes the planner's own."""

    def __init__(self, config: PlanConfig, source: ModelSource, model: nn.Module) -> None:
        assert config.seq_len is not None
        try:
            self.trace = Trace(model, config.seq_len, config.document_len)
        except Exception as error:
            raise UsageError(
                f"Can't plan for {type(model).__name__}: its forward does not run without data ({first_line(error)}). "
                "Measure it instead: `gradloom train --steps 3` reports peak memory."
            ) from error
        self.source = source
        self.info = self.trace.info
        self.tower = TowerEstimate.of(self.info, config)
        self._packed = packed_weights(source, self.info, config)
        self._fp8 = fp8_layers(model, config)
        self.keep_no_input = layers_keeping_no_input(model, config, self._fp8)

    def plan(self, config: PlanConfig, accepts: Callable[[Estimate], bool] = lambda estimate: True) -> Shortlist:
        """Offloads weights, or the optimizer's state, only if nothing fits without. `accepts` can rule out any choice.

        If nothing fits even then, the plan starts with the smallest.
        """
        has_frozen = any(not param.requires_grad for block in self.info.blocks.values() for param in block.parameters())
        weights = [False, True] if has_frozen and config.fp8 == "none" else [False]
        plans = []
        for offload_optimizer in search.choices(config.offload_optimizer, [False, True]):
            for offload_weights in search.choices(config.offload_weights, weights):
                variant = replace(config, offload_optimizer=offload_optimizer, offload_weights=offload_weights)
                if (plan := _Search(self, variant, accepts).shortlist()) is not None:
                    if plan.estimates[0].fits:
                        return plan
                    plans.append(plan)
        if not plans:
            raise UsageError("No layout is valid with these flags.")
        return min(plans, key=lambda plan: plan.estimates[0].total_memory)

    @cache  # noqa: B019 - a plan keeps these anyway
    def part(self, sizes: search.ParallelSizes) -> RankModel:
        return RankModel(self.trace, sizes.tp, sizes.sequence_parallel, sizes.cp, sizes.ep, self._fp8, self._packed)

    @cache  # noqa: B019
    def pipeline_plan(self, pp: int, schedule: Name) -> pipeline.PipelinePlan | UsageError:
        try:
            return pipeline.plan_pipeline(self.info, Layout(pp=pp), schedule, tower_load=self.tower.load)
        except UsageError as error:
            return error

    @cached_property
    def totals(self) -> dict[str, Any]:
        params = list(self.info.model.parameters())
        return {
            "parameters": sum(param.numel() for param in params),
            "trainable": sum(param.numel() for param in params if param.requires_grad),
            "active": self.part(search.UNSHARDED).active_parameters,
        }


class _Search:
    """Estimates the layouts for one choice of what is offloaded.

    A full estimate takes a placement and a plan for `tp`, which are slow for a large model. So a large search first
    bounds each layout's memory and time from below, and skips those that can't change the outcome.
    """

    def __init__(self, planner: Planner, config: PlanConfig, accepts: Callable[[Estimate], bool]) -> None:
        self._planner = planner
        self._config = config
        self._accepts = accepts
        self._machine = Machine(config)
        self._memory = config.hardware.memory_gib * 2**30
        self._shared = SharedEstimates(planner.keep_no_input)
        self._left_out: dict[str, str] = {}
        self._estimates: list[Estimate] = []

    def shortlist(self) -> Shortlist | None:
        """Returns None if `accepts` has ruled out everything."""
        config = self._config
        layouts = list(self._layouts())
        size = len(layouts) * len(list(self._planner.info.model.parameters()))
        if config.all or config.json or size <= _SMALL_SEARCH:
            skipped = 0
            for layout in layouts:
                self._estimate(layout)
        else:
            skipped = self._estimate_promising(layouts)
        if not self._estimates and (self._left_out or not layouts):
            raise UsageError("\n".join(["No layout is valid with these flags.", *self._left_out.values()]))
        if not self._estimates:
            return None
        best = ranking.best_layout(self._estimates, self._memory)
        tower = self._planner.tower
        tower_flops = tower.passes("none") * (tower.gemm_flops + tower.attention_flops)
        step_flops = (self._planner.part(search.UNSHARDED).model_flops + tower_flops) * (config.global_batch_size or 0)
        preference = (
            f"Among layouts within {ranking.NEAR:.0%} of the fastest, those with the fewest axes come first, and then "
            f"those that leave {1 - ROOMY:.0%} of the memory free."
        )
        return Shortlist(
            config=config,
            source=self._planner.source,
            **self._planner.totals,
            ideal_seconds=step_flops / (config.gpus * self._machine.peak),
            estimates=[best, *sorted((other for other in self._estimates if other is not best), key=ranking.by_speed)],
            skipped=skipped,
            left_out=list(self._left_out.values()),
            assumptions=[*self._machine.assumptions(), preference],
        )

    def _layouts(self) -> Iterator[Layout]:
        config = self._config
        info = self._planner.info
        experts = _allowed(config.ep, lambda: min(layer.count for layer in check_ep(info)))
        # Asking whether a model takes cp runs a probe model.
        takes_cp = any(sizes.cp > 1 for sizes in search.all_sizes(config, experts, True))
        takes_cp = takes_cp and _allowed(config.cp, lambda: check_cp(info) is not None) > 0
        for sizes in search.all_sizes(config, experts, takes_cp):
            try:
                _check_batch(config, config.gpus // (sizes.tp * sizes.cp * sizes.pp))
            except UsageError as error:
                self._left_out.setdefault(str(error), f"{sizes}: {error}")
            else:
                yield from search.layouts(config, sizes)

    def _estimate_promising(self, layouts: list[Layout]) -> int:
        """Returns how many layouts it has skipped."""
        rough = {layout: self._estimator(replace(layout, tp=1, sequence_parallel=False)) for layout in layouts}
        memory = {layout: estimator.least_memory(layout) for layout, estimator in rough.items() if estimator}
        seconds = {
            layout: estimator.least_seconds(layout)
            for layout, estimator in rough.items()
            if estimator and memory[layout] <= self._machine.usable_bytes
        }
        # The likeliest choice comes first, since its estimate rules out the most.
        waiting = sorted(seconds, key=lambda layout: seconds[layout] * (1 + ranking.NEAR) ** ranking.axes_of(layout))

        limit_for = cache(lambda axes, _count: ranking.seconds_that_matter(axes, self._estimates, self._memory))

        def could_matter(layout: Layout) -> bool:
            return seconds[layout] <= limit_for(ranking.axes_of(layout), len(self._estimates))

        count = 0
        # A later estimate can make a layout matter again, so this goes on until none does.
        while promising := [layout for layout in waiting if could_matter(layout)]:
            for layout in filter(could_matter, promising):
                waiting.remove(layout)
                if not self._is_outdone(layout):
                    self._estimate(layout)
                    count += 1
        if not self._estimates:  # Nothing can fit. The smallest is still of interest.
            for layout in sorted(memory, key=lambda layout: (memory[layout], ranking.axes_of(layout))):
                if not self._estimates:
                    self._estimate(layout)
                    count += 1
        return len(layouts) - count

    def _is_outdone(self, layout: Layout) -> bool:
        """Sequence parallelism is never slower or larger than `tp` without it. And a pipeline, whose micro-batches are
        small, gains nothing from `zero=3` if `zero=1` has room without recompute."""
        if layout.pp > 1 and layout.zero == 3:
            roomy = (e for e in self._estimates if e.recompute == "none" and e.total_memory <= ROOMY * self._memory)
            if replace(layout, zero=1) in (estimate.layout for estimate in roomy):
                return True
        if layout.tp == 1 or layout.sequence_parallel or self._config.sequence_parallel is not None:
            return False
        return self._estimator(replace(layout, sequence_parallel=True)) is not None

    def _estimator(self, layout: Layout) -> Estimator | None:
        return self._estimator_for(search.ParallelSizes(layout.tp, layout.sequence_parallel, layout.cp, layout.ep, 1))

    @cache  # noqa: B019
    def _estimator_for(self, sizes: search.ParallelSizes) -> Estimator | None:
        try:
            return Estimator(self._config, self._machine, self._planner.part(sizes), self._shared)
        except UsageError as error:
            self._left_out.setdefault(str(error), f"{sizes}: {error}")
            return None

    def _estimate(self, layout: Layout) -> None:
        """Notes the best of the layout's estimates under all schedules, micro-batch sizes and ways to recompute."""
        if (estimator := self._estimator(layout)) is not None:
            plans = list(self._pipeline_plans(layout.pp)) if layout.pp > 1 else [None]
            if estimates := [each for plan in plans for each in estimator.options(layout, plan, self._accepts)]:
                self._estimates.append(ranking.best_of_a_layout(estimates, self._memory))

    def _pipeline_plans(self, pp: int) -> Iterator[pipeline.PipelinePlan]:
        for schedule in search.choices(self._config.pp_schedule, NAMES):
            plan = self._planner.pipeline_plan(pp, schedule)
            if not isinstance(plan, UsageError):
                yield plan
            elif self._config.pp is not None:
                self._left_out[str(plan)] = f"--pp {pp} --pp-schedule {schedule}: {for_command_line(plan)}"


def _allowed(asked: int | None, check: Callable[[], int]) -> int:
    """Returns the check's result, or 0 if the model refuses an axis that the user has not asked for."""
    try:
        with quiet_transformers():
            return check()
    except UsageError:
        if (asked or 1) > 1:
            raise
        return 0


def _with_batch(config: PlanConfig, limit: int) -> PlanConfig:
    seq_len = config.seq_len or min(4096, limit)
    if seq_len > limit:
        raise UsageError(
            f"--seq-len {seq_len} is more than the {limit} positions of {config.model}. "
            "Use fewer, or raise max_position_embeddings in a copy of its config.json."
        )
    unit = config.gpus // ((config.tp or 1) * (config.cp or 1) * (config.pp or 1)) * (config.micro_batch_size or 1)
    size = config.global_batch_size or unit * max(1, round(_STEP_TOKENS / seq_len / unit))
    return replace(config, seq_len=seq_len, global_batch_size=size)


def _check_batch(config: PlanConfig, data_ranks: int) -> None:
    size = config.micro_batch_size
    if (config.global_batch_size or 0) % (data_ranks * (size or 1)):
        parts = f"{data_ranks:,} data ranks" + (f" x --micro-batch-size {size}" if size else "")
        raise UsageError(f"--global-batch-size {config.global_batch_size} does not divide among {parts}.")

"""`gradloom plan`: estimate each layout that `search` lists, and choose among them."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import nn

from gradloom.context_parallel.checks import check_cp
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError, first_line, flag, for_command_line
from gradloom.core.packing import Packing
from gradloom.expert_parallel.apply import check_ep
from gradloom.hf.loading import find_config, position_limit, quiet_transformers
from gradloom.pipeline import stages as pipeline
from gradloom.pipeline.schedules import Name
from gradloom.planner import search
from gradloom.planner.config import PlanConfig
from gradloom.planner.estimate import Estimate, Estimator, SharedEstimates
from gradloom.planner.model import RankModel, fp8_layers, layers_keeping_no_input, meta_model, packed_weights
from gradloom.planner.timing import Machine
from gradloom.planner.tower import TowerEstimate
from gradloom.planner.trace import Trace
from gradloom.train.config import TrainConfig

_PASSED_ON = ("offload_optimizer", "dtype", "fp8", "kernels", "reduce_dtype", "bucket_mib", "lora_rank", "quantize")
_STEP_TOKENS = 1 << 19
NEAR = 0.05
"""Estimated times that are this near to each other tell nothing."""
SPARE = 0.25
"""Among layouts of such times, one that leaves this share of a GPU free is preferred."""


@dataclass(frozen=True, kw_only=True)
class Shortlist:
    config: PlanConfig
    """With the sequence length and the batch size filled in."""
    parameters: int
    trainable: int
    active: int
    """The parameters without the experts that a token doesn't choose."""
    ideal_seconds: float
    """The model's own work for a step, at the GPUs' peak rate."""
    estimates: list[Estimate]
    """One for each layout. The one to take comes first, then those that fit by speed, then the others by size."""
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
        settings = {
            "seq_len": config.seq_len,
            "global_batch_size": config.global_batch_size,
            "micro_batch_size": estimate.micro_batch_size,
            **vars(estimate.layout),
            "pp_schedule": estimate.pp_schedule,
            "recompute": estimate.recompute,
            **{name: getattr(config, name) for name in _PASSED_ON},
        }
        for name, value in settings.items():
            if value is True:
                words.append(flag(name))
            elif name == "zero" or (value and value != getattr(TrainConfig, name)):
                words += [flag(name), str(value)]
        if config.train_towers:
            words.append("--train-towers")
        if config.lora_targets:
            words += ["--lora-targets", *config.lora_targets]
        if not config.compile:
            words.append("--no-compile")
        return shlex.join(words)


def make_plan(config: PlanConfig) -> Shortlist:
    plan = _search(config)
    if plan.estimates[0].fits or config.offload_optimizer is not None:
        return plan
    offloaded = _search(replace(config, offload_optimizer=True))
    return offloaded if offloaded.estimates[0].fits else plan


def _search(config: PlanConfig) -> Shortlist:
    with quiet_transformers():
        source = find_config(config.model)
        config = _with_batch(config, position_limit(source))
        model = meta_model(source, config)
        trace = _traced(model, config)
    machine = Machine(config)
    left_out = dict[str, str]()
    options = list(_options(config, machine, trace, packed_weights(source, trace.info, config), left_out))
    if not options:
        raise UsageError("\n".join(["No layout is valid with these flags.", *left_out.values()]))
    unsharded = RankModel(trace)
    tower = TowerEstimate.of(trace.info, config)
    model_flops = unsharded.model_flops + tower.passes("none") * (tower.gemm_flops + tower.attention_flops)
    preference = (
        f"Among layouts within {NEAR:.0%} of the fastest, those that leave {SPARE:.0%} of the memory free come first, "
        "and then those with the fewest axes."
    )
    return Shortlist(
        config=config,
        parameters=sum(param.numel() for param in model.parameters()),
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        active=unsharded.active_parameters,
        ideal_seconds=model_flops * (config.global_batch_size or 0) / (config.gpus * machine.peak),
        estimates=_ranked(options, config.hardware.memory_gib * 2**30),
        left_out=list(left_out.values()),
        assumptions=[*machine.assumptions(), preference],
    )


def _traced(model: nn.Module, config: PlanConfig) -> Trace:
    assert config.seq_len is not None
    try:
        return Trace(model, config.seq_len, config.document_len)
    except Exception as error:
        raise UsageError(
            f"Can't plan for {type(model).__name__}: its forward does not run without data ({first_line(error)}). "
            "Measure it instead: `gradloom train --steps 3` reports peak memory."
        ) from error


def _options(
    config: PlanConfig, machine: Machine, trace: Trace, packed: dict[nn.Parameter, Packing], left_out: dict[str, str]
) -> Iterator[list[Estimate]]:
    """For each layout, its estimates under all schedules, micro-batch sizes and ways to recompute."""

    def allowed(asked: int | None, check: Callable[[], int]) -> int:
        """Returns the check's result, or 0 if the model refuses an axis that the user has not asked for."""
        try:
            with quiet_transformers():
                return check()
        except UsageError:
            if (asked or 1) > 1:
                raise
            return 0

    @cache
    def estimator(sizes: search.ParallelSizes) -> Estimator:
        return Estimator(
            config,
            machine,
            RankModel(trace, sizes.tp, sizes.sequence_parallel, sizes.cp, sizes.ep, fp8, packed),
            shared,
        )

    @cache
    def pipeline_plan(pp: int, schedule: Name) -> pipeline.PipelinePlan | None:
        try:
            return pipeline.plan_pipeline(info, Layout(pp=pp), schedule, tower_load=tower.load)
        except UsageError as error:
            if config.pp is not None:
                left_out[str(error)] = f"--pp {pp} --pp-schedule {schedule}: {for_command_line(error)}"
            return None

    info = trace.info
    tower = TowerEstimate.of(info, config)
    fp8 = fp8_layers(info.model, config)
    shared = SharedEstimates(layers_keeping_no_input(info.model, config, fp8))
    experts = allowed(config.ep, lambda: min(layer.count for layer in check_ep(info)))
    # Asking whether a model takes cp runs a probe model.
    takes_cp = any(sizes.cp > 1 for sizes in search.all_sizes(config, experts, True))
    takes_cp = takes_cp and allowed(config.cp, lambda: check_cp(info) is not None) > 0
    for sizes in search.all_sizes(config, experts, takes_cp):
        try:
            _check_batch(config, config.gpus // (sizes.tp * sizes.cp * sizes.pp))
            estimating = estimator(sizes._replace(pp=1))
        except UsageError as error:
            left_out.setdefault(str(error), f"{sizes}: {error}")
            continue
        plans = filter(None, (pipeline_plan(sizes.pp, name) for name in search.schedules(config, sizes)))
        pipelines = list(plans) if sizes.pp > 1 else [None]
        for layout in search.layouts(config, sizes):
            if estimates := [estimate for plan in pipelines for estimate in estimating.options(layout, plan)]:
                yield estimates


def _ranked(options: Sequence[Sequence[Estimate]], memory: float) -> list[Estimate]:
    """Takes each layout's best estimate. The preferred one comes first, and the others follow by speed."""
    fastest = min(
        (estimate.step_seconds for estimates in options for estimate in estimates if estimate.fits), default=0.0
    )

    def by_speed(estimate: Estimate) -> tuple[float, ...]:
        return not estimate.fits, estimate.step_seconds if estimate.fits else 0.0, estimate.total_memory

    def by_preference(estimate: Estimate) -> tuple[float, ...]:
        if not estimate.fits or estimate.step_seconds > (1 + NEAR) * fastest:
            return 1, *by_speed(estimate)
        layout = estimate.layout
        axes = sum(size > 1 for size in (layout.tp, layout.cp, layout.ep, layout.pp, layout.weight_shards))
        return 0, max(estimate.total_memory, (1 - SPARE) * memory), axes, *by_speed(estimate)

    first, *others = sorted((min(estimates, key=by_preference) for estimates in options), key=by_preference)
    return [first, *sorted(others, key=by_speed)]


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

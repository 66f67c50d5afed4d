"""`gradloom plan`: estimate each layout that `search` lists, and choose among them."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import nn

from gradloom.context_parallel.checks import check_cp
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError, first_line
from gradloom.expert_parallel.apply import check_ep
from gradloom.hf.loading import position_limit, quiet_transformers
from gradloom.model.info import ModelInfo
from gradloom.pipeline import stages as pipeline
from gradloom.pipeline.schedules import Name
from gradloom.planner import search
from gradloom.planner.config import PlanConfig
from gradloom.planner.estimate import Cache, Estimate, Estimator
from gradloom.planner.model import RankModel, find_config, fp8_layers, keeping_no_input, meta_model
from gradloom.planner.timing import Machine
from gradloom.planner.trace import Trace
from gradloom.train.config import TrainConfig, flag

_SHOWN_IF_UNUSUAL = ("pp_schedule", "recompute", "fp8", "reduce_dtype", "lora_rank")
_STEP_TOKENS = 1 << 19
NEAR, SPARE = 0.05, 0.25
"""Times that are this near tell nothing. Among such layouts, one that leaves this share of a GPU free is preferred."""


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
        """For `gradloom train`."""
        config, words = self.config, ["--model", self.config.model]
        words += ["--nproc", str(config.gpus)] * (config.gpus <= config.gpus_per_node)
        settings = {
            **{name: getattr(config, name) for name in ("seq_len", "global_batch_size")},
            "micro_batch_size": estimate.micro_batch_size,
            **vars(estimate.layout),
            "pp_schedule": estimate.pp_schedule,
            "recompute": estimate.recompute,
            "offload_optimizer": bool(config.offload_optimizer),
            **{
                name: getattr(config, name)
                for name in ("dtype", "fp8", "kernels", "reduce_dtype", "bucket_mib", "lora_rank")
            },
        }
        usual = {name: value for name, value in vars(Layout()).items() if name != "zero"}
        usual |= {name: getattr(TrainConfig, name) for name in _SHOWN_IF_UNUSUAL}
        for name, value in settings.items():
            if value is not False and value != usual.get(name):
                words += [flag(name)] if value is True else [flag(name), str(value)]
        words += ["--lora-targets", *config.lora_targets] * bool(config.lora_targets)
        return shlex.join(words + ["--no-compile"] * (not config.compile))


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
    machine, left_out = Machine(config), dict[str, str]()
    options = list(_options(config, machine, model, trace, left_out))
    if not options:
        raise UsageError("\n".join(["No layout is valid with these flags.", *left_out.values()]))
    whole = RankModel(model, trace, 1, False)
    preference = (
        f"Among layouts within {NEAR:.0%} of the fastest, those that leave {SPARE:.0%} of the memory free come first, "
        "and then those with the fewest axes."
    )
    return Shortlist(
        config=config,
        parameters=sum(param.numel() for param in model.parameters()),
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        active=whole.active_parameters,
        ideal_seconds=whole.model_flops * (config.global_batch_size or 0) / (config.gpus * machine.peak),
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
    config: PlanConfig, machine: Machine, model: nn.Module, trace: Trace, left_out: dict[str, str]
) -> Iterator[list[Estimate]]:
    """For each layout, its estimates under all schedules, micro-batch sizes and ways to recompute."""

    def allowed(asked: int | None, check: Callable[[], int]) -> int:
        try:
            with quiet_transformers():
                return check()
        except UsageError:
            if (asked or 1) > 1:
                raise
            return 0

    @cache
    def estimator(cuts: search.Cuts) -> Estimator:
        return Estimator(config, machine, RankModel(model, trace, *cuts[:4], fp8), shared)

    @cache
    def staged(pp: int, schedule: Name) -> pipeline.PipelinePlan | None:
        try:
            return pipeline.plan_pipeline(info, Layout(pp=pp), schedule)
        except UsageError as error:
            if config.pp is not None:
                left_out[str(error)] = f"--pp {pp} --pp-schedule {schedule}: {error}"
            return None

    info = ModelInfo.of(model)
    fp8 = fp8_layers(model, config)
    shared = Cache(keeping_no_input(model, config, fp8))
    experts = allowed(config.ep, lambda: min(layer.count for layer in check_ep(info, "--ep ")))
    # Asking whether a model takes cp runs its probe model.
    cuts_samples = any(cuts.cp > 1 for cuts in search.all_cuts(config, experts, True))
    cuts_samples = cuts_samples and allowed(config.cp, lambda: check_cp(info) is not None) > 0
    for cuts in search.all_cuts(config, experts, cuts_samples):
        try:
            _check_batch(config, config.gpus // (cuts.tp * cuts.cp * cuts.pp))
            part = estimator(cuts._replace(pp=1))
        except UsageError as error:
            left_out.setdefault(str(error), f"{cuts}: {error}")
            continue
        plans = filter(None, (staged(cuts.pp, name) for name in search.schedules(config, cuts)))
        stagings = list(plans) if cuts.pp > 1 else [None]
        for layout in search.layouts(config, cuts):
            if found := [estimate for plan in stagings for estimate in part.options(layout, plan)]:
                yield found


def _ranked(options: Sequence[Sequence[Estimate]], memory: float) -> list[Estimate]:
    fastest = min((each.step_seconds for found in options for each in found if each.fits), default=0.0)

    def by_speed(each: Estimate) -> tuple[float, ...]:
        return not each.fits, each.step_seconds * each.fits, each.total_memory

    def by_preference(each: Estimate) -> tuple[float, ...]:
        if not each.fits or each.step_seconds > (1 + NEAR) * fastest:
            return 1, *by_speed(each)
        layout = each.layout
        axes = sum(size > 1 for size in (layout.tp, layout.cp, layout.ep, layout.pp, layout.weight_shards))
        return 0, max(each.total_memory, (1 - SPARE) * memory), axes, *by_speed(each)

    first, *others = sorted((min(found, key=by_preference) for found in options), key=by_preference)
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


def _check_batch(config: PlanConfig, streams: int) -> None:
    size = config.micro_batch_size
    if (config.global_batch_size or 0) % (streams * (size or 1)):
        parts = f"{streams:,} data ranks" + (f" x --micro-batch-size {size}" if size else "")
        raise UsageError(f"--global-batch-size {config.global_batch_size} does not divide among {parts}.")

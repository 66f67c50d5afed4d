"""Estimates memory, traffic and time for each layout of a model on a number of GPUs.

`state` gets a rank's buffers from the engine's placement, `trace` its activations from the model's own forward, `model`
its part under tensor, context and expert parallelism, and `timing` turns those into seconds.
"""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from gradloom.context_parallel.checks import cuttable_decoder
from gradloom.core.axes import Grid
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.expert_parallel.apply import spreadable_layers
from gradloom.hf.loading import first_line, position_limit, quiet_transformers
from gradloom.pipeline import stages as pipeline
from gradloom.planner.config import PlanConfig, Recompute
from gradloom.planner.model import RankModel, find_config, meta_model
from gradloom.planner.stages import Stage
from gradloom.planner.state import Gathering, State, Traffic, sent
from gradloom.planner.timing import USABLE_MEMORY, Machine, Work
from gradloom.planner.trace import Trace
from gradloom.sharding.placement import WINDOW_ELEMENTS, default_bucket_mib
from gradloom.train.build import DTYPES
from gradloom.train.config import flag

_STEP_TOKENS = 1 << 19
_MICRO_BATCH_TOKENS = 1 << 16
_TEMPORARIES = 3  # Backward holds about this many gradients of a block's largest activation.
_WINDOWS, _STATE_BYTES = 3, 12  # One comes, one is updated and one leaves, each with a master and two moments.
_RECOMPUTE: tuple[Recompute, ...] = ("none", "selective", "full", "offload")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One rank's figures, in bytes, for a layout with its best micro-batch size and recompute."""

    layout: Layout
    micro_batch_size: int
    recompute: Recompute
    memory: dict[str, int]
    host_memory: int
    """What is offloaded."""
    sent_by_axes: dict[str, int]
    sent_by_link: dict[str, int]
    step_seconds: float
    fits: bool

    @property
    def total_memory(self) -> int:
        return sum(self.memory.values())

    @property
    def rank(self) -> tuple[bool, float, int]:
        """Those that fit by speed, then the others by size."""
        return not self.fits, self.step_seconds * self.fits, self.total_memory


@dataclass(frozen=True, kw_only=True)
class Shortlist:
    config: PlanConfig
    """With the sequence length and the batch size filled in."""
    parameters: int
    trainable: int
    estimates: list[Estimate]
    """The best first."""
    left_out: list[str]
    assumptions: list[str]

    def flags(self, estimate: Estimate) -> str:
        """For `gradloom train`."""
        config, words = self.config, ["--model", self.config.model]
        words += ["--nproc", str(config.gpus)] * (config.gpus <= config.gpus_per_node)
        settings = {
            **{name: getattr(config, name) for name in ("seq_len", "global_batch_size")},
            "micro_batch_size": estimate.micro_batch_size,
            **vars(estimate.layout),
            "pp_schedule": config.pp_schedule,
            "recompute": estimate.recompute,
            "offload_optimizer": bool(config.offload_optimizer),
            **{name: getattr(config, name) for name in ("dtype", "reduce_dtype", "bucket_mib", "lora_rank")},
        }
        usual = {
            "replicas": 1,
            "tp": 1,
            "cp": 1,
            "ep": 1,
            "pp": 1,
            "pp_schedule": "1f1b",
            "weight_shards": 1,
            "recompute": "none",
            "reduce_dtype": "fp32",
            "lora_rank": 0,
        }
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
        assert config.seq_len is not None
        if config.cp > 1:
            cuttable_decoder(model)
        if config.ep > 1:
            spreadable_layers(model, "--ep ")
        staged = pipeline.make_plan(model, Layout(pp=config.pp), config.pp_schedule) if config.pp > 1 else None
        try:
            trace = Trace(model, config.seq_len)
        except Exception as error:
            raise UsageError(
                f"Can't plan for {type(model).__name__}: its forward does not run without data ({first_line(error)}). "
                "Measure it instead: `gradloom train --steps 3` reports peak memory."
            ) from error
    machine = Machine(config)
    estimates: list[Estimate] = []
    left_out: dict[str, str] = {}
    for tp in _tp_sizes(config):
        placed: dict[tuple[Layout, int], State] = {}
        replays: dict[Any, Any] = {}
        for split in _choices(config.sequence_parallel, [False, True]) if tp > 1 else [False]:
            try:
                _check_batch(config, tp)
                estimator = _Estimator(
                    config, machine, RankModel(model, trace, tp, split, config.cp, config.ep), placed, replays, staged
                )
            except UsageError as error:
                left_out.setdefault(str(error), f"--tp {tp}{' --sequence-parallel' * split}: {error}")
                continue
            estimates += [estimator.best(one) for one in _layouts(config, tp, split) if _recompute_modes(config, one)]
    if not estimates:
        raise UsageError("\n".join(["No layout is valid with these flags.", *left_out.values()]))
    return Shortlist(
        config=config,
        parameters=sum(param.numel() for param in model.parameters()),
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        estimates=sorted(estimates, key=lambda estimate: estimate.rank),
        left_out=list(left_out.values()),
        assumptions=machine.assumptions(),
    )


def _with_batch(config: PlanConfig, limit: int) -> PlanConfig:
    seq_len = config.seq_len or min(4096, limit)
    if seq_len > limit:
        raise UsageError(
            f"--seq-len {seq_len} is more than the {limit} positions of {config.model}. "
            "Use fewer, or raise max_position_embeddings in a copy of its config.json."
        )
    unit = _streams(config, config.tp or 1) * (config.micro_batch_size or 1)
    size = config.global_batch_size or unit * max(1, round(_STEP_TOKENS / seq_len / unit))
    return replace(config, seq_len=seq_len, global_batch_size=size)


def _streams(config: PlanConfig, tp: int) -> int:
    return config.gpus // (tp * config.cp * config.pp)


def _check_batch(config: PlanConfig, tp: int) -> None:
    streams, size = _streams(config, tp), config.micro_batch_size
    if (config.global_batch_size or 0) % (streams * (size or 1)):
        parts = f"{streams:,} data ranks" + (f" x --micro-batch-size {size}" if size else "")
        raise UsageError(f"--global-batch-size {config.global_batch_size} does not divide among {parts}.")


def _divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def _choices(given: Any, possible: Any) -> list[Any]:
    return list(possible) if given is None else [given]


def _tp_sizes(config: PlanConfig) -> list[int]:
    in_node = config.gpus if config.gpus <= config.gpus_per_node else math.gcd(config.gpus, config.gpus_per_node)
    sizes = _choices(config.tp, [1] if config.lora_rank else _divisors(in_node))
    fixed = config.cp * config.pp
    return [tp for tp in sizes if (tp > 1 or not config.sequence_parallel) and config.gpus % (tp * fixed) == 0]


def _layouts(config: PlanConfig, tp: int, sequence_parallel: bool) -> Iterator[Layout]:
    """Each distinct layout once: with one data shard, every `zero` stage is stage 0."""
    streams = _streams(config, tp)
    for shards in _choices(config.weight_shards, _divisors(streams)):
        for replicas in _choices(config.replicas, _divisors(streams) if shards == 1 else [1]):
            ways, rest = divmod(streams, shards * replicas)
            for zero in _choices(config.zero, range(4)):
                same = config.zero is None and zero > 0 and ways * config.cp == 1
                same |= config.replicas is None and replicas > 1 and (zero == 0 or ways * config.cp == 1)
                if not rest and not same and (shards == 1 or zero < 2):
                    cuts: dict[str, Any] = {
                        "tp": tp,
                        "sequence_parallel": sequence_parallel,
                        "cp": config.cp,
                        "ep": config.ep,
                        "pp": config.pp,
                    }
                    yield Layout(zero=zero, replicas=replicas, weight_shards=shards, **cuts)


def _recompute_modes(config: PlanConfig, layout: Layout) -> list[Recompute]:
    refused = config.compile and max(layout.tp, layout.cp, layout.weight_shards) > 1  # by the engine
    searched = _RECOMPUTE if config.offload_optimizer else _RECOMPUTE[:-1]
    return [mode for mode in _choices(config.recompute, searched) if not (refused and mode == "selective")]


class _Estimator:
    """For the layouts of one `RankModel`. `placed` and `replays` are shared with others of the same `tp`."""

    def __init__(
        self,
        config: PlanConfig,
        machine: Machine,
        part: RankModel,
        placed: dict[tuple[Layout, int], State],
        replays: dict[Any, Any],
        staged: pipeline.Plan | None,
    ) -> None:
        self._staged = staged
        self._config, self._machine, self._part, self._placed, self._replays = config, machine, part, placed, replays
        self._kept = {mode: part.kept(mode, config.compile) for mode in _RECOMPUTE[:-1]}
        self._share = (config.global_batch_size or 0) // _streams(config, part.tp)
        most = max(1, _MICRO_BATCH_TOKENS // part.tokens)
        sizes = _choices(config.micro_batch_size, (size for size in range(1, most + 1) if self._share % size == 0))
        self._loss = {size: part.loss_bytes(size * part.tokens, config.compile) for size in sizes}

    def best(self, layout: Layout) -> Estimate:
        staged = self._staged
        if staged is not None and layout.splits_gradients:
            staged = replace(staged, schedule=replace(staged.schedule, defers=False))
        stages, options = Stage.all_of(staged), product(_recompute_modes(self._config, layout), self._loss)
        found = (_worst([self._estimate(layout, stage, *option) for stage in stages]) for option in options)
        return min(found, key=lambda estimate: estimate.rank)

    def _state(self, layout: Layout, stage: int) -> State:
        config, key = self._config, (replace(layout, sequence_parallel=False), stage)
        if key not in self._placed:
            bucket_bytes = (config.bucket_mib or default_bucket_mib("cuda")) * 2**20
            grid, wire = Grid(key[0], config.gpus), DTYPES[config.reduce_dtype].itemsize
            self._placed[key] = State(self._part.params(layout, self._staged), grid, bucket_bytes, wire, stage)
        return self._placed[key]

    def _replay(self, state: State, stage: int, recompute: Recompute) -> tuple[Gathering, list[int]]:
        """Which buffers are needed depends on the order of use, and hardly on the number of ranks."""
        by_weight = state.grid.layout.weight_shards > 1
        key = stage, by_weight, len(state.units) * state.split, state.transient, by_weight and recompute != "none"
        if key not in self._replays:
            uses = self._part.uses(by_weight, recompute != "none")
            gathering = state.gathering(uses) if state.transient else Gathering([], [], [])
            self._replays[key] = gathering, state.staging(uses)
        return self._replays[key]

    def _estimate(self, layout: Layout, stage: Stage, recompute: Recompute, size: int) -> Estimate:
        state = self._state(layout, stage.number)
        mode, recompute = recompute, "full" if recompute == "offload" else recompute
        part, kept, microbatches = self._part, self._kept[recompute], self._share // size
        gathering, staging = self._replay(state, stage.number, recompute)
        loss_kept, logits = self._loss[size] if stage.has_head else (0, 0)
        loss_kept += 0 if state.split else part.head_gradient_bytes * stage.has_head  # Else it is computed in staging.
        memory = state.persistent_bytes | {
            "gathered": state.gathered_bytes(gathering),
            "staging": state.staging_bytes(staging),
            "wire_scratch": state.scratch_bytes,
            "activations": round(size * kept.forward * stage.held(microbatches) + loss_kept),
            # The logits are gone before backward starts, and what the loss keeps before it reaches the blocks.
            "workspace": round(max(logits, size * (kept.rebuilt + _TEMPORARIES * kept.largest) - loss_kept)),
        }
        inputs = round(size * kept.inputs * stage.held(microbatches)) * (mode == "offload")
        host_state = self._offload(state, memory, inputs)
        traffic = [*state.step_traffic, *state.gather_traffic(gathering)]
        for item in part.traffic(size * part.tokens, recompute):
            traffic.append(item._replace(sent=item.sent * stage.share, calls=round(item.calls * stage.share)))
        if stage.sends:
            traffic.append(Traffic(pipeline.PP, stage.sends * size * part.hidden_bytes, stage.sends, "micro-batch"))
        if part.partial_elements:
            mine = 4 * part.partial_elements * state.master_elements / part.trainable_elements
            traffic.append(Traffic(("tp",), 2 * sent(mine, layout.tp), 1, "after backward"))
        routed = [(item, self._machine.links(state.grid, item)) for item in traffic]
        by_axes: dict[str, int] = {}
        by_link = {"node": 0, "network": 0}
        for item, links in routed:
            times = microbatches if item.when == "micro-batch" else 1
            name = "+".join(axis for axis in item.axes if state.grid.ways((axis,)) > 1)
            by_axes[name] = by_axes.get(name, 0) + round(times * item.sent)
            by_link["node"] += round(times * links.node)
            by_link["network"] += round(times * links.network)
        return Estimate(
            layout=layout,
            micro_batch_size=size,
            recompute=mode,
            memory=memory,
            host_memory=host_state + inputs,
            sent_by_axes=by_axes,
            sent_by_link=by_link,
            step_seconds=self._machine.step_seconds(
                replace(
                    self._work(state, stage, recompute, size),
                    offloaded_inputs=size * kept.inputs * stage.share * (mode == "offload"),
                    offloaded_state=host_state,
                ),
                stage.length(microbatches),
                routed,
            ),
            fits=sum(memory.values()) <= USABLE_MEMORY * self._machine.hardware.memory_gib * 2**30,
        )

    def _offload(self, state: State, memory: dict[str, int], inputs: int) -> int:
        """Takes out of `memory` what is on the host, and returns the bytes of masters and state among that."""
        # One input is in use while the next travels.
        memory["activations"] -= inputs - min(inputs, 2 * inputs // max(1, len(self._part.trace.blocks)))
        if not self._config.offload_optimizer:
            return 0
        memory["masters"] = memory["moments"] = 0
        windows = _WINDOWS * _STATE_BYTES * min(WINDOW_ELEMENTS, state.master_elements)
        memory["workspace"] = max(memory["workspace"], windows - memory["activations"])
        return _STATE_BYTES * state.master_elements

    def _work(self, state: State, stage: Stage, recompute: Recompute, size: int) -> Work:
        flops, again, mine = self._part.flops, recompute == "full", size * stage.share
        return Work(
            gemm_flops=mine * ((2 + again) * flops["forward"] + flops["weights"])
            + size * flops["head"] * stage.has_head,
            attention_flops=mine * (3 + again) * flops["attention"],
            activation_bytes=mine * self._kept["none"].forward * (1 if recompute == "none" else 4 / 3),
            gradient_elements=self._part.trainable_elements * stage.share,
            master_elements=state.master_elements,
            blocks=len(self._part.trace.blocks) * stage.share,
        )


def _worst(stages: list[Estimate]) -> Estimate:
    """The fullest stage, at the pace of the slowest."""
    fullest = max(stages, key=lambda estimate: estimate.total_memory)
    return replace(fullest, step_seconds=max(estimate.step_seconds for estimate in stages))

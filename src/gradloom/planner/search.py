"""Which layouts and settings a plan tries. Pure arithmetic."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple, TypeVar

from gradloom.core.config import Layout
from gradloom.engine.options import traces_whole_blocks
from gradloom.pipeline.schedules import NAMES, Name
from gradloom.planner.config import PlanConfig, Recompute

T = TypeVar("T")
_MICRO_BATCH_TOKENS = 1 << 16
_LEAST_TOKENS = 4096
"""Of a sample, on one context-parallel rank."""
_MOST_STAGES = 16
_RECOMPUTE: tuple[Recompute, ...] = ("none", "selective", "full", "offload")


class ParallelSizes(NamedTuple):
    """How the model and its samples are cut. What is left of the ranks reads different batches."""

    tp: int
    sequence_parallel: bool
    cp: int
    ep: int
    pp: int

    def __str__(self) -> str:
        sizes = [f"--{name} {size}" for name, size in self._asdict().items() if type(size) is int and size > 1]
        return " ".join(sizes or ["--tp 1"]) + " --sequence-parallel" * self.sequence_parallel


def divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def _choices(given: T | None, possible: Iterable[T]) -> list[T]:
    return list(possible) if given is None else [given]


def _in_node(config: PlanConfig) -> int:
    return config.gpus if config.gpus <= config.gpus_per_node else math.gcd(config.gpus, config.gpus_per_node)


def all_sizes(config: PlanConfig, experts: int, cuts_samples: bool) -> Iterator[ParallelSizes]:
    """`experts` is how many `ep` can spread in a layer, and `cuts_samples` whether the model takes `cp`."""
    gpus, in_node = config.gpus, _in_node(config)
    most_cp = max(1, (config.seq_len or 0) // _LEAST_TOKENS) if cuts_samples else 1
    for tp, cp, ep, pp in product(
        _choices(config.tp, divisors(in_node)),
        _choices(config.cp, (cp for cp in divisors(gpus) if cp <= most_cp)),
        _choices(config.ep, divisors(math.gcd(gpus, experts or 1))),
        _choices(config.pp, (pp for pp in divisors(gpus // in_node) if pp <= _MOST_STAGES)),
    ):
        if gpus % (tp * cp * pp) or gpus % (ep * pp):
            continue
        for split in _choices(config.sequence_parallel, [False, True]):
            cuts = ParallelSizes(tp, split, cp, ep, pp)
            if (tp > 1 or not split) and (
                tp == 1 or split or config.sequence_parallel is False or not _is_extra(config, cuts)
            ):
                yield cuts


def _is_extra(config: PlanConfig, cuts: ParallelSizes) -> bool:
    """Each axis that the search adds multiplies the layouts, so with one, only the usual ways of sharding are tried."""
    return any(getattr(config, axis) is None and getattr(cuts, axis) > 1 for axis in ("cp", "ep", "pp"))


def schedules(config: PlanConfig, cuts: ParallelSizes) -> list[Name]:
    return _choices(config.pp_schedule, NAMES) if cuts.pp > 1 else ["1f1b"]


def layouts(config: PlanConfig, cuts: ParallelSizes) -> Iterator[Layout]:
    """Each distinct layout once: with one data shard, every `zero` stage is stage 0."""
    streams, extra = config.gpus // (cuts.tp * cuts.cp * cuts.pp), _is_extra(config, cuts)
    # Each weight is a transfer of its own, which the network's latency would dominate.
    near = [n for n in divisors(streams) if n == 1 or (_in_node(config) % (n * cuts.tp * cuts.cp) == 0 and not extra)]
    for shards in _choices(config.weight_shards, near):
        for replicas in _choices(config.replicas, divisors(streams) if shards == 1 and not extra else [1]):
            ways, rest = divmod(streams, shards * replicas)
            alone = ways * cuts.cp == 1
            for zero in _choices(config.zero, (1, 3) if extra and not alone else range(4)):
                same = config.zero is None and zero > 0 and alone
                same |= config.replicas is None and replicas > 1 and (zero == 0 or alone)
                if not rest and not same and (shards == 1 or zero < 2):
                    yield Layout(zero=zero, replicas=replicas, weight_shards=shards, **cuts._asdict())


def recompute_modes(config: PlanConfig, layout: Layout) -> list[Recompute]:
    refused = config.compile and not traces_whole_blocks(layout)
    searched = _RECOMPUTE if config.offload_optimizer else _RECOMPUTE[:-1]
    return [mode for mode in _choices(config.recompute, searched) if not (refused and mode == "selective")]


def micro_batch_sizes(config: PlanConfig, layout: Layout, tokens: int) -> list[int]:
    """`tokens` is a rank's share of a sample."""
    share = (config.global_batch_size or 0) // layout.data_size(config.gpus)
    return _choices(
        config.micro_batch_size, (n for n in divisors(share) if n == 1 or n * tokens <= _MICRO_BATCH_TOKENS)
    )

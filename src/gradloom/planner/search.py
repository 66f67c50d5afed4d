"""Which layouts and settings a plan tries. Pure arithmetic."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple, TypeVar

from gradloom.core.config import Layout
from gradloom.engine.options import traces_whole_blocks
from gradloom.planner.config import PlanConfig, Recompute

T = TypeVar("T")
_MICRO_BATCH_TOKENS = 1 << 16
_LEAST_TOKENS = 4096
"""The fewest tokens of a sample to put on one context-parallel rank."""
_MOST_STAGES = 16
_RECOMPUTE: tuple[Recompute, ...] = ("none", "selective", "full", "offload")


class ParallelSizes(NamedTuple):
    """The sizes of the axes that shard the model and its samples. What is left of the ranks reads different batches."""

    tp: int
    sequence_parallel: bool
    cp: int
    ep: int
    pp: int

    def __str__(self) -> str:
        sizes = [f"--{name} {size}" for name, size in self._asdict().items() if type(size) is int and size > 1]
        flags = " ".join(sizes or ["--tp 1"])
        return f"{flags} --sequence-parallel" if self.sequence_parallel else flags


UNSHARDED = ParallelSizes(tp=1, sequence_parallel=False, cp=1, ep=1, pp=1)


def divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def choices(fixed: T | None, possible: Iterable[T]) -> list[T]:
    """Returns the values to try for one setting: the user's, or else all that are possible."""
    return list(possible) if fixed is None else [fixed]


def _in_node(config: PlanConfig) -> int:
    return config.gpus if config.gpus <= config.gpus_per_node else math.gcd(config.gpus, config.gpus_per_node)


def all_sizes(config: PlanConfig, experts: int, takes_cp: bool) -> Iterator[ParallelSizes]:
    """`experts` is how many `ep` can shard in a layer, and `takes_cp` whether the model takes `cp`."""
    gpus = config.gpus
    in_node = _in_node(config)
    most_cp = max(1, (config.seq_len or 0) // _LEAST_TOKENS) if takes_cp else 1
    for tp, cp, ep, pp in product(
        choices(config.tp, divisors(in_node)),
        choices(config.cp, (cp for cp in divisors(gpus) if cp <= most_cp)),
        choices(config.ep, divisors(math.gcd(gpus, experts or 1))),
        choices(config.pp, (pp for pp in divisors(gpus // in_node) if pp <= _MOST_STAGES)),
    ):
        if gpus % (tp * cp * pp) or gpus % (ep * pp):
            continue
        for sequence_parallel in choices(config.sequence_parallel, [False, True]):
            sizes = ParallelSizes(tp, sequence_parallel, cp, ep, pp)
            if sequence_parallel and tp == 1:
                continue
            is_plain_tp = tp > 1 and not sequence_parallel
            if is_plain_tp and config.sequence_parallel is None and _adds_an_axis(config, sizes):
                continue
            yield sizes


def _adds_an_axis(config: PlanConfig, sizes: ParallelSizes) -> bool:
    """Each axis that the search adds multiplies the layouts, so with one, only the usual ways of sharding are tried."""
    return any(getattr(config, axis) is None and getattr(sizes, axis) > 1 for axis in ("cp", "ep", "pp"))


def layouts(config: PlanConfig, sizes: ParallelSizes) -> Iterator[Layout]:
    """Each distinct layout once: with one data shard, every `zero` stage is stage 0."""
    data_ranks = config.gpus // (sizes.tp * sizes.cp * sizes.pp)
    only_usual = _adds_an_axis(config, sizes)
    # Each weight is a transfer of its own, which the network's latency would dominate. So its shards stay in a node.
    in_one_node = [n for n in divisors(data_ranks) if n == 1 or _in_node(config) % (n * sizes.tp * sizes.cp) == 0]
    for weight_shards in choices(config.weight_shards, [1] if only_usual else in_one_node):
        for replicas in choices(config.replicas, [1] if only_usual or weight_shards > 1 else divisors(data_ranks)):
            data_shards, rest = divmod(data_ranks, weight_shards * replicas)
            if rest:
                continue
            has_one_shard = data_shards * sizes.cp == 1
            for zero in choices(config.zero, (1, 3) if only_usual and not has_one_shard else range(4)):
                same_as_zero0 = config.zero is None and zero > 0 and has_one_shard
                same_as_no_replicas = config.replicas is None and replicas > 1 and (zero == 0 or has_one_shard)
                is_valid = weight_shards == 1 or zero < 2
                if is_valid and not same_as_zero0 and not same_as_no_replicas:
                    yield Layout(zero=zero, replicas=replicas, weight_shards=weight_shards, **sizes._asdict())


def recompute_modes(config: PlanConfig, layout: Layout) -> list[Recompute]:
    refused = config.compile and not traces_whole_blocks(layout)
    return [mode for mode in choices(config.recompute, _RECOMPUTE) if not (refused and mode == "selective")]


def micro_batch_sizes(config: PlanConfig, layout: Layout, tokens: int) -> list[int]:
    """`tokens` is a rank's share of a sample."""
    share = (config.global_batch_size or 0) // layout.data_size(config.gpus)
    return choices(config.micro_batch_size, (n for n in divisors(share) if n == 1 or n * tokens <= _MICRO_BATCH_TOKENS))

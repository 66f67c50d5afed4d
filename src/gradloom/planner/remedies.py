"""What would fit, when nothing does."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from gradloom.core.errors import UsageError, flag
from gradloom.hf.loading import ModelSource, quiet_transformers
from gradloom.planner.config import PlanConfig
from gradloom.planner.model import meta_model
from gradloom.planner.plan import Planner, Shortlist

_SEARCHED = (
    "zero replicas tp sequence_parallel cp ep pp pp_schedule weight_shards micro_batch_size recompute recompute_blocks "
    "tile_tokens offload_weights offload_optimizer"
)
SEARCHED = tuple(_SEARCHED.split())
"""The settings that a plan, and the trainer, choose if they are left out. None of them changes what is learnt."""
_USUAL_RANK = 16
_SHORTEST = 512
_MOST_DOUBLINGS = 6


def why_nothing_fits(plan: Shortlist, config: PlanConfig, sequences_per_sample: int = 1) -> str:
    """Names the smallest need, and each single change with which some layout would fit. `config` is as it was asked.

    The trainer plans a preference pair as one sample, which is then twice its --seq-len.
    """
    smallest = plan.estimates[0]
    config = replace(config, seq_len=plan.config.seq_len, global_batch_size=plan.config.global_batch_size)
    needs = f"{smallest.total_memory / 2**30:,.1f} GiB of each GPU's {config.hardware.memory_gib:.3g}"
    if config.host_memory_gib and smallest.host_memory:
        needs += f", and {smallest.host_memory / 2**30:,.1f} GiB of the host's {config.host_memory_gib:,.0f} for each"
    passing = smallest.memory["activations"] + smallest.memory["workspace"]
    shorter_helps = 4 * passing > smallest.total_memory
    remedies = list(_remedies(config, plan.source, shorter_helps, sequences_per_sample))
    advice = f"It would fit with {', or with '.join(remedies)}." if remedies else "Use more GPUs, or larger ones."
    return f"No layout fits: the smallest needs {needs}. {advice}"


def _remedies(config: PlanConfig, source: ModelSource, shorter_helps: bool, sequences_per_sample: int) -> Iterator[str]:
    planners: dict[Any, Planner] = {}

    def first_to_fit(candidates: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
        for changes in candidates:
            try:
                changed = replace(config, all=False, json=False, **changes)
                key = changed.seq_len, changed.lora_rank, changed.quantize
                if key not in planners:
                    with quiet_transformers():
                        planners[key] = Planner(changed, source, meta_model(source, changed))
                if planners[key].plan(changed).estimates[0].fits:
                    return changes
            except UsageError:
                continue
        return None

    def as_flags(changes: dict[str, Any]) -> str:
        return " ".join(f"{flag(name)} {value}" for name, value in changes.items())

    if any(getattr(config, name) is not None for name in SEARCHED) and first_to_fit([dict.fromkeys(SEARCHED)]):
        yield "the layout and the memory flags left out"
        return
    lora: dict[str, Any] = {} if config.lora_rank else {"lora_rank": _USUAL_RANK}
    smaller = [lora] if lora else []
    if not (config.quantize or source.quantization):
        smaller.append(lora | {"quantize": "nf4"})
    if changes := first_to_fit(smaller):
        yield as_flags(changes)
    lengths = ((config.seq_len or 0) >> halvings for halvings in range(1, _MOST_DOUBLINGS))
    if shorter_helps and (changes := first_to_fit({"seq_len": n} for n in lengths if n >= _SHORTEST)):
        yield as_flags({"seq_len": changes["seq_len"] // sequences_per_sample})
    counts = (config.gpus << doublings for doublings in range(1, _MOST_DOUBLINGS + 1))
    if changes := first_to_fit({"gpus": n, "global_batch_size": max(n, config.global_batch_size or 0)} for n in counts):
        yield f"{changes['gpus']:,} GPUs"

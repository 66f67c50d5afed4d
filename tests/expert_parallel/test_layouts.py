"""Mixtures under `ep`, and without it, against one process."""

import pytest

from tests.expert_parallel.common import FAMILIES, build, check_parity


def parity(kind, options, counts=(None,), **changes):
    check_parity(build(kind, **changes), counts, **options).close()


@pytest.mark.parametrize("kind", [*FAMILIES, "qwen2_moe"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.tiers(
    quick="4-qwen2_moe",
    thorough=["1-qwen3_moe", "1-gpt_oss", "2-mixtral", "2-qwen3_moe", "3-gpt_oss", "3-deepseek_v3", "4-mixtral"],
)
def test_families(ranks, kind, size):
    ranks.run(size, parity, kind, {"zero": size - 1}, output_router_logits=kind != "deepseek_v3")


LAYOUTS = {
    "zero0": (4, {"ep": 2, "zero": 0}),
    "zero1": (4, {"ep": 2}),
    "zero2": (4, {"ep": 2, "zero": 2}),
    "zero3": (4, {"ep": 2, "zero": 3}),
    "zero3-alone": (2, {"ep": 1, "zero": 3}),
    "replicas": (4, {"ep": 2, "zero": 3, "replicas": 2}),
    "across-replicas": (4, {"zero": 3, "replicas": 2}),
    "weight-shards": (4, {"ep": 2, "weight_shards": 2}),
    "cp": (2, {"cp": 2}),
    "cp-zero3": (4, {"ep": 2, "cp": 2, "zero": 3}),
    "tp": (2, {"tp": 2}),
    "sequence": (4, {"tp": 2, "sequence_parallel": True, "zero": 3, "recompute": True}),
    "inside-tp": (4, {"ep": 2, "tp": 2, "sequence_parallel": True, "zero": 2}),
    "recompute": (4, {"ep": 2, "zero": 3, "recompute": True}),
    "selective": (2, {"recompute": "selective"}),
    "selective-alone": (1, {"recompute": "selective"}),
    "unfused": (2, {"fuse_wgrad": False, "zero": 2}),
}


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3", "qwen2_moe"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.tiers(quick=1, thorough=16)
def test_layouts_with_any_numbers_of_micro_batches(ranks, layout, kind):
    """The same for all, then one more for some, and then none for most."""
    size, options = LAYOUTS[layout]
    ranks.run(size, parity, kind, options, (None, 5, 1))

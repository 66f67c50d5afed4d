"""Mixtures as rank 0 of 8. `conftest.py` checks each test for races and for stray devices."""

import pytest
import torch

from gradloom import Layout
from tests.cuda import null
from tests.cuda.models import DEPTH, Run, deep
from tests.cuda.races import checking_races
from tests.cuda.routing import even_routing
from tests.cuda.steady import nothing_left_to_the_collector

pytestmark = pytest.mark.usefixtures("job")

_KINDS = {
    "qwen2_moe": {"num_experts": 16, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 16},
    "deepseek_v3": {
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "moe_intermediate_size"), 64),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32),
        "n_routed_experts": 16,
        "num_key_value_heads": 8,
        "first_k_dense_replace": 0,
    },
}
CALLS = 2 * DEPTH


def _steady(kind, layout, **options):
    with even_routing(), Run(layout, deep(kind, **_KINDS[kind]), **options) as run:
        run.steps(3)
        with checking_races():
            run.steps(1)
        with nothing_left_to_the_collector(), null.counting() as counts:
            held = torch.cuda.memory_allocated()
            run.steps(1)
            assert torch.cuda.memory_allocated() == held
    return counts


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("qwen2_moe", Layout(ep=8), {"balance": "global", "fp8": True, "fp8_include": "*.self_attn"}),
        ("deepseek_v3", Layout(ep=4, zero=3), {"balance": "bias", "recompute": True, "kernels": True}),
        ("gpt_oss", Layout(ep=4, zero=2, tp=2, sequence_parallel=True), {}),
        ("deepseek_v3", Layout(ep=2, zero=3), {"compile": True}),
    ],
    ids=["zero1", "zero3-recompute-kernels", "tp", "compiled"],
)
def test_the_host_waits_once_for_each_dispatch(kind, layout, options):
    counts = _steady(kind, layout, **options)
    assert counts["host sync"] + counts["event sync"] == CALLS


@pytest.mark.parametrize(
    ("options", "waits", "replays"),
    [({"kernels": True}, 0, 0), ({"cuda_graph": True, "balance": "global"}, 0, 1), ({}, CALLS, 0)],
    ids=["kernels", "graph", "plain"],
)
def test_without_ep_it_never_drains_the_device(options, waits, replays):
    counts = _steady("qwen2_moe", Layout(zero=3), **options)
    assert (counts["host sync"], counts["event sync"], counts["replay"]) == (0, waits, replays)


def test_in_fp32_the_host_reads_the_experts_sizes_so_no_graph_keeps_one_steps():
    with pytest.warns(UserWarning, match="Going on without graphs"):
        counts = _steady("qwen2_moe", Layout(zero=3), cuda_graph="auto", dtype=torch.float32)
    assert counts["replay"] == 0

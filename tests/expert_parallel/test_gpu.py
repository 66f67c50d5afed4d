"""Each way in which a GPU multiplies experts, against plain PyTorch."""

import pytest
import torch

import gradloom
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.expert_parallel.common import build, oracle_of, share, start
from tests.tiny import own_loss, text

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 32, "moe_intermediate_size": 32}


def _steps(kind, dtype, options):
    # Every token takes every expert in bf16, where a near tie would otherwise go either way.
    model = build(kind, **SIZES, num_experts_per_tok=2 if dtype == torch.float32 else 5).cuda()
    plain = oracle_of(model)
    rounding = {} if dtype == torch.float32 else {"rtol": 0.05, "floor": 2e-3}
    with hostile():
        engine = start(model, dtype=dtype, **options)
        for step in range(4):
            data = [{"input_ids": text(10 * step + i, 2, 24)["input_ids"].cuda()} for i in range(2 * engine.data_size)]
            engine.forward_backward(gradloom.causal_lm_loss, share(engine, data))
            assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, data)[1], **rounding)
            engine.zero_grad()
    engine.close()


WAYS = {
    "fp32": ("qwen2_moe", torch.float32, {}),
    "bf16": ("gpt_oss", torch.bfloat16, {}),
    "kernel": ("qwen2_moe", torch.bfloat16, {"kernels": True, "recompute": True}),
    "graph": ("qwen3_moe", torch.bfloat16, {"cuda_graph": "auto"}),
}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.tiers(thorough=["fp32-2", "bf16-2", "kernel-1", "graph-1"])
def test_gradients(gpu_ranks, way, size):
    gpu_ranks.run(size, _steps, *WAYS[way])

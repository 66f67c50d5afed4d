"""Packed weights as rank 0 of 8. `conftest.py` checks each test for races and for stray devices."""

import pytest
import torch

from gradloom import Layout
from gradloom.hf.lora import add_lora
from tests.cuda.kernels import each_kernel
from tests.cuda.models import Run, deep
from tests.cuda.routing import even_routing
from tests.cuda.steady import SEQUENCE, check_steady_steps

pytestmark = pytest.mark.usefixtures("job")

BLOCKS = 3


def adapted(kind="llama", **changes):
    model = deep(kind, num_hidden_layers=BLOCKS, **changes)
    return add_lora(model, base="", rank=4, alpha=8.0, dropout=0.0, targets=())


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("llama", SEQUENCE, {"tp_overlap": True}),
        ("gpt_oss", Layout(zero=3), {"cuda_graph": True}),
        pytest.param("gpt_oss", Layout(zero=3), {"recompute": True}, marks=pytest.mark.slow),
        pytest.param("llama", Layout(zero=3), {"compile": True, "cuda_graph": True}, marks=pytest.mark.slow),
        pytest.param("llama", Layout(weight_shards=4), {"recompute": "selective"}, marks=pytest.mark.slow),
    ],
    ids=["tp", "experts-graph", "experts-recompute", "compiled-graph", "weight_shards"],
)
def test_a_step_is_steady(kind, layout, options):
    with even_routing(), Run(layout, adapted(kind), quantize="nf4", **options) as run:
        check_steady_steps(run, options.get("cuda_graph", False))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_weight_is_decoded_for_each_gemm_and_kept_by_none(compiled):
    kept = {}
    for quantize in (None, "nf4"):
        with Run(Layout(zero=0), adapted(), quantize=quantize, compile=compiled) as run:
            launched = []
            with each_kernel(lambda kernel, launched=launched: launched.append(kernel.name)):
                run.steps(1)
            before = torch.cuda.memory_allocated()
            loss = run.engine.model(run.batches[0]["input_ids"].cuda(), use_cache=False).logits.sum()
            kept[quantize] = torch.cuda.memory_allocated() - before
            del loss
    # In each of two micro-batches. The first block's q, k and v have an input that needs no gradient.
    assert launched.count("dequantize") == 2 * (2 * 7 * BLOCKS - 3)
    assert kept["nf4"] <= kept[None] + 256 * 128 * 2

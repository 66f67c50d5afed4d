"""Every layout and option, as rank 0 of 8. `conftest.py` checks each test for races and for stray devices."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters

import gradloom
from gradloom import Layout, Overlap
from gradloom.fp8.casts import transposed, with_scale
from tests.cuda.models import Run, deep
from tests.cuda.races import checking_races
from tests.cuda.steady import FP8, SEQUENCE, SMALL, WIRE, check_steady_steps
from tests.cuda.symmetric import symmetric_memory

pytestmark = pytest.mark.usefixtures("job")

FAST = {"kernels": True, "merge_gemms": True}
TENSORWISE = FP8 | {"fp8": "tensorwise"}
ATOMIC = Overlap(atomic_gemm_ag=True, atomic_gemm_rs=True)

EAGER = {
    "zero0": (Layout(zero=0), SMALL),
    "zero0-wire": (Layout(zero=0), SMALL | WIRE),
    "zero1": (Layout(zero=1), SMALL),
    "zero1-wire-recompute": (Layout(zero=1), SMALL | WIRE | {"recompute": True}),
    "zero1-unfused-deterministic": (Layout(zero=1), {"fuse_wgrad": False, "deterministic": True}),
    "zero1-fp32": (Layout(zero=1), {"dtype": torch.float32}),
    "zero1-replicas": (Layout(zero=1, replicas=2), SMALL),
    "zero2": (Layout(zero=2), {}),
    "zero2-replicas-fast": (Layout(zero=2, replicas=2), FAST),
    "zero3": (Layout(zero=3), {}),
    "zero3-wire": (Layout(zero=3), WIRE),
    "zero3-replicas-prefetch": (Layout(zero=3, replicas=2), {"prefetch_mib": 4}),
    "zero3-keep": (Layout(zero=3), {"keep_gathered": True}),
    "zero3-units": (Layout(zero=3), {"units": ["*.mlp", "*.self_attn"], "negotiate": False}),
    "zero3-recompute": (Layout(zero=3), {"recompute": True}),
    "zero3-selective": (Layout(zero=3), {"recompute": "selective"}),
    "zero3-fast-recompute": (Layout(zero=3), FAST | {"recompute": True}),
    "shards": (Layout(weight_shards=2, zero=1), SMALL),
    "shards-recompute": (Layout(weight_shards=4, zero=0), {"recompute": True}),
    "tp": (Layout(tp=2), {}),
    "tp-shards-overlap": (Layout(tp=2, weight_shards=2), {"tp_overlap": True}),
    "sequence-recompute": (SEQUENCE, {"recompute": True}),
    "sequence-overlap-kernels": (SEQUENCE, {"tp_overlap": True, "kernels": True}),
    "sequence-symmetric": (SEQUENCE, {"tp_overlap": True}),
    "cp-keys": (Layout(cp=2, zero=1), SMALL),
    "cp-heads-recompute": (Layout(cp=4, zero=3), FAST | {"recompute": True}),
    "cp-sequence": (Layout(cp=4, tp=2, sequence_parallel=True, zero=2), {"tp_overlap": True}),
    "sequence-symmetric-atomic": (SEQUENCE, {"tp_overlap": ATOMIC}),
    "fp8-zero3": (Layout(zero=3), FP8 | FAST),
    "fp8-tensorwise-copies": (Layout(tp=8, sequence_parallel=True), TENSORWISE | {"tp_overlap": True}),
    "fp8-shards": (Layout(weight_shards=2), FP8),
}
COMPILED = {
    "zero3": (Layout(zero=3), {}),
    "zero3-fast": (Layout(zero=3), FAST),
    "zero1-kernels-unfused": (Layout(zero=1), {"kernels": True, "fuse_wgrad": False}),
    "zero3-kernels-recompute": (Layout(zero=3), {"kernels": True, "recompute": True}),
    "zero2-fast-recompute": (Layout(zero=2), FAST | {"recompute": True}),
    "zero1-selective": (Layout(zero=1, replicas=2), {"recompute": "selective"}),
    "tp-recompute": (Layout(tp=2), {"recompute": True}),
    "cp-kernels-recompute": (Layout(cp=4, zero=3), {"kernels": True, "recompute": True}),
    "fp8-tensorwise-zero3": (Layout(zero=3), TENSORWISE | FAST),
    "sequence-symmetric-kernels": (SEQUENCE, {"tp_overlap": True, "kernels": True}),
}


def links_for(name):
    return symmetric_memory() if "symmetric" in name else nullcontext()


@pytest.mark.parametrize("graph", [False, True], ids=["steps", "graph"])
@pytest.mark.parametrize("name", EAGER)
def test_eager(name, graph):
    layout, options = EAGER[name]
    says = (
        pytest.warns(UserWarning, match="graphs hold its split form") if graph and "atomic" in name else nullcontext()
    )
    with links_for(name), says:
        run = Run(layout, cuda_graph=graph, **options)
    with links_for(name), run:
        check_steady_steps(run, graph)
        if graph:
            with checking_races():
                run.steps(1)
                run.engine.evaluate(gradloom.causal_lm_loss, run.batches[:1])
                run.steps(1)


@pytest.mark.parametrize("name", COMPILED)
def test_one_compiled_graph_serves_all_blocks(name):
    layout, options = COMPILED[name]
    counters.clear()
    for graph in (False, True):
        with links_for(name), Run(layout, compile=True, cuda_graph=graph, **options) as run:
            check_steady_steps(run, graph)
        if not graph:
            # The other is the loss: in one piece, or in two around the ranks' exchange.
            loss = 0 if options.get("kernels") else 2 if layout.tp > 1 else 1
            casts = sum(len(_debug_get_cache_entry_list(cast)) for cast in (with_scale, transposed))  # Of weights.
            assert counters["stats"]["unique_graphs"] == 1 + loss + casts and not counters["graph_break"]


def test_compiled_weight_shards_need_no_more_graphs_for_more_blocks():
    graphs = []
    for depth, graph in ((2, False), (12, True)):
        torch.compiler.reset()
        counters.clear()
        with Run(Layout(weight_shards=2), deep(num_hidden_layers=depth), compile=True, cuda_graph=graph) as run:
            check_steady_steps(run, graph)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1]


def test_blocks_of_two_kinds_get_two_compiled_graphs():
    counters.clear()
    kinds = ["sliding_attention", "full_attention"]
    model = deep("qwen3", sliding_window=16, use_sliding_window=True, layer_types=kinds * 6)
    with Run(Layout(zero=3), model, compile=True, **FAST) as run:
        check_steady_steps(run, False)
    assert counters["stats"]["unique_graphs"] == 2


def with_lora():
    import peft

    return peft.get_peft_model(deep(), peft.LoraConfig(r=8, target_modules="all-linear", lora_dropout=0.1))


def with_mtp():
    model = deep()
    with torch.device("cuda"):
        gradloom.add_mtp(model, 1)
    return model


@pytest.mark.parametrize("make", [with_lora, with_mtp, lambda: deep("gpt2"), lambda: deep(tie_word_embeddings=False)])
@pytest.mark.parametrize("graph", [False, True], ids=["steps", "graph"])
def test_other_models(make, graph):
    with warnings.catch_warnings(action="ignore"), Run(Layout(zero=3), make(), cuda_graph=graph) as run:
        check_steady_steps(run, graph)


def test_ranks_that_always_negotiate_never_wait_for_the_device():
    with Run(Layout(zero=3), negotiate=True) as run:
        check_steady_steps(run, False)


def test_the_atomic_gemm_stays_off_nccl():
    with pytest.warns(UserWarning, match="needs symmetric memory"), Run(SEQUENCE, tp_overlap=ATOMIC) as run:
        assert check_steady_steps(run, False)["triton kernel"] == 0
    with symmetric_memory(), Run(SEQUENCE, tp_overlap=ATOMIC) as run:
        assert check_steady_steps(run, False)["triton kernel"] > 0

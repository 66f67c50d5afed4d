"""Layers with a state and sparse attention on a GPU: steady steps, compiled blocks and CUDA graphs."""

import pytest
import torch
from torch._dynamo.utils import counters

import gradloom
from gradloom import Layout
from tests.cuda import null
from tests.cuda.kernels import fla_without_its_compiler
from tests.cuda.models import Run, batch
from tests.cuda.steady import check_steady_steps
from tests.cuda.test_skipping import answers
from tests.recurrent.families import build, skip_if_missing

pytestmark = pytest.mark.usefixtures("job")

_WIDER = {"vocab_size": 1024, "hidden_size": 128, "head_dim": 32, "max_position_embeddings": 1024}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
SIZES = {"qwen3_5": _DELTA, "granite4": {"mamba_d_head": 32, "mamba_d_state": 32, "num_local_experts": 0}}


def model_of(family):
    skip_if_missing(family)
    with torch.device("cuda"):
        return build(family, **_WIDER | SIZES.get(family, {"indexer_head_dim": 32})).float()


def packed(length):
    return batch(position_ids=torch.arange(64).repeat(2, 1) % length)


@pytest.fixture
def launched():
    pytest.importorskip("fla")
    with fla_without_its_compiler() as names:
        yield names


@pytest.mark.parametrize(
    ("family", "layout", "kernel"),
    [
        ("qwen3_5", Layout(zero=3, cp=2), "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"),
        ("granite4", Layout(zero=3, tp=2, sequence_parallel=True), "chunk_bwd_kernel_dh"),
    ],
)
def test_a_steady_step_with_the_kernels(launched, family, layout, kernel):
    with Run(layout, model_of(family), recompute=True) as run:
        run.engine.fast.state_kernels = True
        run.batches = [packed(20), answers(300, 20, 212, 90, 40)]
        check_steady_steps(run, replays=False)
    assert {kernel, "causal_conv1d_bwd_kernel"} <= launched


@pytest.mark.slow
@pytest.mark.parametrize("family", SIZES)
def test_the_kernels_compile(family):
    pytest.importorskip("fla")
    with Run(Layout(zero=1), model_of(family)) as run, null.counting() as counts:
        run.engine.fast.state_kernels = True
        run.batches = [packed(20)]
        run.steps(1)
    assert counts["triton kernel"] > 20


@pytest.mark.parametrize("family", ["glm5", "llama4", "mamba", "qwen4_moe"])
def test_other_layers_make_the_host_wait_for_nothing(family):
    with Run(Layout(zero=3, cp=2), model_of(family)) as run:
        run.batches = [packed(20)]
        run.steps(2)
        run.batches = [packed(23)]
        with null.counting() as counts:
            run.steps(1)
    assert counts["host sync"] == 0


@pytest.mark.slow
def test_the_host_waits_once_for_each_exchange_of_a_sharded_table():
    waits = []
    for tables in ([], ["*.ngram_embedding"]):
        model = model_of("qwen4_moe")
        gradloom.annotate(model, tables=tables)
        with Run(Layout(zero=3), model, recompute=True) as run:
            run.batches = [packed(20)]
            run.steps(3)
            with null.counting() as counts:
                run.steps(1)
        waits.append(counts["host sync"] + counts["event sync"])
    assert waits[1] - waits[0] == 3  # In forward, in the recomputation and in backward.


@pytest.mark.slow
def test_a_document_after_left_padding_is_not_captured():
    with Run(Layout(zero=3), model_of("glm5"), cuda_graph=True) as run, null.counting() as counts:
        mask = (torch.arange(64) >= torch.tensor([[0], [9]])).long()
        run.batches = [batch(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))]
        run.steps(5)
    assert counts["capture"] == 0


@pytest.mark.slow
def test_tuning_tries_the_kernels(launched):
    with Run(Layout(zero=3), model_of("qwen3_5"), tune=True, compile=False, cuda_graph=False) as run:
        run.batches = [packed(20)]
        run.steps(1)
        assert run.engine.fast.state_kernels
    assert "causal_conv1d_bwd_kernel" in launched


def test_compiled_blocks_serve_any_documents_and_only_unpacked_steps_are_captured(launched):
    with Run(Layout(zero=3), model_of("qwen3_5"), compile=True, cuda_graph=True) as run:
        run.engine.fast.state_kernels = True
        counters.clear()
        graphs = 3  # One for each kind of block, and one for the loss.
        run.batches = [packed(20)]
        run.steps(1)
        assert counters["stats"]["unique_graphs"] == graphs and not counters["graph_break"]
        with null.counting() as counts:
            for length in (23, 31, 40):  # With many more documents, the loss would select its rows, in a new graph.
                run.batches = [packed(length)]
                run.steps(1)
        assert counters["stats"]["unique_graphs"] == graphs and counts["capture"] == counts["host sync"] == 0
        run.batches = [batch()]
        check_steady_steps(run, replays=True)

"""FP8 under every layout and option."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.utils import counters

import gradloom
from gradloom import Layout
from gradloom.testing import assert_gradients_equal, recorded
from tests.comm.transports import as_on_cpus, as_on_gpus
from tests.fp8.common import check_training, start
from tests.optim.common import LAYOUTS, model_of
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, ", "ignore:bucket_mib")


def _trains(kind, layout, options):
    check_training(model_of(kind), layout, **options)


@pytest.mark.parametrize("way", [as_on_cpus, as_on_gpus])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.tiers(quick="ep-uneven-as_on_cpus", thorough=17)
def test_the_default_recipe_gives_one_gradient(ranks, name, way):
    size, kind, layout = LAYOUTS[name]
    ranks.run(size, way, _trains, kind, layout, {})


SEQUENCE = Layout(tp=2, sequence_parallel=True)
OPTIONS = {
    "merged": (2, Layout(zero=3), {"merge_gemms": True}),
    "merged-whole": (2, Layout(), {"merge_gemms": True, "recompute": True}),
    "merged-tp": (2, SEQUENCE, {"merge_gemms": True, "tp_overlap": True}),
    "recompute": (2, Layout(zero=3), {"recompute": True, "keep_gathered": True}),
    "selective": (2, Layout(zero=3), {"recompute": "selective"}),
    "selective-tp": (2, Layout(tp=2), {"recompute": "selective"}),
    "offload": (2, Layout(zero=3), {"recompute": "offload", "offload_optimizer": True}),
    "small-units": (3, Layout(zero=3), {"units": torch.nn.Linear, "merge_gemms": True}),
    "shards-tp": (4, Layout(tp=2, weight_shards=2), {"recompute": True}),
    "zbv": (2, Layout(pp=2), {"pp_schedule": "zbv"}),
    "zbv-tp": (4, Layout(pp=2, tp=2, sequence_parallel=True), {"pp_schedule": "zbv"}),
    "pp-zero3": (4, Layout(pp=2, zero=3), {}),
    "head": (2, Layout(zero=3), {"fp8_include": ["model.layers", "lm_head"]}),
    "some": (2, Layout(zero=3), {"fp8_exclude": ["*.k_proj", "*.1.mlp"], "merge_gemms": True}),
    "some-tp": (2, Layout(tp=2), {"fp8_exclude": "*.k_proj", "merge_gemms": True}),
    "compiled": (2, Layout(zero=3), {"compile": True, "merge_gemms": True}),
    "compiled-whole": (1, Layout(), {"compile": True, "recompute": "selective"}),
    "compiled-recompute": (2, Layout(zero=3), {"compile": True, "recompute": True}),
    "compiled-tp": (4, Layout(tp=2, zero=3), {"compile": True, "recompute": True, "merge_gemms": True}),
    "compiled-shards": (2, Layout(weight_shards=2), {"compile": True}),
    "compiled-zbv": (2, Layout(pp=2), {"compile": True, "pp_schedule": "zbv"}),
}


def _with_options(layout, options, backend="aot_eager"):
    counters.clear()
    with compiled_with(backend) if options.get("compile") else nullcontext():
        check_training(tiny(num_hidden_layers=4, tie_word_embeddings=True, initializer_range=0.1), layout, **options)
    if options.get("compile") and layout.weight_shards == 1:
        assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.tiers(quick="shards-tp-tensorwise", thorough=10)
def test_options(ranks, name, recipe):
    size, layout, options = OPTIONS[name]
    ranks.run(size, _with_options, layout, options | {"fp8": recipe})


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("name", ["compiled", "compiled-zbv"])
def test_with_inductor(ranks, name, recipe):
    size, layout, options = OPTIONS[name]
    ranks.run(size, _with_options, layout, options | {"fp8": recipe}, "inductor")


@pytest.mark.parametrize("kind", ["gpt2", "phi3"])
@pytest.mark.tiers(quick=1)
def test_tensorwise_on_transposed_and_fused_weights(ranks, kind):
    ranks.run(2, _trains, kind, Layout(zero=3), {"fp8": "tensorwise"})


def _fed_by_heads(kind, options):
    sizes = {"num_key_value_heads": 1} if kind != "deepseek_v3" else {"first_k_dense_replace": 2}
    with compiled_with("aot_eager"):
        check_training(tiny(kind, initializer_range=0.1, **sizes), SEQUENCE, **options)


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {"merge_gemms": True}), ("phi3", {}), ("deepseek_v3", {"compile": True})]
)
@pytest.mark.tiers(quick=1)
def test_an_output_that_several_ranks_compute_rounds_as_one(ranks, kind, options):
    ranks.run(2, _fed_by_heads, kind, options)


def test_the_split_of_the_batch_changes_nothing():
    engine, batch, found = start(tiny(num_hidden_layers=12).double()), text(0, 6), []
    for rows in (6, 1):
        engine.forward_backward(own_loss, [{"input_ids": ids} for ids in batch["input_ids"].split(rows)])
        found.append(engine.full_gradients())
        engine.zero_grad()
    assert_gradients_equal(*found)


def _gathered_bytes(layout, fp8):
    model = tiny(num_hidden_layers=4, hidden_size=64, intermediate_size=256)
    engine = (start if fp8 else gradloom.parallelize)(model, layout, dtype=torch.bfloat16)
    optimizer = engine.optimizer(torch.optim.SGD)
    for _ in range(3):
        with recorded() as events:
            engine.forward_backward(gradloom.causal_lm_loss, [text(), text(1)])
            optimizer.step()
            optimizer.zero_grad()
    launched = [event for event in events if event.phase == "launch"]
    assert sum(event.tag == "the weights' scales" for event in launched) == fp8
    return sum(event.nbytes for event in launched if event.kind == "all_gather" and ".layers." in event.tag)


@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(weight_shards=2)], ids=["zero3", "weight-shards"])
@pytest.mark.tiers(quick="weight-shards")
def test_half_the_bytes_are_gathered(ranks, layout):
    narrow, wide = (ranks.run(2, _gathered_bytes, layout, fp8)[0] for fp8 in (True, False))
    assert narrow <= 0.51 * wide

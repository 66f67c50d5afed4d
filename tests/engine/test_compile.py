import pytest
import torch
from torch._dynamo.utils import counters

import gradloom
from gradloom import GradloomError, Layout
from tests.engine.zoo import build, check, on
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny


def _texts(rank, step):
    return [text(100 * step + 2 * rank + i) for i in range(2)]


def _with_default_cache(model, batch):
    return model(**batch, labels=batch["input_ids"]).loss


def _one_graph(layout, **options):
    torch.compiler.reset()
    counters.clear()
    check(
        tiny(num_hidden_layers=3, tie_word_embeddings=True),
        layout,
        _with_default_cache,
        _texts,
        compile=True,
        **options,
    )
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.thorough
def test_one_graph_serves_all_blocks(ranks):
    on(ranks, "zero3", _one_graph, recompute=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.parametrize(
    "options",
    [{}, {"recompute": True}, {"recompute": "selective"}, {"fuse_wgrad": False}, {"merge_gemms": True}],
    ids=str,
)
def test_one_graph_serves_all_blocks_with_options(ranks, name, options):
    on(ranks, name, _one_graph, **options)


def _small(layout, **options):
    with compiled_with("aot_eager"):
        check(build(), layout, compile=True, **options)


@pytest.mark.parametrize(("name", "recompute"), [("zero1", True), ("gtp", True)])
@pytest.mark.tiers(quick="gtp-True")
def test_compiled_blocks_equal_plain(ranks, name, recompute):
    on(ranks, name, _small, recompute=recompute)


def _merged(layout, kind, **options):
    def gemms(**more):
        engine = gradloom.parallelize(tiny(kind), layout, **more)
        with torch.profiler.profile() as profile:
            engine.forward_backward(own_loss, [text()])
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())

    check(tiny(kind), layout, own_loss, _texts, merge_gemms=True, **options)
    # In each of 2 blocks, 3 fewer GEMMs for the output, the input's gradient and the weight's.
    assert gemms() - gemms(merge_gemms=True) == 18


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [("zero1", "llama", {}), ("zero1", "qwen2", {"bucket_mib": 9}), ("zero3", "qwen3", {"recompute": True})],
)
@pytest.mark.tiers(quick=1)
def test_merged_gemms_equal_plain(ranks, name, kind, options):
    on(ranks, name, _merged, kind, **options)


def _merged_and_compiled(layout):
    with compiled_with("aot_eager"):
        check(tiny("qwen2"), layout, own_loss, _texts, merge_gemms=True, compile=True)


def test_merged_gemms_equal_plain_when_compiled(ranks):
    on(ranks, "one", _merged_and_compiled)


def test_a_cache_that_recompute_left_empty_cannot_be_used():
    model = tiny()
    gradloom.parallelize(model, Layout(), recompute=True, device="cpu")
    cache = model(**text(), use_cache=True).past_key_values
    with pytest.raises(GradloomError, match="use_cache=False"):
        model(**text(1), past_key_values=cache)
    prompt = text()["input_ids"]
    assert torch.equal(model.generate(prompt, max_new_tokens=3), tiny().generate(prompt, max_new_tokens=3))

"""Today's families equal each document alone in plain PyTorch, packed and under every axis."""

import copy

import peft
import pytest

import gradloom
from gradloom.testing import hostile
from tests.context_parallel.common import rows_of
from tests.recurrent.families import FAMILIES, WITH_EXPERTS, build, skip_if_missing
from tests.skipping.common import conversations, stacked, start
from tests.tensor_parallel.common import check_step
from tests.tiny import assert_same, loss_by_document, text


def batches(seed=0):
    """Documents that cross the delta rule's chunks of 64 and the ranks' shards, one sequence, and shared prefixes."""
    return [
        rows_of([2, 1, 70, 14], [40, 44, 3], seed=seed),
        text(seed + 10, 1, 37),
        stacked(conversations(seed)),
    ]


def check(family, data=batches, **options):
    model = build(family)
    plain = copy.deepcopy(model)
    with hostile():
        engine = start(model, **options)
        data = [batch for rank in range(engine.data_size) for batch in data(rank)]
        check_step(engine, plain, gradloom.causal_lm_loss, data, loss_by_document)
    assert engine.skipped_share() > 0.1
    engine.zero_grad()
    return engine


def check_and_close(family, **options):
    check(family, **options).close()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.tiers(quick=["qwen3_5"], thorough=["qwen4_moe", "granite4", "llama4", "glm5", "mamba"])
def test_packed_without_an_engine(family):
    skip_if_missing(family)
    assert_same(build(family), gradloom.causal_lm_loss, loss_by_document, *batches()[:2])


LAYOUTS = {
    "zero3": (2, {"zero": 3, "recompute": True}),
    "cp": (2, {"cp": 2}),
    "cp3": (3, {"cp": 3, "recompute": "selective"}),
    "tp": (2, {"tp": 2}),
    "sp": (2, {"tp": 2, "sequence_parallel": True}),
    "tp4": (4, {"tp": 4}),
    "pp": (2, {"pp": 2}),
    "pp3": (3, {"pp": 3, "recompute": True}),
    "cp-tp": (4, {"cp": 2, "tp": 2, "sequence_parallel": True}),
    "cp-pp": (4, {"cp": 2, "pp": 2}),
    "tp-pp": (4, {"tp": 2, "pp": 2}),
    "weight-shards": (2, {"weight_shards": 2}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.tiers(
    quick=["lfm2-cp"],
    thorough=["qwen3_5-sp", "qwen4_moe-cp", "granite4-tp", "nemotron_h-cp3", "gemma4-pp3", "glm5-pp", "llama4-cp"],
)
def test_under_every_axis(ranks, family, layout):
    skip_if_missing(family)
    size, options = LAYOUTS[layout]
    if family == "mamba" and "tp" in options:
        pytest.skip("Mamba-1's layers aren't sharded, and this model has no others")
    ranks.run(size, check_and_close, family, **options)


@pytest.mark.parametrize("more", [{}, {"cp": 2}, {"tp": 2}], ids=["ep", "cp", "tp"])
@pytest.mark.parametrize("family", WITH_EXPERTS)
@pytest.mark.tiers(thorough=["nemotron_h-ep"])
def test_with_sharded_experts(ranks, family, more):
    skip_if_missing(family)
    ranks.run(2, check_and_close, family, ep=2, **more)


def _adapted_on_each_document(**options):
    """The ranks have different numbers of documents, and each document uses both of a block's units."""
    config = peft.LoraConfig(r=2, target_modules=["in_proj", "x_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("jamba").double(), config)
    plain = copy.deepcopy(model)
    engine = start(model, zero=3, cp=2, timeout=60, **options)
    for _ in range(2):
        check_step(engine, plain, gradloom.causal_lm_loss, batches(), loss_by_document)
        engine.zero_grad()


@pytest.mark.parametrize(
    "options",
    [{}, {"prefetch_mib": 0}, {"recompute": True}, {"recompute": True, "tile_tokens": 40, "offload_weights": True}],
    ids=["kept", "no-prefetch", "recompute", "tiles"],
)
@pytest.mark.tiers(thorough=1)
def test_adapters_in_layers_that_run_on_each_document(ranks, options):
    ranks.run(2, _adapted_on_each_document, **options)


def _replicated_share(family):
    engine = start(build(family), tp=2)
    plan = engine.tensor_parallel.plan
    layers = [region.module for region in plan.regions if region.recurrent]
    params = [param for layer in layers for param in layer.parameters()]
    replicated = [param for param in params if plan.parameters[param].kind == "replicate"]
    return len(layers), sum(param.numel() for param in replicated)


@pytest.mark.parametrize(("family", "expected"), [("qwen3_5", (3, 12)), ("granite4", (3, 0)), ("lfm2", (3, 96))])
@pytest.mark.tiers(thorough=1)
def test_tp_shards_all_of_a_recurrent_layer_but_a_norm_of_each_head_or_an_output_bias(ranks, family, expected):
    assert ranks.run(2, _replicated_share, family) == [expected] * 2

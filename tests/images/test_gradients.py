"""Packed and sharded batches with images, against each conversation alone in plain PyTorch."""

import copy

import pytest
import torch
import transformers

import gradloom
from gradloom.core.errors import UsageError
from gradloom.core.trees import map_tensors
from gradloom.model.towers import towers
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.comm.transports import as_on_cpus, as_on_gpus
from tests.images.models import FAMILIES, batch_of, build, loss_alone, processor_of
from tests.recurrent import families
from tests.tensor_parallel.common import check_step, compiled_with
from tests.tiny import own_loss, packed

SEVERAL = [[(1, 1), (2, 0), (3, 3)], [(4, 2)]]
ONE = [[(5, 0), (6, 1)]]
NONE = [[(7, 0), (8, 0)]]
LAYOUTS = {
    "zero3": {"zero": 3},
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sequence_parallel": True},
    "cp": {"cp": 2, "zero": 3},
    "pp": {"pp": 2},
}


def check(model, batch, samples, loss_fn=gradloom.causal_lm_loss):
    loss, gradients = plain_gradients(model, loss_fn, [batch])
    expected_loss, expected = plain_gradients(model, loss_alone, samples)
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0)
    assert_gradients_equal(gradients, expected)


@pytest.mark.tiers(quick=["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_conversations_equal_each_alone(family):
    model = build(family)
    check(model, *batch_of(family, SEVERAL))
    check(model, *batch_of(family, [[(1, 2)], [(2, 0)], [(3, 1)]], packed=False))
    batch, samples = batch_of(family, ONE, padding=0)
    del batch["attention_mask"]
    check(model, batch, samples)


@pytest.mark.tiers(thorough=2)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl"])
def test_the_models_own_attention_keeps_images_apart_too(family, attention):
    def dense(model, batch):
        return gradloom.causal_lm_loss(model, batch, chunked=False)

    check(build(family, attention), *batch_of(family, SEVERAL), dense)


@pytest.mark.thorough
def test_a_mask_that_is_more_than_images_is_the_models_own_or_refused(monkeypatch):
    from transformers.models.gemma3 import modeling_gemma3

    def all_images_as_one(token_type_ids, device=None):
        return token_type_ids - 1

    monkeypatch.setattr(modeling_gemma3, "get_block_sequence_ids_for_mask", all_images_as_one)
    model = build("gemma3")
    check(model, *batch_of("gemma3", [[(1, 3)], [(2, 1)]], packed=False))
    with pytest.raises(UsageError, match="changes its decoder's masks"):
        gradloom.causal_lm_loss(model, batch_of("gemma3", SEVERAL)[0])


@pytest.mark.thorough
def test_a_decoder_that_gets_the_tokens_beside_their_embeddings(monkeypatch):
    """Qwen4's MoE looks up their n-grams. The images are those of Qwen3.5."""
    families.skip_if_missing("qwen4_moe")
    spec = FAMILIES["qwen3_5"] | {"text": families.FAMILIES["qwen4_moe"][1]}
    monkeypatch.setitem(FAMILIES, "qwen4_moe", spec)
    model = build("qwen4_moe").double()
    model.set_experts_implementation("eager")
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, device="cpu")
    for rows in (SEVERAL, NONE):
        batch, samples = batch_of("qwen4_moe", rows, padding=40)
        engine.forward_backward(gradloom.causal_lm_loss, [batch])
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_alone, samples)[1])
        engine.zero_grad()
        assert engine.skipped_share() > 0.1


def test_packed_video_is_refused():
    batch = batch_of("qwen3_vl", SEVERAL)[0]
    with pytest.raises(UsageError, match="audio or video"):
        gradloom.causal_lm_loss(build("qwen3_vl"), batch | {"pixel_values_videos": batch["pixel_values"]})


@pytest.mark.slow
def test_packing_is_refused_if_tokens_reach_images_by_cross_attention():
    text = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_global_layers": 1, "patch_size": 4}
    vision |= {"attention_heads": 2, "image_size": 8, "intermediate_layers_indices": [0], "vision_output_dim": 16}
    config = transformers.MllamaConfig(text_config=text, vision_config=vision, image_token_index=40)
    batch = packed() | {
        "pixel_values": torch.randn(2, 1, 4, 3, 8, 8),
        "aspect_ratio_ids": torch.ones(2, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.ones(2, 1, 4, dtype=torch.long),
        "cross_attention_mask": torch.ones(2, 9, 1, 4, dtype=torch.long),
    }
    with pytest.raises(UsageError, match="can't keep them apart"):
        gradloom.causal_lm_loss(transformers.MllamaForConditionalGeneration(config), batch)


def steps(family, layout, frozen=False, changes=None, device="cpu", tolerance=None, **options):
    """Three steps have no image, so that ranks on GPUs stop negotiating. Then only some ranks have any."""
    model = build(family, **changes or {})
    if frozen:
        for name in towers(model):
            model.get_submodule(name).requires_grad_(False)
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model.to(device), gradloom.Layout(**layout), timeout=60, **options)
    for kinds in [*[(NONE,) * 4] * 3, (SEVERAL, NONE, NONE, NONE), (NONE,) * 4, (NONE, ONE, SEVERAL, ONE)]:
        made = [batch_of(family, rows, padding=40) for rows in kinds]
        share = len(made) // engine.data_size
        result = engine.forward_backward(
            gradloom.causal_lm_loss, [batch for batch, _ in made[engine.data_rank * share :][:share]]
        )
        loss, expected = plain_gradients(plain, loss_alone, [sample for _, samples in made for sample in samples])
        assert_gradients_equal(map_tensors(engine.full_gradients(), torch.Tensor.cpu), expected, **tolerance or {})
        torch.testing.assert_close(result.loss.double().cpu(), loss, rtol=1e-5 if tolerance is None else 2e-2, atol=0)
        engine.zero_grad()
    assert engine.skipped_share() > 0.1
    evaluated = engine.evaluate(
        gradloom.causal_lm_loss, [batch for batch, _ in made[engine.data_rank :: engine.data_size]]
    )
    torch.testing.assert_close(evaluated.loss, result.loss, rtol=1e-5 if tolerance is None else 2e-2, atol=0)
    engine.close()


@pytest.mark.tiers(thorough=["qwen3_vl-zero3", "gemma3-cp", "qwen3_vl-pp"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_axis_on_the_gpus_schedule(ranks, family, layout):
    processor_of(family)  # It may skip the test, which a rank can't.
    ranks.run(2, as_on_gpus, steps, family, LAYOUTS[layout])


_OTHERS = {
    "ep": (2, "qwen3_vl_moe", {"ep": 2, "zero": 3}, {}),
    "frozen": (2, "qwen3_vl", {"zero": 3}, {"frozen": True}),
    "frozen-pp": (2, "qwen3_vl", {"pp": 2}, {"frozen": True, "pp_cuts": [1]}),
    "features-in-three-chunks": (2, "qwen3_vl", {"pp": 2}, {"pp_schedule": "zbv"}),
    "recompute": (2, "gemma4", {"zero": 3}, {"recompute": True}),
    "weight-shards": (2, "llava", {"weight_shards": 2}, {}),
    "cp-gathers-keys": (3, "gemma3", {"cp": 3}, {}),
    "pp-cp": (4, "qwen3_vl", {"pp": 2, "cp": 2}, {"pp_cuts": [1]}),
    "pp-zero3": (4, "gemma4", {"pp": 2, "zero": 3}, {}),
    "sp-cp": (4, "qwen3_vl", {"tp": 2, "sequence_parallel": True, "cp": 2}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("transport", [as_on_cpus, as_on_gpus])
@pytest.mark.parametrize("case", _OTHERS)
def test_other_layouts(ranks, case, transport):
    size, family, layout, options = _OTHERS[case]
    processor_of(family)
    ranks.run(size, transport, steps, family, layout, **options)


def direct_call():
    model = build("qwen3_vl")
    plain = copy.deepcopy(model)
    batch = batch_of("qwen3_vl", [[(1, 2)], [(2, 0)]], packed=False)[0]
    check_step(gradloom.parallelize(model, gradloom.Layout(cp=2), timeout=60), plain, own_loss, [batch])


@pytest.mark.slow
def test_a_direct_call_shards_the_features_between_blocks(ranks):
    ranks.run(2, direct_call)


def compiled():
    model = build("qwen3_vl")
    plain = copy.deepcopy(model)
    graphs = []
    with compiled_with("eager") as counts:
        engine = gradloom.parallelize(model, gradloom.Layout(), compile=True)
        for documents in range(2, 7):
            batch, samples = batch_of("qwen3_vl", [[(seed, 1) for seed in range(documents)]], padding=80)
            engine.forward_backward(gradloom.causal_lm_loss, [batch])
            assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_alone, samples)[1])
            engine.zero_grad()
            graphs.append(counts()[0])
    assert 0 < graphs[2] == graphs[-1]


@pytest.mark.slow
def test_another_number_of_images_compiles_nothing(ranks):
    ranks.run(1, compiled)


def tuned():
    model = build("llava")
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, gradloom.Layout(zero=3), tune=True, compile=False, timeout=60)
    for kinds in [(SEVERAL, NONE), (NONE, NONE), (NONE, NONE), (NONE, NONE), (NONE, ONE)]:
        made = [batch_of("llava", rows) for rows in kinds]
        engine.forward_backward(gradloom.causal_lm_loss, [made[engine.rank][0]])
        expected = plain_gradients(plain, loss_alone, [sample for _, samples in made for sample in samples])[1]
        assert_gradients_equal(engine.full_gradients(), expected)
        engine.zero_grad()
    assert engine.tuned


@pytest.mark.thorough
def test_tuning_when_only_one_rank_has_images(ranks):
    """LLaVA reads its tower's `hidden_states`, whose hooks transformers adds during the first trial."""
    ranks.run(2, as_on_gpus, tuned)


def in_fp8(recipe):
    """The same micro-batches give the same gradient, whichever rank has the images."""
    options = {"fp8": recipe, "fp8_include": ["*_proj", "*.fc1"], "timeout": 60}
    batches = [batch_of("llava", rows)[0] for rows in (SEVERAL, NONE)]
    engine = gradloom.parallelize(build("llava"), gradloom.Layout(zero=3), **options)
    gradients = []
    for mine in [*[batches[1]] * 3, batches[engine.rank], batches[1 - engine.rank]]:
        engine.zero_grad()
        engine.forward_backward(gradloom.causal_lm_loss, [mine])
        gradients.append(engine.full_gradients())
    assert any("vision_tower" in name for name in gradients[-1])
    assert_gradients_equal(*gradients[-2:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:On a CPU")
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_a_tower_in_fp8_on_one_rank_only(ranks, recipe):
    ranks.run(2, as_on_gpus, in_fp8, recipe)


def own_loop(family):
    model = build(family)
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, gradloom.Layout(zero=3), timeout=60)
    for kinds in [*[(NONE, NONE)] * 3, (NONE, SEVERAL)]:
        engine.zero_grad()
        made = [batch_of(family, rows) for rows in kinds]
        loss, count, _ = gradloom.causal_lm_loss(model, made[engine.rank][0])
        engine.backward(loss, count=count)
    expected = plain_gradients(plain, loss_alone, [sample for _, samples in made for sample in samples])[1]
    assert_gradients_equal(engine.full_gradients(), expected)


@pytest.mark.slow
def test_a_hand_written_loop_whose_first_image_comes_late(ranks):
    ranks.run(2, as_on_gpus, own_loop, "llava")

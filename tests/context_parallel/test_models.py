"""What transformers' decoders do that context parallelism could get wrong, on 2, 3 and 4 ranks."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import gradloom
from gradloom import GradloomError, UsageError
from gradloom.attention.interface import CACHES
from gradloom.context_parallel import route
from gradloom.testing import recorded
from tests.attention.dense import flash_on_cpu
from tests.checkpoint.architectures import tiny_model
from tests.context_parallel.common import WINDOW, build, check_parity, mixed, rows_of, start
from tests.skipping.test_calls import PenalisedMLP, PenalisedModel
from tests.tensor_parallel.common import lora_model
from tests.tiny import loss_by_document, own_loss, text

SIZES = pytest.mark.parametrize("size", [2, 3, 4])
# With 12 heads, all three sizes can exchange them.
MANY_HEADS = {"num_attention_heads": 12, "num_key_value_heads": 12, "hidden_size": 48}
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 3},
    "phimoe": {"sliding_window": 3},  # These two don't pass their window on.
    "qwen2_moe": WINDOW,
    "stablelm": {},  # It drops keywords that it doesn't know.
    "gpt2": {},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "attention": "eager", "query_pre_attn_scalar": 1},
    "gpt_oss": WINDOW,  # Sinks.
    "deepseek_v3": {"v_head_dim": 6},
}


def one_kind(kind, by_heads, kernel):
    model = build(kind, **KINDS[kind] | (MANY_HEADS if by_heads else {})).eval()  # PhiMoE samples its experts.
    with patch.object(route, "exchanges_heads", lambda *_: by_heads), kernel():
        check_parity(model)


@pytest.mark.parametrize("by_heads", [False, True], ids=["keys", "heads"])
@SIZES
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.tiers(quick="phimoe-4-keys", thorough=8)
def test_windows_documents_and_padding(ranks, kind, size, by_heads):
    ranks.run(size, one_kind, kind, by_heads, nullcontext)


@pytest.mark.parametrize("by_heads", [False, True], ids=["keys", "heads"])
@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3"])
@pytest.mark.tiers(quick="gpt_oss-heads")
def test_with_the_gpus_kernel(ranks, kind, by_heads):
    ranks.run(3, one_kind, kind, by_heads, flash_on_cpu)


def any_length():
    check_parity(build(), data=[text(length, 1, length) for length in range(2, 19)])


@SIZES
@pytest.mark.tiers(quick="4")
def test_any_length(ranks, size):
    ranks.run(size, any_length)


def deep():
    check_parity(build(num_hidden_layers=16, initializer_range=0.05), zero=3, recompute=True)


@pytest.mark.thorough
def test_a_deep_model(ranks):
    ranks.run(2, deep)


def scaled_rotary(rope):
    """Only the rank with the row's last chunk has a position past the threshold."""
    model = build(max_position_embeddings=22 if rope["rope_type"] == "dynamic" else 64, rope_parameters=dict(rope))
    check_parity(model, data=[text(0, 2, 24), text(1, 2, 12)])


@SIZES
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 40.0, "rope_theta": 10.0},
        {
            "rope_type": "longrope",
            "rope_theta": 10.0,
            "original_max_position_embeddings": 22,
            "short_factor": [1.0, 1.0],
            "long_factor": [3.0, 5.0],
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
@pytest.mark.tiers(quick="longrope-4", thorough=2)
def test_rotary_embeddings_scale_by_the_whole_row(ranks, size, rope):
    ranks.run(size, scaled_rotary, rope)


def router_loss(loss_fn):
    model = build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    padded = text(2, 2, 11) | {"attention_mask": (torch.arange(11) < torch.tensor([[11], [6]])).long()}
    padded["labels"] = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)
    check_parity(model, loss_fn, own_loss, [text(0, 2, 13), padded])


@pytest.mark.parametrize("loss_fn", [gradloom.causal_lm_loss, own_loss])
@pytest.mark.tiers(quick="own_loss")
def test_a_routers_loss_sees_whole_rows(ranks, loss_fn):
    ranks.run(3, router_loss, loss_fn)


def two_in_flight(model, pair, loss_fn=gradloom.causal_lm_loss):
    first, second = (loss_fn(model, batch) for batch in pair)
    return first[0] + 2 * second[0], first[1] + second[1]


def late_recompute(how):
    model = build("qwen3", **WINDOW)
    if how == "transformers":
        model.gradient_checkpointing_enable()
    elif how == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    pair = rows_of([5, 18], [9, 7, 7]), rows_of([20, 3], [1, 22], seed=1)
    recompute = how if how in (True, "selective") else False
    check_parity(
        model, two_in_flight, lambda *given: two_in_flight(*given, loss_by_document), [pair], recompute=recompute
    )
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("how", [True, "selective", "transformers", "reentrant"])
@pytest.mark.tiers(
    quick="True-1",
    thorough=["True-2", "True-3", "selective-3", "selective-4", "transformers-2", "reentrant-1", "reentrant-4"],
)
def test_a_recomputation_has_its_own_documents(ranks, how, size):
    ranks.run(size, late_recompute, how)


def direct_calls():
    """A script's own call means what it means to transformers, which finds documents only if it keeps no cache."""
    left = text(1, 2, 9) | {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long()}
    left["labels"] = left["input_ids"].masked_fill(torch.arange(9) <= 4, -100)
    data = [text(0, 2, 13), left, rows_of([4, 9], [7, 6])]
    check_parity(build(), own_loss, own_loss, data)
    check_parity(build("gpt_oss"), own_loss, own_loss, data)

    def with_a_cache(model, batch):
        return model(**batch, labels=batch["input_ids"]).loss

    check_parity(build(), with_a_cache, with_a_cache, data[2:])


def test_a_direct_call(ranks):
    ranks.run(2, direct_calls)


def whole_outputs(model, batch):
    embedded = model.get_input_embeddings()(batch["input_ids"]).cumsum(1)
    output = model(inputs_embeds=embedded, output_hidden_states=True)
    states = sum(state.diff(dim=1).square().mean() for state in output.hidden_states)
    penalty = model.model.layers[0].mlp.up_proj.weight.square().sum()
    return output.logits.logsumexp((1, 2)).sum() + states + penalty


def any_loss():
    check_parity(build(tie_word_embeddings=True), whole_outputs, whole_outputs, [text(0, 2, 13)])


@SIZES
@pytest.mark.tiers(quick=1)
def test_any_loss_gets_whole_logits_and_states(ranks, size):
    ranks.run(size, any_loss)


def hooked_head(when):
    model = build()
    if when == "after":
        model.lm_head.register_forward_hook(lambda module, args, logits: logits + logits.mean(1, keepdim=True))
    else:
        model.lm_head.register_forward_pre_hook(lambda module, args: args[0].cumsum(1))
    check_parity(model, oracle=own_loss, data=[text(0, 2, 13)])


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.tiers(quick=1)
def test_a_hook_on_the_head_sees_whole_rows(ranks, when):
    ranks.run(2, hooked_head, when)


def after_a_prefix(model, batch, **first):
    ids = batch["input_ids"]
    made = next(value for key, value in model(ids[:, :8], **first).items() if key in CACHES)
    return model(ids[:, 8:], past_key_values=made).logits.square().mean()


def caches():
    loss_fn = partial(after_a_prefix, use_cache=True)
    with pytest.warns(UserWarning, match="runs it all"):
        model = check_parity(build(), loss_fn, loss_fn, [text(0, 2, 13)]).model
    with pytest.raises(UsageError, match="use_cache=True"), torch.no_grad():
        after_a_prefix(model, text(0, 2, 13))


def test_a_cache_is_right_or_refused(ranks):
    ranks.run(2, caches)


def with_an_image():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    sizes = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    words = {"vocab_size": 40, "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 24, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    config = transformers.Qwen2VLConfig(
        text_config=sizes | words | {"num_key_value_heads": 2, "initializer_range": 0.1, "rope_parameters": rope},
        vision_config=vision,
        image_token_id=38,
        video_token_id=39,
        vision_start_token_id=37,
    )
    torch.manual_seed(0)
    ids = text(0, 1, 16)["input_ids"]
    ids[0, 2], ids[0, 3:7] = 37, 38
    image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    batch = {"input_ids": ids, "mm_token_type_ids": (ids == 38).int(), **image}
    check_parity(transformers.Qwen2VLForConditionalGeneration(config), own_loss, own_loss, [batch])


def test_an_images_positions_start_no_document(ranks):
    ranks.run(2, with_an_image)


def scored_padding(attention):
    mask = (torch.arange(16) >= torch.tensor([[5], [9]])).long()
    batch = text(0, 2, 16) | {"attention_mask": mask, "labels": text(1, 2, 16)["input_ids"]}
    with pytest.raises(RuntimeError, match="label -100") if attention == "eager" else nullcontext():
        check_parity(build(attention=attention), oracle=own_loss, data=[batch])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.tiers(quick="eager")
def test_a_prediction_from_padding_is_right_or_refused(ranks, attention):
    ranks.run(2, scored_padding, attention)


def text_of_a_vision_model():
    model = tiny_model("gemma3", "AutoModelForImageTextToText")
    for name, param in model.named_parameters():
        param.requires_grad_("language_model" in name or "lm_head" in name)
    check_parity(model)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.tiers(quick=1)
def test_the_text_of_a_vision_model(ranks, size):
    ranks.run(size, text_of_a_vision_model)


def generating():
    model = build().eval()
    prompt = {**text(0, 2, 5), "attention_mask": torch.ones(2, 5, dtype=torch.long)}
    expected = copy.deepcopy(model).generate(**prompt, max_new_tokens=4, do_sample=False)
    start(model)
    for use_cache in (True, False):
        assert torch.equal(model.generate(**prompt, max_new_tokens=4, do_sample=False, use_cache=use_cache), expected)


def test_generation(ranks):
    ranks.run(2, generating)


def dropped():
    model, masks = build("gpt2", resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0), []
    model.transformer.h[0].mlp.dropout.register_forward_hook(lambda module, args, out: masks.append(out == 0))
    model.transformer.h[0].mlp.dropout.gradloom_tokenwise = True
    gradients = []
    for recompute in (False, True):
        engine = start(model, recompute=recompute)
        for module in model.modules():  # The first time, after the engine has seen the model.
            if isinstance(module, nn.Dropout):
                module.p = 0.5
        torch.manual_seed(0)
        engine.forward_backward(gradloom.causal_lm_loss, [text(0, 2, 16)] * 2)
        gradients.append(engine.full_gradients())
        model.zero_grad()
        engine.close()
    torch.testing.assert_close(*gradients)
    assert not torch.equal(masks[0], masks[1])
    return masks[0], torch.rand(3)


def test_dropout_differs_between_ranks_that_are_seeded_alike(ranks):
    (first, then), (second, also) = ranks.run(2, dropped)
    assert not torch.equal(first, second) and torch.equal(then, also)


def transfers(by_heads):
    engine = start(build(**MANY_HEADS, num_hidden_layers=1))
    with patch.object(route, "exchanges_heads", lambda *_: by_heads), recorded() as events:
        engine.forward_backward(gradloom.causal_lm_loss, [text()])
    return [event.phase for event in events if event.tag.startswith("attention's")]


@pytest.mark.parametrize("by_heads", [False, True], ids=["keys", "heads"])
@pytest.mark.tiers(quick="heads")
def test_later_heads_travel_while_earlier_ones_are_computed(ranks, by_heads):
    assert ranks.run(2, transfers, by_heads)[0][:2] == ["launch", "launch"]


class Smoothed(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


CHANGES = {
    "a hook on layers.0 in": lambda block: block.register_forward_hook(lambda _, args, out: out.cumsum(1)),
    "a hook on layers.0.mlp": lambda block: block.mlp.register_forward_pre_hook(lambda _, args: args[0].cumsum(1)),
    "layers.0.mlp, whose forward": lambda block: setattr(block.mlp, "forward", Smoothed().forward),
    "self_attn in LlamaModel has is_causal=False": lambda block: setattr(block.self_attn, "is_causal", False),
}


def refusals():
    for kind in ("gpt_neo", "bloom"):
        model = tiny_model(kind)
        with pytest.raises(UsageError, match=f"cp can't shard the sequences of {type(model).__name__}"):
            start(model)
    model = build()
    model.model.layers[1].mlp.act_fn = Smoothed()
    with pytest.raises(UsageError, match=r"layers\.1\.mlp\.act_fn, a Smoothed"):
        start(model)
    for message, change in CHANGES.items():
        model = build()
        start(model)
        change(model.model.layers[0])
        with pytest.raises(UsageError, match=message):
            gradloom.causal_lm_loss(model, text())
    model = build()
    model.model.layers[0].forward = partial(
        lambda inner, x, **more: inner(x.cumsum(1), **more), model.model.layers[0].forward
    )
    with pytest.raises(UsageError, match="whose forward"):
        start(model, recompute=True)
    model = build()
    model.model.forward = partial(lambda inner, **given: inner(**given), model.model.forward)
    with pytest.raises(UsageError, match="the forward that was replaced"):
        start(model)
    with pytest.raises(UsageError, match="states of an encoder"):
        start(build("gpt2", add_cross_attention=True)).model(**text(), encoder_hidden_states=torch.ones(2, 9, 16))
    with pytest.raises(UsageError, match="a Linear"):
        start(lora_model("llama", alora_invocation_tokens=[3, 4], task_type="CAUSAL_LM"))
    with pytest.raises(UsageError, match="layerdrop"):
        start(build("opt", ffn_dim=8, word_embed_proj_dim=16, layerdrop=0.1))
    model = build()
    gradloom.add_mtp(model, 1)
    model.model.register_forward_hook(lambda *_: None)
    with pytest.raises(UsageError, match="multi-token prediction"):
        gradloom.causal_lm_loss(start(model).model, text())
    with pytest.raises(UsageError, match="Linear"):
        start(nn.Linear(2, 2))
    model = build()
    start(model)
    with pytest.raises(UsageError, match="prepared attention mask"):
        model(**text(), attention_mask=torch.ones(2, 1, 9, 9, dtype=torch.bool))
    with pytest.raises(UsageError, match="output_attentions"):
        model(**text(), output_attentions=True)


def test_what_mixes_tokens_outside_attention_is_refused_by_name(ranks):
    ranks.run(2, refusals)


def kept_activations():
    def make(mlp):
        with patch("tests.skipping.test_calls.PenalisedMLP", mlp):
            model = build()
            model.model = type("Custom", (PenalisedModel,), {})(model.config)
            return model, gradloom.inspect(model).refusals["cp"]

    assert "keeps activations" in make(PenalisedMLP)[1]
    assert make(type("Harmless", (LlamaMLP,), {}))[1] is None
    with nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.raises(UsageError, match="global"):
        start(build())


def test_custom_code_is_refused_only_if_it_may_keep_something_for_the_loss(ranks):
    ranks.run(2, kept_activations)


def different_data(key):
    batch = mixed()[1] | {"labels": mixed()[1]["input_ids"].clone()}
    if torch.distributed.get_rank():
        batch[key][0, 5] = 0 if batch[key][0, 5] else 1
    with pytest.raises(GradloomError, match="data_rank"):
        start(build()).forward_backward(gradloom.causal_lm_loss, [batch])


@pytest.mark.parametrize("key", ["input_ids", "labels", "position_ids"])
@pytest.mark.tiers(quick="position_ids")
def test_ranks_with_different_rows_are_told(ranks, key):
    ranks.run(2, different_data, key)

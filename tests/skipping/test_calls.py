"""What a direct call of the model skips, what it computes after all, and what is an error."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

import gradloom
from gradloom import UsageError
from gradloom.attention import tiles
from gradloom.loss.chunks import ChunkedHead
from gradloom.skipping.host import host_batch
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.skipping.common import WINDOW, build, check_parity, conversations, mixed, packed, stacked, start, unshared
from tests.tiny import loss_by_document, own_loss, shake


def inputs(batch):
    return {key: value for key, value in batch.items() if key != "labels"}


def skipped(model, loss_fn, *batches, **options):
    return check_parity(model, loss_fn, loss_fn, lambda _: batches, **options)[1]


def masked_by_hand(model, batch):
    """The usual idiom, which also predicts a sequence's first token from the padding on its left."""
    logits = model(**inputs(batch)).logits[:, :-1]
    losses = F.cross_entropy(logits.mT, batch["input_ids"][:, 1:], reduction="none")
    return (losses * batch["attention_mask"][:, 1:]).sum(), batch["attention_mask"][:, 1:].sum()


@pytest.mark.parametrize("left", [0, 4])
def test_a_loss_that_masks_padding_by_itself(left):
    assert skipped(build(), masked_by_hand, stacked(conversations(), left=left)) > 0.5


def test_tokens_that_differ_from_the_hosts_copy_are_an_error():
    engine = start(build())
    ids = conversations()[0].repeat(4, 1)
    with engine.skipping.told(host_batch(ids.shape, ids.clone(), None, None, None, None)):
        engine.model(ids)
        ids[2, 3] = (ids[2, 3] + 1) % 10
        with pytest.raises(RuntimeError, match=r"input_ids were changed.*share_prefixes=False"):
            engine.model(ids)


def test_labels_on_padding_are_computed_and_prefixes_still_shared():
    batch = stacked(conversations(), left=2)
    assert 0.2 < skipped(build("qwen2", **WINDOW), own_loss, batch | {"labels": batch["input_ids"]}) < 0.6
    batch = unshared()
    assert skipped(build(), own_loss, batch | {"labels": batch["input_ids"]}) == 0


def test_padding_between_real_tokens_keeps_its_place_in_a_window():
    batch = stacked(conversations())
    batch["attention_mask"][:, 7:10] = 0
    assert skipped(build("qwen2", **WINDOW), own_loss, batch) > 0.5


@pytest.mark.parametrize("use", [lambda hidden: hidden.square().mean(), lambda hidden: hidden[:, -1, 0].sum()])
def test_a_loss_on_skipped_padding_is_an_error_whose_remedy_works(use):
    def loss_fn(model, batch):
        return use(model.model(**inputs(batch)).last_hidden_state)

    with pytest.raises(RuntimeError, match=r"output at padding.* unpad=False"):
        start(build()).forward_backward(loss_fn, [stacked(conversations())])
    assert skipped(build(), loss_fn, stacked(conversations()), unpad=False) > 0.2


def test_a_maximum_over_padding_is_an_error_when_all_sequences_start_alike():
    def loss_fn(model, batch):
        return model.model(**inputs(batch)).last_hidden_state.max(1).values.sum()

    batch = stacked(conversations())
    batch["input_ids"][:, 0] = 1
    with pytest.raises(RuntimeError, match="output at padding"):
        start(build()).forward_backward(loss_fn, [batch])


def test_a_nan_is_not_taken_for_a_use_of_padding():
    engine = start(build())
    engine.forward_backward(lambda model, batch: masked_by_hand(model, batch)[0] * torch.nan, [unshared()])
    engine.clip_grad_norm_(1.0)
    assert engine.step_skipped and engine.skipped_share() > 0.3


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_call_that_no_backward_checks_gives_every_output_at_padding(frozen, has_labels):
    model, batch = build(), stacked(conversations(), left=2) | {"use_cache": False}
    if not has_labels:
        del batch["labels"]
    expected = model(**batch, output_hidden_states=True)
    model.model.requires_grad_(not frozen)
    start(model)
    rows = []
    hook = lambda module, args, output: rows.append(len(output))  # noqa: E731
    hook.gradloom_tokenwise = True
    model.model.norm.register_forward_hook(hook)
    with torch.set_grad_enabled(frozen):
        output = model(**batch, output_hidden_states=True)
    assert rows == [1]
    torch.testing.assert_close((output.logits, output.hidden_states), (expected.logits, expected.hidden_states))


def test_generation_and_caches_are_left_alone():
    model, batch = build(), inputs(stacked([x[:19] for x in conversations()], left=20))
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    expected = model.eval().generate(**batch, **options)
    start(model)
    assert torch.equal(model.generate(**batch, **options), expected)
    assert torch.equal(model.generate(**batch, **options, use_cache=False), expected)
    with torch.no_grad():
        assert model(**batch).past_key_values.get_seq_length() == 39
    assert model.train()(**batch, use_cache=True).past_key_values.get_seq_length() == 39
    with pytest.raises(UsageError, match="use_cache=True"):
        model(batch["input_ids"][:, :1], past_key_values=model(**batch).past_key_values)


def test_a_tuple_of_outputs_keeps_the_place_of_its_cache():
    def loss_fn(model, batch):
        _, _, hidden_states = model.model(**inputs(batch), return_dict=False, output_hidden_states=True)
        return hidden_states[1][batch["attention_mask"] != 0].square().mean()

    assert skipped(build(), loss_fn, stacked(conversations())) == 0


def test_positions_that_are_fractions():
    assert skipped(build(), own_loss, stacked(conversations()) | {"position_ids": torch.arange(47)[None] / 2}) == 0


def test_a_packed_call_gets_no_dense_mask():
    generator = torch.Generator().manual_seed(0)
    positions = torch.cat([torch.arange(n) for n in (20, 3, 24)])[None]
    batch = {"input_ids": torch.randint(37, (1, 47), generator=generator), "position_ids": positions}
    model = build()
    expected = plain_gradients(copy.deepcopy(model), own_loss, [batch])[1]
    engine = start(model)
    with patch.object(F, "scaled_dot_product_attention", side_effect=AssertionError):
        engine.forward_backward(own_loss, [batch])
    assert_gradients_equal(engine.full_gradients(), expected)


def test_skipped_padding_needs_no_mask_so_attention_takes_its_fused_kernel():
    with patch.object(tiles, "forward", wraps=tiles.forward) as masked:
        engine = start(build())
        engine.forward_backward(own_loss, [stacked(conversations())])  # The first call probes the model.
        engine.zero_grad()
        masked.reset_mock()
        engine.forward_backward(own_loss, [stacked([x.repeat_interleave(4) for x in conversations()], length=200)])
    assert not masked.called


def test_with_a_mask_a_direct_call_ignores_restarting_positions_as_transformers_does():
    batch = packed(conversations())
    batch["attention_mask"][1, 30:] = 0
    batch["labels"][1, 30:] = -100
    assert skipped(build(), own_loss, batch) > 0.2


def test_embeddings_are_unpadded_and_keep_their_own_gradients():
    def loss_fn(model, batch):
        embeddings = model.get_input_embeddings()(batch["input_ids"]) * torch.arange(1.0, 7)[:, None, None]
        return model(inputs_embeds=embeddings, attention_mask=batch["attention_mask"], labels=batch["labels"]).loss

    assert 0.1 < skipped(build(), loss_fn, stacked(conversations())) < 0.4


def test_a_reward_model():
    config = build().config
    config.pad_token_id, config.num_labels = 3, 1
    model = shake(transformers.AutoModelForSequenceClassification.from_config(config))
    assert (
        skipped(model, lambda model, batch: model(**inputs(batch)).logits.exp().sum(), stacked(conversations())) > 0.5
    )


def test_question_answering_scores_its_padding():
    def loss_fn(model, batch):
        return model(**inputs(batch), start_positions=torch.arange(6), end_positions=torch.arange(6) + 2).loss

    model = shake(transformers.AutoModelForQuestionAnswering.from_config(build().config))
    assert skipped(model, loss_fn, stacked(conversations())) > 0.2


def test_rope_that_scales_with_the_longest_position_still_sees_the_paddings():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = build(rope_parameters=rope, max_position_embeddings=32)
    assert skipped(model, own_loss, stacked(conversations(), length=90)) > 0.5


def _with_hook():
    model = build()
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + output.mean(1, keepdim=True))
    return model


def _with_scaled_embedding_gradients():
    model = build()
    model.model.embed_tokens.scale_grad_by_freq = True
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build(attention_dropout=0.3), "random numbers"),
        (lambda: build("mixtral", router_jitter_noise=0.1), "random numbers"),
        (_with_hook, "a hook on layers.0"),
        (lambda: build(attention="eager"), "eager"),
        (lambda: build("opt", dropout=0.0, ffn_dim=8, word_embed_proj_dim=16), "counts positions"),
        (lambda: build("bloom"), "attention"),
        (_with_scaled_embedding_gradients, "scale_grad_by_freq"),
    ],
    ids=["dropout", "jitter", "hook", "eager", "positions from the mask", "own attention", "token frequencies"],
)
def test_where_skipping_would_change_the_result_the_call_is_the_models_own(make, reason):
    batch = stacked(conversations(), left=2)
    model, plain = make(), make()
    torch.manual_seed(1)
    expected = plain_gradients(plain, own_loss, [batch])[1]
    engine = start(model)
    torch.manual_seed(1)
    engine.forward_backward(own_loss, [batch])
    assert_gradients_equal(engine.full_gradients(), expected)
    assert engine.skipped_share() == 0
    assert reason in engine.skipping.reason


class PenalisedMLP(LlamaMLP):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        self.penalty = hidden.abs().mean()
        return self.down_proj(hidden)


class PenalisedModel(transformers.LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.layers:
            layer.mlp = PenalisedMLP(config)


def _with_penalty(model, batch):
    return model(**batch).loss + sum(vars(layer.mlp).pop("penalty") for layer in model.model.layers)


def test_a_custom_architecture_may_add_to_the_loss_unless_it_is_marked():
    def make():
        model = build()
        model.model = PenalisedModel(model.config)
        return model

    assert skipped(make(), _with_penalty, stacked(conversations())) == 0
    marked = make()
    marked.model.gradloom_tokenwise = True
    assert skipped(marked, own_loss, stacked(conversations())) > 0.5


def test_a_patched_class_may_add_to_the_loss():
    with patch.object(LlamaMLP, "forward", PenalisedMLP.forward):
        assert skipped(build(), _with_penalty, stacked(conversations())) == 0


def test_a_global_hook_may_add_to_the_loss():
    def keep_penalty(module, args, output):
        if isinstance(module, LlamaMLP):
            module.penalty = output.square().mean()

    with torch.nn.modules.module.register_module_forward_hook(keep_penalty):
        assert skipped(build(), _with_penalty, stacked(conversations())) == 0


def test_a_hook_that_changes_the_decoders_tokens():
    def change(module, args, kwargs):
        return args, kwargs | {"input_ids": (kwargs["input_ids"] + torch.arange(6)[:, None]) % 37}

    model = build()
    model.model.register_forward_pre_hook(change, with_kwargs=True)
    check_parity(model, oracle=own_loss, batches=lambda _: [stacked(conversations())])


def test_text_through_a_multimodal_model():
    text = {key: getattr(build().config, key) for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
    text |= {"model_type": "llama", "num_attention_heads": 2, "intermediate_size": 8, "initializer_range": 0.1}
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=40)
    assert check_parity(shake(transformers.LlavaForConditionalGeneration(config)))[1] > 0.5


@pytest.mark.parametrize("score", [gradloom.causal_lm_loss, gradloom.token_logprobs])
def test_the_head_runs_only_on_scored_tokens(score):
    batch = stacked(conversations())
    batch["completion_mask"] = (torch.arange(47) >= 30).expand(6, -1).long()
    rows, logits = [], ChunkedHead.logits
    with patch.object(ChunkedHead, "logits", lambda self, x, *rest: rows.append(len(x)) or logits(self, x, *rest)):
        score(build(), batch)
    scored = int((batch["completion_mask"] * batch["attention_mask"]).sum())
    assert scored <= rows[0] < scored + 16


def test_evaluation_and_a_batch_of_pure_padding():
    empty = stacked(conversations())
    empty["attention_mask"].zero_()
    empty["labels"].fill_(-100)
    loss, expected = plain_gradients(build(), loss_by_document, mixed())
    engine = start(build())
    torch.testing.assert_close(engine.evaluate(gradloom.causal_lm_loss, [*mixed(), empty]).loss, loss.float())
    engine.forward_backward(gradloom.causal_lm_loss, [empty, *mixed()])
    assert_gradients_equal(engine.full_gradients(), expected)

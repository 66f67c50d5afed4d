"""Padding, packed documents and windows, for the common decoders."""

from types import MethodType

import pytest
import torch

from gradloom import GradloomError, UsageError, causal_lm_loss
from gradloom.loss.mtp import add_mtp
from gradloom.model.families import DECODERS
from tests.loss.common import rows_of_logits
from tests.tiny import assert_same, loss_by_document, own_loss, packed, padded, text, tiny

KINDS = """
apertus arcee cohere cohere2 deepseek_v3 exaone4 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gpt_oss
granite granitemoe helium llama ministral ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmoe phi phi3 phimoe
qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2
""".split()  # noqa: SIM905


def windowed(kind, attention=None):
    """Every config gets the window's keys: a decoder that ignores them must be treated so."""
    layer_types = ["sliding_attention", "full_attention"]
    return tiny(kind, attention=attention, sliding_window=3, use_sliding_window=True, layer_types=layer_types)


def packed_and_padded():
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, 7:] = 0
    batch = packed()
    return {**batch, "attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def test_every_listed_decoder_is_tested():
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    assert sorted(MODEL_MAPPING_NAMES[kind] for kind in KINDS) == sorted(DECODERS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.tiers(
    quick=["cohere2", "gemma", "granitemoe", "llama", "mistral", "mixtral", "olmo2", "stablelm"], thorough=0
)
def test_a_common_decoder(kind):
    model = windowed(kind).eval()  # PhiMoE samples its experts in training
    assert_same(model, causal_lm_loss, loss_by_document, text(), text(length=3), packed_and_padded())
    assert rows_of_logits(model, text()) == 4

    add_mtp(model)
    _, _, together = causal_lm_loss(model, packed())
    pieces = [(0, slice(0, 5)), (0, slice(6, 9)), (1, slice(0, 2)), (1, slice(2, 9))]
    apart = [{key: packed()[key][row, None, span] for key in ("input_ids", "labels")} for row, span in pieces]
    expected = sum(causal_lm_loss(model, batch)[2]["mtp_1_loss"][0] for batch in apart)
    torch.testing.assert_close(together["mtp_1_loss"][0], expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral"])
def test_padding_and_packing(kind, attention):
    assert_same(windowed(kind, attention), causal_lm_loss, loss_by_document, text(), padded(), packed())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_given_labels_are_scored_as_the_model_scores_them(attention):
    assert_same(tiny(attention=attention), causal_lm_loss, own_loss, {**padded(), "labels": text(3)["input_ids"]})


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "mistral"])
def test_a_plain_batch_gets_no_mask_even_in_a_graph_capture(kind, capturing, monkeypatch):
    model, masks, attend = tiny(kind, sliding_window=9), [], torch.nn.functional.scaled_dot_product_attention

    def spy(*args, attn_mask=None, is_causal=False, **kwargs):
        masks.append((attn_mask, is_causal))
        return attend(*args, attn_mask=attn_mask, is_causal=is_causal, **kwargs)

    causal_lm_loss(model, text())  # The first call probes.
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: capturing)
    causal_lm_loss(model, text())
    assert masks == [(None, True)] * 2


def test_a_mask_of_four_dimensions_is_the_callers_own():
    mask = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril().triu(-2)
    assert_same(tiny(), causal_lm_loss, own_loss, {**text(), "attention_mask": mask})


def test_a_model_that_numbers_its_own_tokens_refuses_packed_documents():
    model = tiny("bloom")
    assert_same(model, causal_lm_loss, own_loss, text(), padded() | {"labels": text(3)["input_ids"]})
    with pytest.raises(UsageError, match="BloomForCausalLM can't keep them apart"):
        causal_lm_loss(model, packed())


@pytest.mark.parametrize("kind", ["gemma", "gemma3_text"])
def test_a_model_that_attends_to_later_tokens_keeps_its_mask_of_right_padding(kind):
    mask = torch.tensor([[1] * 5 + [0] * 4, [1] * 9])
    batch = {**text(), "attention_mask": mask, "labels": text()["input_ids"].masked_fill(mask == 0, -100)}
    assert_same(tiny(kind, use_bidirectional_attention=True), causal_lm_loss, own_loss, batch, text())


def test_a_model_whose_own_loss_does_not_shift():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "dropout": 0.0}
    assert_same(tiny("bart", **sizes), causal_lm_loss, loss_by_document, text())


def masks_given_to_attention(batch, monkeypatch):
    masks, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*args, attn_mask=None, **kwargs):
        masks.append(attn_mask)
        return attend(*args, attn_mask=attn_mask, **kwargs)

    causal_lm_loss(tiny(), batch)  # The first call probes.
    with monkeypatch.context() as patches:
        patches.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
        causal_lm_loss(tiny(), batch)
    return masks


@pytest.mark.parametrize(("real", "labelled", "dropped"), [(9, 9, True), (6, 6, True), (6, 7, True), (6, 8, False)])
def test_padding_on_the_right_needs_no_mask_unless_it_is_scored(real, labelled, dropped, monkeypatch):
    batch, at = text(), torch.arange(9).expand(2, 9)
    batch |= {"attention_mask": (at < real).long(), "labels": batch["input_ids"].masked_fill(at >= labelled, -100)}
    assert masks_given_to_attention(batch, monkeypatch) == [None] * 2 * dropped
    assert_same(tiny(), causal_lm_loss, own_loss, batch)


@pytest.mark.parametrize("batch", [padded(), packed(), packed_and_padded()], ids=["left", "packed", "both"])
def test_no_batch_gets_a_dense_mask(batch, monkeypatch):
    assert not masks_given_to_attention(batch, monkeypatch)


def test_eager_attention_scores_left_padding_as_the_model_does():
    batch = padded() | {"position_ids": torch.arange(9)[None]}
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same(tiny(attention="eager"), causal_lm_loss, own_loss, batch)


def own_attention(self, hidden_states, position_embeddings, attention_mask=None, **_):
    x = self.q_proj(hidden_states)[:, None]
    mixed = torch.nn.functional.scaled_dot_product_attention(x, x, x, attention_mask, is_causal=attention_mask is None)
    return self.o_proj(mixed[:, 0]), None


@pytest.mark.parametrize("how", ["instance", "subclass"])
def test_attention_that_was_changed_gets_a_dense_mask(how):
    model = tiny()
    attention = model.model.layers[1].self_attn
    if how == "instance":
        attention.forward = MethodType(own_attention, attention)
    else:
        attention.__class__ = type("Mine", (type(attention),), {"forward": own_attention})
    with pytest.warns(UserWarning, match="layers.1.self_attn was changed"):
        assert_same(model, causal_lm_loss, loss_by_document, packed(), padded())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_later_patch_of_transformers_is_honoured(attention, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.llama import modeling_llama

    model = tiny(attention=attention)
    causal_lm_loss(model, packed())
    table, name = (
        (ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa")
        if attention == "sdpa"
        else (vars(modeling_llama), "eager_attention_forward")
    )
    before = table[name]
    monkeypatch.setitem(table, name, lambda module, q, *args, **kwargs: before(module, q.tanh(), *args, **kwargs))
    assert_same(model, causal_lm_loss, loss_by_document, packed())


def test_a_hook_on_eager_attention_still_gets_its_weights():
    model, found = tiny(attention="eager"), []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: found.append(output[1]))
    with pytest.warns(UserWarning, match="dense mask"):
        causal_lm_loss(model, packed())
    assert found[0].shape == (2, 4, 9, 9)


def flattened(**options):
    from transformers import DataCollatorWithFlattening

    documents = [{"input_ids": text(seed, length=length)["input_ids"][0]} for seed, length in enumerate((5, 1, 4, 3))]
    return dict(DataCollatorWithFlattening(**options)(documents))


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("more", [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}], ids=["plain", "all"])
def test_documents_are_those_of_transformers_collator(start, more):
    batch = flattened(position_ids_start=start, **more)
    assert_same(tiny(use_cache=False), causal_lm_loss, own_loss, batch)
    with pytest.raises(UsageError, match="can't keep them apart"):
        causal_lm_loss(tiny("bloom"), flattened(position_ids_start=start))


@pytest.mark.parametrize("multiple", [None, 8])
@pytest.mark.parametrize("packing", [False, True])
def test_documents_are_those_of_trls_padding_free_collator(packing, multiple):
    pytest.importorskip("trl")
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    examples = [{"input_ids": ids} for ids in text(rows=3, length=6)["input_ids"].tolist()]
    for example, lengths in zip(examples, ([2, 4], [6], [3, 1, 2]), strict=True):
        example["labels"] = [*example["input_ids"][:4], -100, example["input_ids"][5]]
        if packing:
            example["seq_lengths"] = lengths
    batch = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True, pad_to_multiple_of=multiple)(examples)
    assert_same(tiny(), causal_lm_loss, own_loss, batch)
    assert_same(tiny(), causal_lm_loss, loss_by_document, batch)


@pytest.mark.parametrize("bounds", ["return_flash_attn_kwargs", "return_seq_idx"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_bounds_without_positions_mean_what_they_mean_to_the_model(kind, bounds):
    """Outside FlashAttention, transformers lets the documents of such a batch see each other."""
    batch = flattened(return_position_ids=False, **{bounds: True})
    assert_same(tiny(kind), causal_lm_loss, own_loss, batch)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt"])
def test_positions_that_skip_ahead_mean_what_they_mean_to_the_model(kind, masked):
    batch = text() | {"position_ids": torch.tensor([[0, 1, 2, 3, 20, 21, 22, 40, 41]])}
    batch |= {"attention_mask": torch.ones(2, 9, dtype=torch.long)} if masked else {}
    assert_same(tiny(kind, use_cache=False).eval(), causal_lm_loss, own_loss, batch)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 8.0], "factor": 2.0}


@pytest.mark.parametrize("switch", [6, 7])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_long_document_never_changes_the_rope_of_those_packed_beside_it(kind, switch):
    """The longest of the documents has seven tokens."""
    if kind == "longrope":
        model = tiny(rope_parameters=LONGROPE | {"original_max_position_embeddings": switch, "rope_theta": 100.0})
    else:
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        model = tiny(rope_parameters=rope, max_position_embeddings=switch)
    if switch == 7:
        assert_same(model, causal_lm_loss, loss_by_document, packed())
    else:
        with pytest.raises(UsageError, match="longer than 6 tokens, which changes RoPE"):
            causal_lm_loss(model, packed())


def test_a_model_with_another_objective_is_refused():
    import transformers

    sizes = {"hidden_size": 16, "decoder_ffn_dim": 8, "num_decoder_layers": 1, "num_decoder_attention_heads": 2}
    model = transformers.ProphetNetForCausalLM(transformers.ProphetNetConfig(vocab_size=37, **sizes))
    with pytest.raises(GradloomError, match="logits_ngram"):
        causal_lm_loss(model, text())

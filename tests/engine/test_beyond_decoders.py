"""Hugging Face models of other kinds, each with its own loss."""

import copy

import pytest
import torch
import transformers as hf

import gradloom
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.engine.zoo import BASIC, check, on
from tests.tiny import shake, tiny

_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.2,
    "num_labels": 3,
}


def _bert():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=37, max_position_embeddings=16, **_ENCODER))


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=37, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def _vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **_ENCODER))


def _resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[6, 10], depths=[2, 2], layer_type="basic", num_labels=3)
    return hf.ResNetForImageClassification(config)


def _moe():
    return tiny("mixtral", output_router_logits=True, num_local_experts=8)


def _sample(kind, seed):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(37, (3, 7), generator=generator), torch.randint(3, (3,), generator=generator)
    mask = torch.arange(7) < torch.tensor([[7], [4], [2]])
    if kind in (_vit, _resnet):
        return {"pixel_values": torch.randn(3, 3, 16, 16, generator=generator), "labels": labels}
    if kind is _moe:
        return {"input_ids": ids[:1, :3], "labels": ids[:1, :3], "use_cache": False}
    return {"input_ids": ids, "attention_mask": mask, "labels": ids[:, 2:].clone() if kind is _t5 else labels}


def _loss(model, batch):
    return model(**batch).loss


def _trains(layout, kind, **options):
    torch.manual_seed(0)
    model = shake(kind()).train()
    engine = check(model, layout, _loss, lambda r, s: [_sample(kind, 100 * s + 2 * r + i) for i in range(2)], **options)
    assert len(engine.blocks) >= 2


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("kind", [_bert, _t5, _vit, _resnet, _moe])
@pytest.mark.tiers(quick="_resnet-zero3", thorough=4)
def test_equals_plain(ranks, name, kind):
    on(ranks, name, _trains, kind)


@pytest.mark.parametrize("kind", [_bert, _t5, _vit, _resnet, _moe])
@pytest.mark.tiers(quick="_resnet")
def test_equals_plain_with_recompute(ranks, kind):
    on(ranks, "zero3x3", _trains, kind, recompute=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [_bert, _t5, _vit, _resnet, _moe])
def test_equals_plain_when_compiled(ranks, kind):
    on(ranks, "zero3", _trains, kind, compile=True)


def _batch_norm(layout):
    torch.manual_seed(0)
    model = _resnet().train()
    plain, mine = copy.deepcopy(model), [_sample(_resnet, 2 * torch.distributed.get_rank() + i) for i in range(2)]
    gradloom.parallelize(model, layout, recompute=True).forward_backward(_loss, mine)
    plain_gradients(plain, _loss, mine)
    assert_gradients_equal(dict(model.named_buffers()), dict(plain.named_buffers()))

    narrow = gradloom.parallelize(_resnet().train(), layout, dtype=torch.bfloat16)
    assert narrow.forward_backward(_loss, mine).loss.isfinite()
    dtypes = {("normalization" in name or "shortcut.1" in name, p.dtype) for name, p in narrow.model.named_parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}


def test_batch_norm_keeps_its_own_ranks_statistics_and_stays_fp32(ranks):
    on(ranks, "zero3", _batch_norm)

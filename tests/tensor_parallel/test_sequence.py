"""Model code that meets a sequence-sharded hidden state together with a tensor that has all tokens."""

import copy

import pytest
import torch
import transformers

import gradloom
from gradloom import GradloomError
from gradloom.testing import recorded
from tests.checkpoint.architectures import tiny_model
from tests.tensor_parallel.common import MLP_PLAN, Block, Net, check_parity, check_step, points, square_loss, start
from tests.tiny import own_loss, text

IMAGE = 36


def qwen3_vl():
    """Its decoder adds image features to the hidden state after each of its first two blocks."""
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    words = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "head_dim": 8}
    words |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    words["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen3VLConfig(text_config=words, vision_config=vision, image_token_id=IMAGE)
    torch.manual_seed(0)
    return transformers.Qwen3VLForConditionalGeneration(config)


def with_image():
    ids = text(rows=2, length=7)["input_ids"] % IMAGE
    ids[1, 2:4] = IMAGE
    pixels = torch.randn(8, 24, generator=torch.Generator().manual_seed(0))
    image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 4]])}
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int(), **image}


def images_and_text(checkpointing):
    model = qwen3_vl()
    plain = copy.deepcopy(model)
    if checkpointing == "transformers":
        model.gradient_checkpointing_enable()
    engine = start(model, sequence_parallel=True, recompute=checkpointing == "gradloom")
    assert engine.tensor_parallel.plan.sequence_parallel
    check_step(engine, plain, data=[with_image(), {"input_ids": text()["input_ids"] % IMAGE}])


@pytest.mark.parametrize("checkpointing", ["none", "gradloom", "transformers"])
@pytest.mark.tiers(quick="gradloom")
def test_image_features_that_are_added_between_blocks(ranks, checkpointing):
    ranks.run(2, images_and_text, checkpointing)


def gathers(**more):
    engine = start(tiny_model("llama"), sequence_parallel=True)
    with recorded() as events:
        engine.forward_backward(lambda model, batch: (model(**batch).logits.sum(), 1), [text() | more])
    return sum(event.phase == "launch" and event.kind == "all_gather" for event in events)


def test_a_batchs_other_tensors_cost_no_gathers(ranks):
    assert ranks.run(2, gathers, advantages=torch.ones(2, 8)) == ranks.run(2, gathers)


def recurrent_state():
    model = tiny_model("recurrent_gemma")
    plain = copy.deepcopy(model)
    own_loss(model, text())  # Its recurrent layers now keep tensors of this call.
    engine = start(model, sequence_parallel=True)
    check_step(engine, plain)
    model.zero_grad()
    check_step(engine, plain, gradloom.causal_lm_loss, oracle=own_loss)


@pytest.mark.thorough
def test_layers_that_keep_a_recurrent_state(ranks):
    ranks.run(2, recurrent_state)


class Gated(Block):
    def forward(self, x, gate):
        return super().forward(x) * gate


class GatesInBlocks(Net):
    def __init__(self):
        super().__init__(Gated)

    def forward(self, x):
        hidden = self.inp(x)
        for block in self.blocks:
            hidden = block(hidden, x[..., :1])
        return self.out(hidden)


class MasksBetweenBlocks(Net):
    def forward(self, x):
        hidden = self.inp(x)
        for block in self.blocks:
            hidden = block(hidden).clone()
            hidden[x[..., 0] > 0] = 0
        return self.out(hidden)


def refused_and_remedied(make):
    plan = {**MLP_PLAN, "blocks": "sequence_parallel"}
    engine = start(make(), sequence_parallel=True, tp_plan=plan)
    with pytest.raises(GradloomError, match=r"(?s)blocks\.0.*Turn sequence_parallel off"):
        engine.forward_backward(square_loss, points(1))
    check_parity(make(), square_loss, points(1), tp_plan=plan)


@pytest.mark.parametrize("make", [GatesInBlocks, MasksBetweenBlocks])
@pytest.mark.tiers(quick="MasksBetweenBlocks")
def test_a_shape_error_names_its_cause(ranks, make):
    ranks.run(2, refused_and_remedied, make)

"""A recomputed block draws the masks that its forward drew."""

import pytest
import torch

import gradloom
from gradloom import Layout
from gradloom.testing import assert_gradients_equal
from tests.tiny import packed, text, tiny


def _against_no_recompute(layout, device, dtype):
    for batch in (text(), packed()):
        found = []
        for recompute in (False, "selective"):
            model = tiny("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, n_embd=32).train()
            engine = gradloom.parallelize(model, layout, recompute=recompute, device=device, dtype=dtype)
            torch.manual_seed(1)
            engine.forward_backward(gradloom.causal_lm_loss, [batch])
            found.append(engine.full_gradients())
            engine.close()
        assert_gradients_equal(*found)


@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.tiers(quick=1)
def test_selective_recompute_with_dropout_in_attention(ranks, cp):
    ranks.run(cp, _against_no_recompute, Layout(cp=cp), "cpu", None)


@pytest.mark.gpu
def test_on_a_gpu():
    _against_no_recompute(Layout(), "cuda", torch.bfloat16)

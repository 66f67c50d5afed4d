"""Balancing when reentrant checkpointing repeats the layers of a call that has skipped tokens."""

import pytest
import torch

from gradloom.testing import assert_gradients_equal
from tests.skipping.common import build, conversations, stacked, start
from tests.tiny import own_loss


def second_step(loss_fn, batch, reentrant=True, **options):
    model = build("qwen2_moe")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    engine = start(model, balance="global", balance_rate=1.0, **options)
    engine.forward_backward(loss_fn, [batch])
    engine.optimizer(torch.optim.SGD, lr=0.0).step()
    engine.zero_grad()
    engine.forward_backward(loss_fn, [batch])
    return engine.full_gradients(), engine.expert_load


@pytest.mark.thorough
def test_a_later_call_without_gradients_changes_nothing():
    def with_reference(model, batch):
        result = own_loss(model, batch)
        with torch.no_grad():
            own_loss(model, batch)
        return result

    batch = stacked(conversations())
    gradients, load = second_step(with_reference, batch)
    expected, expected_load = second_step(own_loss, batch, unpad=False, share_prefixes=False)
    assert_gradients_equal(gradients, expected)
    torch.testing.assert_close(load, expected_load, rtol=0, atol=0)


def test_two_calls_that_share_prefixes_each_count_their_own_tokens():
    def two_calls(model, batch):
        return own_loss(model, batch)[0] + own_loss(model, {"input_ids": batch["input_ids"][:3]})[0]

    batch = {"input_ids": stacked(conversations())["input_ids"]}
    gradients, load = second_step(two_calls, batch)
    expected, expected_load = second_step(two_calls, batch, reentrant=False, unpad=False, share_prefixes=False)
    assert_gradients_equal(gradients, expected)
    torch.testing.assert_close(load, expected_load, rtol=0, atol=0)

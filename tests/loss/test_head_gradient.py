"""Under split units the chunked loss computes the head's gradient in the buffer from which it is sent."""

import pytest
import torch

import gradloom
from gradloom import Layout, causal_lm_loss
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.tiny import own_loss, text, tiny


def alone(loss, model, batch):
    return loss(model, batch)


def scaled(loss, model, batch):
    return loss(model, batch)[0] * -0.3


def hooked(loss, model, batch):
    total = loss(model, batch)[0]
    total.register_hook(lambda gradient: gradient.mul_(2))
    return total


def two_calls(loss, model, batch):
    return loss(model, batch)[0] * loss(model, text(77))[0] / 100


def one_call_unused(loss, model, batch):
    unused = loss(model, text(77))[0]
    return loss(model, batch)[0] + unused.detach()


def the_head_again(loss, model, batch):
    return loss(model, batch)[0] + model(**text(77)).logits.square().mean()


def looked_at_first(loss, model, batch):
    total = loss(model, batch)[0]
    (slope,) = torch.autograd.grad(total, model.lm_head.weight, retain_graph=True)
    return total * slope.norm() / 10


def _equals_plain(layout, use, tied):
    plain = tiny(tie_word_embeddings=tied)
    with hostile():
        engine = gradloom.parallelize(tiny(tie_word_embeddings=tied), layout)
        for step in range(2):
            batches = [text(10 * step + i) for i in range(4)]
            engine.forward_backward(lambda *call: use(causal_lm_loss, *call), batches[engine.data_rank :: 2])
            expected = plain_gradients(plain, lambda *call: use(own_loss, *call), batches)[1]
            assert_gradients_equal(engine.full_gradients(), expected)
            engine.zero_grad()


@pytest.mark.parametrize("use", [alone, scaled, hooked, two_calls, one_call_unused, the_head_again, looked_at_first])
@pytest.mark.tiers(quick="one_call_unused")
def test_equals_plain_whatever_becomes_of_the_loss(ranks, use):
    for layout, tied in ((Layout(zero=2), False), (Layout(zero=3), True), (Layout(weight_shards=2), True)):
        ranks.run(2, _equals_plain, layout, use, tied)


def _head_sized_allocations(layout):
    engine = gradloom.parallelize(tiny(vocab_size=4096), layout)
    for _ in range(2):
        with torch.profiler.profile(profile_memory=True) as profile:
            engine.forward_backward(causal_lm_loss, [text(rows=1), text(rows=1)])
        engine.zero_grad()
    events = profile.profiler.kineto_results.events()
    return sum(event.name() == "[memory]" and event.nbytes() == 4 * 4096 * 16 for event in events)


def test_it_takes_no_memory_of_its_own(ranks):
    # What the other rank sends of the root, with its two such matrices, is a little larger.
    assert ranks.run(2, _head_sized_allocations, Layout(zero=3)) == [0, 0]
    assert ranks.run(2, _head_sized_allocations, Layout(zero=1)) == [2, 2]

"""Checks and waits that ordinary training never needs, and whose loss would be silent."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradloom
from gradloom import GradloomError, Layout, RankError
from gradloom.testing import hostile, plain_gradients
from tests.engine.zoo import Block, batch, build, check, loss_fn, on


def _rounds_once(layout):
    engine = gradloom.parallelize(nn.Linear(1, 1, bias=False), layout, reduce_dtype=torch.bfloat16)
    # The first two ranks' sum is not a bf16 number.
    x = torch.full((1, 1), (256.0, 1.0, 0.0, 0.0)[engine.rank])
    engine.forward_backward(lambda model, x: (model(x).sum(), 0.25), [x])
    assert engine.full_gradients()["weight"] == 257


@pytest.mark.parametrize("name", ["hybrid1", "hybrid3", "gtp-zero0", "gtp-zero1"])
@pytest.mark.tiers(quick="hybrid3")
def test_only_the_first_of_two_reductions_rounds(ranks, name):
    on(ranks, name, _rounds_once)


class Idle(Block):
    def forward(self, x):
        # An expert that no token chose.
        return x + self.down(self.up(self.norm(x[:0])).tanh()).sum()


def _no_rows(layout):
    check(build(block=Idle), layout)


def test_a_layer_that_saw_no_rows_has_a_gradient_of_zeros(ranks):
    on(ranks, "zero3", _no_rows)


def _late_write(layout):
    model = build(tied=False)
    engine = gradloom.parallelize(model, layout, bucket_mib=0)
    weight = model.blocks[2].down.weight

    def write(_):
        gradloom.gradient_sink(weight).add(torch.ones(weight.shape))

    model.embed.register_forward_hook(lambda m, x, y: y.register_hook(write) and None)
    with pytest.raises(GradloomError, match=r"blocks\.2\.down\.weight arrived after"):
        engine.forward_backward(loss_fn, [batch(0)])
    engine.zero_grad()


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.tiers(quick="zero3")
def test_a_write_after_the_reduction_is_an_error(ranks, name):
    on(ranks, name, _late_write)


def test_an_infinite_loss_with_a_finite_gradient_skips_the_step():
    engine = gradloom.parallelize(build())
    engine.forward_backward(lambda m, b: loss_fn(m, b)[0] + torch.inf, [batch(0)])
    assert engine.step_skipped and engine.first_nonfinite() is None


def _one_rank_launches_more():
    engine = gradloom.parallelize(build(), Layout(zero=0, replicas=2), timeout=20)
    if dist.get_rank() == 1:
        engine.mesh.world.all_reduce(torch.ones(1), "something else")
    with pytest.raises(RankError, match="rank 1 ran the all_reduce of something else"):
        engine.forward_backward(loss_fn, [batch(0)])


def test_ranks_compare_their_collectives_before_a_gradient_is_used(ranks):
    ranks.run(2, _one_rank_launches_more)


def _forward_before_the_update(layout):
    model, plain = build(), build()
    with hostile():
        engine = gradloom.parallelize(model, layout, keep_gathered=True, prefetch_mib=1)
        optimizers = engine.optimizer(torch.optim.SGD, lr=0.5), torch.optim.SGD(plain.parameters(), lr=0.5)
        engine.forward_backward(loss_fn, [batch(0)])
        plain_gradients(plain, loss_fn, [batch(0)])
        with torch.no_grad():
            model(**batch(1))
            for optimizer in optimizers:
                optimizer.step()
            # Read outside of any module's call, while the new weights are still arriving.
            if layout.zero < 3 and layout.weight_shards == 1:
                torch.testing.assert_close(model.blocks[1].up.weight * 1, plain.blocks[1].up.weight)
            torch.testing.assert_close(model(**batch(1)), plain(**batch(1)))


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "gtp-zero1"])
@pytest.mark.tiers(quick="zero3")
def test_no_weight_from_before_the_update_is_seen_after_it(ranks, name):
    on(ranks, name, _forward_before_the_update)


class Overwriting(Block):
    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh().mul_(2))


def _in_place(layout):
    engine = gradloom.parallelize(build(block=Overwriting), layout)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.forward_backward(loss_fn, [batch(0)])
    engine.zero_grad()


def test_overwriting_a_saved_activation_is_refused_as_in_plain_pytorch(ranks):
    on(ranks, "zero3", _in_place)

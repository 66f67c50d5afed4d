"""Buffers that a forward updates, against DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradloom
from gradloom import Layout
from gradloom.testing import assert_gradients_equal
from tests.checkpoint.common import assert_same


class RunningMean(nn.Module):
    """Training uses its buffer too, so the gradient depends on whose it is. Each call makes a new tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        return x - self.mean


class FirstRows(nn.Linear):
    """Registers a buffer in its first forward, with as many rows as that has."""

    def forward(self, x):
        if not hasattr(self, "rows"):
            self.register_buffer("rows", x.detach().clone())
        return super().forward(x - self.rows.mean(0))


def build():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), RunningMean()) for _ in range(2)]
    return nn.Sequential(*blocks).double()


def inputs(seed, rows=6):
    return torch.randn(rows, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) + seed % 2


def loss_fn(model, x):
    return (model(x) - x).pow(2).mean()


def _against_ddp(layout):
    rank, plain = dist.get_rank(), build()
    engine = gradloom.parallelize(copy.deepcopy(plain), layout)
    models = (engine.model, nn.parallel.DistributedDataParallel(plain))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    for step in range(3):
        for model in models:
            with model.no_sync():
                loss_fn(model, inputs(10 * step + rank)).backward()
            loss_fn(model, inputs(10 * step + 2 + rank)).backward()
        assert_gradients_equal(engine.full_gradients(), {name: p.grad for name, p in plain.named_parameters()})
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        torch.testing.assert_close(*(model.eval()(inputs(rank)) for model in models))


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.tiers(quick=1)
def test_a_plain_loop_has_the_buffers_and_gradients_of_ddp(ranks, zero):
    ranks.run(2, _against_ddp, Layout(zero=zero))


def _evaluate_after_forwards(make):
    rank, engine = dist.get_rank(), gradloom.parallelize(make())
    with torch.no_grad():  # As when statistics are measured anew for averaged weights.
        engine.model(inputs(rank, rows=5 + rank))
    saved = make()
    saved(inputs(0, rows=5))
    assert_same(engine.full_state_dict(), saved.state_dict())
    engine.model.eval()
    expected = sum(loss_fn(saved.eval(), inputs(4 + other)) for other in range(2)) / 2
    assert float(engine.evaluate(loss_fn, [inputs(4 + rank)]).loss) == pytest.approx(expected.item(), rel=1e-6)


def _first_rows():
    torch.manual_seed(0)
    return FirstRows(4, 4).double()


@pytest.mark.parametrize("make", [build, _first_rows])
@pytest.mark.tiers(quick="_first_rows")
def test_evaluate_scores_the_model_that_is_saved(ranks, make):
    ranks.run(2, _evaluate_after_forwards, make)


def _own_buffers():
    rank, plain = dist.get_rank(), build()
    engine = gradloom.parallelize(build(), broadcast_buffers=False)
    engine.forward_backward(loss_fn, [inputs(rank)])
    engine.optimizer(torch.optim.SGD, lr=0.1).step()
    plain(inputs(rank))
    assert_same(dict(engine.model.named_buffers()), dict(plain.named_buffers()))


def test_ranks_can_keep_their_own_buffers(ranks):
    ranks.run(2, _own_buffers)


def _evaluate_after_uneven_forwards():
    engine = gradloom.parallelize(build().eval(), Layout(zero=3), negotiate=True, timeout=20)
    with torch.no_grad():
        for _ in range(1 + 2 * engine.rank):
            engine.model(inputs(0))
    expected = loss_fn(build().eval(), inputs(0)).item()
    assert float(engine.evaluate(loss_fn, [inputs(0)]).loss) == pytest.approx(expected)


def test_a_rank_serves_the_others_forwards_before_it_evaluates(ranks):
    ranks.run(2, _evaluate_after_uneven_forwards)

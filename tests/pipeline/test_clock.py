"""The runner itself, on a simulated clock. Each of a layer's three GEMMs takes one tick, and nothing else takes any."""

import weakref
from unittest.mock import patch

import pytest
import torch
from torch import nn

from gradloom.grads import linear
from gradloom.pipeline.links import Links
from tests.pipeline.common import start


class Clock(linear.Gemm):
    def __init__(self):
        self.now = self.busy = self.most_held = 0
        self._inputs = weakref.WeakSet()

    def _tick(self):
        self.now, self.busy = self.now + 1, self.busy + 1

    def forward(self, x, *args):
        self._tick()
        self._inputs.add(x.untyped_storage())
        self.most_held = max(self.most_held, len(self._inputs))
        return super().forward(x, *args)

    def dgrad(self, *args):
        self._tick()
        return super().dgrad(*args)

    def wgrad(self, *args):
        self._tick()
        super().wgrad(*args)


class OneGemm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.linear(x + 1)


def _simulated(schedule):
    clock, send, take = Clock(), Links.send, Links.take

    def arrival(links, action):
        (time, header), tensors = take(links, action)
        clock.now = max(clock.now, time)
        return header, tensors

    with patch.object(linear, "GEMM", clock):
        engine = start(nn.Sequential(*(OneGemm() for _ in range(8))), schedule)
    with (
        patch.object(Links, "send", lambda links, to, header, tensors: send(links, to, (clock.now, header), tensors)),
        patch.object(Links, "take", arrival),
    ):
        batches = [torch.ones(2, 4, requires_grad=True) for _ in range(8)]
        engine.forward_backward(lambda model, x: model(x).sum(), batches)
    return clock.now, clock.busy, clock.most_held


@pytest.mark.parametrize(("schedule", "idle", "held"), [("1f1b", 0.27, 8), ("interleaved", 0.16, 11), ("zbv", 0.06, 8)])
@pytest.mark.tiers(quick="interleaved-0.16-11")
def test_four_stages_and_eight_micro_batches(ranks, schedule, idle, held):
    ends, busy, most_held = zip(*ranks.run(4, _simulated, schedule), strict=True)
    assert set(busy) == {8 * 2 * 3}
    assert 1 - busy[0] / max(ends) == pytest.approx(idle, abs=0.005)
    assert max(most_held) == held

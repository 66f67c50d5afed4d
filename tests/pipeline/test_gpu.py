"""Pipelines on NCCL ranks."""

import warnings
from unittest.mock import patch

import pytest
import torch
from torch import nn

import gradloom
from gradloom.pipeline.links import Links
from tests.pipeline.common import SCHEDULES, check_parity, check_random_numbers, deep, mixed, squares, start
from tests.tiny import loss_by_document

pytestmark = pytest.mark.gpu


def _parity(schedule, options):
    with warnings.catch_warnings(action="ignore"):
        model = deep(depth=8, tie_word_embeddings=True)
        check_parity(model, schedule, (6, 6, 6, 2), gradloom.causal_lm_loss, loss_by_document, mixed, **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("size", "options"),
    [(2, {}), (3, {"recompute": True}), (4, {"pp": 2, "zero": 3}), (4, {"pp": 2, "tp": 2, "sequence_parallel": True})],
)
def test_gradients(gpu_ranks, size, options, schedule):
    gpu_ranks.run(size, _parity, schedule, options)


def test_random_numbers(gpu_ranks):
    gpu_ranks.run(2, check_random_numbers, "zbv", {"recompute": True})


class _Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return x + self.linear(x).tanh()


def _blocking(schedule):
    send = Links.send

    def blocking(links, to, header, tensors):
        send(links, to, header, tensors)
        torch.cuda.synchronize()

    torch.manual_seed(0)
    # 32 MiB each. A send that fits in NCCL's buffers may end before it is received.
    large = [torch.randn(1 << 17, 64) for _ in range(4)]
    engine = start(nn.Sequential(*(_Wide() for _ in range(4))), schedule, timeout=40)
    with patch.object(Links, "send", blocking):
        blocked = engine.forward_backward(squares, large).loss, engine.full_gradients()
    engine.model.zero_grad()
    torch.testing.assert_close(blocked, (engine.forward_backward(squares, large).loss, engine.full_gradients()))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.tiers(thorough="1f1b")
def test_a_host_that_waits_for_each_send_does_not_deadlock(gpu_ranks, schedule):
    gpu_ranks.run(2, _blocking, schedule)

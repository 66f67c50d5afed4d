"""Pipelines on NCCL ranks."""

import warnings

import pytest

import gradloom
from tests.models.tiny import loss_by_document
from tests.pipeline.common import SCHEDULES, check_parity, deep
from tests.pipeline.test_custom_models import _random_numbers
from tests.pipeline.test_gradients import mixed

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
    gpu_ranks.run(2, _random_numbers, "zbv", {"recompute": True})

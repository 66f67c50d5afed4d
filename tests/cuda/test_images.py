"""What gradloom adds for images on a GPU. A tower's own code, which reads the device, is left out."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from gradloom import Layout
from gradloom.attention import flash
from gradloom.loss import images
from tests.cuda import null
from tests.cuda.models import Run
from tests.cuda.neighbours import simulated_neighbours
from tests.cuda.races import checking_races
from tests.cuda.routing import even_routing
from tests.images.models import batch_of, build

pytestmark = pytest.mark.usefixtures("job")


@pytest.fixture(autouse=True)
def _without_values_or_convolutions_in_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")


def pinned(family, rows):
    return {key: value.pin_memory() for key, value in batch_of(family, rows, padding=40)[0].items()}


@contextmanager
def without_qwens_tower(model, batch):
    """Its shapes depend on values on the device."""
    model.model.visual.requires_grad_(False)
    features = [torch.zeros(int(batch["mm_token_type_ids"].sum()), 32, dtype=torch.bfloat16, device="cuda")]
    tower = BaseModelOutputWithDeepstackFeatures(pooler_output=features, deepstack_features=[features] * 2)
    with (
        patch.object(type(model.model), "get_image_features", lambda *_, **__: tower),
        patch.object(type(model.model.language_model), "_deepstack_process", lambda _, hidden, *__: hidden),
    ):
        yield


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param(Layout(zero=3), {"cuda_graph": "auto"}, id="zero3"),
        pytest.param(Layout(cp=2), {"recompute": "selective"}, id="cp"),
        pytest.param(Layout(tp=2, sequence_parallel=True, zero=3), {}, id="tp"),
        pytest.param(Layout(zero=1), {"compile": True}, id="compiled", marks=pytest.mark.slow),
    ],
)
def test_images_are_seen_both_ways_by_flash_attention_with_no_race_or_graph(layout, options):
    def step(rows):
        run.batches = [pinned("gemma3", rows)]
        types = run.batches[0]["token_type_ids"]
        flags = (types & types.roll(-1, 1)).to(torch.uint8)  # What a real device would give.
        with patch.object(images, "_sees_next", lambda *args, read=images._sees_next: read(*args) | flags):
            run.steps(1)

    with Run(layout, build("gemma3").cuda(), **options) as run:
        for seed in range(3):
            step([[(seed, 1), (2, 0), (3, 2 + seed)], [(4, 2)]])
        compiled = counters["stats"]["unique_graphs"]
        with checking_races(), null.counting() as counts, patch.object(flash, "forward", wraps=flash.forward) as kernel:
            step([[(7, 3), (8, 3)], [(9, 1)]])
    assert kernel.call_count >= 2 * 4 and counts["capture"] == counts["replay"] == 0
    assert counters["stats"]["unique_graphs"] == compiled


@pytest.mark.parametrize(
    ("family", "layout", "dispatches"),
    [
        pytest.param("qwen3_vl", Layout(zero=3), 0, id="zero3"),
        pytest.param("qwen3_vl", Layout(cp=2), 0, id="cp"),
        pytest.param("qwen3_vl", Layout(tp=2, sequence_parallel=True), 0, id="tp"),
        pytest.param("qwen3_vl_moe", Layout(ep=4, zero=3), 2, id="ep"),
    ],
)
def test_positions_on_three_axes_add_no_sync(family, layout, dispatches):
    model = build(family, num_hidden_layers=2).cuda()
    batch = pinned(family, [[(1, 1), (2, 0), (3, 3)], [(4, 2)]])
    with without_qwens_tower(model, batch), even_routing(), Run(layout, model) as run:
        run.batches = [batch]
        run.steps(5)
        with checking_races(), null.counting() as counts:
            run.steps(1)
    # The model prints its number of image tokens into a message, in case it is wrong.
    assert counts["host sync"] + counts["event sync"] == 1 + dispatches


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_first_stage_sends_micro_batches_with_and_without_images_with_no_race(family):
    """Qwen's later blocks need features from the tower too. Gemma's tower is trained."""
    model = build(family).cuda()
    batches = [pinned(family, rows) for rows in ([[(1, 1), (2, 0)], [(4, 2)]], [[(7, 0), (8, 0)]])]
    with (
        without_qwens_tower(model, batches[0]) if family == "qwen3_vl" else nullcontext(),
        simulated_neighbours(),
        Run(Layout(pp=2, zero=3), model, pp_cuts=[1]) as run,
    ):
        run.batches = batches * 2
        run.steps(3)
        with checking_races(), null.counting() as counts:
            run.steps(1)
    assert counts["exchange"] >= 2 * len(run.batches) and counts["gemm"] > 0

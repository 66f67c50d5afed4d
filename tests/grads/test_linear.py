"""The linear primitive: its three GEMMs, their merged form, and deferred weight gradients."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import Layout
from gradloom.grads import linear
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients, recorded
from tests.engine.zoo import batch, build, check, loss_fn, on, summed_loss
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny


class Counted(linear.Gemm):
    def __init__(self):
        self.calls = Counter()

    def forward(self, *args, **kwargs):
        self.calls["forward"] += 1
        return super().forward(*args, **kwargs)

    def dgrad(self, *args, **kwargs):
        self.calls["dgrad"] += 1
        return super().dgrad(*args, **kwargs)

    def wgrad(self, *args):
        self.calls["wgrad"] += 1
        super().wgrad(*args)


def _gemms(layout, merged):
    with patch.object(linear, "GEMM", gemm := Counted()):
        check(tiny(), layout, own_loss, lambda rank, step: [text(rank)], steps=1, merge_gemms=merged, bucket_mib=9)
    return gemm.calls


@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(tp=2), Layout(tp=2, sequence_parallel=True)], ids=str)
@pytest.mark.parametrize(("merged", "count"), [(False, 2 * 7 + 1), (True, 2 * 4 + 1)])
@pytest.mark.tiers(quick=1)
def test_every_linear_layer_runs_its_three_gemms_through_the_strategy(ranks, layout, merged, count):
    assert ranks.run(2, _gemms, layout, merged)[0] == dict.fromkeys(("forward", "dgrad", "wgrad"), count)


def _merged(layout, recompute, compile):
    with compiled_with("aot_eager") as seen:
        options = {"merge_gemms": True, "recompute": recompute, "compile": compile, "tp_overlap": layout.tp > 1 or None}
        check(tiny("qwen2", num_hidden_layers=3), layout, own_loss, lambda r, s: [text(2 * s + r)], **options)
        assert seen() == (int(compile), [])


@pytest.mark.parametrize(
    ("layout", "recompute", "compile"),
    [
        (Layout(zero=3), "selective", True),
        (Layout(zero=3), "selective", False),
        (Layout(zero=1), True, True),
        (Layout(tp=2), "selective", False),
        (Layout(tp=2, sequence_parallel=True), True, True),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_merged_gemms_with_recompute(ranks, layout, recompute, compile):
    ranks.run(2, _merged, layout, recompute, compile)


def _deferred(layout, backend):
    model, plain = build(), build()
    with (
        hostile(),
        compiled_with(backend or "eager"),
        patch.object(linear, "GEMM", gemm := Counted() if not backend else linear.GEMM),
    ):
        engine = gradloom.parallelize(model, layout, compile=bool(backend))
        step, ids = engine._step, batch(0)["ids"]
        logits = model(ids)
        # As a pipeline stage has it: a root that is no scalar, and its gradient from elsewhere.
        leaf = logits.detach().requires_grad_()
        (loss := summed_loss(leaf, ids)).backward()
        step.prepare()
        step.add_loss(loss, ids.numel(), {})
        with recorded() as events, step.backward_pass([logits], last=True, defer_wgrads=True):
            torch.autograd.backward(logits, leaf.grad)
            assert backend or (gemm.calls["dgrad"], gemm.calls["wgrad"]) == (7, 0)
            assert {event.kind for event in events} <= {"all_gather"}
        step.close()
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, [batch(0)])[1])


@pytest.mark.parametrize(
    ("name", "backend"), [("zero1", None), ("zero3", None), pytest.param("zero3", "inductor", marks=pytest.mark.slow)]
)
@pytest.mark.tiers(quick=1)
def test_any_autograd_call_may_run_in_a_pass_and_its_weight_gradients_may_wait(ranks, name, backend):
    on(ranks, name, _deferred, backend)

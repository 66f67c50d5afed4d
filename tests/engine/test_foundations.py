"""What further kinds of parallelism stand on: passes, the linear primitive, patches, the gradient's route."""

import copy
import io
import re
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import GradloomError, Layout
from gradloom.grads import linear
from gradloom.model.blocks import repeated_blocks
from gradloom.sharding.pool import Slot
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients, recorded
from tests.checkpoint.architectures import tiny_model
from tests.engine.zoo import batch, build, check, loss_fn, on, summed_loss
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

PACKAGE = Path(gradloom.__file__).parent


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
def test_any_autograd_call_may_run_in_a_pass_and_its_weight_gradients_may_wait(ranks, name, backend):
    on(ranks, name, _deferred, backend)


def _traces(model):
    return [
        (sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks), len(m._state_dict_pre_hooks))
        for m in model.modules()
    ] + [(type(p), p.grad, len(p._post_accumulate_grad_hooks or ())) for p in model.parameters()]


def _closed(layout):
    model = tiny()
    before = _traces(model)
    engine = check(model, layout, own_loss, lambda r, s: [text(r)], recompute=True, merge_gemms=layout.zero == 3)
    engine.forward_backward(own_loss, [text()])
    plain = tiny()
    plain.load_state_dict(engine.full_state_dict())
    with engine.gathered() if layout.zero == 3 or layout.weight_shards > 1 else nullcontext():
        engine.close()
    assert gradloom.Engine.of(model) is None and _traces(model) == before
    for each in (model, plain):
        plain_gradients(each, own_loss, [text(5)])
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_gradients_equal(copy.deepcopy(model).state_dict(), plain.state_dict())
    torch.save(model, io.BytesIO())
    check(model, Layout(zero=3), own_loss, lambda r, s: [text(r)]).close()
    with pytest.raises(GradloomError, match="Close that first"):
        gradloom.parallelize(model)


@pytest.mark.parametrize("name", ["zero0", "zero1", "zero2", "zero3", "gtp"])
def test_after_close_a_whole_model_is_plain_and_can_be_parallelized_again(ranks, name):
    on(ranks, name, _closed)


class Unreadable:
    def __init__(self, shape):
        self.shape = shape

    def __getitem__(self, _):
        raise OSError("the disk is gone")


def _failed(layout, kind):
    model, plain = tiny(kind), tiny(kind)
    before, name = _traces(model), "model.norm.weight"
    with pytest.raises(OSError, match="the disk is gone"):
        gradloom.parallelize(model, layout, weights={name: Unreadable(plain.get_parameter(name).shape)}, timeout=30)
    assert _traces(model) == before
    assert_gradients_equal(*(plain_gradients(each, own_loss, [text()])[1] for each in (model, plain)))


@pytest.mark.parametrize(("axes", "kind"), [({"tp": 2}, "llama"), ({"cp": 2, "ep": 2}, "qwen3_moe")])
def test_a_failure_to_read_the_weights_leaves_a_plain_model(ranks, axes, kind):
    ranks.run(2, _failed, Layout(zero=0, **axes), kind)


def _route(layout):
    """The files whose functions ever hold a view of a gradient's memory, from the first GEMM to the update."""
    engine = gradloom.parallelize(build(tied=False), layout)
    optimizer = engine.optimizer(torch.optim.AdamW)
    files, buffers = {}, {bucket.accumulator.untyped_storage().data_ptr() for bucket in engine._sharder.buckets}

    def holds(value, depth=3):
        if isinstance(value, list | tuple):
            return depth and any(holds(item, depth - 1) for item in value)
        return type(value) is torch.Tensor and value.untyped_storage().data_ptr() in buffers

    def look(frame, event, result):
        path = Path(frame.f_code.co_filename)
        if event == "return" and path.is_relative_to(PACKAGE) and not path.name.endswith("_compat.py"):
            buffers.update(slot.tensor.data_ptr() for slot in engine._sharder.pools[1].slots.values())
            values = [result, *frame.f_locals.values()]
            if holds([*values, *(value.tensor for value in values if isinstance(value, Slot))]):
                files[path.relative_to(PACKAGE).as_posix()] = None

    for watched in (False, True):
        loss = loss_fn(engine.model, batch(0))[0]
        sys.setprofile(look if watched else None)
        try:
            engine.backward(loss)
            engine.clip_grad_norm_(1.0)
            optimizer.step()
        finally:
            sys.setprofile(None)
        optimizer.zero_grad()
    return list(files)


def test_the_docs_follow_the_route_that_a_gradient_takes(ranks):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    told = set(re.findall(r"`(\w+/\w+\.py)`", page.split("## A gradient")[1].split("\n## ")[0]))
    assert set(on(ranks, "zero3", _route)[0]) <= told and len(told) <= 10


def test_blocks_are_found_where_a_model_declares_only_their_parts():
    model = tiny_model("roberta-prelayernorm")
    assert list(repeated_blocks(model).values()) == list(model.roberta_prelayernorm.encoder.layer)

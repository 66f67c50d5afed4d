"""What further kinds of parallelism stand on: patches, the route of a gradient, and finding blocks."""

import copy
import io
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import gradloom
from gradloom import GradloomError, Layout
from gradloom.model.blocks import repeated_blocks
from gradloom.sharding.pool import Slot
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import tiny_model
from tests.engine.zoo import batch, build, check, loss_fn, on
from tests.tiny import own_loss, text, tiny

PACKAGE = Path(gradloom.__file__).parent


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
@pytest.mark.tiers(quick="zero1")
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
@pytest.mark.tiers(quick=1)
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

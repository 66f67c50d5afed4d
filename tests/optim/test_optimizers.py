import copy
import math

import pytest
import torch
from torch import optim

import gradloom
from gradloom import GradloomError, Layout, UsageError
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.engine.zoo import BASIC, batch, build, loss_fn, on, two_batches


def _groups(model):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    vectors = [param for param in model.parameters() if param.ndim == 1]
    return [{"params": matrices}, {"params": vectors, "lr": 0.003}]


def _both_step(engine, plain, step=0):
    engine.forward_backward(loss_fn, two_batches(engine.data_rank, step))
    return plain_gradients(plain, loss_fn, [b for r in range(engine.data_size) for b in two_batches(r, step)])[1]


def _assert_same_weights(engine, plain, **tolerance):
    assert_gradients_equal(engine.full_state_dict(), plain.state_dict(), **tolerance)


def _trains_like_plain(layout, classes):
    for cls in classes:
        model, plain = build(), build()
        with hostile():
            engine = gradloom.parallelize(model, layout, bucket_mib=2e-4)
            optimizers = engine.optimizer(cls, _groups(model), lr=0.01), cls(_groups(plain), lr=0.01)
            schedulers = [optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
            for step in range(3):
                _both_step(engine, plain, step)
                torch.testing.assert_close(
                    engine.clip_grad_norm_(0.5).cpu(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
                )
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            assert isinstance(optimizers[0], cls)
            _assert_same_weights(engine, plain)


@pytest.mark.parametrize("name", [*BASIC, "hybrid3", "gtp-zero1"])
@pytest.mark.tiers(quick="gtp-zero1")
def test_groups_schedulers_and_clipping(ranks, name):
    on(ranks, name, _trains_like_plain, [optim.AdamW, optim.SGD])


@pytest.mark.thorough
def test_every_elementwise_optimizer_on_uneven_and_empty_shards(ranks):
    classes = [optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta]
    on(ranks, "zero3x3", _trains_like_plain, [*classes, optim.Rprop, optim.ASGD])


def _other_optimizers(layout):
    if layout.zero:
        with pytest.raises(UsageError, match=r"Adafactor is not known.*embed\.weight"):
            gradloom.parallelize(build(), layout).optimizer(optim.Adafactor)
    else:
        _trains_like_plain(layout, [optim.Adafactor])


@pytest.mark.parametrize("name", ["zero0", "zero1"])
@pytest.mark.tiers(quick=1)
def test_an_optimizer_that_needs_whole_tensors_gets_them_or_is_refused(ranks, name):
    on(ranks, name, _other_optimizers)


def _norms(layout):
    plain = build()
    engine = gradloom.parallelize(build(), layout)
    for order in (1, 2, 3.5, math.inf):
        _both_step(engine, plain)
        for limit in (1e3, 0.1, 0.05):
            expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit, order)
            torch.testing.assert_close(engine.clip_grad_norm_(limit, order).cpu(), expected)
        assert_gradients_equal(engine.full_gradients(), {name: p.grad for name, p in plain.named_parameters()})
        engine.zero_grad()


@pytest.mark.parametrize("name", ["zero0", "zero1x3", "hybrid3", "gtp-zero0"])
@pytest.mark.tiers(quick="gtp-zero0")
def test_any_norm_is_global_and_clipping_twice_compounds(ranks, name):
    on(ranks, name, _norms)


def _bf16_masters(layout):
    model = build()
    before = copy.deepcopy(model.state_dict())
    engine = gradloom.parallelize(model, layout, dtype=torch.bfloat16)
    assert all(torch.equal(value, before[name]) for name, value in engine.full_state_dict().items())
    optimizer = engine.optimizer(optim.SGD, lr=0.01)
    for step in range(2):
        engine.forward_backward(loss_fn, two_batches(engine.data_rank, step))
        before, gradients = engine.full_state_dict(), engine.full_gradients()
        optimizer.step()
        optimizer.zero_grad()
        after = engine.full_state_dict()
        with engine.gathered():
            for name, param in model.named_parameters():
                torch.testing.assert_close(after[name], before[name] - 0.01 * gradients[name], rtol=1e-6, atol=1e-9)
                assert torch.equal(param.cpu(), after[name].bfloat16())


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="gtp")
def test_bf16_weights_follow_fp32_masters(ranks, name):
    on(ranks, name, _bf16_masters)


def _two_optimizers(layout):
    model, plain = build(), build()
    engine = gradloom.parallelize(model, layout)
    ours, theirs = (
        [make(optim.AdamW, m.blocks.parameters(), lr=0.01), make(optim.SGD, m.embed.parameters(), lr=0.1)]
        for m, make in ((model, engine.optimizer), (plain, lambda cls, *args, **kwargs: cls(*args, **kwargs)))
    )
    for step in range(2):
        _both_step(engine, plain, step)
        for optimizer in (*ours, *theirs):
            optimizer.step()
            optimizer.zero_grad()
    _assert_same_weights(engine, plain)
    _both_step(engine, plain)
    ours[0].zero_grad()
    with pytest.raises(GradloomError, match="zero_grad"):
        _both_step(engine, plain)


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.tiers(quick="zero3")
def test_two_optimizers_share_a_step(ranks, name):
    on(ranks, name, _two_optimizers)


def _frozen_later(layout):
    model, plain = build(), build()
    engine = gradloom.parallelize(model, layout)
    optimizers = engine.optimizer(optim.AdamW, lr=0.01), optim.AdamW(plain.parameters(), lr=0.01)
    for step in range(3):
        for each in (model, plain):
            each.blocks[1].requires_grad_(step != 1)
        expected = _both_step(engine, plain, step)
        assert_gradients_equal(engine.full_gradients(), expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    _assert_same_weights(engine, plain)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="zero3")
def test_a_block_may_be_frozen_for_a_while(ranks, name):
    on(ranks, name, _frozen_later)


def test_bad_arguments_are_named():
    engine = gradloom.parallelize(build(), Layout())
    weight = engine.model.embed.weight
    for args, message in [
        ((optim.LBFGS,), "LBFGS"),
        ((optim.SGD([torch.zeros(1)]),), "optimizer class"),
        ((optim.SGD, [torch.zeros(3)]), "not a parameter"),
        ((optim.SGD, [weight, weight]), "twice"),
        ((optim.SGD, {weight}), "list"),
    ]:
        with pytest.raises(UsageError, match=message):
            engine.optimizer(*args)


def test_results_are_not_overwritten_by_later_steps():
    engine = gradloom.parallelize(build())
    optimizer = engine.optimizer(optim.SGD, lr=0.5)
    seen = []
    for step in range(3):
        result = engine.forward_backward(lambda m, b: (*loss_fn(m, b), {"ids": (b["ids"].sum(), 2)}), [batch(0, step)])
        tensors = result.loss, result.count, result.metrics["ids"], engine.clip_grad_norm_(1.0)
        assert tensors[2] == batch(0, step)["ids"].sum() / 2 and all(tensor.ndim == 0 for tensor in tensors)
        seen += [(tensor, tensor.item()) for tensor in tensors]
        optimizer.step()
        optimizer.zero_grad()
    assert all(tensor.item() == value for tensor, value in seen)

"""Changes through `.data`, which no version counter shows."""

import copy
import gc
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.engine.refusals import refused
from tests.engine.replay import taped
from tests.engine.zoo import Block, batch, build, check, loss_fn, on
from tests.tensor_parallel.common import compiled_with


def _train(engine, optimizer):
    engine.forward_backward(loss_fn, [batch(0)])
    optimizer.step()
    optimizer.zero_grad()


def _swapped_out(layout, action, folder):
    model = build()
    with taped() as graphs:
        engine = gradloom.parallelize(model, layout, cuda_graph=action == "replay")
        optimizer = engine.optimizer(torch.optim.SGD, lr=0.1)
        engine.save(folder)
        for _ in range(4 if action == "replay" else 1):
            _train(engine, optimizer)
        trained, replays = engine.full_state_dict(), graphs.replays
        with engine.gathered() if layout.zero == 3 else nullcontext():
            backups = {param: param.data for param in model.parameters()}
            for param in backups:
                param.data = param.data / 2
        if action == "load":
            engine.load(folder)
        elif action in ("step", "replay"):
            _train(engine, optimizer)
        else:
            getattr(engine, action)()
    assert graphs.replays == replays + (action == "replay")
    with engine.gathered() if layout.zero == 3 else nullcontext():
        for param, backup in backups.items():
            param.data = backup
        torch.testing.assert_close(dict(model.state_dict()), trained, rtol=0, atol=0)
    if action != "close":
        torch.testing.assert_close(engine.full_state_dict(), trained, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["zero0", "zero1", "zero3"])
@pytest.mark.tiers(quick="zero1")
def test_a_backup_of_the_weights_outlives_whatever_takes_over_the_assigned_ones(ranks, name, tmp_path):
    for action in ("step", "load", "replay", "check_replicas", *["close"] * (name != "zero3")):
        on(ranks, name, _swapped_out, action, tmp_path / action)


def test_assigning_in_every_step_leaves_other_aliases_alone_and_searches_only_once():
    model = build()
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, device="cpu")
    optimizers = engine.optimizer(torch.optim.SGD, lr=0.1), torch.optim.SGD(plain.parameters(), lr=0.1)
    follower = model.embed.weight.data
    with patch.object(gc, "get_objects", wraps=gc.get_objects) as searches:
        for _ in range(3):
            for each in (model, plain):
                each.blocks[0].up.weight.data = each.blocks[0].up.weight.data * 0.5
            _train(engine, optimizers[0])
            plain_gradients(plain, loss_fn, [batch(0)])
            optimizers[1].step()
    assert searches.call_count == 1
    assert_gradients_equal(engine.full_state_dict(), plain.state_dict())
    assert torch.equal(follower, model.embed.weight)


class Decaying(Block):
    def forward(self, x):
        self.up.weight.data[0].mul_(0.5)
        return super().forward(x)


class Reassigning(Block):
    def forward(self, x):
        self.norm.weight.data = self.norm.weight.data * 0.5
        return super().forward(x)


class DecayingInAHook(Block):
    def __init__(self, width):
        super().__init__(width)
        self.up.register_forward_pre_hook(lambda layer, _: (layer.weight.data.mul_(0.5), None)[1])


class ClampingAfterwards(Block):
    def forward(self, x):
        y = super().forward(x)
        self.norm.weight.data.clamp_(max=0.5)
        return y


class WithABuffer(Decaying):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("unused", torch.ones(1))


class Untraced(Decaying):
    forward = torch.compiler.disable(Decaying.forward)


class Clamping(Block):
    def forward(self, x):
        self.norm.weight.data.clamp_(max=0.5)
        return super().forward(x * self.norm.bias.data.new_ones(()))


def _recomputed(layout, block, **options):
    engine = gradloom.parallelize(build(block=block), layout, **options)
    refused(r"blocks\.\d changes its own parameters", engine.forward_backward, loss_fn, [batch(0)])
    engine.zero_grad()
    return engine


def _recomputed_eagerly(layout, recompute):
    for block in (Decaying, Reassigning, DecayingInAHook, ClampingAfterwards):
        _recomputed(layout, block, recompute=recompute)
    engine = check(build(block=Clamping), layout, recompute=True)
    with engine.gathered():
        assert {type(param) for param in engine.model.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize(("name", "recompute"), [("one", "selective"), ("zero3", True), ("gtp", True)])
@pytest.mark.tiers(quick=1)
def test_recompute_refuses_a_change_through_data_unless_it_is_idempotent(ranks, name, recompute):
    on(ranks, name, _recomputed_eagerly, recompute)


@pytest.mark.thorough
@pytest.mark.parametrize("block", [Reassigning, WithABuffer, Untraced])
def test_so_does_recompute_of_compiled_blocks(block):
    with compiled_with("aot_eager"):
        _recomputed(gradloom.Layout(), block, recompute=True, compile=True, device="cpu")

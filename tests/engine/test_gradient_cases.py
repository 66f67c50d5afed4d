"""Ways in which training libraries have given wrong gradients. Each runs under every layout."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradloom import GradloomError, RankError
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.comm.transports import as_on_gpus
from tests.engine.cases import (
    CASES,
    branches_in_opposite_orders,
    one_function_saves_the_frozen_weights_of_many_units,
    ranks_skip_blocks,
)
from tests.engine.zoo import (
    BASIC,
    LAYOUTS,
    VOCAB,
    WIDTH,
    Block,
    Net,
    batch,
    build,
    check,
    loss_fn,
    on,
    start,
    summed_loss,
    two_batches,
)


def _variants(layout, case):
    case(layout)
    case(layout, fuse_wgrad=False, recompute=True, bucket_mib=0)
    as_on_gpus(case, layout, recompute=True, bucket_mib=100)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.tiers(quick="ranks_skip_blocks-zero1x3", thorough=2 * len(CASES) - 1)
def test_equals_plain(ranks, name, case):
    on(ranks, name, _variants, case)


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3x3", "hybrid3", "gtp"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.tiers(slow=2 * len(CASES))
def test_equals_plain_when_compiled(ranks, name, case, recompute):
    on(ranks, name, _compiled, case, recompute)


@pytest.mark.parametrize("name", ["zero3", "gtp"])
@pytest.mark.tiers(quick=1)
def test_a_weight_that_backward_has_unpacked_keeps_its_slot(ranks, name):
    on(ranks, name, one_function_saves_the_frozen_weights_of_many_units)


def _compiled(layout, case, recompute):
    torch.compiler.reset()
    case(layout, compile=True, recompute=recompute)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.tiers(thorough=len(LAYOUTS))
def test_equals_plain_on_nccl(gpu_ranks, name, case):
    on(gpu_ranks, name, case, negotiate=True)


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.embed = nn.Parameter(torch.tensor(2.0)), nn.Embedding(2, 2)


def _accumulates(layout):
    engine = start(Scalar(), layout)
    for _ in range(2):
        for x in (1.0, 10.0, 100.0):
            engine.backward((engine.model.w * x).sum(), last=x == 100)
        torch.testing.assert_close(engine.full_gradients()["w"], torch.tensor(111 / 3))
        engine.model.zero_grad()


class Exact(nn.Module):
    """With x as the upstream gradient, each weight's gradient is x."""

    def __init__(self):
        super().__init__()
        self.linear, self.embed = nn.Linear(1, 1, bias=False), nn.Embedding(1, 1)
        self.norm = nn.RMSNorm(1, eps=0.0)

    def forward(self, x):
        one = torch.ones_like(x)
        return ((self.linear(one) + self.norm(one) + self.embed(one.long()[0] * 0)) * x).sum()


def _sums_exactly(layout, wire):
    size = dist.get_world_size() // layout.tp
    for across_ranks, fuse in ((False, True), (True, True), (False, False)):
        with hostile():
            engine = start(Exact(), layout, dtype=torch.bfloat16, reduce_dtype=wire, fuse_wgrad=fuse)
            if across_ranks and size > 1:
                values = [{0: 256.0, size - 1: 1.0}.get(engine.data_rank, 0.0)]
            elif wire is None:
                values = [256.0, 1.0] if engine.data_rank == 0 else [0.0, 0.0]
            else:
                continue
            batches = [torch.full((1, 1), value) for value in values]
            engine.forward_backward(lambda m, x: (m(x), 0.5 / len(batches) / size * 2), batches)  # noqa: B023
            assert {float(g) for g in engine.full_gradients().values()} == {257.0}


def _different_seeds_and_shapes(layout):
    rank = dist.get_rank()
    model = build(seed=rank)
    model.register_buffer("mark", torch.tensor([float(rank)]))
    engine = start(model, layout)
    weights = engine.full_state_dict()
    assert all(torch.equal(weights[name], param) for name, param in build().named_parameters())
    with engine.gathered():
        assert torch.equal(model.blocks[0].up.weight.cpu(), weights["blocks.0.up.weight"])
    assert model.mark == 0
    if engine.world_size > 1:
        model = build()
        model.blocks[1].down = nn.Linear(2 * WIDTH + 1, WIDTH + (rank == 1), bias=False)
        with pytest.raises(RankError, match=r"blocks\.1\.down\.weight of shape \(6, 13\).*rank 1 has .*\(7, 13\)"):
            start(model, layout)


def _nan_on_one_rank(layout):
    engine = start(build(), layout)
    adam = engine.optimizer(torch.optim.AdamW, engine.model.blocks.parameters())
    sgd = engine.optimizer(torch.optim.SGD, [engine.model.embed.weight], lr=0.1, momentum=0.9)

    def state():
        tensors = [t for optimizer in (adam, sgd) for s in optimizer.state.values() for t in s.values()]
        return [t.clone() for t in (*tensors, *engine.full_state_dict().values())]

    def step(factor):
        engine.forward_backward(lambda m, b: loss_fn(m, b)[0] * factor, two_batches(engine.data_rank, 0))
        engine.clip_grad_norm_(1.0)
        for optimizer in (adam, sgd):
            optimizer.step()
            optimizer.zero_grad()
        return bool(engine.step_skipped)

    assert not step(1.0)
    before = state()
    assert step(float("nan") if engine.rank == engine.world_size - 1 else 1.0)
    assert engine.first_nonfinite() == "embed.weight"
    assert all(torch.equal(a, b) for a, b in zip(before, state(), strict=True))
    assert not step(1.0) and engine.first_nonfinite() is None
    assert not torch.equal(before[-1], state()[-1])


def _exception_in_backward(layout):
    model, plain = build(), build()

    def explode(_):
        raise ValueError("boom")

    with hostile():
        engine = start(model, layout, bucket_mib=0, timeout=60)
        optimizer = engine.optimizer(torch.optim.SGD, lr=0.1)
        for last in (True, False):
            hook = model.blocks[1].register_forward_hook(lambda m, x, y: y.register_hook(explode) and None)
            with pytest.raises(ValueError, match="boom"):
                engine.backward(loss_fn(model, batch(engine.data_rank))[0], last=last)
            hook.remove()
            with pytest.raises(GradloomError, match="zero_grad"):
                optimizer.step()
            optimizer.zero_grad()
            engine.forward_backward(loss_fn, two_batches(engine.data_rank, 0))
            everyone = [b for rank in range(engine.data_size) for b in two_batches(rank, 0)]
            assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, everyone)[1])
            optimizer.zero_grad()


def _tied_on_meta(layout):
    plain = build()
    with torch.device("meta"):
        streamed, assigned = Net(), Net()
    assigned.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    for model, weights in ((streamed, plain.state_dict()), (assigned, None)):
        engine = start(model, layout, weights=weights)
        assert model.head.weight is model.embed.weight
        engine.forward_backward(loss_fn, [batch(engine.data_rank)])
        expected = plain_gradients(plain, loss_fn, [batch(rank) for rank in range(engine.data_size)])[1]
        assert_gradients_equal(engine.full_gradients(), expected)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    "case", [_accumulates, _different_seeds_and_shapes, _nan_on_one_rank, _exception_in_backward, _tied_on_meta]
)
@pytest.mark.tiers(quick="_tied_on_meta-gtp", thorough=8)
def test_case(ranks, name, case):
    on(ranks, name, case)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("wire", [None, torch.bfloat16])
@pytest.mark.tiers(quick="None-hybrid2", thorough=18)
def test_256_and_1_make_257_in_bf16(ranks, name, wire):
    on(ranks, name, _sums_exactly, wire)


class Reentrant(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for i in (0, 1, 1, 2):
            x = checkpoint(self.blocks[i], x, use_reentrant=True)
        return self.head(x)


def _reentrant(layout):
    with pytest.warns(UserWarning, match="reentrant"):
        check(build(Reentrant), layout)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="gtp")
def test_reentrant_checkpointing_is_right_but_warns(ranks, name):
    on(ranks, name, _reentrant)


def _diverging_without_negotiation(layout):
    engine = start(build(), layout, negotiate=False, timeout=3)
    with pytest.raises(RankError, match=r"blocks\.[012]"):
        engine.forward_backward(loss_fn, [batch(0, order=(0, 1, 2) if engine.rank else (2, 1, 0))])


@pytest.mark.parametrize("name", ["zero3", "gtp"])
@pytest.mark.tiers(quick="gtp")
def test_without_negotiation_diverging_ranks_get_an_error_that_names_the_block(ranks, name):
    on(ranks, name, _diverging_without_negotiation)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="gtp")
def test_conditional_modules_may_be_skipped_without_negotiation(ranks, name):
    on(ranks, name, ranks_skip_blocks, negotiate=False, conditional=Block)


@pytest.mark.parametrize("name", ["zero1", "zero2"])
@pytest.mark.tiers(quick=1)
def test_up_to_zero2_any_module_may_be_skipped_without_negotiation(ranks, name):
    on(ranks, name, ranks_skip_blocks, negotiate=False)
    on(ranks, name, branches_in_opposite_orders, negotiate=False)


def _gradient_penalty(layout):
    def penalised(model, batch):
        x = model.embed(batch["ids"])
        logits = model.head(model.blocks[1](model.blocks[0](x)))
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return summed_loss(logits, batch["ids"]) + slope.pow(2).sum() / VOCAB

    check(build(), layout, penalised)


def _tensor_hook(layout):
    model, plain = build(), build()
    engine = start(model, layout)
    for each in (model, plain):
        each.blocks[0].up.weight.register_hook(lambda gradient: gradient * 3)
    engine.forward_backward(loss_fn, [batch(0)])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, [batch(0)])[1])


def _two_forwards_then_two_backwards(layout):
    model, plain = build(), build()

    def loss(model, batch):
        return loss_fn(model, batch)[0] + (model.blocks[1].norm.weight * model.blocks[0].norm.weight).sum()

    with hostile():
        engine = start(model, layout)
        first, second = (loss(model, batch(0, i)) for i in range(2))
        engine.backward(first, last=False)
        engine.backward(second)
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss, [batch(0, 0), batch(0, 1)])[1])


def _autocast_and_in_place(layout):
    class InPlace(Block):
        def forward(self, x):
            with torch.autocast(x.device.type, torch.bfloat16):
                return x + self.down(self.up(self.norm(x)).relu_())

    model, plain = build(block=InPlace), build(block=InPlace)
    engine = start(model, layout)
    engine.forward_backward(loss_fn, [batch(0)])
    # Plain PyTorch rounds each weight gradient to bf16, and we don't.
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, [batch(0)])[1], rtol=2**-8)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize(
    "case", [_gradient_penalty, _tensor_hook, _two_forwards_then_two_backwards, _autocast_and_in_place]
)
@pytest.mark.tiers(quick="_gradient_penalty-gtp", thorough=4)
def test_unusual_loops(ranks, name, case):
    on(ranks, name, case)

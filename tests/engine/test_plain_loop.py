"""A loop that was written for DDP gives DDP's results on an engine's model."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import gradloom
from gradloom import Layout, RankError
from gradloom.testing import assert_gradients_equal, hostile, recorded
from tests.comm.transports import as_on_gpus
from tests.engine.refusals import refused
from tests.engine.zoo import BASIC, LAYOUTS, Net, batch, build, loss_fn, on, start
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

same_norms = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)


def gradients(model):
    return {name: param.grad.cpu() for name, param in model.named_parameters() if param.grad is not None}


class Pair:
    """An engine's model and a plain copy, which runs every data rank's micro-batches and takes their mean."""

    def __init__(self, layout, model=None, loss=loss_fn, data=batch, **options):
        self.model = model or build()
        self.plain, self._loss, self._data = copy.deepcopy(self.model), loss, data
        begin = start if isinstance(self.model, Net) else gradloom.parallelize
        self.engine = begin(self.model, layout, **{"bucket_mib": 2e-4, "timeout": 60, **options})
        self.both = self.model, self.plain.to(self.engine.device)

    def loss(self, model, rank, index, **more):
        return self._loss(model, {k: v.to(self.engine.device) for k, v in self._data(rank, index).items()} | more)[0]

    def backward(self, index, hint=False, inputs=lambda model: None, **more):
        with self.engine.no_sync() if hint else nullcontext():
            self.loss(self.model, self.engine.data_rank, index, **more).backward(inputs=inputs(self.model))
        for rank in range(self.engine.data_size):
            (self.loss(self.plain, rank, index, **more) / self.engine.data_size).backward(inputs=inputs(self.plain))

    def check_gradients(self):
        assert_gradients_equal(self.engine.full_gradients(), gradients(self.plain))

    def check_weights(self):
        assert_gradients_equal(self.engine.full_state_dict(), {k: v.cpu() for k, v in self.plain.state_dict().items()})


def adamw(model):
    named = list(model.named_parameters())
    groups = [
        {"params": [(name, p) for name, p in named if p.ndim > 1], "weight_decay": 0.1},
        {"params": [(name, p) for name, p in named if p.ndim == 1], "lr": 0.01, "weight_decay": 0.0},
    ]
    # So large an eps lets the gradient's scale show.
    optimizer = torch.optim.AdamW(groups, lr=0.05, eps=0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


HINTS = {"none": (False, False, False), "usual": (True, True, False), "all": (True,) * 3, "odd": (False, True, True)}


def train(pair, hints, steps=3):
    loops = [adamw(model) for model in pair.both]
    for step in range(steps):
        for index, hint in enumerate(HINTS[hints]):
            pair.backward(3 * step + index, hint)
        # The first to need the gradient differs from step to step.
        if step == 0:
            norms = [clip_grad_norm_(model.parameters(), 0.5) for model in pair.both]
            assert norms[1] > 0.5
            same_norms(*norms)
            pair.check_gradients()
        elif step == 1:
            same_norms(*([p.grad.norm() for p in model.parameters()] for model in pair.both))
            same_norms(*(clip_grad_norm_(list(m.parameters())[2:7], 0.1) for m in pair.both))
            pair.check_gradients()
        for optimizer, scheduler in loops:
            with warnings.catch_warnings(action="error"):
                optimizer.step()
                scheduler.step()
            optimizer.zero_grad()
        pair.check_weights()
        # Both start the next step from the same bits, since training magnifies any rounding.
        pair.plain.load_state_dict(pair.engine.full_state_dict())


def _loop(layout, hints, **options):
    with hostile():
        train(Pair(layout, **options), hints)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("hints", HINTS)
@pytest.mark.tiers(quick=1, thorough=11)
def test_equals_one_process(ranks, name, hints):
    on(ranks, name, _loop, hints)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("hints", HINTS)
@pytest.mark.tiers(quick="odd-zero2", thorough=["none-zero3", "usual-zero1", "all-zero0", "all-gtp", "odd-zero0"])
def test_equals_one_process_with_the_schedule_of_gpus(ranks, name, hints):
    size, layout = LAYOUTS[name]
    ranks.run(size, as_on_gpus, _loop, layout, hints)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("hints", HINTS)
@pytest.mark.tiers(thorough=["none-zero2", "usual-zero1", "all-gtp", "odd-zero0"])
def test_equals_one_process_on_nccl(gpu_ranks, name, hints):
    on(gpu_ranks, name, _loop, hints)


def _text(rank, index):
    return text(10 * index + rank)


def _decoder(layout, hints, **options):
    with hostile(), compiled_with("aot_eager"):
        model = tiny("qwen3", num_hidden_layers=6, num_key_value_heads=1)
        train(Pair(layout, model, own_loss, _text, **options), hints, steps=2)


@pytest.mark.parametrize(
    ("size", "layout", "options"),
    [
        (2, Layout(tp=2), {}),
        (4, Layout(tp=2, sequence_parallel=True), {"tp_overlap": True, "recompute": True}),
        (2, Layout(zero=3), {"compile": True, "merge_gemms": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("hints", ["none", "all"])
@pytest.mark.tiers(thorough=3)
def test_a_decoder_whose_copies_have_partial_gradients(ranks, size, layout, options, hints):
    ranks.run(size, _decoder, layout, hints, **options)


def _going_on(layout, hint):
    with hostile():
        pair = Pair(layout)
        optimizers = [torch.optim.SGD(model.blocks[2].parameters(), lr=0.1, momentum=0.5) for model in pair.both]
        changes = [
            lambda model, _: clip_grad_norm_(model.parameters(), 0.5, foreach=True),
            lambda model, _: model.blocks[0].up.weight.grad.mul_(3),
            lambda model, _: model.blocks[0].zero_grad(),
            lambda _, optimizer: optimizer.step(),
            # What the optimizer doesn't cover goes on adding up.
            lambda _, optimizer: optimizer.zero_grad(),
            lambda model, _: model.blocks[1].zero_grad(set_to_none=False),
            lambda model, _: model.blocks[2].up.weight.grad.clamp_(-0.1, 0.1),
            lambda model, _: setattr(model.blocks[2].up.bias, "grad", torch.ones_like(model.blocks[2].up.bias)),
        ]
        for index, change in enumerate(changes):
            pair.backward(index, hint=hint, order=range(index % 2, 3))
            for model, optimizer in zip(pair.both, optimizers, strict=True):
                change(model, optimizer)
            if not hint:
                pair.check_gradients()
        kept = [model.blocks[2].down.weight.grad for model in pair.both]
        pair.backward(9)
        torch.testing.assert_close(*(grad.norm() for grad in kept))
        pair.check_gradients()
        pair.check_weights()


@pytest.mark.parametrize("name", ["one", *BASIC, "hybrid1", "gtp-zero1", "gtp-tp"])
@pytest.mark.tiers(quick="zero2")
def test_a_backward_adds_to_whatever_was_made_of_the_gradient(ranks, name):
    on(ranks, name, _going_on, hint=False)
    on(ranks, name, _going_on, hint=True)


def _uneven(layout):
    pair = Pair(layout)
    counts = [3, 1]
    for index in range(counts[pair.engine.rank]):
        with pair.model.no_sync() if index < counts[pair.engine.rank] - 1 else nullcontext():
            pair.loss(pair.model, pair.engine.rank, index).backward()
    for rank, count in enumerate(counts):
        for index in range(count):
            (pair.loss(pair.plain, rank, index) / 2).backward()
    if pair.engine.rank == 0:  # A norm needs no other rank.
        torch.testing.assert_close(*(model.head.weight.grad.norm() for model in pair.both))
    pair.check_gradients()


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="zero1")
def test_ranks_may_run_different_numbers_of_micro_batches(ranks, name):
    on(ranks, name, _uneven)


def _out_of_step():
    pair = Pair(Layout(zero=0))
    optimizer = torch.optim.SGD(pair.model.parameters())
    pair.backward(0)
    if pair.engine.rank:
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(RankError, match="no_sync"):
        pair.backward(1)


def test_a_backward_is_never_paired_with_one_of_another_step(ranks):
    ranks.run(2, _out_of_step)


def _traffic():
    pair = Pair(Layout(zero=1))
    with recorded() as by_engine:
        pair.engine.forward_backward(loss_fn, [batch(0, i) for i in range(3)])
    pair.model.zero_grad()
    with recorded() as by_loop:
        for index, hint in enumerate(HINTS["usual"]):
            pair.backward(index, hint)
        clip_grad_norm_(pair.model.parameters(), 0.1)
    assert [(e.kind, e.tag, e.nbytes) for e in by_loop] == [(e.kind, e.tag, e.nbytes) for e in by_engine]


def test_with_no_sync_the_collectives_are_those_of_forward_backward(ranks):
    ranks.run(2, _traffic)


def test_gradients_stay_fused_and_in_fp32():
    layer = nn.Linear(1, 1, bias=False)
    engine = gradloom.parallelize(layer, dtype=torch.bfloat16, device="cpu")
    layer(torch.tensor([[256.0], [1.0]])).sum().backward()
    layer(torch.tensor([[2.0]])).sum().backward()
    assert engine.full_gradients()["weight"] == 259 == layer.weight.grad.norm()


class Reentrant(Net):
    def forward(self, ids):
        x = self.embed(ids).requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


def _other_calls(layout):
    with hostile():
        pair = Pair(layout)
        pair.backward(0, inputs=lambda model: [model.blocks[2].up.weight, model.blocks[0].norm.bias])
        pair.check_gradients()
        # This one is no pass, and leaves the gradient as it is.
        found = [torch.autograd.grad(pair.loss(m, 0, 1), m.blocks[2].down.weight)[0] for m in pair.both]
        torch.testing.assert_close(*found)
        for model in pair.both:
            logits = model(**batch(0))
            logits.backward(torch.ones_like(logits), retain_graph=True)
            torch.autograd.backward([logits.square().sum(), model.blocks[0].up.weight.square().sum()])
        pair.check_gradients()

        model = build(Reentrant)
        model.head.requires_grad_(False)
        pair = Pair(layout, model)
        with pytest.warns(UserWarning, match="reentrant"):
            pair.backward(0, hint=True)
        pair.backward(1)
        pair.check_gradients()


@pytest.mark.parametrize("name", ["zero1", "zero3", "gtp"])
@pytest.mark.tiers(quick="gtp")
def test_other_forms_of_backward(ranks, name):
    on(ranks, name, _other_calls)


def _two_engines():
    first, second = Pair(Layout(zero=3)), Pair(Layout(zero=1), build(seed=1))
    for rank, share, models in [
        (first.engine.rank, 1, (first.model, second.model)),
        *((rank, 0.5, (first.plain, second.plain)) for rank in range(2)),
    ]:
        (share * (models[0](**batch(rank)) * models[1](**batch(rank))).sum()).backward()
    second.backward(1)
    first.check_gradients()
    second.check_gradients()
    with pytest.raises(gradloom.UsageError, match="an optimizer of its own"):
        torch.optim.SGD([*first.model.parameters(), *second.model.parameters()]).step()


def test_a_loss_may_cross_two_engines(ranks):
    ranks.run(2, _two_engines)


class Counting(torch.optim.SGD):
    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        return super().step(closure)


OPTIMIZERS = {
    "adamw": lambda params: torch.optim.AdamW(params, 0.05, eps=0.1),
    "adagrad": lambda params: torch.optim.Adagrad(params, 0.05, initial_accumulator_value=0.3),
    "nadam": lambda params: torch.optim.NAdam(params, 0.05, eps=0.1, foreach=True),
}


def _with_a_past(layout, kind, folder):
    model = build()
    model.blocks[0].norm.requires_grad_(False)
    plain = copy.deepcopy(model)
    optimizers = [OPTIMIZERS[kind](each.parameters()) for each in (model, plain)]
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        loss_fn(each, batch(7))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    pair = Pair(layout, model)
    pair.plain, pair.both = plain, (model, plain)
    for optimizer in optimizers:
        optimizer.register_step_pre_hook(lambda o, *_: (clip_grad_norm_(o.param_groups[0]["params"], 0.3), None)[1])
    for step in range(3):
        pair.backward(step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        pair.check_weights()
        if step == 1:
            pair.engine.save(folder, optimizers[0])
            hooks, optimizers[0] = optimizers[0], OPTIMIZERS[kind](model.parameters())
            optimizers[0].register_step_pre_hook(next(iter(hooks._optimizer_step_pre_hooks.values())))
            pair.engine.load(folder, optimizers[0])
    ours, theirs = (optimizer.state_dict() for optimizer in optimizers)
    torch.testing.assert_close(ours["state"], theirs["state"])
    assert ours["param_groups"][0]["params"] == theirs["param_groups"][0]["params"]
    optimizers[0].load_state_dict(copy.deepcopy(theirs))
    pair.backward(5)
    for optimizer in optimizers:
        optimizer.step()
    pair.check_weights()


@pytest.mark.parametrize("name", ["zero0", "zero1x3", "zero3", "gtp-tp"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.tiers(
    quick="nadam-zero0", thorough=["adamw-zero1x3", "adamw-zero3", "adagrad-zero1x3", "adagrad-gtp-tp", "nadam-gtp-tp"]
)
def test_an_optimizer_keeps_its_state_and_its_hooks(ranks, name, kind, tmp_path):
    on(ranks, name, _with_a_past, kind, tmp_path / "checkpoint")


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_state_of_what_was_frozen_later_stays_in_the_state_dict(kind, tmp_path):
    models = [model := build(), copy.deepcopy(model)]
    optimizers = [OPTIMIZERS[kind](each.parameters()) for each in models]
    for each, optimizer in zip(models, optimizers, strict=True):
        loss_fn(each, batch(7))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        each.blocks[0].requires_grad_(False)
    pair = Pair(Layout(), model, device="cpu")
    pair.plain, pair.both = models[1], models
    for step in range(2):
        pair.backward(step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        pair.check_weights()
        ours, theirs = (optimizer.state_dict() for optimizer in optimizers)
        torch.testing.assert_close(ours["state"], theirs["state"])
        optimizers[0].load_state_dict(copy.deepcopy(theirs))
        pair.engine.save(tmp_path / str(step), optimizers[0])
        pair.engine.load(tmp_path / str(step), optimizers[0])


def test_a_subclass_steps_once_and_a_gradient_that_is_not_finite_is_skipped():
    torch.optim.SGD([torch.ones(1)])  # From now on the base's step runs the hooks too.
    pair = Pair(Layout(), device="cpu")
    optimizers = [Counting(model.parameters(), lr=0.1, momentum=0.5) for model in pair.both]
    (pair.loss(pair.model, 0, 0) * torch.nan).backward()
    optimizers[0].step()
    assert pair.engine.step_skipped
    optimizers[0].zero_grad()
    for step in range(2):
        assert optimizers[0].step(lambda step=step: (pair.backward(step), "the loss")[1]) == "the loss"
        optimizers[1].step()
    assert optimizers[0].calls == 3 and isinstance(optimizers[0], Counting)
    pair.check_weights()


def _not_finite(layout):
    pair = Pair(layout)
    optimizers = [torch.optim.SGD(model.blocks[2].parameters(), lr=0.1) for model in pair.both]
    mends = [lambda _: None, lambda param: param.grad.zero_(), lambda param: setattr(param, "grad", None)]
    for model in pair.both:  # Nothing ever clears the other blocks' gradients.
        (pair.loss(model, 0, 0) * torch.nan).backward()
    for step, mend in enumerate(mends):
        for optimizer in optimizers:
            optimizer.zero_grad()
        spoiling = [model.blocks[2].up.bias.register_hook(lambda g: g * torch.nan) for model in pair.both if step]
        pair.backward(step)
        for model, optimizer in zip(pair.both, optimizers, strict=True):
            mend(model.blocks[2].up.bias)
            optimizer.step()
        for hook in spoiling:
            hook.remove()
        assert not pair.engine.step_skipped
        pair.check_weights()


@pytest.mark.parametrize("name", ["one", "zero3"])
@pytest.mark.tiers(quick="zero3")
def test_only_the_gradients_that_an_optimizer_gets_can_skip_its_step(ranks, name):
    on(ranks, name, _not_finite)


def _through_the_optimizer():
    pair = Pair(Layout(zero=1))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9) for model in pair.both]
    for step in range(3):
        pair.backward(step)
        for model, optimizer in zip(pair.both, optimizers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            del optimizer.state[model.head.weight]
            optimizer.state[model.blocks[0].up.weight]["momentum_buffer"].mul_(0.5)
    pair.check_weights()
    shard = optimizers[0].param_groups[0]["params"][0]
    for reduction in (shard.norm, shard.data.norm, shard.detach().float().square().sum, lambda: torch.std(shard)):
        refused("this rank's part", reduction)


def test_the_optimizers_state_takes_parameters_and_its_shards_have_no_norm(ranks):
    ranks.run(2, _through_the_optimizer)


def test_state_that_is_loaded_before_the_first_step_is_not_rounded():
    pair = Pair(Layout(), dtype=torch.bfloat16, device="cpu")
    ours, plain = (torch.optim.AdamW(model.parameters()) for model in pair.both)
    pair.backward(0)
    plain.step()
    ours.load_state_dict(plain.state_dict())
    ours.step()
    torch.testing.assert_close(ours.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)


def _fail(_):
    raise ZeroDivisionError


def _refusals(layout):
    pair = Pair(layout)
    model, engine = pair.model, pair.engine
    optimizer, weight = torch.optim.SGD(model.parameters()), model.blocks[2].up.weight

    def loss():
        return pair.loss(model, 0, 0)

    refused(r"autograd\.grad", loss().backward, create_graph=True)
    refused("only return its loss", engine.forward_backward, lambda *_: loss().backward(), [None])
    model.zero_grad()
    for hint in (True, False):
        pair.backward(0, hint)
        refused("can't have both", engine.backward, loss())
    refused(r"full_gradients", weight.grad.abs)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    refused("GradScaler", scaler.step, optimizer)
    refused("each element by itself", torch.optim.Adafactor(model.parameters()).step)
    refused("evaluates the loss again", torch.optim.LBFGS(model.parameters()).step, loss)
    pair.check_gradients()
    with weight.register_post_accumulate_grad_hook(lambda _: None):
        refused("no_sync", loss().backward)
        model.zero_grad()
        with engine.no_sync():
            loss().backward()
        refused("outside of no_sync", clip_grad_norm_, model.parameters(), 1.0)
    model.zero_grad()

    with weight.register_hook(_fail), pytest.raises(ZeroDivisionError):
        loss().backward()
    refused("zero_grad", loss().backward)
    optimizer.zero_grad()  # It has never stepped, so it only sets each .grad to None.
    pair.plain.zero_grad()
    pair.backward(1)
    pair.check_gradients()


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.tiers(quick=1)
def test_the_rest_is_refused(ranks, name):
    on(ranks, name, _refusals)


def _penalty():
    pair = Pair(Layout(tp=2))
    refused(
        "used outside its own layer", (pair.loss(pair.model, 0, 0) + pair.model.blocks[1].up.weight.norm()).backward
    )


def test_tensor_parallelism_still_checks_the_whole_graph(ranks):
    ranks.run(2, _penalty)


def _captured(folder):
    pair = Pair(Layout(zero=3))
    with gradloom.capture(pair.engine, folder):
        pair.backward(0, hint=True)
        pair.backward(1)
    assert_gradients_equal(gradloom.load_gradients(folder).wgrads, gradients(pair.plain))


def test_a_capture_has_the_loops_gradient(ranks, tmp_path):
    ranks.run(2, _captured, tmp_path / "dump")


def _hooked(layout):
    pair = Pair(layout)
    seen = []
    pair.model.blocks[2].up.weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.clone()))
    pair.backward(0, hint=True)
    pair.backward(1)
    pair.check_gradients()
    local = [
        torch.autograd.grad(pair.loss(pair.plain, pair.engine.rank, i), pair.plain.blocks[2].up.weight)[0]
        for i in (0, 1)
    ]
    torch.testing.assert_close(seen, [local[0], local[0] + local[1]])
    refused(r"hook of blocks\.2\.up\.weight .*no_sync", pair.backward, 2)
    pair.model.zero_grad()


@pytest.mark.parametrize("name", ["zero0", "zero3"])
@pytest.mark.tiers(quick=1)
def test_a_post_accumulate_hook_sees_the_sum_so_far_or_raises(ranks, name):
    on(ranks, name, _hooked)

"""What people do with a model besides `forward_backward`: each is right, or says what to do instead."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradloom
from gradloom import GradloomError, Layout, UsageError
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.engine.refusals import refused
from tests.engine.zoo import BASIC, WIDTH, Block, Net, batch, build, check, loss_fn, on
from tests.tiny import own_loss, text, tiny


def _wrong_calls(layout):
    model, plain = build(), build()
    engine = gradloom.parallelize(model, layout, timeout=60)
    optimizer = engine.optimizer(torch.optim.SGD)

    def loss():
        return loss_fn(model, batch(0))[0]

    refused("no gradient to clip", engine.clip_grad_norm_, 1.0)
    refused("can't be moved or cast", model.to, torch.bfloat16)
    refused("can't be copied", copy.deepcopy, model)
    refused("already has an engine", gradloom.parallelize, model)
    refused("list of micro-batches", engine.forward_backward, loss_fn, batch(0))
    refused("one element", engine.backward, torch.ones(2))
    refused("depends on no trainable", engine.backward, loss().detach())
    model.zero_grad()
    engine.backward(loss(), last=False)
    refused("still open", optimizer.step)
    engine.backward(loss())
    refused("gradient is closed", engine.backward, loss())
    refused("can't have both", loss().backward)
    expected = plain_gradients(plain, lambda m, b: loss_fn(m, b)[0], [batch(0)])[1]
    assert_gradients_equal(engine.full_gradients(), expected)
    model.zero_grad()
    model.extra = nn.Parameter(torch.ones(1))
    refused("extra was added", engine.forward_backward, loss_fn, [batch(0)])


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="zero1")
def test_wrong_calls_name_the_remedy_and_spoil_nothing(ranks, name):
    on(ranks, name, _wrong_calls)


def _looking_at_weights(layout):
    model, plain = tiny(), tiny()
    engine = gradloom.parallelize(model, layout, timeout=60)
    optimizers = engine.optimizer(torch.optim.SGD, lr=0.1), torch.optim.SGD(plain.parameters(), lr=0.1)
    engine.forward_backward(own_loss, [text()])
    plain_gradients(plain, own_loss, [text()])
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    weight = model.model.layers[1].mlp.up_proj.weight
    if layout.zero == 3 or layout.weight_shards > 1:
        refused(r"engine\.gathered", weight.data_ptr)
    torch.testing.assert_close(weight.detach().clone(), plain.model.layers[1].mlp.up_proj.weight)
    assert_gradients_equal(model.state_dict(), plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(**text(1)).logits, plain(**text(1)).logits)
    prompt, length = text(engine.rank)["input_ids"], 2 + 3 * engine.rank
    with engine.gathered():
        kept = model.state_dict()
        assert torch.equal(*(each.generate(prompt, max_new_tokens=length) for each in (model, plain)))
    engine.forward_backward(own_loss, [text()])
    assert_gradients_equal(kept, plain.state_dict())


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="zero1")
def test_weights_are_whole_or_refused(ranks, name):
    on(ranks, name, _looking_at_weights)


def _edited(layout, dtype):
    model, plain = build(), build()
    engine = gradloom.parallelize(model, layout, dtype=dtype)
    with engine.gathered(), torch.no_grad():
        for each in (model, plain):
            each.blocks[1].up.weight[3:9].fill_(0.25)
    optimizer = engine.optimizer(torch.optim.SGD, lr=0.0)
    engine.forward_backward(loss_fn, [batch(0)])
    optimizer.step()
    assert all(torch.equal(value, plain.state_dict()[name]) for name, value in engine.full_state_dict().items())


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.tiers(quick="None-zero3", thorough=4)
def test_an_edit_of_gathered_weights_reaches_the_masters(ranks, name, dtype):
    on(ranks, name, _edited, dtype)


def _stale_forward(layout):
    engine = gradloom.parallelize(build(), layout)
    optimizer = engine.optimizer(torch.optim.SGD)
    early = loss_fn(engine.model, batch(1))[0]
    engine.forward_backward(loss_fn, [batch(0)])
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(early)


@pytest.mark.parametrize("name", BASIC)
@pytest.mark.tiers(quick="gtp")
def test_a_forward_from_before_the_update_is_refused_as_in_plain_pytorch(ranks, name):
    on(ranks, name, _stale_forward)


def _two_engines(layout, other):
    plain = nn.Sequential(build(), nn.Sequential(nn.Linear(11, WIDTH), Block(), Block()))
    models = copy.deepcopy(plain)

    def loss(model, batch):
        return model(batch["ids"]).square().mean()

    with hostile():
        engines = [gradloom.parallelize(m, each, timeout=60) for m, each in zip(models, (layout, other), strict=True)]
        rank, size = engines[0].rank, engines[0].world_size
        with pytest.raises(GradloomError, match=r"gradloom\.backward\(loss, engines\)"):
            engines[0].backward(loss(models, batch(rank)))
        engines[0].zero_grad()
        for i in range(2):
            gradloom.backward(loss(models, batch(rank, i)), engines, last=i == 1)
        ours = {f"{i}.{name}": g for i, engine in enumerate(engines) for name, g in engine.full_gradients().items()}
    assert_gradients_equal(ours, plain_gradients(plain, loss, [batch(r, i) for r in range(size) for i in range(2)])[1])


@pytest.mark.parametrize(("name", "other"), [("zero3", Layout(zero=1)), ("gtp", Layout(weight_shards=2))], ids=str)
@pytest.mark.tiers(quick=1)
def test_a_loss_may_cross_two_engines(ranks, name, other):
    on(ranks, name, _two_engines, other)


def _in_halves(layout):
    halves = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    half = dist.get_rank() % 2
    engine = check(build(seed=half), layout, group=halves[half])
    assert (engine.rank, engine.world_size) == (dist.get_rank() // 2, 2)


def test_an_engine_may_run_on_part_of_the_job(ranks):
    ranks.run(4, _in_halves, Layout(zero=3))


def _initialised(layout):
    with torch.device("meta"):
        model = Net()
    return gradloom.parallelize(model, layout, seed=3).full_state_dict()


def test_initial_weights_do_not_depend_on_the_layout(ranks):
    first, *others = (on(ranks, name, _initialised)[-1] for name in ("one", "zero1", "zero3x3", "gtp"))
    assert first["blocks.0.up.weight"].std() > 0.1 and not torch.equal(*(first[f"blocks.{i}.up.bias"] for i in (0, 1)))
    assert all(torch.equal(value, other[name]) for other in others for name, value in first.items())


@pytest.mark.parametrize("units", [nn.Linear, "blocks.[02]", [], [Block, "*.up"]], ids=str)
@pytest.mark.tiers(quick=1)
def test_any_modules_may_be_units(ranks, units):
    on(ranks, "zero3", _with_units, units)


def _with_units(layout, units):
    check(build(), layout, units=units)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float16}, "loss scaling"),
        ({"recompute": "full"}, "recompute must be one of"),
        ({"timeout": 0}, "timeout"),
        ({"units": "stages.*"}, "no such module"),
        ({"tp_overlap": gradloom.Overlap()}, "set tp to 2"),
        ({"merge_gemms": True, "fuse_wgrad": False}, "merge_gemms needs"),
        ({"layout": Layout(replicas=2)}, "multiple of 2 ranks"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_the_model_changes(options, message):
    model = build()
    with pytest.raises(UsageError, match=message):
        gradloom.parallelize(model, **options)
    assert_gradients_equal(*(plain_gradients(each, loss_fn, [batch(0)])[1] for each in (model, build())))

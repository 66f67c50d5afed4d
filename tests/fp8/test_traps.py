"""Overflow, stale casts, other uses of a weight, and what is refused."""

import copy
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn

import gradloom
from gradloom import GradloomError, Layout, Overlap, UsageError
from gradloom.fp8 import choice, weights
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.engine import zoo
from tests.engine.replay import taped
from tests.fp8.common import check_step, oracle_for, start
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, ", "ignore:bucket_mib")

LAYOUTS = {"zero1": Layout(), "zero3": Layout(zero=3), "shards": Layout(weight_shards=2), "tp": Layout(tp=2)}
DATA = [text(i, 1, 7) for i in range(4)]


def _pair(layout, model=None, **options):
    model = (model or tiny(initializer_range=0.1)).double()
    plain = copy.deepcopy(model)
    engine = start(model, layout, **options)
    return engine, oracle_for(engine, plain)


def _overflows(layout, recipe):
    engine, plain = _pair(layout, fp8=recipe)
    optimizer, mlp = engine.optimizer(torch.optim.AdamW), engine.model.model.layers[1].mlp

    def spoil(x):
        return x.index_fill(-1, torch.tensor([0]), torch.inf) if engine.rank == 0 else None

    for hook in (
        lambda: mlp.register_forward_pre_hook(lambda _, args: spoil(args[0])),
        lambda: mlp.register_full_backward_pre_hook(lambda _, grads: None if engine.rank else (spoil(grads[0]),)),
    ):
        with hook():
            engine.forward_backward(own_loss, DATA[:1])
        optimizer.step()
        optimizer.zero_grad()
        assert engine.step_skipped
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), rtol=0, atol=0)
    check_step(engine, plain, DATA)


@pytest.mark.parametrize(("name", "recipe"), [("zero1", "rowwise"), ("zero3", "tensorwise")])
@pytest.mark.tiers(quick="zero3-tensorwise")
def test_an_overflow_skips_the_step(ranks, name, recipe):
    ranks.run(2, _overflows, LAYOUTS[name], recipe)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_zeros_and_no_tokens(recipe):
    model = zoo.build()
    nn.init.zeros_(model.blocks[1].down.weight)
    engine, plain = _pair(Layout(), model, fp8=recipe)

    def first_token(model, batch):  # All other rows of each gradient are zeros.
        return model(**batch)[:, :1].double().square().sum()

    check_step(engine, plain, [zoo.batch(0)], first_token)
    engine.zero_grad()
    engine.forward_backward(first_token, [{"ids": torch.zeros(0, 3, dtype=torch.long)}])
    assert not any(gradient.any() for gradient in engine.full_gradients().values())


def _scale_up(model):
    for name, param in model.named_parameters():
        if "q_proj" in name or "down_proj" in name:
            param.data.mul_(5)


def _changes(layout, folder):
    with hostile():
        engine, plain = _pair(layout)
        engine.save(folder)
        saved = copy.deepcopy(plain.state_dict())

        def check():
            with torch.no_grad():
                torch.testing.assert_close(engine.model(**DATA[0]).logits, plain(**DATA[0]).logits)
            check_step(engine, plain, DATA)
            engine.zero_grad()

        check()
        with engine.gathered():
            engine.model(**DATA[0])
            _scale_up(engine.model)
            _scale_up(plain)
            torch.testing.assert_close(engine.model(**DATA[0]).logits, plain(**DATA[0]).logits)
        check()
        engine.load(folder)
        plain.load_state_dict(saved)
        check()
        for model in (engine.model, plain):
            layer = model.model.layers[0].self_attn.q_proj
            layer.register_forward_pre_hook(lambda layer, _: layer.weight.data.mul_(-2) is None or None)
        engine.forward_backward(lambda model, batch: own_loss(model, batch)[0] * 0, DATA[:2])
        plain(**DATA[0]), plain(**DATA[0])
        torch.testing.assert_close(engine.full_state_dict(), plain.state_dict())
        engine.zero_grad()
        assert float(engine.evaluate(own_loss, DATA[:1]).loss) == pytest.approx(
            float(torch.div(*own_loss(plain, DATA[0])))
        )


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.tiers(quick="tp")
def test_no_cast_outlives_its_weight(ranks, tmp_path, name):
    ranks.run(2, _changes, LAYOUTS[name], tmp_path / "saved")


def _casts_once(layout):
    engine, _ = _pair(layout)
    optimizer = engine.optimizer(torch.optim.SGD)
    with patch.object(weights, "with_scale", wraps=weights.with_scale) as cast:
        engine.forward_backward(gradloom.causal_lm_loss, DATA)
        optimizer.step()
    return sum(call.args[0].numel() for call in cast.call_args_list)


@pytest.mark.parametrize(("name", "copies"), [("zero1", 2), ("zero3", 1), ("shards", 1), ("tp", 1)])
@pytest.mark.tiers(quick="shards-1")
def test_each_weight_is_cast_once_a_step(ranks, name, copies):
    elements = sum(param.numel() for name, param in tiny().named_parameters() if "_proj" in name)
    assert sum(ranks.run(2, _casts_once, LAYOUTS[name])) == copies * elements


def test_a_loss_that_edits_weights_through_data_is_seen_in_each_micro_batch():
    def editing(model, batch):
        model.model.layers[0].mlp.down_proj.weight.data.mul_(-1.5)
        return own_loss(model, batch)

    check_step(*_pair(Layout()), DATA, editing)


class Peeking(zoo.Block):
    """It also uses a weight outside its layer."""

    def forward(self, x):
        return super().forward(x) + x * self.down.weight.sum(1)


def _other_uses(layout, compile):
    options = {"compile": compile}
    if compile and layout.zero == 3:
        # torch 2.11 leaves that use out of its graph, and later versions try to trace it.
        refusal = pytest.raises(GradloomError, match=r"weight of blocks\.0 .* fp8_exclude")
        with compiled_with("aot_eager"), nullcontext() if torch.__version__ < "2.12" else refusal:
            data = [zoo.batch(0), zoo.batch(1)]
            check_step(*_pair(layout, zoo.build(block=Peeking), **options), data, zoo.loss_fn)
        options["fp8_exclude"] = "*.down"
    model = zoo.build(block=Peeking)
    model.blocks[2].up.weight = model.blocks[1].up.weight
    model.blocks[0].up.requires_grad_(False)
    with hostile(), compiled_with("aot_eager"):
        engine, plain = _pair(layout, model, **options)
        for each in (model, plain):
            each.blocks[2].down.weight.register_hook(lambda gradient: 2 * gradient)
        for step in range(2):
            data = [zoo.batch(i, 0, step, order=[0, 1, 2] if i else [2, 2]) for i in range(3)]
            check_step(engine, plain, data, zoo.loss_fn)
            engine.zero_grad()


@pytest.mark.filterwarnings("ignore:Blocks whose")
@pytest.mark.parametrize(("name", "compile"), [("zero3", False), ("zero3", True), ("shards", False), ("zero1", True)])
@pytest.mark.tiers(quick="shards-False")
def test_frozen_shared_hooked_and_otherwise_used_weights_on_ranks_that_differ(ranks, name, compile):
    ranks.run(2, _other_uses, LAYOUTS[name], compile)


def _plain_loop(layout):
    engine, plain = _pair(layout)
    optimizer = torch.optim.SGD(engine.model.parameters(), lr=0.1, weight_decay=6.0)

    def mean(model, batch):
        return torch.div(*own_loss(model, batch))

    for _ in range(2):
        mean(engine.model, DATA[engine.data_rank]).backward()
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, mean, DATA[: engine.data_size])[1])
        optimizer.step()
        optimizer.zero_grad()
        plain.load_state_dict(engine.full_state_dict())
    loss = mean(engine.model, DATA[0])
    with engine.gathered(), torch.no_grad():
        engine.model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.tiers(quick="zero3")
def test_a_plain_loop(ranks, name):
    ranks.run(2, _plain_loop, LAYOUTS[name])


def _replays(layout):
    with taped():
        engine, plain = _pair(layout, cuda_graph=True)
        optimizer, calls = engine.optimizer(torch.optim.SGD, lr=0.1, weight_decay=3.0), []
        engine.model.register_forward_pre_hook(lambda *_: calls.append(None))
        for _ in range(5):
            calls.clear()
            check_step(engine, plain, DATA, gradloom.causal_lm_loss)
            optimizer.step()
            optimizer.zero_grad()
            plain.load_state_dict(engine.full_state_dict())
        assert not calls
        for model in (engine.model, plain):
            with torch.no_grad(), engine.using(engine.model.model.layers[0].mlp.up_proj.weight):
                model.model.layers[0].mlp.up_proj.weight.mul_(2)
        check_step(engine, plain, DATA, gradloom.causal_lm_loss)


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.tiers(quick=1)
def test_a_graph_replays_with_new_weights(ranks, name):
    ranks.run(2, _replays, LAYOUTS[name])


def test_the_choice_of_layers():
    with torch.device("meta"):
        sizes = {"hidden_size": 1024, "intermediate_size": 512, "vocab_size": 2048, "head_dim": 256}
        model = tiny("qwen2_moe", num_hidden_layers=1, num_experts=1024, shared_expert_intermediate_size=1024, **sizes)
    dtypes = dict.fromkeys(model.parameters(), torch.bfloat16)

    def chosen(include=(), exclude=()):
        sets = choice.choose(model, dtypes, torch.bfloat16, include, exclude)
        return {name.rpartition(".")[2] for layers in sets for name in layers}

    usual = {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert chosen() == usual
    assert chosen(["lm_head", "*.k_proj"], "*.mlp") == {"q_proj", "k_proj", "o_proj", "lm_head"}
    with pytest.raises(UsageError, match=r"names model\.layers\.0\.mlp\.experts, .* no plain linear layer"):
        chosen(["*.experts", "lm_head"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp8": True}, "name them in fp8_include"),
        ({"fp8": "blockwise"}, "fp8 must be one of"),
        ({"fp8": True, "fp8_include": "nothing"}, "fp8_include names 'nothing'"),
        ({"fp8": True, "fuse_wgrad": False}, "needs fuse_wgrad"),
        ({"fp8": True, "tp_overlap": Overlap(atomic_gemm_ag=True), "layout": Layout(tp=2)}, "atomic GEMM"),
    ],
)
def test_refused(options, message):
    with pytest.raises(UsageError, match=message):
        gradloom.parallelize(tiny(), **options)


def test_what_it_can_not_differentiate_is_an_error_and_closing_undoes_it():
    model, plain = zoo.build(), zoo.build()
    with pytest.warns(UserWarning, match="only for checking"):
        engine = start(model)
    with pytest.raises(GradloomError, match="no second derivative"):
        torch.autograd.grad(zoo.loss_fn(model, zoo.batch(0))[0], model.embed.weight, create_graph=True)
    with pytest.raises(GradloomError, match=r"blocks\.0\.up\.weight runs in FP8"):
        torch.func.functional_call(model, {"blocks.0.up.weight": plain.blocks[1].up.weight}, kwargs=zoo.batch(0))
    engine.close()
    assert torch.equal(model(**zoo.batch(0)), plain(**zoo.batch(0)))


def _statistics(layout):
    model = nn.Sequential(nn.Linear(4, 2, bias=False))
    model[0].weight.data = torch.tensor([[1, 1e-7, 0, 1], [1e-7, 1e-7, 1, 1]])
    engine = gradloom.parallelize(model, layout, fp8=True, fp8_include="0", units="0")
    x = torch.tensor([[1, 1e-7, 0, 1], [1, 1, 1, 1]] if engine.rank else [[1, 1, 1, torch.inf]] * 2).requires_grad_()
    with engine.fp8_statistics() as found:
        engine.forward_backward(lambda model, x: (model(x) * torch.tensor([1, 1e-7])).sum(), [x])
    return {name: float(share) for name, share in found.items()}


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.tiers(quick="zero3")
def test_statistics(ranks, name):
    shares = {"input": (1 / 16, 2 / 16), "gradient": (1 / 2, 0), "weight": (3 / 8, 0)}
    fates = ("underflow", "saturated")
    expected = {
        f"0/{operand}/{fate}": x for operand, pair in shares.items() for fate, x in zip(fates, pair, strict=True)
    }
    assert ranks.run(2, _statistics, LAYOUTS[name]) == [expected] * 2


def _leaves(node):
    found, waiting = set(), [node]
    while waiting:
        found.add(node := waiting.pop())
        waiting += {child for child, _ in node.next_functions if child is not None} - found
    return {id(node.variable) for node in found if hasattr(node, "variable")}


def _reaches_every_weight(layout, options):
    model = tiny()
    with compiled_with("aot_eager"):
        engine = start(model, layout, compile=True, **options)
        loss = gradloom.causal_lm_loss(model, text(0, 2, 8))[0]
        leaves = _leaves(loss.grad_fn)
        engine.backward(loss)
    assert not [name for name, param in model.named_parameters() if id(param) not in leaves]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(zero=3), {}),
        (Layout(zero=3), {"merge_gemms": True, "recompute": True}),
        (Layout(zero=3, tp=2), {}),
        (Layout(weight_shards=2), {}),
    ],
)
@pytest.mark.tiers(quick=1)
def test_autograd_knows_of_the_weights_of_compiled_blocks(ranks, layout, options):
    """Or else their unit would be taken for complete, and reduced before its gradients are written."""
    ranks.run(2 * layout.tp, _reaches_every_weight, layout, options)


def _taught(model, batch):
    """The teacher's weights take the student's place for one call, before or after the student's own."""

    def teacher():
        for param in model.parameters():
            param.data.mul_(0.75)
        with torch.no_grad():
            logits = model(batch["input_ids"]).logits
        for param, value in zip(model.parameters(), kept, strict=True):
            param.data.copy_(value)
        return logits

    kept = [param.detach().clone() for param in model.parameters()]
    target = teacher() if batch["first"] else None
    logits = model(batch["input_ids"]).logits
    return (logits - (teacher() if target is None else target)).square().mean()


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("plain_loop", [False, True])
def test_weights_that_are_swapped_out_and_back(first, plain_loop):
    (engine, plain), data = _pair(Layout()), [batch | {"first": first} for batch in DATA[:2]]
    if plain_loop:
        for batch in data:
            (_taught(engine.model, batch) / 2).backward()
    else:
        engine.forward_backward(_taught, data)
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, _taught, data)[1])

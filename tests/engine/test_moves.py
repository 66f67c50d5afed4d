"""Whatever a loop does between forward, backward and step gives plain PyTorch's result, or an error with the remedy."""

import copy
import io
import pickle
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradloom
from gradloom import GradloomError, Layout
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.engine.moves import MOVES, make
from tests.engine.refusals import refused
from tests.engine.zoo import BASIC, WIDTH, Block, Net, batch, build, check, loss_fn, on, start
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

EVERY = ["one", *BASIC, "hybrid3", "gtp-tp"]


def _eager(layout, move):
    make(layout, move)
    make(layout, move, recompute=True, fuse_wgrad=False)


def _compiled(layout, move):
    with compiled_with("aot_eager"):
        make(layout, move, compile=True, recompute=len(move) % 2 == 0)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.tiers(quick=".data assigned-zero3", thorough=2 * len(MOVES) - 1)
def test_equals_plain(ranks, name, move):
    on(ranks, name, _eager, move)


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.tiers(
    quick="torch's clipping by value-zero1",
    thorough=[
        "grad set to None-zero1",
        "grad scaled by its norm-zero3",
        "masked by a pre-hook that assigns .data-zero1",
        "grad.data assigned-zero3",
        "the optimizer assigns .data-zero3",
    ],
)
def test_equals_plain_when_compiled(ranks, name, move):
    on(ranks, name, _compiled, move)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BASIC)
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.tiers(thorough=10)
def test_equals_plain_on_nccl(gpu_ranks, name, move):
    on(gpu_ranks, name, make, move, negotiate=True)


def test_a_hook_on_one_block_is_not_lost_to_the_graph_of_another(ranks):
    on(ranks, "one", _compiled, "a forward hook on one block's layer")


def _refusals(layout):
    model, plain = build(), build()
    engine = start(model, layout, timeout=60)
    weight, rest = model.blocks[2].up.weight, [p for name, p in model.named_parameters() if "2.up" not in name]
    optimizers = engine.optimizer(torch.optim.SGD, [weight]), engine.optimizer(torch.optim.SGD, rest)

    def loss():
        return loss_fn(model, batch(0))[0]

    for clear in (model.blocks[2].zero_grad, optimizers[0].zero_grad, lambda: setattr(weight, "grad", None)):
        engine.backward(loss(), last=False)
        refused("still open", weight.grad.norm)
        clear()
        refused(r"blocks\.2\..* cleared .* model\.zero_grad", engine.backward, loss())
        model.zero_grad()
    engine.backward(loss(), last=False)
    hook = weight.register_post_accumulate_grad_hook(lambda _: None)
    refused("between steps", engine.backward, loss())
    hook.remove()
    model.zero_grad()
    weight.grad = torch.ones(weight.shape)
    refused("no step of the engine's", optimizers[0].step)
    model.zero_grad()

    engine.backward(loss())
    kept = weight.grad
    for read in (kept.clone, kept.abs, kept.cpu().tolist, lambda: kept[0], lambda: kept.norm(dim=0), lambda: kept * 2):
        with pytest.raises(RuntimeError, match=r"full_gradients|tensor subclasses"):
            read()
    refused(r"engine\.backward\(loss\)", loss().backward)
    assert_gradients_equal(
        engine.full_gradients(), plain_gradients(plain, lambda m, b: loss_fn(m, b)[0], [batch(0)])[1]
    )
    optimizers[0].param_groups[0]["params"].append(rest[0])
    refused("add_param_group", optimizers[0].step)
    model.zero_grad()
    engine.backward(loss())
    refused("earlier step", kept.norm)

    refused("copied or pickled", torch.save, model, io.BytesIO())
    refused("copied or pickled", pickle.dumps, model.blocks)
    refused(r"engine\.save", pickle.dumps, optimizers[1])
    model.blocks[0].norm.weight = model.blocks[2].norm.weight
    refused("replaced or tied", engine.full_state_dict)


@pytest.mark.parametrize("name", ["one", "zero1", "zero3", "gtp"])
@pytest.mark.tiers(quick="zero1")
def test_the_rest_is_refused(ranks, name):
    on(ranks, name, _refusals)


def test_a_hook_after_accumulation_sees_the_sum_so_far():
    model, plain, seen = build(), build(), ([], [])
    model.blocks[0].up.weight.register_post_accumulate_grad_hook(lambda p: seen[0].append(p.grad.clamp_(-1, 1).clone()))
    plain.blocks[0].up.weight.register_post_accumulate_grad_hook(lambda p: seen[1].append(p.grad.clamp_(-1, 1).clone()))
    engine = gradloom.parallelize(model, device="cpu")
    batches = [batch(0, i) for i in range(3)]
    engine.forward_backward(loss_fn, batches)
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, batches)[1])
    torch.testing.assert_close(*seen)


def _edited_in_bf16(layout, by_optimizer):
    model = build()
    engine = gradloom.parallelize(model, layout, dtype=torch.bfloat16)
    optimizer = engine.optimizer(torch.optim.AdamW, lr=0.0, weight_decay=0.0)
    expected = engine.full_state_dict()
    expected["blocks.1.up.weight"].fill_(0.25)
    place = list(dict(model.named_parameters())).index("blocks.1.up.weight")
    if by_optimizer:
        optimizer.param_groups[0]["params"][place].data.fill_(0.25)
    elif layout.zero < 3:
        model.blocks[1].up.weight.data.fill_(0.25)
    else:
        model.blocks[1].up.register_forward_pre_hook(lambda layer, _: (layer.weight.data.fill_(0.25), None)[1])
    plain = build().bfloat16()
    plain.load_state_dict(expected)
    for _ in range(2):
        torch.testing.assert_close(model(**batch(0)), plain(**batch(0)))
        engine.forward_backward(loss_fn, [batch(0)])
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(engine.full_state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["zero0", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("by_optimizer", [False, True])
@pytest.mark.tiers(quick="False-zero3", thorough=3)
def test_in_bf16_an_edit_through_data_lasts_and_the_other_masters_keep_their_low_bits(ranks, name, by_optimizer):
    on(ranks, name, _edited_in_bf16, by_optimizer)


def _twice(layout, **options):
    model, plain = tiny(), tiny()
    with hostile():
        engine = gradloom.parallelize(model, layout, **options)
        loss, count, _ = gradloom.causal_lm_loss(model, text())
        engine.backward(loss, count=count, last=False, retain_graph=True)
        engine.backward(3 * loss, count=3 * count)
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, [text()])[1])


@pytest.mark.parametrize(
    ("size", "layout", "options"),
    [(2, Layout(zero=3), {}), (2, Layout(weight_shards=2), {"recompute": True}), (2, Layout(tp=2), {})],
    ids=str,
)
@pytest.mark.tiers(quick=1)
def test_two_backward_passes_through_one_forward(ranks, size, layout, options):
    ranks.run(size, _twice, layout, **options)


class Reentrant(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


def _compiled_under_other_backwards(layout):
    with compiled_with("aot_eager"), pytest.warns(UserWarning, match="reentrant"):
        engine = check(build(Reentrant), layout, compile=True)
        assert engine.compiled_blocks
        model, plain = build(), build()
        engine = start(model, layout, compile=True)
        # With a plan of the user's, the first call runs uncompiled, so that tp can check its graph.
        engine.forward_backward(loss_fn, [batch(0)])
        engine.zero_grad()
        for layer in ("blocks.0.up", "blocks.1.down"):
            weight = model.get_submodule(layer).weight
            refused(rf"{layer}\.weight .* engine\.eager", torch.autograd.grad, loss_fn(model, batch(0))[0], weight)
        with engine.eager():
            found = [torch.autograd.grad(loss_fn(m, batch(0))[0], m.blocks[0].up.weight) for m in (model, plain)]
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(tp=2)], ids=str)
@pytest.mark.tiers(quick=1)
def test_compiled_blocks_under_reentrant_checkpointing_and_autograd_grad(ranks, layout):
    ranks.run(2, _compiled_under_other_backwards, layout)


class Drifting(Block):
    def forward(self, x):
        with torch.no_grad():
            self.norm.bias.add_(0.1)
        return super().forward(x)


def test_recompute_refuses_a_block_that_changes_its_weights_each_time():
    engine = gradloom.parallelize(build(block=Drifting), recompute=True, device="cpu")
    refused(r"blocks\.2 changes its own parameters", engine.forward_backward, loss_fn, [batch(0)])


class Logging(Block):
    def forward(self, x):
        if next(self.calls):
            x.detach().amax()
        return super().forward(x)


def test_selective_recompute_may_run_an_operator_that_forward_did_not():
    model = build(block=Logging)
    for block in model.blocks:
        block.calls = iter(range(99))
    check(model, Layout(), recompute="selective", device="cpu")


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_selective_recompute_of_blocks_with_buffers(kind):
    model = tiny(kind)
    for block in model.model.layers:
        block.register_buffer("extra", torch.ones(3))
    check(model, Layout(), own_loss, lambda rank, step: [text(step)], recompute="selective", device="cpu")


def _teacher(layout):
    teacher, plain_teacher = build(seed=1).requires_grad_(False), build(seed=1)
    other = gradloom.parallelize(teacher, layout)

    def distil(model, batch):
        head = (teacher if gradloom.Engine.of(model) else plain_teacher).head
        with torch.no_grad():
            target = F.linear(torch.ones(WIDTH), head.weight)
        return (model(**batch) - target).square().mean()

    check(build(), layout, distil)
    with torch.no_grad():
        torch.testing.assert_close(*(F.linear(torch.ones(WIDTH), one.head.weight) for one in (teacher, plain_teacher)))
        with other.using(teacher.head.weight):
            torch.testing.assert_close(teacher.head.weight * 1, plain_teacher.head.weight)


@pytest.mark.parametrize("name", ["zero3", "gtp"])
@pytest.mark.thorough
def test_a_loss_may_use_another_engines_sharded_weight(ranks, name):
    on(ranks, name, _teacher)


def _pruned_siblings(layout):
    model = tiny()
    for block in model.model.layers:
        block.self_attn.k_proj.register_forward_pre_hook(lambda m, _: (m.weight.data[:, ::2].zero_(), None)[1])
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, layout, merge_gemms=True)
    engine.forward_backward(own_loss, [text()])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, [text()])[1])


@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2), Layout(tp=2, sequence_parallel=True)], ids=str)
@pytest.mark.tiers(quick=1)
def test_a_layer_with_a_pre_hook_is_not_computed_ahead_of_it(ranks, layout):
    ranks.run(2, _pruned_siblings, layout)


class Remembering(nn.Linear):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_the_state_has_extra_state_and_never_lacks_a_parameter():
    model, fresh = Remembering(2, 2), Remembering(2, 2)
    model.note = "kept"
    engine = gradloom.parallelize(model)
    fresh.load_state_dict(engine.full_state_dict())
    assert fresh.note == "kept"
    model.late = nn.Parameter(torch.ones(1), requires_grad=False)
    with pytest.raises(gradloom.GradloomError, match="late was added after parallelize"):
        engine.full_state_dict()
    with pytest.raises(gradloom.GradloomError, match="late was added, replaced or unfrozen"):
        engine.forward_backward(lambda model, x: model(x).sum(), [torch.ones(1, 2)])
    del model.late
    model.register_buffer("late", torch.ones(1))
    assert engine.full_state_dict()["late"] == 1


def test_dtype_serves_a_model_of_mixed_dtypes():
    model = build(tied=False)
    model.blocks[0].half()
    assert {p.dtype for p in gradloom.parallelize(model, dtype=torch.float32).model.parameters()} == {torch.float32}
    model, plain = build(tied=False).bfloat16(), build(tied=False).bfloat16()
    model.head.float()
    engine = gradloom.parallelize(model, dtype=torch.bfloat16, device="cpu")
    engine.forward_backward(loss_fn, [batch(0)])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, [batch(0)])[1], rtol=2**-6)


def _warnings(layout, options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        gradloom.parallelize(build(), layout, **options)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("option", "value", "idle", "working"),
    [
        ("keep_gathered", True, "zero2", "zero3"),
        ("prefetch_mib", 4, "zero1", "gtp"),
        ("negotiate", True, "zero1", "zero2"),
        ("conditional", Block, "zero0", "zero3"),
        ("bucket_mib", 1, "zero3", "zero1"),
        ("units", nn.Linear, "zero1", "zero2"),
    ],
)
@pytest.mark.tiers(quick="prefetch_mib-4-zero1-gtp")
def test_an_option_without_effect_says_so(ranks, option, value, idle, working):
    (said,) = on(ranks, idle, _warnings, {option: value})[0]
    assert said.startswith(f"{option} has no effect")
    assert on(ranks, working, _warnings, {option: value})[0] == []


class Averaging(torch.optim.SGD):
    def eval(self):
        for param in self.param_groups[0]["params"]:
            param.data.mul_(0.5)


def _schedule_free(layout, dtype):
    model, loaded = build(), build(seed=1).to(dtype)
    engine = gradloom.parallelize(model, layout, dtype=dtype)
    optimizer = engine.optimizer(Averaging)
    with engine.gathered():
        model.load_state_dict(loaded.state_dict())
    with torch.no_grad():
        model(**batch(0))
    optimizer.eval()
    loaded.load_state_dict({name: value / 2 for name, value in loaded.state_dict().items()})
    with engine.gathered() if layout.zero == 3 else nullcontext():
        torch.testing.assert_close(model.state_dict(), loaded.state_dict(), rtol=0, atol=0, check_dtype=False)

    # By hand, the weights follow at the next call of any block, and their neighbours keep their own edits.
    with torch.no_grad():
        model(**batch(0))
    optimizer.param_groups[0]["params"][-1].zero_()
    loaded.blocks[2].down.weight.data.zero_()
    if layout.zero < 3:
        for each in (model, loaded):
            each.blocks[2].up.weight.data.mul_(2)
        refused("yet to follow", model.state_dict)
    x = torch.ones(1, WIDTH, dtype=dtype).cumsum(1)
    torch.testing.assert_close(model.blocks[2](x), loaded.blocks[2](x))
    assert_gradients_equal(engine.full_state_dict(), loaded.float().state_dict())
    assert copy.deepcopy(optimizer.param_groups)[0]["params"][-1].abs().sum() == 0
    if layout.zero == 3:
        with pytest.raises(GradloomError, match=r"Leave engine\.gathered"), engine.gathered():
            optimizer.eval()


@pytest.mark.parametrize("name", ["one", "zero3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.tiers(quick=1)
def test_edits_of_weights_and_of_masters_both_last(ranks, name, dtype):
    on(ranks, name, _schedule_free, dtype)


def test_clearing_by_hand_recovers_from_a_forward_that_failed():
    model, plain = build(), build()
    engine = gradloom.parallelize(model, device="cpu")
    with pytest.raises(TypeError):
        engine.forward_backward(loss_fn, [batch(1), batch(2, unknown=0)])
    nn.Sequential(model).zero_grad()
    engine.forward_backward(loss_fn, [batch(0)], last=False)
    assert all(param.grad is not None for param in model.parameters())
    engine.forward_backward(loss_fn, [])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, [batch(0)])[1])
    model.zero_grad()
    engine.forward_backward(loss_fn, [batch(0)], last=False)
    for param in model.parameters():
        param.grad = torch.ones(param.shape)
    refused("cleared or replaced", engine.forward_backward, loss_fn, [batch(0)])


def test_a_mended_gradient_is_applied():
    model = build()
    engine = gradloom.parallelize(model, device="cpu")
    optimizer, weight = engine.optimizer(torch.optim.SGD, lr=1.0), model.blocks[0].up.weight
    before = weight.detach().clone()
    weight.register_hook(lambda gradient: gradient * torch.nan)
    engine.forward_backward(loss_fn, [batch(0)])
    weight.grad.nan_to_num_(1.0)
    optimizer.step()
    assert not engine.step_skipped and torch.equal(weight, before - 1)


def _edit_between_forward_and_backward(layout):
    engine = gradloom.parallelize(build(), layout)
    loss = loss_fn(engine.model, batch(0))[0]
    with engine.gathered(), torch.no_grad():
        engine.model.blocks[1].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(loss)
    engine.zero_grad()


@pytest.mark.parametrize("name", ["zero1", "zero3"])
@pytest.mark.tiers(quick=1)
def test_an_edit_between_forward_and_backward_is_refused_as_in_plain_pytorch(ranks, name):
    on(ranks, name, _edit_between_forward_and_backward)


def test_what_is_left_of_a_closed_engine(tmp_path):
    model = nn.Linear(2, 2)
    engine = gradloom.parallelize(model, dtype=torch.bfloat16, device="cpu")
    optimizer = engine.optimizer(torch.optim.SGD)
    engine.save(tmp_path / "checkpoint")
    engine.close()
    engine.load(tmp_path / "checkpoint")
    model(torch.ones(2)).sum().backward()
    refused("plain optimizer", optimizer.step)
    assert model.float()(torch.ones(2)).dtype == torch.float32

"""Muon's updates under every layout, against an oracle that takes singular values."""

import copy
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from torch import optim

import gradloom
from gradloom import Layout, UsageError
from gradloom.optim.matrices import owners, rule
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients, recorded
from tests.comm.transports import as_on_cpus, as_on_gpus
from tests.engine import zoo
from tests.expert_parallel.common import oracle_of
from tests.optim.common import LAYOUTS, Oracle, is_matrix, model_of
from tests.tiny import own_loss, text

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, offload")

LR = 0.05


def _start(kind, layout, ns_dtype=torch.float32, **options):
    engine = gradloom.parallelize(model_of(kind), layout, **{"bucket_mib": 0.01, "timeout": 120, **options})
    groups, rest = gradloom.matrix_groups(engine.model)
    muon = engine.optimizer(optim.Muon, groups, lr=LR, ns_dtype=ns_dtype)
    return engine, {"muon": muon, "rest": engine.optimizer(optim.SGD, rest, lr=LR)}


def _step(engine, optimizers, oracle, step):
    """Noise in the gradient is magnified, so that and the update from it are each compared by themselves."""
    data = [text(10 * step + i, 4, 12) for i in range(2 * engine.data_size)]
    plain, before = oracle_of(model_of(oracle.kind)), engine.full_state_dict()
    plain.load_state_dict(before)
    engine.forward_backward(gradloom.causal_lm_loss, data[engine.data_rank :: engine.data_size])
    if engine.dtype == torch.float32:
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, data)[1])
    engine.clip_grad_norm_(0.5)
    gradients = engine.full_gradients()
    engine.step(*optimizers.values())
    assert_gradients_equal(engine.full_gradients(), gradients)
    engine.zero_grad()
    after, expected = engine.full_state_dict(), oracle.updates(before, gradients)
    assert_gradients_equal({name: after[name].double() - before[name] for name in expected}, expected, floor=0)
    others = {name: before[name] - LR * each for name, each in gradients.items() if not is_matrix(name, each)}
    assert_gradients_equal({name: after[name] for name in others}, others)
    engine.check_replicas()


def _trains(kind, layout, options):
    with hostile(), patch.object(owners, "ROUND_ELEMENTS", 1000), patch("gradloom.optim.offload.WINDOW_ELEMENTS", 448):
        engine, optimizers = _start(kind, layout, **options)
        oracle = Oracle(kind, LR)
        for step in range(3):
            _step(engine, optimizers, oracle, step)


@pytest.mark.parametrize("way", [as_on_cpus, as_on_gpus])
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": torch.bfloat16}, {"offload_optimizer": True}, {"offload_optimizer": 0.5, "dtype": torch.bfloat16}],
    ids=["fp32", "bf16", "offload", "half-offload-bf16"],
)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.tiers(quick="zero0-offload-as_on_gpus", thorough=19)
def test_updates_equal_one_process(ranks, name, options, way):
    size, kind, layout = LAYOUTS[name]
    ranks.run(size, way, _trains, kind, layout, options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True, "dtype": torch.bfloat16}], ids=["fp32", "offload"])
@pytest.mark.parametrize("name", ["one", "zero1", "tp-zero3", "ep"])
@pytest.mark.tiers(thorough=["one-fp32", "zero1-offload", "tp-zero3-fp32"])
def test_updates_on_a_gpu(gpu_ranks, name, options):
    size, kind, layout = LAYOUTS[name]
    gpu_ranks.run(size, _trains, kind, layout, options)


def _phase(kind, layout, folder, oracle, options):
    engine, optimizers = _start(kind, layout, **options)
    if oracle.means:
        engine.load(folder, optimizers)
    for step in range(2):
        _step(engine, optimizers, oracle, step + 2 * bool(oracle.means))
    engine.save(folder, optimizers)
    return oracle


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("phi3", [(3, Layout(zero=3)), (4, Layout(tp=2, pp=2)), (1, Layout())]),
        ("gpt_oss", [(4, Layout(ep=4)), (2, Layout(tp=2))]),
    ],
)
@pytest.mark.tiers(quick=1)
def test_a_resume_under_another_layout(ranks, tmp_path, kind, layouts):
    oracle = Oracle(kind, LR)
    for at, (size, layout) in enumerate(layouts):
        oracle = ranks.run(size, _phase, kind, layout, tmp_path / "saved", oracle, {"offload_optimizer": at == 1})[0]


def _matrices(model):
    return [param for param in model.blocks.parameters() if param.ndim == 2]


def _like_torch(layout, own, settings):
    """On the same gradients. In bf16 the order of a GEMM's sums could still show, so some are allowed to differ."""
    model, plain = zoo.build(), zoo.build()
    engine = gradloom.parallelize(model, layout, bucket_mib=2e-4)
    ours = (
        optim.Muon(_matrices(model), **settings) if own else engine.optimizer(optim.Muon, _matrices(model), **settings)
    )
    optimizers = ours, optim.Muon(_matrices(plain), **copy.deepcopy(settings))
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
    for step in range(3):
        order = [0, 2] if step == 1 else None
        engine.forward_backward(zoo.loss_fn, [zoo.batch(engine.data_rank, 0, step, order=order)])
        gradients = engine.full_gradients()
        for name, param in plain.named_parameters():
            param.grad = gradients.get(name)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        model.zero_grad()
        assert_gradients_equal(engine.full_state_dict(), plain.state_dict())
    assert isinstance(ours, optim.Muon)


@pytest.mark.parametrize("own", [False, True], ids=["made", "adopted"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("zero0", {"lr": 0.1}),
        ("zero1x3", {"lr": torch.tensor(0.1), "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
        ("zero3", {"lr": 0.1, "ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "momentum": 0.5, "weight_decay": 0}),
    ],
)
@pytest.mark.tiers(quick=1)
def test_the_default_iteration_is_that_of_torch(ranks, name, own, settings):
    zoo.on(ranks, name, _like_torch, own, settings)


def _skips(layout, options):
    engine, optimizers = _start("llama", layout, **options)
    oracle = Oracle("llama", LR)
    for step in range(2):
        before = engine.full_state_dict()
        engine.forward_backward(lambda model, batch: own_loss(model, batch)[0] * torch.nan, [text()])
        engine.step(*optimizers.values())
        engine.zero_grad()
        torch.testing.assert_close(engine.full_state_dict(), before, rtol=0, atol=0)
        _step(engine, optimizers, oracle, step)


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True}])
@pytest.mark.tiers(quick=1)
def test_a_skipped_step_changes_neither_weights_nor_momentum(ranks, options):
    ranks.run(2, _skips, Layout(), options)


def _costs(layout):
    engine, optimizers = _start("llama", layout, torch.bfloat16)
    engine.forward_backward(gradloom.causal_lm_loss, [text()])
    seen, sent, transform, exchange = [], [], rule.MuonRule.transform, engine.mesh.world.send_recv
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(rule.MuonRule, "transform", lambda *args: seen.append(args[1].numel()) or transform(*args))
        )
        stack.enter_context(
            patch.object(engine.mesh.world, "send_recv", lambda *a, **k: sent.extend(a[0]) or exchange(*a, **k))
        )
        stack.enter_context(patch.object(owners, "ROUND_ELEMENTS", 1000))
        events = stack.enter_context(recorded())
        engine.step(*optimizers.values())
    launched = [event.tag for event in events if (event.phase, event.kind) == ("launch", "all_gather")]
    assert len(launched) == len(set(launched))
    order = [(event.phase, event.tag) for event in events if event.kind == "send_recv"]
    assert order.index(("launch", "the directions of round 1")) < order.index(("wait", "the directions of round 0"))
    assert order.index(("launch", "the updates of round 1")) < order.index(("wait", "the updates of round 0"))
    return sum(seen), sum(tensor.nbytes for tensor, _ in sent)


@pytest.mark.parametrize("layout", [Layout(), Layout(zero=3), Layout(tp=2)], ids=str)
@pytest.mark.tiers(quick=1)
def test_each_matrix_is_transformed_once_for_at_most_four_bytes_an_element(ranks, layout):
    elements = sum(param.numel() for name, param in model_of("llama").named_parameters() if is_matrix(name, param))
    transformed, sent = map(sum, zip(*ranks.run(4, _costs, layout), strict=True))
    assert transformed == elements and 0 < sent <= 4 * elements


class RowNormalised(gradloom.MatrixOptimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "weight_decay": 0.1})

    def direction(self, grad, state, group):
        state["step"], state["sum"] = state.get("step", 0) + 1, state.get("sum", 0) + grad
        return state["sum"] / state["step"] + 0.01

    def transform(self, matrices, group):
        return matrices / matrices.norm(dim=2, keepdim=True)

    def scale(self, rows, columns, group):
        return 1 / rows


def _of_the_user(layout, options):
    model, plain, by_hand = zoo.build(), zoo.build(), zoo.build()
    engine = zoo.start(model, layout, **options)
    optimizers = engine.optimizer(RowNormalised, _matrices(model), lr=0.5), RowNormalised(_matrices(plain), lr=0.5)
    sums = [0] * len(_matrices(plain))
    for step in range(1, 4):
        engine.forward_backward(zoo.loss_fn, zoo.two_batches(engine.data_rank, step))
        for each in (plain, by_hand):
            plain_gradients(each, zoo.loss_fn, [b for r in range(engine.data_size) for b in zoo.two_batches(r, step)])
        for at, weight in enumerate(_matrices(by_hand)):
            sums[at] = sums[at] + weight.grad
            weight.data = 0.95 * weight - 0.5 / len(weight) * torch.nn.functional.normalize(sums[at] / step + 0.01)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    assert_gradients_equal(plain.state_dict(), by_hand.state_dict())
    assert_gradients_equal(engine.full_state_dict(), by_hand.state_dict())


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True}])
@pytest.mark.parametrize("name", ["zero3x3", "gtp-tp"])
@pytest.mark.tiers(quick=1)
def test_a_matrix_optimizer_of_the_user(ranks, name, options):
    zoo.on(ranks, name, _of_the_user, options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": 2}, r"blocks\.0\.up\.weight has 13 rows, which split=2"),
        ({"split": (3, 0)}, "split takes"),
        ({"split_dim": 0}, "split_dim must"),
        ({"ns_dtype": torch.int8}, "ns_dtype must"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_bad_settings_are_named(settings, message):
    engine = gradloom.parallelize(zoo.build())
    with pytest.raises(UsageError, match=message):
        engine.optimizer(optim.Muon, _matrices(engine.model), **settings)
    with pytest.raises(UsageError, match=r"blocks\.0\.norm\.weight has the shape \(6,\).*matrix_groups"):
        engine.optimizer(optim.Muon)


def _with_a_hook(layout):
    engine, optimizers = _start("llama", layout)
    seen = []
    optimizers["rest"].register_step_post_hook(lambda *_: seen.append(engine.evaluate(own_loss, [text(0)]).loss))
    engine.forward_backward(own_loss, [text(engine.rank)])
    engine.step(*optimizers.values())
    assert seen == [engine.evaluate(own_loss, [text(0)]).loss]


def test_a_step_hook_sees_the_new_weights(ranks):
    ranks.run(2, _with_a_hook, Layout())


def test_a_later_group_has_the_settings_of_the_first():
    engine = gradloom.parallelize(zoo.build())
    first, second, *_ = _matrices(engine.model)
    muon = engine.optimizer(optim.Muon, [first], split=(1,), ns_dtype=torch.float32)
    muon.add_param_group({"params": [second]})
    assert [(group["split"], group["ns_dtype"]) for group in muon.param_groups] == [((1,), torch.float32)] * 2

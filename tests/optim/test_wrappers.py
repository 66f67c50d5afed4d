"""Optimizers from other libraries: abstract bases, wrappers, and tables of parameters of their own."""

import copy
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from functools import partial

import pytest
import torch
from torch import nn, optim

import gradloom
from gradloom import Layout, UsageError


class Base(ABC, optim.Optimizer):
    @abstractmethod
    def rate(self, param): ...

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad, alpha=self.rate(param))


class Abstract(Base):
    def __init__(self, params):
        super().__init__(params, {})

    def rate(self, param):
        return 0.1


class Tables(Abstract):
    """Each look-up has a default, so a miss is silent."""

    def __init__(self, params):
        super().__init__(params)
        self.by_tensor, self.by_id = {params[0]: 0.5}, {"rates": {id(params[1]): 2.0}}
        self.halved, self.ids = {params[2]}, [id(params[3])]
        params[0].boost = 1.5

    def rate(self, param):
        factor = self.by_tensor.get(param, 1.0) * self.by_id["rates"].get(id(param), 1.0) * getattr(param, "boost", 1.0)
        return 0.05 * factor if param in self.halved or id(param) in self.ids else 0.1 * factor


class Lookahead:
    """It is no torch optimizer, so only the inner one's step runs hooks."""

    def __init__(self, params):
        self.optimizer = optim.SGD(params, lr=0.1, momentum=0.5)
        self.state = defaultdict(dict, {param: {"slow": param.detach().clone()} for param in params})

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def zero_grad(self):
        self.optimizer.zero_grad()

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        for param in self.param_groups[0]["params"]:
            slow = self.state[param].setdefault("slow", param.detach().clone())
            param.copy_(slow.lerp_(param, 0.5))


class HookedLookahead(Lookahead, ABC, optim.Optimizer):
    def __init__(self, params):
        super().__init__(params)
        self.defaults, self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = (
            {},
            OrderedDict(),
            OrderedDict(),
        )
        self._patch_step_function()


class SharedState(HookedLookahead):
    """Its `state` is the inner optimizer's, and can't be assigned."""

    state = property(lambda self: self.optimizer.state)

    def __init__(self, params):
        self.optimizer, self.params = optim.Adagrad(params, lr=0.1, initial_accumulator_value=1.0), params
        self.defaults, self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = (
            {},
            OrderedDict(),
            OrderedDict(),
        )
        self._patch_step_function()

    @torch.no_grad()
    def step(self):
        for param in self.params:
            param.grad.mul_(0.5)
            param.mul_(0.9)
        self.optimizer.step()


class ByPosition(Lookahead):
    def __init__(self, params):
        self.optimizer = optim.SGD(params, lr=0.1)
        self.slow = [param.detach().clone() for param in params]


def _model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def _train(model, optimizer, ranks):
    for step in range(3):
        for rank in ranks:
            x = torch.randn(8, 4, generator=torch.Generator().manual_seed(10 * step + rank))
            ((model(x).float() - x).square().sum(1).mean() / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _like_plain(cls, dtype):
    model, plain = _model(), _model()
    engine = gradloom.parallelize(model, Layout(zero=0), dtype=dtype)
    _train(model, cls(list(model.parameters())), [engine.rank])
    _train(plain, cls(list(plain.parameters())), range(engine.world_size))
    atol = 1e-6 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(dict(engine.full_state_dict()), dict(plain.state_dict()), atol=atol, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("cls", [Abstract, Tables, Lookahead, HookedLookahead, SharedState])
@pytest.mark.tiers(quick="Tables-fp32", thorough=4)
def test_under_zero_0_the_weights_are_those_of_plain_pytorch(ranks, cls, dtype):
    ranks.run(2, _like_plain, cls, dtype)


def _made_by_the_engine():
    class Grouped(Tables):
        def __init__(self, groups):
            optim.Optimizer.__init__(self, groups, {})
            self.by_tensor, self.by_id, self.halved, self.ids = {named[0]: 0.5}, {"rates": {}}, {named[2]}, []

    model, plain = _model(), _model()
    engine, named = gradloom.parallelize(model, Layout(zero=0)), list(model.parameters())
    _train(model, engine.optimizer(Grouped), [0])
    named = list(plain.parameters())
    _train(plain, Grouped(named), [0])
    torch.testing.assert_close(dict(engine.full_state_dict()), dict(plain.state_dict()))


def test_an_optimizer_that_the_engine_makes_keeps_its_tables_too(ranks):
    ranks.run(1, _made_by_the_engine)


def _saves(path):
    model = _model()
    engine = gradloom.parallelize(model, Layout(zero=0))
    optimizer = HookedLookahead(list(model.parameters()))
    _train(model, optimizer, [0])
    with pytest.raises(UsageError, match="would lose that of SGD"):
        engine.save(path, optimizer)


def test_a_checkpoint_never_drops_half_of_a_wrappers_state(ranks, tmp_path):
    ranks.run(1, _saves, tmp_path / "step")


def _refused(cls, zero, freeze, message):
    model = _model()
    model[0].weight.requires_grad_(not freeze)
    engine = gradloom.parallelize(model, Layout(zero=zero))
    with pytest.raises(UsageError, match=message):
        _train(model, cls(list(model.parameters())), [engine.rank])


def test_tables_that_cannot_follow_are_refused(ranks):
    ranks.run(2, _refused, Lookahead, 1, False, r"Lookahead\.state .* Use zero=0")
    ranks.run(2, _refused, ByPosition, 0, True, r"ByPosition\.slow .* frozen")


RATES = {}


class ByGlobal(Abstract):
    def rate(self, param):
        return RATES.get(id(param), 0.1)

    def eval(self):
        for param in self.param_groups[0]["params"]:
            param.data.lerp_(self.state[param].setdefault("zero", torch.zeros_like(param)), RATES.get(id(param), 0.1))


def _by_global(model, make):
    RATES[id(model[0].weight)] = 0.01
    return make(ByGlobal, list(model.parameters()))


def _by_closure(model, make):
    decays = {model[2].weight: 0.5}

    class Decaying(Lookahead):
        def __init__(self, params):
            self.optimizer = make(optim.AdamW, params, lr=0.1, eps=1.0)

        @torch.no_grad()
        def step(self):
            self.optimizer.step()
            for param in self.param_groups[0]["params"]:
                param.mul_(decays.get(param, 1.0))

    return Decaying(list(model.parameters()))


def _through_the_model(model, make):
    class Sparing(Abstract):
        def rate(self, param):
            return 0.0 if param is model[2].bias else 0.1

    return make(Sparing, list(model.parameters()))


def _plainly(cls, params, **settings):
    return cls(params, **settings)


def _table_elsewhere(dtype, folder):
    for build, by_engine in [
        (_by_global, 0),
        (_by_global, 1),
        (_by_closure, 0),
        (_through_the_model, 0),
        (_through_the_model, 1),
    ]:
        RATES.clear()
        model, plain = _model(), _model()
        engine = gradloom.parallelize(model, Layout(zero=0), dtype=dtype)
        ours, theirs = build(model, engine.optimizer if by_engine else _plainly), build(plain, _plainly)
        _train(model, ours, [engine.rank])
        _train(plain, theirs, range(engine.world_size))
        if build is _by_global:
            ours.eval()
            theirs.eval()
        atol = 1e-6 if dtype == torch.float32 else 1e-2
        torch.testing.assert_close(dict(engine.full_state_dict()), dict(plain.state_dict()), atol=atol, rtol=0)
        torch.testing.assert_close(
            dict(model.named_parameters()), {k: v.to(dtype) for k, v in engine.full_state_dict().items()}
        )
        if build is _by_closure:
            state = copy.deepcopy(ours.optimizer.state_dict())
            engine.save(folder, ours.optimizer)
            engine.load(folder, ours.optimizer)
            ours.optimizer.load_state_dict(ours.optimizer.state_dict())
            assert state["state"][0]["exp_avg"].dtype == torch.float32
            torch.testing.assert_close(ours.optimizer.state_dict()["state"], state["state"], atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.tiers(quick=1)
def test_tables_in_closures_and_globals_work_under_zero_0(ranks, dtype, tmp_path):
    ranks.run(2, _table_elsewhere, dtype, tmp_path / "checkpoint")


def _sharded_with_a_table_elsewhere():
    model = _model()
    engine = gradloom.parallelize(model, Layout(zero=1))
    with pytest.raises(UsageError, match=r"RATES is a table .* 0\.weight"):
        _by_global(model, partial(engine.optimizer, elementwise=True))
    with pytest.raises(UsageError, match=r"decays is a table .* 2\.weight"):
        _train(model, _by_closure(model, _plainly), [engine.rank])


def test_they_are_refused_for_shards(ranks):
    ranks.run(2, _sharded_with_a_table_elsewhere)


def _with_an_ema():
    averages = []
    for is_plain in (False, True):
        model = _model()
        if not is_plain:
            engine = gradloom.parallelize(model, Layout(zero=1))
        ema = {param: param.detach().clone() for param in model.parameters()}
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        optimizer.register_step_post_hook(lambda *_, ema=ema: [ema[p].lerp_(p.detach(), 0.5) for p in ema] and None)
        _train(model, optimizer, [0, 1] if is_plain else [engine.rank])
        averages.append(list(ema.values()))
    torch.testing.assert_close(*averages)


def test_a_hook_that_never_looks_at_the_groups_may_keep_a_table_of_sharded_parameters(ranks):
    ranks.run(2, _with_an_ema)


def test_a_table_that_is_added_to_the_engines_optimizer_is_refused():
    engine = gradloom.parallelize(_model(), device="cpu")
    optimizer = engine.optimizer(optim.SGD)
    optimizer.skipped = {engine.model[0].bias}
    with pytest.raises(UsageError, match=r"SGD\.skipped is a table"):
        _train(engine.model, optimizer, [0])


@pytest.mark.filterwarnings("ignore:On a CPU")
def test_a_subclass_that_calls_its_bases_step_can_be_offloaded():
    class Derived(optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    plain, engine = _model(), gradloom.parallelize(_model(), device="cpu", offload_optimizer=True)
    _train(plain, optim.AdamW(plain.parameters()), [0])
    _train(engine.model, engine.optimizer(Derived, elementwise=True), [0])
    torch.testing.assert_close(dict(engine.full_state_dict()), dict(plain.state_dict()))

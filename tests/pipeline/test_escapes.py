"""State that goes from one stage to another other than as a block's result: right, or refused by name."""

import array
import copy
import io
import logging
import os
import sys
import threading
import weakref
from contextvars import ContextVar
from enum import Enum
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gradloom
from gradloom import GradloomError
from gradloom.pipeline import escapes
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.pipeline.common import Block, Stack, check_parity, deep, rows, squares, start

LOSSES, CACHE, LATEST, LOCAL = [], {}, None, threading.local()
VARIABLE, SETTINGS = ContextVar("variable"), SimpleNamespace(scale=1.0)


class Tracker:
    __slots__ = ("last",)
    total = 0

    def note(self, value):
        self.last = value


TRACKER, ARRAY = Tracker(), np.zeros(1)


def _set_global(value):
    global LATEST
    LATEST = value


def _in_default(value=None, kept=[]):  # noqa: B006
    kept += [] if value is None else [value]
    return kept.pop() if value is None else None


# How a block leaves a value, and how the loss function finds it.
CHANNELS = {
    "global-list": (lambda value: LOSSES.append(value), lambda: sum(LOSSES.pop() for _ in range(len(LOSSES)))),
    "global-dict": (lambda value: CACHE.update(last=value), lambda: CACHE["last"]),
    "global-name": (_set_global, lambda: LATEST),
    "slots": (lambda value: TRACKER.note(value), lambda: TRACKER.last),
    "class": (lambda value: setattr(Tracker, "total", value), lambda: Tracker.total),
    "thread-local": (lambda value: setattr(LOCAL, "last", value), lambda: LOCAL.last),
    "context-variable": (lambda value: VARIABLE.set(value), lambda: VARIABLE.get()),
    "array": (lambda value: ARRAY.fill(float(value.detach()) + ARRAY[0]), lambda: ARRAY[0]),
    "default-argument": (_in_default, _in_default),
}


def _hooked(hook, blocks=range(4)):
    model = Stack()
    for index in blocks:
        model.blocks[index].register_forward_hook(hook)
    return model


def _through(channel, writer, form):
    write, read = CHANNELS[channel]

    def leave(x):
        write({"gradient": x.mean(), "detached": x.mean().detach(), "number": np.float32(x.mean().item())}[form])

    class Leaving(Block):
        def forward(self, x):
            leave(x)
            return super().forward(x)

    model = Stack(Leaving) if writer == "forward" else _hooked(lambda module, args, out: leave(out))
    if writer == "patched-forward":
        model = Stack()
        for block in model.blocks:
            block.forward = lambda x, inner=block.forward: leave(x) or inner(x)
    engine = start(model, recompute=writer == "patched-forward")
    with pytest.raises(GradloomError, match=r"blocks\.0 changes .*later stages"):
        engine.forward_backward(lambda model, x: model(x).sum() * read(), rows(1))
    LOSSES.clear()
    CACHE.clear()


def _through_each(writer):
    for channel in CHANNELS:
        for form in ("gradient", "detached") if channel == "array" else ("gradient", "detached", "number"):
            _through(channel, writer, form)


@pytest.mark.parametrize("writer", ["forward", "hook", "patched-forward"])
@pytest.mark.tiers(quick="patched-forward")
def test_a_value_that_a_block_leaves_for_the_loss_is_refused_wherever_it_is_kept(ranks, writer):
    ranks.run(2, _through_each, writer)


def _installed_library():
    """As MegaBlocks keeps its balancing losses."""
    library = sys.modules["moe_library"] = ModuleType("moe_library")
    library.__file__ = "site-packages/moe_library.py"
    exec("KEPT = []\ndef _keep(x): KEPT.append(x)\ndef save(x): _keep(x)\ndef load(): return KEPT.pop()", vars(library))
    return library.save, library.load


def _own_module_with_a_librarys_name():
    module = ModuleType("fla")
    exec("KEPT = []\ndef save(x): KEPT.append(x)\ndef load(): return KEPT.pop()", vars(module))
    return module.save, module.load


def _library_channels():
    config, logger, text, numbers = transformers.LlamaConfig(), logging.getLogger("a"), io.StringIO(), array.array("f")
    table, generator, rng = weakref.WeakKeyDictionary(), torch.Generator(), np.random.default_rng(0)
    logging.getLogger("b")
    return {
        "installed": _installed_library(),
        "namesake": _own_module_with_a_librarys_name(),
        "config": (lambda x: setattr(config, "last", x), lambda: config.last),
        "logger": (lambda x: setattr(logger, "last", x), lambda: logger.last),
        "logger-by-name": (lambda x: setattr(logging.getLogger("b"), "last", x), lambda: logging.getLogger("b").last),
        "namespace": (lambda x: setattr(np, "last", x), lambda: np.last),
        "environment": (lambda x: os.environ.update(LAST=str(x.item())), lambda: float(os.environ["LAST"])),
        "weak-dict": (lambda x: table.update({Tracker: x}), lambda: table[Tracker]),
        "text": (lambda x: text.write("x"), lambda: len(text.getvalue())),
        "numbers": (lambda x: numbers.append(x.item()), lambda: sum(numbers)),
        "generator": (lambda x: torch.rand((), generator=generator), lambda: torch.rand((), generator=generator)),
        "numpy-generator": (lambda x: rng.random(), lambda: rng.random()),
    }


def _through_libraries():
    for name, channel in _library_channels().items():
        with patch.dict(CHANNELS, {name: channel}), patch.dict(os.environ):
            _through(name, "forward", "gradient")
    vars(np).pop("last", None)


def test_a_value_that_a_block_leaves_in_another_library_is_refused(ranks):
    ranks.run(2, _through_libraries)


class LateStarter(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 6:
            LOSSES.append(x.mean())
        return super().forward(x)


def _late():
    engine = start(Stack(LateStarter))
    engine.forward_backward(squares, rows(6))
    engine.zero_grad()
    with pytest.raises(GradloomError, match=r"blocks\.0 changes LOSSES"):
        engine.forward_backward(squares, rows(1))
    LOSSES.clear()


def _walks_in_a_step():
    engine = start(deep(depth=2))
    microbatches = [{"input_ids": torch.arange(8)[None]}] * 3
    engine.forward_backward(gradloom.causal_lm_loss, microbatches, last=False)
    with patch.object(escapes, "_add_modules", wraps=escapes._add_modules) as walk:
        engine.forward_backward(gradloom.causal_lm_loss, microbatches)
    return walk.call_count


def test_the_losss_patches_for_one_call_cost_a_later_stage_one_snapshot_and_the_first_none(ranks):
    assert ranks.run(2, _walks_in_a_step) == [0, 3]


def test_every_forward_is_checked(ranks):
    ranks.run(2, _late)


def _scale(module, args, out, factor=1.0):
    return out * factor


class Parity(Enum):
    EVEN, ODD = range(2)


class Telling(Block):
    def forward(self, x):
        return super().forward(x), Parity(len(x) % 2), np.int64(len(x)), {len(x)}, [1]


class Listening(Stack):
    def __init__(self):
        super().__init__(Telling)

    def forward(self, x):
        x, factor = self.stem(x), 1
        for block in self.blocks:
            x, parity, count, counts, ones = block(x)
            ones.append(1)
            factor += (parity is Parity.ODD) + (count == 3) + (2 in counts) + len(ones)
        return self.head(x) * factor


class ThroughData(Stack):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
            self.change(x)
        return self.head(x)


class Memoising(Block):
    def forward(self, x):
        if len(x) not in CACHE:
            CACHE[len(x)] = torch.arange(len(x))[:, None] / 4
        logging.getLogger("blocks").debug("A library's state is not the model's.")
        return super().forward(x) + CACHE[len(x)]


class KeepsForTheLoss(Stack):
    """It changes state after its blocks, which no code before them reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, x):
        self.depth = 0
        x = self.stem(x)
        for block in self.blocks:
            self.depth += 1
            x = block(x) / self.depth
        x = self.head(x)
        self.centre.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


RIGHT = {
    "partial-hook": lambda: _hooked(partial(_scale, factor=0.25)),
    "values": Listening,
    "data-in-place": lambda: ThroughData(lambda x: x.data.mul_(0.5)),
    "data-assigned": lambda: ThroughData(lambda x: setattr(x, "data", x.data * 0.5)),
    "cache": lambda: Stack(Memoising),
    "late-state": KeepsForTheLoss,
}


def _right(name, schedule):
    plain = RIGHT[name]()
    engine = start(copy.deepcopy(plain), schedule)
    for seed in range(2):
        CACHE.clear()
        engine.forward_backward(squares, rows(4, seed))
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, squares, rows(4, seed))[1])
        engine.zero_grad()
    CACHE.clear()


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.tiers(quick="values-1f1b", thorough=5)
def test_right(ranks, name, schedule):
    ranks.run(2, _right, name, schedule)


class Trainer:
    def __init__(self):
        self.norms, self.weight = {}, 2

    def log(self, name, module, args, out):
        self.norms[name] = out.detach().norm()
        return out

    def loss(self, model, x):
        return model(x).square().sum() * self.weight


def _logged():
    model, trainer = Stack(), Trainer()
    for index, block in enumerate(model.blocks):
        block.register_forward_hook(partial(trainer.log, index))
    check_parity(model, "1f1b", (3, 3), trainer.loss, data=rows)
    assert len(trainer.norms) == 2  # This stage's blocks.


def test_hooks_may_log_to_an_object_whose_other_attributes_the_loss_reads(ranks):
    ranks.run(2, _logged)


class Decaying(Stack):
    def __init__(self, read, change):
        super().__init__()
        self.read, self.change, self.scale, self.state = read, change, 1.0, SimpleNamespace(scale=1.0)
        self.register_buffer("mean", torch.ones(()))

    def forward(self, x):
        x = super().forward(x * self.read(self))
        self.change(self, x.detach().mean())
        return x


def _for_a_while(model, x):
    before = model.scale, SETTINGS.scale
    model.scale = SETTINGS.scale = 0.5
    try:
        return model(x).square().sum()
    finally:
        model.scale, SETTINGS.scale = before


def _restored():
    model = Decaying(lambda model: model.scale, lambda *_: None)
    model.blocks = nn.ModuleList(Annealed() for _ in range(4))
    check_parity(model, "1f1b", (3,), _for_a_while, data=rows)


def test_the_loss_function_may_change_state_for_the_time_of_its_call(ranks):
    ranks.run(2, _restored)


def _steered():
    model, kept = Stack(), {}
    model.blocks[0].register_forward_hook(lambda module, args, out: kept.update(first=out.detach().mean()))
    model.blocks[3].register_forward_hook(lambda module, args, out: out + kept.get("first", 0))
    return model


class Passing(Block):
    def forward(self, x):
        self.shared.last, x = x.detach().mean(), x + getattr(self.shared, "last", 0)
        return super().forward(x)


def _shares_a_module():
    model, shared = Stack(Passing), nn.Identity()
    for block in model.blocks:
        block.shared = shared
    return model


class Nesting(Block):
    def __init__(self):
        super().__init__()
        self.kept = {"penalties": [0]}

    def forward(self, x):
        self.kept["penalties"][0] = x.mean()
        return super().forward(x)


class Boxing(Block):
    def forward(self, x):
        return super().forward(x), object()


class Unboxing(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x, _ = block(x)
        return self.head(x)


def _assign_scale(model, value):
    model.scale = float(value)


def _reads_first(model, x):
    return model(x * model.scale).sum()


class Annealed(Block):
    def forward(self, x):
        return super().forward(x) * SETTINGS.scale


def _anneals(model, x):
    loss = model(x).sum()
    SETTINGS.scale *= 0.9
    return loss


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.scale, self.settings = 1.0, transformers.LlamaConfig(attention_dropout=1.0)

    def forward(self, x):
        return super().forward(x) * self.scale * self.settings.attention_dropout


class ScaledBetween(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) * SETTINGS.scale
        return self.head(x)


def _afterwards(change):
    def loss_fn(model, x):
        loss = model(x).sum()
        change(model.blocks[0])
        return loss

    return loss_fn


def _fed_back():
    model, kept = Stack(), {"last": 0}
    model.blocks[0].register_forward_hook(lambda module, args, out: out + kept["last"])
    model.blocks[3].register_forward_hook(lambda module, args, out: kept.update(last=out.detach().mean()))
    return model


class ScalingItsInput(Block):
    """What its backward needs depends on the scale, so a recomputation must read the same one."""

    def forward(self, x):
        return super().forward(x * SETTINGS.scale)


def _set_for_the_batch(model, x):
    SETTINGS.scale = 1 / len(x)
    return model(x).square().sum()


def _counts_first(model, x):
    SETTINGS.scale += 1
    return model(x).square().sum()


def _changing_inputs():
    engine, state = start(Stack()), SimpleNamespace(calls=0)

    def loss_fn(model, x):
        loss = model(x * (1 + state.calls // 5)).sum()
        state.calls += 1
        return loss

    engine.forward_backward(loss_fn, rows(5))
    engine.zero_grad()
    with pytest.raises(GradloomError, match="give stem different inputs"):
        engine.forward_backward(loss_fn, rows(1))


def test_inputs_that_depend_on_a_count_after_the_call_are_refused_as_soon_as_they_differ(ranks):
    ranks.run(2, _changing_inputs)


def _set_before_the_call(schedule):
    check_parity(Stack(ScalingItsInput), schedule, (5, 3), _set_for_the_batch, data=rows, recompute=True)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.tiers(quick=1)
def test_recomputed_blocks_read_what_the_loss_function_set_for_their_micro_batch(ranks, schedule):
    ranks.run(2, _set_before_the_call, schedule)


class ReadsTheModel(Block):
    def forward(self, x):
        return super().forward(SETTINGS.apply(x) * self.parent[0].scale)


def _sets_for_its_call(model, x):
    factor = 1 + float(x.abs().mean())
    model.scale, SETTINGS.apply = factor, lambda hidden: hidden / factor**2
    try:
        return squares(model, x)
    finally:
        SETTINGS.apply = None


def _reads_the_model(pp):
    def build():
        model = Stack(ReadsTheModel)
        model.scale = 1.0
        for block in model.blocks:
            block.parent = [model]
        return model

    SETTINGS.apply = None
    engine = gradloom.parallelize(build(), gradloom.Layout(pp=pp), recompute=True)
    engine.forward_backward(_sets_for_its_call, rows(3))
    assert_gradients_equal(engine.full_gradients(), plain_gradients(build(), _sets_for_its_call, rows(3))[1])


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.tiers(quick="2")
def test_recompute_sees_a_function_that_was_set_for_the_call_and_the_models_attribute(ranks, pp):
    ranks.run(pp, _reads_the_model, pp)


def _library_that_compiles_on_first_use():
    library = sys.modules["jit_library"] = ModuleType("jit_library")
    library.__file__ = "site-packages/jit_library.py"
    exec("CACHE = {}\ndef double(x): return CACHE.setdefault(x.dtype, lambda y: 2 * y)(x)", vars(library))

    class Doubling(Block):
        def forward(self, x):
            return library.double(super().forward(x))

    def by_key(model, batch):
        return squares(model, batch["input"])

    batches = [{"input": x, "target": x} for x in rows(4)]  # One tensor under two keys.
    engine = start(Stack(Doubling), "zbv")
    engine.forward_backward(by_key, batches)
    assert_gradients_equal(engine.full_gradients(), plain_gradients(Stack(Doubling), by_key, batches)[1])


def test_a_librarys_cache_of_kernels_and_a_batch_with_aliases_are_not_refused(ranks):
    ranks.run(2, _library_that_compiles_on_first_use)


def _counted(schedule):
    SETTINGS.scale = 1.0
    expected = plain_gradients(Stack(Annealed), _counts_first, rows(3))[1]
    SETTINGS.scale = 1.0
    engine = start(Stack(Annealed), schedule)
    engine.forward_backward(_counts_first, rows(3))
    assert_gradients_equal(engine.full_gradients(), expected)


def _counted_twice():
    with pytest.raises(GradloomError, match=r"SETTINGS\.scale is \S+ in one chunk"):
        _counted("zbv")


def test_a_counter_that_blocks_read_is_right_with_one_chunk_and_refused_with_two(ranks):
    ranks.run(2, _counted, "1f1b")
    ranks.run(2, _counted_twice)


LATE = " changes after the first stage's blocks"


class CachesItsInput(Block):
    def forward(self, x):
        return super().forward(x) + CACHE.setdefault("first", x.detach().mean())


def _with_an_empty_cache():
    CACHE.clear()
    return Stack(CachesItsInput)


REFUSED = {
    "cached-activation": (_with_an_empty_cache, squares, r"CACHE\['first'\] that don't follow"),
    "number": (lambda: Decaying(lambda m: m.scale, _assign_scale), squares, "scale" + LATE),
    "buffer": (lambda: Decaying(lambda m: m.mean.item(), lambda m, x: m.mean.add_(x)), squares, "mean" + LATE),
    "object": (lambda: Decaying(lambda m: m.state.scale, lambda m, x: _assign_scale(m.state, x)), squares, LATE),
    "read-by-the-loss": (lambda: Decaying(lambda m: 1, _assign_scale), _reads_first, "scale" + LATE),
    "global": (lambda: Stack(Annealed), _anneals, "SETTINGS.scale" + LATE),
    "block-attribute": (
        lambda: Stack(Scaled),
        _afterwards(lambda block: _assign_scale(block, 0.5)),
        "0.scale" + LATE,
    ),
    "block-config": (
        lambda: Stack(Scaled),
        _afterwards(lambda block: setattr(block.settings, "attention_dropout", 0.5)),
        r"settings\.attention_dropout" + LATE,
    ),
    "read-between-blocks": (ScaledBetween, _anneals, "SETTINGS.scale" + LATE),
    "read-by-a-hook": (lambda: _hooked(lambda m, args, out: out * SETTINGS.scale), _anneals, "SETTINGS.scale" + LATE),
    "new-hook": (Stack, _afterwards(lambda block: block.register_forward_hook(_scale)), r"hook on blocks\.0" + LATE),
    "fed-back": (_fed_back, squares, r"kept\.last" + LATE),
    "hook-to-hook": (_steered, squares, r"A hook on blocks\.3 changes the model's result"),
    "shared-module": (_shares_a_module, squares, r"blocks\.0 changes blocks\.0\.shared\.last"),
    "nested": (
        lambda: Stack(Nesting),
        lambda model, x: model(x).sum() + model.blocks[0].kept["penalties"][0],
        r"the loss needs blocks\.0\.kept",
    ),
    "returned-object": (lambda: Unboxing(Boxing), squares, r"blocks\.0 returns an object of the class object"),
}


def _refused(name, schedule):
    build, loss_fn, message = REFUSED[name]
    SETTINGS.scale = 1.0
    engine = start(build(), schedule)
    with pytest.raises(GradloomError, match=message):
        engine.forward_backward(loss_fn, rows(2))
    assert "__getattribute__" not in vars(type(engine.model))


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.tiers(quick="number-zbv", thorough=15)
def test_refused_on_every_stage(ranks, name, schedule):
    ranks.run(2, _refused, name, schedule)


def _clamped(schedule):
    plain = Stack()
    plain.blocks[3].linear.weight = plain.blocks[0].linear.weight
    engine = start(copy.deepcopy(plain), schedule)
    weight = engine.model.blocks[0].linear.weight
    hook = weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    with pytest.raises(GradloomError, match=r"blocks\.0\.linear\.weight has a gradient hook"):
        engine.forward_backward(squares, rows(2))
    hook.remove()
    engine.zero_grad()
    engine.forward_backward(squares, rows(2))
    if weight.grad is not None:
        weight.grad.clamp_(-0.1, 0.1)
    expected = plain_gradients(plain, squares, rows(2))[1]
    expected["blocks.0.linear.weight"].clamp_(-0.1, 0.1)
    assert_gradients_equal(engine.full_gradients(), expected)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.tiers(quick="zbv")
def test_a_hook_on_a_tied_weight_is_refused_and_the_remedy_works(ranks, schedule):
    ranks.run(2, _clamped, schedule)

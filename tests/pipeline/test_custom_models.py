"""Models that aren't transformers': right, or refused by name."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradloom
from gradloom import GradloomError, UsageError
from gradloom.core.remote import RemoteTensor
from gradloom.model.info import ModelInfo
from gradloom.pipeline.stages import plan_pipeline
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.pipeline.common import (
    Block,
    Stack,
    check_parity,
    check_random_numbers,
    deep,
    rows,
    squares,
    start,
)


class ResidualOutside(Stack):
    def forward(self, x):
        x = self.stem(x) * 2
        for block in self.blocks:
            x = x + 0.5 * block(x)
        return self.head(x)


class InPlaceBetween(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
            x *= 1.5
        return self.head(x)


class InPlaceBlock(Block):
    def forward(self, x):
        x += self.linear(self.norm(x.clone()))
        return x


class Conditioned(Block):
    def forward(self, x, *, first):
        return super().forward(x) * first.sigmoid()


class GivesTheFirstToAll(Stack):
    def __init__(self):
        super().__init__(Conditioned)

    def forward(self, x):
        x = first = self.stem(x)
        for block in self.blocks:
            x = block(x, first=first)
        return self.head(x)


class Pair(NamedTuple):
    hidden: torch.Tensor
    penalty: torch.Tensor


@dataclass
class State:
    pair: Pair
    depth: int


class Threading(Block):
    def forward(self, state):
        hidden = super().forward(state.pair.hidden)
        return State(Pair(hidden, state.pair.penalty + hidden.square().mean() * state.depth), state.depth + 1)


class Threaded(Stack):
    def __init__(self):
        super().__init__(Threading)

    def forward(self, x):
        state = State(Pair(self.stem(x), torch.zeros(())), 1)
        for block in self.blocks:
            state = block(state)
        assert type(state.pair) is Pair
        return self.head(state.pair.hidden) + state.pair.penalty


class LearntAmongBlocks(Stack):
    def __init__(self):
        super().__init__()
        self.scales, self.between = nn.Parameter(torch.rand(4) + 0.5), nn.LayerNorm(6)
        self.start = nn.Parameter(torch.randn(6))

    def forward(self, x):
        x = self.stem(x) + self.start
        for index, block in enumerate(self.blocks):
            x = self.between(block(x * self.scales[index]))
        return self.head(x)


class TiedByHand(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x @ self.stem.weight


class Skipping(Stack):
    def forward(self, x):
        skipped, x = len(x) % 3, self.stem(x)
        for index, block in enumerate(self.blocks):
            x = x if index == 1 + skipped else block(x)
        return self.head(x)


def sequential():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 6), nn.ReLU(), Block(), Block(), nn.Linear(6, 6), Block(), Block(), nn.Linear(6, 3)
    )


def tied_blocks():
    model = Stack()
    model.blocks[3].linear.weight = model.blocks[1].linear.weight = model.blocks[0].linear.weight
    return model


class HalvingBetween(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
            if x.requires_grad:
                x.register_hook(lambda gradient: gradient / 2)
        return self.head(x)


class Stashing(Block):
    def forward(self, x):
        self.penalty, self.rows = x.square().mean(), len(x)
        return super().forward(x)


class ReadsANumber(Stack):
    def __init__(self):
        super().__init__(Stashing)

    def forward(self, x):
        return super().forward(x) * self.blocks[0].rows


class TwoStacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Stack(depth=2), Stack(depth=2)

    def forward(self, x):
        return self.decoder(self.encoder(x).repeat(1, 2)[:, :4])


RIGHT = {
    "hook-between": HalvingBetween,
    "unused-stash": ReadsANumber,
    "two-stacks": TwoStacks,
    "plain": Stack,
    "sequential": sequential,
    "residual-outside": ResidualOutside,
    "in-place-between": InPlaceBetween,
    "in-place-block": lambda: Stack(InPlaceBlock),
    "first-to-all": GivesTheFirstToAll,
    "containers": Threaded,
    "learnt-among-blocks": LearntAmongBlocks,
    "tied-by-hand": TiedByHand,
    "tied-blocks": tied_blocks,
    "skipping": Skipping,
}


def _right(name, schedule):
    plain = RIGHT[name]()
    engine = check_parity(copy.deepcopy(plain), schedule, (4, 3), squares, data=rows)
    expected, _ = plain_gradients(plain, squares, rows(3))
    torch.testing.assert_close(engine.evaluate(squares, rows(3)).loss.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("size", "schedule"), [(4, "1f1b"), (2, "zbv")])
@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.tiers(quick="tied-by-hand-4-1f1b", thorough=13)
def test_right(ranks, name, size, schedule):
    ranks.run(size, _right, name, schedule)


class Scribbling(Block):
    def forward(self, x, notes):
        notes["last"], x = x, x + notes.get("last", 0)
        return super().forward(x)


class SharesADict(Stack):
    def __init__(self):
        super().__init__(Scribbling)

    def forward(self, x):
        x, notes = self.stem(x), {}
        for block in self.blocks:
            x = block(x, notes)
        return self.head(x)


class Whispering(Block):
    def forward(self, x):
        earlier, self.shared.last = getattr(self.shared, "last", 0), x.detach().mean()
        return super().forward(x) + earlier


def shares_an_object():
    model, shared = Stack(Whispering), SimpleNamespace()
    for block in model.blocks:
        block.shared = shared
    return model


class LongSkip(Stack):
    def forward(self, x):
        x = first = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x + first)


class SumsAllOutputs(Stack):
    def forward(self, x):
        outputs = [self.stem(x)]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        total = torch.zeros(len(x), 3)
        total[:, 0] += outputs[1].sum(1)
        return self.head(outputs[-1]) + total


class Twice(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in (*self.blocks, *self.blocks):
            x = block(x)
        return self.head(x)


class Deciding(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if x.sum() > -1e9 else x
        return self.head(x)


class Reentrant(Stack):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


def _with_hook(model, x):
    seen = []
    with model.blocks[0].linear.register_forward_hook(lambda _, args, out: seen.append(out) or out):
        return model(x).sum() + sum(out.sum() for out in seen)


class Reporting(Block):
    def forward(self, x, notes):
        notes(x.mean()) if callable(notes) else setattr(notes, "last", x.mean())
        return super().forward(x), notes


class Giving(Stack):
    def __init__(self, make):
        super().__init__(Reporting)
        self.make = make

    def forward(self, x):
        x, notes = self.stem(x), self.make()
        for block in self.blocks:
            x, notes = block(x, notes)
        return self.head(x)


class Before(Stack):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        x = self.change(self, self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def _with_stash(model, x):
    return model(x).sum() + sum(getattr(block, "penalty", 0) for block in model.blocks)


def _with_buffer(model, x):
    return model(x).sum() * model.blocks[0].norm.running_mean.sum()


def _with_input_gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad((x[:, :3] * model(x)).sum(), x, create_graph=True)[0].square().sum()


def _with_penalty(model, x):
    return model(x).sum() + sum(param.square().sum() for param in model.parameters())


TEMPERATURE = torch.ones((), requires_grad=True)
REFUSED = {
    "stash": (lambda: Stack(Stashing), _with_stash, r"the loss needs blocks\.0\.penalty"),
    "buffer": (lambda: Stack(Normed), _with_buffer, r"the loss needs blocks\.0\.norm\.running_mean"),
    "returned-object": (lambda: Giving(SimpleNamespace), squares, r"blocks\.0 changes its argument 1"),
    "callback": (lambda: Giving(lambda: [].append), squares, r"blocks\.0 changes its argument 1"),
    "frozen-hook": (lambda: Stack().requires_grad_(False), _with_hook, "A hook on"),
    "input-gradient": (Stack, _with_input_gradient, "takes a gradient through the model"),
    "own-parameter": (Stack, lambda model, x: (model(x) * nn.Parameter(torch.ones(3))).sum(), "not the model's"),
    "own-tensor": (Stack, lambda model, x: (model(x) * TEMPERATURE).sum(), "not the model's"),
    "assignment": (
        lambda: Before(lambda model, x: setattr(model.mean, "data", x.mean()) or x),
        squares,
        "mean needs stem",
    ),
    "shape": (lambda: Before(lambda model, x: x / len((x > 0).nonzero())), squares, "`nonzero` needs stem"),
    "write": (lambda: Before(lambda model, x: x + model.mean.data.add_(x.mean())), squares, "`add_` needs stem"),
    "dict": (SharesADict, squares, r"blocks\.1 changes its argument 1"),
    "object": (shares_an_object, squares, r"blocks\.0 changes blocks\.\d\.shared\.last"),
    "long-skip": (LongSkip, squares, "head needs stem.*pp_shared="),
    "all-outputs": (SumsAllOutputs, squares, r"the loss needs blocks\.0"),
    "loop": (Twice, squares, r"blocks\.0 is called after blocks\.3"),
    "decision": (Deciding, squares, "needs stem"),
    "reentrant": (Reentrant, squares, "use_reentrant=False"),
    "two-calls": (Stack, lambda model, x: model(x).sum() + model(-x).sum(), "call the model only once"),
    "hook": (Stack, _with_hook, r"A hook on blocks\.0\.linear"),
    "penalty": (Stack, _with_penalty, r"the loss needs stem\.weight"),
}


def _refused(name):
    build, loss_fn, message = REFUSED[name]
    engine = start(build())
    with pytest.raises(GradloomError, match=message):
        engine.forward_backward(loss_fn, rows(3))


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.tiers(quick=1)
def test_refused_on_every_stage(ranks, name):
    ranks.run(2, _refused, name)


def _remedies():
    check_parity(LongSkip(), "interleaved", (3,), squares, data=rows, pp_shared="stem")
    model, seen = Stack(), []
    for block in model.blocks:
        block.register_forward_hook(lambda _, args, out: seen.append(out.detach()))
        block.linear.register_forward_hook(lambda _, args, out: out * 2)
    check_parity(model, "1f1b", (3,), squares, data=rows)
    assert len(seen) == 3 * (4 + 2)  # The oracle's, and this stage's.


def test_the_remedies_work(ranks):
    ranks.run(2, _remedies)


@pytest.mark.parametrize(("size", "schedule", "options"), [(4, "1f1b", {}), (2, "zbv", {"recompute": True})])
@pytest.mark.tiers(quick=1)
def test_a_micro_batch_draws_what_one_process_would_from_its_seed(ranks, size, schedule, options):
    ranks.run(size, check_random_numbers, schedule, options)


def _own_generator():
    engine, generator = start(Stack(), "zbv"), torch.Generator().manual_seed(0)
    with pytest.raises(GradloomError, match="give stem different inputs"):
        engine.forward_backward(lambda model, x: model(x + torch.randn(4, generator=generator)).sum(), rows(3))


def test_a_loss_function_with_a_generator_of_its_own_is_refused_on_a_rank_with_two_chunks(ranks):
    ranks.run(2, _own_generator)


class Centring(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.mean) * self.mean.sum().item() * self.calls


def _outer_state(schedule):
    plain = Centring()
    engine = check_parity(copy.deepcopy(plain), schedule, (5, 3), squares, data=rows)
    for seed, count in enumerate((5, 3)):
        plain_gradients(plain, squares, rows(count, seed))
    torch.testing.assert_close(engine.full_state_dict()["mean"], plain.mean)


@pytest.mark.parametrize("schedule", ["interleaved", "zbv"])
@pytest.mark.tiers(quick=1)
def test_state_outside_the_blocks_advances_once_for_each_micro_batch(ranks, schedule):
    ranks.run(2, _outer_state, schedule)


def _in_inference_mode():
    plain = InPlaceBetween()
    engine = start(copy.deepcopy(plain))
    with torch.inference_mode():
        found = engine.evaluate(squares, rows(2)).loss
    torch.testing.assert_close(found.double(), plain_gradients(plain, squares, rows(2))[0], rtol=1e-5, atol=0)


def test_inference_mode_hides_no_change_between_blocks(ranks):
    ranks.run(2, _in_inference_mode)


def _late_stash():
    engine = start(Stack(Stashing))
    engine.forward_backward(squares, rows(4))
    engine.zero_grad()
    for call in (engine.evaluate, engine.forward_backward):
        with pytest.raises(GradloomError, match=r"needs blocks\.0\.penalty"):
            call(_with_stash, rows(2))


def test_a_stash_is_missed_neither_later_nor_in_an_evaluation(ranks):
    ranks.run(2, _late_stash)


def _changes_its_batch(model, batch):
    return model(batch.pop("x").mul_(2)).square().sum()


def _changing_batches():
    plain = Stack()
    engine = start(copy.deepcopy(plain), "zbv")
    engine.forward_backward(_changes_its_batch, [{"x": x} for x in rows(2)])
    expected = plain_gradients(plain, _changes_its_batch, [{"x": x} for x in rows(2)])[1]
    assert_gradients_equal(engine.full_gradients(), expected)


def test_a_loss_function_may_change_its_batch(ranks):
    ranks.run(2, _changing_batches)


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)


def _buffers():
    plain = Stack(Normed)
    engine = start(copy.deepcopy(plain), "zbv")
    engine.forward_backward(squares, rows(3))
    plain_gradients(plain, squares, rows(3))
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict())


def test_each_buffer_is_that_of_the_stage_that_runs_it(ranks):
    ranks.run(2, _buffers)


def _held():
    engine = start(Stack())
    return {name.rpartition(".")[0] for name, p in engine.model.named_parameters() if not isinstance(p, RemoteTensor)}


def test_a_stage_holds_only_what_it_runs(ranks):
    first, last = ranks.run(2, _held)
    assert {name[:8] for name in first} == {"stem", "blocks.0", "blocks.1"}
    assert {name[:8] for name in last} == {"head", "blocks.2", "blocks.3"}


def _plan(model, name="1f1b", pp=2, **options):
    return plan_pipeline(ModelInfo.of(model), gradloom.Layout(pp=pp), name, **options)


def test_the_head_counts_in_the_balance():
    assert _plan(deep(depth=10, vocab_size=37)).split_points == [5]
    assert _plan(deep(depth=10, vocab_size=490)).split_points == [7]  # As large as four blocks.


def test_cuts_by_number_or_name():
    assert _plan(deep(), pp=3, pp_cuts=[2, "model.layers.7"]).split_points == [2, 7]
    assert (
        str(_plan(deep(), "interleaved", pp_cuts=[1, 2, 4, 5, 8]))
        == "interleaved, blocks 0 and 2-3 and 5-7 | 1 and 4 and 8"
    )


@pytest.mark.parametrize("cuts", [[], [0], [9], [3, 5], ["model.norm"], "4", 4, [4.0]])
def test_bad_cuts(cuts):
    with pytest.raises(UsageError, match="1 rising numbers from 1 to 8"):
        _plan(deep(), pp_cuts=cuts)


def test_too_few_blocks():
    with pytest.raises(UsageError, match="needs 4 repeated blocks, and LlamaForCausalLM has 3"):
        _plan(deep(depth=3), "zbv")

"""Modules of the user's own are right, or are refused by name."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradloom
from gradloom import GradloomError, RankError
from tests.tensor_parallel.common import (
    MLP,
    MLP_PLAN,
    Block,
    Net,
    build,
    check_parity,
    check_step,
    compiled_with,
    points,
    square_loss,
    start,
)
from tests.tiny import own_loss, text

CHAINED = {**MLP_PLAN, "blocks": "sequence_parallel"}


class Flat(nn.Module):
    """A block that holds its layers directly."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 9), nn.Linear(6, 9), nn.Linear(9, 6)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(self.gate(h).sigmoid_() * self.up(h))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.qkv, self.out = 2, nn.Linear(6, 24), nn.Linear(8, 6)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Different(MLP):
    """Column layers that don't share an input, and one that is never called."""

    def __init__(self):
        super().__init__()
        self.gate, self.unused, self.pre = nn.Linear(6, 10), nn.Linear(6, 10), nn.LayerNorm(6)

    def forward(self, x):
        return self.down(self.up(x) * self.gate(self.pre(x.flip(1))))


class Changed(Different):
    def forward(self, x):
        x = self.pre(x)
        with torch.no_grad():
            self.up(x)
        return self.down(self.gate(x) * self.up(x))


class InPlace(MLP):
    def forward(self, x):
        return self.down(self.up(x.mul_(2)).relu_()).mul_(3)


class Interleaved(MLP):
    def __init__(self):
        super().__init__(inner=5)
        self.up = nn.Linear(6, 10)

    def forward(self, x):
        h = self.up(x)
        return self.down(h[..., ::2].tanh() * h[..., 1::2])


class Cumulative(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(1)


class Mixing(Block):
    def __init__(self):
        super().__init__()
        self.mixer, self.gamma = Cumulative(6, 6), nn.Parameter(torch.full((6,), 0.5))

    def forward(self, x):
        return super().forward(x + self.gamma * self.mixer(x))


class Looping(Net):
    """Skips its first block, and calls the others twice."""

    def forward(self, x):
        x = self.inp(x)
        for index in (1, 1, 2, 2):
            x = self.blocks[index](x)
        return self.out(x)


class Checkpointed(Net):
    def forward(self, x):
        x = self.inp(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.out(x)


class Branches(Net):
    def forward(self, x):
        x = self.inp(x)
        return self.out(sum(block(x) for block in self.blocks))


class Lookup(Net):
    def __init__(self):
        super().__init__()
        self.inp = nn.Embedding(4, 6, padding_idx=1)

    def forward(self, x):
        return super().forward(x.sum(-1).abs().long() % 4)


def sequential():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 7), nn.Sigmoid(), nn.Linear(7, 6), nn.LayerNorm(6), nn.Linear(6, 2))


def stacked():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), Block(), Block(), nn.LayerNorm(6), Block(), nn.Linear(6, 2))


SIBLINGS = {**MLP_PLAN, "gate": "colwise", "unused": "colwise"}
RIGHT = {
    "sequential": (sequential, {"0": "colwise", "2": "rowwise", "4": "colwise_gather_output"}),
    "lone layers": (Net, {"inp": "colwise_gather_output", "out": "rowwise_split_input"}),
    "sequential of blocks": (stacked, {"up": "colwise", "down": "rowwise"}),
    "flat blocks": (lambda: Net(Flat), {"gate": "colwise", "up": "colwise", "down": "rowwise"}),
    "attention": (lambda: Net(lambda: Block(Attention)), {"qkv": "packed_colwise", "mlp.out": "rowwise"}),
    "different inputs": (lambda: Net(lambda: Block(Different)), {**SIBLINGS, "pre": "replicate"}),
    "a call without gradient": (lambda: Net(lambda: Block(Changed)), {**SIBLINGS, "pre": "replicate"}),
    "in place": (lambda: Net(lambda: Block(InPlace)), MLP_PLAN),
    "interleaved": (lambda: Net(lambda: Block(Interleaved)), {"up": "interleaved_colwise", "down": "rowwise"}),
    "a mixer": (lambda: Net(Mixing), {**CHAINED, "mixer": "replicate", "gamma": "sequence_parallel"}),
    "skipped and repeated blocks": (lambda: Looping(depth=3), CHAINED),
    "checkpointed by hand": (lambda: Checkpointed(depth=3), CHAINED),
    "parallel branches": (Branches, MLP_PLAN),
    "embedding by features": (Lookup, {**MLP_PLAN, "inp": "embedding_colwise"}),
    "embedding by rows": (Lookup, {**MLP_PLAN, "inp": "embedding_rowwise"}),
}


def right(case, **options):
    make, plan = RIGHT[case]
    for sequence_parallel in (False, True):
        layout = {"tp_plan": plan, "sequence_parallel": sequence_parallel, "tp_overlap": True}
        check_parity(make(), square_loss, points(), **layout, **options)


@pytest.mark.parametrize("case", RIGHT)
@pytest.mark.tiers(quick="sequential of blocks")
def test_equals_plain(ranks, case):
    ranks.run(2, right, case)


def right_compiled(case):
    with compiled_with("aot_eager"):
        right(case, compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["in place", "a mixer", "attention"])
def test_equals_plain_when_compiled(ranks, case):
    ranks.run(2, right_compiled, case)


def block_of(forward):
    return lambda: Net(type("Odd", (Block,), {"forward": forward}))


def mlp_of(forward):
    return lambda: Net(lambda: Block(type("Odd", (MLP,), {"forward": forward})))


def leaking(self, x):
    self.hidden = self.up(x)
    return self.down(self.hidden)


def dropping_between(self, x):
    h, x = self.up(x), F.dropout(x)
    return self.down(h) + x


class Prelu(Flat):
    def __init__(self):
        super().__init__()
        self.act = nn.PReLU()

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Early(Net):
    def forward(self, x):
        return self.out(self.blocks[0](self.inp(x)))


class Between(Net):
    def forward(self, x):
        return self.out(self.blocks[1](self.blocks[0](self.inp(x)) * self.inp.bias))


def plus(penalty):
    return lambda model, x: square_loss(model, x) + penalty(model.blocks[0])


UP_DOWN = {"up": "colwise", "down": "rowwise"}
# The model, its plan, whether the sequence is split, its loss, and the message.
WRONG = {
    "cut weight": (Net, MLP_PLAN, False, plus(lambda b: b.mlp.up.weight.norm()), "'blocks.0.mlp.up.weight' is used"),
    "partial weight": (Net, MLP_PLAN, True, plus(lambda b: b.norm.weight.sum()), "'blocks.0.norm.weight' is used"),
    "leak": (mlp_of(leaking), MLP_PLAN, False, plus(lambda b: b.mlp.hidden.norm()), "'blocks.0.mlp.up' is sharded by"),
    "input in the middle": (
        mlp_of(lambda self, x: self.down(self.up(x) * x[..., :1])), MLP_PLAN, False, None, "'blocks.1.mlp.down'",
    ),
    "softmax": (mlp_of(lambda self, x: self.down(self.up(x).softmax(-1))), MLP_PLAN, False, None, "across features"),
    "dropout": (mlp_of(dropping_between), MLP_PLAN, False, None, "each rank draws its own dropout masks"),
    "parameter in the middle": (lambda: Net(Prelu), UP_DOWN, False, None, r"'blocks.\d.act.weight' acts on"),
    "residual": (mlp_of(lambda self, x: self.down(self.up(x)) + x[:, :1]), MLP_PLAN, True, None, "0.mlp to return"),
    "cumsum": (block_of(lambda self, x: self.mlp(x).cumsum(1)), MLP_PLAN, True, None, "combines different tokens"),
    "mean": (block_of(lambda self, x: self.mlp(x - x.mean(-2))), MLP_PLAN, True, None, "combines different tokens"),
    "part checkpointed": (
        block_of(lambda self, x: checkpoint(self.mlp, x, use_reentrant=False)), MLP_PLAN, True, None, "whole blocks",
    ),
    "early exit": (Early, CHAINED, True, None, "output of blocks.0.*last block"),
    "between blocks": (Between, CHAINED, True, None, "changed or dropped before blocks.1"),
    "second derivative": (
        Net, MLP_PLAN, False,
        lambda model, x: torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].norm(),
        "no second derivative",
    ),
}  # fmt: skip


def wrong(case):
    make, plan, sequence_parallel, loss_fn, message = WRONG[case]
    engine = start(make(), sequence_parallel=sequence_parallel, tp_plan=plan)
    with pytest.raises(GradloomError, match=message):
        engine.forward_backward(loss_fn or square_loss, points(1))


@pytest.mark.parametrize("case", WRONG)
@pytest.mark.tiers(quick="partial weight")
def test_refused_by_name(ranks, case):
    ranks.run(2, wrong, case)


def bad_steps():
    rank, model = dist.get_rank(), build(tie_word_embeddings=True)
    engine = start(model, sequence_parallel=True)
    swapped = {"input_ids": text()["input_ids"].roll(rank, 0)}

    def own_head(model, batch):
        return F.linear(model.model(**batch).last_hidden_state, model.lm_head.weight).logsumexp(-1).sum()

    for error, loss_fn, batch, message in [
        (RankError, own_loss, swapped, "Ranks 0 and 1 have different values for input_ids.*data_rank"),
        (RankError, own_loss, text(length=8 + rank), "different shapes"),
        (RankError, gradloom.causal_lm_loss, {**text(), "labels": swapped["input_ids"]}, "labels"),
        (GradloomError, own_head, text(), "'model.embed_tokens.weight' is used outside its own layer"),
        (GradloomError, lambda m, b: m.model.layers[0](torch.ones(1, 4, 16)), text(), "outside its model's forward"),
    ]:
        with pytest.raises(error, match=message):
            engine.forward_backward(loss_fn, [batch])
        model.zero_grad()
    net = start(Net(), tp_plan=MLP_PLAN)
    with pytest.raises(RankError, match="different values for input 0"):
        net.forward_backward(square_loss, [points(1)[0].roll(rank, 0)])
    net.model.zero_grad()
    with pytest.raises(RankError, match="different values for the loss"):
        net.forward_backward(lambda model, x: F.mse_loss(model(x), x[..., :2].roll(rank, 0)), points(1))
    net.model.zero_grad()
    net.forward_backward(lambda model, x: square_loss(model, x) * (torch.nan if rank else 1), points(1))
    assert net.step_skipped
    check_step(engine, build(tie_word_embeddings=True))


def test_different_data_and_misuse_leave_the_engine_usable(ranks):
    ranks.run(2, bad_steps)


def _hidden_from_the_graph():
    make, plan, _, _, message = WRONG["softmax"]
    with compiled_with("aot_eager"), pytest.raises(GradloomError, match=message):
        start(make(), tp_plan=plan, compile=True).forward_backward(square_loss, points())

    model = build("llama")
    model.lm_head.weight.requires_grad_(False)

    def own_head(model, batch):
        return F.linear(model.model(batch["input_ids"])[0], model.lm_head.weight).logsumexp(-1).sum()

    with pytest.raises(RankError, match="different values for the loss"):
        start(model).forward_backward(own_head, [text()])


def test_a_wrong_plan_under_compile_and_a_frozen_weight_outside_its_layer_are_refused(ranks):
    ranks.run(2, _hidden_from_the_graph)

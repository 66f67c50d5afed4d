"""Dropout masks are equal where activations are whole, and different where they are cut."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradloom import RankError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.tensor_parallel.common import MLP, MLP_PLAN, Block, Net, build, points, square_loss, start
from tests.tiny import own_loss, text


class Noted(nn.Dropout):
    """Notes its masks, or plays back those that it is given."""

    def __init__(self):
        super().__init__(0.5)
        self.masks, self.playing = [], False

    def forward(self, x):
        if not self.playing:
            self.masks.append(super().forward(torch.ones_like(x)))
        return x * (self.masks.pop(0) if self.playing else self.masks[-1])


class Dropping(Block):
    def __init__(self):
        super().__init__(lambda: MLP(inner=32, act=Noted()))
        self.drop = Noted()

    def forward(self, x):
        return x + self.drop(self.mlp(self.norm(x)))


def dropping_net():
    net = Net(Dropping)
    net.inp = nn.Sequential(net.inp, Noted())
    return net


def two_steps(sequence_parallel):
    model = dropping_net()
    engine = start(model, sequence_parallel=sequence_parallel, tp_plan=MLP_PLAN)
    assert "dropout" in engine.tensor_parallel.graph_blocker()
    torch.manual_seed(0)
    if dist.get_rank() == 0:
        torch.rand(1)
    engine.forward_backward(square_loss, [points(2)[1]] * 2)
    return {name: m.masks for name, m in model.named_modules() if isinstance(m, Noted)}, engine.full_gradients()


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.tiers(quick="True")
def test_masks_and_the_gradient_that_they_give(ranks, sequence_parallel):
    results = ranks.run(4, two_steps, sequence_parallel)
    plain = dropping_net()
    for name in results[0][0]:
        first, second, third, fourth = (masks[name] for masks, _ in results)
        whole = name == "inp.1" or (name.endswith("drop") and not sequence_parallel)
        assert torch.equal(first[0], second[0]) == torch.equal(third[1], fourth[1]) == whole, name
        assert not torch.equal(first[0], third[0]), "data ranks"
        assert not torch.equal(first[0], first[1]), "micro-batches"
        dropout = plain.get_submodule(name)
        dropout.playing = True
        for a, b in [*zip(first, second, strict=True), *zip(third, fourth, strict=True)]:
            dropout.masks.append(a if whole else torch.cat([a, b], -1 if "act" in name else 1).view(3, 6, -1))
    assert not torch.equal(results[0][0]["blocks.0.mlp.act"][0], results[0][0]["blocks.1.mlp.act"][0]), "blocks"
    assert_gradients_equal(results[0][1], plain_gradients(plain, square_loss, [points(2)[1]] * 4)[1])


def two_forwards(model, batch):
    """Both forwards come before either backward, with equally many tokens in different shapes."""
    (a, m), (b, n) = own_loss(model, batch), own_loss(model, text(1, rows=3, length=6))
    return a + b, m + n


def recomputed(kind, rates, sequence_parallel):
    results = []
    for mode in (None, True, "selective", {"use_reentrant": False}, {"use_reentrant": True}):
        if mode == {"use_reentrant": True} and kind != "gpt2":
            continue
        model = build(kind, **rates)
        if isinstance(mode, dict):
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=mode)
        recompute = mode if mode in (True, "selective") else False
        engine = start(model, sequence_parallel=sequence_parallel, recompute=recompute, tp_overlap=True)
        torch.manual_seed(dist.get_rank())
        loss = engine.forward_backward(two_forwards, [text(), text(2)]).loss
        results.append(engine.full_gradients())
        assert_gradients_equal(results[-1], results[0])
    return loss, torch.get_rng_state()


@pytest.mark.filterwarnings("ignore:.*reentrant")
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(
    ("kind", "rates"),
    [("gpt2", {"attn_pdrop": 0.5, "resid_pdrop": 0.5, "embd_pdrop": 0.5}), ("olmo2", {"attention_dropout": 0.5})],
)
@pytest.mark.tiers(quick="gpt2-rates0-False", thorough="olmo2-rates1-True")
def test_recompute_draws_the_same_masks(ranks, kind, rates, sequence_parallel):
    (loss, _), (other, _) = ranks.run(2, recomputed, kind, rates, sequence_parallel)
    assert torch.equal(loss, other)


def generator_is_all_the_state():
    model = build("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    fresh = copy.deepcopy(model)
    start(model, sequence_parallel=True), start(fresh, sequence_parallel=True)
    first, state = model(**text()).logits, torch.get_rng_state()
    second = model(**text()).logits
    torch.set_rng_state(state)
    assert torch.equal(fresh(**text()).logits, second)
    assert not torch.equal(first, second)
    state = torch.get_rng_state()
    model.eval()(**text())
    assert torch.equal(torch.get_rng_state(), state)
    assert start(build()).tensor_parallel.graph_blocker() is None


def test_the_default_generator_is_all_the_state(ranks):
    ranks.run(2, generator_is_all_the_state)


def block_by_itself():
    model, x = dropping_net(), torch.ones(2, 3, 6)
    start(model, tp_plan=MLP_PLAN)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(RankError, match="outside the model's forward"):
        model.blocks[0](x)
    torch.manual_seed(0)
    return model.blocks[0](x).detach()


def test_a_block_called_by_itself_needs_equal_seeds(ranks):
    assert torch.equal(*ranks.run(2, block_by_itself))

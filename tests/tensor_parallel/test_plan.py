"""Plans and cuts, with no ranks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.tensor_parallel import placements
from gradloom.tensor_parallel.plan import slicings
from tests.tensor_parallel.common import MLP, MLP_PLAN, Block, Net, build


def holders(all_cuts, total):
    """How many ranks hold each index, weighted so that copies add up to one."""
    held = [0.0] * total
    for cut in all_cuts:
        for strip in cut.strips:
            assert strip.local + strip.length <= cut.size
            for index in range(strip.full, strip.full + strip.length):
                held[index] += 1 / strip.copies
    assert len({cut.size for cut in all_cuts}) == 1
    return held


@given(units=st.integers(1, 40), unit=st.integers(1, 4), tp=st.integers(1, 9))
def test_even_cuts_tile(units, unit, tp):
    found = [Slicing.even(units * unit, tp, rank, unit=unit) for rank in range(tp)]
    assert holders(found, units * unit) == [1] * (units * unit)


@given(kv_heads=st.integers(1, 6), group=st.integers(1, 6), tp=st.integers(1, 12))
def test_each_query_head_is_beside_its_kv_head(kv_heads, group, tp):
    heads = kv_heads * group
    if placements.can_shard_heads(heads, kv_heads, tp):
        parts = [[(n, placements.head_slicing(n, 1, tp, rank)) for n in (heads, kv_heads)] for rank in range(tp)]
        assert holders([Slicing.packed(p) for p in parts], heads + kv_heads) == pytest.approx([1] * (heads + kv_heads))
        for (_, queries), (_, keys) in parts:
            (q,), (k,) = queries.strips, keys.strips
            local = [k.full + index // (q.length // k.length) for index in range(q.length)]
            assert local == [(q.full + index) // group for index in range(q.length)]


def test_a_large_vocabulary_is_padded_for_tensor_cores():
    found = [placements.vocabulary_slicing(50257, 4, rank) for rank in range(4)]
    assert found[0].size % 8 == 0
    assert holders(found, 50257) == [1] * 50257


def test_a_meta_model_is_cut_and_left_alone():
    with torch.device("meta"):
        model = build("qwen3", tie_word_embeddings=True)
    found = slicings(model, 4, 3, sequence_parallel=True)
    shapes = {name: found[p].local_shape(tuple(p.shape)) for name, p in model.named_parameters() if p in found}
    assert shapes["model.embed_tokens.weight"] == (10, 16)
    assert shapes["model.layers.1.self_attn.k_proj.weight"] == (4, 16)
    assert shapes["model.layers.1.mlp.down_proj.weight"] == (16, 6)
    assert found[model.model.layers[0].input_layernorm.weight].strips[0].partial
    assert model.model.norm.weight not in found
    assert not any("forward" in vars(module) for module in model.modules())
    assert slicings(model, 1) == {}


def test_heads_that_cant_be_split_list_the_sizes_that_can():
    model = build(hidden_size=18, num_attention_heads=9, num_key_value_heads=3)
    with pytest.raises(UsageError, match=r"9 attention heads and 3 key-value heads.*Sizes that can: 1, 3, 9\."):
        slicings(model, 2)


class Gated(MLP):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 20)


class Scaled(MLP):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))


class Mixed(Block):
    def __init__(self):
        super().__init__()
        self.mixer = nn.Conv1d(6, 6, 3)


def tied():
    net = Net()
    net.blocks[1].mlp.up.weight = net.blocks[0].mlp.up.weight
    return net


FIRST_ONLY = {"blocks.0.mlp.up": "colwise", "blocks.0.mlp.down": "rowwise"}
REFUSED = [
    (Net, None, "Net has no tensor-parallel plan"),
    (Net, ["up"], "tp_plan must map patterns"),
    (Net, {"up": "sideways"}, "'up' the style 'sideways'"),
    (Net, {"up": "colwise_rep"}, "the style 'colwise_rep'.*colwise_gather_output"),
    (Net, {"blocks.*.mlp.upp": "colwise"}, "matches nothing.*blocks.0.mlp.up"),
    (Net, {"norm": "replicate"}, "shards no layer"),
    (Net, {"up": "colwise"}, "'blocks.0.mlp.up'.*no 'rowwise' layer"),
    (Net, {"down": "rowwise"}, "'blocks.0.mlp.down'.*no 'colwise' layer"),
    (Net, {**MLP_PLAN, "norm": "colwise"}, "'blocks.0.norm'.*it is a LayerNorm"),
    (lambda: Net(lambda: Block(Gated)), MLP_PLAN, "'blocks.0.mlp.up' has 20 outputs.*packed_colwise"),
    (lambda: Net(lambda: Block(Scaled)), MLP_PLAN, "'blocks.0.mlp.scale' lies inside 'blocks.0.mlp'"),
    (lambda: Net(Mixed), MLP_PLAN, "'blocks.0.mixer.weight' would see only this rank's tokens"),
    (tied, FIRST_ONLY, "'blocks.0.mlp.up.weight' and 'blocks.1.mlp.up.weight' are one tied parameter"),
    (lambda: build(tie_word_embeddings=True), {"lm_head": "colwise_gather_output"}, "one tied parameter"),
    (lambda: build("gpt2"), {"attn.c_attn": "colwise", "attn.c_proj": "rowwise"}, "packed_colwise"),
    (Net, {**MLP_PLAN, "mlp": "mixture"}, "the style 'mixture'"),
    (Net, {**MLP_PLAN, "norm": "moe_tp_experts"}, "'blocks.0.norm'.*experts interface"),
    (Net, {**MLP_PLAN, "inp": "mla_kv_a_proj"}, "'inp'.*must lie in a block's attention"),
    (lambda: Net(lambda: Block(Scaled)), {**MLP_PLAN, "scale": "headwise"}, "'blocks.0.mlp.scale' by heads"),
]


@pytest.mark.parametrize(("make", "plan", "message"), REFUSED, ids=[case[2][:30] for case in REFUSED])
def test_refused_by_name(make, plan, message):
    with pytest.raises(UsageError, match=message):
        slicings(make(), 2, sequence_parallel=True, plan=plan)

"""`redistribute` keeps the meaning of a tensor and of its gradient, and a plan gives Megatron's placements."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from gradloom import Layout
from gradloom.comm.mesh import Mesh
from gradloom.model.info import ModelInfo
from gradloom.tensor_parallel.collectives import SharedState, Site, redistribute
from gradloom.tensor_parallel.placements import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    SHARD_FEATURES,
    SHARD_HEADS,
    SHARD_TOKENS,
    TP,
    MaskedPartial,
    Replicate,
    Shard,
)
from gradloom.tensor_parallel.plan import resolve
from tests.tensor_parallel.common import build

MASKED = MaskedPartial()
MOVES = [
    *product([REPLICATE, PARTIAL_GRAD, PARTIAL, SHARD_TOKENS], repeat=2),
    (SHARD_TOKENS, Replicate(MASKED)),
    (Replicate(MASKED), SHARD_TOKENS),
    (Replicate(MASKED), REPLICATE),
    (SHARD_TOKENS, MASKED),
    (MASKED, SHARD_TOKENS),
    (REPLICATE, SHARD_FEATURES),
    (SHARD_FEATURES, REPLICATE),
]


def distribute(full, placement, rank):
    """One of three ranks' tensors. The 4 tokens leave the last rank none, and the 5 features leave it one."""
    if placement == SHARD_FEATURES:
        return F.pad(full, (0, 1)).chunk(3, -1)[rank]
    if placement == SHARD_TOKENS:
        return F.pad(full.view(1, 4, 5), (0, 0, 0, 2)).chunk(3, 1)[rank]
    if placement == MASKED:
        return full * (torch.arange(4) // 2 == rank).view(2, 2, 1)
    return full * [3, -4, 2][rank] if placement == PARTIAL else full


def every_move():
    group = Mesh(Layout(tp=3), device="cpu").group(TP)
    site = Site("a test", SharedState(group, None))
    value = torch.arange(20.0).view(2, 2, 5)
    gradient = value.flip(0) + 1

    def check(local, full, placement):
        if placement == PARTIAL:  # Any summands will do.
            local = local.detach().clone()
            group.all_reduce(local, "the check").wait()
            assert torch.equal(local, full)
        else:
            assert torch.equal(local, distribute(full, placement, group.rank))

    for src, dst in MOVES:
        width = {SHARD_FEATURES: 2}.get(dst, 5) if SHARD_FEATURES in (src, dst) else 0
        x = distribute(value, src, group.rank).clone().requires_grad_()
        out = redistribute(x, src, dst, site, tokens=(2, 2), width=width)
        check(out, value, dst)
        out.backward(distribute(gradient, dst.grad, group.rank))
        check(x.grad, gradient, src.grad)


def test_every_move_of_a_tensor_and_its_gradient(ranks):
    ranks.run(3, every_move)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_placements_of_a_dense_block(sequence_parallel):
    model = build("qwen3")
    plan = resolve(ModelInfo.of(model), 2, 0, sequence_parallel=sequence_parallel, plan=None)
    block = model.model.layers[0]
    hidden = SHARD_TOKENS if sequence_parallel else REPLICATE
    for name, input, output, weight in [
        ("input_layernorm", hidden, hidden, PARTIAL_GRAD if sequence_parallel else REPLICATE),
        ("self_attn.q_proj", REPLICATE, SHARD_HEADS, Shard(0)),
        ("self_attn.q_norm", SHARD_HEADS, SHARD_HEADS, PARTIAL_GRAD),
        ("self_attn.o_proj", SHARD_HEADS, hidden, Shard(1)),
        ("mlp.up_proj", REPLICATE, SHARD_FEATURES, Shard(0)),
        ("mlp.down_proj", SHARD_FEATURES, hidden, Shard(1)),
    ]:
        module = block.get_submodule(name)
        placed = plan.modules[module]
        assert (placed.input, placed.output, plan.parameters[module.weight]) == (input, output, weight), name

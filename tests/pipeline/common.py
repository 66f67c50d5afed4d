"""Models with enough blocks for any schedule, and the comparison of steps with plain PyTorch's."""

import copy
import dataclasses
import random
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import gradloom
from gradloom.pipeline import randomness
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.expert_parallel.common import batches, check_step, oracle_of
from tests.tiny import own_loss, packed, padded, text, tiny

SCHEDULES = ["1f1b", "interleaved", "zbv"]
_LAYOUT = [field.name for field in dataclasses.fields(gradloom.Layout)]


def deep(kind="llama", depth=9, **changes):
    return tiny(kind, **{"num_hidden_layers": depth, "initializer_range": 0.1, **changes})


def start(model, schedule="1f1b", **options):
    layout = {key: options.pop(key) for key in _LAYOUT if key in options}
    layout = gradloom.Layout(**{"pp": torch.distributed.get_world_size(), **layout})
    return gradloom.parallelize(model, layout, **{"timeout": 120, "pp_schedule": schedule, **options})


def check_parity(model, schedule="1f1b", counts=(5,), loss_fn=own_loss, oracle=None, data=batches, **options):
    """One step for each number of micro-batches, whose lengths all differ."""
    plain = oracle_of(model)
    with hostile():
        engine = start(model, schedule, **options)
        for seed, count in enumerate(counts):
            check_step(engine, plain, data(count, seed), loss_fn, oracle)
            engine.model.zero_grad()
    return engine


class Block(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Stack(nn.Module):
    """Its head is registered first, so only its forward tells the order."""

    def __init__(self, block=Block, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.stem = nn.Linear(6, 3), nn.Linear(4, 6)
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def rows(count, seed=0):
    return [torch.randn(2 + i % 3, 4, generator=torch.Generator().manual_seed(100 * seed + i)) for i in range(count)]


def squares(model, x):
    return model(x).square().sum(), len(x)


class Dropping(Block):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5)) * (random.random() + np.random.rand())


def _noisy(model, x):
    noise = torch.randn_like(x) * random.random()
    return (model(x + noise) - noise[:, :3] + torch.rand(())).square().sum()


def check_random_numbers(schedule, options):
    plain, seeds, seed_all = Stack(Dropping), {}, randomness.seed_all
    engine = start(copy.deepcopy(plain), schedule, **options)
    plain.to(engine.device)
    torch.manual_seed(engine.rank)

    def noting(seed, device):
        seeds[seed] = None
        seed_all(seed, device)

    def seeded(model, batch):
        seed_all(batch[1], engine.device)
        return _noisy(model, batch[0].to(engine.device))

    for step in (1, 2):
        with patch.object(randomness, "seed_all", noting):
            engine.forward_backward(_noisy, rows(3))
        assert len(seeds) == 3 * step
        expected = plain_gradients(plain, seeded, zip(rows(3), list(seeds)[-3:], strict=True))[1]
        assert_gradients_equal(engine.full_gradients(), expected)
        engine.zero_grad()


def mixed(count, seed):
    return [(packed, padded, text)[i % 3](10 * seed + i) for i in range(count)]

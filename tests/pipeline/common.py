"""Models with enough blocks for any schedule, and the comparison of steps with plain PyTorch's."""

import dataclasses

import torch
from torch import nn

import gradloom
from gradloom.testing import hostile
from tests.expert_parallel.common import batches, check_step, oracle_of
from tests.tiny import own_loss, tiny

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

"""Small models, and the comparison of a parallel step with plain PyTorch's."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

import gradloom
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.tiny import own_loss, text, tiny

OFF = {"split_ag": False, "split_rs": False, "bulk_dgrad": False, "bulk_wgrad": False}
MLP_PLAN = {"blocks.*.mlp.up": "colwise", "blocks.*.mlp.down": "rowwise"}


def build(kind="llama", **changes):
    return tiny(kind, **{"initializer_range": 0.1, **changes})


def batches(count=2):
    """Lengths differ, and most token counts are odd."""
    return [text(seed, rows=3 - seed % 2, length=7 - 2 * (seed % 3)) for seed in range(count)]


def start(model, tp=2, sequence_parallel=False, zero=1, weight_shards=1, **options):
    layout = gradloom.Layout(tp=tp, sequence_parallel=sequence_parallel, zero=zero, weight_shards=weight_shards)
    return gradloom.parallelize(model, layout, **{"timeout": 120, **options})


def share(engine, data):
    size = len(data) // engine.data_size
    mine = data[engine.data_rank * size : (engine.data_rank + 1) * size]
    return [{k: v.to(engine.device) for k, v in b.items()} if isinstance(b, dict) else b for b in mine]


def check_step(engine, plain, loss_fn=own_loss, data=None, oracle=None):
    data = batches(2 * engine.data_size) if data is None else data
    loss, expected = plain_gradients(plain, oracle or loss_fn, data)
    result = engine.forward_backward(loss_fn, share(engine, data))
    assert_gradients_equal(engine.full_gradients(), expected)
    torch.testing.assert_close(result.loss.double().cpu(), loss, rtol=1e-5, atol=0)


def check_parity(model, loss_fn=own_loss, data=None, oracle=None, **options):
    plain = copy.deepcopy(model)
    engine = start(model, **options)
    check_step(engine, plain, loss_fn, data, oracle)
    engine.model.zero_grad()
    return engine


@contextmanager
def compiled_with(backend):
    """Makes the engine compile with `backend`. Yields a function that gives the graphs and the breaks so far."""
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    counter, compile = CompileCounterWithBackend(backend), torch.compile
    with patch.object(torch, "compile", lambda fn, **given: compile(fn, **{**given, "backend": counter})):
        yield lambda: (counter.frame_count, list(counters["graph_break"]))


class MLP(nn.Module):
    def __init__(self, width=6, inner=10, act=torch.tanh):
        super().__init__()
        self.up, self.down, self.act = nn.Linear(width, inner), nn.Linear(inner, width), act

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self, mlp=MLP):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(6), mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, block=Block, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.inp, self.blocks, self.out = nn.Linear(3, 6), nn.ModuleList(block() for _ in range(depth)), nn.Linear(6, 2)

    def forward(self, x):
        x = self.inp(x)
        for block in self.blocks:
            x = block(x)
        return self.out(x)


def points(count=2):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(3, 5 + index, 3, generator=generator) for index in range(count)]


def square_loss(model, x):
    return F.mse_loss(model(x), x[..., :2])


def lora_model(kind, **options):
    import peft

    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(build(kind, num_key_value_heads=1), config)

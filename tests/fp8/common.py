"""FP8 against the oracle that rounds by arithmetic.

A value that rounds the other way changes all that follows by percents. So these tests compute in fp64, in which two
orders of a sum all but never differ by enough for that, and keep the usual tolerance.
"""

import torch

import gradloom
from gradloom.audit.verify.quantised import quantised
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.expert_parallel.common import oracle_of
from tests.tiny import own_loss, text


def start(model, layout=None, fp8=True, **options):
    """With FP8 in all the linear layers of the blocks."""
    blocks = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    options = {"fp8_include": blocks, "bucket_mib": 0.01, "timeout": 120} | options
    return gradloom.parallelize(model, layout or gradloom.Layout(), fp8=fp8, **options)


def oracle_for(engine, plain):
    return quantised(plain, engine.fp8.sets, engine.fp8.recipe)


def check_step(engine, plain, data, loss_fn=own_loss):
    result = engine.forward_backward(loss_fn, data[engine.data_rank :: engine.data_size])
    loss, expected = plain_gradients(plain, loss_fn, data)
    assert_gradients_equal(engine.full_gradients(), expected)
    torch.testing.assert_close(result.loss.cpu().double(), loss, rtol=1e-5, atol=0)


def check_training(model, layout=None, steps=2, **options):
    """Seven tokens, and widths that are no multiples of 16. The rate is such that every scale changes."""
    plain = oracle_of(model.double())
    with hostile():
        engine = start(model, layout, **options)
        oracle_for(engine, plain)
        optimizer = engine.optimizer(torch.optim.SGD, lr=0.1, weight_decay=6.0)
        for step in range(steps):
            check_step(engine, plain, [text(10 * step + i, 1, 7) for i in range(2 * engine.data_size)])
            optimizer.step()
            optimizer.zero_grad()
            plain.load_state_dict(engine.full_state_dict())
    return engine

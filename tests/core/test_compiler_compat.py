import copy

import torch
from torch import nn

import gradloom
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.tensor_parallel.common import compiled_with


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone().mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Block(nn.Linear):
    def forward(self, x):
        return Doubled.apply(super().forward(x)).sin()


def test_a_compiled_custom_function_that_ends_in_place_has_its_gradient():
    plain, batches = nn.Sequential(Block(4, 4), Block(4, 4)), [torch.ones(3, 4)]
    with compiled_with("aot_eager"):
        engine = gradloom.parallelize(copy.deepcopy(plain), compile=True, device="cpu")
        engine.forward_backward(lambda model, x: model(x).sum(), batches)
    expected = plain_gradients(plain, lambda model, x: model(x).sum(), batches)[1]
    assert_gradients_equal(engine.full_gradients(), expected)

"""A layer of your own that writes its weight gradient straight into the engine's buffer, checked against PyTorch.

torchrun --nproc-per-node 2 examples/custom_layer.py
"""

import os

import torch
from torch import nn

import gradloom


class ScaledMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scale):
        ctx.save_for_backward(x, weight)
        ctx.scale, ctx.sink = scale, gradloom.gradient_sink(weight)
        return x @ weight * scale

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dy = dy * ctx.scale
        if ctx.sink.open:
            ctx.sink.add_matmul(x.t(), dy)
            return dy @ weight.t(), None, None
        return dy @ weight.t(), x.t() @ dy, None


class Scaled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width))

    def forward(self, x):
        return ScaledMatmul.apply(x, self.weight, len(self.weight) ** -0.5).tanh()


torch.manual_seed(0)
shared = Scaled(16)
model = nn.Sequential(shared, Scaled(16), shared)
torch.manual_seed(1 + int(os.environ.get("RANK", "0")))
microbatches = [torch.randn(4, 16) for _ in range(2)]

report = gradloom.verify(model, lambda m, x: m(x).square().mean(), microbatches, gradloom.Layout(zero=3), units=Scaled)
if os.environ.get("RANK", "0") == "0":
    print(report)
assert report.ok

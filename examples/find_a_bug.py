"""Saves one step's gradients from two plain PyTorch loops, of which the second takes a mean of means, and compares.

python examples/find_a_bug.py runs/bug
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import gradloom

out = Path(sys.argv[1])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
microbatches = [(torch.randn(size, 8), torch.randint(4, (size,))) for size in (6, 2)]

with gradloom.capture(model, out / "right"):
    for x, labels in microbatches:
        (F.cross_entropy(model(x), labels, reduction="sum") / 8).backward()
model.zero_grad()

with gradloom.capture(model, out / "wrong"):
    for x, labels in microbatches:
        (F.cross_entropy(model(x), labels) / len(microbatches)).backward()

print(gradloom.diff(out / "right", out / "wrong"))

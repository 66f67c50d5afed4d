"""The comparison of a kernel's result with the exact one."""

import torch
import torch.nn.functional as F


def assert_rounded(found, exact, scale=None):
    """`found` is `exact` but for fp32 arithmetic and one rounding. Triton's interpreter rounds toward zero."""
    floor = 2e-6 * float(exact.abs().max() if scale is None else scale)
    torch.testing.assert_close(found.double(), exact.double(), rtol=1e-5 + torch.finfo(found.dtype).eps, atol=floor)


def exact(logits, targets, transform, weights):
    x = logits.double().requires_grad_()
    z = x * transform.scale if transform.cap is None else transform.cap * torch.tanh(x * transform.scale)
    losses = F.cross_entropy(z, targets, reduction="none")
    return losses.detach(), torch.autograd.grad(losses, x, weights.double())[0]

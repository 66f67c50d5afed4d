"""A vision tower's `Conv3d` over single patches is a linear layer, and much faster as one on a CPU and in cuDNN."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from gradloom.model.patches import Patches, around, has_own_forward


def embed_patches_by_gemm(model: nn.Module, patches: Patches) -> None:
    for conv in model.modules():
        if type(conv) is not nn.Conv3d or has_own_forward(conv):
            continue
        if conv.groups == 1 and conv.padding == (0, 0, 0) and conv.dilation == (1, 1, 1):
            patches.forward(conv, around(conv.forward, partial(_as_linear, conv)))


def _as_linear(conv: nn.Conv3d, inner: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if input.shape[2:] != conv.kernel_size:
        return inner(input)
    return F.linear(input.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]

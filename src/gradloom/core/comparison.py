"""Whether two computations agree up to rounding: the one rule, and the one table of tolerances.

A tensor agrees with its reference if

    ‖ours - reference‖ <= relative * ‖reference‖ + floor * scale + margin * noise

`scale` is the norm of all compared tensors together. That term covers a gradient whose summands nearly cancel. `noise`
is measured, where fixed shares would be either too wide or too narrow: it is the distance between the reference and
another right computation that rounds differently, such as plain PyTorch in bf16.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Size = TypeVar("Size", float, np.ndarray)


@dataclass(frozen=True)
class Tolerance:
    relative: float
    floor: float = 0.0
    margin: float = 4.0
    zero: float = 0.0
    """A tensor below this share of `scale` on both sides is mathematically zero, and holds only rounding errors."""

    def allowed(self, norm: Size, scale: float = 0.0, noise: Size | float = 0.0) -> Size:
        return self.relative * norm + self.floor * scale + self.margin * noise


SMALL_MODEL = Tolerance(1e-5, 1e-7)
"""For the fp32 gradients of the small models that the tests and doctor train."""

BESIDE_PLAIN_BF16 = Tolerance(torch.finfo(torch.bfloat16).eps / 2)
"""For bf16 against fp32, where plain PyTorch in bf16 gives the noise."""
BESIDE_PLAIN_FP8 = Tolerance(BESIDE_PLAIN_BF16.relative, margin=2.0)
"""The same where both sides round to FP8, which makes that noise far larger than any fault of bf16's."""
BESIDE_PLAIN_FP32 = Tolerance(0.0)
"""What a deep model in fp32 gets on top of a fixed tolerance, where its distance from fp64 gives the noise."""

FAST_PATH = {
    "float64": Tolerance(1e-9, 1e-12),
    "float32": Tolerance(2e-3, 1e-5),
    "tf32": Tolerance(1e-2, 1e-4),
    "bfloat16": Tolerance(1e-2, 1e-4),
    "fp8": Tolerance(1.5e-1, 2e-3),
}
"""For tuning, where steps with other rounding give the noise. These shares cover what such steps can't show, such as
another order of a GEMM's sums."""

PROBE = {torch.float64: Tolerance(1e-4, 1e-7), torch.float32: Tolerance(2e-3, 2e-6)}
"""For a sharded probe model against the unsharded one. Even in fp64, models compute norms and softmaxes in fp32."""
FORMULA = Tolerance(1e-5)
"""For a single module in fp32 against the formula that it is thought to compute."""

DUMPS = {
    "float64": Tolerance(1e-10, 1e-13, zero=1e-12),
    "float32": Tolerance(1e-4, 1e-6, zero=1e-5),
    "tf32": Tolerance(2e-2, 1e-3, zero=2e-3),
    "float16": Tolerance(2e-2, 1e-3, zero=2e-3),
    "bfloat16": Tolerance(1e-1, 5e-3, zero=1e-2),
}
"""For two saved steps whose noise is unknown, from fine to coarse. A dump may hold only some tensors, so `scale` is the
norm that a tensor would have with typical elements."""


class Difference(NamedTuple):
    name: str
    error: float
    """‖ours - reference‖, which is infinite if ours is absent or has another shape."""
    norm: float
    """‖reference‖."""
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed < math.inf

    @property
    def share(self) -> float:
        """The error as a share of what is allowed."""
        if 0 < self.allowed < math.inf and math.isfinite(self.error):
            return self.error / self.allowed
        return 0.0 if self.ok else math.inf


def compare(
    ours: Mapping[str, Tensor],
    reference: Mapping[str, Tensor],
    tolerance: Tolerance,
    *,
    noisy: Mapping[str, Tensor] | None = None,
    scale: float | None = None,
) -> list[Difference]:
    """One entry for each tensor of `reference`. `noisy` has the same tensors, computed with other rounding."""
    norms = {name: norm_of(tensor) for name, tensor in reference.items()}
    if scale is None:
        scale = math.hypot(*norms.values())
    differences = []
    for name, expected in reference.items():
        noise = 0.0 if noisy is None else distance(noisy[name], expected)
        error = distance(ours[name], expected) if name in ours else math.inf
        differences.append(Difference(name, error, norms[name], tolerance.allowed(norms[name], scale, noise)))
    return differences


def agrees(ours: Tensor, reference: Tensor, tolerance: Tolerance, scale: float | None = None) -> bool:
    return compare({"": ours}, {"": reference}, tolerance, scale=scale)[0].ok


def update_tolerance(relative: float, dtype: torch.dtype) -> Tolerance:
    """For an optimizer's change to a weight. `scale` is the weight's norm, since the new weight is rounded."""
    return Tolerance(relative, 2 * torch.finfo(dtype).eps)


def distance(a: Tensor, b: Tensor) -> float:
    if a.shape != b.shape:
        return math.inf
    return norm_of(a.detach().to(b.device, torch.float64) - b.detach().double())


def norm_of(tensor: Tensor) -> float:
    return float(tensor.detach().double().norm())

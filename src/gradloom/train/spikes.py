"""Telling a gradient norm that jumps far above its recent values, on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

WINDOW, _LEAST_KNOWN = 16, 8


class Spikes:
    """Skipped steps' norms count too, so after a lasting rise the steps go on within half a window."""

    def __init__(self, factor: float, recent: Sequence[float | None], device: torch.device) -> None:
        norms = [*[None] * WINDOW, *recent][-WINDOW:]
        self._factor = factor
        self._recent = torch.tensor([math.nan if norm is None else norm for norm in norms], dtype=torch.float64).to(
            device
        )

    def is_spike(self, norm: Tensor) -> Tensor:
        known, ordered = self._recent.isfinite().sum(), self._recent.sort().values  # NaN comes last.
        median = ordered.gather(0, (known - 1).clamp(min=0).div(2, rounding_mode="floor")[None])[0]
        self._recent = torch.cat([self._recent[1:], torch.where(norm.isfinite(), norm.double(), math.nan)[None]])
        return (known >= _LEAST_KNOWN) & (median > 0) & norm.isfinite() & (norm > self._factor * median)

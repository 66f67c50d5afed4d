"""Small pictures of large tensors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradloom.audit.dump.statistics import CHUNK

_ROWS = 64
_COLUMNS = 96


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    name: str
    shape: tuple[int, ...]
    cells: list[list[float]]
    """The root mean square of each block of the tensor, seen as a matrix. Not finite where an element is not."""


def heat_map(name: str, tensor: Tensor, *, last_dim_across: bool) -> HeatMap:
    """The matrix has the tensor's last dimension across (activations), or its first one down (weights)."""
    columns = tensor.shape[-1] if last_dim_across or tensor.ndim == 1 else math.prod(tensor.shape[1:])
    matrix = tensor.reshape(-1, columns)
    down, across = (
        torch.arange(n) * min(n, most) // n for n, most in zip(matrix.shape, (_ROWS, _COLUMNS), strict=True)
    )
    sums = torch.zeros(int(down[-1]) + 1, int(across[-1]) + 1, dtype=torch.float64)
    step = max(1, CHUNK // columns)
    for rows, index in zip(matrix.split(step), down.split(step), strict=True):
        narrow = sums.new_zeros(len(rows), sums.shape[1]).index_add_(1, across, rows.double().square())
        sums.index_add_(0, index, narrow)
    cells = (sums / torch.outer(down.bincount(), across.bincount())).sqrt()
    return HeatMap(name=name, shape=tuple(tensor.shape), cells=cells.tolist())

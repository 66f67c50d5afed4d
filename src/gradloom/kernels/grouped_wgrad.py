"""All experts' weight gradients in one launch, accumulated in fp32. The host never reads the experts' token counts."""

from itertools import pairwise

import torch
from torch import Tensor

from gradloom.kernels import runtime


def takes(dtype: torch.dtype) -> bool:
    """Return whether to use the kernel for this dtype.

    Without tensor cores, cuBLAS is faster. Triton's interpreter has no bf16, so there the kernel takes fp32.
    """
    return dtype == (torch.float32 if runtime.device_code().INTERPRETED else torch.bfloat16)


def reference(out: Tensor, overwrite: bool, a: Tensor, b: Tensor, ends: Tensor) -> None:
    """Add each expert's `a.T @ b` to its matrix in `out`, or overwrite that. Expert i's rows end at `ends[i]`."""
    for matrix, (start, end) in zip(out, pairwise([0, *ends.tolist()]), strict=True):
        product = a[start:end].t().float() @ b[start:end].float()
        matrix.copy_(product if overwrite else matrix + product)


def add(out: Tensor, overwrite: bool, a: Tensor, b: Tensor, ends: Tensor) -> None:
    """Do what `reference` does, with the kernel. `out` must be contiguous and fp32."""
    groups, height, width = out.shape
    rows, columns = (min(max(runtime.power_of_two(size), 16), 128) for size in (height, width))
    with runtime.on(out.device):
        runtime.device_code().grouped_wgrad[-(-height // rows) * -(-width // columns), groups](
            a.contiguous(),
            b.contiguous(),
            ends,
            out,
            height,
            width,
            OVERWRITE=overwrite,
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=32,
            num_warps=8 if rows * columns > 64 * 128 else 4,
            num_stages=4,
        )

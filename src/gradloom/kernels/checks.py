"""Checking each kernel against its PyTorch reference on this device. A check says what is wrong, or returns None."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradloom.kernels import adamw, cross_entropy, grouped_wgrad, rms_norm, swiglu

# The references keep several fp32 copies, beside a model that may already fill the device.
_MAX_ELEMENTS = 1 << 25


def check_rms_norm(
    device: torch.device, dtype: torch.dtype, rows: int, width: int, eps: float = 1e-6, offset: float = 0.0
) -> str | None:
    random = _random(device, dtype)
    rows = _capped_rows(rows, width)
    inputs = [random(rows, width), random(width)]
    upstream = random(rows, width)
    actual, expected = (
        _with_gradients(partial(function, eps=eps, offset=offset), inputs, upstream)
        for function in (rms_norm.rms_norm, rms_norm.reference)
    )
    return _compare(f"RMSNorm of width {width}", ("result", "input's gradient", "weight's gradient"), actual, expected)


def check_swiglu(device: torch.device, dtype: torch.dtype, rows: int, width: int) -> str | None:
    random = _random(device, dtype)
    rows = _capped_rows(rows, width)
    inputs = random(rows, 2 * width).chunk(2, dim=1)  # A merged GEMM leaves them as halves of one matrix.
    upstream = random(rows, width)
    actual, expected = (_with_gradients(function, inputs, upstream) for function in (swiglu.swiglu, swiglu.reference))
    actual.append(swiglu.backward(upstream, *inputs, with_result=True)[2])
    names = ("result", "gate's gradient", "other input's gradient", "result in backward")
    return _compare(f"SwiGLU of width {width}", names, actual, [*expected, expected[0]])


def check_grouped_wgrad(device: torch.device, dtype: torch.dtype, rows: int, height: int, width: int) -> str | None:
    random = _random(device, dtype)
    rows = _capped_rows(rows, max(height, width))
    a = random(rows, height)
    b = random(rows, width)
    ends = torch.tensor([rows // 3, rows // 3, rows], dtype=torch.int32).to(device)
    actual, expected = (torch.full((3, height, width), torch.nan, device=device) for _ in range(2))
    for overwrite in (True, False):
        grouped_wgrad.add(actual, overwrite, a, b, ends)
        grouped_wgrad.reference(expected, overwrite, a, b, ends)
    # Tensor cores cut off their sums' low bits, so this is compared to the operands' precision.
    actual, expected = (tensor.flatten(0, 1).to(dtype) for tensor in (actual, expected))
    return _compare(f"the grouped GEMM of {height} x {width}", ("result",), [actual], [expected])


def check_cross_entropy(device: torch.device, dtype: torch.dtype, rows: int, columns: int) -> str | None:
    random = _random(device, dtype)
    rows = _capped_rows(rows, columns)
    logits = random(rows, columns) * 4
    weights = random(rows).float()
    targets = (torch.arange(rows, device=device) * 7919 % (columns + 1) - 1).clamp(max=columns - 1)
    for transform in (cross_entropy.LogitTransform(), cross_entropy.LogitTransform(scale=0.1, cap=10.0)):
        results = []
        for kernel in (cross_entropy.TRITON, cross_entropy.REFERENCE):
            gradient = logits.clone()
            results.append([kernel.both_(gradient, targets, transform, weights), gradient])
        if fault := _compare(f"cross-entropy over {columns} tokens", ("loss", "gradient"), *results):
            return fault
    return None


def adamw_slots(device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> list[adamw.AdamWTensors]:
    """Return random optimizer state for tensors of these sizes, as it is a few steps into a run."""
    random = _random(device, torch.float32)
    slots = []
    for size in sizes:
        master, grad, first, second = (random(min(size, _MAX_ELEMENTS // 4)) for _ in range(4))
        weight = master.to(dtype) if dtype == torch.bfloat16 else None
        slots.append(adamw.AdamWTensors(master, grad, first, second.square(), weight, master.new_full((), 3)))
    return slots


def check_adamw(device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> str | None:
    settings = adamw.Settings(lr=0.1, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
    scale = torch.full((), 0.5, device=device)
    skip = torch.zeros((), dtype=torch.bool, device=device)
    actual, expected = (adamw_slots(device, dtype, sizes) for _ in range(2))
    adamw.AdamWPass()(actual, settings, scale, skip)
    adamw.reference(expected, settings, scale, skip)
    for ours, reference in zip(actual, expected, strict=True):
        if fault := _compare(f"AdamW on {ours.master.numel()} elements", adamw.AdamWTensors._fields, ours, reference):
            return fault
    return None


def _capped_rows(rows: int, width: int) -> int:
    return max(1, min(rows, _MAX_ELEMENTS // width))


def _random(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)


def _with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, upstream)]


def _compare(
    kernel: str, names: Sequence[str], actual: Sequence[Tensor | None], expected: Sequence[Tensor | None]
) -> str | None:
    """Compare each pair of tensors row by row, so that one wrong tile among thousands shows."""
    for name, ours, reference in zip(names, actual, expected, strict=True):
        if ours is not None and reference is not None:
            tolerance = max(2 * torch.finfo(reference.dtype).eps, 1e-5)
            ours, reference = (torch.atleast_2d(tensor).float() for tensor in (ours, reference))
            norms = reference.norm(dim=1)
            error = float(((ours - reference).norm(dim=1) / (norms + norms.mean() / 100 + 1e-30)).max())
            if not error <= tolerance:
                return f"{kernel}: its {name} is off by {error:.2g} of the reference's"
    return None

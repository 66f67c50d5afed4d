"""Where the Triton kernels can run, and what their launchers share. Importing this does not import Triton."""

import contextlib
import functools
import importlib
import importlib.util
from types import ModuleType

import torch

from gradloom.core.errors import UsageError

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""The kernels compute in fp32, so fp64 tensors take PyTorch's path."""


@functools.cache
def device_code() -> ModuleType:
    return importlib.import_module("gradloom.kernels.device_code")


def unavailable(device: torch.device) -> str | None:
    """Name what the kernels need and don't have, or return None. They run on a GPU, or in Triton's interpreter."""
    if importlib.util.find_spec("triton") is None:
        return "Triton, which is not installed"
    if device.type != "cuda" and not device_code().INTERPRETED:
        return f"a CUDA GPU, but the model is on {device}"
    return None


def require(device: torch.device) -> None:
    if lacking := unavailable(device):
        raise UsageError(f"kernels=True needs {lacking}. Leave kernels off.")


def on(device: torch.device) -> contextlib.AbstractContextManager:
    """Make `device` current, since Triton launches on the current device wherever its arguments are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else contextlib.nullcontext()


def power_of_two(size: int) -> int:
    """Round `size` up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


def warps(block: int) -> int:
    return min(max(block // 512, 1), 16)

"""Seeds that follow from other seeds, and from generators' states."""

import hashlib

import torch
from torch import Tensor


def derive_seed(*parts: Tensor | int | str) -> int:
    """Hash numbers, strings and CPU tensors, such as a generator's state, into a 63-bit seed."""
    data = b"/".join(part.numpy().tobytes() if isinstance(part, Tensor) else str(part).encode() for part in parts)
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little") >> 1


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Return the generators that code on this device draws from. The device's own is the last."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]

"""Faults that only the device can see, reported without ever making the host wait for it."""

from enum import IntEnum

import torch
from torch import Tensor

from gradloom.core.errors import RankError

DIFFERENT_DATA = (
    "Ranks that differ only in their tensor-parallel, context-parallel or pipeline index must get the same batch: "
    "choose it by engine.data_rank and engine.data_size, and give such ranks the same seed for anything random, such "
    "as sampling or a loss's noise."
)


class Fault(IntEnum):
    DATA = 0
    LOST_CHUNK = 1


_MESSAGES = (
    f"The ranks of a tp, cp or pp group have different values for an input or the loss. {DIFFERENT_DATA}",
    "An atomic GEMM gave up waiting for a chunk, so a tensor-parallel peer is dead or stalled. Its result is NaN.",
)


class DeviceErrorFlags:
    """One flag on the device for each `Fault`, with a pinned copy that the host reads without synchronizing."""

    def __init__(self, device: torch.device) -> None:
        self._flags = torch.zeros(len(Fault), dtype=torch.int32, device=device)
        self._host_flags = torch.zeros(len(Fault), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")

    def flag(self, fault: Fault) -> Tensor:
        """Return the fault's flag, one int32 on the device. Set it, and then call `copy_to_host`."""
        return self._flags[fault : fault + 1]

    def copy_to_host(self) -> None:
        """Queue a copy of the flags to the host."""
        self._host_flags.copy_(self._flags, non_blocking=True)

    def check(self) -> None:
        """Raise for any fault whose flag has reached the host."""
        for message, raised in zip(_MESSAGES, self._host_flags.tolist(), strict=True):
            if raised:
                raise RankError(message)

"""Copies between a device and pinned host memory that overlap with compute."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from gradloom.comm.transport import Finish

Copies = Sequence[tuple[Tensor, Tensor]]
"""Pairs of a target and its source."""


class HostLink:
    """A host-to-device stream and a device-to-host stream.

    A copy starts after everything that the caller's stream has been given so far. It returns a function that makes the
    caller's stream wait for it. Until you call that function, keep it alive and leave the tensors alone.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_cuda = device.type == "cuda"
        self._to_device = torch.cuda.Stream(device) if self._is_cuda else None
        self._to_host = torch.cuda.Stream(device) if self._is_cuda else None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._is_cuda)

    def pinned(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in contiguous pinned memory, copying it only if it isn't there already."""
        is_ready = tensor.is_cpu and tensor.is_contiguous() and (not self._is_cuda or tensor.is_pinned())
        return tensor if is_ready else self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def fetch(self, copies: Copies) -> Finish:
        """Start copies from the host to the device."""
        return self._start(self._to_device, copies)

    def store(self, copies: Copies) -> Finish:
        """Start copies from the device to the host."""
        return self._start(self._to_host, copies)

    def after_fetches(self) -> AbstractContextManager[object]:
        """Surround the launch of a collective that must follow the copies to the device, while compute goes on."""
        return nullcontext() if self._to_device is None else torch.cuda.stream(self._to_device)

    def wait_for_fetches(self) -> None:
        """Block the host until no copy reads its memory."""
        if self._to_device is not None:
            self._to_device.synchronize()

    def synchronize(self) -> None:
        """Block the host until every copy to the host has finished."""
        if self._to_host is not None:
            self._to_host.synchronize()

    def _start(self, stream: torch.cuda.Stream | None, copies: Copies) -> Finish:
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(self.device))
        with nullcontext() if stream is None else torch.cuda.stream(stream), torch.no_grad():
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        if stream is None:
            return lambda: None
        event = stream.record_event()
        # The default argument keeps the tensors alive.
        return lambda _operands=copies: torch.cuda.current_stream(self.device).wait_event(event)  # type: ignore[misc]

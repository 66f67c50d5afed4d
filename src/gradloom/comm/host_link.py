"""Copies between a device and the host's pinned memory, beside the computation."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from gradloom.comm.transport import Finish

Copies = Sequence[tuple[Tensor, Tensor]]
"""Targets, each with its source."""


class HostLink:
    """Each direction has a stream. A copy starts after what the caller's stream has been given so far, and returns the
    function that has that stream wait for it. Until then its tensors must be left alone, and that function be kept."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._pins = device, device.type == "cuda"
        self._in, self._out = (torch.cuda.Stream(device) if self._pins else None for _ in range(2))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pins)

    def pinned(self, tensor: Tensor) -> Tensor:
        at_home = tensor.is_cpu and tensor.is_contiguous() and (not self._pins or tensor.is_pinned())
        return tensor if at_home else self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def fetch(self, copies: Copies) -> Finish:
        return self._start(self._in, copies)

    def store(self, copies: Copies) -> Finish:
        return self._start(self._out, copies)

    def synchronize(self) -> None:
        """Have the host wait until all that was stored is there."""
        if self._out is not None:
            self._out.synchronize()

    def _start(self, stream: torch.cuda.Stream | None, copies: Copies) -> Finish:
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(self.device))
        with nullcontext() if stream is None else torch.cuda.stream(stream), torch.no_grad():
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        if stream is None:
            return lambda: None
        event = stream.record_event()
        return lambda _operands=copies: torch.cuda.current_stream(self.device).wait_event(event)  # type: ignore[misc]

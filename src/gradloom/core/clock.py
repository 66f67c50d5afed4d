"""Timing a device's work without making the host wait for it."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Mark:
    """A point in the current stream's work: a CUDA event on a GPU, and the time of its creation on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event: Any = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(device))

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event is None:
            return self._time - earlier._time
        return earlier._event.elapsed_time(self._event) / 1000


class Timing(NamedTuple):
    seconds: float
    lag: float
    """The seconds for which the device kept running after the host had launched everything."""


def timed(device: torch.device, work: Callable[[], object]) -> Timing:
    """Time `work`, starting from an idle device."""
    Mark(device).wait()
    start = Mark(device)
    host_start = time.perf_counter()
    work()
    end = Mark(device)
    host_seconds = time.perf_counter() - host_start
    end.wait()
    seconds = end.seconds_since(start)
    return Timing(seconds, max(0.0, seconds - host_seconds))

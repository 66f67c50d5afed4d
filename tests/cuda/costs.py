"""The cost model: each kernel takes as long as its arithmetic or its memory traffic, whichever is longer.

Streams, events and links then give the step's time (`driver/`). The host takes none, and a transfer doesn't slow the
kernels beside it. The rates are an H200's: docs/performance.md says where each comes from.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.cuda.kernels import each_kernel
from tests.cuda.null import library

FLOPS_PER_NS = {"gemm": 720e3, "fp8": 1300e3, "fp8 rowwise": 1150e3}
FLOPS_PER_NS |= {"cudnn": 325e3, "flash 2": 203e3, "flex": 160e3, "efficient": 110e3}
BYTES_PER_NS = dict.fromkeys([*FLOPS_PER_NS, "triton"], 4300) | {"operator": 2800, "fla": 1800}


def nanoseconds(kernel):
    traffic = sum(use.moved for use in kernel.uses) / BYTES_PER_NS[kernel.kind]
    return max(traffic, kernel.flops / FLOPS_PER_NS[kernel.kind]) if kernel.flops else traffic


@dataclass
class Spent:
    """Modelled milliseconds."""

    total: float = 0.0
    idle: float = 0.0
    """While the compute stream waited for another."""
    kernels: Counter = field(default_factory=Counter)
    """On the compute stream, by name."""


class CostModel:
    def __init__(self):
        self._kernels, self._compute = Counter(), torch.cuda.current_stream()

    def charge(self, kernel):
        stream, spent = torch.cuda.current_stream(), nanoseconds(kernel)
        library.null_spend(stream.cuda_stream, spent)
        if stream == self._compute:
            self._kernels[kernel.name] += spent / 1e6

    def measure(self, work):
        """The compute stream's time from the end of earlier work to the end of this."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._kernels.clear()
        waited = library.null_waited(self._compute.cuda_stream)
        start.record()
        work()
        end.record()
        idle = (library.null_waited(self._compute.cuda_stream) - waited) / 1e6
        return Spent(start.elapsed_time(end), idle, self._kernels.copy())


@contextmanager
def modelled():
    """In here, CUDA events give modelled times."""
    model = CostModel()
    library.null_pause_host(True)
    try:
        with each_kernel(model.charge):
            yield model
    finally:
        library.null_pause_host(False)

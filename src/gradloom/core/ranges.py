"""Named ranges for torch.profiler and Nsight Systems."""

import torch

from gradloom.core.torch_compat import profiling


class named_range:
    """A context manager, with `start` and `stop` for ranges that don't nest. It is cheap when no profiler runs."""

    __slots__ = ("_nvtx", "_record", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self._record: torch.profiler.record_function | None = None
        self._nvtx: int | None = None

    def start(self) -> None:
        if profiling():
            self._record = torch.profiler.record_function(f"gradloom {self.name}")
            self._record.__enter__()
        if torch.cuda.is_initialized():
            self._nvtx = torch.cuda.nvtx.range_start(f"gradloom {self.name}")

    def stop(self, *_: object) -> None:
        if self._record is not None:
            self._record.__exit__(None, None, None)
            self._record = None
        if self._nvtx is not None:
            torch.cuda.nvtx.range_end(self._nvtx)
            self._nvtx = None

    __enter__ = start
    __exit__ = stop

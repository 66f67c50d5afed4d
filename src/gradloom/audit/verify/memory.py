"""Fitting `verify` into rank 0's memory, which holds a plain model with its gradients and optimizer."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from gradloom.core.errors import GradloomError, UsageError

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def host_memory() -> int:
    """The machine's bytes, or its container's if those are fewer."""
    limits = [file.read_text().strip() for file in _CGROUP_LIMITS if os.access(file, os.R_OK)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def check_memory(parameters: int, trainable: int, *, on_gpu: bool, world_size: int, local_ranks: int) -> None:
    """Raise if even the tensors that every layout and optimizer needs are too large for rank 0's machine."""
    # The reference has fp32 weights, gradients and at least one moment. The engine's gradients are gathered too.
    reference = 4 * parameters + 8 * trainable
    engine_share = (2 * parameters + 10 * trainable) // world_size
    if on_gpu:
        gpu_memory = torch.cuda.get_device_properties(0).total_memory
        needs = [("host", 4 * parameters, host_memory()), ("GPU", reference + engine_share, gpu_memory)]
    else:
        needs = [("host", reference + 4 * trainable + local_ranks * engine_share, host_memory())]
    for where, needed, present in needs:
        if needed > present:
            raise UsageError(
                f"verify runs the full model in fp32 on rank 0. For {parameters:,} parameters that takes at least "
                f"{needed / 2**30:,.1f} GiB of {where} memory, and there are {present / 2**30:,.1f} GiB. Verify the "
                "same layout on a copy of the model's config.json with fewer layers."
            )


class OnDisk(Mapping[str, Tensor]):
    """Full weights that wait in temporary files.

    `tensors` may come from a collective, so it is run to its end, and a failure to write is raised on reading.
    """

    def __init__(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._files: dict[str, Path] = {}
        self._failure: Exception | None = None
        for name, tensor in tensors:
            try:
                self._folder = self._folder or tempfile.TemporaryDirectory(prefix="gradloom-verify-")
                self._files[name] = Path(self._folder.name, str(len(self._files)))
                save_file({"tensor": tensor.detach().cpu().contiguous()}, self._files[name])
            except (OSError, SafetensorError) as error:
                self._failure = error

    def __getitem__(self, name: str) -> Tensor:
        if self._failure is not None:
            raise GradloomError(
                f"verify can't keep a copy of the weights in {tempfile.gettempdir()} ({self._failure}). "
                "Make room there, or set TMPDIR to another folder."
            )
        return load_file(self._files[name])["tensor"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()

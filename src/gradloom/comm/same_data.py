"""Checks that the ranks of an axis were given the same data. They would otherwise sum unrelated partial results."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradloom.comm.device_errors import DIFFERENT_DATA, DeviceErrorFlags, Fault
from gradloom.comm.mesh import Mesh
from gradloom.core.axes import Axes
from gradloom.core.errors import RankError
from gradloom.core.remote import RemoteTensor
from gradloom.core.trees import tensors_by_path

T = TypeVar("T")

_COLUMNS = 1021
"""A tensor is reduced to this many sums, each with its own weight. A prime lines up with no dimension."""
_MOST_IN_FP64 = 1 << 20
_EARLY_CALLS = 4
_MAX_PENDING = 256


def _by_name(value: Any, name: str) -> dict[str, Tensor]:
    """Return the readable tensors in `value`, by name, in the same order on all ranks."""
    root = () if isinstance(value, Mapping) else (name,)
    tensors = {" ".join(map(str, path)): tensor for path, tensor in tensors_by_path(value, root)}
    return {
        key: tensor
        for key, tensor in sorted(tensors.items())
        if not (isinstance(tensor, RemoteTensor) or tensor.is_sparse or tensor.is_nested or tensor.is_meta)
    }


def checksum(tensor: Tensor) -> Tensor:
    """Return a position-weighted sum of the tensor, and the amount by which two ranks' sums may differ.

    Every element counts. On a GPU, floats may differ between ranks by rounding.
    """
    flat = tensor.detach().reshape(-1)
    if flat.is_complex():
        flat = flat.real + flat.imag
    elif flat.is_floating_point() and flat.itemsize == 1:  # torch has no arithmetic for FP8.
        flat = flat.bfloat16()
    weights = torch.arange(1, _COLUMNS + 1, dtype=torch.float64, device=flat.device)
    dtype = (
        torch.float32 if flat.is_floating_point() and flat.itemsize < 8 and len(flat) > _MOST_IN_FP64 else torch.float64
    )
    rows, rest = divmod(len(flat), _COLUMNS)
    columns = flat[rest:].reshape(rows, _COLUMNS).sum(0, dtype=dtype)
    columns[:rest] += flat[:rest]
    weighted = columns * weights
    allowed = weighted.norm() * (1e-6 if dtype == torch.float32 else 1e-12)
    if flat.is_floating_point():
        size = torch.linalg.vector_norm(flat, dtype=dtype)
        mean_weight = (min(len(flat), _COLUMNS) + 1) / 2
        allowed += size * (mean_weight * (1e-2 if flat.is_cuda else 1e-5))
    # A NaN on one rank is no fault here: the engine skips that step on all of them.
    return torch.stack([weighted.sum().nan_to_num(0, 0, 0), allowed.nan_to_num(math.inf)])


class SameData:
    """Compares checksums of tensors among the ranks along `axes`.

    A comparison on the host raises at once and names the tensor, but it synchronizes with the device. So on a GPU only
    the first few calls, in which a mistake is likeliest to show, compare there. Later calls leave their checksums on
    the device. One all-reduce compares many of them and sets an error flag, which a later call raises.
    """

    def __init__(self, mesh: Mesh, axes: Axes, errors: DeviceErrorFlags) -> None:
        self._mesh = mesh
        self._errors = errors
        self._calls = 0
        self._group = mesh.group(axes)
        self._host = mesh.host_group(axes)
        self._pending: list[Tensor] = []
        self._captured = False

    @property
    def on_host(self) -> bool:
        """True if the next check compares on the host, so that a payload can go with it at no cost."""
        return not self._mesh.runs_ahead or self._calls < _EARLY_CALLS

    def check(self, name: str, value: Any, payload: T | None) -> T | None:
        """Raise on all ranks, now or later, unless the tensors in `value` agree.

        `payload` is broadcast in the same message: every rank gets the first rank's back.
        """
        self._errors.check()
        mesh = self._mesh
        tensors = _by_name(value, name)
        self._drop_failed_capture()
        # In a capture, the warm-up has compared the shapes, and a replay runs nothing on the host.
        reads_device = self.on_host and not mesh.capturing
        deferred = {key for key, tensor in tensors.items() if tensor.device == mesh.device and not reads_device}
        self._pending += [checksum(tensor) for key, tensor in tensors.items() if key in deferred]
        if not mesh.capturing and (reads_device or payload is not None or len(deferred) < len(tensors)):
            self._calls += 1
            sums = {key: checksum(tensor).tolist() for key, tensor in tensors.items() if key not in deferred}
            shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
            payload = self._compare_on_host(name, shapes, sums, payload)
        if len(self._pending) >= _MAX_PENDING:
            self.compare_on_device()
        return payload

    def _compare_on_host(self, name: str, shapes: dict[str, Any], sums: dict[str, list[float]], payload: T) -> T:
        gathered = self._host.all_gather_object((shapes, sums, payload), f"the comparison of {name}")
        shapes, sums, payload = gathered[0]
        for rank, (other_shapes, other_sums, _) in zip(self._group.ranks, gathered, strict=True):
            pair = f"Ranks {self._group.ranks[0]} and {rank} have"
            if other_shapes != shapes:
                raise RankError(f"{pair} tensors of different shapes: {shapes} and {other_shapes}. {DIFFERENT_DATA}")
            for key in sorted(sums.keys() & other_sums.keys()):
                total, tolerance = sums[key]
                other_total, other_tolerance = other_sums[key]
                if abs(total - other_total) > max(tolerance, other_tolerance):
                    raise RankError(f"{pair} different values for {key}. {DIFFERENT_DATA}")
        return payload

    def compare_on_device(self) -> None:
        """Compare the pending checksums without synchronizing, and set the error flag if any differ."""
        self._drop_failed_capture()
        if self._pending:
            sums, tolerances = torch.stack(self._pending, dim=1)
            self._pending = []
            # One all-reduce gives the largest sum, the negative of the smallest, and the widest tolerance.
            bounds = torch.stack([sums, -sums, tolerances])
            self._group.all_reduce(bounds, "the comparison of the ranks' data", op="max").wait()
            self._errors.flag(Fault.DATA).bitwise_or_((bounds[0] + bounds[1] > bounds[2]).any())
            self._errors.copy_to_host()

    def _drop_failed_capture(self) -> None:
        """Drop the checksums that a failed capture has left pending, since they were never computed."""
        if self._captured and not self._mesh.capturing:
            self._pending = []
        self._captured = self._mesh.capturing

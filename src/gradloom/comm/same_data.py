"""Checks that the ranks of an axis were given the same data. They would otherwise sum unrelated partial results."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradloom.comm.device_errors import DIFFERENT_DATA, DeviceErrorFlags, Fault
from gradloom.comm.mesh import Mesh
from gradloom.core.absent import Absent
from gradloom.core.axes import Axes
from gradloom.core.errors import RankError
from gradloom.core.trees import tensors_by_path

T = TypeVar("T")

_SAMPLE = 4096
_EARLY_CALLS = 4
_MOST_PENDING = 256


def _by_name(value: Any, name: str) -> dict[str, Tensor]:
    """In one order on all ranks."""
    start = () if isinstance(value, Mapping) else (name,)
    found = {" ".join(map(str, path)): tensor for path, tensor in tensors_by_path(value, start)}
    readable = ((key, t) for key, t in sorted(found.items()) if not isinstance(t, Absent))
    return {key: t for key, t in readable if not (t.is_sparse or t.is_nested or t.is_meta)}


def checksum(tensor: Tensor) -> Tensor:
    """A weighted sum, and by how much it may differ. Floats are sampled, and on a GPU may differ by rounding."""
    flat = tensor.detach().reshape(-1)
    tolerance = 1e-12
    if flat.is_floating_point() or flat.is_complex():
        flat, tolerance = flat[:: max(len(flat) // _SAMPLE, 1)].real, 1e-2 if flat.is_cuda else 1e-5
    weighted = flat.double() * (torch.arange(len(flat), device=flat.device) % 1021 + 1)
    # A NaN on one rank is no fault here: the engine skips that step on all of them.
    return torch.stack([weighted.sum().nan_to_num(0, 0, 0), (weighted.norm() * tolerance).nan_to_num(math.inf)])


class SameData:
    """On a GPU the ranks compare on the host only at first, when a mistake is likeliest to show. Later each check only
    leaves a checksum on the device, and one all-reduce for many of them sets the error flag."""

    def __init__(self, mesh: Mesh, axes: Axes, errors: DeviceErrorFlags) -> None:
        self._mesh, self._errors, self._calls = mesh, errors, 0
        self._group, self._host = mesh.group(axes), mesh.host_group(axes)
        self._pending: list[Tensor] = []
        self._captured = False

    @property
    def on_host(self) -> bool:
        """Whether the next check takes a round of host messages in any case."""
        return not self._mesh.runs_ahead or self._calls < _EARLY_CALLS

    def check(self, name: str, value: Any, passenger: T | None) -> T | None:
        """Raise on all ranks, now or later, unless `value`'s tensors agree. Returns the first rank's `passenger`."""
        self._errors.check()
        mesh, found = self._mesh, _by_name(value, name)
        self._drop_failed_capture()
        # In a capture, the warm-up has compared the shapes, and a replay runs nothing on the host.
        reads = self.on_host and not mesh.capturing
        later = {key for key, tensor in found.items() if tensor.device == mesh.device and not reads}
        self._pending += [checksum(found[key]) for key in found if key in later]
        if not mesh.capturing and (reads or passenger is not None or len(later) < len(found)):
            self._calls += 1
            sums = {key: checksum(tensor).tolist() for key, tensor in found.items() if key not in later}
            shapes = {key: tuple(tensor.shape) for key, tensor in found.items()}
            passenger = self._compare_on_host(name, shapes, sums, passenger)
        if len(self._pending) >= _MOST_PENDING:
            self.compare_on_device()
        return passenger

    def _compare_on_host(self, name: str, shapes: dict[str, Any], sums: dict[str, list[float]], passenger: T) -> T:
        everyone = self._host.all_gather_object((shapes, sums, passenger), f"the comparison of {name}")
        shapes, sums, passenger = everyone[0]
        for rank, (other_shapes, other_sums, _) in zip(self._group.ranks, everyone, strict=True):
            pair = f"Ranks {self._group.ranks[0]} and {rank} have"
            if other_shapes != shapes:
                raise RankError(f"{pair} tensors of different shapes: {shapes} and {other_shapes}. {DIFFERENT_DATA}")
            for key in sorted(sums.keys() & other_sums.keys()):
                if abs(sums[key][0] - other_sums[key][0]) > max(sums[key][1], other_sums[key][1]):
                    raise RankError(f"{pair} different values for {key}. {DIFFERENT_DATA}")
        return passenger

    def compare_on_device(self) -> None:
        self._drop_failed_capture()
        if self._pending:
            sums, slack = torch.stack(self._pending, dim=1)
            self._pending = []
            bounds = torch.stack([sums, -sums, slack])
            self._group.all_reduce(bounds, "the comparison of the ranks' data", op="max").wait()
            self._errors.flag(Fault.DATA).bitwise_or_((bounds[0] + bounds[1] > bounds[2]).any())
            self._errors.publish()

    def _drop_failed_capture(self) -> None:
        """Its checksums were never computed."""
        if self._captured and not self._mesh.capturing:
            self._pending = []
        self._captured = self._mesh.capturing

"""Checks that tensor-parallel ranks were given the same data. They would otherwise sum unrelated partial results."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradloom.core.errors import RankError
from gradloom.core.mesh import Mesh
from gradloom.tensor_parallel.alarm import DIFFERENT_DATA, Alarm, Fault

T = TypeVar("T")

_SAMPLE = 4096
_EARLY_CALLS = 4


def tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if not (value.is_sparse or value.is_nested or value.is_meta):
            yield name, value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from tensors_in(value[key], str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{name} {index}")


def _checksum(tensor: Tensor) -> Tensor:
    """A weighted sum, and by how much it may differ. Floats are sampled, and on a GPU may differ by rounding."""
    flat = tensor.detach().reshape(-1)
    tolerance = 1e-12
    if flat.is_floating_point() or flat.is_complex():
        flat, tolerance = flat[:: max(len(flat) // _SAMPLE, 1)].real, 1e-2 if flat.is_cuda else 1e-5
    weighted = flat.double() * (torch.arange(len(flat), device=flat.device) % 1021 + 1)
    # A NaN on one rank is no fault here: the engine skips that step on all of them.
    return torch.stack([weighted.sum().nan_to_num(0, 0, 0), (weighted.norm() * tolerance).nan_to_num(math.inf)])


class SameData:
    def __init__(self, mesh: Mesh, alarm: Alarm) -> None:
        self._mesh, self._alarm, self._calls = mesh, alarm, 0

    def check(self, name: str, value: Any, passenger: T) -> T:
        """Raise on all ranks unless the tensors in `value` agree. Returns the first rank's `passenger`."""
        self._alarm.check()
        mesh, found = self._mesh, list(tensors_in(value, name))
        if mesh.capturing:
            # The warm-up has compared the shapes, and a replay runs nothing on the host.
            self._compare_on_device([tensor for _, tensor in found if tensor.device == mesh.device], name)
            return passenger
        # A GPU is read only at first, when a mistake is likeliest to show. Later, it raises the alarm by itself.
        self._calls += 1
        reads = mesh.device.type == "cpu" or self._calls <= _EARLY_CALLS
        sums = {key: _checksum(t).tolist() for key, t in found if reads or not t.is_cuda}
        shapes = {key: tuple(tensor.shape) for key, tensor in found}
        everyone = mesh.host_tp.all_gather_object((shapes, sums, passenger), f"the comparison of {name}")
        shapes, sums, passenger = everyone[0]
        for rank, (other_shapes, other_sums, _) in zip(mesh.tp.ranks, everyone, strict=True):
            pair = f"Ranks {mesh.tp.ranks[0]} and {rank} have"
            if other_shapes != shapes:
                raise RankError(f"{pair} tensors of different shapes: {shapes} and {other_shapes}. {DIFFERENT_DATA}")
            for key in sorted(sums.keys() & other_sums.keys()):
                if abs(sums[key][0] - other_sums[key][0]) > max(sums[key][1], other_sums[key][1]):
                    raise RankError(f"{pair} different values for {key}. {DIFFERENT_DATA}")
        if not reads:
            self._compare_on_device([tensor for _, tensor in found if tensor.is_cuda], name)
        return passenger

    def _compare_on_device(self, tensors: list[Tensor], name: str) -> None:
        if tensors:
            sums, slack = torch.stack([_checksum(tensor) for tensor in tensors], dim=1)
            bounds = torch.stack([sums, -sums, slack])
            self._mesh.tp.all_reduce(bounds, f"the comparison of {name}", op="max").wait()
            self._alarm.flag(Fault.DATA).bitwise_or_((bounds[0] + bounds[1] > bounds[2]).any())
            self._alarm.publish()

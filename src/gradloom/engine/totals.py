"""Summing losses, counts and metrics over micro-batches and ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.core.errors import UsageError

LossFn = Callable[[Any, Any], Any]
"""The user's loss function. It takes a model and a micro-batch, and returns what `split_result` takes."""
Number = Tensor | float
Metrics = Mapping[str, tuple[Number, Number]]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """A step's global figures, the same on every rank. They are 0-d device tensors that later steps don't overwrite."""

    loss: Tensor
    """The sum of all micro-batches' losses, divided by the sum of their counts."""
    count: Tensor
    metrics: dict[str, Tensor]
    """Each metric's sum, divided by its own count."""


def split_result(result: Any) -> tuple[Tensor, Number, Metrics]:
    """Check what a loss function returned, and return it as a loss, a count and metrics."""
    parts = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(parts) <= 3:
        raise UsageError("A loss function returns a loss, (loss_sum, count) or (loss_sum, count, metrics).")
    loss = parts[0]
    count = parts[1] if len(parts) > 1 else 1
    metrics = parts[2] if len(parts) > 2 else {}
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The loss must be a tensor with one element, not {actual}.")
    if not _is_number(count) or (not isinstance(count, Tensor) and count < 0):
        raise UsageError(
            f"The count must be a number that isn't negative, or a tensor with one element, not {count!r}."
        )
    has_pairs = isinstance(metrics, Mapping) and all(
        isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_number, pair)) for pair in metrics.values()
    )
    if not has_pairs:
        raise UsageError("Metrics are a mapping of names to (sum, count), each a number or a tensor with one element.")
    return loss, count, metrics


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")


class Totals:
    """This rank's running (sum, count) of the loss and of each metric, in fp64."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sums: dict[str | None, list[Any]] = {}  # The loss is under None.

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for name in self._sums if name is not None)

    def add(self, loss: Number, count: Number, metrics: Metrics) -> None:
        for name, pair in ((None, (loss, count)), *metrics.items()):
            sums = self._sums.setdefault(name, [0.0, 0.0])
            for i, value in enumerate(pair):
                if isinstance(value, Tensor):
                    sums[i] = sums[i] + value.detach().reshape(()).to(self._mesh.device, torch.float64)
                else:
                    sums[i] = sums[i] + float(value)

    def reduce(self, names: Sequence[str], extra: Tensor | None = None) -> Tensor:
        """All-reduce one vector: the loss's sum and count, then those of each of `names`, then `extra`."""
        mesh = self._mesh
        sums = self._sums if mesh.counts_loss else {}
        scalars = []
        for name in (None, *names):
            for value in sums.get(name, (0.0, 0.0)):
                if not isinstance(value, Tensor):
                    value = torch.full((), value, dtype=torch.float64, device=mesh.device)
                scalars.append(value)
        vector = torch.stack(scalars)
        if extra is not None:
            vector = torch.cat([vector, extra])
        if mesh.size > 1:
            mesh.world.all_reduce(vector, "the loss and the gradient norm").wait()
        return vector


def read_totals(vector: Tensor, names: Sequence[str], dtype: torch.dtype) -> StepResult:
    """Divide each sum in the result of `Totals.reduce` by its count. A count of 0 gives 0, unless the sum isn't
    finite."""
    sums, counts = vector[: 2 + 2 * len(names)].view(-1, 2).unbind(1)
    loss, *metrics = torch.where(counts == 0, sums * 0, sums / counts).to(dtype).unbind()
    return StepResult(loss=loss, count=counts[0].clone(), metrics=dict(zip(names, metrics, strict=True)))

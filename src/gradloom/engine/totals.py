"""Summing losses, counts and metrics over micro-batches and ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.core.errors import UsageError

LossFn = Callable[[Any, Any], Any]
"""The user's: from a model and a micro-batch to what `split_result` takes."""
Number = Tensor | float
Metrics = Mapping[str, tuple[Number, Number]]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """Global figures, the same on every rank. All are 0-d tensors on the device, which later steps leave alone."""

    loss: Tensor
    """The sum of all micro-batches' losses, over the sum of their counts."""
    count: Tensor
    metrics: dict[str, Tensor]
    """Each metric's sum over its own count."""


def split_result(result: Any) -> tuple[Tensor, Number, Metrics]:
    """What a loss function returned, as loss, count and metrics."""
    parts = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(parts) <= 3:
        raise UsageError("A loss function returns a loss, (loss_sum, count) or (loss_sum, count, metrics).")
    defaults: list[Any] = [None, 1, {}]
    loss, count, metrics = list(parts) + defaults[len(parts) :]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The loss must be a tensor with one element, not {found}.")
    if not _is_number(count) or (not isinstance(count, Tensor) and count < 0):
        raise UsageError(
            f"The count must be a number that isn't negative, or a tensor with one element, not {count!r}."
        )
    pairs = isinstance(metrics, Mapping) and all(
        isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_number, pair)) for pair in metrics.values()
    )
    if not pairs:
        raise UsageError("Metrics are a mapping of names to (sum, count), each a number or a tensor with one element.")
    return loss, count, metrics


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")


class Totals:
    """This rank's sums, in fp64."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sums: dict[str | None, list[Any]] = {}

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
        """The global sum and count of the loss and of each name, then the sum of `extra`: all in one collective."""
        mesh = self._mesh
        sums = self._sums if mesh.counts_loss else {}
        values = [value for name in (None, *names) for value in sums.get(name, (0.0, 0.0))]
        filled = (
            v if isinstance(v, Tensor) else torch.full((), v, dtype=torch.float64, device=mesh.device) for v in values
        )
        vector = torch.stack(list(filled))
        vector = vector if extra is None else torch.cat([vector, extra])
        if mesh.size > 1:
            mesh.world.all_reduce(vector, "the loss and the gradient norm").wait()
        return vector


def read_totals(vector: Tensor, names: Sequence[str], dtype: torch.dtype) -> StepResult:
    sums, counts = vector[: 2 + 2 * len(names)].view(-1, 2).unbind(1)
    loss, *metrics = torch.where(counts == 0, sums * 0, sums / counts).to(dtype).unbind()
    return StepResult(loss=loss, count=counts[0].clone(), metrics=dict(zip(names, metrics, strict=True)))

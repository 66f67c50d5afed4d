"""Dry runs: steps that leave no trace, and show whether two ways of computing give the same gradient.

How far rounding moves a gradient depends on the weights: in bf16 it is a fraction of a percent for a fresh model, and
often a tenth for a pretrained one. So a reference comes with its own noise. That is measured by running the same step
again with the results of its GEMMs rounded differently.

Noise mostly points away from the gradient, while a wrong factor points along it. So a difference is judged twice: by
its norm, and by its part along the gradient.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.comparison import FAST_PATH, Tolerance
from gradloom.core.errors import GradloomError
from gradloom.engine.forward_state import ForwardState
from gradloom.engine.replicas import checksum_of
from gradloom.engine.step import Step
from gradloom.engine.totals import LossFn, StepResult
from gradloom.sharding.sharder import Sharder

# A prime, so that the elements that are added up line up with no row or column.
_SKETCH = 1021
REROUNDING_FACTORS = (1.37, 1.71, 1.93)


@dataclass(frozen=True)
class Sketch:
    """A step's loss, and this rank's part of each gradient folded into a few numbers. Every element counts in one."""

    loss: float
    gradients: Tensor


@dataclass(frozen=True)
class Reference:
    """A sketch to compare with, and how far rounding alone has been seen to move it."""

    sketch: Sketch
    noise: np.ndarray
    """For each gradient, over all ranks."""
    scale_noise: np.ndarray
    """The part of that which may lie along the gradient."""
    loss_noise: float


class _Distances(NamedTuple):
    """For each gradient, over all ranks."""

    total: np.ndarray
    along: np.ndarray
    """The size of the difference's projection on the expected gradient."""
    norms: np.ndarray
    """The norm of the expected gradient."""


def rerounded(factor: float) -> AbstractContextManager[object]:
    """Within it, each GEMM's result is multiplied and divided by `factor`, which moves some of its elements to the next
    representable number. That draws no random numbers, and ranks that hold the same values still do."""

    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if _is_gemm(op) and type(result) is Tensor and result.is_floating_point() and result.itemsize > 1:
            result.mul_(factor).div_(factor)
        return result

    return torch_compat.dispatch_mode(run)


@cache
def _is_gemm(op: Any) -> bool:
    return bool(re.search(r"(mm|matmul|linear|convolution)(\.|$)", op.__name__))


class DryRuns:
    """Runs steps whose effects are undone, and compares their gradients. Tuning and CUDA graphs check by it."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, sharder: Sharder, step: Step, dtype: torch.dtype, fp8: bool
    ) -> None:
        self._fp8 = fp8
        self._model = model
        self._mesh = mesh
        self._sharder = sharder
        self._step = step
        self._dtype = dtype

    @contextmanager
    def traceless(self, loss_fn: LossFn | None = None) -> Iterator[ForwardState]:
        """Steps in here change nothing that a later step can see. The state that it yields can be restored sooner."""
        self._sharder.synchronize()
        state = ForwardState(self._model, self._sharder, self._mesh.device, loss_fn)
        try:
            with self._step.dry_running():
                yield state
        finally:
            self._sharder.synchronize()
            state.restore()

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """Raises on all ranks if the weights end up changed. `traceless` has room to restore only some of them."""
        before = self._weight_checksums()
        yield
        if self._mesh.host.combine(self._weight_checksums() != before, max, "the weights after tuning"):
            raise GradloomError(
                "This model's forward changes its own weights, and they are too large for tuning to restore after its "
                "trial steps. Load the model again, and turn tuning off."
            )

    def _weight_checksums(self) -> list[int]:
        self._sharder.synchronize()
        return [
            int(checksum_of(bucket.full_weights)) for bucket in self._sharder.buckets if bucket.full_weights.numel()
        ]

    def run(self, step: Callable[[], StepResult], loss_fn: LossFn) -> Sketch:
        with self.traceless(loss_fn):
            return self.sketch(step())

    def sketch(self, result: StepResult) -> Sketch:
        """Returns the sketch of the step that has just closed, and clears its gradient."""
        entries = self._sharder.entries
        gradient = self._step.grads.gradient("A dry run")
        folded = torch.zeros(len(entries), _SKETCH, dtype=self._step.layout.dtype, device=self._mesh.device)
        for row, entry in zip(folded, entries, strict=True):
            if gradient is not None and entry in gradient.used:
                rows, rest = divmod(entry.grad.numel(), _SKETCH)
                row += entry.grad[rest:].view(rows, _SKETCH).sum(0)
                row[:rest] += entry.grad[:rest]
        self._step.grads.clear(entries)
        return Sketch(float(result.loss), folded.cpu().double())

    def reference(self, sketch: Sketch, variants: Sequence[Sketch]) -> Reference:
        """`variants` are of the same step, and differ from `sketch` only by rounding. Collective."""
        distances, along, norms = map(np.stack, zip(*(self._distances(x, sketch) for x in variants), strict=True))
        noise = distances.max(0)
        norm = norms[0]
        # A few samples can understate one gradient's noise. So none is taken to be quieter than the median, or to have
        # less of its noise along the gradient than nearly all others.
        noise = np.maximum(noise, np.median(noise[norm > 0] / norm[norm > 0]) * norm) if (norm > 0).any() else noise
        moved = distances > 0
        shares = along / np.where(moved, distances, 1)
        share = np.maximum(shares.max(0), np.quantile(shares[moved], 0.95) if moved.any() else 1.0)
        loss_noise = max(abs(variant.loss - sketch.loss) for variant in variants)
        return Reference(sketch, noise, share * noise, loss_noise)

    def difference(self, actual: Sketch, expected: Reference) -> str | None:
        """What differs by more than rounding, if anything. Collective, and the same on all ranks."""
        errors, along, norms = self._distances(actual, expected.sketch)
        tolerance = self._tolerance()
        total_norm = float(np.linalg.norm(norms))
        within = errors <= tolerance.allowed(norms, total_norm, expected.noise)
        within &= along <= tolerance.allowed(norms, total_norm, expected.scale_noise)
        wrong = np.flatnonzero(~within)
        if len(wrong):
            last = wrong[-1]  # Backward meets it first.
            return (
                f"the gradient of {self._sharder.entries[last].spec.name} is off by {errors[last]:.3g}, of a norm of "
                f"{norms[last]:.3g}, where rounding moves it by {expected.noise[last]:.3g}"
            )
        loss = expected.sketch.loss
        # The loss is a mean over many tokens, so rounding moves it less.
        if not abs(actual.loss - loss) <= tolerance.allowed(abs(loss) / 5, 1.0, expected.loss_noise):
            return f"the loss is {actual.loss:.6g}, not {loss:.6g}"
        return None

    def _distances(self, actual: Sketch, expected: Sketch) -> _Distances:
        reference = expected.gradients
        difference = actual.gradients - expected.gradients
        mine = torch.stack([difference * difference, difference * reference, reference * reference]).sum(2).numpy()
        squares, products, reference_squares = self._mesh.host.combine(mine, np.add, "a comparison of gradients")
        norms = np.sqrt(reference_squares)
        return _Distances(np.sqrt(squares), np.abs(products) / np.where(norms > 0, norms, 1), norms)

    def _tolerance(self) -> Tolerance:
        device = self._mesh.device.type
        if self._fp8:
            return FAST_PATH["fp8"]
        if torch.is_autocast_enabled(device) or self._dtype.itemsize < 4:
            return FAST_PATH["bfloat16"]
        if self._dtype == torch.float64:
            return FAST_PATH["float64"]
        return FAST_PATH["tf32" if device == "cuda" and torch_compat.gemms_use_tf32() else "float32"]

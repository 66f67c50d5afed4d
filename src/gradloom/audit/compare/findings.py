"""What a comparison of two runs' gradients found."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from gradloom.audit.dump.names import TensorKind
from gradloom.audit.dump.statistics import CHUNK

JSON_VERSION = 1
_MAP_ROWS = 64
_MAP_COLUMNS = 96


@dataclass(frozen=True, kw_only=True)
class Cause:
    kind: Literal[
        "factor",
        "region",
        "zeros",
        "non-finite",
        "permuted",
        "missing",
        "untied",
        "shape",
        "sample-factors",
        "replicas",
        "routing",
        "masks",
        "unrelated",
    ]
    text: str
    factor: float | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class TensorDiff:
    """One tensor of two steps. The numbers are None where it is missing from one or has another shape there."""

    name: str
    kind: TensorKind | Literal["gemm", "slope"]
    shape: tuple[int, ...]
    ok: bool
    norm_a: float | None = None
    norm_b: float | None = None
    error: float | None = None
    """‖B - A‖ over the larger of their norms."""
    tolerance: float | None = None
    """The largest `error` that rounding explains for this tensor."""
    cause: Cause | None = None
    from_bf16: float | None = None
    """Under FP8, B's `error` against plain PyTorch in bf16."""
    unchecked: bool = False
    """The tensor is within its tolerance, but that is too wide to mean anything."""

    @property
    def excess(self) -> float:
        """Error over tolerance. Infinite for a difference that has no size."""
        if self.error is None or not self.tolerance or (self.cause and self.cause.kind == "non-finite"):
            return 0.0 if self.ok else math.inf
        return self.error / self.tolerance


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """A small picture of a large tensor."""

    name: str
    shape: tuple[int, ...]
    cells: list[list[float]]
    """The root mean square of each block of the tensor, seen as a matrix. Not finite where an element is not."""


def heat_map(name: str, tensor: Tensor, *, last_dim_across: bool) -> HeatMap:
    """The matrix has the tensor's last dimension across (activations), or its first one down (weights)."""
    columns = tensor.shape[-1] if last_dim_across or tensor.ndim == 1 else math.prod(tensor.shape[1:])
    matrix = tensor.reshape(-1, columns)
    down, across = (
        torch.arange(n) * min(n, most) // n for n, most in zip(matrix.shape, (_MAP_ROWS, _MAP_COLUMNS), strict=True)
    )
    sums = torch.zeros(int(down[-1]) + 1, int(across[-1]) + 1, dtype=torch.float64)
    step = max(1, CHUNK // columns)
    for rows, index in zip(matrix.split(step), down.split(step), strict=True):
        narrow = sums.new_zeros(len(rows), sums.shape[1]).index_add_(1, across, rows.double().square())
        sums.index_add_(0, index, narrow)
    cells = (sums / torch.outer(down.bincount(), across.bincount())).sqrt()
    return HeatMap(name=name, shape=tuple(tensor.shape), cells=cells.tolist())


@dataclass(frozen=True, kw_only=True)
class StepDiff:
    step: int | None
    precision: str
    tensors: tuple[TensorDiff, ...] = field(repr=False)
    """Activations in forward order, and then gradients in backward order."""
    not_compared: dict[str, str] = field(repr=False)
    """Tensors that one side chose not to save, or couldn't, and why."""
    hint: str | None = None
    """What the differences say together."""
    heat_maps: tuple[HeatMap, ...] = field(default=(), repr=False)

    @property
    def different(self) -> list[TensorDiff]:
        return [tensor for tensor in self.tensors if not tensor.ok]

    @property
    def differs(self) -> bool:
        return not self.tensors or bool(self.different)

    @property
    def ok(self) -> bool:
        """Whether every tensor was shown to be equal."""
        return not self.differs and not any(tensor.unchecked for tensor in self.tensors)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """A comparison of A, the reference, with B. Steps are compared in order, up to the first that differs."""

    a: str
    b: str
    steps: tuple[StepDiff, ...]
    notes: tuple[str, ...] = ()
    labels: tuple[str, str] = ("A", "B")

    @property
    def ok(self) -> bool:
        """Whether the verdict is "equal"."""
        return all(step.ok for step in self.steps)

    @property
    def differs(self) -> bool:
        return any(step.differs for step in self.steps)

    @property
    def unchecked(self) -> list[TensorDiff]:
        """The tensors that passed only a tolerance too wide to mean anything, of the step that has the most."""
        return max(([tensor for tensor in step.tensors if tensor.unchecked] for step in self.steps), key=len)

    @property
    def verdict(self) -> Literal["equal", "unchecked", "different"]:
        return "different" if self.differs else "unchecked" if self.unchecked else "equal"

    @property
    def step(self) -> int | None:
        """The first step that differs."""
        return self.steps[-1].step if self.differs else None

    @property
    def first(self) -> TensorDiff | None:
        """The first activation that differs, or else the first gradient in backward order."""
        return next(iter(self.steps[-1].different), None)

    @property
    def tensors(self) -> dict[str, TensorDiff]:
        """The tensors of the first step that differs, or else of the last step."""
        return {tensor.name: tensor for tensor in self.steps[-1].tensors}

    def to_json(self) -> str:
        steps = [
            {
                "step": step.step,
                "ok": step.ok,
                "precision": step.precision,
                "hint": step.hint,
                "tensors": [asdict(tensor) for tensor in step.tensors],
                "not_compared": step.not_compared,
            }
            for step in self.steps
        ]
        first = asdict(self.first) if self.first else None
        head = {"ok": self.ok, "verdict": self.verdict, "a": self.a, "b": self.b, "step": self.step, "first": first}
        return strict_json({**head, "notes": self.notes, "steps": steps})

    def __bool__(self) -> bool:
        return self.ok


def strict_json(content: dict[str, Any]) -> str:
    """JSON has no NaN and no infinity: those become null."""
    loose = json.dumps({"version": JSON_VERSION, **content})
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=1)

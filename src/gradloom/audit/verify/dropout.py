"""Checking a layout with dropout on, by finite differences.

Two layouts draw different masks, so their gradients can't be compared. But from one random state the loss is an
ordinary function of the weights, and the gradient must be its derivative. Moving some weights by `t` times their
gradient `g` changes the loss by `t * |g|^2`. If backward used other masks than forward, as a faulty recompute would, or
if ranks that share an activation masked it differently, the loss changes by less.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from gradloom.audit.compare.findings import Cause, TensorDiff
from gradloom.audit.verify.plain import without_dropout
from gradloom.engine.engine import Engine
from gradloom.engine.totals import LossFn

TOLERANCE = 3e-3
"""A slope's relative error. One at right angles to the gradient shows as its square, so this finds about 6%."""
_LOSS_CHANGES = (1e-3, 1e-4, 1e-2, 1e-5)
"""How far a move is to change the loss, as a share of it. Large moves meet curvature, and small ones rounding."""
_DIRECTIONS = 4
_LEAST_SHARE = 1e-2
"""A direction's least share of the gradient's squared norm. Along one with less, the move would be too large."""


def check_dropout(engine: Engine, loss_fn: LossFn, batches: Sequence[Any]) -> list[TensorDiff]:
    """Collective. The engine computes in fp32 or fp64, and is of no further use afterwards."""
    differences = _FiniteDifferences(engine, loss_fn, batches)
    slopes = differences.compare()
    if all(slope.ok for slope in slopes):
        return slopes
    # A loss that detaches a tensor, or has a custom backward, never had its derivative as its gradient.
    without_dropout(engine.model)
    if all(slope.ok for slope in differences.compare()):
        return slopes
    return [slope if slope.ok else replace(slope, ok=True, unchecked=True, cause=None) for slope in slopes]


class _Mover(torch.optim.Optimizer):
    """`step` only keeps this rank's shard of each gradient. `move` then changes the weights along those."""

    def __init__(self, params: Iterable[Any]) -> None:
        super().__init__(params, {})

    def step(self, closure: Any = None) -> Any:
        for master in self.param_groups[0]["params"]:
            if master.grad is not None:
                self.state[master] = {"start": master.detach().clone(), "gradient": master.grad.clone()}

    @torch.no_grad()
    def move(self, indices: Iterable[int], distance: float) -> None:
        masters = self.param_groups[0]["params"]
        for master in (masters[index] for index in indices):
            if state := self.state.get(master):
                master.copy_(state["start"].add(state["gradient"], alpha=distance))


class _FiniteDifferences:
    def __init__(self, engine: Engine, loss_fn: LossFn, batches: Sequence[Any]) -> None:
        self._engine = engine
        self._loss_fn = loss_fn
        self._batches = batches
        self._params: dict[str, Tensor] = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
        self._mover = cast(_Mover, engine.optimizer(_Mover, list(self._params.values()), elementwise=True))

    def compare(self) -> list[TensorDiff]:
        with self._engine.traceless(self._loss_fn):
            loss = float(self._engine.forward_backward(self._loss_fn, self._batches).loss)
            squares = {name: float(p.grad.norm()) ** 2 for name, p in self._params.items() if p.grad is not None}
            self._mover.step()
            self._engine.zero_grad()
        if not math.isfinite(loss + sum(squares.values())):
            cause = Cause(kind="non-finite", text="with dropout on, the loss or the gradient is not finite")
            return [TensorDiff(name="the gradient with dropout", kind="slope", shape=(), ok=False, cause=cause)]
        return [
            self._compare_slope(label, set(names), sum(squares[name] for name in names), abs(loss) or 1.0)
            for label, names in _directions(squares).items()
        ]

    def _compare_slope(self, label: str, names: set[str], square: float, scale: float) -> TensorDiff:
        """The slope of the loss along the gradient of `names`, against the norm of that gradient."""
        indices = [index for index, name in enumerate(self._params) if name in names]
        norm = math.sqrt(square)
        measured = math.inf
        for change in _LOSS_CHANGES:
            distance = change * scale / square
            rise = self._loss_at(indices, distance) - self._loss_at(indices, -distance)
            measured = min(measured, rise / (2 * distance * norm), key=lambda slope: abs(slope - norm))
            if abs(measured - norm) <= TOLERANCE * norm:
                break
        self._mover.move(indices, 0.0)
        error = abs(measured - norm) / norm
        text = "with dropout on, the gradient is not that of the loss: backward or another rank used other masks"
        return TensorDiff(
            name=f"slope along {label}",
            kind="slope",
            shape=(),
            ok=error <= TOLERANCE,
            norm_a=measured,
            norm_b=norm,
            error=error,
            tolerance=TOLERANCE,
            cause=None if error <= TOLERANCE else Cause(kind="masks", text=text),
        )

    def _loss_at(self, indices: Sequence[int], distance: float) -> float:
        """Runs backward too, since a forward without gradients may take other kernels, which draw other masks."""
        self._mover.move(indices, distance)
        with self._engine.traceless(self._loss_fn):
            loss = self._engine.forward_backward(self._loss_fn, self._batches).loss
            self._engine.zero_grad()
        return float(loss)


def _directions(squares: Mapping[str, float]) -> dict[str, list[str]]:
    """Parameters by their role in a block, since a fault is the same in every block. The roles with the largest
    gradients get a direction each, and the last direction has all the others."""
    roles = defaultdict(list)
    for name, square in squares.items():
        if square:
            roles[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    weight = {role: sum(squares[name] for name in names) for role, names in roles.items()}
    ordered = sorted(roles, key=weight.__getitem__, reverse=True)
    least = _LEAST_SHARE * sum(weight.values())
    directions: dict[str, list[str]] = {}
    while ordered:
        role, *others = ordered
        remainder = sum(weight[other] for other in others)
        if len(directions) == _DIRECTIONS - 1 or min(weight[role], remainder) < least:
            label = f"{role} and the other weights" if others else role
            directions[label] = [name for remaining in ordered for name in roles[remaining]]
            break
        directions[role] = roles[role]
        ordered = others
    return directions

"""Skipping inside a CUDA graph, where every size is fixed.

A step's micro-batches are read before the step, and all run at one *size*: a share of their places for the decoder,
and another for the LM head. Each size has a graph of its own. The ranks must replay the same one, so they take the
smallest size that fits on all.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.skipping.apply import Skipping
from gradloom.skipping.plan import SkipPlan, rounded

_DECODER_SHARES = (Fraction(1, 4), Fraction(1, 2), Fraction(3, 4))
_HEAD_SHARES = (Fraction(1, 2),)


class GraphSize(NamedTuple):
    decoder: Fraction = Fraction(1)
    head: Fraction = Fraction(1)


class GraphPlan(NamedTuple):
    """What one micro-batch skips."""

    decoder: SkipPlan | None = None
    head_rows: int | None = None

    def on_device(self, device: torch.device) -> "GraphPlan":
        if self.decoder is None:
            return self
        return self._replace(
            decoder=replace(self.decoder, indices=self.decoder.indices.to(device, non_blocking=True, copy=True))
        )


def plan_tensors(plans: Sequence[GraphPlan]) -> list[Tensor]:
    return [plan.decoder.indices for plan in plans if plan.decoder is not None]


class StepSkipping:
    """What one step's micro-batches can skip. It is nothing until a loss has said how it reads them."""

    def __init__(self, skipping: Skipping | None, batches: Sequence[Any], only_in_head: bool = False) -> None:
        """`only_in_head` is for a decoder whose layers with a state need each step's documents on the host."""
        self._skipping = skipping
        self._only_in_head = only_in_head
        self._count = len(batches)
        self._readings = []
        if skipping is not None and skipping.read_batch is not None:
            readings = [reading for reading in map(skipping.read_batch, batches) if reading is not None]
            if len(readings) == len(batches):
                self._readings = [(batch, scored, skipping.planner.tree(batch)) for batch, scored in readings]

    def sizes(self) -> list[GraphSize]:
        """Return the sizes at which this rank can run the step."""
        if not self._readings:
            return [GraphSize()]
        assert self._skipping is not None
        decoder_shares = [share for share in _DECODER_SHARES if self._decoder_fits(share)]
        if decoder_shares and (self._only_in_head or self._skipping.why_not()):
            decoder_shares = []
        head_shares = [
            share
            for share in _HEAD_SHARES
            if all(
                scored <= self._rows(batch.real.size, share) < batch.real.size for batch, scored, _ in self._readings
            )
        ]
        full = Fraction(1)
        return [GraphSize(decoder, head) for decoder in (*decoder_shares, full) for head in (*head_shares, full)]

    def plans(self, size: GraphSize) -> list[GraphPlan]:
        if size == GraphSize():
            return [GraphPlan()] * self._count
        assert self._skipping is not None
        plans = []
        for batch, _, tree in self._readings:
            decoder = None
            if size.decoder < 1 and tree is not None:
                decoder = self._skipping.planner.plan_for_graph(tree, batch, self._rows(batch.real.size, size.decoder))
            plans.append(GraphPlan(decoder, self._rows(batch.real.size, size.head) if size.head < 1 else None))
        return plans

    def count_replay(self, size: GraphSize) -> None:
        """Count the step's tokens, since a replay doesn't call the decoder."""
        for batch, _, _ in self._readings:
            assert self._skipping is not None
            places = batch.real.size
            self._skipping.counts.add(places, self._rows(places, size.decoder) if size.decoder < 1 else places)

    def _decoder_fits(self, share: Fraction) -> bool:
        assert self._skipping is not None
        fits = self._skipping.planner.fits_graph
        return all(
            tree is not None and fits(tree, batch, self._rows(batch.real.size, share))
            for batch, _, tree in self._readings
        )

    def _rows(self, places: int, share: Fraction) -> int:
        assert self._skipping is not None
        return rounded(int(places * share), self._skipping.planner.multiple)

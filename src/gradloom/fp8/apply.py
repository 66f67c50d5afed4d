"""An engine's FP8 layers."""

from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.axes import STAGE
from gradloom.core.errors import GradloomError
from gradloom.core.fast_paths import FastPaths
from gradloom.fp8.casts import E4M3, with_scale
from gradloom.fp8.choice import LayerSet
from gradloom.fp8.gemm import Fp8Gemm, Watchers
from gradloom.fp8.stand_ins import stand_ins
from gradloom.fp8.terms import Terms, copied_outputs
from gradloom.fp8.weights import Moment, ScaledWeights, cast_shards, cut_group
from gradloom.grads.linear import FUSED, GEMM_OF, Fused, conv1d_forward, gemm_of, linear_forward
from gradloom.model.layers import is_conv1d
from gradloom.model.patches import Patches, has_own_forward
from gradloom.sharding.sharder import Sharder
from gradloom.sharding.unit import Bucket

OPERANDS = ("input", "gradient", "weight")


class Fp8:
    """Collective."""

    def __init__(
        self,
        sets: list[LayerSet],
        recipe: str,
        sharder: Sharder,
        fast: FastPaths,
        patches: Patches,
        fed_by_heads: Container[nn.Module],
    ) -> None:
        self.recipe, self.sets = recipe, [list(layers) for layers in sets]
        """The layers' names, in the sets whose weights have one scale. Other stages' too."""
        self.watchers, self._sharder, mesh = Watchers(), sharder, sharder.mesh
        self._calls, self._micro_batches, self._in_call = 0, 0, False
        self._places = {layer: at for at, layer in enumerate(x for layers in sets for x in layers.values())}
        # All ranks must ask for a group together, also for another stage's layers.
        peers, _ = {entry: cut_group(entry, mesh) for entry in sharder.entries}, mesh.group(STAGE, "step")
        entry_of = {id(entry.param): entry for unit in sharder.units for entry in unit.entries}
        self._weights: list[ScaledWeights] = []
        for layers in ([*found.values()] for found in sets if all(id(x.weight) in entry_of for x in found.values())):
            entries = [entry_of[id(layer.weight)] for layer in layers]
            weights = ScaledWeights(layers, entries, sharder, fast, self._moment)
            terms = [
                copied_outputs(x, entry) if x in fed_by_heads else [] for x, entry in zip(layers, entries, strict=True)
            ]
            self._weights.append(weights)
            for member, layer in enumerate(layers):
                gemm = Fp8Gemm(weights, [member], recipe == "rowwise", self.watchers, Terms(terms, peers[entries[0]]))
                patches.set(layer, GEMM_OF, gemm)
                patches.set(layer, FUSED, Fused([layer], gemm))
                if not has_own_forward(layer):
                    patches.forward(layer, MethodType(conv1d_forward if is_conv1d(layer) else linear_forward, layer))
        sharder.after_changes(self._after_changes)
        self._after_changes(sharder.buckets)

    def _after_changes(self, changed: Collection[Bucket]) -> None:
        self._calls += 1
        cast_shards(self._weights, changed, self._sharder.mesh)

    @property
    def nbytes(self) -> int:
        narrow = sum(unit.shard.nbytes for unit in self._sharder.quantized.values())
        return narrow + sum(weights.nbytes for weights in self._weights)

    @contextmanager
    def one_cast(self) -> Iterator[None]:
        """Around passes between which the user has no control. Elsewhere a cast holds for one call of the model."""
        self._calls, self._in_call = self._calls + 1, True
        try:
            yield
        finally:
            self._in_call = False

    def ready_casts(self) -> tuple[bool, ...]:
        return tuple(weights.has_ready_shards for weights in self._weights)

    def next_micro_batch(self) -> None:
        self._micro_batches += 1

    def _moment(self) -> Moment:
        return Moment(self._calls if self._in_call else None, self._micro_batches, self._sharder.scopes.running_call)

    @contextmanager
    def statistics(self) -> Iterator[dict[str, Tensor]]:
        mesh, found = self._sharder.mesh, dict[str, Tensor]()
        counts = torch.zeros(len(self._places), len(OPERANDS), 3, dtype=torch.float64, device=mesh.device)

        def count(gemm: Fp8Gemm, backward: bool, wide: Tensor, narrow: Tensor) -> None:
            with torch_compat.no_dispatch_modes():
                heights = [entry.spec.local_shape[0] for entry in gemm.entries] if backward else []
                parts = zip(wide.split(heights, 1), narrow.split(heights, 1), strict=True) if heights[1:] else None
                for member, pair in zip(gemm.members, parts or [(wide, narrow)] * len(gemm.members), strict=True):
                    counts[self._places[gemm.weights.layers[member]], int(backward)] += _counts(*pair)

        self.watchers.casts = count
        try:
            yield found
        finally:
            self.watchers.casts = None
        for weights in self._weights:
            for layer, entry in zip(weights.layers, weights.entries, strict=True):
                for piece in entry.spec.owned(entry.weight):
                    narrow = with_scale(piece.tensor, weights.scales[0, 0], E4M3)
                    counts[self._places[layer], 2] += _counts(piece.tensor, narrow)
        mesh.world.all_reduce(counts, "FP8's statistics").wait()
        shares = (counts[..., 1:] / counts[..., :1].clamp(min=1)).float().flatten().unbind()
        layers = (name for names in self.sets for name in names)
        keys = (f"{x}/{operand}/{fate}" for x in layers for operand in OPERANDS for fate in ("underflow", "saturated"))
        found.update(zip(keys, shares, strict=True))


def _counts(wide: Tensor, narrow: Tensor) -> Tensor:
    """All values, those that became zero, and those that no scale brings into range."""
    lost = ((narrow.view(torch.uint8) & 0x7F == 0) & (wide != 0)).sum()
    return torch.stack([torch.full_like(lost, wide.numel()), lost, (~wide.isfinite()).sum()])


def with_stand_ins(block: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler can't take a guarded parameter, so those of sharded FP8 layers get their stand-ins beforehand."""
    gemms = [gemm for layer in block.modules() if isinstance(gemm := gemm_of(layer), Fp8Gemm) and gemm.is_sharded]
    units, params = [gemm.weights.units[gemm.members[0]] for gemm in gemms], [gemm.entries[0].param for gemm in gemms]

    def call(*args: Any, **kwargs: Any) -> Any:
        for gemm, stand_in in zip(gemms, stand_ins(units, params), strict=True):
            gemm.stand_in = stand_in
        uses = [unit.unshard_count for unit in units]
        try:
            return compiled(*args, **kwargs)
        except AssertionError as error:  # The compiler looked at a weight, which was then gone again.
            if not (
                used := next((x for x, before in zip(units, uses, strict=True) if x.unshard_count != before), None)
            ):
                raise
            raise GradloomError(
                f"A compiled block uses a weight of {used.name} outside its own layer, and under fp8 a sharded one "
                "isn't there. Leave that layer out with fp8_exclude, or turn compile off."
            ) from error
        finally:
            for gemm in gemms:
                gemm.stand_in = None

    return compiler_compat.never_compiled(call, recursive=False) if gemms else compiled

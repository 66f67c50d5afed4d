"""An engine's FP8 layers."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.axes import STAGE
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError
from gradloom.core.fast_paths import FastPaths
from gradloom.fp8.casts import E4M3, with_scale
from gradloom.fp8.choice import LayerSet
from gradloom.fp8.gemm import Fp8Gemm, PartialOutputs, Watchers, replicated_outputs
from gradloom.fp8.weights import RunningCalls, ScaledWeights, cast_shards, model_parallel_group, placeholders
from gradloom.grads.linear import FUSED, GEMM_OF, Fused, conv1d_forward, gemm_of, linear_forward
from gradloom.model.layers import is_conv1d
from gradloom.model.patches import Patches, has_own_forward, runs_users_code
from gradloom.sharding.sharder import Sharder
from gradloom.sharding.unit import Bucket

OPERANDS = ("input", "gradient", "weight")


class Fp8:
    """Gives the chosen layers an `Fp8Gemm`, and tells their weights when a cast is out of date. Collective."""

    def __init__(
        self,
        sets: list[LayerSet],
        recipe: str,
        sharder: Sharder,
        fast: FastPaths,
        patches: Patches,
        inner_axis: AxisRuntime,
    ) -> None:
        self.recipe = recipe
        self.sets = [list(layers) for layers in sets]
        """The layers' names, in the sets whose weights have one scale. Those of other stages are here too."""
        self.watchers = Watchers()
        self._sharder = sharder
        self._engine_calls = 0
        self._micro_batches = 0
        self._in_engine_call = False
        self._casts_each_micro_batch = False
        self._index = {layer: i for i, layer in enumerate(layer for layers in sets for layer in layers.values())}
        # All ranks must ask for a group together, also for another stage's layers.
        groups = {entry: model_parallel_group(entry, sharder.mesh) for entry in sharder.entries}
        sharder.mesh.group(STAGE, "step")
        entry_of = {id(entry.param): entry for unit in sharder.units for entry in unit.entries}
        self._weights: list[ScaledWeights] = []
        for named_layers in sets:
            layers = list(named_layers.values())
            if not all(id(layer.weight) in entry_of for layer in layers):
                continue
            entries = [entry_of[id(layer.weight)] for layer in layers]
            weights = ScaledWeights(layers, entries, sharder, fast, self._running_calls)
            self._weights.append(weights)
            strips = [
                replicated_outputs(layer, entry) if inner_axis.has_replicated_input(layer) else []
                for layer, entry in zip(layers, entries, strict=True)
            ]
            partial_outputs = PartialOutputs(strips, groups[entries[0]])
            for member, layer in enumerate(layers):
                gemm = Fp8Gemm(weights, [member], recipe == "rowwise", self.watchers, partial_outputs)
                patches.set(layer, GEMM_OF, gemm)
                patches.set(layer, FUSED, Fused([layer], gemm))
                if not has_own_forward(layer):
                    patches.forward(layer, MethodType(conv1d_forward if is_conv1d(layer) else linear_forward, layer))
        sharder.after_changes(self._after_changes)
        self._after_changes(sharder.buckets)

    def _after_changes(self, changed: Collection[Bucket]) -> None:
        self._engine_calls += 1
        cast_shards(self._weights, changed, self._sharder.mesh)

    @property
    def nbytes(self) -> int:
        shards = sum(unit.shard.nbytes for unit in self._sharder.quantized.values())
        return shards + sum(weights.nbytes for weights in self._weights)

    @contextmanager
    def one_cast(self, model: nn.Module, loss_fn: Any) -> Iterator[None]:
        """Surrounds the engine's own passes. Elsewhere a cast lasts for one call of the model.

        The user's code could edit a weight through `.data`. If a forward runs any, a cast lasts for one micro-batch.
        """
        self._casts_each_micro_batch = runs_users_code(model, loss_fn)
        self._engine_calls += 1
        self._in_engine_call = True
        try:
            yield
        finally:
            self._in_engine_call = False

    def ready_casts(self) -> tuple[bool, ...]:
        return tuple(weights.has_ready_shards for weights in self._weights)

    def next_micro_batch(self) -> None:
        self._micro_batches += 1
        if self._casts_each_micro_batch:
            self._engine_calls += 1

    def _running_calls(self) -> RunningCalls:
        engine_call = self._engine_calls if self._in_engine_call else None
        return RunningCalls(engine_call, self._micro_batches, self._sharder.scopes.running_call)

    @contextmanager
    def statistics(self) -> Iterator[dict[str, Tensor]]:
        """Yields a dict that afterwards has the shares of each layer's operands that underflowed and that saturated."""
        mesh = self._sharder.mesh
        statistics: dict[str, Tensor] = {}
        counts = torch.zeros(len(self._index), len(OPERANDS), 3, dtype=torch.float64, device=mesh.device)

        def count_activation(gemm: Fp8Gemm, backward: bool, wide: Tensor, narrow: Tensor) -> None:
            operand = OPERANDS.index("gradient" if backward else "input")
            with torch_compat.no_dispatch_modes():
                # Merged layers share their input, and have their output gradients side by side.
                pairs = [(wide, narrow)] * len(gemm.members)
                if backward and len(gemm.members) > 1:
                    widths = [entry.spec.local_shape[0] for entry in gemm.entries]
                    pairs = list(zip(wide.split(widths, 1), narrow.split(widths, 1), strict=True))
                for member, pair in zip(gemm.members, pairs, strict=True):
                    counts[self._index[gemm.weights.layers[member]], operand] += _counts(*pair)

        self.watchers.casts = count_activation
        try:
            yield statistics
        finally:
            self.watchers.casts = None
        for weights in self._weights:
            for layer, entry in zip(weights.layers, weights.entries, strict=True):
                for piece in entry.spec.owned(entry.weight):
                    narrow = with_scale(piece.tensor, weights.scales[0, 0], E4M3)
                    counts[self._index[layer], OPERANDS.index("weight")] += _counts(piece.tensor, narrow)
        mesh.world.all_reduce(counts, "FP8's statistics").wait()
        shares = (counts[..., 1:] / counts[..., :1].clamp(min=1)).float().flatten().unbind()
        names = [name for names in self.sets for name in names]
        keys = map("/".join, product(names, OPERANDS, ("underflow", "saturated")))
        statistics.update(zip(keys, shares, strict=True))


def _counts(wide: Tensor, narrow: Tensor) -> Tensor:
    """Counts all values, those that became zero, and those that no scale brings into range."""
    underflows = ((narrow.view(torch.uint8) & 0x7F == 0) & (wide != 0)).sum()
    return torch.stack([torch.full_like(underflows, wide.numel()), underflows, (~wide.isfinite()).sum()])


def with_placeholders(block: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a compiled block so that its sharded FP8 layers have their placeholders before the call.

    The compiler can't take a guarded parameter.
    """
    gemms = [gemm for layer in block.modules() if isinstance(gemm := gemm_of(layer), Fp8Gemm) and gemm.is_sharded]
    units = [gemm.weights.units[gemm.members[0]] for gemm in gemms]
    params = [gemm.entries[0].param for gemm in gemms]

    def call(*args: Any, **kwargs: Any) -> Any:
        for gemm, placeholder in zip(gemms, placeholders(units, params), strict=True):
            gemm.placeholder = placeholder
        unshard_counts = [unit.unshard_count for unit in units]
        try:
            return compiled(*args, **kwargs)
        except AssertionError as error:  # The compiler looked at a weight, which was then resharded.
            for unit, before in zip(units, unshard_counts, strict=True):
                if unit.unshard_count != before:
                    raise GradloomError(
                        f"A compiled block uses a weight of {unit.name} outside its own layer, and under fp8 a sharded "
                        "one isn't there. Leave that layer out with fp8_exclude, or turn compile off."
                    ) from error
            raise
        finally:
            for gemm in gemms:
                gemm.placeholder = None

    return compiler_compat.never_compiled(call, recursive=False) if gemms else compiled

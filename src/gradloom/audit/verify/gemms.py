"""Checking each FP8 GEMM of a step by itself.

A value that rounds the other way changes all that follows, so FP8 gradients agree only within a few percent. From
its own input, a GEMM's result is known to its last bits, which shows a stale weight or a wrong scale.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradloom.audit.compare.findings import TensorDiff
from gradloom.audit.verify.quantised import rounded_weight
from gradloom.core import torch_compat
from gradloom.core.comparison import Tolerance, compare, norm_of
from gradloom.engine.engine import Engine
from gradloom.fp8.gemm import Fp8Gemm
from gradloom.grads.linear import gemm_of

_ROWS = 32
# A GPU's tensor cores keep about 14 bits of their sums.
_TOLERANCES = {"cpu": 1e-4, "cuda": 4e-3}


@contextmanager
def checked_gemms(engine: Engine) -> Iterator[list[TensorDiff]]:
    """Collective. Afterwards the list has each layer's worst GEMM in either direction, over all ranks."""
    results: list[TensorDiff] = []
    if engine.fp8 is None:
        yield results
        return
    weights = _rounded_weights(engine)
    worst: dict[str, TensorDiff] = {}

    def check(gemm: Fp8Gemm, backward: bool, x: Tensor, scale: Tensor, result: Tensor) -> None:
        if engine.mesh.capturing:
            return
        with torch_compat.no_dispatch_modes():
            rows = slice(None, None, max(1, len(x) // _ROWS))
            weight = torch.cat([weights[entry.spec.name] for entry in gemm.entries]).double()
            values = x[rows].cpu().double() * (scale[rows] if scale.ndim else scale).cpu()
            expected = values @ (weight if backward != gemm.transposed else weight.t())
            rounding = Tolerance(_TOLERANCES[x.device.type] + torch.finfo(result.dtype).eps / 2)
            ours = result[rows].cpu()
            (difference,) = compare({"product": ours}, {"product": expected}, rounding)
            diff = TensorDiff(
                name="",
                kind="gemm",
                shape=tuple(result.shape),
                ok=difference.ok,
                norm_a=difference.norm,
                norm_b=norm_of(ours),
                error=difference.error / (difference.norm or 1.0),
                tolerance=rounding.relative,
            )
        for entry in gemm.entries:
            name = f"{entry.spec.name.removesuffix('.weight')}/fp8 {'dgrad' if backward else 'forward'}"
            worst.update(_worse(worst, {name: replace(diff, name=name)}))

    engine.fp8.watchers.products = check
    try:
        yield results
    finally:
        engine.fp8.watchers.products = None
    results += engine.all_reduce_object(worst, lambda a, b: a | _worse(a, b), "verify's GEMMs").values()


def _worse(known: dict[str, TensorDiff], new: dict[str, TensorDiff]) -> dict[str, TensorDiff]:
    def size(diff: TensorDiff) -> tuple[bool, float]:
        return not diff.ok, diff.excess

    return {name: diff for name, diff in new.items() if name not in known or size(diff) > size(known[name])}


def _rounded_weights(engine: Engine) -> dict[str, Tensor]:
    """This rank's shard of each FP8 weight. It is rounded from the masters, so that the engine's own casts and gathers
    have no part in it."""
    assert engine.fp8 is not None
    scale_groups = []
    for names in engine.fp8.sets:
        layers: list[Any] = [engine.model.get_submodule(name) for name in names]
        if isinstance(gemm_of(layers[0]), Fp8Gemm):  # Another stage's layers have none.
            scale_groups.append([engine.spec(layer.weight) for layer in layers])
    wanted = {spec.name for specs in scale_groups for spec in specs}
    full_weights = {name: weight.to(engine.dtype) for name, weight in engine.iter_state_dict() if name in wanted}
    shards = {}
    for specs in scale_groups:
        for spec in specs:
            full = rounded_weight(full_weights[spec.name], (full_weights[sibling.name] for sibling in specs))
            shard = full.new_zeros(spec.local_shape)
            for piece in replace(spec, span=(0, shard.numel())).pieces(shard):
                piece.tensor.copy_(full[piece.box.slices])
            shards[spec.name] = shard
    return shards

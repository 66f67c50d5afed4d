"""A recipe's tensors as the files will hold them, in the smallest groups that can be computed alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from gradloom.core.errors import UsageError
from gradloom.hf import tracing
from gradloom.hf.adapters import merging
from gradloom.hf.export.recipe import Recipe, RecipeTensor
from gradloom.hf.lazy import LazyTensor, read_full
from gradloom.hf.shards import TensorInfo
from gradloom.hf.tracing import Conversion


class WeightReader(Protocol):
    """The weights that an export is made from: those of a running engine, or of a checkpoint."""

    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]: ...

    def read(self, name: str) -> Tensor | None:
        """Returns the full tensor on rank 0. Collective."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorGroup:
    """Exported tensors that are computed together: most often one, but all of an MoE layer's stacked experts."""

    infos: list[TensorInfo]
    file: str | None = None
    outputs: Sequence[RecipeTensor] = ()
    """The recipe's tensors that they are made from. A tensor that is copied from the source has none."""
    conversion: Conversion | None = None

    @property
    def sources(self) -> list[str]:
        """The names of the tensors that `compute` needs: each weight, and then its adapters' tensors."""
        return [name for output in self.outputs for name in (output["source"], *merging.operands(output["updates"]))]

    def compute(self, sources: Sequence[Tensor], carried: Mapping[str, LazyTensor]) -> dict[str, Tensor]:
        """Returns the tensors by name, not yet cast, given the values of `self.sources`."""
        if not self.outputs:
            name = self.infos[0].name
            if name not in carried:
                raise UsageError(
                    f"The checkpoint was saved without {name}, because the model's source had gone by then. Leave "
                    "such tensors out with --exclude, or export an earlier checkpoint."
                )
            return {name: read_full(carried[name])}
        remaining = iter(sources)
        values = []
        for output in self.outputs:
            weight = next(remaining)
            operands = [next(remaining) for _ in merging.operands(output["updates"])]
            values.append(merging.merged(weight, output["updates"], operands))
        if self.conversion:
            return tracing.replay(self.conversion, values)
        return {self.outputs[0]["name"]: values[0]}


def cast_for_export(value: Tensor, info: TensorInfo) -> Tensor:
    cast = value.to(info.dtype)
    if info.dtype == torch.float16 and not torch.equal(cast.isinf(), value.isinf()):
        raise UsageError(f"{info.name} has values too large for fp16. Export as bf16 or fp32.")
    return cast


def _exported_dtype(output: RecipeTensor, held: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    default = getattr(torch, output["dtype"]) if output["dtype"] else held
    if not (held.is_floating_point and default.is_floating_point):
        return held
    if asked is None:
        return default
    return asked if output["cast"] else torch.promote_types(held, default)


def tensor_groups(recipe: Recipe, weights: WeightReader, dtype: torch.dtype | None) -> list[TensorGroup]:
    """Returns the groups in the model's order, reading no values. With no `dtype`, the recipe's dtypes apply."""
    main = {output["name"]: output for output in recipe["outputs"] if output["file"] is None}
    converted = {name for conversion in recipe["conversions"] for name in conversion["inputs"]}
    by_first_input: dict[str, list[Conversion]] = {}
    for conversion in recipe["conversions"]:
        by_first_input.setdefault(conversion["inputs"][0], []).append(conversion)

    def info(output: RecipeTensor) -> TensorInfo:
        shape, held = weights.describe(output["source"])
        return TensorInfo(output["name"], shape, _exported_dtype(output, held, dtype))

    groups = []
    for output in recipe["outputs"]:
        if output["file"] is not None or output["name"] not in converted:
            groups.append(TensorGroup(infos=[info(output)], file=output["file"], outputs=[output]))
            continue
        for conversion in by_first_input.get(output["name"], ()):
            outputs = [main[name] for name in conversion["inputs"]]
            inputs = [info(source) for source in outputs]
            results = tracing.replay(conversion, [torch.empty(tensor.shape, device="meta") for tensor in inputs])
            widest = reduce(torch.promote_types, (tensor.dtype for tensor in inputs))
            infos = [TensorInfo(name, tuple(meta.shape), widest) for name, meta in results.items()]
            groups.append(TensorGroup(infos=infos, outputs=outputs, conversion=conversion))
    for name, (shape, carried_dtype) in recipe["carried"].items():
        groups.append(TensorGroup(infos=[TensorInfo(name, tuple(shape), getattr(torch, carried_dtype))]))
    return groups

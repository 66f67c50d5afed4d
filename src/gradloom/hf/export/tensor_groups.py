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
    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]: ...

    def read(self, name: str) -> Tensor | None:
        """The whole tensor on rank 0. Every rank calls this."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorGroup:
    """Most often one tensor. For a mixture, all the experts that are one tensor in memory."""

    infos: list[TensorInfo]
    file: str | None = None
    outputs: Sequence[RecipeTensor] = ()
    """What it is made of. Nothing, for a tensor that is copied from the source."""
    conversion: Conversion | None = None

    @property
    def sources(self) -> list[str]:
        return [name for output in self.outputs for name in (output["source"], *merging.operands(output["updates"]))]

    def compute(self, sources: Sequence[Tensor], carried: Mapping[str, LazyTensor]) -> dict[str, Tensor]:
        """The tensors by name, not yet cast to their infos' dtypes, from the values of `self.sources`."""
        if not self.outputs:
            name = self.infos[0].name
            if name not in carried:
                raise UsageError(
                    f"The checkpoint was saved without {name}, because the model's source had gone by then. Leave "
                    "such tensors out with --exclude, or export an earlier checkpoint."
                )
            return {name: read_full(carried[name])}
        values, rest = [], iter(sources)
        for output in self.outputs:
            weight, changes = next(rest), output["updates"]
            values.append(merging.merged(weight, changes, [next(rest) for _ in merging.operands(changes)]))
        return tracing.replay(self.conversion, values) if self.conversion else {self.outputs[0]["name"]: values[0]}


def _exported_dtype(output: RecipeTensor, held: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    default = getattr(torch, output["dtype"]) if output["dtype"] else held
    if not (held.is_floating_point and default.is_floating_point):
        return held
    if asked is None:
        return default
    return asked if output["cast"] else torch.promote_types(held, default)


def tensor_groups(recipe: Recipe, weights: WeightReader, dtype: torch.dtype | None) -> list[TensorGroup]:
    """In the model's order. `dtype` is the export's, and None stands for the recipe's."""
    main = {output["name"]: output for output in recipe["outputs"] if output["file"] is None}
    taken = {name for conversion in recipe["conversions"] for name in conversion["inputs"]}
    starting: dict[str, list[Conversion]] = {}
    for conversion in recipe["conversions"]:
        starting.setdefault(conversion["inputs"][0], []).append(conversion)

    def info(output: RecipeTensor) -> TensorInfo:
        shape, held = weights.describe(output["source"])
        return TensorInfo(output["name"], shape, _exported_dtype(output, held, dtype))

    found = []
    for output in recipe["outputs"]:
        if output["file"] is not None or output["name"] not in taken:
            found.append(TensorGroup(infos=[info(output)], file=output["file"], outputs=[output]))
            continue
        for conversion in starting.get(output["name"], ()):
            outputs = [main[name] for name in conversion["inputs"]]
            inputs = [info(each) for each in outputs]
            results = tracing.replay(conversion, [torch.empty(each.shape, device="meta") for each in inputs])
            widest = reduce(torch.promote_types, (each.dtype for each in inputs))
            infos = [TensorInfo(name, tuple(meta.shape), widest) for name, meta in results.items()]
            found.append(TensorGroup(infos=infos, outputs=outputs, conversion=conversion))
    for name, (shape, kind) in recipe["carried"].items():
        found.append(TensorGroup(infos=[TensorInfo(name, tuple(shape), getattr(torch, kind))]))
    return found

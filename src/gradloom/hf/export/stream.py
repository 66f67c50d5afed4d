"""An export's tensors as a stream on every rank's device, as an RL sampler needs them after each update.

One group of tensors is gathered at a time. Each rank writes the boxes that it owns into a buffer of zeros, and the
ranks all-reduce its bytes as integers. Every byte has one owner, so the sum is exact. That moves twice the bytes of an
all-gather, but it is one collective for any layout, and needs neither a table of boxes nor a new connection.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from gradloom.checkpoint.state import ModelState
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.errors import UsageError
from gradloom.core.spec import ceil_div
from gradloom.hf.adapters.merging import check_not_unloaded
from gradloom.hf.export.export import ExportOptions, ExportPlan, ModelWeights
from gradloom.hf.export.recipe import recipe
from gradloom.hf.export.tensor_groups import TensorGroup, cast_for_export
from gradloom.hf.quantization.encode import unpack
from gradloom.hf.shards import TensorInfo
from gradloom.hf.source import source_of

_WORD = torch.int32


class ExportStream(ModelWeights):
    """One pass over the weights. Making it and iterating over it are collective."""

    def __init__(
        self, state: ModelState, dtype: torch.dtype | None, lora: Literal["merged", "adapter"], exclude: Collection[str]
    ) -> None:
        super().__init__(state)
        ranks = self._ranks = AllRanks(group=state.mesh.host, task="Streaming the weights")
        options = ranks.each("an export", lambda: ExportOptions(dtype=dtype, lora=lora, exclude=exclude))

        def plan() -> ExportPlan:
            check_not_unloaded(state)
            return ExportPlan(recipe(state, lora), options)

        groups = ranks.first("an export's plan", plan).groups(self)
        # A side file, such as that of prediction depths, has names that are not the model's.
        self._groups = [group for group in groups if group.file is None or lora == "adapter"]
        self.infos: list[TensorInfo] = [info for group in self._groups for info in group.infos]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for group in self._groups:
            values = self._compute(group)
            for info in group.infos:
                yield info.name, cast_for_export(values.pop(info.name), info).contiguous()
            del values

    @torch.no_grad()
    def _compute(self, group: TensorGroup) -> dict[str, Tensor]:
        if not group.outputs:
            return self._carried(group)
        # Weights travel in their final dtype, unless an adapter is still to be added to them at full precision.
        dtypes = {info.dtype for info in group.infos}
        is_final = len(dtypes) == 1 and torch.float16 not in dtypes and len(group.sources) == len(group.outputs)
        dtype = dtypes.pop() if is_final else None
        return group.compute([self._gather(name, dtype) for name in group.sources], {})

    def _carried(self, group: TensorGroup) -> dict[str, Tensor]:
        """Only rank 0 is sure to still have the source's unused tensors."""
        mesh = self._state.mesh
        source = source_of(self._state.model)
        (info,) = group.infos
        values = torch.empty(info.shape, dtype=info.dtype, device=mesh.device)

        def read() -> None:
            values.copy_(group.compute([], source.carried if source else {})[info.name])

        self._ranks.first("reading a tensor", read)
        if mesh.size > 1 and info.nbytes:
            mesh.world.broadcast(values.view(-1).view(torch.uint8), info.name).wait()
        return {info.name: values}

    def read(self, name: str) -> Tensor:
        return self._gather(name, None)

    def _gather(self, name: str, dtype: torch.dtype | None) -> Tensor:
        mesh = self._state.mesh
        entry = self._entries.get(name)
        held = self._state.buffers[name] if entry is None else entry.master
        shape = held.shape if entry is None else entry.spec.shape
        if dtype is None or not held.is_floating_point():
            dtype = held.dtype
        nbytes = prod(shape) * dtype.itemsize
        words = torch.zeros(ceil_div(nbytes, _WORD.itemsize), dtype=_WORD, device=mesh.device)
        full = words.view(torch.uint8)[:nbytes].view(dtype).view(shape)
        if entry is not None:
            for piece in entry.spec.owned(held):
                full[piece.box.slices].copy_(piece.tensor)
        elif mesh.rank == 0:
            full.copy_(held)
        if mesh.size > 1 and nbytes:
            mesh.world.all_reduce(words, f"the full {name}").wait()
        return unpack(full, entry.spec.packing if entry else None)


def vllm_source(stream: Any) -> Any:
    """Returns vLLM's `WeightSource` over the passes that `stream()` starts. Collective."""
    try:
        from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
    except ImportError as error:
        raise UsageError(f"A weight source needs vLLM 0.36 or later: {error}. Or use engine.iter_export.") from None
    infos = stream().infos  # Now, since vLLM may ask only one rank for them.

    class EngineWeightSource(WeightSource):
        @cached_property
        def metadata(self) -> list[Any]:
            return [ParamMeta(info.name, info.dtype, tuple(info.shape)) for info in infos]

        def iter_full(self) -> Iterator[tuple[str, Tensor]]:
            return iter(stream())

    return EngineWeightSource()

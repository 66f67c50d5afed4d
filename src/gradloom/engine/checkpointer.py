"""An engine's weights, buffers and optimizer state as one whole, which is read, saved, loaded or exported."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from gradloom.checkpoint.contents import find_late_buffers, share_late_buffers
from gradloom.checkpoint.state import ModelState, OptimizerState, Originals
from gradloom.comm.buffers import with_extra_state
from gradloom.comm.full_tensors import FullTensors
from gradloom.engine.fill import from_rank0
from gradloom.engine.metadata import checked_barrier
from gradloom.engine.protect import check_state
from gradloom.engine.step import Step
from gradloom.engine.tuning.choices import Tuning
from gradloom.expert_parallel.balancing import Balancing
from gradloom.hf.frozen import SourceReader
from gradloom.hf.quantization.encode import unpack
from gradloom.optim.optimizer import updater_of
from gradloom.pipeline.apply import Pipeline
from gradloom.sharding.sharder import Sharder

if TYPE_CHECKING:
    from gradloom.checkpoint.save import SaveHandle
    from gradloom.hf.export.stream import ExportStream

Path = str | PathLike[str]


class Checkpointer:
    """Collects the `ModelState` from an engine's parts, and hands it to `checkpoint` or to the export.

    Those are imported on first use, since a program that saves nothing need not wait for them.
    """

    def __init__(
        self,
        model: nn.Module,
        sharder: Sharder,
        step: Step,
        tuning: Tuning,
        *,
        dtype: torch.dtype,
        state_names: Sequence[str],
        originals: Originals,
        pipeline: Pipeline | None,
        balancing: Balancing | None,
    ) -> None:
        self._model = model
        self._mesh = sharder.mesh
        self._entries = sharder.entries
        self._sharder = sharder
        self._step = step
        self._tuning = tuning
        self._dtype = dtype
        self._state_names = state_names
        self._originals = originals
        self._pipeline = pipeline
        self._balancing = balancing
        self._scratch: dict[str, Any] = {}

    def state(self, action: str | None) -> ModelState:
        """Returns the live state. This is collective, and `action` names the call in errors, unless that is None."""
        if action is not None:
            checked_barrier(self._sharder, action)
            check_state(self._model, self._entries)
            if self._pipeline is not None:
                self._pipeline.buffers.share()
                self._pipeline.buffers.check_shared(self._model)
        persistent = set(self._state_names)
        buffers = {name: b for name, b in self._model.named_buffers(remove_duplicate=False) if name in persistent}
        own_late = find_late_buffers(self._model, persistent)
        shared_late = {} if action is None else share_late_buffers(own_late, self._mesh)
        self._sharder.synchronize(keep_assigned=True)
        outside = self._sharder.values_outside_shards()
        self._sharder.copy_edits_to_masters(self._entries)
        optimizers = {
            id(optimizer): OptimizerState(
                kind=updater_of(optimizer).base.__name__,
                entries=updater_of(optimizer).masters.entries,
                state=optimizer.state,
                param_groups=optimizer.param_groups,
            )
            for optimizer in self._step.optimizers
        }
        return ModelState(
            model=self._model,
            mesh=self._mesh,
            entries=self._entries,
            buffers=buffers | shared_late,
            late_buffers={name: own_late.get(name) for name in shared_late},
            originals=self._originals,
            outside=outside,
            optimizers=optimizers,
            dtype=self._dtype,
            tuning=self._tuning.record(),
            scratch=self._scratch,
            engine_state=self._balancing.state if self._balancing is not None else {},
        )

    def iter_state_dict(self, rank0_only: bool) -> Iterator[tuple[str, Tensor]]:
        mesh = self._mesh
        state = self.state("full_state_dict")
        for entry, full in FullTensors(state.exact_entries(), mesh).each(rank0_only):
            full = unpack(full, entry.spec.packing)
            if full.is_floating_point():
                full = full.to(torch.promote_types(full.dtype, torch.float32))
            yield from ((name, full) for name in entry.spec.names)
        for name, buffer in state.buffers.items():
            value = from_rank0(buffer, name, mesh)
            if mesh.rank == 0 or not rank0_only:
                yield name, value.to("cpu", copy=True)
        for name, module in with_extra_state(self._model).items():
            own = module.get_extra_state()
            extra: Any = mesh.host.broadcast_object(own if mesh.rank == 0 else None, name)
            if mesh.rank == 0 or not rank0_only:
                yield name, extra

    def full_state_dict(self, rank0_only: bool) -> dict[str, Tensor]:
        """The keys have the order of the plain model's `state_dict`."""
        state = dict(self.iter_state_dict(rank0_only))
        return {name: state[name] for name in self._state_names if name in state} | state

    def save(
        self,
        path: Path,
        optimizer: Any,
        extra: Any,
        background: bool,
        keep: int | None,
        tokenizer: Any,
        store_frozen: bool,
    ) -> "SaveHandle | None":
        from gradloom.checkpoint.save import save
        from gradloom.hf.export.saved import export_attachment

        state = self.state("engine.save")
        attach = partial(export_attachment, state, tokenizer)
        return save(state, path, optimizer, extra, background, keep=keep, attach=attach, store_frozen=store_frozen)

    def load(self, path: Path, optimizer: Any) -> Any:
        from gradloom.checkpoint.load import load

        state = self.state("engine.load")
        self._sharder.synchronize()
        with self._sharder.server.changing(), self._sharder.updating(self._entries):
            extra, tuning = load(state, path, optimizer, SourceReader)
        self._sharder.synchronize()
        self._tuning.load_record(tuning)
        return extra

    def export(self, path: Path, **options: Any) -> None:
        from gradloom.hf.export.export import export

        export(self.state("engine.export"), path, **options)

    def stream(
        self, dtype: torch.dtype | None, lora: Literal["merged", "adapter"], exclude: Collection[str]
    ) -> "ExportStream":
        from gradloom.hf.export.stream import ExportStream

        return ExportStream(self.state("engine.iter_export"), dtype, lora, exclude)

    def check_export(self, **options: Any) -> None:
        from gradloom.hf.export.export import check_export

        check_export(self.state("engine.check_export"), **options)

    def close(self) -> None:
        """Waits for a background save, and raises if that failed."""
        if not self._scratch:
            return
        from gradloom.checkpoint.save import finish

        try:
            finish(self.state(None))
        finally:
            self._scratch.clear()

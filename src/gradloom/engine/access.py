"""The methods by which users read what an `Engine` holds: weights, gradients and the state for checkpoints."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradloom.checkpoint.contents import find_late_buffers, share_late_buffers, with_extra_state
from gradloom.checkpoint.state import ModelState, OptimizerState, Originals
from gradloom.comm.full_tensors import FullTensors
from gradloom.comm.mesh import Mesh
from gradloom.core.param_state import ParamState
from gradloom.engine.fill import from_rank0
from gradloom.engine.protect import check_state
from gradloom.engine.replicas import check_replicas
from gradloom.engine.step import Step
from gradloom.engine.tuning.choices import Tuning
from gradloom.expert_parallel.balancing import Balancing
from gradloom.fp8.apply import Fp8
from gradloom.model.using import using
from gradloom.optim.optimizer import updater_of
from gradloom.pipeline.apply import Pipeline
from gradloom.sharding.sharder import Sharder

T = TypeVar("T")
Path = str | PathLike[str]


class Access:
    model: nn.Module
    mesh: Mesh
    rank: int
    dtype: torch.dtype
    entries: list[ParamState]
    pipeline: Pipeline | None
    balancing: Balancing | None
    fp8: Fp8 | None
    _sharder: Sharder
    _step: Step
    _tuning: Tuning
    _state_names: Sequence[str]
    _originals: Originals
    _scratch: dict[str, Any]

    def has_gradient(self, entry: ParamState) -> bool:
        return self._step.latest is not None and entry in self._step.latest.used

    def iter_gradients(self, *, rank0_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """`full_gradients`, a few tensors at a time. Every rank must run it to its end."""
        gradient = self._step.grads.gradient("Reading gradients")
        if gradient is not None:
            self._step.check_in_step("full_gradients")
            scale = 1 if gradient.scale is None else gradient.scale
            used = [entry for entry in self.entries if entry in gradient.used]
            for entry, full in FullTensors(used, self.mesh, lambda entry: entry.grad * scale).each(rank0_only):
                yield entry.spec.name, full

    def full_gradients(self, *, rank0_only: bool = False) -> dict[str, Tensor]:
        """Returns full CPU gradients, normalised and clipped so far. A parameter without one is absent."""
        return dict(self.iter_gradients(rank0_only=rank0_only))

    def iter_state_dict(self, *, rank0_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """`full_state_dict`, a few tensors at a time. Every rank must run it to its end."""
        state = self._state("full_state_dict")
        for entry, full in FullTensors(state.exact_entries(), self.mesh).each(rank0_only):
            if full.is_floating_point():
                full = full.to(torch.promote_types(full.dtype, torch.float32))
            yield from ((name, full) for name in entry.spec.names)
        for name, buffer in state.buffers.items():
            value = from_rank0(buffer, name, self.mesh)
            if self.rank == 0 or not rank0_only:
                yield name, value.to("cpu", copy=True)
        for name, module in with_extra_state(self.model).items():
            extra = self.broadcast_object(module.get_extra_state())
            if self.rank == 0 or not rank0_only:
                yield name, extra

    def full_state_dict(self, *, rank0_only: bool = False) -> dict[str, Tensor]:
        """Returns full CPU weights at master precision, and rank 0's buffers and extra state, under their own names."""
        state = dict(self.iter_state_dict(rank0_only=rank0_only))
        return {name: state[name] for name in self._state_names if name in state} | state

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Unshards all weights, except along `tp`, `ep` and `pp`.

        Use it for `generate()`, inspection, or the same change on every rank. Inside, data ranks need not run alike.
        """
        self._step.check_in_step("engine.gathered()")
        with self._sharder.unshard_all():
            yield

    @property
    def weights_are_whole(self) -> bool:
        """Whether all weights are unsharded, except along `tp` and `ep`. Not collective."""
        return self._sharder.all_unsharded

    def using(self, *params: Tensor) -> AbstractContextManager[object]:
        """Gather these weights once for a `with` block that uses them outside their modules."""
        return using(*params)

    def check_replicas(self) -> int:
        """Raise RankError, with their names, if ranks' copies of weights differ. Returns how many parameters have
        copies. It waits for the device."""
        self._step.check_in_step("engine.check_replicas()")
        self._sharder.synchronize()
        return check_replicas(self._sharder, self.mesh)

    def working_time(self) -> AbstractContextManager[Callable[[], float]]:
        """Yields a function for afterwards: the seconds that this rank worked in the block, and didn't wait for others.
        That function waits for the device. Not collective."""
        return self.mesh.watchdog.working_time()

    def memory(self) -> dict[str, int]:
        """Bytes in this rank's buffers, by kind; for the transient kinds, the peak. Not collective."""
        sizes = self._sharder.memory() | {"optimizer": 0, "fp8": self.fp8.nbytes if self.fp8 else 0}
        for optimizer in self._step.optimizers:
            for master, entry in updater_of(optimizer).masters.entries.items():
                state = optimizer.state.get(master, {}).values()
                sizes["host" if entry.offloaded else "optimizer"] += sum(
                    v.nbytes for v in state if isinstance(v, Tensor)
                )
        return sizes

    # Small Python values, on the host

    def all_reduce_object(self, value: T, combine: Callable[[T, T], T], tag: str = "all_reduce_object") -> T:
        """Fold the ranks' values in rank order. It never waits for the device. `tag` names the call in errors."""
        return self.mesh.host.combine(value, combine, tag)

    def broadcast_object(self, value: T, tag: str = "broadcast_object") -> T:
        """Rank 0's value."""
        return self.all_reduce_object([value] if self.rank == 0 else [], operator.add, tag)[0]

    # For checkpoints and exports

    def _state(self, action: str | None) -> ModelState:
        persistent = set(self._state_names)
        buffers = {name: b for name, b in self.model.named_buffers(remove_duplicate=False) if name in persistent}
        own_late = find_late_buffers(self.model, persistent)
        shared_late = {}
        if action is not None:
            self._step.check_in_step(action)
            check_state(self.model, self.entries)
            if self.pipeline is not None:
                self.pipeline.buffers.share(buffers, with_extra_state(self.model))
            shared_late = share_late_buffers(own_late, self.mesh)
        self._sharder.synchronize(keep_assigned=True)
        outside = self._sharder.values_outside_shards()
        self._sharder.copy_edits_to_masters(self.entries)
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
            model=self.model,
            mesh=self.mesh,
            entries=self.entries,
            buffers=buffers | shared_late,
            late_buffers={name: own_late.get(name) for name in shared_late},
            originals=self._originals,
            outside=outside,
            optimizers=optimizers,
            dtype=self.dtype,
            tuning=self._tuning.record(),
            scratch=self._scratch,
            engine_state=self.balancing.state if self.balancing is not None else {},
        )

    def export(self, path: Path, **options: Any) -> None:
        """Write a Hugging Face folder. See docs/checkpoints.md for the options."""
        from gradloom.hf.export.export import export

        export(self._state("engine.export"), path, **options)

    def check_export(self, **options: Any) -> None:
        """Raise now if `export` would refuse this model."""
        from gradloom.hf.export.export import check_export

        check_export(self._state("engine.check_export"), **options)

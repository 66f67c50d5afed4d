"""State that is on several stages: the gradients of tied parameters, and the buffers."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from gradloom.comm.buffers import TAG, Schema, broadcast_buffers, persistent_buffers, schema_of, with_extra_state
from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_state import ParamState
from gradloom.core.remote import origin_in_memory, remote_value_error
from gradloom.pipeline.stages import PP, PipelinePlan


class TiedGradients:
    """Each stage that holds a tied parameter has the same shard of it, and a partial gradient."""

    def __init__(self, plan: PipelinePlan, entries: Sequence[ParamState], mesh: Mesh) -> None:
        self._group = mesh.group(PP)
        tied = ((entry, plan.stages_of(entry.param)) for entry in entries if entry.trainable)
        self._tied = [(entry, stages) for entry, stages in tied if len(stages) > 1]
        used = ((entry, plan.chunks_of[entry.param]) for entry in entries if entry.trainable)
        self._in_several_chunks = [(entry, chunks) for entry, chunks in used if len(chunks) > 1]

    def refuse_hooks(self, chunk: int) -> None:
        """Each chunk has a backward of its own, also where two are on one stage."""
        for entry, chunks in self._in_several_chunks:
            with torch_compat.no_torch_function():
                before, after = torch_compat.gradient_hooks(entry.param)
            if chunk in chunks and (before or after > 1):
                raise GradloomError(
                    f"{entry.spec.name} has a gradient hook, and under pp several chunks use it, so the hook would see "
                    "each one's part of the gradient by itself. Change .grad after forward_backward instead."
                )

    def add_up(self) -> None:
        """All-reduce the partial gradients. Every stage adds them in the same order, so the copies stay bit-equal."""
        rank = self._group.rank
        for entry, stages in self._tied:
            peers = [stage for stage in stages if stage != rank] if rank in stages else []
            parts = {peer: torch.empty_like(entry.grad) for peer in peers}
            sends = [(entry.grad, peer) for peer in peers]
            receives = [(part, peer) for peer, part in parts.items()]
            self._group.send_recv(sends, receives, f"the tied {entry.spec.name}", even=False).wait()
            if peers:
                first, *rest = (parts.get(stage, entry.grad) for stage in stages)
                for part in rest[:-1]:
                    first.add_(part)
                torch.add(first, rest[-1], out=entry.grad)


class _StageState(NamedTuple):
    has_run: set[str]
    """The names of the parts that the stage has run."""
    schema: Schema
    remote: dict[str, str]
    """The buffers that were assigned another stage's value, each with that value's origin."""


class StageBuffers:
    """Every stage has all buffers and extra state, and only one that runs a module keeps them up to date."""

    def __init__(self, model: nn.Module, plan: PipelinePlan, mesh: Mesh) -> None:
        self._model = model
        self._plan = plan
        self._device = mesh.device
        self._group = mesh.group(PP)
        self._host = mesh.host_group(PP)
        self._run: set[str] = set()
        self._with_extra_state = with_extra_state(model)
        self._unshared: dict[nn.Module, str] = {}
        """The modules whose state the latest `share` couldn't bring to all stages, each with the reason."""

    def have_run(self, parts: set[str]) -> None:
        self._run |= parts

    def has_state(self) -> bool:
        return bool(self._with_extra_state or persistent_buffers(self._model))

    def share(self) -> None:
        """Broadcast each buffer and extra state from the stage that keeps it up to date. Collective."""
        buffers = persistent_buffers(self._model)
        origins = {name: origin_in_memory(buffer) for name, buffer in buffers.items() if buffer is not None}
        own = _StageState(self._run, schema_of(buffers), {name: origin for name, origin in origins.items() if origin})
        stages = self._host.combine({self._group.rank: own}, dict.__or__, TAG)
        owners = self._owners(stages)
        remote = {name: origin for state in stages.values() for name, origin in state.remote.items()}
        self._unshared = {self._module_of(name): str(remote_value_error(name, remote[name])) for name in remote}
        for stage in range(self._group.size):
            listed = stages.get(stage, own).schema  # A simulated rank hears from no other.
            owned = {name: listed[name] for name in listed if owners[self._module_of(name)] == stage}
            shared = {name: owned[name] for name in owned if name not in remote}
            broadcast_buffers(self._model, shared, self._group, self._device, stage)
        if self._with_extra_state:
            self._share_extra_state(owners)

    def check_shared(self, module: nn.Module) -> None:
        """Raise if this rank may lack the present state of a module inside `module`."""
        for inner in module.modules() if self._unshared else ():
            if inner in self._unshared:
                raise GradloomError(self._unshared[inner])

    def _module_of(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _owners(self, stages: dict[int, _StageState]) -> dict[nn.Module, int]:
        """The modules around the blocks belong to the last chunk's stage, which alone runs their forward to its end."""
        schedule = self._plan.schedule
        owners: dict[nn.Module, int] = defaultdict(lambda: schedule.stage_of(schedule.chunks - 1))
        for part in self._plan.parts:
            running = (stage for stage, state in stages.items() if part.name in state.has_run)
            owner = min(running, default=schedule.stage_of(part.chunks[0]))
            owners.update(dict.fromkeys(part.module.modules(), owner))
        return owners

    def _share_extra_state(self, owners: dict[nn.Module, int]) -> None:
        modules = self._with_extra_state
        mine = {name: _serialised(module) for name, module in modules.items() if owners[module] == self._group.rank}
        for name, state in self._host.combine(mine, dict.__or__, "the modules' extra state").items():
            if isinstance(state, str):
                self._unshared[modules[name]] = f"Under pp, {name} must be copied to the other stages, but {state}."
            elif name not in mine:
                loaded = torch.load(io.BytesIO(state), map_location=self._on_own_device, weights_only=False)
                modules[name].set_extra_state(loaded)

    def _on_own_device(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=self._device)


def _serialised(module: nn.Module) -> bytes | str:
    """Return a module's extra state, or the reason why it can't be sent. That stops saving, but not training."""
    if type(module).set_extra_state is nn.Module.set_extra_state:
        return f"{type(module).__name__} has no set_extra_state. Define that"
    file = io.BytesIO()
    try:
        torch.save(module.get_extra_state(), file)
    except Exception as error:
        return f"saving it failed with {error!r}"
    return file.getvalue()

"""State that is on several stages: the gradients of tied parameters, and the buffers."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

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


class StageBuffers:
    """Every stage has all buffers, and only one that runs a module keeps them up to date."""

    def __init__(self, model: nn.Module, plan: PipelinePlan, mesh: Mesh) -> None:
        self._model = model
        self._plan = plan
        self._group = mesh.group(PP)
        self._host = mesh.host_group(PP)
        self._run: set[str] = set()

    def have_run(self, parts: set[str]) -> None:
        self._run |= parts

    @torch.no_grad()
    def share(self, buffers: dict[str, Tensor], with_extra_state: dict[str, nn.Module]) -> None:
        """Broadcast each buffer from the stage that keeps it up to date. Collective.

        For the modules around the blocks that is the last chunk's stage, which alone runs their forward to its end.
        """
        schedule = self._plan.schedule
        rank = self._group.rank
        running = self._host.combine(dict.fromkeys(self._run, rank), lambda a, b: b | a, "the modules' buffers")
        remote = ((name, origin) for name, buffer in buffers.items() if (origin := origin_in_memory(buffer)))
        if first_remote := self._host.combine(next(remote, None), lambda a, b: a or b, "the modules' buffers"):
            raise remote_value_error(*first_remote)
        owners: dict[nn.Module, int] = defaultdict(lambda: schedule.stage_of(schedule.chunks - 1))
        for part in self._plan.parts:
            owner = running.get(part.name, schedule.stage_of(part.chunks[0]))
            owners.update(dict.fromkeys(part.module.modules(), owner))
        for name, buffer in buffers.items():
            value = buffer.contiguous()
            owner = owners[self._model.get_submodule(name.rpartition(".")[0])]
            self._group.broadcast(value.view(-1).view(torch.uint8), name, owner).wait()
            if value is not buffer:
                buffer.copy_(value)
        if with_extra_state:
            mine = {
                name: module.get_extra_state() for name, module in with_extra_state.items() if owners[module] == rank
            }
            for name, state in self._host.combine(mine, dict.__or__, "the modules' extra state").items():
                if name not in mine:
                    with_extra_state[name].set_extra_state(state)

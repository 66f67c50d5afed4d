"""Calling a pipelined model directly, without gradients: each module runs on its stage, and all get its result."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.comm.same_data import SameData
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.remote import first_remote_origin, remote_value_error
from gradloom.core.transformers_compat import collected_outputs
from gradloom.model.layers import is_cache
from gradloom.model.using import in_loss
from gradloom.pipeline import escapes, placeholders, randomness
from gradloom.pipeline.handover import Failure
from gradloom.pipeline.placeholders import Arguments, TensorPlaceholder
from gradloom.pipeline.schedules import PipelineSchedule
from gradloom.pipeline.stages import PP, ModelPart


class _Reply(NamedTuple):
    """What the stage that has run a module tells the others."""

    structure: Any
    """The result and the outputs that transformers has collected in the call, with placeholders."""
    shardings: list[Any]
    random_state: list[Any]
    """With this, all stages go on to sample the same tokens."""


class Lockstep:
    def __init__(self, mesh: Mesh, schedule: PipelineSchedule, inner_axis: AxisRuntime, same_data: SameData) -> None:
        self._group = mesh.group(PP)
        self._host = mesh.host_group(PP)
        self._device = mesh.device
        self._schedule = schedule
        self._inner_axis = inner_axis
        self._same_data = same_data
        self._cache_users: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()

    def call(
        self, part: ModelPart, name: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """This runs on all stages, in place of a module's call."""
        arguments = placeholders.by_key(args, kwargs)
        self._check(part, name, arguments)
        owner = self._schedule.stage_of(part.chunks[0])
        if self._group.rank == owner:
            return self._run_and_broadcast(name, partial(run, *args, **kwargs), arguments)
        return self._receive(name, arguments, owner)

    def _run_and_broadcast(self, name: str, compute: Callable[[], Any], arguments: Arguments) -> Any:
        collected = collected_outputs()
        lengths = {key: len(values) for key, values in collected.items()}
        try:
            additions = placeholders.Additions(arguments)
            result = escapes.call_without_changing(name, partial(additions.taken_from, compute), arguments)
            additions.put_back(additions.entries)
            added = {key: values[lengths[key] :] for key, values in collected.items()}
            structure, tensors = placeholders.flatten((result, added, additions.entries), arguments, returned_by=name)
            if origin := first_remote_origin(tensors):
                raise remote_value_error(name, origin)
            shardings = [self._inner_axis.sharding_of(tensor) for tensor in tensors]
        except RankError:
            raise
        except Exception as error:
            self._share(Failure.of(error, self._group.rank), name)
            raise
        self._share(_Reply(structure, shardings, randomness.random_state(self._device)), name)
        for tensor in tensors:
            sent = tensor.detach().to(self._device).contiguous()
            self._group.broadcast(sent, f"the result of {name}", self._group.rank).wait()
        return result

    def _receive(self, name: str, arguments: Arguments, owner: int) -> Any:
        reply = self._share(None, name)
        if isinstance(reply, Failure):
            raise reply.error()

        def receive(placeholder: TensorPlaceholder) -> Tensor:
            tensor = torch.empty(placeholder.shape, dtype=placeholder.dtype, device=self._device)
            self._group.broadcast(tensor, f"the result of {name}", owner).wait()
            self._inner_axis.on_receive(tensor, reply.shardings[placeholder.index])
            return tensor

        result, added, entries = placeholders.unflatten(reply.structure, arguments, receive)
        placeholders.Additions(arguments).put_back(entries)
        randomness.set_random_state(self._device, reply.random_state)
        for key, values in collected_outputs().items():
            values += added[key]
        return result

    def _share(self, reply: _Reply | Failure | None, name: str) -> Any:
        """Return the one reply that isn't None. Collective."""
        return self._host.combine(reply, lambda a, b: a or b, f"the call of {name}")

    def _check(self, part: ModelPart, name: str, arguments: Arguments) -> None:
        if torch.is_grad_enabled():
            raise GradloomError(
                f"{name} was called with gradients, outside of engine.forward_backward. Under pp the engine chooses "
                "the order of forwards and backwards, so pass it a loss function. To only run the model, use "
                "torch.no_grad()."
            )
        if in_loss.get():
            raise GradloomError(
                f"{name} is of a pipelined model, and is called in another engine's loss function. Give this one pp=1."
            )
        if origin := first_remote_origin(arguments):
            raise remote_value_error(name, origin)
        # Only the module's own stage reads them, so the others would never learn that theirs differ.
        tokens = [value for value in arguments.values() if isinstance(value, Tensor) and not value.is_floating_point()]
        if tokens and not part.is_block:
            self._same_data.check(f"the input of {name}", tokens, None)
        for cache in filter(is_cache, arguments.values()):
            if name in (seen := self._cache_users.setdefault(cache, set())):
                raise GradloomError("Under pp, no stage has the whole key-value cache. Pass use_cache=False.")
            seen.add(name)

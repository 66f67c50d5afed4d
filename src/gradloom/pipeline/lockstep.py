"""Calling a pipelined model directly, without gradients: each module runs on its stage, and all get its result."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.comm.same_data import SameData
from gradloom.core.absent import first_absent, needed
from gradloom.core.errors import GradloomError, RankError
from gradloom.model.layers import is_cache
from gradloom.model.using import in_loss
from gradloom.pipeline import escapes, forms, randomness
from gradloom.pipeline.failures import Failure
from gradloom.pipeline.forms import Form, Splits
from gradloom.pipeline.schedules import Schedule
from gradloom.pipeline.stages import PP, Part


class Lockstep:
    def __init__(self, mesh: Mesh, schedule: Schedule, splits: Splits | None, same_data: SameData) -> None:
        self._group, self._host, self._device = mesh.group(PP), mesh.host_group(PP), mesh.device
        self._schedule, self._splits, self._same_data = schedule, splits, same_data
        self._caches: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()

    def call(
        self, part: Part, name: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = forms.arguments(args, kwargs)
        self._check(part, name, given)
        owner, lists = self._schedule.stage_of(part.chunks[0]), forms.collected()
        lengths = {key: len(values) for key, values in lists.items()}
        header: Any = None
        tensors: list[Tensor] = []
        result = failure = None
        if self._group.rank == owner:
            try:
                result = escapes.call_without_changing(name, partial(run, *args, **kwargs), given)
                added = {key: values[lengths[key] :] for key, values in lists.items()}
                skeleton, tensors = forms.take_apart((result, added), given, returned_by=name)
                if origin := first_absent(tensors):
                    raise needed(name, origin)
                splits = [self._splits and self._splits.split_of(tensor) for tensor in tensors]
                # With the random state, all stages sample the same tokens.
                header = skeleton, splits, randomness.random_state(self._device)
            except RankError:
                raise
            except Exception as error:
                failure, header = error, Failure.of(error, owner)
        header = self._host.combine(header, lambda a, b: a or b, f"the call of {name}")
        if isinstance(header, Failure):
            raise failure or header.error()
        skeleton, splits, state = header

        def share(form: Form) -> Tensor:
            empty = partial(torch.empty, form.shape, dtype=form.dtype, device=self._device)
            tensor = tensors[form.place].detach().to(self._device).contiguous() if tensors else empty()
            self._group.broadcast(tensor, f"the result of {name}", owner).wait()
            if self._splits is not None and not tensors:
                self._splits.arrived(tensor, splits[form.place])
            return tensor

        shared, added = forms.put_together(skeleton, given, share)
        if self._group.rank == owner:
            return result
        randomness.set_random_state(self._device, state)
        for key, values in lists.items():
            values += added[key]
        return shared

    def _check(self, part: Part, name: str, given: dict[int | str, Any]) -> None:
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
        if origin := first_absent(given):
            raise needed(name, origin)
        # Only the module's own stage reads them, so the others would never learn that theirs differ.
        tokens = [value for value in given.values() if isinstance(value, Tensor) and not value.is_floating_point()]
        if tokens and not part.is_block:
            self._same_data.check(f"the input of {name}", tokens, None)
        for cache in filter(is_cache, given.values()):
            if name in (seen := self._caches.setdefault(cache, set())):
                raise GradloomError("Under pp, no stage has the whole key-value cache. Pass use_cache=False.")
            seen.add(name)

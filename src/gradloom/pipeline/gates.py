"""Intercepting the calls of the modules that have a place in the pipeline, ahead of their hooks and uncompiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.remote import first_remote_origin
from gradloom.model.layers import is_callable
from gradloom.model.patches import Patches
from gradloom.pipeline.chunk import ChunkForward
from gradloom.pipeline.lockstep import Lockstep
from gradloom.pipeline.stages import ModelPart, PipelinePlan


class Gates:
    """Hands those calls to the running chunk, or outside of the engine's calls to `lockstep`."""

    def __init__(self, plan: PipelinePlan, lockstep: Lockstep, patches: Patches) -> None:
        self._lockstep = lockstep
        self._chunk: ChunkForward | None = None
        self._inside = False
        parts: dict[nn.Module, tuple[str, ModelPart]] = {}
        for part in plan.parts:
            for name, module in _outermost_callables(part.name, part.module):
                if module in parts:  # One module under two names.
                    name, other = parts[module]
                    parts[module] = name, other.joined(part)
                else:
                    parts[module] = name, part
        for module, (name, part) in parts.items():
            gate = partial(self._call, part, name, compiler_compat.call_with_hooks(module))
            patches.set(module, compiler_compat.call_attribute(module), compiler_compat.never_compiled(gate))

    @contextmanager
    def running(self, chunk: ChunkForward) -> Iterator[None]:
        self._chunk = chunk
        try:
            yield
        finally:
            self._chunk = None

    def _call(self, part: ModelPart, name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return run(*args, **kwargs)
        if torch_compat.graph_task_id() != -1:  # Backward is recomputing it.
            if first_remote_origin(list(part.module.parameters())):
                raise GradloomError(
                    f"{name} is recomputed along with modules of another stage. Under pp, checkpoint each block by "
                    "itself, or use recompute=True."
                )
            return run(*args, **kwargs)
        self._inside = True
        try:
            return (self._chunk or self._lockstep).call(part, name, run, args, kwargs)
        finally:
            self._inside = False


def _outermost_callables(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if is_callable(module):
        yield name, module
    else:
        for inner, child in module.named_children():
            yield from _outermost_callables(f"{name}.{inner}", child)

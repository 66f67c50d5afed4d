"""What lets a loop that was written for DDP drive an engine: `loss.backward()`, and an optimizer of its own making.

Each `backward()` is looked at before it starts. Every engine whose parameters it reaches runs it as a pass of a plain
step: the last, unless the call is inside `no_sync`. An optimizer is adopted at its first `step()`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from itertools import count
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_records import record_of
from gradloom.core.param_state import ParamState
from gradloom.core.trees import autograd_nodes
from gradloom.engine import ddp
from gradloom.engine.step import Step
from gradloom.model.patches import ours
from gradloom.model.using import in_loss
from gradloom.optim.grad_view import Phase
from gradloom.optim.optimizer import ShardedOptimizer, before_step
from gradloom.optim.state_dicts import keeping_full_precision

# torch has these hooks only for the whole process. They leave alone whatever belongs to no open engine.
_open_loops: "WeakValueDictionary[int, PlainLoop]" = WeakValueDictionary()
_running_calls: "list[_BackwardCall]" = []
_loop_numbers = count()


class PlainLoop:
    """One engine's part in plain loops. `around_pass(last)` surrounds each of its passes."""

    def __init__(
        self,
        step: Step,
        params: Sequence[Tensor],
        around_pass: Callable[[bool], AbstractContextManager[object]],
        adopt: Callable[[torch.optim.Optimizer], ShardedOptimizer],
    ) -> None:
        self.step = step
        self.entry_of = {id(entry.param): entry for entry in step.layout.entries}
        self.around_pass = around_pass
        self.adopt = adopt
        self.number = next(_loop_numbers)
        """Engines join a backward in this order, which is the same on all ranks."""
        self.syncs = True
        if params:
            _install_hooks()
            _open_loops[self.number] = self
        for param in params:
            record_of(param).plain_loop = self

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = self.syncs
        self.syncs = False
        try:
            yield
        finally:
            self.syncs = before

    def close(self) -> None:
        _open_loops.pop(self.number, None)

    def owns(self, optimizer: torch.optim.Optimizer) -> bool:
        return _loop_of(optimizer) is self


@cache
def _install_hooks() -> None:
    torch_compat.around_backward(_around_backward)
    register_optimizer_step_pre_hook(ours(_before_optimizer_step))
    load = keeping_full_precision(torch.optim.Optimizer.load_state_dict, _entry_to_adopt)
    torch.optim.Optimizer.load_state_dict = load  # type: ignore[method-assign]
    ddp.install()


def _entry_to_adopt(optimizer: torch.optim.Optimizer, param: Tensor) -> ParamState | None:
    loop = None if isinstance(optimizer, ShardedOptimizer) else record_of(param).plain_loop
    return loop.entry_of[id(param)] if loop is not None and loop.number in _open_loops else None


def _loop_of(optimizer: torch.optim.Optimizer) -> PlainLoop | None:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return next(filter(None, (record_of(param).plain_loop for param in params)), None)


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _open_loops and not isinstance(optimizer, ShardedOptimizer) and (loop := _loop_of(optimizer)):
        # An optimizer that steps inside another's update is a part of that one.
        is_inner = any(masters.is_lent for masters in loop.step.masters())
        if not is_inner:
            loop.adopt(optimizer)
    if isinstance(optimizer, ShardedOptimizer):
        before_step(optimizer)


class _BackwardCall:
    """One `backward()` of the user's. Reentrant checkpointing makes more calls inside it, which may reach more engines.

    All engines' passes end, with `passes`, before any step closes. What is in `outer` ends after that.
    """

    def __init__(self, roots: Sequence[Tensor], outer: ExitStack, passes: ExitStack) -> None:
        self._roots = roots
        self._outer = outer
        self._passes = passes
        self.steps_to_close: list[Step] = []

    def join(self, loops: Iterable[PlainLoop], nested: bool, selective: bool) -> None:
        for loop in sorted(loops, key=attrgetter("number")):
            last = loop.syncs
            self._outer.enter_context(loop.around_pass(last))
            for axis in loop.step.axes:
                for root in self._roots:
                    axis.before_backward(root)
            roots = () if nested else self._roots
            self._passes.enter_context(loop.step.backward_pass(roots, last=last, selective=selective))
            if last:
                self.steps_to_close.append(loop.step)


@contextmanager
def _around_backward(roots: Sequence[Any], inputs: Sequence[Any], create_graph: bool) -> Iterator[None]:
    loops = list(_open_loops.values())
    running = [loop for loop in loops if loop.step.phase is Phase.BACKWARD]
    # Inside a loss function or an engine's own backward, the ledger refuses whatever reaches another engine.
    inside_engine = in_loss.get() or not all(loop.step.plain for loop in running)
    if not loops or inside_engine or not all(isinstance(root, Tensor) for root in roots):
        yield
        return
    reached = _reached(inputs or roots, set(loops).difference(running), walk_graph=not inputs)
    if reached and create_graph:
        raise GradloomError("The engine's gradients have no graph. For create_graph=True, use torch.autograd.grad.")
    if _running_calls and torch_compat.graph_task_id() != -1:
        _running_calls[-1].join(reached, nested=True, selective=False)
        yield
        return
    with ExitStack() as outer:
        with ExitStack() as passes:
            call = _BackwardCall(roots, outer, passes)
            _running_calls.append(call)
            passes.callback(_running_calls.remove, call)
            call.join(reached, nested=False, selective=bool(inputs))
            yield
        for step in call.steps_to_close:
            step.close()


def _reached(tensors: Sequence[Any], candidates: set[PlainLoop], walk_graph: bool) -> set[PlainLoop]:
    """Returns the candidates that have a parameter among `tensors`, or with `walk_graph` in their autograd graph.

    The walk is breadth first, and stops when it has found all. With one engine, that is a few nodes from the loss.
    """
    reached = {record_of(tensor).plain_loop for tensor in tensors} & candidates
    if walk_graph:
        for node in autograd_nodes(tensors):
            if len(reached) == len(candidates):
                break
            loop = record_of(getattr(node, "variable", None)).plain_loop
            if loop in candidates:
                reached.add(loop)
    return reached

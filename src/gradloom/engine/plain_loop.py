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
from gradloom.core.trees import autograd_nodes
from gradloom.engine.step import Phase, Step
from gradloom.model.patches import ours
from gradloom.model.using import in_loss
from gradloom.optim.adoption import AdoptedOptimizer
from gradloom.optim.optimizer import ShardedOptimizer, updater_of

# torch has these two hooks only for the whole process. They leave alone whatever belongs to no open engine.
_by_param: "WeakValueDictionary[int, PlainLoop]" = WeakValueDictionary()
_open: "WeakValueDictionary[int, PlainLoop]" = WeakValueDictionary()
_calls: "list[_Backward]" = []
_numbers = count()


class PlainLoop:
    """One engine's side. `around_pass(last)` is a context around each of its passes."""

    def __init__(
        self,
        step: Step,
        params: Sequence[Tensor],
        around_pass: Callable[[bool], AbstractContextManager[object]],
        adopt: Callable[[torch.optim.Optimizer], AdoptedOptimizer],
    ) -> None:
        self.step, self.around_pass, self.adopt = step, around_pass, adopt
        self.number, self.syncs = next(_numbers), True
        self._keys = [id(param) for param in params]
        if params:
            _watch()
            _open[self.number] = self
            _by_param.update(dict.fromkeys(self._keys, self))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before

    def close(self) -> None:
        if _open.pop(self.number, None):
            for key in self._keys:
                del _by_param[key]

    def owns(self, optimizer: torch.optim.Optimizer) -> bool:
        return _loop_of(optimizer) is self


@cache
def _watch() -> None:
    torch_compat.around_backward(_backward)
    register_optimizer_step_pre_hook(ours(_before_update))


def _loop_of(optimizer: torch.optim.Optimizer) -> PlainLoop | None:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return next(filter(None, (_by_param.get(id(param)) for param in params)), None)


def _before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _open and not isinstance(optimizer, ShardedOptimizer) and (loop := _loop_of(optimizer)):
        # One that steps inside another's update is a part of that one.
        is_inner = any(updater_of(outer).masters.is_lent for outer in loop.step.optimizers)
        if not is_inner:
            loop.adopt(optimizer)
    if isinstance(optimizer, AdoptedOptimizer):
        optimizer.before_step()


class _Backward:
    """One call of the user's. Reentrant checkpointing makes more calls inside it, which may reach more engines."""

    def __init__(self, roots: Sequence[Tensor], calls: ExitStack, passes: ExitStack) -> None:
        self._roots, self._calls, self._passes = roots, calls, passes
        self.closing: list[Step] = []

    def join(self, loops: Iterable[PlainLoop], nested: bool, selective: bool) -> None:
        for loop in sorted(loops, key=attrgetter("number")):
            step, last = loop.step, loop.syncs
            self._calls.enter_context(loop.around_pass(last))
            for axis in step.axes:
                for root in self._roots:
                    axis.before_backward(root)
            self._passes.enter_context(
                step.backward_pass(() if nested else self._roots, last=last, selective=selective)
            )
            self.closing += [step] * last


@contextmanager
def _backward(roots: Sequence[Any], inputs: Sequence[Any], create_graph: bool) -> Iterator[None]:
    loops = list(_open.values())
    running = [loop for loop in loops if loop.step.phase is Phase.BACKWARD]
    # The ledger refuses what reaches an engine in such a call.
    not_plain = in_loss.get() or not all(loop.step.plain for loop in running)
    if not loops or not_plain or not all(isinstance(root, Tensor) for root in roots):
        yield
        return
    reached = _reached(inputs or roots, set(loops).difference(running), walk=not inputs)
    if reached and create_graph:
        raise GradloomError("The engine's gradients have no graph. For create_graph=True, use torch.autograd.grad.")
    if _calls and torch_compat.graph_task_id() != -1:
        _calls[-1].join(reached, nested=True, selective=False)
        yield
        return
    with ExitStack() as calls:
        with ExitStack() as passes:
            _calls.append(call := _Backward(roots, calls, passes))
            passes.callback(_calls.remove, call)
            call.join(reached, nested=False, selective=bool(inputs))
            yield
        for step in call.closing:
            step.close()


def _reached(tensors: Sequence[Any], wanted: set[PlainLoop], walk: bool) -> set[PlainLoop]:
    """Breadth first, and no further than it must: with one engine, a parameter is a few nodes from the loss."""
    found = {_by_param.get(id(tensor)) for tensor in tensors} & wanted
    for node in autograd_nodes(tensors) if walk else ():
        if len(found) == len(wanted):
            break
        if (loop := _by_param.get(id(getattr(node, "variable", None)))) in wanted:
            found.add(loop)
    return wanted & found

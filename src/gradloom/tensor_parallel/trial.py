"""Tries styles on a small model: threads stand in for ranks, and their gradients must be the unsharded model's."""

import threading
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradloom.comm.group import Group
from gradloom.comm.links import Link
from gradloom.comm.threads import ThreadGroup
from gradloom.core.errors import RankError, first_line
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import Slicing
from gradloom.model.copies import copy_sharing_weights
from gradloom.model.patches import Patches
from gradloom.model.probe_model import ProbeStep
from gradloom.model.sandbox import on_threads
from gradloom.tensor_parallel.build import build_plan
from gradloom.tensor_parallel.collectives import SharedState
from gradloom.tensor_parallel.dropout import RngTracker
from gradloom.tensor_parallel.graph_check import GraphCheck
from gradloom.tensor_parallel.install import Installation
from gradloom.tensor_parallel.overlap import NO_OVERLAP, OverlapSchedule
from gradloom.tensor_parallel.structure import PlanOptions, ShardedLayer
from gradloom.tensor_parallel.styles import Style, Styles


class Trial:
    """Making one runs the unsharded model, and raises whatever that raises."""

    def __init__(self, model: nn.Module, ranks: int, experts_by_token: bool) -> None:
        self.unsharded = ProbeStep(model)
        self._ranks = ranks
        self._experts_by_token = experts_by_token
        self._lock = threading.Lock()
        self._sums: dict[str, Tensor] = {}
        self._wrong: list[str] = []

    def failure(self, styles: Styles, sequence_parallel: bool) -> str | None:
        """Return why these styles are wrong, or None if they are right."""
        options = PlanOptions(self._ranks, sequence_parallel, self._experts_by_token)
        self._sums = {}
        self._wrong = []
        groups = ThreadGroup.connected(self._ranks)
        if errors := on_threads([partial(self._run_rank, group, styles, options) for group in groups]):
            cause = min(errors, key=lambda error: isinstance(error, RankError))
            return f"{type(cause).__name__}: {first_line(cause)}"
        self._wrong += [name for name, total in self._sums.items() if not self.unsharded.has_gradient(name, total)]
        return f"the gradient of {self._wrong[0]} differs" if self._wrong else None

    def _run_rank(self, threads: ThreadGroup, styles: Styles, options: PlanOptions) -> None:
        group = cast(Group, threads)

        def schedule_of(name: str, layers: Sequence[ShardedLayer]) -> OverlapSchedule:
            return OverlapSchedule(name=name, switches=NO_OVERLAP, fast=FastPaths(), link=Link(group))

        def hand_in(param: Tensor) -> None:
            gradient = torch.zeros_like(param) if param.grad is None else param.grad
            self._add(waiting.pop(param), gradient, slicings.get(param))
            param.grad = None  # Otherwise each rank would keep a copy of every replicated gradient.

        with closing(threads):
            model = copy_sharing_weights(self.unsharded.model)
            plan = build_plan(model, styles, options, group.rank)
            if any(plan.styles[name] is not style for name, style in styles.items() if style is Style.MOE):
                raise ValueError("its experts can't be sharded")
            state = SharedState(group, _NoDraws())
            check = GraphCheck(model, plan, state)
            Installation(model, plan, state, schedule_of, Patches())
            slicings: dict[Any, Slicing] = dict(plan.slicings)
            for param in (p for experts in plan.experts if experts.by_token for p in experts.module.parameters()):
                slicings[param] = Slicing.replicated(tuple(param.shape), group.size, partial=True)
            for param, slicing in slicings.items():
                full = param.data
                param.data = full.new_zeros(slicing.local_shape(tuple(full.shape)))
                for local_view, full_view in slicing.views(param.data, full):
                    local_view.copy_(full_view)
            loss = self.unsharded.loss(model)
            check.run(loss, ())
            waiting: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p.requires_grad}
            for trained in waiting:
                trained.register_post_accumulate_grad_hook(hand_in)
            loss.backward()
            for unused in list(waiting):
                hand_in(unused)

    def _add(self, name: str, gradient: Tensor, slicing: Slicing | None) -> None:
        """Add one rank's gradient to the sum. Without a `slicing`, it must be the full gradient by itself."""
        with self._lock:
            if slicing is None:
                if not self.unsharded.has_gradient(name, gradient):
                    self._wrong.append(name)
                return
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(self.unsharded.gradients[name])
            for local_view, full_view in slicing.views(gradient, self._sums[name]):
                full_view.add_(local_view)


class _NoDraws(RngTracker):
    """The model is in evaluation mode, and threads have no generators of their own."""

    def __init__(self) -> None:
        self.switching = None
        self.own = False

    def use(self, own: bool) -> None:
        pass

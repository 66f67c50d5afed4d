"""A whole-matrix update of sharded weights.

Momentum is elementwise, so it stays on the shards. Each matrix's direction goes to one owner, which transforms it and
sends every rank its part back. That happens in rounds of bounded size: while one is transformed, the next one's
directions and the last one's results travel.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, optim

from gradloom.comm.mesh import Mesh
from gradloom.comm.redistribute import Parts, start_redistribute
from gradloom.comm.transport import Finish
from gradloom.core.boxes import Box
from gradloom.core.param_state import ParamState
from gradloom.kernels.adamw import take_edits
from gradloom.optim.gradient import Gradient
from gradloom.optim.matrices import owners
from gradloom.optim.matrices.owners import Holding, Matrices, Task
from gradloom.optim.matrices.rule import (
    Group,
    MuonRule,
    Rule,
    check_group,
    first_scale,
    part_shapes,
    step_along,
    transform_parts,
)
from gradloom.optim.offload import Windows

_Boxes = dict[int, dict[str, list[Box]]]


@dataclass
class _Round:
    """What this rank has to do with one."""

    tasks: list[Task] = field(default_factory=list)
    """Those that it owns, or holds a part of."""
    wholes: _Boxes = field(default_factory=lambda: defaultdict(dict))
    sources: _Boxes = field(default_factory=lambda: defaultdict(dict))
    targets: _Boxes = field(default_factory=lambda: defaultdict(dict))
    first: list[str] = field(default_factory=list)
    """The parameters whose directions are needed from here on."""
    last: list[str] = field(default_factory=list)
    """Those whose results are then complete."""


class MatrixUpdate:
    """One optimizer's. Collective."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._holders: dict[str, dict[int, Holding]] = {}
        self._planned_for: object = None
        self._rounds: list[_Round] = []

    def run(
        self, rule: Rule, optimizer: optim.Optimizer, gradient: Gradient, active: Mapping[Tensor, ParamState]
    ) -> None:
        """Only Muon's may be called for a step that is skipped, which it finds out on the device."""
        skip = gradient.skipped if isinstance(rule, MuonRule) else None
        params: dict[str, tuple[Tensor, ParamState, Group]] = {}
        for given in optimizer.param_groups:
            group = given if skip is None else _idle_if(skip, given)
            params |= {active[key].spec.name: (key, active[key], group) for key in given["params"] if key in active}
        self._plan(params)
        gradient.apply_scale()
        step = _Step(self._mesh, rule, params, Windows(self._mesh.host_link, optimizer.state), skip)
        rounds, travelling = self._rounds, dict[int, Finish]()
        with torch.no_grad(), torch.autocast(self._mesh.device.type, enabled=False):
            for at in range(len(rounds) + 2):
                if at < len(rounds):
                    travelling[at] = step.send(rounds[at], at)
                if 0 <= at - 1 < len(rounds):
                    travelling.pop(at - 1)()
                    travelling[at - 1] = step.transform(rounds[at - 1], at - 1)
                if at >= 2:
                    travelling.pop(at - 2)()
                    step.apply(rounds[at - 2])

    def _plan(self, params: Mapping[str, tuple[Tensor, ParamState, Group]]) -> None:
        for name, (_, entry, group) in params.items():
            check_group(group, name, entry.spec.shape)
        parts = {name: part_shapes(entry.spec.shape, group) for name, (_, entry, group) in params.items()}
        if parts == self._planned_for:
            return
        if new := {name: entry for name, (_, entry, _) in params.items() if name not in self._holders}:
            self._learn_holders(new)
        found = [Matrices(name, params[name][1].spec.shape, parts[name], self._holders[name]) for name in params]
        planned = owners.plan(found, self._mesh.size)
        self._planned_for, self._rounds = parts, [self._own_part(tasks) for tasks in planned]
        spans: dict[str, list[int]] = defaultdict(list)
        for at, tasks in enumerate(planned):
            for task in tasks:
                spans[task.of.name].append(at)
        for name, found_in in spans.items():
            self._rounds[found_in[0]].first.append(name)
            self._rounds[found_in[-1]].last.append(name)

    def _learn_holders(self, entries: Mapping[str, ParamState]) -> None:
        mine = {
            name: Holding(*([piece.box for piece in of(entry.grad)] for of in (entry.spec.pieces, entry.spec.owned)))
            for name, entry in entries.items()
        }
        everyone = self._mesh.host.all_gather_object({n: h for n, h in mine.items() if h.held}, "the matrices' boxes")
        self._holders |= {name: {} for name in entries}
        for rank, holdings in enumerate(everyone):
            for name, holding in holdings.items():
                self._holders[name][rank] = holding

    def _own_part(self, tasks: list[Task]) -> _Round:
        found, me = _Round(), self._mesh.rank
        for task in tasks:
            if task.owner == me or me in task.of.holders:
                found.tasks.append(task)
                found.wholes[task.owner][task.name] = [task.box]
                for boxes, by_rank in ((found.sources, task.sources()), (found.targets, task.targets())):
                    for rank in by_rank.keys() if task.owner == me else by_rank.keys() & {me}:
                        boxes[rank][task.name] = by_rank[rank]
        return found


def _idle_if(skip: Tensor, group: Group) -> Group:
    """Settings under which, if `skip` is true, a gradient of zeros changes nothing."""
    go = skip.logical_not().double()
    lr = group["lr"].reshape(()) if isinstance(group["lr"], Tensor) else group["lr"]
    return group | {"lr": go * lr, "momentum": 1 - go * (1 - group["momentum"])}


class _Step:
    def __init__(
        self,
        mesh: Mesh,
        rule: Rule,
        params: Mapping[str, tuple[Tensor, ParamState, Group]],
        windows: Windows,
        skip: Tensor | None,
    ) -> None:
        self._mesh, self._rule, self._params, self._windows, self._skip = mesh, rule, params, windows, skip
        self._shards: dict[str, Tensor] = {}
        """Each parameter's direction, which its result then replaces."""
        self._stacks: dict[int, list[tuple[Tensor, Group]]] = {}
        self._wholes: dict[int, Parts] = {}

    def _active(self, names: list[str]) -> dict[Tensor, ParamState]:
        return {self._params[name][0]: self._params[name][1] for name in names}

    def send(self, round_: _Round, at: int) -> Finish:
        for windows in self._windows.batches(self._active(round_.first), masters=False):
            for window in windows:
                name, grad = window.entry.spec.name, window.entry.grad
                _, entry, group = self._params[name]
                grad = grad if self._skip is None else grad.masked_fill(self._skip, 0)
                shaped = grad if entry.offloaded else grad.view(window.key.shape)
                direction = self._rule.direction(shaped, window.state, group).reshape(-1)
                if name not in self._shards:
                    self._shards[name] = direction.new_empty(entry.grad.shape)
                self._shards[name][window.span] = direction
        self._make_room(round_, at)
        sources = self._pieces(round_, round_.sources)
        return self._move(sources, round_.sources, self._wholes[at], round_.wholes, f"the directions of round {at}")

    def _make_room(self, round_: _Round, at: int) -> None:
        """Matrices that are alike lie in one stack, for batched GEMMs."""
        alike = defaultdict(list)
        for task in round_.tasks:
            if task.owner == self._mesh.rank:
                name = task.of.name
                alike[id(self._params[name][2]), task.box.size[-2:], self._shards[name].dtype].append(task)
        wholes: dict[str, list[tuple[Box, Tensor]]] = {task.name: [] for task in round_.tasks}
        self._stacks[at], self._wholes[at] = [], wholes
        for (_, shape, dtype), tasks in alike.items():
            sizes = [task.box.numel for task in tasks]
            flat = torch.empty(sum(sizes), dtype=dtype, device=self._mesh.device)
            self._stacks[at].append((flat.view(-1, *shape), self._params[tasks[0].of.name][2]))
            for task, part in zip(tasks, flat.split(sizes), strict=True):
                wholes[task.name].append((task.box, part.view(task.box.size)))

    def _pieces(self, round_: _Round, boxes: _Boxes) -> Parts:
        found, mine = {}, boxes.get(self._mesh.rank, {})
        for task in round_.tasks:
            name, wanted = task.of.name, mine.get(task.name, ())
            pieces = self._params[name][1].spec.pieces(self._shards[name]) if wanted else ()
            shared = ((piece, piece.box.overlap(task.box)) for piece in pieces)
            views = {box: piece.tensor[box.within(piece.box)] for piece, box in shared if box.numel}
            found[task.name] = [(box, views[box]) for box in wanted]
        return found

    def _move(self, sources: Parts, held: _Boxes, targets: Parts, wanted: _Boxes, tag: str) -> Finish:
        return start_redistribute(self._mesh.world, sources, held, targets, wanted, self._mesh.device, tag)

    def transform(self, round_: _Round, at: int) -> Finish:
        for stack, group in self._stacks.pop(at):
            transform_parts(self._rule, stack, group)
        targets = self._pieces(round_, round_.targets)
        return self._move(self._wholes.pop(at), round_.wholes, targets, round_.targets, f"the updates of round {at}")

    def apply(self, round_: _Round) -> None:
        for name in round_.last:
            self._shards[name] = _without_padding(self._params[name][1], self._shards[name])
        for windows in self._windows.batches(self._active(round_.last), states=False):
            for window in windows:
                name, master, weight = window.entry.spec.name, window.entry.master, window.entry.weight
                _, entry, group = self._params[name]
                if weight.dtype != master.dtype:
                    take_edits(master, weight)
                scale = first_scale(self._rule, entry.spec.shape, group)
                step_along(master, self._shards[name][window.span], scale, group)
                if weight.dtype != master.dtype:
                    weight.copy_(master)
        for name in round_.last:
            del self._shards[name]


def _without_padding(entry: ParamState, update: Tensor) -> Tensor:
    """Tensor parallelism's padding is in no matrix, and must stay zero."""
    pieces = entry.spec.pieces(update) if entry.spec.is_cut else None
    if pieces is None or sum(piece.box.numel for piece in pieces) == len(update):
        return update
    clean = torch.zeros_like(update)
    for target, piece in zip(entry.spec.pieces(clean), pieces, strict=True):
        target.tensor.copy_(piece.tensor)
    return clean

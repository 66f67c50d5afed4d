"""An update that needs full matrices, such as Muon's, on sharded weights.

Momentum is elementwise, so it stays on the shards. Each matrix's direction goes to one owner, which transforms it and
sends every rank its part back. That happens in rounds of bounded size: while one is transformed, the next one's
directions and the last one's results travel.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, optim

from gradloom.comm.mesh import Mesh
from gradloom.comm.redistribute import Parts, start_redistribute
from gradloom.comm.transport import Finish
from gradloom.core.boxes import Box
from gradloom.core.param_state import ParamState
from gradloom.kernels.adamw import copy_edits_to_master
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


class _MatrixParam(NamedTuple):
    key: Tensor
    """The tensor in the optimizer's group."""
    entry: ParamState
    group: Group
    """The settings of its parameter group."""


@dataclass
class _Round:
    """This rank's part in one round. The boxes are given by rank, and then by the name of their task."""

    tasks: list[Task] = field(default_factory=list)
    """The tasks that this rank owns, or holds a shard of."""
    matrices: _Boxes = field(default_factory=lambda: defaultdict(dict))
    """The full matrices, on their owners."""
    sources: _Boxes = field(default_factory=lambda: defaultdict(dict))
    """The shards from which directions are sent."""
    targets: _Boxes = field(default_factory=lambda: defaultdict(dict))
    """The shards to which results are sent, which includes every replica."""
    first: list[str] = field(default_factory=list)
    """The parameters whose directions are needed from this round on."""
    last: list[str] = field(default_factory=list)
    """The parameters whose results are complete after this round."""


class MatrixUpdate:
    """Plans and runs the updates of one optimizer. Collective."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._holders: dict[str, dict[int, Holding]] = {}
        self._planned_for: object = None
        self._rounds: list[_Round] = []

    def run(
        self, rule: Rule, optimizer: optim.Optimizer, gradient: Gradient, active: Mapping[Tensor, ParamState]
    ) -> None:
        """Updates the `active` parameters, which are given by their tensors in the optimizer's groups.

        Only with Muon's rule may this be called for a step that is skipped, which it finds out on the device.
        """
        skip = gradient.skipped if isinstance(rule, MuonRule) else None
        params: dict[str, _MatrixParam] = {}
        for group in optimizer.param_groups:
            settings = group if skip is None else _idle_if(skip, group)
            params |= {
                active[key].spec.name: _MatrixParam(key, active[key], settings)
                for key in group["params"]
                if key in active
            }
        self._plan(params)
        gradient.apply_scale()
        update = _Update(self._mesh, rule, params, Windows(self._mesh.host_link, optimizer.state), skip)
        rounds = self._rounds
        in_flight: dict[int, Finish] = {}
        # A software pipeline of three phases. Each tick works on three rounds, so transfers hide behind the GEMMs.
        with torch.no_grad(), torch.autocast(self._mesh.device.type, enabled=False):
            for tick in range(len(rounds) + 2):
                # 1. Compute the newest round's directions on the shards, and start to send them to their owners.
                if tick < len(rounds):
                    in_flight[tick] = update.send(rounds[tick], tick)
                # 2. Transform the full matrices of the round before, and start to send the results back.
                if 0 <= tick - 1 < len(rounds):
                    in_flight.pop(tick - 1)()
                    in_flight[tick - 1] = update.transform(rounds[tick - 1], tick - 1)
                # 3. Apply the results of the round before that to the masters.
                if tick >= 2:
                    in_flight.pop(tick - 2)()
                    update.apply(rounds[tick - 2])

    def _plan(self, params: Mapping[str, _MatrixParam]) -> None:
        """Gives each matrix an owner and a round, unless the matrices are those of the last plan."""
        for name, (_, entry, group) in params.items():
            check_group(group, name, entry.spec.shape)
        parts = {name: part_shapes(entry.spec.shape, group) for name, (_, entry, group) in params.items()}
        if parts == self._planned_for:
            return
        if new := {name: entry for name, (_, entry, _) in params.items() if name not in self._holders}:
            self._learn_holders(new)
        stacks = [Matrices(name, params[name].entry.spec.shape, parts[name], self._holders[name]) for name in params]
        planned = owners.plan(stacks, self._mesh.size)
        self._planned_for = parts
        self._rounds = [self._own_part(tasks) for tasks in planned]
        spans: dict[str, list[int]] = defaultdict(list)
        for index, tasks in enumerate(planned):
            for task in tasks:
                spans[task.of.name].append(index)
        for name, indices in spans.items():
            self._rounds[indices[0]].first.append(name)
            self._rounds[indices[-1]].last.append(name)

    def _learn_holders(self, entries: Mapping[str, ParamState]) -> None:
        """Has the ranks tell each other which slices of these parameters they hold."""
        mine = {}
        for name, entry in entries.items():
            held = [piece.box for piece in entry.spec.pieces(entry.grad)]
            if held:
                mine[name] = Holding(held, [piece.box for piece in entry.spec.owned(entry.grad)])
        everyone = self._mesh.host.all_gather_object(mine, "the matrices' boxes")
        self._holders |= {name: {} for name in entries}
        for rank, holdings in enumerate(everyone):
            for name, holding in holdings.items():
                self._holders[name][rank] = holding

    def _own_part(self, tasks: list[Task]) -> _Round:
        """An owner needs every rank's boxes of its matrix. Any other holder needs only its own, and the owner's."""
        round_ = _Round()
        me = self._mesh.rank
        for task in tasks:
            if task.owner == me or me in task.of.holders:
                round_.tasks.append(task)
                round_.matrices[task.owner][task.name] = [task.box]
                for boxes, by_rank in ((round_.sources, task.sources()), (round_.targets, task.targets())):
                    for rank in by_rank.keys() if task.owner == me else by_rank.keys() & {me}:
                        boxes[rank][task.name] = by_rank[rank]
        return round_


def _idle_if(skip: Tensor, group: Group) -> Group:
    """Returns settings under which, if `skip` is true, a gradient of zeros changes nothing."""
    go = skip.logical_not().double()
    lr = group["lr"].reshape(()) if isinstance(group["lr"], Tensor) else group["lr"]
    return group | {"lr": go * lr, "momentum": 1 - go * (1 - group["momentum"])}


class _Update:
    """The buffers of one update, and the three phases of each of its rounds."""

    def __init__(
        self,
        mesh: Mesh,
        rule: Rule,
        params: Mapping[str, _MatrixParam],
        windows: Windows,
        skip: Tensor | None,
    ) -> None:
        self._mesh = mesh
        self._rule = rule
        self._params = params
        self._windows = windows
        self._skip = skip
        self._shards: dict[str, Tensor] = {}
        """Each parameter's direction, which its result then replaces."""
        self._stacks: dict[int, list[tuple[Tensor, Group]]] = {}
        self._matrices: dict[int, Parts] = {}

    def _active(self, names: list[str]) -> dict[Tensor, ParamState]:
        return {self._params[name].key: self._params[name].entry for name in names}

    def send(self, round_: _Round, index: int) -> Finish:
        """Phase 1. Offloaded state comes to the device a window at a time. Any other is one window as it is."""
        for windows in self._windows.batches(self._active(round_.first), masters=False):
            for window in windows:
                name = window.entry.spec.name
                grad = window.entry.grad
                _, entry, group = self._params[name]
                grad = grad if self._skip is None else grad.masked_fill(self._skip, 0)
                shaped = grad if entry.offloaded else grad.view(window.key.shape)
                direction = self._rule.direction(shaped, window.state, group).reshape(-1)
                if name not in self._shards:
                    self._shards[name] = direction.new_empty(entry.grad.shape)
                self._shards[name][window.span] = direction
        self._make_room(round_, index)
        sources = self._pieces(round_, round_.sources)
        return self._move(
            sources, round_.sources, self._matrices[index], round_.matrices, f"the directions of round {index}"
        )

    def _make_room(self, round_: _Round, index: int) -> None:
        """Allocates the full matrices that this rank owns. Those that are alike lie in one stack, for batched GEMMs."""
        alike = defaultdict(list)
        for task in round_.tasks:
            if task.owner == self._mesh.rank:
                name = task.of.name
                alike[id(self._params[name].group), task.box.size[-2:], self._shards[name].dtype].append(task)
        matrices: dict[str, list[tuple[Box, Tensor]]] = {task.name: [] for task in round_.tasks}
        self._stacks[index] = []
        self._matrices[index] = matrices
        for (_, shape, dtype), tasks in alike.items():
            sizes = [task.box.numel for task in tasks]
            flat = torch.empty(sum(sizes), dtype=dtype, device=self._mesh.device)
            self._stacks[index].append((flat.view(-1, *shape), self._params[tasks[0].of.name].group))
            for task, part in zip(tasks, flat.split(sizes), strict=True):
                matrices[task.name].append((task.box, part.view(task.box.size)))

    def _pieces(self, round_: _Round, boxes: _Boxes) -> Parts:
        """Returns views of this rank's `boxes` in the shards of the directions."""
        parts = {}
        mine = boxes.get(self._mesh.rank, {})
        for task in round_.tasks:
            name = task.of.name
            wanted = mine.get(task.name, ())
            pieces = self._params[name].entry.spec.pieces(self._shards[name]) if wanted else ()
            shared = ((piece, piece.box.overlap(task.box)) for piece in pieces)
            views = {box: piece.tensor[box.within(piece.box)] for piece, box in shared if box.numel}
            parts[task.name] = [(box, views[box]) for box in wanted]
        return parts

    def _move(self, sources: Parts, held: _Boxes, targets: Parts, wanted: _Boxes, tag: str) -> Finish:
        return start_redistribute(self._mesh.world, sources, held, targets, wanted, self._mesh.device, tag)

    def transform(self, round_: _Round, index: int) -> Finish:
        for stack, group in self._stacks.pop(index):
            transform_parts(self._rule, stack, group)
        targets = self._pieces(round_, round_.targets)
        return self._move(
            self._matrices.pop(index), round_.matrices, targets, round_.targets, f"the updates of round {index}"
        )

    def apply(self, round_: _Round) -> None:
        for name in round_.last:
            self._shards[name] = _without_padding(self._params[name].entry, self._shards[name])
        for windows in self._windows.batches(self._active(round_.last), states=False):
            for window in windows:
                name = window.entry.spec.name
                master = window.entry.master
                weight = window.entry.weight
                _, entry, group = self._params[name]
                if weight.dtype != master.dtype:
                    copy_edits_to_master(master, weight)
                scale = first_scale(self._rule, entry.spec.shape, group)
                step_along(master, self._shards[name][window.span], scale, group)
                if weight.dtype != master.dtype:
                    weight.copy_(master)
        for name in round_.last:
            del self._shards[name]


def _without_padding(entry: ParamState, update: Tensor) -> Tensor:
    """Tensor parallelism's padding is in no matrix, and must stay zero."""
    pieces = entry.spec.pieces(update) if entry.spec.is_model_parallel else None
    if pieces is None or sum(piece.box.numel for piece in pieces) == len(update):
        return update
    clean = torch.zeros_like(update)
    for target, piece in zip(entry.spec.pieces(clean), pieces, strict=True):
        target.tensor.copy_(piece.tensor)
    return clean

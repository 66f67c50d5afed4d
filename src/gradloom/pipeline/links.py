"""Transfers between neighbouring stages.

Each is a header on the host, and then the tensors that it describes. So shapes may change at any time, and the host
never asks the device. Those from one stage to another arrive in order. Each such route has a group of its two ranks
to itself, since NCCL runs a group's transfers one after another, and a send would hold up a receive behind it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.comm.group import Group, Handle
from gradloom.comm.mesh import Mesh
from gradloom.comm.transport import Finish
from gradloom.pipeline.schedules import Action, PipelineSchedule
from gradloom.pipeline.stages import PP

_KINDS = {"F": "activations", "B": "gradients"}


class _Receive(NamedTuple):
    header: Any
    tensors: list[Tensor]
    handle: Handle | None


def lanes(routes: Sequence[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Give each route a lane, such that no stage has two routes in one. A lane's routes connect at the same time."""
    lane_of: dict[tuple[int, int], int] = {}
    for route in routes:
        taken = {lane for other, lane in lane_of.items() if set(other) & set(route)}
        lane_of[route] = next(lane for lane in count() if lane not in taken)
    return lane_of


class Links:
    """A transfer is known by the action that takes it. Making one is collective."""

    def __init__(self, mesh: Mesh, schedule: PipelineSchedule) -> None:
        self._schedule = schedule
        self._stage = mesh.index(PP)
        self._device = mesh.device
        self._host = mesh.host_group(PP, "links")
        self._groups: dict[tuple[int, int], Group] = {}
        lane_of = lanes(schedule.routes())
        for lane in sorted(set(lane_of.values())):
            routes = [route for route in lane_of if lane_of[route] == lane]
            group = mesh.pair(PP, f"lane {lane}", routes)
            self._groups |= {route: group for route in routes if self._stage in route}
        self._receiving: dict[Action, _Receive] = {}
        self._headers: dict[int, deque[Callable[[str], Any]]] = defaultdict(deque)
        self._sending: dict[Action, list[Finish]] = {}
        # The first transfer connects, and holds the host until the other rank has come.
        for source, target in self._groups:
            hello = Action("F", -1, 0)
            if self._stage == source:
                self._send(target, hello, None, [torch.zeros(1, device=self._device)])
                self.finish()
            elif self._stage == target:
                self._read(source)
                self.take(hello)

    def send(self, to: Action, header: Any, tensors: Sequence[Tensor]) -> None:
        tensors = [tensor.detach() for tensor in tensors]
        if (target := self._schedule.stage_of(to.chunk)) == self._stage:
            self._receiving[to] = _Receive(header, list(tensors), None)
        else:
            self._send(target, to, header, [tensor.contiguous() for tensor in tensors])

    def _send(self, target: int, to: Action, header: Any, tensors: list[Tensor]) -> None:
        shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        self._sending[to] = [self._host.send((tuple(to), header, shapes), target, _tag(to))]
        if tensors:
            group = self._groups[self._stage, target]
            sends = [(tensor, 1 - group.rank) for tensor in tensors]
            self._sending[to].append(group.send_recv(sends, [], _tag(to), even=False).wait)

    def listen(self, actions: Iterable[Action]) -> None:
        """Be ready for these transfers' headers, so that sending one takes no answer from this rank."""
        for sender in filter(None, map(self._schedule.sender, actions)):
            if (source := self._schedule.stage_of(sender.chunk)) != self._stage:
                self._headers[source].append(self._host.receive(source))

    def expect(self, action: Action) -> None:
        """Wait for the header, and start to receive."""
        sender = self._schedule.sender(action)
        while sender is not None and action not in self._receiving:
            self._read(self._schedule.stage_of(sender.chunk), _tag(action))

    def _read(self, source: int, wanted: str = "the first transfer between stages") -> None:
        awaited = self._headers[source]
        key, header, shapes = (awaited.popleft() if awaited else self._host.receive(source))(wanted)
        action = Action(*key)
        tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in shapes]
        group = self._groups[source, self._stage]
        receives = [(tensor, 1 - group.rank) for tensor in tensors]
        handle = group.send_recv([], receives, _tag(action), even=False) if tensors else None
        self._receiving[action] = _Receive(header, tensors, handle)

    def take(self, action: Action) -> tuple[Any, list[Tensor]]:
        self.expect(action)
        header, tensors, handle = self._receiving.pop(action)
        if handle is not None:
            handle.wait()
        return header, tensors

    def finish(self, sent: Sequence[Action] | None = None) -> None:
        """Wait until these have left, or all, and free their tensors."""
        for action in list(self._sending) if sent is None else sent:
            for wait in self._sending.pop(action, ()):
                wait()


def _tag(action: Action) -> str:
    return f"micro-batch {action.microbatch}'s {_KINDS[action.kind]} for chunk {action.chunk}"

"""Watching an engine's collectives, and making its races show. Both patch gradloom for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.comm.transport import Finish

_DELAY_CYCLES = 2_000_000


class Event(NamedTuple):
    phase: str
    """"launch" or "wait"."""
    kind: str
    tag: str
    nbytes: int
    group: str


@contextmanager
def recorded() -> Iterator[list[Any]]:
    """Yields a list that gets an `Event` for the launch of each collective and for the wait on it."""
    events: list[Any] = []
    start = Group._start

    def recording(group: Group, key: int, kind: str, tag: str, nbytes: int, args: tuple[Any, ...]) -> Finish:
        events.append(Event("launch", kind, tag, nbytes, group.name))
        finish = start(group, key, kind, tag, nbytes, args)

        def wait() -> None:
            finish()
            events.append(Event("wait", kind, tag, nbytes, group.name))

        return wait

    with patch.object(Group, "_start", recording):
        yield events


@contextmanager
def hostile() -> Iterator[None]:
    """Fresh and released buffers hold NaN, and collectives and offload's copies land as late as they may.

    On a CPU a collective's outputs hold NaN until `wait`, which fails if an operand was changed meanwhile. On a GPU
    the communication streams are delayed.
    """
    from gradloom.comm.host_link import HostLink
    from gradloom.comm.transport import NcclTransport
    from gradloom.core import torch_compat
    from gradloom.sharding import pool

    start, run, fresh, give = Group._start, NcclTransport._run, pool.allocate, pool.Pool.give
    copy = HostLink._start

    def late(group: Group, key: int, kind: str, tag: str, nbytes: int, args: tuple[Any, ...]) -> Finish:
        if group.process_group is not None:
            return start(group, key, kind, tag, nbytes, args)
        inputs, outputs = _operands(group, kind, args)
        copies = {id(tensor): tensor.clone() for tensor in (*inputs, *outputs)}
        finish = start(group, key, kind, tag, nbytes, _substitute(args, copies))
        # An all-gather in place leaves this rank's own part alone, and others may read it meanwhile.
        kept = copies[id(args[1])] if kind == "all_gather" else None
        for tensor in outputs:
            _poison(tensor)
        if kept is not None:
            args[1].data.copy_(kept)
        before = [(tensor, _bits(tensor).clone()) for tensor in (*inputs, *outputs)]

        def wait() -> None:
            finish()
            if not all(torch.equal(_bits(tensor), bits) for tensor, bits in before):
                raise AssertionError(f"An operand of the {kind} of {tag} was changed before wait().")
            for tensor in outputs:
                tensor.data.copy_(copies[id(tensor)])

        return wait

    def delayed(transport: NcclTransport, work: Any) -> Finish:
        def spin_first() -> None:
            torch_compat.spin_device(_DELAY_CYCLES)
            work()

        return run(transport, spin_first)

    def late_copy(link: HostLink, stream: Any, copies: Any) -> Finish:
        if stream is not None:
            with torch.cuda.stream(stream):
                torch_compat.spin_device(_DELAY_CYCLES)
            return copy(link, stream, copies)
        for target, _ in copies:
            _poison(target)
        return lambda: copy(link, stream, copies)()

    def poisoned(self: pool.Pool, slot: pool.Slot) -> None:
        if not slot.referenced:
            _poison(slot.tensor)
        give(self, slot)

    with (
        patch.object(Group, "_start", late),
        patch.object(NcclTransport, "_run", delayed),
        patch.object(HostLink, "_start", late_copy),
        patch.object(pool, "allocate", lambda *args: _poison(fresh(*args))),
        patch.object(pool.Pool, "give", poisoned),
    ):
        yield


def _operands(group: Group, kind: str, args: tuple[Any, ...]) -> tuple[list[Tensor], list[Tensor]]:
    if kind == "send_recv":
        return [tensor for tensor, _ in args[0]], [tensor for tensor, _ in args[1]]
    if kind == "all_to_all":
        return list(args[1]), list(args[0])
    if kind == "broadcast" and group.rank == args[1]:
        return [args[0]], []
    return [args[1]] if kind in ("all_gather", "reduce_scatter") else [], [args[0]]


def _substitute(value: Any, copies: dict[int, Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_substitute(item, copies) for item in value)
    return copies[id(value)] if isinstance(value, Tensor) else value


def _poison(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        tensor.data.fill_(float("nan"))
    return tensor


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)

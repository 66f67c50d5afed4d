"""Finding a pipeline that hangs because CUDA loads a kernel while a transfer is in flight.

A kernel's first launch may hold the host until all running kernels have ended, and a transfer ends only once its other
stage has launched it too. The driver is one rank, so each stage is traced by itself, and the traces are put together.
"""

from collections import deque
from contextlib import contextmanager
from unittest.mock import patch

from gradloom.comm.group import Group
from tests.cuda import null


@contextmanager
def tracing_stage():
    """Yields a list that at the end has the first launches and the transfers, as of a process that has just started."""
    exchange = Group.send_recv

    def noting(group, sends, receives, tag, even=True):
        if group.name.startswith("pp lane"):
            null.library.null_note(f"transfer {tag}".encode())
        return exchange(group, sends, receives, tag, even)

    null.library.null_unload_kernels()
    with patch.object(Group, "send_recv", noting), null.tracing() as events:
        yield events


def check_for_deadlock(traces):
    """It is a fault of the driver if each stage that is left stands at a first launch, behind a lone transfer."""
    stages = [(deque(map(" ".join, trace)), set()) for trace in traces]
    lone = set()
    while any(events for events, _ in stages):
        before = sum(len(events) for events, _ in stages)
        for events, launched in stages:
            while events and not (events[0] == "load" and launched & lone):
                if (event := events.popleft()).startswith("transfer"):
                    launched.add(event)
                    lone ^= {event}
        if sum(len(events) for events, _ in stages) == before:
            null.library.null_fault(f"hang: kernels are loaded behind the {' and the '.join(sorted(lone))}".encode())
            return

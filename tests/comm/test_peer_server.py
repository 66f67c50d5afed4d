"""The server through which ranks answer each other."""

import asyncio
from types import SimpleNamespace

import pytest

from gradloom.comm.peer_server import PeerServer


@pytest.mark.parametrize("turns", range(4))
def test_rank_0_can_be_stopped_just_as_the_last_rank_joins(turns):
    """Stopping cancels this task, and waits for it."""

    async def ends():
        server = SimpleNamespace(_rank=0, _knows_all=asyncio.Event(), _has_left=asyncio.Event())
        task = asyncio.create_task(PeerServer._join_and_leave(server))
        for _ in range(3):
            await asyncio.sleep(0)
        server._knows_all.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        for _ in range(10):
            await asyncio.sleep(0)
        return task.cancelled()

    assert asyncio.run(ends())

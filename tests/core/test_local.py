import gc
import resource
import sys

import pytest
import torch
import torch.distributed as dist

from gradloom import Layout, RankError
from gradloom.core.local import Local
from gradloom.core.mesh import Mesh

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use gloo")


def _start(mesh, numel, mark):
    out = torch.empty(mesh.size, numel)
    return out, mesh.world.all_gather(out, torch.full((numel,), float(mark + mesh.rank)), "t")


def _assert_arrived(out, handle, mark):
    handle.wait()
    assert torch.equal(out, (mark + torch.arange(len(out)))[:, None].float().expand_as(out))


def _many_in_flight():
    mesh = Mesh(Layout(), timeout=60)
    assert isinstance(mesh._payload, Local)
    sizes = [1, 700, 3000] * 700 + [9 << 20, 5000]
    for _ in range(2):
        # More than a socket holds, while the peer waits somewhere that reads none of it.
        if mesh.rank:
            dist.barrier()
        started = [_start(mesh, numel, mark) for mark, numel in enumerate(sizes)]
        if not mesh.rank:
            dist.barrier()
        for mark in reversed(range(len(sizes))):
            _assert_arrived(*started[mark], mark)


def test_any_number_of_messages_may_be_in_flight_and_be_awaited_in_any_order(ranks):
    ranks.run(2, _many_in_flight)


def _memory_is_reused():
    mesh = Mesh(Layout())
    for mark in range(50):
        _assert_arrived(*_start(mesh, 1 << 18, mark), mark)
        mesh.world.broadcast(torch.ones(1 << 18), "t").wait()
    return mesh._payload._peers[1 - mesh.rank]._outgoing._size


def test_shared_memory_does_not_grow_with_the_number_of_transfers(ranks):
    assert max(ranks.run(2, _memory_is_reused)) <= 8 << 20


def _peer_leaves():
    mesh = Mesh(Layout(), timeout=5)
    started = _start(mesh, 5000, 7)
    dist.barrier()
    if mesh.rank:
        del mesh, started
        gc.collect()
        dist.barrier()
    else:
        dist.barrier()
        _assert_arrived(*started, 7)
        with pytest.raises(RankError, match="No answer from rank 1") as caught:
            _assert_arrived(*_start(mesh, 5000, 8), 8)
        assert "closed" in str(caught.value.__cause__)


def test_what_a_peer_sent_before_it_left_arrives_and_then_its_absence_is_an_error(ranks):
    ranks.run(2, _peer_leaves)


def _one_rank_cannot():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        mesh = Mesh(Layout())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(mesh._payload, dist.ProcessGroupGloo)
    _assert_arrived(*_start(mesh, 5000, 1), 1)


def test_all_ranks_use_gloo_if_one_cannot_share_memory(ranks):
    ranks.run(3, _one_rank_cannot)

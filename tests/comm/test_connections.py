"""A mesh's sockets: how many, for how long, and who is named when one goes quiet."""

import gc
import os
import sys
import threading
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from gradloom import GradloomError, Layout, RankError
from gradloom.comm import group
from gradloom.comm.group import neighbours
from gradloom.comm.mesh import Mesh
from gradloom.comm.start import watchdog_for
from gradloom.core.axes import ALL
from tests.checkpoint.common import setup, train
from tests.comm.transports import as_on_cpus, as_on_gpus

counts_descriptors = pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@given(st.integers(1, 20_000), st.data())
def test_neighbours_are_few_and_mutual(size, data):
    rank = data.draw(st.integers(0, size - 1))
    found = neighbours(rank, size)
    assert len(found) <= max(3, (size - 1).bit_length()) and (found or size == 1)
    assert all(rank in neighbours(peer, size) for peer in found)


def _open_and_close(folder):
    gc.collect()
    gc.disable()  # Only close() may free them.
    kept, counts = [], []
    try:
        for number in range(3):
            engine, optimizer = setup(zero=3)
            train(engine, optimizer, [0])
            engine.save(folder / str(number), optimizer, background=True)
            engine.close()
            kept.append(engine)
            counts.append(descriptors())
    finally:
        gc.enable()
    for use in (engine.full_state_dict, lambda: engine.broadcast_object(1, "a number")):
        with pytest.raises(GradloomError, match="engine is closed"):
            use()
    engine.close()
    counts.append(descriptors())
    return counts


@counts_descriptors
@pytest.mark.parametrize(("over", "size"), [(as_on_gpus, 2), (as_on_cpus, 5)])
@pytest.mark.tiers(quick="as_on_cpus-5")
def test_close_frees_every_descriptor(ranks, tmp_path, over, size):
    for counts in ranks.run(size, over, _open_and_close, tmp_path):
        assert len(set(counts)) == 1, counts


def _messages():
    mesh = Mesh(Layout())
    host, size, rank = mesh.host, mesh.size, mesh.rank
    assert host.all_gather_object(rank // 3, "runs") == [other // 3 for other in range(size)]
    with patch.multiple(group, _STORED_BYTES=50, _GATHER_IN_TREE=4):
        for _ in range(2):
            found = host.gather("x" * 40 * rank, "parts")
            assert found == ([] if rank else ["x" * 40 * other for other in range(size)])

    # A background save talks beside the training loop.
    beside, sums = mesh.host_group(ALL, "beside"), []
    thread = threading.Thread(target=lambda: sums.extend(beside.combine(n, int.__add__, "b") for n in range(50)))
    thread.start()
    assert [host.combine(n * rank, max, "a") for n in range(50)] == [n * (size - 1) for n in range(50)]
    thread.join()
    assert sums == [n * size for n in range(50)]

    # Ranks that aren't neighbours connect when they first need to.
    everyone = torch.empty(size)
    host.all_gather(everyone, torch.tensor([float(rank)]), "tensors").wait()
    assert everyone.tolist() == list(range(size))


@pytest.mark.parametrize("size", [3, 7])
@pytest.mark.tiers(quick="7")
def test_host_messages(ranks, size):
    ranks.run(size, _messages)


def _one_ranks_group_differs():
    mesh = Mesh(Layout(tp=2))
    pair = mesh.group(("tp",))
    pair.all_reduce(torch.ones(2), "a").wait()
    assert mesh.host.combine(mesh.balance(), int.__add__, "same") == 0
    pair.digest += mesh.rank == 3
    assert mesh.host.combine(mesh.balance(), int.__add__, "different") != 0
    with pytest.raises(RankError, match="collectives of the tp ranks differed"):
        mesh.check_digests()


def test_one_number_shows_that_any_group_diverged(ranks):
    ranks.run(4, _one_ranks_group_differs)


def _await_the_others(store, size):
    """A stall that ends only once the others have given up, however loaded the machine is."""
    while store.add("gave up", 0) < size - 1:
        time.sleep(0.05)


def _late_in_the_tree():
    mesh, store = Mesh(Layout(), timeout=50), dist.distributed_c10d._get_default_store()
    if mesh.rank == 5:
        return _await_the_others(store, mesh.size)
    dist.distributed_c10d._store_based_barrier(mesh.rank, store, "ready", mesh.size - 1, timedelta(seconds=60))
    # Only one rank's wait runs out. It wakes the rest, or they would seem dead too.
    if mesh.rank == 4:
        mesh.host._transport._patience = timedelta(seconds=0.2)
    with pytest.raises(RankError, match=r"No answer from rank 5:.*ranks 0, 1, 2, 3, 4, 6 waited for a save"):
        mesh.host.barrier("a save")
    store.add("gave up", 1)


def test_only_the_late_rank_is_named_in_a_tree(ranks):
    ranks.run(7, _late_in_the_tree)


def _late_to_start():
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 1:
        _await_the_others(store, 2)
    else:
        watchdog = watchdog_for(dist.group.WORLD, 5, torch.device("cpu"))
        watchdog.start_patience = 0.1
        with pytest.raises(RankError, match=r"No answer from rank 1:.*rank 0 waited for the others\."):
            watchdog.within("the others", dist.barrier)
        store.add("gave up", 1)
    if dist.get_rank() == 1:
        dist.barrier()
    # What was said of that wait is not taken for news of the next.
    mesh = Mesh(Layout(), timeout=5)
    if mesh.rank == 1:
        assert "No answer from rank 0:" in mesh.watchdog.explain("a step")


def test_a_call_that_ignores_timeouts_still_ends_and_names_the_rank(ranks):
    ranks.run(2, _late_to_start)


def _group_name():
    return dist.new_group().group_name


def test_a_pool_never_gives_two_groups_one_name(ranks):
    first, second = ranks.run(2, _group_name), ranks.run(2, _group_name)
    assert len(set(first)) == len(set(second)) == 1 and first != second


def _pairs_in_a_part_of_the_job():
    part = dist.new_group([0, 1, 2])
    if dist.get_rank() < 3:
        mesh = Mesh(Layout(pp=3), part, timeout=30)
        for pair in [(1, 0), (1, 2)]:
            group = mesh.pair(("pp",), str(pair), [pair])
            assert group.ranks == (tuple(sorted(pair)) if mesh.rank in pair else (mesh.rank,))
            if mesh.rank in pair:
                mine, theirs = torch.tensor([mesh.rank]), torch.tensor([-1])
                group.send_recv([(mine, 1 - group.rank)], [(theirs, 1 - group.rank)], "ranks").wait()
                assert theirs == sum(pair) - mesh.rank
        mesh.close()


@pytest.mark.parametrize("over", [as_on_gpus, as_on_cpus])
@pytest.mark.tiers(quick="as_on_cpus")
def test_pairs_connect_without_the_other_ranks(ranks, over):
    ranks.run(4, over, _pairs_in_a_part_of_the_job)


def _communicator_memory():
    """MiB for each rank, outside of torch's allocator."""
    mesh, found = Mesh(Layout()), {}
    sharing = -(-mesh.size // torch.cuda.device_count())
    large = torch.zeros(mesh.size, 1 << 23, device=mesh.device)

    def free():
        torch.cuda.synchronize()
        mesh.host.barrier("all have allocated")
        mine = torch.cuda.mem_get_info()[0]
        mesh.host.barrier("all have measured")
        return mine / sharing / 2**20

    def with_collectives(purpose):
        group = mesh.group(ALL, purpose)
        group.all_reduce(large, "large").wait()
        group.all_gather(large, large[mesh.rank], "large").wait()

    def with_sends(purpose):
        transfers = [(large[0], 1 - mesh.rank)], []
        mesh.pair(ALL, purpose, [(0, 1)]).send_recv(*transfers[:: -1 if mesh.rank else 1], "large", even=False).wait()

    for use in (with_collectives, with_sends):
        use(f"first {use.__name__}")  # It also loads NCCL's kernels.
        before = free()
        use(f"second {use.__name__}")
        found[use.__name__] = before - free()
    mesh.close()
    return found


@pytest.mark.gpu
def test_a_communicator_takes_a_small_part_of_the_memory_that_the_planner_leaves(gpu_ranks):
    """Run it with -s to see the figures."""
    found = gpu_ranks.run(2, _communicator_memory)[0]
    print(f"A communicator's MiB on each rank: {found}")
    assert all(mib < 1024 for mib in found.values())

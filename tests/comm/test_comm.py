import time

import pytest
import torch
import torch.distributed as dist

from gradloom import Layout, RankError
from gradloom.comm.mesh import Mesh
from gradloom.core.axes import ALL
from tests.comm.transports import as_on_cpus, as_on_gpus


def _collectives(numel, comm_dtype):
    mesh = Mesh(Layout())
    group, size, rank = mesh.world, mesh.size, mesh.rank
    parts = [torch.randn(size * numel, generator=torch.Generator().manual_seed(r)) for r in range(size)]
    total = sum(part.to(comm_dtype or part.dtype).double() for part in parts).float()

    summed = parts[rank].clone()
    group.all_reduce(summed, "t", comm_dtype=comm_dtype).wait()
    torch.testing.assert_close(summed, total)

    whole = parts[rank].clone()
    handle = group.reduce_scatter(whole.chunk(size)[rank], whole, "t", comm_dtype)
    handle.wait()
    handle.wait()
    torch.testing.assert_close(whole.chunk(size)[rank], total.chunk(size)[rank])

    added = torch.ones(numel)
    scattered = group.reduce_scatter(added, parts[rank].clone(), "t", comm_dtype, add=True)
    mesh.group(ALL, "other").all_reduce(added, "t", after=scattered).wait()
    scattered.wait()
    torch.testing.assert_close(added, size + total.view(size, numel).sum(0), rtol=1e-5, atol=1e-4)

    ring = torch.empty(size * numel)
    group.send_recv([(parts[rank], (rank + 1) % size)], [(ring, (rank - 1) % size)], "t").wait()
    assert torch.equal(ring, parts[rank - 1])

    out = torch.empty(size, size * numel)
    group.all_gather(out, parts[rank], "t").wait()
    assert torch.equal(out, torch.stack(parts))

    largest, last = parts[rank].clone(), parts[rank].clone()
    group.all_reduce(largest, "t", "max").wait()
    group.broadcast(last, "t", size - 1).wait()
    assert torch.equal(largest, out.amax(0)) and torch.equal(last, parts[-1])

    for length in (0, 5000):
        assert mesh.host.all_gather_object("x" * length * rank, "t") == ["x" * length * r for r in range(size)]
    return summed


@pytest.mark.parametrize("over", [as_on_cpus, as_on_gpus])
@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize(
    ("numel", "comm_dtype"), [(3, None), (9000, None), (3, torch.bfloat16), (9000, torch.bfloat16)]
)
@pytest.mark.tiers(quick="3-None-3-as_on_gpus", thorough=11)
def test_collectives_give_the_sum_and_the_same_bits_everywhere(ranks, over, size, numel, comm_dtype):
    first, *others = ranks.run(size, over, _collectives, numel, comm_dtype)
    assert all(torch.equal(first, other) for other in others)


def _unequal_sizes():
    mesh = Mesh(Layout(), timeout=2)
    with pytest.raises(RankError, match=r"rank 0 waited for the all_reduce of a0; rank 1 waited for .* of a1"):
        mesh.world.all_reduce(torch.ones(4 + mesh.rank), f"a{mesh.rank}").wait()


def test_unequal_sizes_raise_instead_of_aborting(ranks):
    ranks.run(2, _unequal_sizes)


def _stalled():
    mesh = Mesh(Layout(), timeout=2)
    if mesh.rank == 1:
        time.sleep(2)
    else:
        with pytest.raises(RankError, match=r"No answer from rank 1.*ranks 0, 2 waited for the all_reduce of block.3"):
            mesh.world.all_reduce(torch.ones(4), "block.3").wait()
    dist.barrier()


def test_a_stalled_rank_is_named(ranks):
    ranks.run(3, _stalled)


def _different_calls():
    mesh = Mesh(Layout())
    with pytest.raises(RankError, match="rank 0 is at a step; rank 4 is at a save"):
        mesh.host.barrier("a save" if mesh.rank == 4 else "a step")
    with pytest.raises(ValueError, match="contiguous"):
        mesh.world.all_reduce(torch.ones(4, 4)[:, 0], "t")


def test_different_calls_are_named_at_once(ranks):
    ranks.run(5, _different_calls)

import pytest
import torch

from gradloom import Layout
from gradloom.comm.mesh import Mesh
from gradloom.comm.redistribute import boxes_of, start_redistribute
from gradloom.core.boxes import Box, flat_boxes
from tests.comm.transports import as_on_cpus, as_on_gpus


def _from_spans_to_columns():
    mesh = Mesh(Layout())
    wholes = {"a": torch.arange(35.0).view(5, 7), "b": torch.arange(6).view(2, 3).bfloat16()}
    wholes = {name: whole.to(mesh.device) for name, whole in wholes.items()}
    # Uneven, and rank 1 holds nothing of one, and wants nothing of the other.
    spans = {"a": [(0, 17), (0, 0), (17, 35)], "b": [(0, 1), (1, 2), (2, 6)]}
    columns = {"a": [(0, 1), (0, 7), (3, 4)], "b": [(1, 2), (0, 0), (0, 3)]}
    sources, targets = {}, {}
    for name, whole in wholes.items():
        sources[name] = [(box, whole[box.slices]) for box in flat_boxes(whole.shape, *spans[name][mesh.rank])]
        box = Box.full(whole.shape).along(1, *columns[name][mesh.rank])
        targets[name] = [(box, whole.new_full(box.size, -1))]
    held, wanted = (mesh.host.all_gather_object(boxes_of(parts), "boxes") for parts in (sources, targets))
    start_redistribute(mesh.world, sources, held, targets, wanted, mesh.device, "a test")()
    for name, ((box, found),) in targets.items():
        assert torch.equal(found, wholes[name][box.slices])
    mesh.close()


@pytest.mark.parametrize("over", [as_on_cpus, as_on_gpus])
@pytest.mark.tiers(quick="as_on_gpus")
def test_boxes_reach_the_ranks_that_want_them(ranks, over):
    ranks.run(3, over, _from_spans_to_columns)


@pytest.mark.gpu
def test_on_nccl(gpu_ranks):
    gpu_ranks.run(3, _from_spans_to_columns)

"""A first, a middle and a last stage of four. `conftest.py` checks each test for races and for stray devices."""

import warnings

import pytest
import torch

from gradloom import Layout
from gradloom.comm.mesh import Mesh
from gradloom.pipeline.links import Links
from gradloom.pipeline.schedules import Schedule
from tests.cuda import null
from tests.cuda.models import Run, batch
from tests.cuda.neighbours import simulated_neighbours
from tests.cuda.races import checking_races
from tests.cuda.test_layouts import FP8, nothing_left_to_the_collector

CASES = {
    "first": (0, "1f1b", {}, {}),
    "middle-tp": (1, "zbv", {"tp": 2, "sequence_parallel": True}, {"tp_overlap": True, "kernels": True}),
    "last-zero3": (3, "interleaved", {"zero": 3}, {"recompute": True}),
    "middle-fp8": (2, "zbv", {}, FP8 | {"fp8": "tensorwise"}),
    "both-ends-tuned": (0, "zbv", {}, {"tune": True, "compile": False}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_steady_step_has_no_race_and_never_waits_for_the_device(case):
    stage, schedule, layout, options = CASES[case]
    with (
        warnings.catch_warnings(action="ignore"),
        null.first_rank_of(8, rank=2 * stage),
        simulated_neighbours(2, 64),
        Run(Layout(pp=4, **layout), pp_schedule=schedule, **options) as run,
    ):
        run.batches = [batch() for _ in range(5)]
        run.steps(2)
        with checking_races():
            run.steps(1)
        with nothing_left_to_the_collector(), null.counting() as counts:
            held = torch.cuda.memory_allocated()
            run.steps(1)
            assert torch.cuda.memory_allocated() == held
    assert counts["host sync"] + counts["event sync"] == 0
    assert counts["gemm"] > 0


@pytest.mark.parametrize(("stage", "routes"), [(0, 2), (1, 4), (3, 2)])
def test_a_stage_has_a_communicator_of_two_ranks_for_each_of_its_routes_and_no_collective_on_it(stage, routes):
    with null.first_rank_of(4, rank=stage), simulated_neighbours(2, 64):
        mesh = Mesh(Layout(pp=4))
        with null.counting() as counts:
            Links(mesh, Schedule("1f1b", 4, 4))
        mesh.close()
    assert counts["communicator"] == counts["communicator of 2"] == counts["exchange"] == routes
    assert counts["all-reduce"] + counts["all-gather"] + counts["reduce-scatter"] == 0

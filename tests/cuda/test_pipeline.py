"""A first, a middle and a last stage of four. `conftest.py` checks each test for races and for stray devices."""

import warnings
from unittest.mock import patch

import pytest
import torch

from gradloom import Layout
from gradloom.comm.mesh import Mesh
from gradloom.pipeline import apply
from gradloom.pipeline.links import Links
from gradloom.pipeline.schedules import NAMES, PipelineSchedule, turns
from tests.cuda import null
from tests.cuda.deadlocks import check_for_deadlock, tracing_stage
from tests.cuda.models import Run, batch, deep
from tests.cuda.neighbours import simulated_neighbours
from tests.cuda.races import checking_races
from tests.cuda.steady import FP8, nothing_left_to_the_collector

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
            Links(mesh, PipelineSchedule("1f1b", 4, 4))
        mesh.close()
    assert counts["communicator"] == counts["communicator of 2"] == counts["exchange"] == routes
    assert counts["all-reduce"] + counts["all-gather"] + counts["reduce-scatter"] == 0


def _first_step(stage, schedule):
    with (
        null.first_rank_of(4, rank=2 * stage),
        simulated_neighbours(2, 64),
        Run(Layout(pp=2, zero=1), deep(num_hidden_layers=4), pp_schedule=schedule) as run,
        tracing_stage() as events,
    ):
        run.batches = [batch() for _ in range(4)]
        run.steps(1)
    return events


@pytest.mark.parametrize("schedule", NAMES)
def test_loading_kernels_in_the_first_step_deadlocks_no_stages(schedule):
    traces = [_first_step(stage, schedule) for stage in range(2)]
    assert all({"load", "transfer"} == {event[0] for event in trace} for trace in traces)
    check_for_deadlock(traces)


def test_stages_that_both_send_before_they_receive_are_found_to_hang():
    def late(*args):
        return [turn._replace(before_send=()) for turn in turns(*args)]

    with patch.object(apply, "turns", late):
        check_for_deadlock([_first_step(stage, "interleaved") for stage in range(2)])
    assert "hang: kernels are loaded behind" in "".join(null.take_faults())

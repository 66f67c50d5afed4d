"""The tables, the cuts and the lanes, as arithmetic."""

from collections import Counter
from itertools import accumulate, combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradloom.pipeline.links import lanes
from gradloom.pipeline.schedules import Action
from gradloom.pipeline.stages import balanced_split_points
from tests.pipeline.strategies import schedules, usual

EXAMPLES = settings(max_examples=200, deadline=None, derandomize=True)


def most_held(schedule, microbatches):
    """In whole micro-batches of a stage. Under zbv, one is held until its W."""
    change = {"F": 1, "W": -1, "B": 0 if schedule.defers else -1}
    peak = max(max(accumulate(change[a.kind] for a in actions)) for actions in schedule.table(microbatches))
    return peak * schedule.stages / schedule.chunks


@EXAMPLES
@given(schedules(), st.integers(0, 20), st.booleans())
def test_each_action_runs_once_on_its_stage_after_what_it_needs(schedule, microbatches, training):
    table, kinds = schedule.table(microbatches, training), ("FBW" if schedule.defers else "FB") if training else "F"
    wanted = [Action(kind, m, chunk) for kind in kinds for m in range(microbatches) for chunk in range(schedule.chunks)]
    assert Counter(action for actions in table for action in actions) == Counter(wanted)
    assert all(schedule.stage_of(action.chunk) == stage for stage, actions in enumerate(table) for action in actions)
    spans = schedule.timeline(table)
    for action in wanted:
        own = action._replace(kind=kinds[kinds.index(action.kind) - 1]) if action.kind != "F" else None
        for needed in filter(None, (own, schedule.sender(action))):
            assert spans[needed].end <= spans[action].start


@pytest.mark.parametrize(
    ("name", "idle", "held"), [("1f1b", 3 / 11, 4), ("interleaved", 3 / 19, 5.5), ("zbv", 1 / 17, 4)]
)
def test_the_published_bubbles(name, idle, held):
    schedule = usual(name)
    spans = schedule.timeline(schedule.table(8)).values()
    busy = sum(span.end - span.start for span in spans) / schedule.stages
    assert 1 - busy / max(span.end for span in spans) == pytest.approx(idle)
    assert most_held(schedule, 8) == held


@EXAMPLES
@given(st.integers(2, 8), st.integers(1, 40))
def test_zbv_never_holds_more_than_1f1b(stages, microbatches):
    assert most_held(usual("zbv", stages), microbatches) <= most_held(usual("1f1b", stages), microbatches)


@EXAMPLES
@given(schedules())
def test_no_stage_has_two_routes_in_one_lane(schedule):
    found = lanes(schedule.routes())
    assert max(Counter((stage, lane) for route, lane in found.items() for stage in route).values()) == 1
    assert max(found.values()) < 6


@EXAMPLES
@given(st.integers(2, 4), st.integers(4, 14), st.floats(0, 9))
def test_no_cuts_give_the_busiest_stage_less(stages, blocks, head):
    costs = [1.0] * (blocks - 1) + [1 + head]

    def busiest(cuts):
        return max(sum(costs[a:b]) for a, b in pairwise([0, *cuts, blocks]))

    best = min(map(busiest, combinations(range(1, blocks), stages - 1)))
    assert busiest(balanced_split_points(costs, usual("1f1b", stages))) == pytest.approx(best)


def test_the_stage_with_the_head_gets_fewer_blocks_in_both_its_chunks():
    cuts = balanced_split_points([1.0] * 11 + [7.0], usual("zbv", 2))
    assert cuts[0] + 12 - cuts[2] == 3

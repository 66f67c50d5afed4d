"""No schedule deadlocks if a send holds its stage until the receive is launched, as it may on a GPU."""

from collections import deque
from contextlib import nullcontext
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from gradloom.pipeline.links import Links
from gradloom.pipeline.runner import StageRun
from gradloom.pipeline.schedules import PipelineSchedule, turns
from tests.comm.transports import as_on_gpus
from tests.pipeline.common import SCHEDULES, Stack, check_parity, rows, squares
from tests.pipeline.strategies import schedules, usual


class Stage:
    """The links, the passes and the chunk of one rank's runner. It computes nothing, and notes each point at which
    the rank may have to wait for others as (what it waits for, how many ranks meet there)."""

    gradients = ()

    def __init__(self, schedule, stage, pipeline, pipelines, training, fails_at):
        self.schedule, self.stage, self.pipeline, self.pipelines = schedule, stage, pipeline, pipelines
        self.training, self.fails_at = training, fails_at
        self.meetings, self.posted, self.action = [], set(), None

    def _transfer(self, action, other_chunk):
        if self.schedule.stage_of(other_chunk) != self.stage:
            self.meetings.append((("transfer", self.pipeline, action), 2))

    def send(self, to, header, tensors):
        self._transfer(to, to.chunk)

    def expect(self, action):
        if action not in self.posted:
            self.posted.add(action)
            self._transfer(action, self.schedule.sender(action).chunk)

    def take(self, action):
        self.expect(action)
        return [], []

    def around(self, action):
        self.action = action
        return nullcontext()

    def serve(self):
        if self.action == self.fails_at:
            raise ValueError("planted")
        self.meetings.append((("serve", self.stage, self.action), self.pipelines))

    def backward(self, roots, *, then, **_):
        # Until it is served, a pass may need the stage's other data ranks. So may its end.
        then()
        self.meetings.append((("end of pass", self.stage, self.action), self.pipelines))
        return []

    def as_in_forward(self):
        return nullcontext()

    def end(self, result):
        return (None, []) if self.schedule.receiver(self.action) else None

    def forward(self, batch):
        return "loss"

    def roots(self, *_):
        return []

    scored = roots

    def _nothing(self, *_):
        pass

    listen = finish = begin = check = write = fail = _nothing


def meetings_of(schedule, counts, training=True, fails_at=None, sends_may_block=True):
    """What the real runner does on each rank, where data rank i has `counts[i]` micro-batches."""
    ranks = []
    for stage, (pipeline, count) in product(range(schedule.stages), enumerate(counts)):
        rank = Stage(schedule, stage, pipeline, len(counts), training, fails_at)
        run = StageRun(
            schedule=schedule,
            stage=stage,
            links=rank,
            passes=rank,
            batches=[None] * count,
            last=True,
            device=torch.device("cpu"),
            to_device=lambda batch: batch,
            new_chunk=lambda number, batch, rank=rank: nullcontext(rank),
            around=rank.around,
            sends_may_block=sends_may_block,
            agree=lambda failure: None,
        )
        run.follow(turns(schedule, stage, max(counts), training))
        assert run.error is None or str(run.error) == "planted"
        ranks.append(deque(rank.meetings))
    return ranks


def deadlocks(ranks):
    """Whether ranks get stuck if each meeting holds all its members until the last has come."""
    arrived, running = {}, list(ranks)
    while running:
        if rank := running.pop():
            members = arrived.setdefault(rank[0], [])
            members.append(rank)
            if len(members) == rank[0][1]:
                for member in members:
                    member.popleft()
                running += members
    return any(ranks)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(schedules(), st.lists(st.integers(0, 16), min_size=1, max_size=2), st.booleans())
def test_no_schedule_deadlocks_if_every_send_and_receive_blocks(schedule, counts, training):
    ranks = meetings_of(schedule, counts, training)
    transfers = sum(what[0] == "transfer" for rank in ranks for what, _ in rank)
    crossings = schedule.chunks - 1 - (schedule.name == "zbv")
    assert transfers == 2 * sum(counts) * crossings * (2 if training else 1)
    assert not deadlocks(ranks)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(schedules(), st.integers(1, 9), st.data())
def test_a_stage_that_has_failed_keeps_to_the_order(schedule, count, data):
    action = data.draw(st.sampled_from([action for actions in schedule.table(count) for action in actions]))
    assert not deadlocks(meetings_of(schedule, [count], fails_at=action))


@pytest.mark.slow
@pytest.mark.parametrize("stages", range(2, 9))
def test_every_schedule_of_a_usual_size(stages):
    shapes = [("1f1b", 1, False), ("zbv", 2, False), ("zbv", 2, True), *(("interleaved", n, False) for n in (2, 3, 4))]
    for (name, each, defers), count in product(shapes, range(1, 4 * stages + 2)):
        assert not deadlocks(meetings_of(PipelineSchedule(name, stages, each * stages, defers), [count]))


@pytest.mark.parametrize("name", SCHEDULES)
def test_stages_that_receive_only_what_they_need_would_deadlock(name):
    assert deadlocks(meetings_of(usual(name), [8], sends_may_block=False))


def _with_blocking_sends(schedule, options):
    send = Links.send

    def blocking(links, to, header, tensors):
        send(links, to, header, tensors)
        links.finish([to])

    with patch.object(Links, "send", blocking):
        check_parity(Stack(depth=2 * dist.get_world_size()), schedule, (6, 6, 6), squares, data=rows, **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("size", "options"), [(2, {}), (4, {"pp": 2})])
@pytest.mark.tiers(quick=1)
def test_real_ranks_whose_sends_block_give_the_plain_gradient(ranks, size, options, schedule):
    ranks.run(size, as_on_gpus, _with_blocking_sends, schedule, {"timeout": 30, **options})

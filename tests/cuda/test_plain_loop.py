"""Plain loops and token_logprobs on the null driver."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

import gradloom
from gradloom import Layout
from tests.cuda import null
from tests.cuda.models import Run
from tests.cuda.races import checking_races
from tests.cuda.steady import FP8, SEQUENCE, SMALL, check_steady_steps


class Loop(Run):
    def __init__(self, layout, hint, loss_fn, **options):
        super().__init__(layout, loss_fn=loss_fn, **options)
        self.optimizer, self.hint = torch.optim.AdamW(self.engine.model.parameters()), hint

    def steps(self, count=1):
        model = self.engine.model
        for _ in range(count):
            for i, each in enumerate(self.batches):
                with model.no_sync() if self.hint(i) else nullcontext():
                    self.loss_fn(model, {"input_ids": each["input_ids"].cuda(non_blocking=True)}).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()


HINTS = {"usual": lambda i: i == 0, "none": lambda i: False, "all": lambda i: True}
LOSSES = {
    "summed": lambda model, batch: gradloom.causal_lm_loss(model, batch)[0],
    "logprobs": lambda model, batch: gradloom.token_logprobs(model, batch).square().sum(),
}


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize(
    ("layout", "hint", "loss", "options"),
    [
        (Layout(zero=1, replicas=2), "none", "summed", SMALL),
        (Layout(zero=1), "all", "logprobs", SMALL),
        (Layout(zero=3), "usual", "logprobs", {"kernels": True, "recompute": True}),
        (Layout(zero=3, cp=2), "usual", "summed", FP8),
        (SEQUENCE, "none", "logprobs", {"tp_overlap": True}),
    ],
    ids=str,
)
def test_a_steady_step_never_waits(layout, hint, loss, options):
    with Loop(layout, HINTS[hint], LOSSES[loss], **options) as loop:
        check_steady_steps(loop, False)


@pytest.mark.usefixtures("job")
def test_torchs_clipping_launches_little_for_each_parameter():
    with Run(Layout(zero=3)) as run:
        params = list(run.engine.model.parameters())
        run.engine.forward_backward(run.loss_fn, run.batches)
        with null.counting() as counts:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        assert counts["launches"] < len(params) / 4


@pytest.mark.usefixtures("job")
def test_a_scripts_own_saving_and_a_samplers_stream_leave_the_steps_steady():
    with Loop(Layout(zero=3), HINTS["usual"], LOSSES["summed"], **SMALL) as loop:
        model = loop.engine.model
        loop.steps()
        state = model.state_dict()
        assert all(value.is_cpu for value in state.values())
        model.load_state_dict(state)
        server = loop.engine._sharder.server  # Here it has no peers, so this does what their requests would.
        server._mark_ready()
        shards = server._shards
        assert all(part.value.is_cpu for part in shards.parts(None, list(shards.entries), shards._to_host, 0))
        loop.optimizer.load_state_dict(loop.optimizer.state_dict())
        assert all(value.is_cuda for _, value in loop.engine.iter_export())
        entropies = gradloom.token_logprobs(model, {"input_ids": loop.batches[0]["input_ids"].cuda()}, entropies=True)[
            1
        ]
        entropies.sum().backward()
        loop.optimizer.zero_grad()
        check_steady_steps(loop, False)


@pytest.mark.slow
@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("zero", [1, 3])
def test_the_servers_copies_follow_the_update(zero):
    with Loop(Layout(zero=zero), HINTS["usual"], LOSSES["summed"], **SMALL) as loop:
        server = loop.engine._sharder.server
        server._server = Mock()  # It has no peers here, and so wouldn't count the updates.
        shards = server._shards

        def read_after_a_step(waits):
            with checking_races():
                loop.steps(1)
                if not waits:
                    shards.ready = None
                for optimizer in (None, *shards.optimizers):
                    assert list(shards.parts(optimizer, list(shards.entries), shards._to_host, 0))
                shards._stream.synchronize()  # A copy blocks, but the checker hears of it only after that.
                loop.steps(1)

        loop.steps()
        read_after_a_step(waits=True)
        assert not null.take_faults()
        read_after_a_step(waits=False)
        assert null.take_faults(), "the checker must see these copies"

"""Skipping on a GPU: its kernel and memory, and that other tokens cost no host sync, compile or capture."""

import pytest
import torch
from torch._dynamo.utils import counters

import gradloom
from gradloom import Layout
from tests.cuda import null
from tests.cuda.models import Run, batch, deep, kernels_of
from tests.cuda.steady import FP8, SEQUENCE, check_steady_steps

pytestmark = pytest.mark.usefixtures("job")

LENGTH = 512


def answers(prompt, *lengths):
    """One prompt with answers of these lengths, padded."""
    at = torch.arange(LENGTH)
    mask = at < prompt + torch.tensor(lengths)[:, None]
    ids = torch.where(at < prompt, 0, 1 + torch.arange(len(lengths))[:, None])
    return batch(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask | (at < prompt), -100))


def direct_call(model, batch):
    return model(**batch).loss


def logprobs(model, batch):
    return gradloom.token_logprobs(model, batch).sum()


@pytest.mark.parametrize(
    ("layout", "loss_fn", "options"),
    [
        pytest.param(Layout(zero=3), direct_call, {}, id="direct"),
        pytest.param(Layout(zero=1), logprobs, {"kernels": True, **FP8}, id="logprobs-fp8"),
        pytest.param(SEQUENCE, gradloom.causal_lm_loss, {"recompute": True}, id="tp"),
        pytest.param(Layout(zero=3, cp=2), gradloom.causal_lm_loss, {"cuda_graph": True}, id="cp-graph"),
        pytest.param(Layout(zero=3), gradloom.causal_lm_loss, {"cuda_graph": True, "compile": True}, id="compiled"),
    ],
)
def test_other_tokens_cost_no_sync_and_no_other_graph(layout, loss_fn, options):
    with Run(layout, deep(num_hidden_layers=2), loss_fn, **options) as run:
        run.batches = [answers(300, 20, 212, 90, 40)]
        run.steps(1)  # Before a graph's first step, the engine doesn't know how the loss reads a batch.
        if "compile" not in options:
            assert kernels_of(run) == {"FlashAttention 2"}
        check_steady_steps(run, "cuda_graph" in options)
        compiled = counters["stats"]["unique_graphs"]
        run.engine.skipped_share()
        with null.counting() as counts:
            for prompt in (250, 330):
                run.batches = [answers(prompt, 150, 30, 111, 77)]
                run.steps(1)
        assert run.engine.skipped_share() >= 0.5
    assert counts["capture"] == counts["host sync"] == 0 and counts["replay"] == 2 * ("cuda_graph" in options)
    assert counters["stats"]["unique_graphs"] == compiled


def test_packed_tokens_on_the_device_are_not_read_back():
    with Run(Layout(zero=1), deep(num_hidden_layers=2)) as run:
        packed = batch(position_ids=torch.arange(64).repeat(2, 1) % 20)
        run.batches = [packed | {"input_ids": packed["input_ids"].cuda()}]
        run.steps(2)
        with null.counting() as counts:
            run.steps(1)
    assert counts["host sync"] == 0


def test_memory_follows_the_distinct_tokens():
    peaks = {}
    for skips in (False, True):
        with Run(Layout(zero=1), unpad=skips, share_prefixes=skips) as run:
            run.batches = [answers(400, *range(40, 112, 9))]
            run.steps(1)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run.steps(1)
            peaks[skips] = torch.cuda.max_memory_allocated() - before
    assert peaks[True] < 0.4 * peaks[False]

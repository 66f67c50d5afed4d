"""The tree's arithmetic, against a set of prefixes in plain Python, and its attention, against a dense mask."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradloom.attention import function
from gradloom.attention.documents import ScoreOptions
from gradloom.skipping.plan import Planner, rounded
from gradloom.skipping.tree import SKIPPED, HostBatch, build_tree

PLANNER = Planner(unpad=True, share_prefixes=True, multiple=2, width=64, on_gpu=False)


def random_batch(seed, rows, length, holes=True):
    rng = np.random.default_rng(seed)
    index = np.arange(length)
    starts = (rng.random((rows, length)) < 1 / length) | (index == 0)
    positions = index - np.maximum.accumulate(np.where(starts, index, 0), axis=1)
    real = (index >= rng.choice([0, 0, 2], (rows, 1))) & (index < rng.integers(0, length + 1, (rows, 1)))
    real[0, -1] = True
    if holes:
        real &= rng.random((rows, length)) < 0.97
    else:
        real = index < real.sum(1, keepdims=True)
    needed = real | (holes & (rng.random((rows, length)) < 0.02))
    ids = (rng.random((rows, length)) < 2 / length).astype(int)
    return HostBatch(ids, positions, starts, real, needed)


def contexts(batch):
    """For each place that must be computed, all that its output depends on, and the places that this comes from."""
    bounds = [*np.flatnonzero(batch.starts), batch.starts.size]
    keys = list(zip(batch.ids.flat, batch.positions.flat, batch.real.flat, strict=True))
    result = {}
    for start, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        needed = [place for place in range(start, end) if batch.needed.flat[place]]
        for place in range(needed[0], needed[-1] + 1) if needed else ():
            result[place] = tuple(keys[needed[0] : place + 1]), range(needed[0], place + 1)
    return result


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 14))
def test_each_distinct_prefix_has_one_token_whose_slots_are_that_prefix(seed, rows, length):
    batch = random_batch(seed, rows, length)
    expected, tree = contexts(batch), build_tree(batch)
    if not expected:
        assert tree is None
        return
    assert set(np.flatnonzero(tree.place_tokens != SKIPPED)) == expected.keys()
    assert len(tree.token_places) == len({context for context, _ in expected.values()})
    document_starts = np.repeat(np.cumsum(tree.document_lengths) - tree.document_lengths, tree.branch_lengths)
    for place, (context, places) in expected.items():
        token = tree.place_tokens[place]
        assert expected[tree.token_places[token]][0] == context
        seen = tree.slot_tokens[document_starts[token] : tree.token_slots[token] + 1]
        assert seen.tolist() == tree.place_tokens[places].tolist()
    assert tree.scores == sum(len(expected[place][0]) for place in tree.token_places)


def test_counts_are_rounded_to_few_sizes_and_by_little():
    sizes = {count: rounded(count, 6) for count in range(1, 20_000)}
    assert all(count <= size < 1.1 * count + 48 and size % 48 == 0 for count, size in sizes.items())
    assert len({rounded(count) for count in range(8193, 16385)}) == 32


@pytest.mark.parametrize("window", [0, 7])
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_attention_over_a_tree_and_over_each_part_of_it(seed, in_graph, holes, window):
    """Context parallelism asks for the parts: some queries, and the keys up to the last of them."""
    batch = random_batch(seed, 6, 70, holes and not in_graph)
    plan = PLANNER.plan_for_graph(PLANNER.tree(batch), batch, 400) if in_graph else PLANNER.plan(batch, always=True)
    assert plan.tree.shares
    documents, tokens = plan.on_device(torch.device("cpu"), False).documents, plan.sizes.tokens
    visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    for place, (_, places) in contexts(batch).items():
        keys = [key for key in places[-window:] if batch.real.flat[key]]
        visible[plan.tree.place_tokens[place], plan.tree.place_tokens[keys]] = True

    torch.manual_seed(seed)
    q, dout = torch.randn(2, 1, tokens, 4, 8, dtype=torch.float64)
    k, v = torch.randn(2, 1, tokens, 2, 8, dtype=torch.float64)
    sinks, scoring = torch.randn(4, dtype=torch.float64), ScoreOptions(0.4, window)
    used = torch.arange(tokens) <= plan.tree.place_tokens.max()
    dout = dout * used[:, None, None]
    for first, end in [(0, tokens), (0, 37), (37, 66), (66, tokens)]:
        leaves = [x.clone().requires_grad_() for x in (q[:, first:end], k[:, :end], v[:, :end], sinks)]
        keys, values = (x.repeat_interleave(2, dim=2) for x in leaves[1:3])
        scores = torch.einsum("bqhd,bkhd->bhqk", leaves[0], keys).mul(0.4)
        scores = scores.masked_fill(~visible[first:end, :end], -torch.inf)
        weights = torch.cat([scores, leaves[3].view(1, 4, 1, 1).expand(1, 4, end - first, 1)], -1).softmax(-1)
        expected = torch.einsum("bhqk,bkhd->bqhd", weights[..., :-1], values)
        inputs = [leaf.detach() for leaf in leaves]
        results = function.forward(*inputs, documents, scoring)
        torch.testing.assert_close(results[0][:, used[first:end]], expected[:, used[first:end]])
        gradients = function.backward(dout[:, first:end], *inputs, *results, documents, scoring)
        torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, dout[:, first:end]))

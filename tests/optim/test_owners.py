"""The plan of a whole-matrix update."""

import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import gradloom
from gradloom.core.axes import Grid
from gradloom.core.boxes import flat_boxes
from gradloom.optim.matrices.owners import ROUND_ELEMENTS, Holding, Matrices, plan
from gradloom.sharding.owners import describe
from gradloom.sharding.placement import default_bucket_mib, locate, place


def _spread(name, shape, edges):
    spans = pairwise(edges)
    boxes = {rank: flat_boxes(shape, *span) for rank, span in enumerate(spans) if span[0] < span[1]}
    return Matrices(name, shape, [shape[-2:]], {rank: Holding(found, found) for rank, found in boxes.items()})


@given(
    st.lists(st.lists(st.integers(1, 6), min_size=2, max_size=3), min_size=1, max_size=6), st.integers(1, 5), st.data()
)
def test_every_element_goes_out_once_and_comes_back(shapes, ranks, data):
    params = []
    for at, shape in enumerate(map(tuple, shapes)):
        inner = data.draw(st.lists(st.integers(0, math.prod(shape)), min_size=ranks - 1, max_size=ranks - 1))
        params.append(_spread(str(at), shape, [0, *sorted(inner), math.prod(shape)]))
    counts = {param.name: torch.zeros(3, *param.shape) for param in params}
    for task in (task for tasks in plan(params, ranks) for task in tasks):
        assert 0 <= task.owner < ranks and task.box.size[-2:] == task.of.shape[-2:]
        for counted, found in zip(counts[task.of.name], ({0: [task.box]}, task.sources(), task.targets()), strict=True):
            for box in (box for boxes in found.values() for box in boxes):
                counted[box.slices] += 1
    assert all(counted.eq(1).all() for counted in counts.values())


@pytest.mark.parametrize("zero", [1, 3])
def test_eight_ranks_of_llama_3_8b_are_balanced_in_every_round(zero):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    layout, weights = gradloom.Layout(zero=zero), list(model.parameters())
    described, chosen = describe(model, layout, {}, {}), set(gradloom.matrix_groups(model)[0][0]["params"])
    params = []
    for bucket in place(described, Grid(layout, 8), default_bucket_mib("cuda") * 2**20):
        for position, unit in enumerate(bucket.units):
            for member, weight in enumerate(weights[index] for index in unit.params):
                ranks = [(rank, 0) if zero == 3 else (0, rank) for rank in range(8)]
                spans = [locate(bucket, position, member, weight.numel(), *rank) for rank in ranks]
                edges = [0, *torch.tensor([stop - start for start, stop, _ in spans]).cumsum(0).tolist()]
                params += [_spread(str(id(weight)), tuple(weight.shape), edges)] * (weight in chosen)
    assert len(params) == 7 * 32
    slowest = total = 0
    for tasks in plan(params, 8):
        work, elements = Counter(), Counter()
        for task in tasks:
            work[task.owner] += task.flops
            elements[task.owner] += task.box.numel
        assert max(elements.values()) <= ROUND_ELEMENTS
        slowest, total = slowest + max(work.values()), total + work.total()
    assert slowest <= 1.2 * total / 8

"""Which forward a recomputation repeats."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradloom.model.forward_log import ForwardLog


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_layer_finds_its_own_call_inside_any_number_of_reentrant_checkpoints(depth):
    log, repeated = ForwardLog(), []

    def layer(x, depth):
        if depth:
            return checkpoint(layer, x, depth - 1, use_reentrant=True)
        repeated.append((int(x), log.repeated(default=None)))
        return x * 2

    losses = []
    for call in range(3):
        losses.append(layer(torch.tensor(float(call), requires_grad=True), depth))
        log.note(call)
    assert repeated == [(call, None) for call in range(3)]
    repeated.clear()
    losses[1].backward()
    (losses[0] + losses[2]).backward()
    assert repeated == [(call, call) for call in (1, 2, 0) for _ in range(depth)]

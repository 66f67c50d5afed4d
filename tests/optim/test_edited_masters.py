"""Edits by hand of a bf16 weight and of its fp32 master."""

import pytest
import torch
from torch import nn

import gradloom
from gradloom import GradloomError

EDITS = {
    "data": lambda tensor: tensor.data.mul_(0.5),
    "in place": lambda tensor: tensor.mul_(0.5),
    "view": lambda tensor: tensor.view(-1)[:].mul_(0.5),
    "foreach": lambda tensor: torch._foreach_mul_([tensor], 0.5),
}


def stepped():
    model = nn.Linear(4, 4)
    engine = gradloom.parallelize(model, dtype=torch.bfloat16, device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return engine, optimizer.param_groups[0]["params"][0], optimizer


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("weight_first", [True, False])
def test_editing_a_weight_and_its_master_is_refused(edit, weight_first):
    engine, master, _optimizer = stepped()
    with torch.no_grad():
        for tensor in (engine.model.weight, master) if weight_first else (master, engine.model.weight):
            edit(tensor)
    with pytest.raises(GradloomError, match="weight was changed both"):
        engine.model(torch.ones(2, 4))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_of_one_parameters_master_and_anothers_weight_both_count(edit):
    engine, master, _optimizer = stepped()
    expected = {"weight": master.clone() / 2, "bias": engine.model.bias.detach().float() / 2}
    with torch.no_grad():
        edit(master)
        edit(engine.model.bias)
    torch.testing.assert_close(engine.full_state_dict(), expected, rtol=0, atol=0)

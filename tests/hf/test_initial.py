"""A large block is initialised one layer at a time, with the values that it would get at once."""

import pytest
import torch
import transformers

from gradloom.hf import initial
from tests.checkpoint.architectures import tiny_config


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe", "mamba2", "gpt_oss", "qwen3_next"])
@pytest.mark.tiers(quick=2, slow=4)
def test_dividing_a_block_changes_no_value_and_takes_less_memory(monkeypatch, kind):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind))
    at_once = dict(initial.initial_values(model, seed=3))
    monkeypatch.setattr(initial, "_SMALL_PART_BYTES", 0)
    torch.testing.assert_close(dict(initial.initial_values(model, seed=3)), at_once, rtol=0, atol=0)
    made = []
    monkeypatch.setattr(initial, "_blank", lambda meta, blank=initial._blank: made.append(meta) or blank(meta))
    name = next(name for name in at_once if ".1." in name and name.endswith("weight") and at_once[name].ndim == 1)
    assert torch.equal(dict(initial.initial_values(model, seed=3, only={name}))[name], at_once[name])
    assert all(meta.ndim == 1 for meta in made)

"""A large block is initialised one layer at a time, with the values that it would get at once."""

import pytest
import torch
import transformers

from gradloom.hf import initial
from gradloom.hf.lora import add_lora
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


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_stack_of_experts_or_a_lora_factor_takes_only_its_own_memory(monkeypatch, kind):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind))
    model = add_lora(model, base="", rank=2, alpha=1.0, dropout=0.0, targets=())
    monkeypatch.setattr(initial, "_SMALL_PART_BYTES", 0)
    monkeypatch.setattr(initial, "_LARGE_STACK_BYTES", 0)
    values = dict(initial.initial_values(model, seed=3))
    up, down = [name for name in values if ".1." in name and values[name].ndim == 3]
    factor = next(name for name in values if ".1.mlp.experts" in name and "lora_A" in name)
    assert not torch.equal(values[up].flatten()[:8], values[down].flatten()[:8])
    assert values[down].std() == pytest.approx(model.config.initializer_range, rel=0.2)
    made = []
    monkeypatch.setattr(initial, "_blank", lambda meta, blank=initial._blank: made.append(meta) or blank(meta))
    for name, stacks in ((down, 1), (factor, 0)):
        made.clear()
        assert torch.equal(dict(initial.initial_values(model, seed=3, only={name}))[name], values[name])
        assert sum(meta.ndim == 3 for meta in made) == stacks

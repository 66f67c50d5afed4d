"""LoRA's default targets, which are the same in every architecture."""

import copy
import re

import peft
import pytest
import torch
from torch import nn

import gradloom
from gradloom.core.errors import UsageError
from gradloom.hf.lora import add_lora
from gradloom.model.adapters import wrappers
from gradloom.model.experts import find_expert_stacks
from gradloom.model.info import ModelInfo
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import causal_kinds, tiny_model
from tests.tiny import own_loss, text, tiny

MOES = ("mixtral", "gpt_oss", "deepseek_v3", "qwen2_moe", "granitemoe", "phimoe")


def adapted(model, targets=(), **settings):
    settings = {"rank": 4, "alpha": 8.0, "dropout": 0.0} | settings
    model = add_lora(model, base="base", targets=targets, **settings)
    for name, param in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(param, std=0.1)
    return model


def expert_ranks(model):
    layer = ModelInfo.of(model).moe_layers[-1]
    return {wrapper.parameter_name: (wrapper.r["default"], wrapper.scaling["default"]) for wrapper in layer.adapters}


@pytest.mark.parametrize("kind", MOES)
@pytest.mark.tiers(quick=3, thorough=3)
def test_experts_get_the_same_adapters_in_every_family_and_peft_loads_them(tmp_path, kind):
    model = adapted(tiny(kind), dropout=0.1)
    assert expert_ranks(model) == {"gate_up_proj": (4, 2.0), "down_proj": (2, 2.0)}
    assert not any(map(wrappers, ModelInfo.of(model).routers.values()))
    assert any(isinstance(module, nn.Dropout) and module.p == 0.1 for module in model.modules())
    engine = gradloom.parallelize(model.eval(), device="cpu")
    engine.export(tmp_path, lora="adapter")
    loaded = peft.PeftModel.from_pretrained(tiny(kind), tmp_path)
    torch.testing.assert_close(loaded(**text()).logits, model(**text()).logits, atol=1e-5, rtol=1e-5)
    with model.disable_adapter():
        torch.testing.assert_close(model(**text()).logits, tiny(kind).eval()(**text()).logits, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", MOES[:3])
def test_targets_name_experts_as_they_name_an_mlps_layers(kind):
    assert list(expert_ranks(adapted(tiny(kind), ["down_proj"]))) == ["down_proj"]
    assert not expert_ranks(adapted(tiny(kind), ["o_proj"]))
    default, with_head = (
        dict(adapted(tiny(kind), x).named_parameters()) for x in (["all-linear"], ["all-linear", "lm_head"])
    )
    assert {name for name in with_head.keys() ^ default.keys() if "lm_head" not in name} == set()
    assert len(with_head) == len(default) + 2
    with pytest.raises(UsageError, match="no layer named 'nothing'"):
        adapted(tiny(kind), ["o_proj", "nothing"])


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ((), {"experts.input": 2, "experts.output": 2, "mlp.input": 4, "mlp.output": 2}),
        (["down_proj"], {"mlp.output": 2}),
        (["input_linear"], {"experts.input": 2, "mlp.input": 4}),
    ],
    ids=["default", "down_proj", "input_linear"],
)
@pytest.mark.tiers(thorough=1)
def test_so_do_experts_that_run_their_own_code(targets, expected):
    stacks = [stack for stack in find_expert_stacks(adapted(tiny_model("jetmoe"), targets)) if stack.adapters]
    ranks = {re.search(r"(\w+\.\w+)_linear", stack.name)[1]: stack.adapters[0].r["default"] for stack in stacks}
    assert ranks == expected and {stack.adapters[0].scaling["default"] for stack in stacks} == {2.0}


def test_a_run_of_an_earlier_release_keeps_the_adapters_that_peft_chose():
    assert expert_ranks(adapted(tiny("mixtral"), adapt_all_experts=False)) == {
        "gate_up_proj": (8, 2.0),
        "down_proj": (4, 2.0),
    }
    assert not expert_ranks(adapted(tiny("gpt_oss"), adapt_all_experts=False))


@pytest.mark.slow
@pytest.mark.parametrize("kind", causal_kinds())
def test_every_default_adapter_trains_on_packed_weights(kind):
    from gradloom.hf.loading import _auto_class

    try:
        model = tiny_model(kind).eval()
        batch = text(length=8)
        own_loss(model, batch)
    except Exception:
        pytest.skip("no tiny model of it runs")
    if _auto_class(model.config) is None:
        pytest.skip("the trainer doesn't take it")
    model = adapted(model).eval()
    assert all(len(layer.adapters) == 2 for layer in ModelInfo.of(model).moe_layers)
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, quantize="nf4", device="cpu")
    plain.load_state_dict(engine.full_state_dict())
    engine.forward_backward(own_loss, [batch])
    expected = plain_gradients(plain, own_loss, [batch])[1]
    assert_gradients_equal(engine.full_gradients(), expected, rtol=1e-4, floor=1e-6)
    # Reformer's reversible layers give no gradient while its embedding is frozen, under plain peft too.
    assert any("lora_A" in name for name in expected) != (kind == "reformer")

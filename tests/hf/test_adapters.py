"""Adapters against peft's own save_pretrained, and merges against its merge_and_unload."""

import copy
import json

import pytest
import torch
import transformers

import gradloom
from gradloom.core.errors import UsageError
from gradloom.hf.export.export import export_checkpoint
from tests.checkpoint.architectures import tiny_model
from tests.checkpoint.common import assert_same, files, llama, tensors_in

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Q = {"target_modules": ["q_proj"]}
LORAS = {
    "modules_to_save": Q | {"modules_to_save": ["lm_head", "norm"]},
    "tied_copies": Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "tokens": Q | {"trainable_token_indices": [3, 30]},
    "biases": Q | {"bias": "all"},
    "resized": Q,
    "experts": {"target_modules": "all-linear"},
    "transposed_experts": Q | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "dora": Q | {"use_dora": True, "task_type": "CAUSAL_LM"},
    "two": Q,
}
MERGED = [case for case in LORAS if case not in ("dora", "two")]


def adapted(folder, case):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if case == "resized":
        base.resize_token_embeddings(40)
    if case == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    elif case == "p_tuning":
        config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=4)
    elif case == "ia3":
        config = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    else:
        config = peft.LoraConfig(r=2, lora_alpha=5, **LORAS[case])
    model = peft.get_peft_model(base, config)
    if case == "two":
        model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["v_proj"]))
    with torch.no_grad():
        for param in model.parameters():
            param += param.requires_grad * torch.randn_like(param) / 10
    return model


def save_base(folder, case):
    kind = {"experts": "qwen3_moe", "transposed_experts": "gpt_oss"}.get(case)
    (tiny_model(kind) if kind else llama(attention_bias=True)).save_pretrained(folder / "base")


def export_both_ways(folder, case, kind):
    engine = gradloom.parallelize(adapted(folder, case), gradloom.Layout(zero=3))
    engine.export(folder / "live", lora=kind)
    engine.save(folder / "checkpoint")


def exported(ranks, folder, case, kind):
    save_base(folder, case)
    ranks.run(2, export_both_ways, folder, case, kind)
    export_checkpoint(folder / "checkpoint", folder / "later", lora=kind)
    assert files(folder / "later") == files(folder / "live")
    return folder / "live"


def without_order(file):
    return {key: sorted(value) if isinstance(value, list) else value for key, value in json.loads(file).items()}


@pytest.mark.parametrize("case", [*LORAS, "prompt", "ia3"])
@pytest.mark.tiers(quick="dora")
def test_an_adapter_is_what_peft_saves(ranks, tmp_path, case):
    ours, theirs = exported(ranks, tmp_path, case, "adapter"), tmp_path / "theirs"
    adapted(tmp_path, case).save_pretrained(theirs)
    assert files(ours).keys() == files(theirs).keys() - {"README.md"}
    for config in theirs.rglob("adapter_config.json"):
        name = config.relative_to(theirs)
        assert without_order((ours / name).read_bytes()) == without_order(config.read_bytes())
        assert_same(tensors_in((ours / name).parent), tensors_in(config.parent))
    export_checkpoint(tmp_path / "checkpoint", ours, lora="adapter")
    assert files(ours) == files(tmp_path / "later")


@pytest.mark.parametrize("case", MERGED)
@pytest.mark.tiers(quick="embedding")
def test_a_merged_export_computes_what_the_adapted_model_did(ranks, tmp_path, case):
    ours, ids = exported(ranks, tmp_path, case, "merged"), torch.tensor([[3, 9, 30, 4]])
    model = adapted(tmp_path, case).eval()
    merged, report = transformers.AutoModelForCausalLM.from_pretrained(ours, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(merged(ids).logits, model(ids).logits)
    if case not in ("modules_to_save", "embedding"):  # They untie the head, which peft's merge overlooks.
        copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "theirs")
        torch.testing.assert_close(tensors_in(ours), tensors_in(tmp_path / "theirs"))


def test_an_adapter_that_peft_computes_is_refused_with_a_remedy_that_works(tmp_path):
    save_base(tmp_path, "p_tuning")
    engine = gradloom.parallelize(adapted(tmp_path, "p_tuning"), gradloom.Layout(zero=3), device="cpu")
    with pytest.raises(UsageError, match=r"engine\.gathered"):
        engine.export(tmp_path / "out", lora="adapter")
    with engine.gathered():
        engine.model.save_pretrained(tmp_path / "out", is_main_process=engine.rank == 0)
    adapted(tmp_path, "p_tuning").save_pretrained(tmp_path / "theirs")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))

"""A Trainer that starts from the meta device, or from a stock Trainer's checkpoint."""

from unittest.mock import patch

import pytest
import torch
import transformers

import gradloom
from gradloom import Layout, UsageError
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.loading import find_model
from gradloom.testing import assert_gradients_equal
from tests.hf.trainers import make, on_rank, weights
from tests.tiny import tiny

pytest.importorskip("trl")


def _from_meta(folder, layout, how):
    import peft

    start = str(folder / "start")
    given = {"ref_model": None}
    stored = start

    def load(path):
        if layout is None:
            return transformers.AutoModelForCausalLM.from_pretrained(path)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path))

    if how == "other reference":
        given["ref_model"] = load(folder / "other")
    model = start if how == "by name" else load(start)

    if how == "lora" and layout:
        model, found = assemble(find_model(start), lora=Lora(rank=2, alpha=8, targets=("q_proj",)))
        stored = found.tensors
    elif how == "lora":
        given["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj"])

    def parallelize(model, *args, **kwargs):
        assert all(param.is_meta for name, param in model.named_parameters() if "lora_" not in name)
        return gradloom.parallelize(model, *args, **kwargs)

    with patch("gradloom.hf.trainer.trainer.parallelize", parallelize):
        trainer = make("DPOTrainer", folder, layout, {"weights": stored}, model=model, given=given, max_steps=2)
    if how == "lora":
        state = {key: torch.full_like(value, 0.1) for key, value in weights(trainer).items() if "lora_A" in key}
        trainer.model.load_state_dict(state, strict=False)
    trainer.train()
    return weights(trainer)


@pytest.mark.parametrize("how", ["own reference", "other reference", "by name", "lora"])
@pytest.mark.tiers(thorough=1)
def test_a_policy_and_its_reference_load_from_the_meta_device(ranks, how, tmp_path):
    tiny().save_pretrained(tmp_path / "start")
    tiny(seed=1).save_pretrained(tmp_path / "other")
    expected = on_rank(_from_meta, tmp_path, None, how)
    for found in ranks.run(2, on_rank, _from_meta, tmp_path, Layout(zero=3), how):
        assert_gradients_equal(found, expected)


def _train(folder, layout, kind, checkpoint=None):
    import peft

    lora = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])} if kind == "lora" else {}
    model = tiny("qwen3_moe" if kind == "moe" else "llama", tie_word_embeddings=True)
    settings = {"save_strategy": "steps", "save_steps": 1}
    trainer = make("SFTTrainer" if lora else "Trainer", folder, layout, model=model, given=lora, **settings)
    trainer.train(resume_from_checkpoint=checkpoint)
    return weights(trainer)


@pytest.mark.parametrize(
    ("layout", "kind"), [(Layout(zero=3), ""), (Layout(tp=2), "lora"), (Layout(ep=2), "moe")], ids=str
)
@pytest.mark.tiers(thorough=1)
def test_a_stock_trainers_checkpoint_resumes(ranks, layout, kind, tmp_path):
    expected = on_rank(_train, tmp_path / "stock", None, kind)
    for found in ranks.run(2, on_rank, _train, tmp_path / "ours", layout, kind, str(tmp_path / "stock/checkpoint-1")):
        assert_gradients_equal(found, expected)


def _with_twice_the_samples(folder, checkpoint):
    trainer = make("Trainer", folder, Layout(zero=3), gradient_accumulation_steps=4)
    with pytest.raises(UsageError, match=r"had 8 samples, and now has 16.*gradient_accumulation_steps=2"):
        trainer.train(resume_from_checkpoint=checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_stock_checkpoint_is_refused_with_another_number_of_samples_in_a_step(ranks, processes, tmp_path):
    if processes == 1:
        on_rank(_train, tmp_path / "stock", None, "")
    else:
        ranks.run(processes, on_rank, _train, tmp_path / "stock", None, "")
    ranks.run(2, on_rank, _with_twice_the_samples, tmp_path / "ours", str(tmp_path / "stock/checkpoint-1"))

"""Models that start from a checkpoint, an adapter or a longer tokenizer, and what their exports compute."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

import gradloom
from gradloom.checkpoint.export.documents import add_stop_tokens
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer
from gradloom.hf.assembly import Lora, assemble, freeze_matching
from gradloom.hf.loading import find_model, load_tokenizer, tokenizer_of
from gradloom.hf.stored import weights_digest
from gradloom.hf.vocabulary import fit_tokenizer
from tests.checkpoint.architectures import tiny_model
from tests.checkpoint.common import assert_same, assert_same_model, engine_for, llama, tensors_in

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZE = len(byte_tokenizer())
IDS = torch.tensor([[40, 41, 42, 43, 44, 45]])
WITH_NEW = torch.tensor([[40, SIZE, 42, SIZE + 1, 44, SIZE]])


def save_base(folder, model=None):
    (model or llama(vocab_size=SIZE)).save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    return folder / "base"


def longer_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"])
    return tokenizer


def trained(engine, ids=IDS):
    optimizer = engine.optimizer(torch.optim.AdamW, lr=3e-2)
    for _ in range(2):
        engine.forward_backward(gradloom.causal_lm_loss, [{"input_ids": ids}])
        optimizer.step()
        optimizer.zero_grad()
    return engine


def loss_of(model, ids=IDS):
    with torch.no_grad():
        if engine := gradloom.Engine.of(model):
            return float(engine.evaluate(gradloom.causal_lm_loss, [{"input_ids": ids}]).loss)
        return float(model.eval()(input_ids=ids, labels=ids).loss)


def close(value):
    return pytest.approx(value, rel=1e-5)


def grow_and_train(folder, layout, lora):
    tokenizer = longer_tokenizer()
    engine = engine_for(fit_tokenizer(find_model(str(folder / "base")), tokenizer), layout, lora=lora)
    engine.export(folder / "start")
    trained(engine, WITH_NEW).export(folder / "merged", tokenizer=tokenizer)
    if lora:
        engine.export(folder / "adapter", tokenizer=tokenizer, lora="adapter")
    return loss_of(engine.model, WITH_NEW)


@pytest.mark.parametrize("layout", [{"zero": 1}, {"zero": 3}, {"tp": 2}, {"weight_shards": 2}])
@pytest.mark.parametrize("lora", [None, Lora(rank=2)])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.tiers(
    quick="False-lora1-layout2",
    thorough=["True-None-layout3", "True-lora1-layout1", "False-None-layout0", "False-None-layout3"],
)
def test_added_tokens_get_rows_that_are_trained_and_exported(ranks, tmp_path, layout, lora, tied):
    base = save_base(tmp_path, llama(vocab_size=SIZE, tie_word_embeddings=tied))
    loss = ranks.run(2, grow_and_train, tmp_path, layout, lora)[0]
    before, start, after = (tensors_in(folder) for folder in (base, tmp_path / "start", tmp_path / "merged"))
    assert before.keys() == start.keys() == after.keys()
    for name in (name for name in before if len(before[name]) == SIZE):
        assert_same(start[name], torch.cat([before[name], before[name].double().mean(0).float().expand(2, -1)]))
        assert (after[name][SIZE:] != start[name][SIZE:]).any(1).all()
        assert torch.equal(after[name][:SIZE], before[name]) == bool(lora)
    assert loss_of(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), WITH_NEW) == close(loss)
    if lora:
        assert loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), WITH_NEW) == close(loss)
        for again in (None, lora):
            source = fit_tokenizer(find_model(str(tmp_path / "adapter")), longer_tokenizer())
            assert loss_of(engine_for(source, lora=again).model, WITH_NEW) == close(loss)


def test_which_tokens_are_new(tmp_path):
    source = find_model(str(save_base(tmp_path, llama(vocab_size=SIZE + 1))))
    assert fit_tokenizer(source, byte_tokenizer()) == source
    grown = fit_tokenizer(source, longer_tokenizer())
    assert (grown.new_tokens, grown.added_rows, grown.config.vocab_size) == ((SIZE, SIZE + 1), 1, SIZE + 2)
    assert f"grow from {SIZE + 1} to {SIZE + 2}" in assemble(grown)[1].notes[0]
    with pytest.raises(UsageError, match="lm_head can't have both"):
        assemble(grown, lora=Lora(rank=2, targets=["lm_head"]))
    (tokenizer := longer_tokenizer()).image_token = "<b>"
    assert fit_tokenizer(source, tokenizer).added_rows == 0


def test_a_checkpoint_or_a_run_is_a_model(tmp_path):
    engine = engine_for(save_base(tmp_path, tiny_model("mixtral")), extend=gradloom.add_mtp)
    add_stop_tokens(engine.model, [7])
    engine.save(tmp_path / "run/checkpoints/step_1")
    trained(engine).save(tmp_path / "run/checkpoints/step_2")
    engine.export(tmp_path / "expected")
    shutil.rmtree(tmp_path / "base")
    for path in (tmp_path / "run", tmp_path / "run/checkpoints/step_2"):
        engine_for(path, extend=gradloom.add_mtp).export(tmp_path / "out")
        assert_same_model(tmp_path / "out", tmp_path / "expected")
        for name in (str(path), tokenizer_of(find_model(str(path)))):
            assert load_tokenizer(name).get_vocab() == byte_tokenizer().get_vocab()
    source = find_model(str(tmp_path / "run"))
    assert_same(assemble(source, extend=gradloom.add_mtp, on_cpu=True)[0].state_dict(), engine.full_state_dict())
    older = find_model(str(tmp_path / "run/checkpoints/step_1"))
    assert weights_digest(source.weights) != weights_digest(older.weights)
    with pytest.raises(UsageError, match="gradloom export"):
        assemble(source, lora=Lora(rank=2))
    with pytest.raises(UsageError, match="Build it as that run did"):
        assemble(source, extend=lambda model: gradloom.add_mtp(model, 2))
    with next(source.checkpoint.glob("rank*")).open("r+b") as stream:
        stream.write(b"?")
    with pytest.raises(gradloom.DamagedCheckpoint):
        find_model(str(tmp_path / "run"))


def read_in_parts(path, layout):
    return engine_for(path, layout).full_state_dict()


@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2}])
@pytest.mark.tiers(quick=1)
def test_ranks_read_their_parts_of_a_checkpoint(ranks, tmp_path, layout):
    engine = engine_for(save_base(tmp_path))
    engine.save(tmp_path / "checkpoint")
    assert_same(ranks.run(2, read_in_parts, tmp_path / "checkpoint", layout)[0], engine.full_state_dict())


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.thorough
def test_an_adapter_that_peft_saved_is_merged_in_or_trained_further(tmp_path, kind):
    base = save_base(tmp_path, tiny_model(kind, tie_word_embeddings=True))
    options = {"target_modules": "all-linear", "modules_to_save": ["lm_head"], "task_type": "CAUSAL_LM"}
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(r=2, **options))
    with torch.no_grad():
        for param in theirs.parameters():
            param += param.requires_grad * torch.randn_like(param) / 10
    theirs.save_pretrained(adapter := tmp_path / "adapter")
    source = find_model(str(adapter))
    assert tokenizer_of(source) == str(base)

    for lora in (None, Lora(rank=4, merge=True)):
        engine_for(source, lora=lora).export(tmp_path / "merged")
        assert loss_of(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")) == close(loss_of(theirs))
    assert loss_of(assemble(source, lora=Lora(rank=2), on_cpu=True)[0]) == close(loss_of(theirs))
    engine = engine_for(source, lora=Lora(rank=2))
    engine.export(tmp_path / "same", lora="adapter")
    assert_same(tensors_in(tmp_path / "same"), tensors_in(adapter))
    add_stop_tokens(engine.model, [7])
    trained(engine).save(tmp_path / "checkpoint")
    engine_for(tmp_path / "checkpoint", lora=Lora(rank=2)).export(tmp_path / "next", lora="adapter")
    assert loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "next")) == close(loss_of(engine.model))
    assert loss_of(engine_for(tmp_path / "checkpoint").model) == close(loss_of(engine.model)) != loss_of(theirs)
    assert 7 in GenerationConfig.from_pretrained(tmp_path / "next").eos_token_id


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    base, adapter = save_base(tmp_path), tmp_path / "adapter"
    engine_for(base, lora=Lora(rank=2)).export(adapter, lora="adapter")
    with pytest.raises(UsageError, match="Pass --lora-rank 2"):
        engine_for(adapter, lora=Lora(rank=4))
    with pytest.raises(UsageError, match="no rows for 2 of"):
        engine_for(fit_tokenizer(find_model(str(adapter)), longer_tokenizer()), lora=Lora(rank=2))
    llama(vocab_size=SIZE, num_hidden_layers=3).save_pretrained(tmp_path / "deeper")
    llama(vocab_size=SIZE, num_hidden_layers=1).save_pretrained(tmp_path / "shallower")
    llama(vocab_size=SIZE, hidden_size=8).save_pretrained(tmp_path / "narrower")
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"target_modules": "all-linear"}
    for changes, message in [
        ({"base_model_name_or_path": str(tmp_path / "deeper")}, r"no value for .*layers\.2"),
        ({"base_model_name_or_path": str(tmp_path / "shallower")}, r"that has no .*layers\.1"),
        ({"base_model_name_or_path": str(tmp_path / "narrower")}, "does not fit its base model"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "--base-model of .*, or correct base_model_name_or_path"),
        ({"base_model_name_or_path": str(adapter)}, "is an adapter itself"),
        ({"init_lora_weights": "pissa"}, "changes the base model's weights"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(config | changes))
        with pytest.raises(UsageError, match=message):
            engine_for(adapter)


@pytest.mark.parametrize(("kind", "targets"), [("gemma3", ["q_proj"]), ("qwen3_5", [])])
def test_lora_leaves_a_tower_alone(tmp_path, kind, targets):
    base = save_base(tmp_path, tiny_model(kind, "AutoModelForImageTextToText"))
    engine = trained(engine_for(base, lora=Lora(rank=2, targets=targets)))
    engine.export(tmp_path / "adapter", lora="adapter")
    engine.export(tmp_path / "merged")
    assert all("language_model" in name for name in tensors_in(tmp_path / "adapter"))
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(base).keys()
    adapted = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), tmp_path / "adapter")
    for model in (adapted, AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")):
        assert loss_of(model) == close(loss_of(engine.model))
    if kind == "qwen3_5":  # The text-only class has other names, and must not load as if it had no adapter.
        with pytest.raises(ValueError, match="excluded"):
            peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


def test_freezing_by_name():
    model = llama(num_hidden_layers=11)
    frozen = freeze_matching(model, ["lm_head", "layers.1", "layers.[23].*norm"])
    assert frozen == [name for name, param in model.named_parameters() if not param.requires_grad]
    assert "model.embed_tokens.weight" in frozen and len(frozen) == 1 + 9 + 4
    for patterns, message in [(["layers.0", "embed"], "'embed' matches no parameter"), (["*"], "nothing to train")]:
        with pytest.raises(UsageError, match=message):
            freeze_matching(model, patterns)
    assert frozen == [name for name, param in model.named_parameters() if not param.requires_grad]


def test_frozen_weights_come_out_unchanged(tmp_path):
    base = save_base(tmp_path)
    for lora in (None, Lora(rank=2)):
        trained(engine_for(base, lora=lora, freeze=["layers.0"])).export(tmp_path / "out")
        before, after = tensors_in(base), tensors_in(tmp_path / "out")
        for name in (name for name in before if "proj" in name):
            assert torch.equal(before[name], after[name]) == (".0." in name)

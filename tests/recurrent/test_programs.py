"""Hybrids, and the multimodal classes that checkpoints load as, in the commands and in TRL's trainers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gradloom
from gradloom.cli.main import main
from gradloom.data import byte_tokenizer
from gradloom.testing import assert_gradients_equal
from gradloom.train.run import train
from tests.hf import trainers
from tests.loss.test_stored_mtp import ONE_DEPTH, write_checkpoint
from tests.recurrent.families import build, skip_if_missing
from tests.recurrent.test_calls import check, padding_free
from tests.recurrent.test_families import batches
from tests.tiny import own_loss
from tests.train.conftest import files, settings  # noqa: F401
from tests.train.support import column, plain_chat_gradients, weights

pytestmark = pytest.mark.slow

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWERS = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "llama4": _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
}


def multimodal(family, **changes):
    text = build(family, pad_token_id=0, **changes)
    config = transformers.AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=_TOWERS[family])
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    model.to(text.dtype).get_decoder().base_model.load_state_dict(text.base_model.state_dict())
    return model.train()


def _on_text(family, direct, **options):
    if direct:
        check(multimodal(family), own_loss, [padding_free(True)], **options)
    else:
        assert check(multimodal(family), gradloom.causal_lm_loss, batches(), **options) > 0.1


@pytest.mark.parametrize("way", ["direct", "zero", "cp", "tp", "pp"])
@pytest.mark.parametrize("family", _TOWERS)
def test_a_multimodal_class_on_text(ranks, family, way):
    ranks.run(2, _on_text, family, way == "direct", **{} if way == "direct" else {way: 2})


def saved(model, folder):
    model.float().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


MODELS = {
    "qwen3_5": lambda: multimodal("qwen3_5", vocab_size=260),
    "gemma4": lambda: multimodal("gemma4", vocab_size=260, vocab_size_per_layer_input=260, initializer_range=0.02),
    "nemotron_h": lambda: build("nemotron_h", vocab_size=260),
}


@pytest.mark.parametrize("family", MODELS)
def test_the_commands(family, settings, files, tmp_path, capsys):  # noqa: F811
    model = MODELS[family]()
    source = saved(model, tmp_path / "source")
    chats = files / "chat.jsonl"
    common = {"model": source, "data": (str(chats),), "seq_len": 128}
    first = settings("first", **common, steps=2, save_interval=1, nproc=2, tp=2)
    assert train(first) == 0
    assert weights(first).keys() == load_file(f"{source}/model.safetensors").keys()
    resumed = settings("first", **common, steps=3, nproc=2, cp=2)
    assert train(resumed) == 0
    assert column(resumed, "step") == [1, 2, 3]
    arguments = ["--model", source, "--data", str(chats), "--cache-dir", str(files / "cache"), "--seq-len", "128"]
    assert main(["verify", *arguments, "--nproc", "2", "--tp", "2"]) == 0
    capsys.readouterr()
    assert main(["eval", *arguments]) == 0
    loss, _ = plain_chat_gradients(model, map(json.loads, chats.read_text().splitlines()))
    assert f"{loss:.4f}" in capsys.readouterr().out
    assert main(["plan", "--model", source]) == 0


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "granite4"])
def test_the_default_lora(family, quantize, settings, files, tmp_path):  # noqa: F811
    sizes = {"vocab_size": 260, "hidden_size": 64} | ({"mamba_d_head": 16} if family == "granite4" else {})
    source = saved(build(family, **sizes), tmp_path / "source")
    common = {"model": source, "data": (str(files / "chat.jsonl"),), "seq_len": 128, "lora_rank": 2, "steps": 2}
    layouts = {"alone": {}, "tp": {"nproc": 2, "tp": 2}, "cp": {"nproc": 2, "cp": 2}}
    runs = [settings(name, **common, quantize=quantize, **layout) for name, layout in layouts.items()]
    assert [train(run) for run in runs] == [0, 0, 0]
    for run in runs[1:]:
        assert column(run, "grad_norm") == pytest.approx(column(runs[0], "grad_norm"), rel=1e-3)


def test_the_head_of_a_multimodal_checkpoint_trains_as_in_its_text_model(settings, tmp_path):  # noqa: F811
    skip_if_missing("qwen4")
    head = {name: x for name, x in write_checkpoint("qwen3_5", tmp_path / "head").items() if name.startswith("mtp.")}
    changes = {"vocab_size": 260, "layer_types": ["linear_attention", "full_attention"] * 2, **ONE_DEPTH}
    full = multimodal("qwen3_5", **changes)
    text = build("qwen3_5", pad_token_id=0, **changes)
    text.lm_head.load_state_dict(full.lm_head.state_dict())
    trained = []
    for name, model in (("full", full), ("text", text)):
        file = Path(saved(model, tmp_path / name), "model.safetensors")
        save_file(load_file(file) | head, file, {"format": "pt"})
        run = settings(f"{name}-run", model=str(file.parent), mtp_head=True, steps=2, adam_eps=0.01)
        assert train(run) == 0
        assert weights(run).keys() == load_file(file).keys()
        trained.append({name: weights(run)[name] for name in head})
    assert not torch.equal(trained[0]["mtp.fc.weight"], head["mtp.fc.weight"])
    assert_gradients_equal(*trained)


def _trained(kind, family, folder, layout, **arguments):
    given = {"ref_model": build(family)} if kind == "DPOTrainer" else {}
    trainer = trainers.make(kind, folder, layout, model=build(family), given=given, max_steps=2, **arguments)
    trainer.train()
    return trainers.weights(trainer)


@pytest.mark.parametrize(
    ("kind", "family", "layout"),
    [
        ("SFTTrainer", "qwen3_5", gradloom.Layout(zero=3)),
        ("SFTTrainer", "granite4", gradloom.Layout(cp=2)),
        ("DPOTrainer", "qwen3_5", gradloom.Layout(tp=2)),
    ],
    ids=["sft", "sft-cp", "dpo"],
)
def test_trl(ranks, kind, family, layout, tmp_path):
    """The stock class gets each sample in a sequence of its own."""
    expected = trainers.on_rank(_trained, kind, family, tmp_path, None)
    flattened = {"padding_free": True, "max_length": None} if kind == "SFTTrainer" else {}
    actual = ranks.run(2, trainers.on_rank, _trained, kind, family, tmp_path, layout, **flattened)[0]
    assert_gradients_equal(actual, expected)

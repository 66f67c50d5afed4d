import errno
import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model
from torch import nn

import gradloom
from gradloom.cli.main import main
from gradloom.core.errors import GradloomError, UsageError
from gradloom.hf.export.export import export_checkpoint
from gradloom.hf.lazy import open_weights
from gradloom.testing import hostile
from tests.checkpoint.common import Net, assert_same, batch, files, hugging_face, llama, llama_loss, setup, train


def pretrained(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(model):
    return model.eval()(input_ids=batch(0, 0).view(2, -1)).logits


def train_and_export(folder, layout):
    from gradloom.data import byte_tokenizer

    engine, optimizer = setup(llama(), **layout)
    train(engine, optimizer, range(2), llama_loss)
    tokenizer = byte_tokenizer() if engine.rank == 0 else None
    engine.export(folder / "live", tokenizer=tokenizer, max_shard_size="5KB")
    engine.save(folder / "checkpoints/step_2", optimizer, tokenizer=tokenizer)
    return engine.full_state_dict()


@pytest.mark.parametrize(("size", "layout"), [(3, {"zero": 3}), (4, {"zero": 1, "tp": 2})])
@pytest.mark.tiers(quick=1)
def test_both_exports_load_with_transformers(ranks, tmp_path, capsys, size, layout):
    from transformers import AutoTokenizer

    expected = ranks.run(size, train_and_export, tmp_path, layout)[0]
    model = pretrained(tmp_path / "live")
    assert_same(model.state_dict(), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert set(open_weights(tmp_path / "live")) == set(expected) - {"lm_head.weight"}
    shards = list((tmp_path / "live").glob("*.safetensors"))
    assert len(shards) > 2 and all(sum(t.nbytes for t in load_file(file).values()) <= 5000 for file in shards)
    assert AutoTokenizer.from_pretrained(tmp_path / "live").encode("a", add_special_tokens=False)

    assert main(["export", str(tmp_path), str(tmp_path / "later"), "--max-shard-size", "5KB"]) == 0
    assert "step_2" in capsys.readouterr().out
    assert files(tmp_path / "later") == files(tmp_path / "live")


def build_on_meta(folder, layout):
    def build(**options):
        with torch.device("meta"):
            model = llama()
        return gradloom.parallelize(model, gradloom.Layout(**layout), dtype=torch.bfloat16, **options)

    with hostile():
        first = build(seed=3)
        first.export(folder)
        second = build(weights=folder)
        for engine in (first, second):
            assert_same(engine.model.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)
        assert_same(second.full_state_dict(), first.full_state_dict())


def test_a_tied_model_from_the_meta_device_does_not_depend_on_the_layout(ranks, tmp_path):
    ranks.run(3, build_on_meta, tmp_path / "a", {"zero": 3})
    ranks.run(2, build_on_meta, tmp_path / "b", {"tp": 2})
    assert files(tmp_path / "a") == files(tmp_path / "b")
    model = pretrained(tmp_path / "a")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.gpu
def test_export_from_gpus(gpu_ranks, tmp_path):
    expected = gpu_ranks.run(2, train_and_export, tmp_path, {"zero": 3})[0]
    assert_same(pretrained(tmp_path / "live").state_dict(), expected)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_models_whose_published_files_have_other_names(tmp_path, kind):

    engine, _ = setup(hugging_face(kind, "cpu"))
    engine.export(tmp_path)
    assert_same(pretrained(tmp_path).state_dict(), engine.full_state_dict())


def test_a_tie_that_the_config_does_not_declare_is_written_twice(tmp_path):
    model = llama(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    engine, _ = setup(model)
    engine.export(tmp_path)
    assert_same(pretrained(tmp_path).state_dict(), engine.full_state_dict())


def test_dtype_casts_parameters_and_sets_the_config(tmp_path):
    engine, _ = setup(llama(), dtype=torch.bfloat16)
    for dtype in (None, torch.bfloat16):
        engine.export(tmp_path, dtype=dtype)
        expected = {name: tensor.to(dtype or torch.float32) for name, tensor in engine.full_state_dict().items()}
        assert_same(pretrained(tmp_path).state_dict(), expected)


def test_a_plain_module_with_a_side_file(tmp_path):
    model = Net(norm=True)
    model.blocks[1].gradloom_export_file = "second.safetensors"
    model.blocks[1].gradloom_export_metadata = {"kind": "block"}
    engine, _ = setup(model)
    whole = engine.full_state_dict()
    engine.export(tmp_path, exclude=["unused"])
    side = {name.removeprefix("blocks."): t for name, t in whole.items() if name.startswith("blocks.1.")}
    assert_same(load_file(tmp_path / "second.safetensors"), side)
    with safe_open(tmp_path / "second.safetensors", "pt") as opened:
        assert opened.metadata()["kind"] == "block"
    other = Net(seed=1, norm=True, blocks=1)
    del other.unused
    load_model(other, tmp_path / "model.safetensors")
    assert_same(other.state_dict(), {name: whole[name] for name in other.state_dict()})
    with pytest.raises(UsageError, match="matches no tensor"):
        engine.export(tmp_path, exclude=["typo*"])
    engine.export(tmp_path, exclude=["1.*"])
    assert os.listdir(tmp_path) == ["model.safetensors"]


def with_lora(case, inject=False):
    import peft

    base = hugging_face("gpt2", "cpu") if case == "conv1d" else llama()
    options = {
        "linear": {"target_modules": "all-linear", "use_rslora": True},
        "conv1d": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
        "tied_embedding": {"target_modules": ["embed_tokens", "q_proj"]},
        "own_head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
        "dora": {"target_modules": ["v_proj"], "use_dora": True},
    }[case]
    config = peft.LoraConfig(r=2, lora_alpha=5, **options)
    model = peft.inject_adapter_in_model(config, base) if inject else peft.get_peft_model(base, config)
    with torch.no_grad():
        for param in model.parameters():
            param += param.requires_grad * torch.randn_like(param) / 10
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("case", "inject"),
    [("linear", False), ("linear", True), ("conv1d", False), ("tied_embedding", False), ("own_head", False)],
)
def test_lora_exports_compute_what_the_model_did(tmp_path, case, inject):
    import copy

    peft = pytest.importorskip("peft")
    model = with_lora(case, inject)
    expected, base = logits(model), None if inject else copy.deepcopy(model)
    engine, _ = setup(model)
    engine.save(tmp_path / "c")
    for kind in ("merged", "adapter"):
        engine.export(tmp_path / kind, lora=kind)
        export_checkpoint(tmp_path / "c", tmp_path / "again", lora=kind)
        assert files(tmp_path / "again") == files(tmp_path / kind)
    torch.testing.assert_close(logits(pretrained(tmp_path / "merged")), expected)
    base = base.unload() if case == "conv1d" else llama()
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), expected)


@pytest.mark.parametrize("kind", ["plain", "merged", "adapter"])
def test_prediction_depths_go_beside_the_model(tmp_path, kind):
    from gradloom.loss.mtp import add_mtp, find_mtp

    if kind != "plain":
        pytest.importorskip("peft")
    model = llama() if kind == "plain" else with_lora("linear")
    add_mtp(model, 2)
    expected = {name: tensor.clone() for name, tensor in find_mtp(model).state_dict().items()}
    engine, _ = setup(model)
    engine.save(tmp_path / "c")
    export_checkpoint(tmp_path / "c", tmp_path / "out", lora="adapter" if kind == "adapter" else "merged")
    later = llama(seed=1) if kind == "adapter" else pretrained(tmp_path / "out")
    add_mtp(later, 2, weights=tmp_path / "out")
    assert_same(find_mtp(later).state_dict(), expected)


def test_lora_exports_that_would_lose_something_are_refused(tmp_path):
    pytest.importorskip("peft")
    model = with_lora("dora")
    model.base_model.model.model.norm.requires_grad_(True)
    engine, _ = setup(model)
    engine.save(tmp_path / "c")
    with pytest.raises(UsageError, match="DoRA"):
        export_checkpoint(tmp_path / "c", tmp_path / "out")
    with pytest.raises(UsageError, match=r"norm\.weight is trained but is no part of the adapter"):
        engine.export(tmp_path / "out", lora="adapter")
    assert os.listdir(tmp_path) == ["c"]


@pytest.mark.parametrize("in_place", [False, True])
def test_an_export_replaces_only_an_export(tmp_path, monkeypatch, in_place):
    engine, _ = setup(llama())
    llama(seed=1).save_pretrained(out := tmp_path / "out")
    (out / "README.md").write_text("mine")
    if in_place:
        monkeypatch.chdir(out)
    before = files(out)
    with pytest.raises(UsageError, match="not an earlier export"):
        engine.export(out)
    with (
        patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")),
        pytest.raises(GradloomError, match="space"),
    ):
        engine.export(out, overwrite=True)
    assert files(out) == before and os.listdir(tmp_path) == ["out"]

    engine.export(out, overwrite=True, max_shard_size=5000)
    assert_same(pretrained(out).state_dict(), engine.full_state_dict())
    engine.export(out)
    assert set(os.listdir("." if in_place else out)) == set(before) and (out / "README.md").read_text() == "mine"
    assert json.loads((out / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_the_command_prints_a_path_as_text(tmp_path, capsys):
    setup(llama())[0].save(tmp_path / "c")
    out = tmp_path / "\x1b[2Jout"
    assert main(["export", str(tmp_path / "c"), str(out), "--tokenizer", "bytes"]) == 0
    printed = capsys.readouterr().out
    assert "[2Jout" in printed and "\x1b" not in printed and (out / "tokenizer.json").is_file()


def test_the_commands_errors(tmp_path, capsys):
    model = Net()
    model.scale.data.fill_(1e6)
    engine, _ = setup(model)
    engine.save(checkpoint := tmp_path / "c")
    out = tmp_path / "out"
    for args, message in [
        ([tmp_path / "typo", out], "no checkpoint at"),
        ([tmp_path, out], "not a gradloom checkpoint"),
        ([checkpoint, checkpoint / "model"], "is in the checkpoint"),
        ([checkpoint, out, "--max-shard-size", "big"], "such as 5GB"),
        ([checkpoint, out, "--lora", "adapter"], "no peft adapter"),
        ([checkpoint, out, "--dtype", "fp16"], "scale has values too large for fp16"),
    ]:
        assert main(["export", *map(str, args)]) == 2
        assert message in capsys.readouterr().err
    with (file := next(checkpoint.glob("rank*"))).open("r+b") as stream:
        stream.write(b"?")
    assert main(["export", str(checkpoint), str(out)]) == 1
    assert str(file) in capsys.readouterr().err and os.listdir(tmp_path) == ["c"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["plain", "experts"])
def test_the_command_never_holds_the_model(tmp_path, kind):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 42}
    if kind == "experts":
        engine, _ = setup(MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=8)))
    else:
        engine, _ = setup(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(64))))
    engine.save(tmp_path / "c")
    script = """
import re, sys, pathlib
import gradloom
from gradloom.hf.export.export import export_checkpoint
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
before = peak()
export_checkpoint(*sys.argv[1:])
print((peak() - before) // 1024)
"""
    grown = subprocess.check_output([sys.executable, "-c", script, tmp_path / "c", tmp_path / "out"], timeout=300)
    assert int(grown) < 64  # MiB, of a model of 256

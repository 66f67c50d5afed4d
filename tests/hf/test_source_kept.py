"""An export is the source checkpoint with new values."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gradloom
from gradloom.checkpoint.export.documents import add_stop_tokens
from gradloom.cli.main import main
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer
from gradloom.hf import carried, tracing
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.export.saved import SavedModel
from gradloom.hf.loading import find_model
from gradloom.hf.source import source_of, weights_for
from tests.checkpoint.architectures import tiny_model
from tests.checkpoint.common import assert_same, assert_same_model, batch, engine_for, files, llama, tensors_in
from tests.quantization.sources import FORMATS, declare

VISION = "AutoModelForImageTextToText"


def rewrite(folder, change):
    save_file(change({k: v.clone() for k, v in tensors_in(folder).items()}), folder / "model.safetensors")


def step(engine):
    optimizer = engine.optimizer(torch.optim.AdamW, lr=1e-2)
    engine.forward_backward(gradloom.causal_lm_loss, [{"input_ids": batch(0, engine.data_rank).view(2, -1) + 40}])
    optimizer.step()
    return optimizer


def train_and_export(folder, layout):
    engine = engine_for(folder / "source", layout)
    engine.save(folder / "checkpoint", step(engine), store_frozen=True)  # These tiny models are mostly tower.
    engine.export(folder / "live")
    return engine.full_state_dict()


@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2}])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl", "gemma3"])
@pytest.mark.tiers(quick="qwen3_5-layout0", thorough=["qwen3_vl-layout0", "gemma3-layout1"])
def test_a_vision_language_model_trains_on_text_and_exports_whole(ranks, tmp_path, kind, layout):
    tiny_model(kind, VISION).save_pretrained(source := tmp_path / "source")
    rewrite(source, lambda stored: stored | {"mtp.fc.weight": torch.randn(3, 5).bfloat16()})
    (source / "preprocessor_config.json").write_text('{"do_resize": false}')
    (source / "train.jsonl").write_text("not the model's")
    trained = ranks.run(2, train_and_export, tmp_path, layout)[0]
    before, after = tensors_in(source), tensors_in(tmp_path / "live")
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    for name, tensor in before.items():
        assert torch.equal(after[name], tensor) == ("language_model" not in name and "lm_head" not in name), name
    assert_same(getattr(transformers, VISION).from_pretrained(tmp_path / "live").state_dict(), trained)
    assert files(tmp_path / "live").keys() == files(source).keys() - {"train.jsonl"}
    for name in ("config.json", "preprocessor_config.json"):
        assert json.loads(files(tmp_path / "live")[name]) == json.loads(files(source)[name])
    shutil.rmtree(source)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "later")]) == 0
    assert files(tmp_path / "later") == files(tmp_path / "live")


def test_the_text_part_of_a_model_exports_whole(tmp_path):
    tiny_model("qwen3_5", VISION).save_pretrained(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    assert "visual" not in str(model)
    gradloom.parallelize(model, device="cpu").export(tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "source")


LAYOUTS = {
    "gpt2": lambda s: {k.removeprefix("transformer."): v for k, v in s.items()} | {"h.0.attn.bias": torch.ones(4, 4)},
    "qwen3": lambda s: s | {"lm_head.weight": s["model.embed_tokens.weight"].clone()},
    "qwen3_vl_moe": lambda s: {k: v.mT.contiguous() if ".experts." in k else v for k, v in s.items()},
    "mixtral": lambda s: {k.removeprefix("model."): v for k, v in s.items()},
}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_published_files_that_differ_from_save_pretrained_keep_their_layout(tmp_path, kind):
    auto = VISION if "_vl" in kind else "AutoModelForCausalLM"
    changes = {"tie_word_embeddings": True} if kind == "qwen3" else {}
    tiny_model(kind, auto, **changes).save_pretrained(source := tmp_path / "source")
    rewrite(source, LAYOUTS[kind])
    loaded = getattr(transformers, auto).from_pretrained(source)
    with torch.device("meta"):
        empty = getattr(transformers, auto).from_config(loaded.config)
    given = gradloom.parallelize(empty, weights=weights_for(empty, source), device="cpu")
    for engine in (engine_for(source), gradloom.parallelize(loaded, device="cpu"), given):
        engine.export(tmp_path / "out")
        assert_same_model(tmp_path / "out", source)


def test_parts_of_unequal_sizes_come_apart_as_they_were_stored(tmp_path):
    tiny_model("olmo_hybrid").save_pretrained(source := tmp_path / "source")
    stored = tensors_in(source)
    for first in [name for name in stored if "q_conv1d" in name]:
        names = [first.replace("q_conv1d", f"{part}_conv1d") for part in "qkv"]
        joined = torch.cat([stored[name] for name in names])
        stored |= dict(zip(names, joined.split([8, 8, len(joined) - 16]), strict=True))
    rewrite(source, lambda _: {name: tensor.clone() for name, tensor in stored.items()})
    assert len({tensor.shape for name, tensor in stored.items() if "_conv1d" in name}) == 2
    engine_for(source).export(tmp_path / "out")
    assert_same_model(tmp_path / "out", source)


@pytest.mark.parametrize("change", ["fewer_layers", "other_head"])
def test_a_model_that_is_no_longer_the_stored_one_carries_nothing_over(tmp_path, change):
    llama(tie_word_embeddings=False).save_pretrained(source := tmp_path / "source")
    if change == "fewer_layers":
        model = transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=1)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    model.save_pretrained(tmp_path / "theirs")
    gradloom.parallelize(model, device="cpu").export(tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "theirs")


def test_an_export_may_replace_its_own_source(tmp_path):
    llama().save_pretrained(source := tmp_path / "source")
    rewrite(source, lambda stored: stored | {"mtp.weight": torch.ones(2)})
    expected = {name: tensor.clone() for name, tensor in tensors_in(source).items()}
    assert "mtp.weight. An export has them unchanged" in assemble(find_model(str(source)))[1].notes[0]
    engine = engine_for(source)
    for _ in range(2):
        engine.export(source, overwrite=True, max_shard_size=5000)
    assert_same(tensors_in(source), expected)


def _with_a_large_head(folder, seed=0):
    """The head is in FP8 and in a shard of its own. Returns its values."""
    llama().save_pretrained(folder)
    parts, values = FORMATS["block-fp8"](torch.randn(1024, 1024, generator=torch.Generator().manual_seed(seed)))
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    save_file({f"mtp.proj.{leaf}": part.contiguous() for leaf, part in parts.items()}, folder / "second.safetensors")
    places = {name: file.name for file in folder.glob("*.safetensors") for name in load_file(file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    declare(folder, quant_method="fp8", weight_block_size=[128, 128])
    return values.bfloat16()


def _head_in(folder):
    return tensors_in(folder)["mtp.proj.weight"]


def _outlasting_the_source(folder, head):
    engine = engine_for(folder / "source", {"zero": 3})
    assert not any(hasattr(lazy, "value") for lazy in source_of(engine.model).carried.values()), "it is in memory"
    torch.distributed.barrier()
    if engine.rank == 0:
        shutil.rmtree(folder / "source")
        _with_a_large_head(folder / "source", 1)
    assert torch.equal(dict(engine.iter_export())["mtp.proj.weight"], head)
    engine.export(folder / "live")
    engine.save(folder / "checkpoint")


@pytest.mark.thorough
def test_a_large_unused_tensor_stays_in_its_file_which_may_be_replaced(ranks, tmp_path):
    head = _with_a_large_head(tmp_path / "source")
    ranks.run(2, _outlasting_the_source, tmp_path, head)
    shutil.rmtree(tmp_path / "source")
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out")]) == 0
    assert torch.equal(_head_in(tmp_path / "live"), head) and torch.equal(_head_in(tmp_path / "out"), head)


@pytest.mark.parametrize("kind", ["checkpoint", "export", "bin", "full disk"])
@pytest.mark.tiers(thorough=1)
def test_from_a_source_that_cannot_be_held_it_goes_to_a_temporary_file(tmp_path, kind, monkeypatch):
    head = _with_a_large_head(tmp_path / "first")
    first = engine_for(tmp_path / "first")
    source = tmp_path / "source"
    (first.save if kind == "checkpoint" else first.export)(source)
    if kind == "bin":
        torch.save(tensors_in(source), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    if kind == "full disk":
        usage = shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=head.nbytes))
    engine = engine_for(source)
    monkeypatch.undo()
    assert hasattr(source_of(engine.model).carried["mtp.proj.weight"], "value") == (kind == "full disk")
    for file in filter(Path.is_file, source.rglob("*")):
        file.write_bytes(b"")
    engine.export(tmp_path / "live")
    engine.save(tmp_path / "checkpoint")
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out")]) == 0
    assert torch.equal(_head_in(tmp_path / "live"), head) and torch.equal(_head_in(tmp_path / "out"), head)


@pytest.mark.slow
def test_a_large_one_outlasts_exports_into_its_own_folder(tmp_path):
    head = _with_a_large_head(source := tmp_path / "source")
    engine = engine_for(source)
    for _ in range(2):
        engine.export(source, overwrite=True)
        assert torch.equal(_head_in(source), head)


@pytest.mark.slow
def test_one_that_a_checkpoint_left_in_the_source_is_checked_once_for_all_its_slices(tmp_path):
    head = _with_a_large_head(tmp_path / "source")
    engine_for(tmp_path / "source", lora=Lora(rank=2)).save(tmp_path / "checkpoint")
    lazy = SavedModel(tmp_path / "checkpoint").carried["mtp.proj.weight"]
    with patch.object(carried, "tensor_checksum", wraps=carried.tensor_checksum) as checksum:
        for rows in (slice(0, 8), slice(8, 16)):
            assert torch.equal(lazy[rows, :].bfloat16(), head[rows])
    assert checksum.call_count == 1


def test_one_that_is_overwritten_stops_an_export_but_not_a_save(tmp_path, caplog):
    head = _with_a_large_head(tmp_path / "source")
    _with_a_large_head(tmp_path / "other", 1)
    file = tmp_path / "source/second.safetensors"
    original = file.read_bytes()
    engine = engine_for(tmp_path / "source")
    for overwritten in ((tmp_path / "other" / file.name).read_bytes(), b""):
        file.write_bytes(overwritten)
        with pytest.raises(gradloom.GradloomError, match=r"mtp\.proj\.weight.*has been overwritten"):
            engine.export(tmp_path / "out")
    engine.save(tmp_path / "checkpoint")
    assert "saved without the source's unused tensors" in caplog.text
    gradloom.verify_checkpoint(tmp_path / "checkpoint")
    file.write_bytes(original)
    engine.export(tmp_path / "out")
    assert torch.equal(_head_in(tmp_path / "out"), head)


@pytest.mark.thorough
def test_a_checkpoint_that_names_its_source_leaves_it_there_too(tmp_path, capsys):
    head = _with_a_large_head(tmp_path / "source")
    engine = engine_for(tmp_path / "source", lora=Lora(rank=2))
    engine.save(tmp_path / "checkpoint")
    engine.save(tmp_path / "complete", store_frozen=True)
    assert sum(file.stat().st_size for file in (tmp_path / "checkpoint").rglob("*")) < head.nbytes / 10
    moved = (tmp_path / "source").rename(tmp_path / "moved")
    command = ["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), "--model", str(moved)]
    assert main(command) == 0 and torch.equal(_head_in(tmp_path / "out"), head)
    model, stored = assemble(find_model(str(tmp_path / "checkpoint"), base_model=str(moved)))
    gradloom.parallelize(model, weights=stored.tensors, device="cpu").export(tmp_path / "next")
    assert_same(tensors_in(tmp_path / "next"), tensors_in(tmp_path / "out"))
    _with_a_large_head(tmp_path / "other", 1)
    (tmp_path / "other/second.safetensors").replace(moved / "second.safetensors")
    assert main(command) == 2 and "its mtp.proj.weight is not the one" in capsys.readouterr().err
    assert main(["export", str(tmp_path / "complete"), str(tmp_path / "out")]) == 0
    assert torch.equal(_head_in(tmp_path / "out"), head)


def test_a_checkpoint_that_was_saved_without_its_carried_tensors_exports_the_rest(tmp_path, capsys):
    """0.2.0 saved such checkpoints once the source had gone."""
    llama().save_pretrained(source := tmp_path / "source")
    expected = {name: tensor.clone() for name, tensor in tensors_in(source).items()}
    rewrite(source, lambda stored: stored | {"mtp.weight": torch.ones(2)})
    with patch("gradloom.hf.export.saved.source_of", return_value=None):
        engine_for(source).save(tmp_path / "checkpoint")
    command = ["export", str(tmp_path / "checkpoint"), str(tmp_path / "out")]
    assert main(command) == 2 and "--exclude" in capsys.readouterr().err
    assert main([*command, "--exclude", "mtp.*"]) == 0
    assert_same(tensors_in(tmp_path / "out"), expected)


def test_dropout_that_training_turns_off_stays_in_the_config(tmp_path):
    llama(attention_dropout=0.25).save_pretrained(tmp_path / "source")
    engine = engine_for(tmp_path / "source", dropout=False)
    assert engine.model.config.attention_dropout == 0
    engine.export(tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "source")


def test_tokenizer_files_stay_unless_the_new_tokenizer_contradicts_them(tmp_path):
    llama().save_pretrained(source := tmp_path / "source")
    (tokenizer := byte_tokenizer()).save_pretrained(source)
    old = {"tokenizer.model": "x", "special_tokens_map.json": json.dumps({"eos_token": tokenizer.eos_token})}
    for name, text in (old | {"LICENSE.txt": "x", "chat_template.json": "{}"}).items():
        (source / name).write_text(text)
    engine, out = engine_for(source), tmp_path / "out"
    for given in (None, tokenizer):
        engine.export(out, tokenizer=given)
        assert files(out).keys() == files(source).keys()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages }}"
    engine.export(out, tokenizer=tokenizer)
    assert files(source).keys() - files(out).keys() == {"special_tokens_map.json", "chat_template.json"}
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<end>"


def test_an_export_stops_on_added_stop_tokens(tmp_path):
    model, prompt = llama().eval(), torch.tensor([[5, 6]])
    first = int(model.generate(prompt, max_new_tokens=4)[0, 2])
    assert model.generate(prompt, max_new_tokens=4).shape[1] == 6
    with pytest.raises(UsageError, match="37 tokens, not 37"):
        add_stop_tokens(model, [37])
    add_stop_tokens(model, [first, 2, first])
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    engine = gradloom.parallelize(model, device="cpu")
    engine.export(tmp_path / "live", tokenizer=tokenizer)
    engine.save(tmp_path / "run/checkpoints/step_1", tokenizer=tokenizer)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "later")]) == 0
    assert files(tmp_path / "later") == files(tmp_path / "live")
    later = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "later")
    assert later.generation_config.eos_token_id == [2, first]
    assert later.generate(prompt, max_new_tokens=4).tolist() == [[5, 6, first]]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "later").chat_template == tokenizer.chat_template


def test_gguf_finds_every_tensor_of_a_mixture(tmp_path):
    gguf = pytest.importorskip("gguf")
    model = tiny_model("mixtral")
    layers, experts = model.config.num_hidden_layers, model.config.num_local_experts
    gradloom.parallelize(model, device="cpu").export(tmp_path)
    table, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), []
    for name in tensors_in(tmp_path):
        # llama.cpp's converter stacks the experts under this name before it looks them up.
        words = name.split(".")
        stacked = f"layers.{words[2]}.feed_forward.experts.{words[-2]}.weight" if "experts" in words else name
        found.append(table.get_name(stacked, try_suffixes=[".weight"]))
    of_block = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate_inp"]
    of_block += ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"] * experts
    expected = ["token_embd", "output_norm", "output", *(f"blk.{at}.{n}" for at in range(layers) for n in of_block)]
    assert sorted(found) == sorted(f"{name}.weight" for name in expected)


def test_experts_are_excluded_by_either_name(tmp_path):
    engine = gradloom.parallelize(tiny_model("mixtral"), device="cpu")
    engine.export(tmp_path, exclude=["*.gate_up_proj", "*.experts.0.w2.weight"], max_shard_size=4000)
    experts = {name.split(".experts.")[1] for name in tensors_in(tmp_path) if ".experts." in name}
    assert experts == {"1.w2.weight", "2.w2.weight", "3.w2.weight"}


def test_a_recording_only_moves_values():
    with pytest.raises(NotImplementedError, match="applies mul"):
        tracing.record(lambda tensors: {"b": tensors["a"] * 2}, {"a": (2,)})
    with pytest.raises(NotImplementedError, match="leaves out b"):
        tracing.record(lambda tensors: {"a": tensors["a"]}, {"a": (2,), "b": (2,)})
    with pytest.raises(UsageError, match="'load'"):
        tracing.replay({"inputs": [], "steps": [["load", [], {}]], "outputs": {}}, [])

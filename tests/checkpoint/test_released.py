"""What gradloom 0.1.0 wrote still loads. Its exports have the names of the model in memory."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import gradloom
from gradloom.checkpoint.contents import partition_text
from gradloom.cli.main import main
from gradloom.core.spec import AxisShard, ParamSpec, Slicing, Strip
from gradloom.hf.assembly import assemble
from gradloom.hf.loading import find_model
from gradloom.hf.source import weights_for
from gradloom.train.record import unrecorded_build
from tests.checkpoint.architectures import tiny_model
from tests.checkpoint.common import assert_same, engine_for, files, tensors_in
from tests.train.tiny_configs import CONFIGS

OLD = Path(__file__).with_name("released")
THEIRS = OLD / "by_transformers"


def empty():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(THEIRS))


def test_an_old_checkpoint_loads_and_exports_under_the_published_names(tmp_path):
    engine = gradloom.parallelize(empty(), device="cpu")
    assert engine.load(OLD / "checkpoint") == {"step": 7}
    assert_same(engine.full_state_dict(), AutoModelForCausalLM.from_pretrained(THEIRS).state_dict())
    assert main(["export", str(OLD / "checkpoint"), str(tmp_path)]) == 0
    assert_same(tensors_in(tmp_path), tensors_in(THEIRS))


def test_the_text_that_checkpoints_hash_stays_the_same():
    def spec(name, span, *strips_by_axis):
        cuts = tuple(AxisShard("tp", 0, Slicing(dim=1, size=4, strips=strips)) for strips in strips_by_axis)
        return ParamSpec(names=(name,), shape=(2, 8), axis_shards=cuts, span=span)

    first, second = Strip(local=0, full=2, length=1), Strip(local=1, full=5, length=3, copies=2, partial=True)
    assert partition_text([spec("a.weight", (0, 8), (first, second)), spec("b", (3, 3), (first,), ())]) == (
        "[('a.weight', Slicing(dim=1, size=4, strips=(Strip(local=0, whole=2, length=1, copies=1, partial=False), "
        "Strip(local=1, whole=5, length=3, copies=2, partial=True))), (0, 8)), "
        "('b', Slicing(dim=1, size=4, strips=(Strip(local=0, whole=2, length=1, copies=1, partial=False),)), "
        "Slicing(dim=1, size=4, strips=()), (3, 3))]"
    )


def test_an_old_checkpoint_leaves_a_late_buffer_as_it_is():
    engine = gradloom.parallelize(empty(), device="cpu")
    engine.model.register_buffer("late", torch.ones(2))
    engine.load(OLD / "checkpoint")
    assert_same(engine.model.late, torch.ones(2))


def test_old_folders_are_sources_whose_next_export_has_the_published_names(tmp_path):
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in(OLD / "export")
    model = empty()
    engines = [
        engine_for(OLD / "export"),
        engine_for(OLD / "checkpoint"),
        gradloom.parallelize(empty(), weights=OLD / "export", device="cpu"),
        gradloom.parallelize(model, weights=weights_for(model, OLD / "export"), device="cpu"),
        gradloom.parallelize(AutoModelForCausalLM.from_pretrained(OLD / "export"), device="cpu"),
    ]
    for number, engine in enumerate(engines):
        engine.export(tmp_path / str(number))
        assert_same(tensors_in(tmp_path / str(number)), tensors_in(THEIRS))


def test_an_old_export_is_replaced(tmp_path):
    shutil.copytree(OLD / "export", tmp_path / "out")
    engine = engine_for(THEIRS)
    for name in ("out", "fresh"):
        engine.export(tmp_path / name, max_shard_size=400)
    assert files(tmp_path / "out") == files(tmp_path / "fresh")


def test_an_old_run_of_a_multimodal_model_is_built_as_it_was_and_exports_whole(tmp_path):
    tiny_model("qwen3_5", "AutoModelForImageTextToText").save_pretrained(tmp_path / "source")
    source = find_model(str(tmp_path / "source"))
    old = replace(source, build=unrecorded_build(OLD / "checkpoint", "qwen3_5"))
    model = assemble(old)[0]
    assert type(model).__name__ == "Qwen3_5ForCausalLM" and all(param.requires_grad for param in model.parameters())
    engine = engine_for(old)
    engine.export(tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "source"))
    engine_for(source).save(tmp_path / "new")
    assert unrecorded_build(tmp_path / "new", "qwen3_5") == source.build


def test_an_old_run_of_blt_keeps_frozen_what_its_release_froze(tmp_path):
    engine_for(THEIRS).save(tmp_path / "checkpoint")
    AutoConfig.for_model("blt", **CONFIGS["blt"]).save_pretrained(tmp_path)
    source = find_model(str(tmp_path / "config.json"))
    old = assemble(replace(source, build=unrecorded_build(tmp_path / "checkpoint", "blt")))[0]
    trained = {name for name, param in old.named_parameters() if param.requires_grad}
    assert trained == {"model.encoder_hash_tok_embedding.weight", "lm_head.weight"}
    assert all(param.requires_grad for param in assemble(source)[0].model.global_transformer.parameters())

"""Checkpoints leave frozen weights in their source, but only while that loses nothing. Exports are what was trained."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import gradloom
from gradloom.checkpoint.frozen import full_checksum
from gradloom.checkpoint.reader import CheckpointReader
from gradloom.cli.main import main
from gradloom.core.boxes import Box
from gradloom.core.errors import GradloomError, UsageError
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.export.export import export_checkpoint
from gradloom.hf.loading import find_model
from tests.checkpoint.common import assert_same, assert_same_model
from tests.quantization.common import RANK, batches, gradients, lora_engine, plain_lora
from tests.quantization.sources import load, store

NORM = "base_model.model.model.norm.weight"
IDS = batches()[0]["input_ids"]


def saved_names(checkpoint):
    return {key[1] for key in CheckpointReader(checkpoint).index if key[0] == "model"}


def frozen_names(checkpoint):
    return {name for name in saved_names(checkpoint) if "lora_" not in name and "correction_bias" not in name}


def change(source, name="model.layers.0.input_layernorm.weight"):
    stored = {key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()}
    stored[name].view(-1)[-1] *= -1
    save_file(stored, source / "model.safetensors", {"format": "pt"})


def without_values(source, layout=None, **options):
    """The same model with random weights."""
    model, _ = assemble(find_model(str(source)), lora=Lora(rank=RANK))
    return gradloom.parallelize(model, gradloom.Layout(**layout or {}), device="cpu", **options)


def test_the_checksum_keeps_its_formula():
    values = torch.arange(24.0).view(2, 3, 4)
    assert full_checksum([(Box.full(values.shape), values)]) == 3004092009649537024
    halves = [(Box((0, 0, at), (2, 3, 2)), values[..., at : at + 2].bfloat16()) for at in (0, 2)]
    assert full_checksum(halves) == full_checksum([(Box.full(values.shape), values)])
    assert full_checksum([(Box.full(values.shape), values.flip(1))]) != full_checksum(halves)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("llama", "nested-nf4"),
        ("gpt_oss", "mxfp4"),
        ("deepseek_v3", "block-fp8"),
        ("qwen3_moe", "on-load"),
        ("gpt2", "on-load"),
    ],
)
@pytest.mark.tiers(quick=1, thorough=1)
def test_exports_compute_what_was_trained(tmp_path, kind, format):
    source, decoded = store(tmp_path, kind, format)
    engine = lora_engine(source, **{"quantize": "nf4"} if format == "on-load" else {})
    with torch.no_grad():
        expected = engine.model(IDS).logits
    engine.save(tmp_path / "small")
    engine.save(tmp_path / "complete", store_frozen=True)
    assert not frozen_names(tmp_path / "small") and len(frozen_names(tmp_path / "complete")) > 10
    engine.export(tmp_path / "adapter", lora="adapter")
    adapted = peft.PeftModel.from_pretrained(load(decoded), tmp_path / "adapter")
    torch.testing.assert_close(adapted(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    engine.export(tmp_path / "wide", dtype=torch.float32)
    torch.testing.assert_close(load(tmp_path / "wide")(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    engine.export(tmp_path / "live")
    config = json.loads((tmp_path / "live" / "config.json").read_text())
    assert "quantization_config" not in config and config["dtype"] == ("float32" if format == "on-load" else "bfloat16")
    export_checkpoint(tmp_path / "small", tmp_path / "later")
    assert_same_model(tmp_path / "later", tmp_path / "live")
    merged, _ = assemble(find_model(str(tmp_path / "small")), on_cpu=True)
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    shutil.rmtree(source)
    export_checkpoint(tmp_path / "complete", tmp_path / "alone")
    assert_same_model(tmp_path / "alone", tmp_path / "live")


def resume_without_values(source, checkpoint, layouts, options):
    first = lora_engine(source, layouts[0], **options)
    first.save(checkpoint, store_frozen=checkpoint.name == "complete")
    second = without_values(source, layouts[1], seed=5, **options)
    second.load(checkpoint)
    assert_same(second.full_state_dict(), first.full_state_dict())


@pytest.mark.parametrize("name", ["small", "complete"])
@pytest.mark.parametrize("options", [{"quantize": "nf4"}, {"dtype": torch.bfloat16}], ids=["nf4", "bf16"])
@pytest.mark.parametrize(
    "layouts", [({"tp": 2}, {"ep": 2}), ({"pp": 2}, {"tp": 2}), ({"zero": 1}, {"zero": 3})], ids=str
)
@pytest.mark.tiers(thorough=2)
def test_a_model_without_values_gets_every_bit(ranks, tmp_path, layouts, options, name):
    source, _ = store(tmp_path, "qwen3_moe", "on-load", tie_word_embeddings=True)
    ranks.run(2, resume_without_values, source, tmp_path / name, layouts, options)
    assert bool(frozen_names(tmp_path / name)) == (name == "complete")


def test_a_source_that_has_gone_or_changed_is_an_error_and_can_be_named_again(tmp_path, capsys):
    source, _ = store(tmp_path, "llama", "on-load")
    engine = lora_engine(source)
    engine.save(checkpoint := tmp_path / "checkpoint")
    engine.export(tmp_path / "live")
    with pytest.raises(UsageError, match="would replace them"):
        engine.export(source, overwrite=True)
    with pytest.raises(UsageError, match="would replace them"):
        export_checkpoint(checkpoint, source, overwrite=True)
    moved = source.rename(tmp_path / "moved")
    assert main(["export", str(checkpoint), str(tmp_path / "out")]) == 2
    assert "leaves its frozen weights in" in capsys.readouterr().err and not (tmp_path / "out" / "config.json").exists()
    export_checkpoint(checkpoint, tmp_path / "adapter", lora="adapter")
    assert main(["export", str(checkpoint), str(tmp_path / "out"), "--model", str(moved)]) == 0
    assert_same_model(tmp_path / "out", tmp_path / "live")
    lora_engine(moved).load(checkpoint)
    empty = without_values(moved)
    before = empty.full_state_dict()
    with pytest.raises(GradloomError, match=r"can't be read.*--model"):
        empty.load(checkpoint)
    change(moved.rename(source))
    with pytest.raises(GradloomError, match=r"has changed: its .*input_layernorm"):
        empty.load(checkpoint)
    assert_same(empty.full_state_dict(), before)
    with pytest.raises(GradloomError, match="has changed"):
        lora_engine(source).load(checkpoint)
    with pytest.raises(GradloomError, match="has changed"):
        export_checkpoint(checkpoint, tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "live")


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_checkpoints_adapter_trains_further_only_on_its_own_base(tmp_path, quantize):
    source, _ = store(tmp_path, "llama", "on-load")
    lora_engine(source, quantize=quantize).save(checkpoint := tmp_path / "checkpoint")
    assemble(find_model(str(checkpoint)), lora=Lora(rank=RANK))
    change(source, "model.layers.1.mlp.up_proj.weight")
    with pytest.raises(UsageError, match=r"has changed: its .*up_proj"):
        assemble(find_model(str(checkpoint)), lora=Lora(rank=RANK))


@pytest.mark.parametrize(
    ("kind", "format", "quantize"),
    [("llama", "on-load", None), ("deepseek_v3", "on-load", "nf4"), ("gpt_oss", "mxfp4", None)],
)
@pytest.mark.tiers(thorough=1)
def test_so_does_one_whose_checkpoint_stores_the_frozen_weights(tmp_path, kind, format, quantize):
    """That is so for a base that gradloom has exported, which a later export may replace."""
    source, _ = store(tmp_path, kind, format)
    lora_engine(source, quantize=quantize).save(checkpoint := tmp_path / "checkpoint", store_frozen=True)
    other = shutil.copytree(source, tmp_path / "other")
    assemble(find_model(str(checkpoint), base_model=str(other)), lora=Lora(rank=RANK))
    stored = {key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()}
    name = next(name for name in sorted(stored) if "layers.1.self_attn.o_proj.weight" in name)
    save_file(stored | {name: stored[name].flip(0)}, other / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match=r"was not trained on .*other: its .*layers\.1\.self_attn\.o_proj"):
        assemble(find_model(str(checkpoint), base_model=str(other)), lora=Lora(rank=RANK))
    (other / "model.safetensors").replace(source / "model.safetensors")
    with pytest.raises(UsageError, match="--lora-merge"):
        assemble(find_model(str(checkpoint)), lora=Lora(rank=RANK))
    assemble(find_model(str(checkpoint)), lora=Lora(rank=RANK, merge=True))


@pytest.mark.parametrize("is_export", [True, False])
@pytest.mark.tiers(thorough=1)
def test_an_adapter_never_replaces_its_own_base(tmp_path, is_export):
    """A Trainer always overwrites, and its output_dir may be the folder that its model came from."""
    base, _ = store(tmp_path, "llama", "unquantised")
    if is_export:
        gradloom.parallelize(load(base), device="cpu").export(base := tmp_path / "export")
    before = (base / "model.safetensors").read_bytes()
    engine = lora_engine(base)
    for _ in range(2):
        engine.export(base, lora="adapter", overwrite=not is_export)
    assert (base / "model.safetensors").read_bytes() == before
    expected = engine.model(IDS).logits
    for model in (load(base), assemble(find_model(str(base)), on_cpu=True)[0]):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_what_the_source_no_longer_holds_is_stored(tmp_path):
    source, _ = store(tmp_path, "llama", "on-load")
    model = plain_lora(load(source))
    model.get_input_embeddings().weight.data[1, 2] = 3
    engine = gradloom.parallelize(model, device="cpu")
    model.get_parameter(NORM).data[0] = 7
    engine.save(tmp_path / "edited")
    assert frozen_names(tmp_path / "edited") == {NORM, "base_model.model.model.embed_tokens.weight"}
    assert json.loads((tmp_path / "edited" / "gradloom.json").read_text())["version"] == 2
    resumed = lora_engine(source)
    resumed.load(tmp_path / "edited")
    assert_same(resumed.full_state_dict(), engine.full_state_dict())
    change(source)
    engine.save(tmp_path / "changed")
    assert saved_names(tmp_path / "changed") == set(engine.full_state_dict())
    assert json.loads((tmp_path / "changed" / "gradloom.json").read_text())["version"] == 1


@pytest.mark.thorough
def test_a_source_that_is_replaced_or_deleted_in_the_normal_course_is_never_named(tmp_path):
    source, _ = store(tmp_path, "llama", "on-load")
    lora_engine(source).export(tmp_path / "export")
    (source / "trainer_state.json").write_text("{}")
    for folder in (source, tmp_path / "export"):
        lora_engine(folder).save(tmp_path / "checkpoint")
        assert NORM in frozen_names(tmp_path / "checkpoint")


@pytest.mark.thorough
def test_a_checkpoint_loads_only_into_weights_that_are_quantised_alike(tmp_path):
    source, _ = store(tmp_path, "llama", "on-load")
    engines = {"packed": lora_engine(source, quantize="nf4"), "plain": lora_engine(source)}
    for name, engine in engines.items():
        engine.save(tmp_path / name)
    for name, engine in zip(engines, reversed(engines.values()), strict=True):
        with pytest.raises(GradloomError, match="not quantised"):
            engine.load(tmp_path / name)
    assert gradients(engines["packed"])

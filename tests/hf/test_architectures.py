"""Exports of every architecture, against transformers' own save_pretrained."""

import re

import pytest
import torch
import transformers

import gradloom
from gradloom.core.errors import UsageError
from gradloom.hf.assembly import assemble
from gradloom.hf.export.export import export_checkpoint
from gradloom.hf.loading import find_model
from gradloom.hf.source import weights_for
from tests.checkpoint.architectures import CannotShrink, causal_kinds, multimodal_kinds, tiny_config, tiny_model
from tests.checkpoint.common import assert_same, assert_same_model, engine_for, files

QUICK = ("mixtral", "gpt_neox", "gemma3", "qwen3_vl_moe")


def cases(kinds):
    return [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in kinds]


def saved_by_transformers(kind, folder, auto="AutoModelForCausalLM"):
    try:
        model = tiny_model(kind, auto)
    except CannotShrink as error:
        pytest.skip(f"no tiny config: {error}")
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", cases(causal_kinds()))
def test_an_export_is_what_save_pretrained_writes(tmp_path, caplog, kind):
    model = saved_by_transformers(kind, tmp_path / "theirs")
    engine = gradloom.parallelize(model, device="cpu")
    engine.export(tmp_path / "live")
    assert_same_model(tmp_path / "live", tmp_path / "theirs")
    engine.save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "later")
    assert files(tmp_path / "later") == files(tmp_path / "live")

    # And back again, as weights=.
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(tiny_config(kind), dtype=torch.float32)
    stored = weights_for(empty, tmp_path / "theirs")
    expected = {name: tensor for name, tensor in engine.full_state_dict().items() if name in stored}
    assert {id(param) for name, param in empty.named_parameters(remove_duplicate=False) if name in stored} == {
        *map(id, empty.parameters())
    }
    assert_same({name: stored[name][()] for name in expected}, expected)
    assert not [record for record in caplog.records if record.name == "gradloom"]


@pytest.mark.parametrize("kind", cases(sorted({*causal_kinds(), *multimodal_kinds()})))
def test_what_the_trainer_loads_comes_out_as_it_went_in(tmp_path, kind):
    auto = "AutoModelForMultimodalLM" if kind in multimodal_kinds() else "AutoModelForCausalLM"
    saved_by_transformers(kind, tmp_path / "source", auto)
    try:
        source = find_model(str(tmp_path / "source"))
    except UsageError as error:
        assert "not a causal language model" in str(error)
        pytest.skip("the trainer refuses it")
    engine_for(source).export(tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "source")


@pytest.mark.parametrize("kind", cases(multimodal_kinds()))
def test_a_multimodal_model_is_causal_on_text_and_only_its_towers_are_frozen(tmp_path, kind):
    theirs = saved_by_transformers(kind, tmp_path, "AutoModelForMultimodalLM").eval()
    try:
        model = assemble(find_model(str(tmp_path)), whole=True)[0].eval()
    except UsageError as error:
        assert "not a causal language model" in str(error)
        pytest.skip("the trainer refuses it")
    ids = torch.arange(40, 48).view(1, -1)
    try:
        logits = theirs(input_ids=ids, use_cache=False).logits
    except Exception as error:
        pytest.skip(f"transformers can't run the tiny config on text: {error!r}")
    changed = model(input_ids=torch.cat([ids[:, :-1], ids[:, :1]], 1), use_cache=False).logits
    torch.testing.assert_close(changed[:, :-1], logits[:, :-1])
    logits.square().sum().backward()
    used = {name for name, param in theirs.named_parameters() if param.grad is not None and param.grad.any()}
    trained = {name for name, param in model.named_parameters() if param.requires_grad}
    assert used and used <= trained
    assert not [name for name in trained if re.search(r"(vision|audio)_(tower|model)|visual\.|modal_projector", name)]

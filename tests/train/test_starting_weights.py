"""What a run records of the model that it started from, and the dtypes in which it gives that model back."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import gradloom
from gradloom.cli.main import main
from gradloom.core.errors import UsageError
from gradloom.train.run import train
from tests.train.support import weights


def changed_copy(source, folder, change):
    file = shutil.copytree(source, folder) / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})
    return str(folder)


def test_starting_weights_that_differ_in_one_late_element_are_refused(settings, files, tmp_path):
    def nudge(stored):
        stored["model.embed_tokens.weight"][-1, -1] += 1e-3
        return stored

    first = settings(steps=1)
    assert train(first) == 0
    with pytest.raises(UsageError, match="starting weights"):
        train(replace(first, model=changed_copy(files / "model", tmp_path / "other", nudge), steps=2))


def test_the_model_has_its_sources_dtype_unless_another_is_asked_for(settings, files, tmp_path):
    model = changed_copy(
        files / "model", tmp_path / "bf16", lambda stored: {k: v.bfloat16() for k, v in stored.items()}
    )
    default, wide = settings(model=model, steps=1), settings("wide", model=model, steps=1, export_dtype="fp32")
    assert train(default) == train(wide) == 0
    assert {tensor.dtype for tensor in weights(wide).values()} == {torch.float32}
    rounded = {name: tensor.bfloat16() for name, tensor in weights(wide).items()}
    torch.testing.assert_close(weights(default), rounded, rtol=0, atol=0)


def test_a_run_of_the_first_release_goes_on_recording_how_its_model_is_built(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released/0.1.0", tmp_path / "copy"))
    assert main(["train", "--config", "run/config.yaml", "--steps", "3", "--nproc", "1"]) == 0
    build = gradloom.read_extra("run/checkpoints/step_0000003")["build"]
    assert build.pop("towers") == [] and build.pop("adapt_all_experts") is False
    assert build == {"causal_lm_class": True, "train_towers": True, "adapt_routers": True, "grow_vocabulary": False}

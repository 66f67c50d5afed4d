"""A Trainer's checkpoint that a released gradloom wrote still opens and resumes.

Each folder in `released` was written by `write`, under the release that it is named after, and is never changed.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import gradloom
from gradloom import Layout
from gradloom.cli.main import main
from tests.hf.trainers import logged, make, on_rank
from tests.tiny import tiny

pytest.importorskip("trl")

RELEASES = sorted(path for path in Path(__file__).with_name("released").iterdir() if path.is_dir())


def train(folder, layout, resume=None):
    """Returns each step's loss and gradient norm."""
    model = tiny(num_hidden_layers=1, hidden_size=8, intermediate_size=8, tie_word_embeddings=True)
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = make("Trainer", folder, layout, model=model, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return logged(trainer, "loss", "grad_norm").tolist()


def write(release, scratch):
    with gradloom.testing.RankPool() as ranks:
        log = ranks.run(2, on_rank, train, scratch, Layout(zero=3))[0]
    shutil.copytree(Path(scratch, "checkpoint-1"), Path(release, "checkpoint-1"))
    Path(release, "log.json").write_text(json.dumps(log) + "\n")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_it_resumes_to_the_losses_of_its_release(release, tmp_path):
    shutil.copytree(release / "checkpoint-1", tmp_path / "checkpoint-1")
    log = on_rank(train, tmp_path, Layout(), True)
    expected = json.loads((release / "log.json").read_text())
    torch.testing.assert_close(log, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_transformers_and_the_export_command_read_the_same_weights(release, tmp_path):
    folder = release / "checkpoint-1"
    assert main(["export", str(folder / "gradloom"), str(tmp_path)]) == 0
    exported, loaded = load_file(tmp_path / "model.safetensors"), AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(exported, dict(loaded.named_parameters()), rtol=0, atol=0)

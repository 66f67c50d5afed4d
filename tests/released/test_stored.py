"""What a released gradloom stored still opens. Each folder here was written by that release, and is never changed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gradloom
from gradloom.cli.main import main


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request, tmp_path, monkeypatch):
    """`run` is two steps on two ranks. `later_losses.json` has the losses of that release, going on to five.

    The data of 0.2.0 is a folder with a test split, a text that doesn't fill its last sample, conversations that
    become several examples, one that is too long, a record with an image and a preference pair.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "copy"))


def test_its_run_resumes_by_its_own_config_to_the_same_losses(release):
    for steps in ("3", "5"):
        assert main(["train", "--config", "run/config.yaml", "--steps", steps, "--nproc", "1"]) == 0
    losses = [json.loads(line)["loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(json.loads(Path("later_losses.json").read_text()), rel=1e-5)


def test_its_checkpoint_exports_as_it_did(release):
    assert main(["export", "run/checkpoints/step_0000002", "again"]) == 0
    exports = [load_file(f"{folder}/model.safetensors") for folder in ("again", "run/model")]
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_its_gradient_dump_has_the_norm_that_it_logged(release):
    wgrads = gradloom.load_gradients("run/gradients/step_0000002").wgrads
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])["grad_norm"]
    assert float(torch.cat([wgrads[name].flatten() for name in wgrads]).norm()) == pytest.approx(logged)


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_its_run_resumes_by_the_command_that_began_it(release):
    flags = "--model start --data data --eval-fraction 0.2 --global-batch-size 4 --lr 0.01 --schedule constant"
    assert main(f"train {flags} --warmup-steps 0 --out run --steps 5 --nproc 1".split()) == 0
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    losses = [record["loss"] for record in records]
    assert losses == pytest.approx(json.loads(Path("later_losses.json").read_text()), rel=1e-5)
    assert records[-1]["eval_loss"] == pytest.approx(5.0149326, rel=1e-5)


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_its_dump_of_activations_gives_its_weight_gradients(release):
    dump, layer = gradloom.load_gradients("run/gradients/step_0000002"), "model.layers.0.mlp.up_proj"
    inputs, dgrads = dump.activations[f"{layer}/forward_input0"], dump.dgrads[f"{layer}/output0"]
    torch.testing.assert_close(dgrads.flatten(0, 1).T @ inputs.flatten(0, 1), dump.wgrads[f"{layer}.weight"])
    assert main(["diff", "run", "run"]) == main(["show", "run/gradients/step_0000002"]) == 0


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_its_model_is_scored_on_what_its_run_held_out(release):
    assert main(["eval", "--model", "run", "--config", "run/config.yaml", "--nproc", "1", "--json", "score.json"]) == 0
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])["eval_loss"]
    assert json.loads(Path("score.json").read_text())["loss"] == pytest.approx(logged, rel=1e-5)


def test_its_tuned_choices_are_kept(monkeypatch, capsys):
    folder = Path(__file__).parent / "0.2.0" / "tuned"
    stored = json.loads((folder / "tuning.json").read_text())
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with monkeypatch.context() as patched:
        patched.setattr(torch, "__version__", type(torch.__version__)(stored["conditions"]["torch"]))
        engine = gradloom.parallelize(model, tune=True, compile=False, device="cpu")
    assert engine.load(folder) == {"step": 1}
    engine.tune(lambda model, x: model(x).sum(), [torch.ones(1, 2)])
    assert "as in the checkpoint" in capsys.readouterr().out and engine.tuned.keys() == stored["choices"].keys()

"""The examples and the README's code, run as a user would."""

import io
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import gradloom
from gradloom.testing import assert_gradients_equal
from tests.hf.trainers import on_rank
from tests.tiny import tiny

ROOT = Path(__file__).parents[1]


def _example(name, *args):
    """What the script prints on this rank. The pool's warm ranks spare each script torchrun's start."""
    path = str(ROOT / "examples" / name)
    with (
        patch.object(sys, "argv", [path, *map(str, args)]),
        patch.dict(os.environ, RANK=str(torch.distributed.get_rank())),
        redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(path)
    return printed.getvalue()


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
@pytest.mark.thorough
def test_the_readmes_loop(tmp_path):
    (loop,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    tiny(vocab_size=256).save_pretrained(tmp_path / "model")
    code = f"{loop}\nassert loss > 0 and engine.world_size == 2"
    (tmp_path / "loop.py").write_text(code.replace("HuggingFaceTB/SmolLM2-135M", str(tmp_path / "model")))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", "loop.py"], check=True, timeout=600, cwd=tmp_path, env=os.environ | offline
    )


def test_train_and_resume(ranks, tmp_path):
    unbroken = ranks.run(2, _example, "train_and_resume.py", tmp_path)[0]
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", unbroken)]
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.5
    expected = {name: weight.clone() for name, weight in load_file(tmp_path / "model/model.safetensors").items()}
    shutil.rmtree(gradloom.list_checkpoints(tmp_path / "checkpoints")[-1])
    assert re.findall(r"step (\d+)", ranks.run(3, _example, "train_and_resume.py", tmp_path)[0]) == ["20"]
    assert_gradients_equal(load_file(tmp_path / "model/model.safetensors"), expected)


def test_classifier(ranks):
    assert "accuracy 1.00 on 200 samples" in ranks.run(2, _example, "classifier.py")[0]


def _figures(text, name):
    return [float(found) for found in re.findall(rf"{name} ([\d.]+)", text)]


def _under_ddp(folder):
    """The accelerate script as it was before gradloom."""
    code = (ROOT / "examples/accelerate_loop.py").read_text(encoding="utf-8")
    code = code.replace(
        "engine = gradloom.parallelize(model, gradloom.Layout(zero=3))", "model = accelerator.prepare(model)"
    )
    (script := folder / f"{torch.distributed.get_rank()}.py").write_text(code.replace("engine.close()", ""))
    return _example(script)


def test_an_accelerate_script_trains_as_under_ddp(ranks, tmp_path):
    ours = _figures(ranks.run(2, on_rank, _example, "accelerate_loop.py")[0], "loss")
    assert len(ours) == 40 and ours[-1] < ours[0] / 2
    assert ours == pytest.approx(_figures(ranks.run(2, on_rank, _under_ddp, tmp_path)[0], "loss"), abs=2e-4)


def test_dpo(ranks):
    printed = ranks.run(2, _example, "dpo.py")[0]
    losses = _figures(printed, "loss")
    assert losses[0] == round(math.log(2), 4) and losses[-1] < 0.5 and _figures(printed, "accuracy")[-1] == 1


def test_distillation(ranks):
    divergences = _figures(ranks.run(2, _example, "distillation.py")[0], "divergence")
    assert divergences[-1] < 0.75 * divergences[0]


def test_grpo(ranks):
    rewards = _figures(ranks.run(2, _example, "grpo.py")[0], "reward")
    assert rewards[0] < 0.6 and rewards[-1] > 0.8


def test_custom_layer(ranks):
    assert ranks.run(2, _example, "custom_layer.py")[0].startswith("EQUAL")


def test_find_a_bug(ranks, tmp_path):
    assert "mean of means" in ranks.run(1, _example, "find_a_bug.py", tmp_path)[0]

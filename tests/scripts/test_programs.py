"""Scripts add one line, train, save and resume, and end with the weights of the stock script on the same ranks."""

import os
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import Layout
from gradloom.testing import assert_gradients_equal
from tests.hf.trainers import on_rank
from tests.scripts import programs
from tests.tiny import tiny

LIBRARIES = {
    "nanogpt": "torch",
    "accelerate_state": "accelerate",
    "diffusers_ema": "diffusers",
    "lightning_fit": "lightning",
    "sentence_transformers_trainer": "sentence_transformers",
}


def _run(name, folder, last, zero):
    def one_line(given):
        if zero is None:
            return given
        return (gradloom.parallel_trainer if isinstance(given, type) else gradloom.parallelize)(
            given, Layout(zero=zero)
        )

    # As under torchrun, Lightning then starts no processes of its own.
    with patch.dict(os.environ, TORCHELASTIC_RUN_ID="test", MASTER_PORT="0", GROUP_RANK="0"):
        return getattr(programs, name)(folder, last, one_line)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.tiers(thorough=["nanogpt", "accelerate_state"])
def test_a_script_ends_with_the_stock_weights(ranks, name, tmp_path):
    if find_spec(LIBRARIES[name]) is None:
        pytest.skip(f"needs {LIBRARIES[name]}")
    results = []
    # Without gradloom, with it, and with each resuming from the other.
    for number, phases in enumerate([(None, None), (1, 1), (3, 3), (None, 3), (3, None)]):
        if phases == (3, None) and name == "sentence_transformers_trainer":
            continue  # A Trainer's checkpoint holds the engine's own format.
        folder = tmp_path / str(number)
        folder.mkdir()
        halfway, final = (
            ranks.run(2, on_rank, _run, name, folder, *phase)[0] for phase in zip((2, 4), phases, strict=True)
        )
        assert any(not torch.allclose(halfway[key], final[key], atol=1e-3) for key in final)
        results.append(final)
        assert_gradients_equal(final, results[0])


_SAVES_AFTER_THE_OTHERS_EXIT = """
import sys, time, torch, torch.distributed as dist, gradloom
from tests.tiny import tiny

def main():
    model = tiny()
    engine = gradloom.parallelize(model, gradloom.Layout(zero=3), dtype=torch.bfloat16, device="cpu", timeout=60)
    dist.destroy_process_group()
    if engine.rank == 1 and sys.argv[2] == "fails":
        sys.exit(3)
    if engine.rank == 0:
        time.sleep(2)
        if sys.argv[2] == "fails":
            engine.full_state_dict()
        torch.save(model.state_dict(), sys.argv[1])

main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("other", ["ends", "fails"])
def test_rank_0_saves_after_the_others_have_ended_and_a_failure_still_ends_the_job(other, tmp_path):
    (tmp_path / "script.py").write_text(_SAVES_AFTER_THE_OTHERS_EXIT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", tmp_path / "script.py", tmp_path / "saved.pt", other]
    path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=50)
    assert (done.returncode == 0) == (other == "ends"), done.stderr
    if other == "ends":
        torch.testing.assert_close(torch.load(tmp_path / "saved.pt"), tiny().state_dict(), rtol=0, atol=0)

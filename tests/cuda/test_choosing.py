"""The trainer chooses what the user leaves unset, keeps that on a resume, and steps down when it runs out of memory."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gradloom import Layout, UsageError
from gradloom.data import byte_tokenizer
from gradloom.planner import plan
from gradloom.train import fitting
from gradloom.train.config import TrainConfig
from gradloom.train.job import prepare_job
from tests.cli.test_plan import LLAMA_8B
from tests.cuda.test_programs import TEXT, python
from tests.planner.real import write_config
from tests.tiny import tiny


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Returns the settings of a run of Llama 3 8B, and the line that tells of them."""
    model = write_config(tmp_path, **LLAMA_8B)
    monkeypatch.setattr(fitting, "host_memory", lambda: 1 << 40)

    def choose(gib=79, **flags):
        monkeypatch.setattr(fitting, "_gpu_memory_gib", lambda: gib)
        paths = {"model": model, "data": (f"{TEXT}/*.md@all",), "cache_dir": str(tmp_path), "out": str(tmp_path)}
        requested = TrainConfig(**paths, **flags)
        job = prepare_job(requested)
        choice, note = fitting.choose(job, flags)
        choose.choice = choice
        return fitting.with_choice(job, requested, choice, note).config, note

    return choose


def test_what_is_unset_is_chosen_and_what_is_given_is_kept(choose):
    config, note = choose(nproc=1)
    assert config.offload_optimizer and config.quantize is None and note.startswith("Chose: --micro-batch-size")
    config, _ = choose(nproc=1, gib=23.5, lora_rank=16, lora_merge=True, seq_len=4096)
    assert config.recompute == "full" and not (config.offload_weights or config.offload_optimizer)
    assert choose(nproc=1, gib=12, lora_rank=16, lora_merge=True)[0].offload_weights
    config, _ = choose(nproc=8, zero=3, recompute="selective", micro_batch_size=1)
    assert (config.layout, config.recompute, config.micro_batch_size) == (Layout(zero=3), "selective", 1)
    config, _ = choose(nproc=4, gib=44, tp=2, cuda_graph=True)
    assert config.layout == Layout(tp=2, zero=config.zero) and config.recompute != "offload"


def test_a_run_that_can_not_fit_is_told_what_would(choose):
    with pytest.raises(UsageError, match=r"No layout fits.* with --lora-rank 16, or with \d+ GPUs"):
        choose(nproc=1, gib=23.5)
    with pytest.raises(UsageError, match="would fit with the layout and the memory flags left out"):
        choose(nproc=8, zero=0, offload_optimizer=False)


def test_a_choice_is_kept_under_the_same_conditions_and_an_older_run_keeps_its_defaults(choose, tmp_path):
    choose(nproc=8)
    replace(choose.choice, settings={"zero": 3, "recompute": "offload"}).save(tmp_path / "fit.json")
    config, note = choose(nproc=8)
    assert (config.zero, config.recompute) == (3, "offload") and note.startswith("Kept")
    assert choose(nproc=4)[0].recompute != "offload"
    (tmp_path / "fit.json").write_text('{"version": 1, "settings": {"lr": 1}}')
    assert choose(nproc=8)[1].startswith("Chose")


def test_a_released_run_resumes_with_the_defaults_that_it_had(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/0.2.0/run/checkpoints", tmp_path / "run/checkpoints")
    job = prepare_job(TrainConfig(nproc=2, cache_dir=str(tmp_path)))
    job = replace(job, config=replace(job.config, out=str(tmp_path / "run")))
    choice, note = fitting.choose(job, {"nproc"})
    assert (choice.settings, note) == ({}, "")


def test_a_model_that_can_not_be_planned_steps_down_by_fixed_steps(choose, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "Trace", None)
    seen = []
    with pytest.raises(UsageError, match="no smaller choice is left"):
        while True:
            choose(nproc=2, zero=1)
            seen.append(choose.choice.settings)
            replace(choose.choice, ran_out=True).save(tmp_path / "fit.json")
    assert [len(settings) for settings in seen] == [0, 1, 2, 2, 3] and seen[-1]["recompute"] == "offload"


LIMIT = f"PYTORCH_CUDA_ALLOC_CONF=per_process_memory_fraction:{0.95 / 80}"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
ONLY_RANK_1 = ("--no-python", "sh", "-c", f'[ $RANK = 0 ] || export {LIMIT}; exec "$0" "$@"', sys.executable)


@pytest.mark.parametrize(
    "launcher",
    [pytest.param((), id="own"), pytest.param(TORCHRUN + ONLY_RANK_1, id="torchrun", marks=pytest.mark.slow)],
)
def test_ranks_that_run_out_of_memory_step_down_and_go_on(tmp_path, monkeypatch, launcher):
    """The trainer isn't told of the limit, as it wouldn't be of another program on the card."""
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "head_dim": 64, "max_position_embeddings": 4096}
    tiny(num_hidden_layers=4, vocab_size=260, **sizes).save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    if not launcher:
        monkeypatch.setenv(*LIMIT.split("="))
    flags = ["--model", tmp_path / "start", "--data", f"{TEXT}/*.md@all", "--cache-dir", tmp_path / "cache"]
    flags += ["--seq-len", 4096, "--global-batch-size", 4, "--micro-batch-size", 2, "--steps", 2]
    flags += [] if launcher else ["--nproc", 2]
    flags += ["--zero", 3, "--no-tune", "--no-compile", "--sample-tokens", 0, "--out", tmp_path / "run"]
    said = python(*launcher, "-m", "gradloom", "train", *flags)
    assert "Out of memory, so chose again: --recompute" in said and "The model is in" in said
    stored = json.loads((tmp_path / "run/fit.json").read_text())
    assert stored["attempt"] > 0 and not stored["ran_out"]
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2

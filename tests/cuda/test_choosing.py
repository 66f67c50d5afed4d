"""The trainer chooses what the user leaves unset, keeps that on a resume, and steps down when it runs out of memory."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from torch.distributed import HashStore

from gradloom import Layout, UsageError
from gradloom.data import byte_tokenizer
from gradloom.planner import plan
from gradloom.train import fitting
from gradloom.train.build import sample_numbers
from gradloom.train.config import TrainConfig
from gradloom.train.job import prepare_job
from tests.cli.test_plan import LLAMA_8B
from tests.cuda.test_programs import TEXT, python
from tests.images import models as images
from tests.planner.real import write_config
from tests.quantization.sources import store
from tests.recurrent.families import build
from tests.tiny import tiny
from tests.train.test_dpo import _pairs, _write


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Returns the settings of a run of Llama 3 8B, and the line that tells of them."""
    model = write_config(tmp_path, **LLAMA_8B)
    monkeypatch.setattr(fitting, "host_memory", lambda: 1 << 40)

    def choose(gib=79, **flags):
        monkeypatch.setattr(fitting, "_gpu_memory_gib", lambda: gib)
        paths = {"model": model, "data": (f"{TEXT}/**/*.md@all",), "cache_dir": str(tmp_path), "out": str(tmp_path)}
        job = prepare_job(TrainConfig(**paths | flags))
        choice, note = fitting.choose(job, flags)
        choose.choice = choice
        return fitting.with_choice(job, choice, note).config, note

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


def test_a_run_is_refused_only_for_memory_that_it_is_sure_to_need(choose, tmp_path, monkeypatch):
    flags = {"nproc": 8, "gib": 21, "zero": 3, "recompute": "full", "offload_optimizer": False, "seq_len": 64}
    with pytest.raises(UsageError, match="No layout fits"):
        choose(**flags)
    assert choose(**flags, optimizer="muon")[0].zero == 3

    chats = _write(tmp_path / "chats.jsonl", [{"messages": row["prompt"] + row["chosen"]} for row in _pairs()])
    assert choose(**flags | {"gib": 30, "recompute": "none", "seq_len": 8192}, data=chats, pack=False)[0].zero == 3

    monkeypatch.setattr(fitting, "host_memory", lambda: 64 << 30)
    with pytest.raises(UsageError, match="of the host's"):
        choose(nproc=1, offload_optimizer=True)
    assert choose(nproc=1, offload_optimizer=True, offload_share=0.5)[0].offload_share == 0.5
    assert not choose(nproc=1, gib=141)[0].offload_optimizer  # It nearly fits, and the host is too small.


def test_choosing_a_pipeline_changes_neither_the_samples_nor_a_router_loss(tmp_path):
    tiny("mixtral", num_hidden_layers=4, max_position_embeddings=1024).config.save_pretrained(tmp_path)
    settings = {"nproc": 4, "global_batch_size": 16, "balance": "model", "seq_len": 64}
    job = prepare_job(TrainConfig(model=str(tmp_path / "config.json"), cache_dir=str(tmp_path), **settings))
    chosen = fitting.with_choice(job, fitting.Choice(conditions={}, settings={"pp": 4}), "")
    assert chosen.pipeline.startswith("1f1b") and chosen.data is job.data
    assert sample_numbers(chosen, 0, 0, 1) == [some for rank in range(4) for some in sample_numbers(job, 0, rank, 4)]


def _pairs_of(folder):
    tiny(vocab_size=260, hidden_size=64, head_dim=16).save_pretrained(folder)
    return {"data": _write(folder / "pairs.jsonl", _pairs()), "loss": "dpo", "seq_len": 64}


def _with_images(folder):
    images.save("gemma3", folder)
    images.write_data(folder, [1, 0, 3, 0, 2, 1, 0, 0])
    return {"data": (str(folder / "data.jsonl"),), "tokenizer": None, "seq_len": 300, "train_towers": True}


def _quantised(folder):
    source, _ = store(folder, "llama", "block-fp8", vocab_size=260)
    return {"model": str(source), "lora_rank": 4}


def _hybrid(folder):
    build("qwen3_5", vocab_size=260).save_pretrained(folder)
    return {}


def _untraceable(folder):
    tiny("jetmoe", vocab_size=260, kv_channels=4).save_pretrained(folder)
    return {}


@pytest.mark.parametrize("write", [_pairs_of, _with_images, _quantised, _hybrid, _untraceable])
def test_every_kind_of_model_and_data_gets_a_choice(choose, tmp_path, write):
    folder = tmp_path / "start"
    flags = {"model": str(folder), "tokenizer": "bytes", "seq_len": 64, "nproc": 2} | write(folder)
    _, note = choose(**flags)
    assert ("can't estimate" if write is _untraceable else "GiB of each GPU") in note


def test_a_choice_is_kept_under_the_same_conditions_and_an_older_run_keeps_its_defaults(choose, tmp_path):
    choose(nproc=8)
    replace(choose.choice, settings={"zero": 3, "recompute": "offload"}).save(tmp_path / "fit.json")
    config, note = choose(nproc=8)
    assert (config.zero, config.recompute) == (3, "offload") and note.startswith("Kept")
    assert choose(nproc=4)[0].recompute != "offload"
    (tmp_path / "fit.json").write_text('{"version": 1, "settings": {"lr": 1}}')
    assert choose(nproc=8)[1].startswith("Chose")


def test_under_torchrun_all_nodes_take_the_choice_or_the_refusal_of_rank_0(tmp_path, monkeypatch):
    paths = {"model": write_config(tmp_path, **LLAMA_8B), "cache_dir": str(tmp_path), "out": str(tmp_path)}
    job = prepare_job(TrainConfig(**paths, nproc=2, lora_rank=4, lora_merge=True))
    store = HashStore()

    def choose(rank, gib):
        monkeypatch.setattr(fitting, "_gpu_memory_gib", lambda: gib)
        return fitting.choose_on_rank0(job, (), store, rank)

    assert choose(0, gib=40) == choose(1, gib=20) != fitting.choose(job, ())
    monkeypatch.setattr(fitting, "choose", Mock(side_effect=UsageError("No layout fits.")))
    for rank in (0, 1):
        with pytest.raises(UsageError, match="No layout fits"):
            choose(rank, gib=40)


def test_a_released_run_resumes_with_the_defaults_that_it_had(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/0.2.0/run/checkpoints", tmp_path / "run/checkpoints")
    job = prepare_job(TrainConfig(nproc=2, cache_dir=str(tmp_path)))
    job = replace(job, config=replace(job.config, out=str(tmp_path / "run")))
    choice, note = fitting.choose(job, {"nproc"})
    assert (choice.settings, note) == ({}, "")


@pytest.mark.parametrize("failing", ["Trace", "_Search"])
def test_a_model_that_can_not_be_planned_steps_down_by_fixed_steps(choose, tmp_path, monkeypatch, failing):
    monkeypatch.setattr(plan, failing, Mock(side_effect=UsageError("No plan.")))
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
    assert "CUDA out of memory" in said
    assert "Out of memory, so chose again: --recompute" in said and "The model is in" in said
    stored = json.loads((tmp_path / "run/fit.json").read_text())
    assert stored["attempt"] > 0 and not stored["ran_out"]
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2

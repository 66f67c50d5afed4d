"""What a run does with the flags that it wasn't given, and how it ends."""

import json
import os
import socket
import stat
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from gradloom import UsageError
from gradloom.cli.main import main
from gradloom.core.errors import GradloomError
from gradloom.data import byte_tokenizer
from gradloom.train import run
from gradloom.train.folder import RunFolder
from gradloom.train.job import prepare_job
from gradloom.train.loop import Loop
from gradloom.train.resume import identify
from gradloom.train.run import train
from tests.data.helpers import CHATML, EACH, PROMPT, chat, write_jsonl, write_megatron
from tests.train.support import checkpoints, column, command, llama, log, weights


def test_the_length_and_the_batch_fit_the_conversations(settings, tmp_path):
    llama(max_position_embeddings=4096).config.to_json_file(tmp_path / "config.json")
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("Q" * 1100, "A")] * 2 + [chat("Q", "A" * 1500)])
    unset = dict.fromkeys(("seq_len", "global_batch_size", "steps"))
    job = prepare_job(settings(model=str(tmp_path / "config.json"), data=(str(data),), **unset))
    assert (job.config.seq_len, job.config.global_batch_size, job.config.steps) == (1536, 3, 1)
    assert (job.data.batch(range(3))["labels"] != -100).sum() == 2 + 2 + 1501


def test_a_finished_run_refuses_changes_and_keeps_its_config(settings):
    config = settings(steps=2)
    assert train(config) == 0
    written = Path(config.out, "config.yaml").read_text()
    with pytest.raises(UsageError, match=r"(?s)has finished at step 2.*--lr was 0.01 and is now 0.5.*another --out"):
        train(replace(config, lr=0.5))
    assert train(replace(config, zero=0)) == 0
    assert Path(config.out, "config.yaml").read_text() == written


def test_a_phase_keeps_the_settings_of_the_run_before_it(settings, files, tmp_path, capsys):
    (tmp_path / "t.jinja").write_text(template := "!" + EACH + CHATML + PROMPT)
    kept = {"seq_len": 24, "global_batch_size": 3, "lr": 0.02, "weight_decay": 0.3, "seed": 5, "lora_rank": 2}
    first = settings(steps=1, schedule="wsd", decay_fraction=0.5, chat_template=str(tmp_path / "t.jinja"), **kept)
    assert train(first) == 0
    phase = ["train", "--continue-from", first.out, "--nproc", "1", "--cache-dir", first.cache_dir]
    assert main([*phase, "--out", str(tmp_path / "no data")]) == 2
    assert "--continue-from needs --data" in capsys.readouterr().err

    phase += ["--data", str(files / "other.jsonl"), "--steps", "1", "--out", str(tmp_path / "second")]
    assert main([*phase, "--schedule", "cosine", "--sample-tokens", "0"]) == 0
    used = yaml.safe_load((tmp_path / "second/config.yaml").read_text())
    assert {name: used[name] for name in kept} == kept and used["schedule"] == "cosine"
    assert (tmp_path / "second/model/chat_template.jinja").read_text() == template


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
def test_a_torchrun_job_without_an_id_gets_a_new_folder(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train(settings("runs/torchrun", steps=1)) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    with command(replace(settings(steps=1, nproc=None), out=None), tmp_path, *torchrun.split()) as agent:
        assert agent.wait(600) == 0, agent.output.read_text()
    assert len(list(tmp_path.glob("runs/*"))) == len(list(tmp_path.glob("runs/*/model/model.safetensors"))) == 2


def test_an_old_lock_does_not_pass_for_a_shared_folder(settings, tmp_path, monkeypatch):
    job = prepare_job(settings(timeout=0.1))
    shared, own = RunFolder(str(tmp_path / "shared")), RunFolder(str(tmp_path / "own"))
    with own.owned():
        own.lock_file.touch()
    monkeypatch.setattr(run, "dist", SimpleNamespace(get_rank=lambda: 1))
    with shared.owned() as claim:
        monkeypatch.setattr(run, "settings_of_rank0", lambda values, job: [*values[:2], claim])
        run._check_ranks_agree(job, identify(job), shared, None)
        with pytest.raises(UsageError, match="file system that all nodes share"):
            run._check_ranks_agree(job, identify(job), own, None)


def test_no_training_text_is_printed_logged_or_left_readable(settings, tmp_path, capsys):
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("My PIN is 7241", "Noted")] * 8)
    before = os.umask(0o022)
    try:
        config = settings(data=(str(data),), seq_len=64, steps=1, sample_tokens=2, cache_dir=str(tmp_path / "cache"))
        assert train(config) == 0
    finally:
        os.umask(before)
    shown = capsys.readouterr().out
    assert "A sample:" in shown and "7241" not in shown and "A sample:" not in log(config)
    tokens = list(tmp_path.glob("cache/**/*.bin"))
    assert tokens and not [
        path for path in (*tokens, *tmp_path.glob("cache/*")) if stat.S_IMODE(path.stat().st_mode) & 0o77
    ]


def _interfaces(job):
    return os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]


@pytest.mark.skipif(sys.platform != "linux", reason="loopback has another name")
@pytest.mark.parametrize("nproc", [1, 2])
@pytest.mark.tiers(quick="2")
def test_local_ranks_listen_only_on_loopback(settings, monkeypatch, nproc):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    assert prepare_job(settings(nproc=nproc)).launch(_interfaces) == ("lo", "lo")


def test_megatron_data_without_a_tokenizer_keeps_the_configs_tokens(settings, files, tmp_path):
    llama(vocab_size=1000, bos_token_id=998, eos_token_id=999).config.to_json_file(tmp_path / "config.json")
    data = (str(write_megatron(tmp_path / "corpus", [[list(range(800, 1000))]])),)
    config = settings(model=str(tmp_path / "config.json"), data=data, steps=1, sample_tokens=2)
    assert train(config) == train(replace(config, steps=2)) == 0
    for name in ("config.json", "generation_config.json"):
        exported = json.loads(Path(config.out, "model", name).read_text())
        assert (exported["bos_token_id"], exported["eos_token_id"]) == (998, 999)
    assert not list(Path(config.out).rglob("tokenizer*.json"))
    assert prepare_job(settings("from it", model=config.out, data=data)).tokenizer is None
    text = (str(files / "text.jsonl"),)
    for changes in ({"data": (*data, *text)}, {"data": text, "continue_from": config.out}):
        with pytest.raises(UsageError, match="Name the tokenizer that made those tokens"):
            prepare_job(replace(config, out=None, **changes))


def test_data_that_does_not_fit_the_saved_tokenizer_is_refused(settings, tmp_path):
    llama(vocab_size=1000).save_pretrained(tmp_path / "start")
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path / "start")
    data = (str(write_megatron(tmp_path / "corpus", [[list(range(800, 1000))]])),)
    with pytest.raises(UsageError, match=r"holds the token 999, .* with --tokenizer"):
        prepare_job(settings(model=str(tmp_path / "start"), data=data))

    tokenizer.eos_token = tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "no_eos")
    data = (str(write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Question", "completion": "Answer"}] * 9)),)
    with pytest.raises(UsageError, match="no token to stop on"):
        prepare_job(settings(tokenizer=str(tmp_path / "no_eos"), data=data))


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.tiers(quick="2")
def test_a_run_that_diverges_at_its_end_exports_nothing(settings, steps):
    config = settings(steps=steps, lr=1e30, warmup_steps=0)
    with pytest.raises(GradloomError, match=r"finite.*The run has stopped"):
        train(config)
    assert not weights(config) and not checkpoints(config)


def test_one_bad_batch_at_the_end_is_no_failure(settings, monkeypatch):
    config = settings(steps=3)
    bad, start = prepare_job(config).data.batch(range(8, 12))["input_ids"], Loop.__post_init__

    def with_a_bad_batch(loop):
        start(loop)
        usual = loop.loss_fn

        def loss_fn(model, batch):
            loss, count, *rest = usual(model, batch)
            return loss * (torch.nan if torch.equal(batch["input_ids"], bad) else 1), count, *rest

        loop.loss_fn = loss_fn

    monkeypatch.setattr(Loop, "__post_init__", with_a_bad_batch)
    assert train(config) == 0 and column(config, "skipped") == [None, None, True]
    assert weights(config) and all(weight.isfinite().all() for weight in weights(config).values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"num_attention_heads": 4, "num_key_value_heads": 3},
            "4, which is not a multiple of its num_key_value_heads 3",
        ),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "3, but only 2 experts"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_sizes_that_cannot_work_are_refused(settings, tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(llama().config.to_diff_dict() | changes))
    with pytest.raises(UsageError, match=message):
        prepare_job(settings(model=str(tmp_path / "config.json")))

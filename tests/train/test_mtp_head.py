"""--mtp-head, from a checkpoint's files to an export and on into the next run."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gradloom import UsageError
from gradloom.cli.main import main
from gradloom.train.run import train
from tests.loss.test_stored_mtp import write_checkpoint
from tests.train.support import records

pytestmark = pytest.mark.skipif("qwen4" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")


def exported(run, file="model.safetensors"):
    return load_file(Path(run.out, "model", file))


def test_dpo_is_refused_since_it_would_not_train_the_head(settings):
    with pytest.raises(UsageError, match=r"mtp.head.* adds to the language loss"):
        train(settings(mtp_head=True, loss="dpo"))


@pytest.mark.thorough
def test_the_head_is_trained_and_the_next_run_starts_from_it(settings, tmp_path):
    stored = write_checkpoint("deepseek", tmp_path / "source")
    common = {"mtp_head": True, "tokenizer": "bytes"}
    first = settings("first", model=str(tmp_path / "source"), **common)
    assert train(first) == 0
    assert all(record["mtp_2_loss"] > 0 for record in records(first))
    after = exported(first)
    assert after.keys() == stored.keys()
    assert not torch.equal(after["model.layers.5.eh_proj.weight"], stored["model.layers.5.eh_proj.weight"])
    second = settings("second", model=first.out, steps=1, lr=0.0, **common)
    assert train(second) == 0
    torch.testing.assert_close(exported(second), after, rtol=0, atol=0)


@pytest.mark.slow
def test_with_lora_the_head_goes_beside_the_adapter_or_into_the_merged_model(settings, tmp_path):
    write_checkpoint("qwen3_5_moe", tmp_path / "source")
    base = settings("base", model=str(tmp_path / "source"), tokenizer="bytes", steps=1)
    assert train(base) == 0
    first = settings("first", model=f"{base.out}/model", mtp_head=True, lora_rank=2, nproc=2, zero=3)
    assert train(first) == 0
    head = exported(first, "mtp_head.safetensors")
    assert not torch.equal(head["mtp.depths.0.eh_proj.weight"], exported(base)["mtp.fc.weight"])
    for index, model in enumerate((first.out, f"{first.out}/model")):
        second = settings(f"second{index}", model=model, mtp_head=True, lora_rank=2, lora_merge=True, steps=1, lr=0.0)
        assert train(second) == 0
        assert exported(second).keys() == exported(base).keys()
        assert torch.equal(exported(second)["mtp.fc.weight"], head["mtp.depths.0.eh_proj.weight"])


@pytest.mark.slow
def test_verify_checks_the_head(files, tmp_path):
    write_checkpoint("qwen3_5_moe", tmp_path)
    data = ["--data", str(files / "text.jsonl"), "--cache-dir", str(files / "cache"), "--tokenizer", "bytes"]
    assert main(["verify", "--model", str(tmp_path), *data, "--mtp-head", "--nproc", "2", "--seq-len", "32"]) == 0

"""Going on from an earlier run: with other data and its optimizer, or from its weights alone."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from gradloom import UsageError
from gradloom.train.build import adamw_options, microbatches, parameter_groups
from gradloom.train.job import prepare_job
from gradloom.train.loop import learning_rate
from gradloom.train.run import train
from tests.train.support import assert_same_run, checkpoints, column, log, weights


def plain_weights(files, *phases):
    """One model and one optimizer in plain PyTorch. A phase is a config, and its steps."""
    model, optimizer = AutoModelForCausalLM.from_pretrained(files / "model").train(), None
    for config, steps in phases:
        job = prepare_job(replace(config, continue_from=None, out=None))
        optimizer = optimizer or torch.optim.AdamW(parameter_groups(model, job), **adamw_options(job.config))
        for step in steps:
            (batch,) = microbatches(job, (step - 1) * config.global_batch_size, 0, 1)
            model(**{"labels": batch["input_ids"]} | batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(job.config, step)
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.named_parameters())


def test_a_new_phase_keeps_the_optimizer_and_has_its_own_schedule(settings, files):
    first = settings("first")
    second = settings("second", data=(str(files / "other.jsonl"),), continue_from=first.out, steps=3, lr=5e-3)
    assert train(first) == 0
    assert train(replace(second, model=None, nproc=2, zero=3)) == 0
    assert column(second, "step") == [1, 2, 3] and column(second, "lr")[0] == 5e-3 and "A new phase" in log(second)
    expected = plain_weights(files, (first, range(1, 5)), (second, range(1, 4)))
    torch.testing.assert_close(weights(second), expected, rtol=1e-4, atol=1e-5)
    assert checkpoints(first) == ["step_0000004"]


def test_a_new_phase_keeps_the_tokenizer(settings, files):
    first = settings("first", steps=1, model=str(files / "dropout.json"), tokenizer=str(files / "sibling"))
    assert train(first) == 0
    assert prepare_job(settings("second", model=None, continue_from=first.out)).config.tokenizer == first.tokenizer


def test_a_phase_resumes_by_the_same_command_without_the_run_before_it(settings, files):
    first = settings("first", steps=2)
    common = {"data": (str(files / "other.jsonl"),), "continue_from": first.out, "model": None, "schedule": "constant"}
    unbroken, broken = settings("unbroken", **common), settings("broken", **common)
    assert train(first) == train(unbroken) == train(replace(broken, steps=2)) == 0
    shutil.rmtree(first.out)
    assert train(broken) == 0
    assert_same_run(broken, unbroken)


def test_a_run_goes_on_in_place_with_other_tokens_only_when_told_to(settings, files):
    first = settings(steps=2, schedule="constant")
    second = replace(first, steps=4, data=(str(files / "other.jsonl"),))
    assert train(first) == 0
    with pytest.raises(UsageError, match=f"add --continue-from {first.out} "):
        train(second)
    assert train(replace(second, continue_from=first.out)) == 0
    assert column(second, "step") == [1, 2, 3, 4] and "Note: Added data" in log(second)
    expected = plain_weights(files, (first, (1, 2)), (second, (3, 4)))
    torch.testing.assert_close(weights(second), expected, rtol=1e-4, atol=1e-5)
    assert train(second) == 0


def test_what_a_phase_cannot_follow_is_refused_before_it_starts(settings, files):
    first = settings("first", save_interval=2)
    assert train(first) == 0
    for changes, message in (
        ({"continue_from": str(files / "model")}, "holds no checkpoint"),
        ({"continue_from": first.out, "lora_rank": 2}, "--lora-rank was 0 and is now 2"),
        ({"continue_from": first.out, "freeze": ("*norm*",)}, "--freeze was"),
        ({"continue_from": f"{first.out}/checkpoints/step_0000002", "out": "first"}, "has later checkpoints"),
    ):
        with pytest.raises(UsageError, match=message):
            train(settings(**{"out": "second"} | changes))
    assert not Path(first.out).with_name("second").exists()


@pytest.mark.parametrize("start", ["", "checkpoints/step_0000002", "model"])
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.tiers(quick="2-checkpoints/step_0000002", thorough=["0-", "2-model"])
def test_model_may_be_a_run_a_checkpoint_or_an_adapter(settings, start, lora_rank):
    first = settings("first", steps=2, lora_rank=lora_rank)
    second = settings("second", model=f"{first.out}/{start}", steps=1, lora_rank=lora_rank)
    assert train(first) == train(second) == 0
    load = (AutoPeftModelForCausalLM if lora_rank else AutoModelForCausalLM).from_pretrained
    ids = prepare_job(second).data.batch(range(4))["input_ids"]
    with torch.no_grad():
        assert column(second, "loss") == [pytest.approx(load(f"{first.out}/model")(ids, labels=ids).loss.item())]
    load(f"{second.out}/model")

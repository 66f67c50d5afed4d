import errno
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gradloom
from gradloom.core.errors import GradloomError, UsageError
from gradloom.train import loop
from gradloom.train.folder import RunFolder
from gradloom.train.run import train
from tests.train.support import assert_same_run, checkpoints, column, log, records, weights


def rewound(config, step, out):
    """A copy of a finished run, as if it had been killed some steps after the checkpoint of `step`."""
    copy = replace(config, out=str(Path(config.out).with_name(out)))
    shutil.copytree(config.out, copy.out, ignore=shutil.ignore_patterns("model"))
    for name in checkpoints(copy):
        if int(name.removeprefix("step_")) > step:
            shutil.rmtree(Path(copy.out, "checkpoints", name))
    return copy


def damage(config, step):
    file = max(Path(config.out, "checkpoints", f"step_{step:07}").glob("rank*"), key=os.path.getsize)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    return file.name


def with_loss(monkeypatch, change):
    """Has `change(loop, loss_sum)` see each micro-batch's loss, in a run of one process."""
    post_init = loop.Loop.__post_init__

    def patched(self):
        post_init(self)

        def loss_fn(model, batch):
            total, count, _ = gradloom.causal_lm_loss(model, batch)
            return change(self, total), count

        self.loss_fn = loss_fn

    monkeypatch.setattr(loop.Loop, "__post_init__", patched)


@pytest.mark.parametrize(
    "layout",
    [
        {"nproc": 2, "dtype": "bf16"},
        pytest.param({"nproc": 2, "tp": 2, "sequence_parallel": True, "recompute": "full"}, marks=pytest.mark.slow),
        pytest.param(
            {"nproc": 2, "zero": 3, "lora_rank": 2, "lora_merge": True, "mtp_num_layers": 1}, marks=pytest.mark.slow
        ),
        pytest.param({"device": "cuda", "deterministic": True, "cuda_graph": True}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_a_resumed_run_is_bit_identical(settings, files, layout):
    schedule = {"steps": 10, "warmup_steps": 3, "save_interval": 5, "eval_fraction": 0.1, "eval_interval": 4}
    whole = settings(model=str(files / "dropout.json"), **schedule, **layout)
    assert train(whole) == 0
    resumed = rewound(whole, 5, "resumed")
    assert train(resumed) == 0
    assert "after step 5." in log(resumed)
    assert_same_run(resumed, whole)


def test_dropout_differs_between_steps(settings, files, monkeypatch):
    monkeypatch.setattr("gradloom.train.loop.microbatch", lambda *args: {"input_ids": torch.arange(64).view(4, 16)})
    common = {"model": str(files / "dropout.json"), "lr": 0.0, "steps": 3}
    on, off = settings("on", **common), settings("off", dropout=False, **common)
    assert train(on) == train(off) == 0
    assert [len(set(column(run, "grad_norm"))) for run in (on, off)] == [3, 1]


@pytest.mark.thorough
def test_another_layout_sees_the_same_samples_in_the_second_epoch(settings):
    whole = settings(steps=10, global_batch_size=20, save_interval=7)
    assert train(whole) == 0
    assert 1 < records(whole)[6]["epoch"] < 2
    for layout in ({"nproc": 2, "zero": 3}, {"nproc": 4, "tp": 2}):
        resumed = replace(rewound(whole, 7, f"on{layout['nproc']}"), **layout)
        assert train(resumed) == 0
        for key in ("step", "loss", "grad_norm"):
            assert column(resumed, key) == pytest.approx(column(whole, key), rel=1e-4)


def test_damage_falls_back_and_never_to_a_fresh_start(settings):
    whole = settings(steps=6, save_interval=2)
    assert train(whole) == 0
    assert checkpoints(whole) == ["step_0000004", "step_0000006"]
    once, twice = rewound(whole, 6, "once"), rewound(whole, 6, "twice")
    name = damage(once, 6)
    assert train(once) == 0
    assert name in log(once) and "Falling back" in log(once) and "step_0000006.damaged" in checkpoints(once)
    assert_same_run(once, whole)

    damage(twice, 4), damage(twice, 6)
    with pytest.raises(GradloomError, match="No older checkpoint"):
        train(twice)
    assert checkpoints(twice) == checkpoints(whole) and records(twice) == records(whole)


def test_a_changed_model_or_data_set_is_refused(settings, files, tmp_path):
    first = settings()
    assert train(first) == 0
    before = records(first)
    for changes, message in [
        ({"model": str(files / "sibling")}, "starting weights .*sibling"),
        ({"model": str(files / "dropout.json")}, "attention_dropout was 0.0 and is now 0.2"),
        ({"data": (str(files / "other.jsonl"),)}, r"other\.jsonl"),
        ({"seq_len": 8}, "--seq-len was 16 and is now 8"),
        ({"mtp_num_layers": 1}, "--mtp-num-layers was 0 and is now 1"),
        ({"steps": 3}, "already past step 3"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(replace(first, **changes))
    assert records(first) == before

    moved = shutil.copytree(files / "model", tmp_path / "moved")
    assert train(replace(first, model=str(moved), steps=6, global_batch_size=2)) == 0
    assert records(first)[:4] == before and column(first, "samples")[4:] == [18, 20]
    assert "--steps was 4 and is now 6" in log(first)


def test_flags_win_over_the_checkpoints_optimizer_settings(settings):
    whole = settings(save_interval=2)
    assert train(whole) == 0
    changed = replace(rewound(whole, 2, "changed"), weight_decay=20.0)
    assert train(changed) == 0
    assert (
        weights(changed)["model.embed_tokens.weight"].norm() < 0.95 * weights(whole)["model.embed_tokens.weight"].norm()
    )


def test_a_folder_in_use_or_holding_other_work_is_left_alone(settings, monkeypatch):
    monkeypatch.setattr("gradloom.train.folder._LOCK_PATIENCE_SECONDS", 0.01)
    config = settings(save_interval=0, steps=1)
    with RunFolder(config.out).locked(), pytest.raises(UsageError, match="in use by another run"):
        train(config)
    Path(config.out, "config.yaml").write_text("steps: 1  # mine")
    assert train(config) == 0
    assert Path(config.out, "config.yaml").read_text() == "steps: 1  # mine"
    assert "micro_batch_size: 4" in Path(config.out, "config.resolved.yaml").read_text()
    with pytest.raises(UsageError, match=r"would replace .*model"):
        train(config)
    with pytest.raises(UsageError, match="is a file"):
        train(replace(config, out=f"{config.out}/log.txt/run"))


def test_a_signal_saves_at_the_next_boundary(settings, monkeypatch):
    whole, stopped = settings("whole"), settings("stopped", save_interval=0)
    assert train(whole) == 0

    def interrupt(self, loss):
        if self.position.step == 1:
            signal.raise_signal(signal.SIGINT)
        return loss

    with_loss(monkeypatch, interrupt)
    assert train(stopped) == 130
    assert checkpoints(stopped) == ["step_0000002"] and not Path(stopped.out, "model").exists()
    assert train(stopped) == 0
    assert_same_run(stopped, whole)


def test_checkpoints_follow_the_clock_by_default(settings, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    config = settings(steps=3, keep_checkpoints=0)
    assert train(config) == 0
    assert checkpoints(config) == ["step_0000001", "step_0000002", "step_0000003"]


def test_non_finite_steps_are_logged_and_several_stop_the_run(settings, monkeypatch):
    def poison(self, loss):
        weight = self.engine.model.model.layers[1].mlp.up_proj.weight
        return loss + weight.sum() * torch.nan if self.position.step + 1 in (2, 5, 6, 7) else loss

    with_loss(monkeypatch, poison)
    config = settings(steps=9, save_interval=2, keep_checkpoints=1, max_skipped_steps=3)
    with pytest.raises(GradloomError, match=r"3 steps in a row, up to step 7.*layers.1.mlp.up_proj.*step_0000004"):
        train(config)
    assert [record["step"] for record in records(config) if record.get("skipped")] == [2, 5, 6, 7]
    assert records(config)[1]["first_nonfinite"] == "model.layers.1.mlp.up_proj.weight"
    assert "Skipped step 2" in log(config)
    assert checkpoints(config) == ["step_0000004"] and not Path(config.out, "model").exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.tiers(quick=1)
def test_a_failed_background_save_ends_the_run_and_keeps_the_last_checkpoint(settings, monkeypatch, code):
    whole, config = settings("whole", steps=6), settings(steps=6, save_interval=2, keep_checkpoints=1)
    assert train(whole) == 0
    fsync = os.fsync

    def failing(descriptor):
        if "step_0000004" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(GradloomError, match=os.strerror(code)):
        patch.setattr(os, "fsync", failing)
        train(config)
    assert checkpoints(config) == ["step_0000002"]
    assert train(config) == 0
    assert_same_run(config, whole)

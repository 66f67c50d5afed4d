"""Whole runs, against a plain PyTorch loop that shares only the samples with them."""

import json
import math
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradloom
from gradloom.cli.main import main
from gradloom.testing import assert_gradients_equal
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from gradloom.train.settings import dump_settings
from tests.train.support import column, log, records, weights

slow = pytest.mark.slow


def plain_run(config):
    """The losses, norms, gradients and final model of three steps with one of warm-up."""
    data, size = prepare_job(config).data, config.global_batch_size
    model = AutoModelForCausalLM.from_pretrained(config.model).train()
    groups = [
        {"params": [p for name, p in model.named_parameters() if "norm" not in name], "weight_decay": 0.1},
        {"params": [p for name, p in model.named_parameters() if "norm" in name], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    losses, norms, gradients = [], [], []
    for step, share in enumerate([1.0, 0.55, 0.1]):
        ids = data.batch(range(step * size, (step + 1) * size))["input_ids"]
        loss = model(ids, labels=ids).loss
        loss.backward()
        losses.append(loss.item())
        gradients.append({name: param.grad.clone() for name, param in model.named_parameters()})
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_grad).item())
        for group in optimizer.param_groups:
            group["lr"] = config.lr * share
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, gradients, model


def held_out_loss(model, config):
    data = prepare_job(config).data
    batch = data.eval_batch(range(min(data.eval_samples, config.eval_samples or math.inf)), mask_padding=False)
    labels = batch.pop("labels")
    logits = model.eval()(**batch, use_cache=False).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).item()


@pytest.mark.parametrize(
    "layout",
    [
        {"nproc": 1, "micro_batch_size": 2},
        {"nproc": 3, "zero": 3, "micro_batch_size": 2, "recompute": "full"},
        {"nproc": 2, "tp": 2, "sequence_parallel": True, "tp_comm_overlap": True},
        {"nproc": 2, "cp": 2, "zero": 3},
        pytest.param({"nproc": 2, "zero": 0, "fuse_wgrad": False, "bucket_mib": 0.001}, marks=slow),
        pytest.param({"nproc": 2, "zero": 2, "recompute": "selective"}, marks=slow),
        pytest.param({"nproc": 4, "zero": 3, "replicas": 2, "keep_gathered": True}, marks=slow),
        pytest.param({"nproc": 4, "weight_shards": 2, "micro_batch_size": 1}, marks=slow),
        pytest.param({"nproc": 2, "compile": True, "timeout": 600.0}, marks=slow),
        pytest.param({"device": "cuda", "dtype": "fp32", "compile": False}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1)
def test_a_run_equals_plain_pytorch(settings, files, layout):
    held_out = (str(files / "held_out.jsonl"),)
    common = {"steps": 3, "warmup_steps": 1, "global_batch_size": 12, "clip_grad": 0.5, "sample_tokens": 4}
    config = settings(**common, eval_data=held_out, eval_samples=17, save_wgrads_interval=1, **layout)
    assert train(config) == 0
    losses, norms, gradients, model = plain_run(config)

    assert column(config, "step") == [1, 2, 3] and column(config, "scored_tokens") == [12 * 15] * 3
    assert column(config, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(config, "grad_norm") == pytest.approx(norms, rel=1e-4) and min(norms) > 0.5
    saved = gradloom.load_gradients(Path(config.out, "gradients", "step_0000001"))
    assert_gradients_equal(dict(saved.wgrads), gradients[0])

    exported, start = (AutoModelForCausalLM.from_pretrained(at) for at in (Path(config.out, "model"), config.model))
    for (name, ours), theirs, before in zip(
        exported.named_parameters(), model.parameters(), start.parameters(), strict=True
    ):
        assert (ours - theirs).norm() < 1e-3 * (theirs - before).norm(), name
    first, *_, last = records(config)
    assert first["initial_eval_loss"] == pytest.approx(held_out_loss(start, config), rel=1e-5)
    assert last["eval_loss"] == pytest.approx(held_out_loss(exported, config), rel=1e-5)
    assert last["eval_perplexity"] == pytest.approx(math.exp(last["eval_loss"]))
    assert len(AutoTokenizer.from_pretrained(Path(config.out, "model"))) == 260
    assert "No text sample" not in log(config) and Path(config.out, "curves.png").stat().st_size


def test_random_weights_follow_the_seed_and_not_the_layout(settings, files):
    common = {"model": str(files / "dropout.json"), "dropout": False, "steps": 2}
    runs = [settings("a", **common), settings("b", nproc=2, zero=3, **common), settings("c", seed=1, **common)]
    assert [train(run) for run in runs] == [0, 0, 0]
    assert column(runs[1], "grad_norm") == pytest.approx(column(runs[0], "grad_norm"), rel=1e-5)
    assert not torch.allclose(*(weights(run)["model.embed_tokens.weight"] for run in runs[::2]), atol=0.03)


def test_epochs_set_the_steps(settings):
    job = prepare_job(settings(steps=None, epochs=1.5))
    assert (job.config.steps - 1) * 4 < 1.5 * job.data.samples_per_epoch <= job.config.steps * 4


@pytest.mark.parametrize(
    "layout",
    [
        {"zero": 3},
        *(pytest.param(x, marks=slow) for x in ({"zero": 0}, {"tp": 2}, {"zero": 2}, {"weight_shards": 2})),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_lora_on_conversations_gives_an_adapter_or_a_merged_model(settings, files, layout):
    peft = pytest.importorskip("peft")
    common = {"data": (str(files / "chat.jsonl"),), "eval_fraction": 0.2, "seq_len": 96, "lora_rank": 2}
    adapter, merged = settings("adapter", nproc=2, **common, **layout), settings("merged", lora_merge=True, **common)
    assert train(adapter) == train(merged) == 0
    assert column(adapter, "grad_norm") == pytest.approx(column(merged, "grad_norm"), rel=1e-4)

    first, *_, last = records(adapter)
    base = AutoModelForCausalLM.from_pretrained(adapter.model)
    assert first["initial_eval_loss"] == pytest.approx(held_out_loss(base, adapter), rel=1e-5)
    assert last["eval_loss"] < first["initial_eval_loss"] - 0.01
    assert all("lora_" in name for name in weights(adapter))
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(Path(adapter.out, "model"))
    for model in (loaded, AutoModelForCausalLM.from_pretrained(Path(merged.out, "model"))):
        assert held_out_loss(model, adapter) == pytest.approx(last["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.tiers(quick="True")
def test_lora_under_tp_equals_plain_peft(settings, files, tmp_path, sequence_parallel):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    # With peft's own start, B is zero, and so is the gradient of A.
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    plain = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(files / "model"), lora)
    plain.save_pretrained(tmp_path / "adapter")
    layout = {"nproc": 2, "tp": 2, "sequence_parallel": sequence_parallel}
    held_out = {"eval_data": (str(files / "held_out.jsonl"),)}
    config = settings(
        model=str(tmp_path / "adapter"), lora_rank=2, steps=1, save_wgrads_interval=1, **layout | held_out
    )
    assert train(config) == 0

    ids = prepare_job(config).data.batch(range(config.global_batch_size))["input_ids"]
    plain(ids, labels=ids).loss.backward()
    expected = {name: param.grad for name, param in plain.named_parameters() if param.requires_grad}
    assert_gradients_equal(gradloom.load_gradients(f"{config.out}/gradients/step_0000001").wgrads, expected)
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(Path(config.out, "model"))
    assert held_out_loss(exported, config) == pytest.approx(records(config)[0]["eval_loss"], rel=1e-5)


def test_mtp_is_logged_by_depth_and_picked_up_from_the_side_file(settings):
    first = settings("first", mtp_num_layers=2, mtp_loss_scaling_factor=0.5, nproc=2, zero=3)
    assert train(first) == 0
    for record in records(first):
        # A depth's mean is over its own 14 or 13 tokens a sample, and its share of the total over all 15.
        extra = 0.5 / 2 * (record["mtp_1_loss"] * 14 + record["mtp_2_loss"] * 13) / 15
        assert record["total_loss"] == pytest.approx(record["loss"] + extra, rel=1e-5)
    _, info = AutoModelForCausalLM.from_pretrained(Path(first.out, "model"), output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]

    second = settings("second", model=f"{first.out}/model", mtp_num_layers=2, steps=1, lr=0.0)
    assert train(second) == 0
    sides = [load_file(Path(run.out, "model", "mtp.safetensors")) for run in (first, second)]
    assert sides[0]
    torch.testing.assert_close(*sides, rtol=0, atol=0)


def test_watching_a_run_changes_no_bit_of_it(settings):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    plain = settings("plain")
    watched = settings(
        "watched",
        save_wgrads_interval=2,
        save_dgrads_interval=3,
        save_activations_interval=3,
        profile=True,
        report_to=("tensorboard",),
    )
    assert train(plain) == train(watched) == 0
    torch.testing.assert_close(weights(watched), weights(plain), rtol=0, atol=0)

    dumps = {path.name: gradloom.load_gradients(path) for path in Path(watched.out, "gradients").glob("step_*")}
    kinds = {name: (bool(dump.wgrads), bool(dump.dgrads)) for name, dump in dumps.items()}
    assert kinds == {"step_0000002": (True, False), "step_0000003": (False, True), "step_0000004": (True, False)}
    names = {
        event.get("name") for event in json.loads(Path(watched.out, "profile/rank_0.json").read_text())["traceEvents"]
    }
    assert {"step 2", "step 3", "step 4", "aten::mm"} <= names
    board = events.EventAccumulator(f"{watched.out}/tensorboard").Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(column(watched, "loss"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": ("/no/such/file.txt",)}, "/no/such/file.txt"),
        ({"model": "/no/such/model"}, "/no/such/model does not exist"),
        ({"nproc": 3}, "--global-batch-size 4 does not divide among 3 data ranks. Use a multiple of 3: 3 or 6."),
        ({"micro_batch_size": 3}, "--micro-batch-size 3"),
        ({"global_batch_size": 4096}, "4,?096"),
        ({"seq_len": 129}, "more than the 128 positions"),
        ({"nproc": 3, "tp": 2}, "multiple of 2 ranks"),
        ({"nproc": 3, "tp": 3}, "heads"),
        ({"cuda_graph": True}, "needs a GPU"),
        ({"kernels": True}, "GPU"),
        ({"lora_rank": 2, "lora_targets": ("q_proj", "vproj")}, "no layer named 'vproj'"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_bad_input_is_one_message_before_ranks_start(settings, tmp_path, capsys, monkeypatch, changes, message):
    monkeypatch.setattr("gradloom.train.job.Job.launch", lambda *args: pytest.fail("ranks were started"))
    monkeypatch.setattr("gradloom.cli.train.fork_server", lambda needed: nullcontext())
    config = settings(**changes)
    (tmp_path / "run.yaml").write_text(dump_settings(config))
    assert main(["train", "--config", str(tmp_path / "run.yaml")]) == 2
    error = capsys.readouterr().err
    assert re.search(message, error) and error.count("gradloom: error:") == 1
    assert not Path(config.out).exists()


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.tiers(thorough=["True", "False"])
def test_a_steady_step_never_waits_for_the_gpu(settings, monkeypatch, cuda_graph):
    from gradloom.train.loop import Loop

    step = Loop.step

    def strict(self):
        torch.cuda.set_sync_debug_mode("error" if 5 <= self.position.step < 9 else "default")
        return step(self)

    monkeypatch.setattr(Loop, "step", strict)
    config = settings(device="cuda", steps=10, cuda_graph=cuda_graph)
    try:
        assert train(config) == 0
    finally:
        torch.cuda.set_sync_debug_mode("default")
    reference = replace(config, device="cpu", cuda_graph=False, out=config.out + "-cpu")
    assert train(reference) == 0
    assert column(config, "loss") == pytest.approx(column(reference, "loss"), rel=0.02)
    assert "bf16" in log(config) and "compile" in log(config)


@slow
def test_the_demonstration_learns(tmp_path):
    done = subprocess.run([sys.executable, "-m", "gradloom", "train"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "A sample:" in done.stdout, done.stderr
    (metrics,) = tmp_path.glob("runs/*/metrics.jsonl")
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    assert losses[-1] < losses[0] / 2


@slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_hub_models_train_alike_on_one_rank_and_two(settings, name):
    common = {"model": name, "data": (), "steps": 3, "seq_len": 64, "lr": None, "dropout": False, "save_interval": 0}
    one, two = settings("one", **common), settings("two", nproc=2, timeout=600.0, **common)
    assert train(one) == train(two) == 0
    assert column(two, "loss") == pytest.approx(column(one, "loss"), abs=1e-4)
    ids = prepare_job(one).data.batch(range(4))["input_ids"]
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids, labels=ids).loss.item()
    assert column(two, "loss")[0] == pytest.approx(theirs, abs=1e-4)
    assert AutoModelForCausalLM.from_pretrained(f"{two.out}/model").generate(ids[:1, :8], max_new_tokens=4).shape[1] > 8

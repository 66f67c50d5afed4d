"""`gradloom train` with `--optimizer muon`, `--offload-optimizer` and `--recompute offload`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import gradloom
from gradloom.testing import plain_gradients
from gradloom.train.build import microbatches
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from tests.train.support import assert_same_run, column, log, refused, weights

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, ")
MUON = {"optimizer": "muon", "schedule": "constant", "warmup_steps": 0}


def moved(config, start):
    return {name: value - start[name] for name, value in weights(config).items()}


def test_muon_takes_the_matrices_and_adamw_the_rest_at_one_rate(settings, files):
    config = settings(optimizer="muon", muon_momentum=0.8, clip_grad=0.0, adam_eps=1e-3, nproc=2, zero=3)
    train(config)
    model = AutoModelForCausalLM.from_pretrained(files / "model")
    start, job = {name: value.clone() for name, value in model.state_dict().items()}, prepare_job(config)
    named = dict(model.named_parameters())
    matrices = [param for name, param in named.items() if name.endswith("_proj.weight")]
    rest = [
        {"params": [model.lm_head.weight]},
        {"params": [p for p in named.values() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizers = (
        torch.optim.Muon(matrices, momentum=0.8, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1),
    )
    for step, lr in enumerate(column(config, "lr")):
        _, gradients = plain_gradients(model, gradloom.causal_lm_loss, microbatches(job, 4 * step, 0, 1))
        for name, param in named.items():
            param.grad = gradients[name].float()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
    for name, ours in moved(config, start).items():
        plain = named[name].detach() - start[name]
        assert (ours - plain).norm() < 0.05 * plain.norm(), name  # The iteration is in bf16.


@pytest.mark.thorough
def test_muon_resumes_to_the_same_bits_with_offload_turned_on(settings):
    whole, parted = settings("whole", **MUON, nproc=2), settings("parted", **MUON, nproc=2, offload_optimizer=True)
    for config in (whole, settings("parted", **MUON, nproc=2, steps=2), parted):
        train(config)
    assert_same_run(parted, whole)
    assert "offload_optimizer, muon" in log(parted)


def test_muon_resumes_under_another_layout_and_as_no_other_optimizer(settings):
    whole, parted = settings("whole", **MUON), settings("parted", **MUON, nproc=2, tp=2)
    for config in (whole, settings("parted", **MUON, steps=2), parted):
        train(config)
    assert column(parted, "loss") == pytest.approx(column(whole, "loss"), rel=1e-3)
    with refused("--optimizer was muon and is now adamw"):
        train(settings("parted", steps=6))


def test_offload_changes_no_bit(settings):
    usual = settings("usual", dtype="bf16", recompute="full")
    offloaded = settings("offloaded", dtype="bf16", recompute="offload", offload_optimizer=True, offload_share=0.5)
    for config in (usual, offloaded):
        train(config)
    assert_same_run(offloaded, usual)


@pytest.mark.thorough
def test_a_lora_run_resumes_with_the_other_ways_to_fit(settings):
    lora = {"lora_rank": 2, "schedule": "constant", "warmup_steps": 0}
    ways = {"recompute": "full", "recompute_blocks": 1, "tile_tokens": 16, "offload_weights": True}
    whole, parted = settings("whole", **lora), settings("parted", **lora, nproc=2, zero=3, **ways)
    for config in (whole, settings("parted", **lora, steps=2), parted):
        train(config)
    assert column(parted, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"muon_momentum": 0.9}, "--muon-momentum has no effect without --optimizer muon"),
        ({"offload_share": 0.5}, "--offload-share has no effect without --offload-optimizer"),
        ({"recompute": "offload", "cuda_graph": True}, "--cuda-graph does not work with --recompute offload"),
        ({"optimizer": "muon", "freeze": ("*_proj",)}, "found no trainable matrix"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_bad_flags(settings, changes, message):
    with refused(message):
        train(settings(**changes))

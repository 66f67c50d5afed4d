"""`verify` with dropout on."""

import json
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import gradloom
from gradloom import Layout, causal_lm_loss, verify
from gradloom.cli.main import main
from gradloom.tensor_parallel import dropout as tp_dropout
from tests.tiny import text, tiny


def gpt2(**rates):
    return tiny("gpt2", **(rates or {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1})).train()


def slopes(report):
    return [tensor for tensor in report.tensors.values() if tensor.kind == "slope"]


def _verify(layout, options):
    data_rank = dist.get_rank() if layout.tp == layout.cp == layout.pp == 1 else 0
    return verify(gpt2(), causal_lm_loss, [text(data_rank), text(2 + data_rank)], layout, **options)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(zero=3), {"recompute": "selective"}),
        (Layout(zero=1), {"dtype": torch.bfloat16, "offload_optimizer": True}),
        (Layout(tp=2, sequence_parallel=True), {"recompute": True}),
        (Layout(cp=2), {"recompute": "selective"}),
        (Layout(pp=2), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:On a CPU")
@pytest.mark.tiers(quick=1)
def test_right_layouts_are_equal(ranks, layout, options):
    for report in ranks.run(2, _verify, layout, options):
        assert report.ok and len(slopes(report)) > 1 and "With dropout on" in str(report), report


@pytest.mark.parametrize("rate", ["attn_pdrop", "resid_pdrop"])
def test_a_recompute_that_draws_other_masks_is_found(rate):
    model = gpt2(**{rate: 0.1})
    model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    report = verify(model, causal_lm_loss, [text()], device="cpu")
    assert report.verdict == "different" and report.first.cause.kind == "masks", report


def _with_each_ranks_own_masks():
    """As if replicated activations were masked from each rank's own stream."""
    model = gpt2(resid_pdrop=0.1)
    with patch.object(tp_dropout, "derive_seed", lambda *_: dist.get_rank()):
        return verify(model, causal_lm_loss, [text()], Layout(tp=2))


def test_replicas_that_draw_different_masks_are_found(ranks):
    assert all(report.verdict == "different" and slopes(report) for report in ranks.run(2, _with_each_ranks_own_masks))


def test_a_loss_whose_gradient_is_not_its_derivative_is_unchecked():
    def surrogate(model, batch):
        logprobs = gradloom.token_logprobs(model, batch)
        return (logprobs - logprobs.detach()).exp().sum()

    report = verify(gpt2(), surrogate, [text()], device="cpu")
    assert report.verdict == "unchecked" and "dropout rates to 0" in str(report), report
    assert verify(gpt2().eval(), surrogate, [text()], device="cpu").ok


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [["--offload-optimizer", "--offload-share", "0.5"], ["--no-dropout"]])
def test_the_command_checks_the_dropout_that_training_would_have(tmp_path, capsys, flags):
    tiny("gpt2", vocab_size=300, resid_pdrop=0.1).config.save_pretrained(tmp_path)
    arguments = [
        "--model",
        str(tmp_path / "config.json"),
        "--nproc",
        "1",
        "--seq-len",
        "16",
        "--device",
        "cpu",
        "--json",
        *flags,
    ]
    assert main(["verify", *arguments]) == 0
    kinds = {tensor["kind"] for tensor in json.loads(capsys.readouterr().out)["steps"][-1]["tensors"]}
    assert ("slope" in kinds) == ("--no-dropout" not in flags)

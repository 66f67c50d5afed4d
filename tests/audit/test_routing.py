"""`verify` of a mixture in bf16, and its verdict where a tolerance means nothing."""

import json
import statistics
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import Layout, UsageError, diff
from gradloom.cli.main import main
from tests.expert_parallel.common import FAMILIES, build
from tests.tiny import padded, text

from .models import save


def _verify(kind, layout, replays=True, checkpointing=False, **options):
    model = build(kind, 16, num_hidden_layers=4, hidden_size=32, **options.pop("config", {}))
    if checkpointing:
        model.gradient_checkpointing_enable()
    rank = torch.distributed.get_rank() % layout.data_size(torch.distributed.get_world_size())
    data = [text(rank, 2, 40), padded(rank)]
    with (
        patch("gradloom.audit.verify.routing.find_moe_layers", lambda model: []) if not replays else torch.enable_grad()
    ):
        return gradloom.verify(model, gradloom.causal_lm_loss, data, layout, dtype=torch.bfloat16, **options)


def _tolerances(report):
    return [x.tolerance for step in report.steps for x in step.tensors if x.kind == "wgrad" and ".mlp." in x.name]


CASES = [
    *((kind, Layout(ep=2), {}) for kind in FAMILIES),
    ("qwen2_moe", Layout(tp=2, sequence_parallel=True), {"checkpointing": True}),
    ("qwen3_moe", Layout(cp=2), {"recompute": True, "include": "*.mlp.gate"}),
    ("mixtral", Layout(pp=2), {}),
    ("deepseek_v3", Layout(), {"config": {"n_group": 4, "topk_group": 2}}),
    pytest.param("mixtral", Layout(zero=3), {"compile": True}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("kind", "layout", "options"), CASES)
@pytest.mark.tiers(thorough="qwen3_moe-layout1-options1")
def test_replayed_routing_keeps_tolerances_narrow(ranks, kind, layout, options):
    report = ranks.run(2, _verify, kind, layout, **options)[0]
    assert report.verdict == "equal" and statistics.median(_tolerances(report)) < 0.15, report
    assert report.steps[0].precision == "bfloat16"


@pytest.mark.gpu
def test_on_gpus(gpu_ranks):
    assert gpu_ranks.run(2, _verify, "mixtral", Layout(zero=3))[0].verdict == "equal"


def test_a_router_that_cannot_be_replayed_is_checked_in_fp32(ranks):
    report = ranks.run(1, _verify, "mixtral", Layout(), replays=False)[0]
    assert report.ok and report.steps[0].precision == "float32" and "In bf16 nothing differed" in str(report)


def test_a_wrong_router_gradient_is_the_first_that_differs(tmp_path):
    for name, factor in (("a", 1.0), ("b", 3.0)):
        model, ids = build("mixtral", 16, num_hidden_layers=2, hidden_size=32), text(0, 2, 40)["input_ids"]

        def scale_gradient(router, args, output, factor=factor):
            output[1].register_hook(lambda grad: grad * factor)

        model.model.layers[1].mlp.gate.register_forward_hook(scale_gradient)
        with gradloom.capture(model, tmp_path / name):
            model(ids, labels=ids).loss.backward()
    assert diff(tmp_path / "a", tmp_path / "b").first.name == "model.layers.1.mlp.gate.weight"


def test_balancing_is_left_out(ranks):
    assert ranks.run(1, _verify, "mixtral", Layout(), balance="global", balance_rate=1.0)[0].verdict == "equal"


def test_a_pattern_must_match_more_than_routing(ranks):
    with pytest.raises((UsageError, gradloom.RankError), match="matched nothing"):
        ranks.run(1, _verify, "mixtral", Layout(), include="nothing")


def test_a_wide_tolerance_of_the_users_is_unchecked_too(tmp_path, capsys):
    path = save(tmp_path / "step")
    assert diff(path, path).verdict == diff(path, path, precision="bf16").verdict == "equal"
    assert main(["diff", str(path), str(path), "--rtol", "0.67", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["verdict"] == "unchecked"
    report = diff(path, path, rtol=0.67)
    assert not report.ok and not report and report.step is None and "Unchecked" in report.to_html()
    assert main(["diff", str(path), str(path)]) == 0

"""Ordering a step's samples, and skipping under TRL's trainers."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from gradloom import Layout
from gradloom.skipping.order import arrange, deal, sample_cost
from tests.hf.trainers import make, on_rank, weights
from tests.skipping.common import build, conversations, stacked

Dataset = pytest.importorskip("datasets").Dataset
utils = pytest.importorskip("trl.trainer.utils")


def test_groups_stay_together_and_ranks_that_meet_are_equally_busy():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(50, size=length) for length in (100, 400, 110, 420)]
    groups = rng.permutation(np.repeat(range(4), 4))
    samples = [[np.append(prompts[group], rng.integers(50, size=rng.integers(5, 60)))] for group in groups]
    order = arrange(samples, width=64)
    assert sorted(order) == list(range(16))
    by_rank = [[set(groups[list(chosen)]) for chosen in deal(order, 4, rank, 2)] for rank in range(2)]
    assert {*by_rank[0][0], *by_rank[1][0]} == {1, 3} and {*by_rank[0][1], *by_rank[1][1]} == {0, 2}
    assert all(len(chosen) == 1 for micro_batches in by_rank for chosen in micro_batches)


def test_a_samples_cost_counts_a_common_prefix_once():
    long, short = np.arange(100), np.arange(60)
    assert sample_cost([short, long], 64) == sample_cost([long], 64) < sample_cost([short + 1, long], 64)


def _words(seed, length):
    return "".join(f"w{word} " for word in np.random.default_rng(seed).integers(35, size=length))


def _rollout(prompts, trainer):
    ids = trainer.processing_class(prompts)["input_ids"]
    answers = [[2 + (7 * i + j + sum(x)) % 35 for j in range(2 + (5 * i + x[0]) % 11)] for i, x in enumerate(ids)]
    return {"prompt_ids": ids, "completion_ids": answers, "logprobs": None}


def _train(kind, folder, layout, settings):
    """Returns the weights, and the share of tokens that were skipped. Four prompts are each used several times."""
    prompts = [_words(i % 4, 30 + 5 * (i % 4)) for i in range(16)]
    answers = [_words(50 + i, 3 + 7 * i % 13) for i in range(32)]
    columns = {
        "SFTTrainer": {"prompt": prompts, "completion": answers[:16]},
        "DPOTrainer": {"prompt": prompts, "chosen": answers[:16], "rejected": answers[16:]},
        "GRPOTrainer": {"prompt": prompts[:4]},
    }
    given = {"train_dataset": Dataset.from_dict(columns[kind]), "eval_dataset": None}
    if kind == "GRPOTrainer":
        given |= {
            "rollout_func": _rollout,
            "reward_funcs": lambda completion_ids, **_: [float(x[0]) for x in completion_ids],
        }
        settings = {"num_generations": 4, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4} | settings
    if kind == "DPOTrainer":
        given["ref_model"] = build(seed=1)
    trainer = make(kind, folder, layout, model=build(), given=given, **settings)
    trainer.train()
    shares = [line.get("skipped_token_share", 0) for line in trainer.state.log_history if "loss" in line]
    return weights(trainer), sum(shares) / len(shares)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "size", "settings", "least", "most"),
    [
        ("SFTTrainer", 2, {}, 0.15, 1),
        ("DPOTrainer", 2, {}, 0.45, 1),
        ("DPOTrainer", 1, {"loss_type": "aot"}, 0.3, 1),
        ("GRPOTrainer", 1, {"num_iterations": 2}, 0.55, 1),
        ("GRPOTrainer", 1, {"loss_type": "bnpo"}, 0.1, 0.5),
    ],
    ids=["sft", "dpo", "dpo by micro-batch", "grpo", "grpo by micro-batch"],
)
def test_trl_gets_the_stock_update(ranks, tmp_path, monkeypatch, kind, size, settings, least, most):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    expected, _ = on_rank(_train, kind, tmp_path / "stock", None, settings)
    ours, share = ranks.run(size, on_rank, _train, kind, tmp_path / "ours", Layout(zero=3), settings)[0]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)
    assert least < share < most


def _fused_head(folder, layout):
    trainer = make("DPOTrainer", folder, layout, model=build(), given={"ref_model": build(seed=1)})
    with patch.object(utils._ChunkedLogProbFunction, "apply", wraps=utils._ChunkedLogProbFunction.apply) as head:
        output = trainer.model(**stacked(conversations(), left=2), fused_lm_head=True)
    return dict(output), len(head.call_args.args[0])


@pytest.mark.thorough
def test_trls_head_gets_only_the_scored_tokens_and_gives_the_same_outputs(tmp_path):
    expected, _ = on_rank(_fused_head, tmp_path, None)
    ours, rows = on_rank(_fused_head, tmp_path, Layout())
    torch.testing.assert_close(ours, expected)
    assert rows == expected["label_mask"].sum()

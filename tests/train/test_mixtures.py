"""`gradloom train` on mixtures of experts."""

import json
import statistics

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gradloom.data import byte_tokenizer
from gradloom.hf.export.export import export_checkpoint
from gradloom.hf.lora import add_lora
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from tests.checkpoint.architectures import tiny_model
from tests.tiny import text, tiny
from tests.train.support import column, log, records, refused, weights


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    for kind in ("qwen3_moe", "deepseek_v3"):
        tiny(kind, vocab_size=260, initializer_range=0.1).save_pretrained(folder / kind)
        byte_tokenizer().save_pretrained(folder / kind)
    return folder


@pytest.mark.parametrize(("kind", "method"), [("qwen3_moe", "global"), ("deepseek_v3", "bias")])
@pytest.mark.tiers(quick="qwen3_moe-global", thorough=0)
def test_a_resume_under_another_ep_goes_on_alike(settings, mixtures, kind, method):
    same = {"model": str(mixtures / kind), "balance": method, "balance_rate": 0.1, "schedule": "constant"}
    whole, halves = settings("whole", **same), settings("halves", **same, nproc=2, ep=2)
    for config in (whole, settings("halves", **same, steps=2), halves):
        train(config)
    for key in ("loss", "grad_norm", "max_load", "load/model.layers.1.mlp.experts"):
        assert column(halves, key) == pytest.approx(column(whole, key), rel=1e-4), key
    assert min(column(whole, "max_load")) >= 1


def test_a_buffer_that_forward_updates_moves_only_in_the_steps(settings, mixtures, monkeypatch):
    router = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3TopkRouter
    forward, name = router.forward, "model.layers.1.mlp.gate.e_score_correction_bias"

    def counting(self, hidden):
        self.e_score_correction_bias += 1
        return forward(self, hidden)

    monkeypatch.setattr(router, "forward", counting)
    config = settings(model=str(mixtures / "deepseek_v3"), steps=2)
    assert train(config) == 0
    expected = load_file(mixtures / "deepseek_v3/model.safetensors")[name] + 2
    torch.testing.assert_close(weights(config)[name], expected)
    export_checkpoint(f"{config.out}/checkpoints/step_0000002", f"{config.out}/again")
    torch.testing.assert_close(load_file(f"{config.out}/again/model.safetensors")[name], expected)


def test_the_routers_loss_is_logged_apart_and_is_no_part_of_perplexity(settings, mixtures, files):
    same = {"model": str(mixtures / "qwen3_moe"), "steps": 1, "eval_data": (str(files / "held_out.jsonl"),)}
    configs = settings("with", **same, balance="model"), settings("without", **same)
    for config in configs:
        train(config)
    (balanced,), (plain,) = map(records, configs)
    for key in ("loss", "initial_eval_perplexity"):
        assert balanced[key] == pytest.approx(plain[key], rel=1e-6)
    assert balanced["total_loss"] == pytest.approx(balanced["loss"] + 1e-3 * balanced["router_loss"], rel=1e-6)
    assert balanced["router_loss"] > 1 and "router_loss" not in plain and "balances" not in log(configs[1])


@pytest.mark.parametrize(("kind", "method"), [("qwen3_moe", "global"), ("deepseek_v3", "bias")])
@pytest.mark.tiers(quick=1)
def test_pre_training_without_balancing_is_warned_of(settings, mixtures, kind, method):
    model = str(mixtures / kind / "config.json")
    assert any(f"Add --balance {method}" in note for note in prepare_job(settings(model=model)).notes)
    assert not any("balances" in note for note in prepare_job(settings(model=model, balance=method)).notes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ep": 2, "nproc": 2}, "has none .* Use --ep 1"),
        ({"balance": "model"}, "router loss of the model's own"),
        ({"balance": "bias"}, "--balance bias balances experts"),
        ({"balance_rate": 0.1}, "no effect without --balance"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_what_a_dense_model_refuses(settings, changes, words):
    with refused(words):
        prepare_job(settings(**changes))


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "phimoe", "hunyuan_v1_moe"])
def test_default_lora_leaves_routers_alone(kind):
    def adapted(**options):
        model = add_lora(tiny_model(kind), base="base", rank=2, alpha=4, dropout=0, targets=[], **options)
        return {name: param.shape for name, param in model.named_parameters() if param.requires_grad}

    as_released = adapted(adapt_routers=True, adapt_all_experts=False)
    others = {name: shape for name, shape in as_released.items() if ".gate." not in name and ".router." not in name}
    assert adapted(adapt_all_experts=False) == others != as_released
    assert not any(".gate." in name or ".router." in name for name in adapted())


@pytest.mark.thorough
def test_an_adapter_trained_under_ep_is_served_as_its_merge(settings, mixtures):
    import peft

    same = {"model": str(mixtures / "qwen3_moe"), "lora_rank": 2}
    adapter, merged = settings("adapter", **same, nproc=2, ep=2), settings("merged", **same, lora_merge=True)
    train(adapter)
    train(merged)
    assert any("experts" in name for name in weights(adapter))
    served = peft.AutoPeftModelForCausalLM.from_pretrained(f"{adapter.out}/model")
    expected = transformers.AutoModelForCausalLM.from_pretrained(f"{merged.out}/model")
    torch.testing.assert_close(served(**text()).logits, expected(**text()).logits, rtol=0, atol=1e-3)


SMALL = {
    "vocab_size": 260,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
}
OWN = {
    "qwen3_moe": {"num_experts": 16, "norm_topk_prob": True, "router_aux_loss_coef": 0.1},
    "deepseek_v3": {
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "n_routed_experts"), 16),
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "kv_lora_rank": 32,
        "q_lora_rank": None,
    },
}
RATES = {"global": 0.1, "bias": 0.01}  # Ten times the defaults, which are for much longer runs.


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "methods"), [("qwen3_moe", ["model", "global"]), ("deepseek_v3", ["bias"])])
def test_300_steps_of_real_text_stay_balanced(settings, tmp_path, kind, methods):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **SMALL, **OWN[kind]}))
    same = {"model": str(tmp_path / "config.json"), "data": (), "steps": 300, "seq_len": 64, "global_batch_size": 16}
    found = {}
    for method in (None, *methods):
        train(config := settings(str(method), **same, lr=1e-3, balance=method, balance_rate=RATES.get(method)))
        found[method] = [statistics.mean(column(config, key)[-200:]) for key in ("max_load", "loss")]
    print(found)
    assert all(
        found[method][0] < found[None][0] / 1.5 and found[method][1] < found[None][1] * 1.05 for method in methods
    )

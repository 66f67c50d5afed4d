"""Llama 4's own code runs every expert on every token. An engine runs only the chosen ones."""

import copy

import peft
import pytest
from torch.utils.flop_counter import FlopCounterMode

import gradloom
from tests.recurrent.families import build
from tests.skipping.common import start
from tests.tensor_parallel.common import check_step
from tests.tiny import loss_by_document, text


def llama4(lora=False):
    model = build("llama4", num_experts_per_tok=2, num_hidden_layers=2)
    if lora:
        targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    return model


def check(lora=False, **options):
    model = llama4(lora)
    plain = copy.deepcopy(model)
    engine = start(model, **options)
    data = [text(seed, 2, 19) for seed in range(engine.data_size)]
    check_step(engine, plain, gradloom.causal_lm_loss, data, loss_by_document)
    engine.zero_grad()
    engine.close()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("options", [{"ep": 2}, {"tp": 2}, {"fuse_wgrad": False}], ids=["ep", "tp", "unfused"])
@pytest.mark.tiers(thorough=["ep-True", "unfused-False"])
def test_two_experts_for_each_token(ranks, options, lora):
    ranks.run(2, check, lora, **options)


@pytest.mark.thorough
def test_no_dense_gemm_runs_and_closing_restores_the_models_own_code():
    def batched_flops(model):
        with FlopCounterMode(display=False) as counter:
            model(**text())
        counts = counter.get_flop_counts()["Llama4ForCausalLM.model.layers.0.feed_forward"]
        return sum(flops for operator, flops in counts.items() if str(operator) == "aten.bmm")

    model = llama4()
    dense = batched_flops(model)
    engine = start(model, zero=0)
    assert batched_flops(model) == 0
    engine.close()
    assert batched_flops(model) == dense > 0


@pytest.mark.slow
def test_verify_and_plan_take_it_with_global_balancing(tmp_path):
    from gradloom.cli.main import main

    llama4().save_pretrained(tmp_path / "model")
    (tmp_path / "data.txt").write_text("The quick brown fox jumps over the lazy dog. " * 100)
    layout = ["--model", str(tmp_path / "model"), "--ep", "2", "--seq-len", "32"]
    data = ["--data", str(tmp_path / "data.txt"), "--tokenizer", "bytes", "--cache-dir", str(tmp_path / "cache")]
    assert main(["verify", *layout, *data, "--nproc", "2"]) == 0
    training = ["--out", str(tmp_path / "run"), "--steps", "2", "--balance", "global"]
    assert main(["train", *layout, *data, *training, "--nproc", "2"]) == 0
    assert main(["plan", *layout, "--gpus", "2"]) == 0

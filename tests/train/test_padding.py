"""Each conversation gets the gradient that it has alone, and a run has few different lengths."""

from dataclasses import replace

import pytest
import torch
import transformers

from gradloom import UsageError, load_gradients
from gradloom.data import byte_tokenizer
from gradloom.testing import assert_gradients_equal
from gradloom.train.build import microbatches
from gradloom.train.job import prepare_job
from gradloom.train.padding import padding_behaviour
from gradloom.train.run import train
from tests.checkpoint.architectures import tiny_model
from tests.data.helpers import chat, write_jsonl
from tests.train.support import llama, plain_chat_gradients, records

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def assert_each_as_alone(settings, tmp_path, model):
    chats = [chat("Q", "A" * length) for length in (3, 15, 30, 70)]
    data = (str(write_jsonl(tmp_path / "chats.jsonl", chats)),)
    common = {"seq_len": None, "global_batch_size": None, "steps": 1, "save_wgrads_interval": 1}
    config = settings(model=saved(model, tmp_path / "start"), data=data, eval_data=data, **common)
    assert train(config) == 0
    loss, gradients = plain_chat_gradients(model, chats)
    assert_gradients_equal(load_gradients(f"{config.out}/gradients/step_0000001").wgrads, gradients)
    assert records(config)[0]["initial_eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_long_conversation_does_not_switch_longrope_for_a_short_one(settings, tmp_path):
    rope = LONGROPE | {"original_max_position_embeddings": 40, "factor": 2.0}
    assert_each_as_alone(settings, tmp_path, llama(rope_parameters=rope, initializer_range=0.3))


def test_a_model_that_sees_masked_padding_gets_none_and_no_plan_for_each_length(settings, tmp_path, monkeypatch):
    block = transformers.models.mamba.modeling_mamba.MambaBlock
    forward, may_use_cudnn = block.forward, []

    def sees_padding(self, x, **more):
        if torch.is_grad_enabled():
            may_use_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return forward(self, x, **more) + x.shape[1] / 50

    monkeypatch.setattr(block, "forward", sees_padding)
    assert_each_as_alone(settings, tmp_path, tiny_model("mamba", num_hidden_layers=1))
    # The last four passes are the reference's.
    assert may_use_cudnn[-8:] == [False] * 4 + [True] * 4

    tuned = settings("tuned", model=str(tmp_path / "start"), data=(str(tmp_path / "chats.jsonl"),), seq_len=None)
    config = prepare_job(replace(tuned, tune=True)).config
    assert (config.compile, config.cuda_graph, config.merge_gemms) == (False, False, None)
    assert prepare_job(replace(tuned, compile=True)).config.compile


def test_trimmed_lengths_are_few(settings, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("Q", "A" * length) for length in range(1, 1000, 10)])
    model = saved(tiny_model("bloom", n_layer=1), tmp_path / "start")
    sizes = {"seq_len": 1024, "global_batch_size": 100, "micro_batch_size": 1}
    job = prepare_job(settings(model=model, data=(str(data),), **sizes))
    batches = microbatches(job, 0, 0, 1)
    assert {batch["input_ids"].shape[1] for batch in batches} == {32, 64, 128, 256, 384, 512, 768, 1024}
    assert sorted(int(batch["attention_mask"].sum()) for batch in batches) == list(range(23, 1022, 10))


@pytest.mark.parametrize("kind", ["bert-generation", "cpmant", "xlnet"])
@pytest.mark.tiers(quick=1)
def test_a_model_that_sees_later_tokens_is_refused(settings, tmp_path, kind):
    torch.manual_seed(0)
    with pytest.raises(UsageError, match="not a causal language model"):
        prepare_job(settings(model=saved(tiny_model(kind), tmp_path / "start")))


@pytest.mark.parametrize("kind", ["qwen3_next", "granitemoehybrid"])
@pytest.mark.thorough
def test_hybrid_models_of_full_size_are_packed(kind):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind))
    behaviour = padding_behaviour(model)
    assert behaviour.unpacked is None and not behaviour.sees_padding

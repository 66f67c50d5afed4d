"""Weights for an RL sampler. The receiver is a second transformers model, which knows only the stored names."""

import sys
import types
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import gather_object
from safetensors.torch import load_file

import gradloom
from gradloom import Layout
from gradloom.testing import assert_gradients_equal
from tests.hf.trainers import make, on_rank, weights
from tests.tiny import text, tiny


def _with_lora(model):
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    )


def _streamed(folder, layout, lora, options):
    model = tiny("qwen3_moe", tie_word_embeddings=True)
    model = _with_lora(model) if lora else model
    engine = gradloom.parallelize(model, layout, timeout=60, **options)
    optimizer = engine.optimizer(torch.optim.SGD, lr=0.1)
    engine.forward_backward(gradloom.causal_lm_loss, [text()])
    optimizer.step()
    for number, more in enumerate([{}, {"dtype": torch.bfloat16, "exclude": ["*norm*"]}]):
        engine.export(folder / str(number), **more)
        streamed = {name: value.cpu() for name, value in engine.iter_export(**more)}
        assert "model.layers.0.mlp.experts.3.up_proj.weight" in streamed
        tolerance = 0 if engine.device.type == "cpu" or not lora else None
        stored = load_file(folder / str(number) / "model.safetensors")
        torch.testing.assert_close(streamed, stored, rtol=tolerance, atol=tolerance)
    engine.close()


@pytest.mark.parametrize(
    ("size", "layout", "lora", "options"),
    [
        (2, Layout(zero=3), True, {"dtype": torch.bfloat16}),
        (2, Layout(ep=2), False, {}),
        (2, Layout(tp=2), True, {}),
        (2, Layout(pp=2), False, {"dtype": torch.bfloat16}),
        (2, Layout(zero=0), True, {"dtype": torch.bfloat16}),
        (2, Layout(zero=3), True, {"quantize": "nf4"}),
        (4, Layout(zero=3, tp=2, ep=2), False, {}),
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1, thorough=1)
def test_every_rank_streams_what_export_writes(ranks, size, layout, lora, options, tmp_path):
    ranks.run(size, _streamed, tmp_path, layout, lora, options)


@pytest.mark.gpu
def test_the_stream_on_gpus(gpu_ranks, tmp_path):
    gpu_ranks.run(2, _streamed, tmp_path, Layout(zero=3), False, {"dtype": torch.bfloat16})


class _ParamMeta(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


def _as_weight_source():
    name = "vllm.distributed.weight_transfer.base"
    module = types.SimpleNamespace(ParamMeta=_ParamMeta, WeightSource=type("WeightSource", (), {}))
    engine = gradloom.parallelize(tiny("qwen3_moe"), Layout(zero=3), timeout=60)
    with patch.dict(sys.modules, {name: module}):
        source = engine.weight_source(torch.bfloat16)
    assert isinstance(source, module.WeightSource)
    for _ in range(2):
        assert [(name, value.dtype, value.shape) for name, value in source.iter_full()] == source.metadata


@pytest.mark.thorough
def test_a_weight_source_declares_what_each_pass_yields(ranks):
    ranks.run(2, _as_weight_source)


class _Server:
    """Stands in for TRL's client of a vLLM server. Its completions depend only on its weights and the prompts."""

    def __init__(self, config, **_):
        self.config = config
        self.model = None

    def get_server_info(self):
        return {"lora_config": None, "model_config": {"logprobs_mode": "processed_logprobs"}}

    def init_communicator(self, device): ...
    def reset_prefix_cache(self): ...
    def reset_encoder_cache(self): ...

    def update_named_params(self, metadata, named):
        received = {name: value.clone() for name, value in named}
        assert [(name, list(value.shape)) for name, value in received.items()] == [(n, s) for n, _, s in metadata]
        cls = getattr(transformers, self.config.architectures[0])
        self.model, info = cls.from_pretrained(None, config=self.config, state_dict=received, output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"]

    @torch.no_grad()
    def generate(self, prompts, n, **_):
        completions, logprobs = [], []
        for prompt in prompts:
            scores = self.model(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
            for token in scores.topk(n).indices.tolist():
                completions.append([token])
                logprobs.append([[float(scores[token])]])
        answer = {"prompt_ids": prompts, "completion_ids": completions, "logprobs": logprobs}
        return answer | {"logprob_token_ids": None, "sampling_mask": None}


class _AdapterServer(_Server):
    def get_server_info(self):
        lora = {"lora_config": {"max_lora_rank": 8, "max_loras": 2}, "parallel_config": {"data_parallel_size": 1}}
        return super().get_server_info() | lora

    def unload_lora_adapter(self, name): ...

    def load_lora_adapter(self, name, path):
        self.adapter = load_file(f"{path}/adapter_model.safetensors")


def _vllm(server, config):
    from trl.generation import vllm_generation

    available = {"is_vllm_available": lambda min_version=None: min_version is None}
    return patch.multiple(vllm_generation, create=True, VLLMClient=partial(server, config), **available)


def _adapter_alone(folder):
    import peft

    model = _with_lora(tiny())
    expected = peft.get_peft_model_state_dict(_with_lora(tiny()))
    with _vllm(_AdapterServer, None):
        settings = {"use_vllm": True, "vllm_mode": "server", "num_generations": 2}
        trainer = make("GRPOTrainer", folder, Layout(zero=3), model=model, given={"reward_funcs": _reward}, **settings)
        trainer.vllm_generation.sync_weights()
    if dist.get_rank() == 0:
        torch.testing.assert_close(trainer.vllm_generation.vllm_client.adapter, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_server_that_takes_adapters_gets_only_the_adapter(ranks, tmp_path):
    ranks.run(2, on_rank, _adapter_alone, tmp_path)


def _reward(completion_ids, **_):
    return [float(tokens[0] % 5) for tokens in completion_ids]


def _grpo(folder, layout, lora=False):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "start")
    given = {"reward_funcs": _reward}
    if lora:
        torch.manual_seed(0)
        given["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    config = transformers.AutoConfig.from_pretrained(folder / "start")
    with _vllm(_Server, config):
        settings = {"use_vllm": True, "vllm_mode": "server", "num_generations": 2, "router_aux_loss_coef": 0.0}
        trainer = make("GRPOTrainer", folder, layout, model=model, given=given, max_steps=3, **settings)
        trainer.train()
        trainer.vllm_generation.sync_weights()
    with torch.no_grad():
        logits = trainer.model.eval()(**text()).logits
        if not dist.is_initialized() or dist.get_rank() == 0:
            received = trainer.vllm_generation.vllm_client.model(**text()).logits
            torch.testing.assert_close(received, logits)
            assert not torch.allclose(received, tiny("qwen3_moe")(**text()).logits, atol=1e-4)
    return weights(trainer)


@pytest.mark.parametrize(
    ("size", "layout", "lora"),
    [
        (2, Layout(tp=2), False),
        (2, Layout(zero=3), False),
        (2, Layout(ep=2), False),
        (2, Layout(zero=3), True),
        (4, Layout(zero=3, tp=2), False),
    ],
    ids=str,
)
@pytest.mark.tiers(thorough=1)
def test_after_three_grpo_steps_the_receiver_has_the_policys_logits(ranks, size, layout, lora, tmp_path):
    pytest.importorskip("trl")
    tiny("qwen3_moe").save_pretrained(tmp_path / "start")
    expected = on_rank(_grpo, tmp_path, None, lora)
    for found in ranks.run(size, on_rank, _grpo, tmp_path, layout, lora):
        assert_gradients_equal(found, expected)


def _gathering_in_a_subclass(folder):
    import trl

    class Copied(trl.GRPOTrainer):
        def _calculate_rewards(self, inputs, *args):
            assert gather_object([0]) == [0], "two tp ranks are one data rank"
            return super()._calculate_rewards(inputs, *args)

    settings = {"num_generations": 2, "max_steps": 1, "max_completion_length": 2}
    make("GRPOTrainer", folder, Layout(tp=2), cls=Copied, given={"reward_funcs": _reward}, **settings).train()
    assert gather_object([0]) == [0, 0]


@pytest.mark.slow
def test_a_subclass_of_grpo_gathers_from_data_ranks_too(ranks, tmp_path):
    pytest.importorskip("trl")
    ranks.run(2, on_rank, _gathering_in_a_subclass, tmp_path)

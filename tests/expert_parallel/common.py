"""Tiny mixtures, and the comparison of a step with plain PyTorch's."""

import copy
import dataclasses

import torch

import gradloom
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.tiny import own_loss, text, tiny

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"]
_COUNTS = {"deepseek_v3": "n_routed_experts", "qwen3_moe": "num_experts", "qwen2_moe": "num_experts"}
_LAYOUT = [field.name for field in dataclasses.fields(gradloom.Layout)]


def build(kind="mixtral", experts=5, **changes):
    """Five experts, which no number of ranks here divides."""
    depth = {"num_hidden_layers": 3} if kind == "deepseek_v3" else {}
    sizes = {"initializer_range": 0.1, _COUNTS.get(kind, "num_local_experts"): experts, **depth}
    model = tiny(kind, **sizes | changes)
    with torch.no_grad():
        for name, param in model.named_parameters():
            if name.endswith("proj_bias") or not param.any():
                param.normal_(std=0.2)
    return model


def oracle_of(model):
    """It loops over its experts, one by one."""
    plain = copy.deepcopy(model)
    for module in plain.modules():
        if hasattr(module, "has_gate"):
            module.config._experts_implementation = "eager"
    return plain


def start(model, **options):
    layout = {key: options.pop(key) for key in _LAYOUT if key in options}
    size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return gradloom.parallelize(model, gradloom.Layout(**{"ep": size, **layout}), **{"timeout": 120, **options})


def batches(count, seed=0):
    return [text(100 * seed + i, 1 + i % 2, 5 + 3 * (i % 3)) for i in range(count)]


def share(engine, data):
    return data[engine.data_rank :: engine.data_size]


def check_step(engine, plain, data=None, loss_fn=own_loss, oracle=None):
    """Leaves the gradients on both."""
    data = batches(2 * engine.data_size) if data is None else data
    loss, expected = plain_gradients(plain, oracle or loss_fn, data)
    result = engine.forward_backward(loss_fn, share(engine, data))
    assert_gradients_equal(engine.full_gradients(), expected)
    torch.testing.assert_close(result.loss.double().cpu(), loss, rtol=1e-5, atol=0)
    norm = torch.stack([gradient.double().norm() for gradient in expected.values()]).norm()
    torch.testing.assert_close(engine.clip_grad_norm_(torch.inf).double().cpu(), norm, rtol=1e-5, atol=0)
    return result


def check_parity(model, counts=(None,), loss_fn=own_loss, oracle=None, **options):
    """One step for each number of micro-batches."""
    plain = oracle_of(model)
    with hostile():
        engine = start(model, **options)
        for seed, count in enumerate(counts):
            check_step(engine, plain, batches(count or 2 * engine.data_size, seed), loss_fn, oracle)
            engine.model.zero_grad()
    return engine

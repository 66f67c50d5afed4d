"""LoRA on a stored model, in an engine and in plain peft on the decoded weights."""

import zlib

import torch

import gradloom
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.loading import find_model
from gradloom.hf.lora import add_lora
from gradloom.testing import plain_gradients
from tests.quantization.sources import load
from tests.tiny import own_loss, text

RANK = 4


def factors(model):
    """The same values for the adapters on every rank. With peft's zeros, half of the gradients would be zero."""
    return {
        name: 0.1 * torch.randn(param.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        for name, param in model.named_parameters()
        if "lora_" in name
    }


def lora_engine(source, layout=None, *, device="cpu", **options):
    model, stored = assemble(find_model(str(source)), lora=Lora(rank=RANK))
    weights = stored.tensors | factors(model)
    return gradloom.parallelize(model, gradloom.Layout(**layout or {}), weights=weights, device=device, **options)


def plain_lora(model):
    model = add_lora(model, base="base", rank=RANK, alpha=2.0 * RANK, dropout=0.0, targets=())
    model.load_state_dict(factors(model), strict=False)
    return model


def batches(step=0):
    return [text(10 * step + number, length=8) for number in range(2)]


def gradients(engine, step=0):
    engine.zero_grad()
    engine.forward_backward(gradloom.causal_lm_loss, batches(step)[engine.data_rank :: engine.data_size])
    return engine.full_gradients()


def expected_gradients(decoded, steps=1, lr=0.1):
    """Plain peft's gradients in each of some steps of SGD."""
    model = plain_lora(load(decoded))
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=lr)
    result = []
    for step in range(steps):
        result.append(plain_gradients(model, own_loss, batches(step))[1])
        optimizer.step()
    return result

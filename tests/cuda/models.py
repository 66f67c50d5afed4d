"""A deep model that costs nothing on the null driver, and a training step."""

from unittest.mock import patch

import torch

import gradloom
from gradloom.attention import function
from tests.tiny import tiny

DEPTH = 12
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}


def deep(kind="llama", **changes):
    sizes = {**_SIZES, "head_dim": 32, "vocab_size": 1024, "num_hidden_layers": DEPTH, "tie_word_embeddings": True}
    with torch.device("cuda"):
        return tiny(kind, **sizes | changes)


def distinct(length):
    """Two sequences with no prefix in common, also if they are divided into documents."""
    return (torch.arange(length) + torch.tensor([[0], [511]])) % 1021


def batch(**more):
    tensors = {"input_ids": distinct(64), **more}
    return {name: tensor.pin_memory() for name, tensor in tensors.items()}


class Run:
    """Closes its engine at the end of a `with` block."""

    def __init__(self, layout, model=None, loss_fn=gradloom.causal_lm_loss, **options):
        self.engine = gradloom.parallelize(model or deep(), layout, **{"dtype": torch.bfloat16, **options})
        self.optimizer, self.loss_fn = self.engine.optimizer(torch.optim.AdamW), loss_fn
        self.batches = [batch(), batch()]

    def steps(self, count=1):
        for _ in range(count):
            self.engine.forward_backward(self.loss_fn, self.batches)
            self.engine.clip_grad_norm_(1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()


def kernels_of(run):
    """The attention kernels of one step."""
    names = set()

    def forward(q, k, v, sinks, documents, how, usual=function.forward):
        if q.dtype == torch.bfloat16:  # The model's probe runs in fp32.
            names.add(function.kernel_name(q, v, documents, how))
        return usual(q, k, v, sinks, documents, how)

    with patch.object(function, "forward", forward):
        run.steps(1)
    return names

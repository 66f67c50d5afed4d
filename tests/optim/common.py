"""Layouts of tiny models, and Muon written out matrix by matrix."""

import math

import torch

from gradloom import Layout
from tests.expert_parallel.common import build
from tests.tiny import tiny

LAYOUTS = {
    "one": (1, "llama", Layout()),
    "zero0": (2, "llama", Layout(zero=0)),
    "zero1": (3, "llama", Layout(zero=1)),
    "zero2": (2, "phi3", Layout(zero=2)),
    "zero3": (3, "gpt2", Layout(zero=3)),
    "hybrid": (4, "gpt_neox", Layout(zero=3, replicas=2)),
    "weight-shards": (4, "llama", Layout(weight_shards=2)),
    "tp": (2, "phi3", Layout(tp=2)),
    "tp-padded": (3, "qwen2", Layout(tp=3)),
    "tp-copies": (4, "llama", Layout(tp=4, sequence_parallel=True)),
    "tp-zero3": (4, "gpt2", Layout(tp=2, zero=3)),
    "cp": (2, "llama", Layout(cp=2)),
    "experts": (3, "mixtral", Layout(zero=3)),
    "ep": (4, "gpt_oss", Layout(ep=2)),
    "ep-uneven": (3, "qwen3_moe", Layout(ep=3, zero=3)),
    "tp-experts": (2, "gpt_oss", Layout(tp=2)),
    "pp": (4, "llama", Layout(pp=2)),
    "pp-ep": (4, "mixtral", Layout(pp=2, ep=2)),
}


def model_of(kind):
    if kind in ("mixtral", "gpt_oss", "qwen3_moe"):
        return build(kind)
    heads = {"num_attention_heads": 12, "intermediate_size": 25} if kind == "llama" else {}
    heads |= {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 25} if kind == "qwen2" else {}
    return tiny(kind, initializer_range=0.1, tie_word_embeddings=True, **heads | {"hidden_size": 24})


def matrices_of(kind, name, tensor):
    """Views of all the matrices in a block's weight, from each family's own forward."""
    if tensor.ndim == 3:
        return [matrix for expert in tensor for matrix in matrices_of(kind, name, expert)]
    if "gate_up_proj" in name:
        return [tensor[:, ::2], tensor[:, 1::2]] if kind == "gpt_oss" else tensor.chunk(2)
    if "qkv_proj" in name:
        return tensor.split([16, 8, 8])
    if "c_attn" in name:
        return tensor.chunk(3, dim=1)
    if "query_key_value" in name:
        return tensor.view(4, 3, -1, tensor.shape[1]).unbind(1)
    return [tensor]


def is_matrix(name, param):
    inside = ".layers." in name or ".h." in name
    return inside and param.ndim > 1 and not any(word in name for word in ("bias", "router", ".gate."))


class Oracle:
    """In fp64."""

    def __init__(self, kind, lr, weight_decay=0.1, momentum=0.95):
        self.kind, self.lr, self.decay, self.momentum, self.means = kind, lr, weight_decay, momentum, {}

    def updates(self, weights, gradients):
        found = {}
        for name, gradient in gradients.items():
            if is_matrix(name, gradient):
                mean = self.momentum * self.means.get(name, 0) + (1 - self.momentum) * gradient.double()
                self.means[name] = mean
                found[name] = ahead = self.momentum * mean + (1 - self.momentum) * gradient.double()
                for matrix in matrices_of(self.kind, name, ahead):
                    flat = matrix.flatten(0, -2)
                    ratio = math.sqrt(max(1, flat.shape[0] / flat.shape[1]))
                    matrix.copy_(-self.lr * ratio * _orthogonal(flat).view(matrix.shape))
                ahead -= self.lr * self.decay * weights[name].double()
        return found


def _orthogonal(matrix):
    """The iteration acts on each singular value alone."""
    u, values, v = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return u * values @ v

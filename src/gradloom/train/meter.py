"""Brings each step's numbers to the host without making the host wait for the device."""

import math
import resource
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradloom.core.clock import Mark
from gradloom.train.job import Job

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_PER_LAYER_TABLE = ("vocab_size_per_layer_input", "hidden_size_per_layer_input")


def flops_per_token(job: Job) -> float | None:
    """The model's own work, without recompute: 6 a trained weight, 4 a frozen one, and attention as PaLM counts it."""
    if job.data.processor is not None:  # A tower's work doesn't follow from the number of tokens.
        return None
    config = job.source.config.get_text_config()
    # Gemma 4's layers differ in their heads, and its config refuses to give one size for all of them.
    per_layer = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else None
    layers = per_layer or [config] * (getattr(config, "num_hidden_layers", 0) or 0)
    if not layers or any(getattr(layer, name, 0) for layer in layers for name in _EXPERT_COUNTS):
        return None
    hidden = getattr(layers[0], "hidden_size", 0)
    heads = [getattr(layer, "num_attention_heads", 0) for layer in layers]
    if not all(isinstance(size, int) and size > 0 for size in (hidden, *heads)):
        return None
    widths = [n * (getattr(layer, "head_dim", None) or hidden // n) for n, layer in zip(heads, layers, strict=True)]
    depths = job.config.mtp_num_layers or int(job.config.mtp_head)
    attention = 12 * (sum(widths) + depths * widths[-1])
    # A lookup costs nothing, and each extra depth uses the head once more.
    extra_heads = depths - (not getattr(config, "tie_word_embeddings", False))
    per_layer_table = len(layers) * math.prod(getattr(config, name, 0) or 0 for name in _PER_LAYER_TABLE)
    correction = (extra_heads * config.vocab_size * hidden - per_layer_table) * (4 if job.config.lora_rank else 6)
    return 4 * job.parameters + 2 * job.trainable + correction + attention * job.config.seq_len


def peak_memory(device: torch.device) -> int:
    """Bytes reserved on a GPU, which includes CUDA graphs' pools; resident bytes on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class _Pending:
    known: dict[str, Any]
    names: list[str]
    values: Tensor
    start: Mark
    end: Mark
    copied: Mark


class Meter:
    """Values go to pinned memory behind the step's kernels, and are read once there, steps later if need be."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: deque[_Pending] = deque()

    def submit(self, known: dict[str, Any], values: dict[str, Tensor], start: Mark, end: Mark) -> None:
        stacked = torch.stack([value.detach().double() for value in values.values()])
        if self._device.type == "cuda":
            stacked = torch.empty_like(stacked, device="cpu", pin_memory=True).copy_(stacked, non_blocking=True)
        self._pending.append(_Pending(known, list(values), stacked, start, end, Mark(self._device)))

    def arrived(self, *, wait: bool = False) -> list[dict[str, Any]]:
        """The readings that have reached the host, oldest first; all of them with `wait`."""
        readings = []
        while self._pending and (wait or self._pending[0].copied.reached()):
            item = self._pending.popleft()
            item.copied.wait()
            values = dict(zip(item.names, item.values.tolist(), strict=True))
            readings.append(item.known | values | {"step_time_s": item.end.seconds_since(item.start)})
        return readings

"""A step's time, from nominal hardware figures and the assumptions below. Good for ranking layouts, not for quoting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradloom.core.axes import Grid
from gradloom.expert_parallel.apply import EP
from gradloom.pipeline.stages import PP
from gradloom.planner.config import PlanConfig
from gradloom.planner.state import Traffic
from gradloom.train.meter import peak_flops

_USABLE_MEMORY = 0.9
_GEMM_SHARE = 0.7
_ATTENTION_SHARE = 0.35
_LINK_SHARE = 0.7
_PACKED_SHARE = 0.22  # Packed sequences take the flash kernel, which is 1.6 times slower than cuDNN's.
_FP8_SPEEDUP = {"none": 1.0, "rowwise": 1.35, "tensorwise": 1.5}  # Of a GEMM with its casts.
_TP_HIDDEN = 0.5
_FP32_SLOWDOWN = 16  # No tensor cores.
_ACTIVATION_PASSES = 8
_ACCUMULATE_BYTES = 8  # moved for each element
_OPTIMIZER_BYTES = 40
_NODE_LATENCY = 5e-6  # seconds
_NETWORK_LATENCY = 20e-6
_HOST_PER_BLOCK = 2e-3
_NEVER_HIDDEN = 0.1


class LinkCost(NamedTuple):
    """Bytes that one GPU sends, and the time for them."""

    node: float
    network: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RankWork:
    """One rank's work in one micro-batch. `master_elements` and `offloaded_state` are for a step."""

    gemm_flops: float
    fp8_flops: float
    """The part of `gemm_flops` that runs in FP8."""
    attention_flops: float
    activation_bytes: float
    gradient_elements: float
    master_elements: int
    overlaps_tp: bool
    blocks: float
    offloaded_inputs: float = 0.0
    offloaded_state: float = 0.0
    """The offloaded inputs and state are in bytes, which go to the host and come back."""


class Machine:
    def __init__(self, config: PlanConfig) -> None:
        self.hardware = config.hardware
        self._per_node = config.gpus_per_node
        self._gpus = config.gpus
        self._offloads = bool(config.offload_optimizer) or config.recompute == "offload"
        self.usable_bytes = _USABLE_MEMORY * self.hardware.memory_gib * 2**30
        self._fp8_speedup = _FP8_SPEEDUP[config.fp8]
        self._attention_share = _ATTENTION_SHARE if config.document_len is None else _PACKED_SHARE
        self.peak = (peak_flops(self.hardware.name) or math.nan) / (_FP32_SLOWDOWN if config.dtype == "fp32" else 1)

    def links(self, grid: Grid, traffic: Traffic) -> LinkCost:
        """Rings enter and leave each node once, and a group's GPUs in a node share that between their ports."""
        ways = grid.ways(traffic.axes)
        stride = grid.stride(traffic.axes)
        inside = self._gpus <= self._per_node or self._per_node % (ways * stride) == 0
        together = max(1, min(ways, self._per_node // stride))
        network = 0.0 if inside else traffic.sent / together
        if traffic.axes == EP and not inside:  # An all-to-all sends to each peer directly.
            network = traffic.sent * (ways - together) / (ways - 1)
        if traffic.axes == PP and not inside:
            network = traffic.sent
        node = traffic.sent - network
        speeds = self.hardware.node_gb_per_s * 1e9, self.hardware.network_gbit_per_s * 1e9 / 8
        latency = traffic.calls * math.log2(ways) * (_NODE_LATENCY if inside else _NETWORK_LATENCY)
        return LinkCost(node, network, max(node / speeds[0], network / speeds[1]) / _LINK_SHARE + latency)

    def step_seconds(self, work: RankWork, microbatches: float, traffic: Sequence[tuple[Traffic, LinkCost]]) -> float:
        """A pipeline's bubble counts as more `microbatches`."""
        memory_speed = self.hardware.memory_gb_per_s * 1e9
        moved = _ACTIVATION_PASSES * work.activation_bytes + _ACCUMULATE_BYTES * work.gradient_elements
        gemms = work.gemm_flops - work.fp8_flops * (1 - 1 / self._fp8_speedup)
        compute = (gemms / _GEMM_SHARE + work.attention_flops / self._attention_share) / self.peak
        compute += moved / memory_speed
        seconds = dict.fromkeys(("tp", "micro-batch", "after backward", "before forward"), 0.0)
        for item, links in traffic:
            is_blocking = item.axes in (("tp",), EP) and item.when == "micro-batch"
            hidden = _TP_HIDDEN if is_blocking and item.axes != EP and work.overlaps_tp else 0.0
            seconds["tp" if is_blocking else item.when] += links.seconds * (1 - hidden)
        host_speed = self.hardware.host_gb_per_s * 1e9 * _LINK_SHARE
        compute += _exposed(2 * work.offloaded_inputs / host_speed, compute / 2)
        busy = max(compute + seconds["tp"], work.blocks * _HOST_PER_BLOCK)
        ends = _exposed(seconds["after backward"], busy * 2 / 3) + _exposed(seconds["before forward"], busy / 3)
        optimizer = max(_OPTIMIZER_BYTES * work.master_elements / memory_speed, work.offloaded_state / host_speed)
        return microbatches * (busy + _exposed(seconds["micro-batch"], busy)) + ends + optimizer

    def assumptions(self) -> list[str]:
        hardware = self.hardware
        fp8 = ""
        if self._fp8_speedup > 1:
            fp8 = f"In FP8, with their casts, they are {self._fp8_speedup:g} times as fast. "
        assumptions = [
            f"{_USABLE_MEMORY:.0%} of {hardware.memory_gib:g} GiB is usable; the rest is for CUDA, NCCL and "
            "fragmentation. The optimizer is AdamW.",
            f"GEMMs reach {_GEMM_SHARE:.0%} and attention {self._attention_share:.0%} of "
            f"{self.peak / 1e12:,.0f} TFLOP/s. {fp8}"
            f"Other kernels move each activation {_ACTIVATION_PASSES} times at {hardware.memory_gb_per_s:,g} GB/s. "
            f"Launching a block takes the host {_HOST_PER_BLOCK * 1e3:g} ms a micro-batch.",
            f"Collectives reach {_LINK_SHARE:.0%} of {hardware.node_gb_per_s:g} GB/s within a node of {self._per_node} "
            f"and of {hardware.network_gbit_per_s:g} Gbit/s a GPU between nodes, plus {_NODE_LATENCY * 1e6:g} or "
            f"{_NETWORK_LATENCY * 1e6:g} microseconds for each doubling of the ranks.",
            f"Up to {1 - _NEVER_HIDDEN:.0%} of data-parallel traffic hides behind the compute that it can overlap. "
            f"So does context-parallel traffic. With sequence parallelism, {_TP_HIDDEN:.0%} of tensor-parallel traffic "
            "does, and otherwise none of that, nor of the experts'. Routing is even.",
        ]
        if self._offloads:
            assumptions.append(
                f"Offload reaches {_LINK_SHARE:.0%} of {hardware.host_gb_per_s:g} GB/s each way, on all GPUs at once."
            )
        return assumptions


def _exposed(transfer: float, compute: float) -> float:
    """The seconds of a transfer that this much compute doesn't hide."""
    return transfer - (1 - _NEVER_HIDDEN) * min(transfer, compute)

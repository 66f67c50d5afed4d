"""A step's time, from nominal hardware figures and the assumptions below. Good for ranking layouts, not for quoting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradloom.core.axes import Grid
from gradloom.expert_parallel.apply import EP
from gradloom.pipeline.stages import PP
from gradloom.planner.config import PlanConfig
from gradloom.planner.model import RankGemm
from gradloom.planner.state import Traffic
from gradloom.planner.trace import GemmShape

_USABLE_MEMORY = 0.9
_GEMM_SHARE = 0.72
_GEMM_TILE = 128, 128
_GEMM_RAMP = 128  # Filling a tile's pipeline and writing its result take as long as this many more inputs.
_GEMM_LAUNCH = 4e-6
_PROCESSORS = 132
_STREAM_SHARE = 0.85
_GROUPED_SHARE = 0.7  # Of a plain GEMM's rate, for experts, whose loads differ and whose tokens must be permuted.
_ATTENTION_SHARE = 0.35
_LONG_ATTENTION_SHARE = 0.4  # From 32,768 tokens on.
_LINK_SHARE = 0.7
_PACKED_SHARE = 0.22  # Packed sequences take the flash kernel, which is 1.6 times slower than cuDNN's.
_FP8_SPEEDUP = {"none": 1.0, "rowwise": 1.35, "tensorwise": 1.5}  # Of a GEMM with its casts.
_TP_HIDDEN = 0.5
_FP32_SLOWDOWN = 16  # No tensor cores.
_ACTIVATION_PASSES = 8
_OPTIMIZER_BYTES = 40
_NODE_LATENCY = 5e-6  # seconds
_NETWORK_LATENCY = 20e-6
_HOST_PER_BLOCK = 2e-3
_NEVER_HIDDEN = 0.1
_STAGE_JITTER = 0.05  # At each hand-over, a pipeline goes at the pace of whichever stage is slower just then.


class LinkCost(NamedTuple):
    """Bytes that one GPU sends, and the time for them."""

    node: float
    network: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RankWork:
    """One rank's work in one micro-batch. `master_elements` and `offloaded_state` are for a step."""

    gemm_seconds: float
    attention_flops: float
    activation_bytes: float
    master_elements: int
    overlaps_tp: bool
    blocks: float
    offloaded_inputs: float = 0.0
    offloaded_state: float = 0.0
    """The offloaded inputs and state are in bytes, which go to the host and come back."""
    fetched_weights: float = 0.0
    decoding_bytes: float = 0.0


class Machine:
    def __init__(self, config: PlanConfig) -> None:
        self.hardware = config.hardware
        self._per_node = config.gpus_per_node
        self._gpus = config.gpus
        self._offloads = config.offload_optimizer or config.offload_weights or config.recompute == "offload"
        self.usable_bytes = _USABLE_MEMORY * self.hardware.memory_gib * 2**30
        self._itemsize = 4 if config.dtype == "fp32" else 2
        self._fp8_weight_gradients = config.fp8 == "tensorwise"
        self._fp8_speedup = _FP8_SPEEDUP[config.fp8]
        self._attention_share = _LONG_ATTENTION_SHARE if (config.seq_len or 0) >= 1 << 15 else _ATTENTION_SHARE
        if config.document_len is not None:
            self._attention_share = _PACKED_SHARE
        self.peak = self.hardware.tflops * 1e12 / (_FP32_SLOWDOWN if config.dtype == "fp32" else 1)

    def gemm_seconds(self, shape: GemmShape, accumulates: bool = False) -> float:
        """A GEMM's time is that of its arithmetic or of its memory traffic, whichever is longer.

        Its result is computed in tiles, so a narrow one, or one with few tiles, leaves a part of the GPU idle. With
        `accumulates`, the result is added to one in fp32.
        """
        rows = shape.rows / shape.groups
        tiles = shape.groups * math.ceil(rows / _GEMM_TILE[0]) * math.ceil(shape.outputs / _GEMM_TILE[1])
        # Where there are few tiles, a kernel can split a long sum between processors.
        busy = min(_PROCESSORS, tiles * max(1.0, shape.inputs / 2048))
        tile_flops = 2 * math.prod(_GEMM_TILE) * (shape.inputs + _GEMM_RAMP)
        arithmetic = tiles * tile_flops * _PROCESSORS / busy / (_GEMM_SHARE * self.peak)
        if shape.groups > 1:
            arithmetic /= _GROUPED_SHARE
        read = self._itemsize * shape.inputs * (shape.rows + shape.groups * shape.outputs)
        written = (8 if accumulates else self._itemsize) * shape.rows * shape.outputs
        traffic = (read + written) / (_STREAM_SHARE * self.hardware.memory_gb_per_s * 1e9)
        return _GEMM_LAUNCH + (arithmetic**3 + traffic**3) ** (1 / 3)

    def large_gemm_seconds(self, flops: float) -> float:
        return flops / (_GEMM_SHARE * self.peak)

    def pass_seconds(self, gemms: Sequence[RankGemm], samples: int) -> tuple[float, float]:
        """Returns the time of these GEMMs in a micro-batch's forward, and that of their gradients in its backward."""
        forward = 0.0
        backward = 0.0
        for gemm in gemms:
            rows, inputs, outputs, groups = gemm.shape._replace(rows=samples * gemm.shape.rows)
            speedup = self._fp8_speedup if gemm.fp8 else 1.0
            forward += gemm.blocks * self.gemm_seconds(GemmShape(rows, inputs, outputs, groups)) / speedup
            backward += gemm.blocks * self.gemm_seconds(GemmShape(rows, outputs, inputs, groups)) / speedup
            if gemm.trains:
                seconds = self.gemm_seconds(
                    GemmShape(groups * outputs, rows / groups, inputs, groups), accumulates=True
                )
                backward += gemm.blocks * seconds / (speedup if self._fp8_weight_gradients else 1.0)
        return forward, backward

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

    def step_seconds(
        self, work: RankWork, microbatches: float, traffic: Sequence[tuple[Traffic, LinkCost]], is_staged: bool
    ) -> float:
        """A pipeline's bubble counts as more `microbatches`."""
        memory_speed = self.hardware.memory_gb_per_s * 1e9
        moved = _ACTIVATION_PASSES * work.activation_bytes + work.decoding_bytes
        compute = work.gemm_seconds + work.attention_flops / (self._attention_share * self.peak) + moved / memory_speed
        seconds = dict.fromkeys(("tp", "micro-batch", "after backward", "before forward"), 0.0)
        for item, links in traffic:
            is_blocking = item.axes in (("tp",), EP) and item.when == "micro-batch"
            hidden = _TP_HIDDEN if is_blocking and item.axes != EP and work.overlaps_tp else 0.0
            seconds["tp" if is_blocking else item.when] += links.seconds * (1 - hidden)
        host_speed = self.hardware.host_gb_per_s * 1e9 * _LINK_SHARE
        compute += _exposed(2 * work.offloaded_inputs / host_speed, compute / 2)
        compute += _exposed(work.fetched_weights / host_speed, compute)
        busy = max(compute + seconds["tp"], work.blocks * _HOST_PER_BLOCK)
        if is_staged:
            busy *= 1 + _STAGE_JITTER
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
            f"Large GEMMs reach {_GEMM_SHARE:.0%} and attention {self._attention_share:.0%} of "
            f"{self.peak / 1e12:,.0f} TFLOP/s. Small and narrow GEMMs are priced by their shapes, and "
            f"experts reach {_GROUPED_SHARE:.0%} of that. {fp8}"
            f"Other kernels move each activation {_ACTIVATION_PASSES} times at {hardware.memory_gb_per_s:,g} GB/s. "
            f"Launching a block takes the host {_HOST_PER_BLOCK * 1e3:g} ms a micro-batch.",
            f"Collectives reach {_LINK_SHARE:.0%} of {hardware.node_gb_per_s:g} GB/s within a node of {self._per_node} "
            f"and of {hardware.network_gbit_per_s:g} Gbit/s a GPU between nodes, plus {_NODE_LATENCY * 1e6:g} or "
            f"{_NETWORK_LATENCY * 1e6:g} microseconds for each doubling of the ranks.",
            f"Up to {1 - _NEVER_HIDDEN:.0%} of data-parallel traffic hides behind the compute that it can overlap. "
            f"So does context-parallel traffic. With sequence parallelism, {_TP_HIDDEN:.0%} of tensor-parallel traffic "
            "does, and otherwise none of that, nor of the experts'. Routing is even. Besides its bubble, a "
            f"pipeline loses {_STAGE_JITTER:.0%} to stages that wait for each other.",
        ]
        if self._offloads:
            assumptions.append(
                f"Offload reaches {_LINK_SHARE:.0%} of {hardware.host_gb_per_s:g} GB/s each way, on all GPUs at once."
            )
        return assumptions


def _exposed(transfer: float, compute: float) -> float:
    """The seconds of a transfer that this much compute doesn't hide."""
    return transfer - (1 - _NEVER_HIDDEN) * min(transfer, compute)

"""The models and batches that are measured."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# transformers builds a dense mask while a CUDA graph is captured, but none for an attention that it has no mask for.
AttentionInterface.register("unmasked_sdpa", sdpa_attention_forward)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A randomly initialised Llama on random tokens, with clipping at 1.0 and fused AdamW."""

    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    sequence: int
    micro_batch: int
    count: int = 4
    tied: bool = True
    dtype: torch.dtype = torch.bfloat16
    experts: int = 0
    """If any, it is a Qwen3 mixture, in which `ffn` is the width of each."""
    top_k: int = 0
    head_size: int | None = None
    document: int = 0
    """If set, sequences are packed with documents of log-normal lengths, of which this is the median."""

    @property
    def tokens(self) -> int:
        """In one step of one rank."""
        return self.sequence * self.micro_batch * self.count

    def tiny(self) -> "Workload":
        sizes = {"hidden": 32, "ffn": 64, "layers": min(self.layers, 3), "heads": 4, "kv_heads": 2}
        # Flex attention, with which a peer keeps documents apart, needs heads of 16.
        sizes |= {"document": 3, "head_size": 16} if self.document else {"head_size": None}
        return replace(self, **sizes, vocabulary=288, sequence=8, micro_batch=1, count=2)

    def config(self, attention: str = "sdpa") -> LlamaConfig | Qwen3MoeConfig:
        mixture = {"num_experts": self.experts, "num_experts_per_tok": self.top_k, "moe_intermediate_size": self.ffn}
        return (partial(Qwen3MoeConfig, **mixture) if self.experts else LlamaConfig)(
            head_dim=self.head_size or self.hidden // self.heads,
            hidden_size=self.hidden,
            intermediate_size=self.ffn,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.sequence,
            tie_word_embeddings=self.tied,
            use_cache=False,
            attn_implementation=attention,
        )

    def model(self, device: torch.device, attention: str = "sdpa", seed: int = 0) -> PreTrainedModel:
        torch.manual_seed(seed)
        with device:
            return (Qwen3MoeForCausalLM if self.experts else LlamaForCausalLM)(self.config(attention))

    def batches(self, device: torch.device, rank: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(rank)
        shape = (self.micro_batch, self.sequence)
        return [torch.randint(self.vocabulary, shape, generator=generator).to(device) for _ in range(self.count)]

    def positions(self) -> list[Tensor]:
        """Each micro-batch's `position_ids`, on the CPU, where a collator leaves them."""
        generator, rows = torch.Generator().manual_seed(0), []
        for _ in range(self.count * self.micro_batch):
            lengths = (self.document * (1.05 * torch.randn(self.sequence, generator=generator)).exp()).ceil().long()
            lengths = lengths[lengths.cumsum(0) - lengths < self.sequence]
            rows.append(torch.cat([torch.arange(length) for length in lengths.tolist()])[: self.sequence])
        return list(torch.stack(rows).split(self.micro_batch))


_FP32 = {"tied": False, "dtype": torch.float32}
WORKLOADS = {
    "1b": Workload(
        hidden=2048, ffn=8192, layers=16, heads=32, kv_heads=8, vocabulary=128256, sequence=4096, micro_batch=2
    ),
    "8b": Workload(
        hidden=4096,
        ffn=14336,
        layers=32,
        heads=32,
        kv_heads=8,
        vocabulary=128256,
        sequence=8192,
        micro_batch=1,
        tied=False,
    ),
    "70b": Workload(
        hidden=8192,
        ffn=28672,
        layers=80,
        heads=64,
        kv_heads=8,
        vocabulary=128256,
        sequence=8192,
        micro_batch=1,
        count=8,
        tied=False,
    ),
    "135m": Workload(
        hidden=576, ffn=1536, layers=30, heads=9, kv_heads=3, vocabulary=49152, sequence=1024, micro_batch=4
    ),
    "cpu": Workload(
        hidden=256, ffn=688, layers=8, heads=4, kv_heads=4, vocabulary=2048, sequence=128, micro_batch=2, **_FP32
    ),
    "post-cpu": Workload(
        hidden=512, ffn=1792, layers=4, heads=8, kv_heads=2, vocabulary=4096, sequence=4096, micro_batch=1, **_FP32
    ),
    "moe-cpu": Workload(
        hidden=256,
        ffn=128,
        layers=4,
        heads=4,
        kv_heads=4,
        vocabulary=2048,
        sequence=128,
        micro_batch=2,
        experts=32,
        top_k=4,
        **_FP32,
    ),
    "30b-a3b": Workload(
        hidden=2048,
        ffn=768,
        layers=48,
        heads=32,
        kv_heads=4,
        head_size=128,
        vocabulary=151936,
        sequence=4096,
        micro_batch=1,
        tied=False,
        experts=128,
        top_k=8,
    ),
    "narrow": Workload(
        hidden=16, ffn=32, layers=32, heads=2, kv_heads=2, vocabulary=64, sequence=8, micro_batch=1, **_FP32
    ),
}
WORKLOADS["1b-packed"] = replace(WORKLOADS["1b"], document=512)

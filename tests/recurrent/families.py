"""Tiny models of today's families. Every window, chunk and budget in them is shorter than the tests' documents."""

import pytest
import torch
import transformers

from tests.tiny import VOCABULARY

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 1,
}
_LINEAR, _FULL, _INDEXED = "linear_attention", "full_attention", "indexed_attention"
_DELTA = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "layer_types": [_LINEAR, _FULL, _LINEAR, _LINEAR],
    "rms_norm_eps": 1e-3,  # Heads this narrow can have outputs next to zero, whose rounding their norm would magnify.
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
    "partial_rotary_factor": 0.5,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_QWEN_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 8}
# An indexer's score is zero if all its heads' are. With this many heads, no two keys tie.
_QWEN4 = _DELTA | {
    "layer_types": [_LINEAR, _INDEXED, _LINEAR, _INDEXED],
    "indexer_n_heads": 24,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
    "hc_count": 2,
    "hc_lowrank": 4,
}
_NGRAMS = {"ple_layer_ids": [3], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "index_topk": 6,
    "index_n_heads": 24,
    "index_head_dim": 8,
}
_GEMMA = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", _FULL] * 3,
    "sliding_window": 5,
    "num_kv_shared_layers": 3,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 4,
}
_CONVOLUTIONS = {"layer_types": ["conv", _FULL, "conv", "conv"], "block_auto_adjust_ff_dim": False, "conv_bias": True}
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _DELTA | _QWEN_EXPERTS),
    "qwen4": ("qwen4_text", _QWEN4),
    "qwen4_moe": ("qwen4_moe_text", _QWEN4 | _QWEN_EXPERTS | _NGRAMS | {"make_ngram_vocab_size_divisible_by": 2}),
    "nemotron_h": (
        "nemotron_h",
        {
            "layers_block_type": [_LINEAR, "moe", _FULL, _LINEAR, "mlp"],
            "num_hidden_layers": 5,
            "mamba_num_heads": 8,
            "mamba_head_dim": 4,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_intermediate_size": 8,
            "moe_shared_expert_intermediate_size": 8,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            "layer_types": [_LINEAR, _FULL, _LINEAR, _LINEAR],
            "mamba_n_heads": 8,
            "mamba_d_head": 8,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
        },
    ),
    "lfm2": ("lfm2", _CONVOLUTIONS),
    "lfm2_moe": ("lfm2_moe", _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1}),
    "lfm3": ("lfm3", _CONVOLUTIONS | {"conv_bias": False}),
    "gemma3n": ("gemma3n_text", _GEMMA | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 6}),
    "gemma4": ("gemma4_text", _GEMMA | {"global_head_dim": 16}),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA | _EXPERTS | {"global_head_dim": 16, "enable_moe_block": True, "top_k_experts": 2},
    ),
    "glm5": ("glm_moe_dsa", _LATENT | {"indexer_types": ["full", "shared", "shared", "full"]}),
    "deepseek_v32": ("deepseek_v32", _LATENT),
    "llama4": (
        "llama4_text",
        {
            "attention_chunk_size": 7,
            "floor_scale": 4,
            "attn_scale": 0.5,
            "no_rope_layer_interval": 2,
            "num_local_experts": 4,
            "intermediate_size_mlp": 24,
        },
    ),
    "jamba": (
        "jamba",
        {"attn_layer_period": 4, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4, "mamba_dt_rank": 4},
    ),
    "mamba": ("mamba", {"state_size": 4, "time_step_rank": 4, "intermediate_size": 64}),
}
WITH_EXPERTS = [
    "qwen3_5_moe",
    "qwen3_next",
    "qwen4_moe",
    "nemotron_h",
    "granite4",
    "lfm2_moe",
    "gemma4_moe",
    "glm5",
    "llama4",
]
# These need interfaces that transformers has had only since 5.27.
_RECENT = ("qwen4", "qwen4_moe", "lfm3", "glm5", "deepseek_v32")


def skip_if_missing(family):
    if family in _RECENT and "qwen4" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")


def build(family, seed=0, **changes):
    kind, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for name, param in model.named_parameters():
            if name.endswith("A_log"):  # A slow decay, so that a state that leaks is still there many tokens later.
                param.uniform_(-3, -1)
            elif param.ndim == 1 or not param.any():
                param.add_(0.1 * torch.randn_like(param))
    # Gemma doesn't scale its attention scores, and Qwen4 takes the square root of a gate that can be next to zero.
    # Both magnify rounding beyond the tolerance for fp32.
    return (model.double() if family.startswith(("gemma", "qwen4_moe")) else model).train()

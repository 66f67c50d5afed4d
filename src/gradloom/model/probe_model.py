"""The probe model: a narrow copy of a transformers model, with random weights, on which to try its behaviour."""

import copy
import re
from typing import Any, NamedTuple

import torch
from torch import nn

VOCABULARY = 64
_MOST_PARAMETERS = 200_000_000
_HEADS = r"(\w+_)?(n_head|n_heads|attention_heads)|num_heads"
_KV_HEADS = r"(\w+_)?(key_value_heads|kv_heads|kv_n_heads)"
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|decoder_layers"
# Upper limits by the names of a config's fields. A head keeps its width, on which rotary embeddings depend.
_LIMITS = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|n_inner|d_ff|dff|\w+_lora_rank": 16,
    r"\w*(num|n|routed|local)_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_groups?": 1,
    r"linear_num_\w*heads": 2,
    r"linear_\w*head_dim|mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"\w*(sliding_window|window_size|attention_chunk_size|index_topk)\w*": 4,
}
_WIDTH = r"hidden_size|d_model|n_embd|embed_dim|word_embed_proj_dim|embedding_size"


class NoProbeModel(Exception):
    pass


class Sizes(NamedTuple):
    """Upper limits for the probe model's sizes."""

    heads: int = 2
    kv_heads: int = 1
    depth: int | None = None
    width: int | None = None
    """For a model whose heads have a width of their own. Otherwise it follows from the heads."""


def probe_key(model: Any) -> tuple[Any, ...]:
    """Return what a model's probe model is built from, as a key under which to keep a probe's result."""
    return type(model), repr(vars(model.config)), frozenset(type(module).forward for module in model.modules())


def build_probe_model(model: Any, attention: str | None, sizes: Sizes | None = None) -> nn.Module:
    """Return a model in fp32 on the CPU, in evaluation mode. It draws random numbers, so use the sandbox."""
    problem = ""
    sizes = sizes or Sizes()
    for heads in (sizes.heads, None):  # Some layers' sizes are tied to the model's width, which then stays.
        try:
            config = _shrunk(model.config, heads, sizes, attention)
            with torch.device("meta"):
                size = sum(param.numel() for param in type(model)(config).parameters())
            if size <= _MOST_PARAMETERS:
                return _randomised(type(model)(config).float().eval())
            problem = problem or f"it keeps {size:,} parameters"
        except Exception as error:  # A config's checks may raise anything.
            problem = problem or repr(error)
    raise NoProbeModel(problem)


def _shrunk(config: Any, heads: int | None, sizes: Sizes, attention: str | None) -> Any:
    small = copy.deepcopy(config)
    _shrink(small, heads, sizes.kv_heads, getattr(config, "num_attention_heads", None))
    for key, value in vars(small).items():
        for pattern, limit in ((_DEPTH, sizes.depth), (_WIDTH, sizes.width)):
            if limit is not None and re.fullmatch(pattern, key):
                vars(small)[key] = _at_most(value, limit)
    small._attn_implementation = attention
    small._experts_implementation = "eager"
    small.output_attentions = small.output_hidden_states = False
    return small


def _shrink(config: Any, heads: int | None, kv_heads: int, had: Any) -> None:
    """Shrink a config and those inside it in place. The model `had` so many heads, and keeps them without `heads`."""
    values = vars(config)
    narrows = heads is not None and type(had) is int and had > heads
    for key, value in list(values.items()):
        if hasattr(value, "sub_configs"):
            _shrink(value, heads, kv_heads, getattr(value, "num_attention_heads", had))
        elif key.endswith("token_id") and type(value) is int:
            values[key] = min(value, VOCABULARY - 1)
        elif "key_value_heads" in key and (value == had or not narrows):  # Latent attention needs one for each head.
            values[key] = heads if narrows else value
        elif key == "n_inner" and value is None:  # Otherwise four times the model's width.
            values[key] = 16
        elif re.fullmatch(_KV_HEADS, key):
            values[key] = _at_most(value, kv_heads)
        elif narrows and re.fullmatch(_WIDTH, key) and type(value) is int:
            values[key] = value // had * heads
        elif narrows and re.fullmatch(_HEADS, key) and not key.startswith("mamba"):
            values[key] = _at_most(value, heads or 0)
        elif limit := next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None):
            values[key] = _at_most(value, limit)


def _at_most(value: Any, limit: int) -> Any:
    if isinstance(value, list | tuple):
        return [_at_most(each, limit) for each in value]
    return min(value, limit) if type(value) is int else value


@torch.no_grad()
def _randomised(model: nn.Module) -> nn.Module:
    """Make every layer matter to the output, also one that starts at zero."""
    for param in model.parameters():
        if param.ndim > 1 and param.is_floating_point():
            param.uniform_(-1.5, 1.5).div_(max(param.shape[-1], 4) ** 0.5)
        elif param.is_floating_point():
            param.add_(torch.rand_like(param) / 2)
    return model

"""The probe model: a narrow copy of a transformers model, with random weights, on which to try its behaviour."""

import copy
import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.core.comparison import PROBE, agrees, norm_of
from gradloom.core.trees import tensors_in
from gradloom.model.copies import copy_sharing_weights

VOCABULARY = 64
_MOST_PARAMETERS = 200_000_000
_MOST_IN_FP64 = 30_000_000
_NARROW = 96
# The number of tokens is odd, so that a shard of them is padded. Neither size is one that a model is likely to have.
_SEQUENCES = 3
_LENGTH = 7
_HEADS = r"(\w+_)?(n_head|n_heads|attention_heads)|num_heads"
_KV_HEADS = r"(\w+_)?(key_value_heads|kv_heads|kv_n_heads)"
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|decoder_layers"
# Upper limits by the names of a config's fields. A head keeps its width, on which rotary embeddings depend.
_LIMITS = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|n_inner|d_ff|dff|\w+_lora_rank": 16,
    r"\w*(num|n|routed|local)_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"hc_lowrank|ple_embed_dim": 16,
    r"n_group|topk_group|num_expert_groups?": 1,
    r"linear_\w*head_dim|mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"\w*(sliding_window|window_size|attention_chunk_size|index_topk|indexer_budget)\w*|floor_scale": 4,
    r"indexer_compress_ratio": 2,
}
# The number of heads, their size, their groups, and the factor on the model's width that they must make up, if any.
_MAMBA2_FIELDS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_expand"),
    ("mamba_num_heads", "mamba_head_dim", "n_groups", ""),
    ("n_mamba_heads", "mamba_headdim", "mamba_ngroups", "mamba_expand"),
    ("num_heads", "head_dim", "n_groups", "expand"),
)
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


def sizes_to_try(config: Any, kv_heads: int, depth: int | None) -> Iterator[Sizes]:
    """Yield the sizes of probe models with up to so many KV heads, smallest first. Grouped attention stays grouped."""
    is_grouped = vars(config).get("num_key_value_heads") not in (None, getattr(config, "num_attention_heads", None))
    can_narrow = vars(config).get("head_dim") is not None and getattr(config, "hidden_size", 0) > _NARROW
    heads = 2 * kv_heads if is_grouped or kv_heads < 4 else kv_heads
    for blocks, width in product(dict.fromkeys([depth, None]), [_NARROW, None] if can_narrow else [None]):
        yield Sizes(heads=heads, kv_heads=kv_heads, depth=blocks, width=width)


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
    _shrink_recurrent_heads(values, kv_heads)


def _shrink_recurrent_heads(values: dict[str, Any], kv_heads: int) -> None:
    """Keep a few heads in the delta rule and Mamba-2, as grouped as they were. Mamba's must fill its inner width."""
    keys, heads = values.get("linear_num_key_heads"), values.get("linear_num_value_heads")
    if type(keys) is int and type(heads) is int:
        values["linear_num_key_heads"] = min(keys, max(kv_heads, 2))
        values["linear_num_value_heads"] = values["linear_num_key_heads"] * max(heads // keys, 1)
        # A head's first outputs can be next to zero, and its norm would then magnify rounding in layer after layer.
        values["rms_norm_eps"] = 1e-2
    for count, size, groups, expand in _MAMBA2_FIELDS:
        if not all(type(values.get(key)) is int for key in (count, size, groups)):
            continue
        values[groups] = min(values[groups], max(kv_heads, 2))
        values[count] = 2 * max(kv_heads, 2)
        values[size] = min(values[size], 8)
        if "num_attention_heads" not in values:
            values["hidden_size"] = 4 * values[count]
        if values.get("mamba_d_ssm"):
            values["mamba_d_ssm"] = values[count] * values[size]
        elif expand:
            values[size] = int(values[expand] * values["hidden_size"]) // values[count]


def _at_most(value: Any, limit: int) -> Any:
    if isinstance(value, list | tuple):
        return [_at_most(item, limit) for item in value]
    return min(value, limit) if type(value) is int else value


@torch.no_grad()
def _randomised(model: nn.Module) -> nn.Module:
    """Make every layer matter to the output, also one that starts at zero."""
    for param in model.parameters():
        if param.ndim > 1 and param.is_floating_point():
            param.uniform_(-1.5, 1.5).div_(max(param.shape[-1], 4) ** 0.5)
        elif param.is_floating_point():
            param.add_(torch.rand_like(param) / 2)
    for settings in map(vars, model.modules()):
        # Gemma doesn't scale its attention scores. With random weights, each block would then magnify rounding.
        if settings.get("scaling") == 1 and type(settings.get("head_dim")) is int:
            settings["scaling"] = settings["head_dim"] ** -0.5
    return model


class ProbeStep:
    """A probe model's gradients on a small batch, against which to check a changed copy of it.

    Making one runs the model, in fp64 where it can, and raises whatever that raises.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        vocabulary = min(VOCABULARY, getattr(model.get_input_embeddings(), "num_embeddings", VOCABULARY))
        self._ids = torch.randint(1, max(vocabulary - 1, 2), (_SEQUENCES, _LENGTH))
        self._mask = (torch.arange(_LENGTH) < _LENGTH - torch.arange(_SEQUENCES)[:, None]).long()
        self.called: set[str] = set()
        """The names of the modules that ran. Nothing is known of the others."""
        is_small = sum(param.numel() for param in model.parameters()) <= _MOST_IN_FP64
        try:
            self.gradients = self._run(model.double() if is_small else model)
        except RuntimeError:
            self.gradients = self._run(model.float())
        self._norm = math.hypot(*map(norm_of, self.gradients.values()))
        if not 0 < self._norm < math.inf:
            raise ValueError("its gradient is zero, or not finite")

    def _run(self, model: nn.Module) -> dict[str, Tensor]:
        model = copy_sharing_weights(model)  # A model may keep state from one call to the next.
        names = {module: name for name, module in model.named_modules()}
        for module in names:
            module.register_forward_pre_hook(lambda called, _: self.called.add(names[called]))
        loss = self.loss(model)
        if list(names) != list(model.modules()):
            raise ValueError("it replaces its own modules as it runs")
        loss.backward()
        trained = ((name, param) for name, param in model.named_parameters() if param.requires_grad)
        return {name: torch.zeros_like(param) if param.grad is None else param.grad for name, param in trained}

    def loss(self, model: Any) -> Tensor:
        """Return a loss that depends on all of the model's results, such as its routers' logits."""
        more = {"output_router_logits": True} if hasattr(model.config, "output_router_logits") else {}
        result = model(input_ids=self._ids, attention_mask=self._mask, use_cache=False, **more)
        generator = torch.Generator().manual_seed(0)
        outputs = [x for x in tensors_in(result) if x.requires_grad]
        return torch.stack([(x.double() * torch.randn(x.shape, generator=generator)).sum() for x in outputs]).sum()

    def has_gradient(self, name: str, gradient: Tensor) -> bool:
        """Whether this is the parameter's gradient, up to rounding."""
        expected = self.gradients[name]
        return agrees(gradient, expected, PROBE[expected.dtype], self._norm)

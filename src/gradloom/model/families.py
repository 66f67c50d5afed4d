"""All that gradloom knows of transformers' models by name. Anything that a probe can find out is not here."""

import inspect
from typing import Any

from torch import Tensor, nn

# Decoders whose last block multi-token prediction can build again and call alone, and that a dense mask can pack even
# if they can't be probed. Tests check every entry.
DECODERS = tuple(
    f"{family}Model"
    for family in """Apertus Arcee Cohere Cohere2 DeepseekV3 Exaone4 Gemma Gemma2 Gemma3Text Glm Glm4 GPT2 GPTBigCode
    GPTNeoX GptOss Granite GraniteMoe Helium Llama Ministral Ministral3 Mistral Mixtral Nemotron Olmo Olmo2 Olmo3 Olmoe
    Phi Phi3 Phimoe Qwen2 Qwen2Moe Qwen3 Qwen3Moe SmolLM3 StableLm Starcoder2""".split()  # noqa: SIM905
)

# Libraries whose own code keeps nothing from one block's call that another's result depends on.
ALWAYS_TRUSTED = frozenset({"gradloom", "peft", "torch", "transformers"})
TRUSTED_LIBRARIES = frozenset(
    """accelerate bitsandbytes causal_conv1d einops fla flash_attn kernels liger_kernel mamba_ssm numpy torchao
    transformer_engine xformers""".split()  # noqa: SIM905
)
# Modules whose objects change by themselves, or with every message, in ways that mean nothing to a model.
OPAQUE_OBJECTS = tuple(
    f"{module}."
    for module in """asyncio clearml comet_ml concurrent datasets logging loguru mlflow multiprocessing neptune
    packaging pathlib rich tensorboard tensorboardX threading torch._C torch._dynamo torch._ops torch.distributed
    torch.utils tqdm trackio triton wandb""".split()  # noqa: SIM905
)

# The names that models give to the parts of an MoE layer, and to fields of their configs.
SHARED_EXPERTS = ("shared_experts", "shared_expert", "shared_mlp")
BALANCING_BIASES = ("e_score_correction_bias", "expert_bias")
TOP_K_FIELDS = ("top_k", "num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
KV_HEADS_FIELDS = ("num_key_value_heads", "num_kv_heads", "num_query_groups")
HEAD_NAMES = ("head", "lm_head", "output", "classifier")
# A decoder's arguments that may be float tensors, and that it adds to nothing between its blocks.
OWN_INPUTS = frozenset({"inputs_embeds", "attention_mask"})
# A decoder's arguments that hold the states of an encoder or a vision tower, to which its tokens attend.
OTHER_STATES = ("encoder_hidden_states", "cross_attention_states")
# A decoder's mask of the images' tokens, and its list of the features that it adds to those between its blocks.
FEATURES = ("visual_pos_masks", "deepstack_visual_embeds")
# A block's argument that has a vector for each token, besides the hidden state.
PER_LAYER_INPUT = "per_layer_input"
# A multimodal model's argument for its images, and all its float arguments that describe nothing but images.
PIXELS = "pixel_values"
IMAGE_INPUTS = (PIXELS, "pixel_attention_mask", "pixel_mask")
# The method that gives each token of a multimodal model a position on several axes (M-RoPE).
ROPE_INDEX = "get_rope_index"

# Given no `position_ids`, these multimodal models make the ones that their decoder would make by itself.
MAKES_DEFAULT_POSITIONS = ("Gemma4ForConditionalGeneration",)

# transformers lists these as language models that generate text, but they can't be trained on text alone.
NOT_CAUSAL_ON_TEXT = (
    # They take another model's states, or audio codes.
    *("gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"),
    # They attend to later tokens, don't predict the next one, or don't run.
    *("blip", "blip-2", "diffusion_gemma", "instructblip", "instructblipvideo", "kosmos-2", "kosmos-2.5", "paligemma"),
    *("pi0", "pi05", "shieldgemma2", "voxtral_realtime"),
)
# These have no towers, but transformers lists their language models only under AutoModelForImageTextToText.
LISTED_AS_MULTIMODAL = ("mistral4",)
# Parts of language models that earlier releases took for towers. The runs that they began keep them frozen.
FORMER_TOWERS = {"blt": ("model.local_encoder", "model.global_transformer", "model.local_decoder", "model.patcher")}
# The last layer of an MLP that `is_swiglu` accepts.
SWIGLU_OUTPUT = "down_proj"

# GPT-2 has no plan. Phi-3's gathers its fused outputs, so that every rank would compute every head.
TP_PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": "packed_colwise",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    },
    "phi3": {
        "layers.*.self_attn.qkv_proj": "packed_colwise",
        "layers.*.self_attn.o_proj": "rowwise",
        "layers.*.mlp.gate_up_proj": "packed_colwise",
        "layers.*.mlp.down_proj": "rowwise",
    },
}

# These always call all the layers of a set, in this order, on one tensor.
_MERGING = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Olmo2", "Granite", "SmolLM3")
MERGED_LAYERS = {
    f"{family}{kind}": names
    for family in _MERGING
    for kind, names in (("Attention", ("q_proj", "k_proj", "v_proj")), ("MLP", ("gate_proj", "up_proj")))
}


def fused_split(parent: Any, name: str) -> int | tuple[int, ...] | None:
    """How many equal projections a layer holds, or else their sizes, which repeat. None if it is not known as fused."""
    kind = family_class(parent), name
    if kind == ("Phi3Attention", "qkv_proj"):
        # Under tp the layer's own config counts only this rank's heads.
        config = getattr(parent.config, "whole_config", parent.config)
        heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
        return tuple(count * parent.head_dim for count in heads)
    if kind == ("GPTNeoXAttention", "query_key_value"):
        return (parent.head_size,) * 3
    if kind == ("GPT2Attention", "c_attn"):
        return 2 if parent.is_cross_attention else 3
    return 2 if kind[0] and name == "gate_up_proj" else None


def is_basic_layer(module: nn.Module) -> bool:
    """Whether this is a linear layer, an embedding or a norm. Norms share no base class, so their names tell."""
    kind = type(module).__name__
    is_norm = "Norm" in kind and next(module.children(), None) is None
    return is_norm or kind.endswith("Conv1D") or isinstance(module, nn.Linear | nn.Embedding | nn.EmbeddingBag)


def has_temperature(module: Any) -> bool:
    """Whether this is one of Llama 4's attentions without RoPE, which scale each query by its index."""
    return family_class(module) == "Llama4TextAttention" and bool(
        module.attn_temperature_tuning and not module.use_rope
    )


def query_temperature(attention: Any, indices: Tensor) -> Tensor:
    return ((indices.float() + 1) / attention.floor_scale).floor().log1p() * attention.attn_scale + 1


def blocks_with_features(tower: Any) -> int:
    """After how many of its first blocks a decoder adds features from this module, if it is a vision tower."""
    return len(getattr(getattr(tower, "config", None), "deepstack_visual_indexes", None) or ())


def loops_over_images(block: nn.Module) -> bool:
    """Whether this is a tower's block that reads its images' lengths on the host and attends to each in turn, as Qwen's
    do. It would be compiled again for each number of images."""
    return "Vision" in family_class(block) and "cu_seqlens" in inspect.signature(type(block).forward).parameters


def has_position_axes(config: Any) -> bool:
    """Whether a decoder's rotary embedding has sections for an image's height and width."""
    return any(str(key).endswith("rope_section") for key in getattr(config, "rope_parameters", None) or ())


def caps_logits(config: Any) -> bool:
    """Whether the model passes its logits through a soft cap, as Gemma 2 does."""
    return bool(getattr(config.get_text_config(), "final_logit_softcapping", None))


def family_class(module: nn.Module | None) -> str:
    """The name of a class of transformers' own. A subclass or a namesake may do anything, and has none."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.models.") else ""

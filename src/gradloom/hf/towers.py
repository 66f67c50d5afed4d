"""Multimodal models, which train on text with everything but their language model frozen."""

from typing import Any

from gradloom.model.towers import towers

# On text alone these attend to later tokens, don't predict the next one, or don't run.
_NOT_CAUSAL = (
    *("blip", "blip-2", "diffusion_gemma", "instructblip", "instructblipvideo", "kosmos-2", "kosmos-2.5", "paligemma"),
    *("pi0", "pi05", "shieldgemma2", "voxtral_realtime"),
)


def multimodal_class(config: Any) -> Any:
    """The auto class that builds the whole of a causal language model with towers. None for any other model."""
    import transformers
    from transformers.models.auto import modeling_auto

    kind, text = config.model_type, getattr(config, "text_config", None)
    if kind == "mistral4":  # It has no towers, but transformers lists Mistral4ForCausalLM only under this auto class.
        return transformers.AutoModelForImageTextToText
    if text is None or kind in _NOT_CAUSAL or any(getattr(c, "is_encoder_decoder", False) for c in (config, text)):
        return None
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return None
    if kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForMultimodalLM
    return None


def freeze_towers(model: Any) -> None:
    frozen = tuple(f"{name}." for name in towers(model))
    for name, param in model.named_parameters():
        if f"{name}.".startswith(frozen):
            param.requires_grad_(False)

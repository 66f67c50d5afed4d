"""Uses of transformers' private interfaces, kept together so that a new version has one file to break."""

from typing import Any

from torch import nn

ATTENTION_ATTRIBUTE = "_attn_implementation_internal"
"""Where a config stores the name of its attention implementation. Setting it leaves the sub-configs unchanged."""

CHECKPOINT_ATTRIBUTE = "_gradient_checkpointing_func"
"""Where a block stores the function that runs it under `gradient_checkpointing_enable`."""

LOSS_ATTRIBUTE = "_loss_function"
"""Where a model stores a `loss_function` that was assigned to it."""


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def mask_function_names(function: Any) -> set[str]:
    """Return the names of the functions in `masking_utils` that a mask function combines with `and_masks`."""
    name = getattr(function, "__qualname__", "").partition(".")[0]
    if name != "and_masks":
        return {name}
    combined = function.__closure__[0].cell_contents
    return {name for inner in combined for name in mask_function_names(inner)}


def has_standard_loss(model: Any) -> bool:
    """Return whether the model's `loss_function` is transformers' own next-token loss."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    # This is how the `loss_function` property decides, without its warning for classes such as GPT2LMHeadModel.
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    return getattr(model, LOSS_ATTRIBUTE, by_type) is ForCausalLMLoss


def initialize_like(model: Any, module: nn.Module) -> None:
    """Initialise `module` and its children as `model` initialises its own layers."""
    module.apply(model._init_weights)

"""Uses of transformers' private interfaces, kept together so that a new version has one file to break."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from gradloom.core.overrides import overridden

ATTENTION_ATTRIBUTE = "_attn_implementation_internal"
"""Where a config stores the name of its attention implementation. Setting it leaves the sub-configs unchanged."""

CHECKPOINT_ATTRIBUTE = "_gradient_checkpointing_func"
"""Where a block stores the function that runs it under `gradient_checkpointing_enable`."""

CAPTURING_ATTRIBUTE = "_output_capturing_hooks_installed"
"""Where a model notes that its blocks have the hooks that collect their outputs. A forward adds those."""

LOSS_ATTRIBUTE = "_loss_function"
"""Where a model stores a `loss_function` that was assigned to it."""


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def without_checkpoint(block: Any) -> AbstractContextManager[None]:
    """Return a context in which transformers doesn't checkpoint this block's forward."""
    is_on = vars(block).get("gradient_checkpointing") is True
    return overridden(block, "gradient_checkpointing", False) if is_on else nullcontext()


def checkpoints_blocks(model: nn.Module) -> bool:
    """The property that says this has another name in each version."""
    return any(vars(module).get("gradient_checkpointing") for module in model.modules())


def mask_function_names(function: Any) -> set[str]:
    """Return the names of the functions in `masking_utils` that a mask function combines with `and_masks`."""
    name = getattr(function, "__qualname__", "").partition(".")[0]
    if name != "and_masks":
        return {name}
    combined = function.__closure__[0].cell_contents
    return {name for inner in combined for name in mask_function_names(inner)}


def mask_function_parts(function: Any) -> tuple[set[str], int]:
    """Return the names of the functions that a mask function combines in any way, and its window, or 0 for none."""
    name = getattr(function, "__qualname__", "").partition(".")[0]
    if name not in ("and_masks", "or_masks"):
        return {name}, function.__closure__[0].cell_contents if name == "sliding_window_overlay" else 0
    names, windows = zip(*map(mask_function_parts, function.__closure__[0].cell_contents), strict=True)
    return set().union(*names), max(windows)


def has_standard_loss(model: Any) -> bool:
    """Return whether the model's `loss_function` is transformers' own next-token loss."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    # This is how the `loss_function` property decides, without its warning for classes such as GPT2LMHeadModel.
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    return getattr(model, LOSS_ATTRIBUTE, by_type) is ForCausalLMLoss


def initialize_like(model: Any, module: nn.Module) -> None:
    """Initialise `module` and its children as `model` initialises its own layers."""
    module.apply(model._init_weights)


def collected_outputs() -> dict[str, list[Any]]:
    """Return the lists in which transformers is collecting the blocks' hidden states, attentions or routers' logits."""
    variable = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    collector = None if variable is None else variable.get()
    return {key: value for key, value in (collector or {}).items() if isinstance(value, list)}


def experts_activation(experts: Any, inner: Tensor) -> Tensor:
    """Apply an experts module's own gate or activation to the result of its first projection."""
    return experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)


def experts_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the norm in which each expert ends, if there is one. It takes the rows, and their experts' ids."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None

"""Telling what kind of layer a module is, and finding a language model's decoder and head."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

from torch import nn

from gradloom.core import torch_compat
from gradloom.core.trees import members, tensors_in
from gradloom.model.families import HEAD_NAMES, MERGED_LAYERS, OWN_INPUTS, family_class
from gradloom.model.patches import has_own_forward


def is_pretrained(module: object) -> bool:
    """Whether this is a transformers model, without importing transformers for one that isn't."""
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def language_model(model: nn.Module) -> nn.Module:
    """The transformers model inside any wrappers (peft, `torch.compile`, DDP), else `model` itself."""
    return next((module for module in model.modules() if hasattr(type(module), "get_output_embeddings")), model)


def find_decoder(lm: nn.Module) -> Any:
    """Return the innermost transformers model that holds the token embeddings, or None if there is none."""
    try:
        embeddings = lm.get_input_embeddings() if is_pretrained(lm) else None  # type: ignore[operator]
    except NotImplementedError:
        return None
    # Breadth first, as this runs for every micro-batch.
    waiting: list[tuple[nn.Module, Any]] = [(lm, None)] if embeddings is not None else []
    for module, around in waiting:
        if module is embeddings:
            return around
        waiting += [(child, module if is_pretrained(module) else around) for child in module.children()]
    return None


def output_head(lm: nn.Module) -> nn.Module | None:
    head = lm.get_output_embeddings() if hasattr(lm, "get_output_embeddings") else None  # type: ignore[operator]
    head = getattr(lm, "lm_head", None) if head is None else head
    return head if isinstance(head, nn.Module) else None


def prediction_heads(model: nn.Module) -> list[nn.Module]:
    """Return the language model's head, and the model's children that are named as heads are."""
    named = [module for name, module in model.named_children() if name in HEAD_NAMES]
    return [head for head in (output_head(language_model(model)), *named) if head is not None]


def sibling_projections(model: nn.Module) -> Iterator[tuple[Any, ...]]:
    """Yield each set of layers that a known family always calls in order on one tensor, such as q, k and v."""
    for parent in model.modules():
        if names := MERGED_LAYERS.get(family_class(parent)):
            yield tuple(getattr(parent, name, None) for name in names)


def may_add_between_blocks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call gives a transformers decoder activations besides its embeddings. It may add those to the hidden
    state between its blocks, as Qwen3-VL does with image features."""
    if not is_pretrained(module):
        return False
    others = [value for name, value in kwargs.items() if name in _other_inputs(type(module).forward)]
    return any(x.is_floating_point() and x.dim() > 1 for x in tensors_in([args, others]))


@cache
def _other_inputs(forward: Callable[..., Any]) -> set[str]:
    """Only the keywords that a forward names count, since transformers hands it the rest of the batch too."""
    return inspect.signature(forward).parameters.keys() - OWN_INPUTS


def is_cache(value: object) -> bool:
    """Whether this is one of transformers' key-value caches."""
    return hasattr(type(value), "get_seq_length") and members(value) is None


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores its weight transposed."""
    forward = getattr(type(module), "forward", nn.Module.forward)
    return forward.__qualname__ == "Conv1D.forward" and forward.__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or is_conv1d(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether this is a linear layer with no other forward and no other parameters than its class's."""
    return is_linear(module) and _is_unmodified(module)


def is_plain_embedding(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding):
        return False
    return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq) and _is_unmodified(module)


def _is_unmodified(module: nn.Module) -> bool:
    names = {name for name, _ in module.named_parameters()}
    return not has_own_forward(module) and "weight" in names and names <= {"weight", "bias"}


def is_norm(module: nn.Module) -> bool:
    """Whether the module normalises the features of each token."""
    name = type(module).__name__
    vectors = all(param.dim() == 1 for param in module.parameters())
    return vectors and "norm" in name.lower() and not re.search("Batch|Group|Instance", name)


def is_weight_layer(module: nn.Module) -> bool:
    """Whether this is a linear layer or an embedding that holds its own weight."""
    known = isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
    return known and torch_compat.own_parameter(module, "weight") is not None


def dropout_rates(model: nn.Module, words: tuple[str, ...] = ("drop",)) -> Iterator[tuple[nn.Module, str]]:
    """Each attribute that holds a rate above zero: a dropout layer's own, or one with such a word in its name."""
    for module in model.modules():
        attributes = vars(module)
        kind: type = type(module)
        for name in _names_of_rates(kind, tuple(attributes), words):
            if isinstance(attributes[name], float) and attributes[name] > 0:
                yield module, name


@lru_cache(maxsize=1024)  # Every call that skips tokens asks this of every module.
def _names_of_rates(kind: type, names: tuple[str, ...], words: tuple[str, ...]) -> list[str]:
    is_dropout = any("Drop" in base.__name__ for base in kind.__mro__)
    return [name for name in names if (name == "p" and is_dropout) or any(word in name for word in words)]


def has_dropout(module: nn.Module) -> bool:
    return any(dropout_rates(module))


def is_callable(module: nn.Module) -> bool:
    """Unlike a ModuleList. A scripted module's class raises when asked for its forward."""
    return getattr(type(module), "forward", None) is not nn.Module.forward


def first_argument(module: nn.Module) -> str:
    return next(iter(inspect.signature(module.forward).parameters), "")

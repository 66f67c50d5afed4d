"""Finding the towers of a multimodal model, such as a vision encoder and its projector."""

from typing import Any

from torch import nn

from gradloom.model.blocks import outermost
from gradloom.model.roles import annotated_modules


def towers(model: Any) -> list[str]:
    """Return the names of the largest modules and parameters that are no part of the language model."""
    if (corrected := annotated_modules(model, "towers")) is not None:
        return list(outermost(corrected))
    text = model.config.get_text_config()
    others = {type(part) for key in model.config.sub_configs if (part := getattr(model.config, key, None)) is not text}
    # The outermost modules that are built from the text config are the language model, or its parts.
    language = [module for module in model.modules() if vars(module).get("config") is text]
    foreign = [m for m in model.modules() if _is_model(m) and type(m.config) in others - {type(text)}]
    if language[:1] == [model] and not foreign:
        return []
    # Parts with configs of their own make up the language model itself if one of them embeds the tokens, as in BLT.
    if language[:1] == [model] and any(model.get_input_embeddings() in part.modules() for part in foreign):
        return []
    ours = {
        id(p)
        for part in (*language, model.get_input_embeddings(), model.get_output_embeddings())
        for p in _parameters_of(part)
    }
    return _outside("", model, ours - {id(param) for part in foreign for param in _parameters_of(part)})


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _parameters_of(module: nn.Module | None) -> list[nn.Parameter]:
    return [] if module is None else list(module.parameters())


def _outside(prefix: str, module: nn.Module, ours: set[int]) -> list[str]:
    names = [prefix + name for name, param in module.named_parameters(recurse=False) if id(param) not in ours]
    for name, child in module.named_children():
        inside = [id(param) in ours for param in child.parameters()]
        if not all(inside):
            names += _outside(f"{prefix}{name}.", child, ours) if any(inside) else [prefix + name]
    return names

"""Finding the towers of a multimodal model, such as a vision encoder and its projector."""

import math
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from gradloom.core.trees import tensors_by_path
from gradloom.model.blocks import outermost
from gradloom.model.families import PIXELS
from gradloom.model.layers import is_pretrained, language_model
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


def has_towers(model: nn.Module) -> bool:
    """Return whether any model, inside whatever wrappers, is a multimodal one."""
    inner: Any = language_model(model)
    return is_pretrained(inner) and inner.config.get_text_config() is not inner.config and bool(towers(inner))


def has_media(batches: Any) -> bool:
    """Return whether micro-batches hold a tower's input: pixels, or any floats with more than one for each token."""
    floats = ((path, tensor) for path, tensor in tensors_by_path(batches) if tensor.is_floating_point())
    return any(tensor.ndim > 2 or PIXELS in str(path) for path, tensor in floats)


class VisionTower(NamedTuple):
    """What a vision tower's cost depends on."""

    blocks: list[nn.Module]
    weights: int
    """The number of weights by which its blocks multiply each patch."""
    values_per_patch: int
    patches_per_tile: float
    """The most patches that attend to each other. A processor divides a larger image into tiles."""
    relative_passes: float
    """Its GEMMs for each weight, as a share of the decoder's. A frozen tower has no backward."""


def vision_tower(info: Any) -> VisionTower | None:
    """Describe the vision tower of a `ModelInfo`, or return None if it has none with repeated blocks."""
    lm = info.language_model
    configs = [getattr(lm.config, name, None) for name in lm.config.sub_configs if "vision" in name]
    kinds = tuple(type(config) for config in configs if config is not None)
    tower = next((module for module in lm.modules() if isinstance(vars(module).get("config"), kinds)), None)
    inside = set() if tower is None else set(tower.modules())
    if tower is None or not (blocks := [block for block in info.blocks.values() if block in inside]):
        return None
    kind = Counter(map(type, blocks)).most_common(1)[0][0]  # Projectors may be repeated too.
    blocks = [block for block in blocks if type(block) is kind]
    embedding = next(module for module in tower.modules() if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear))
    weights = sum(param.numel() for block in blocks for param in block.parameters())
    relative_passes = _passes(blocks) / _passes(list(info.decoder_blocks.values()))
    side, patch = (getattr(tower.config, name, None) for name in ("image_size", "patch_size"))
    per_tile = (side // patch) ** 2 if type(side) is int and type(patch) is int else math.inf
    return VisionTower(blocks, weights, embedding.weight.shape[1:].numel(), per_tile, relative_passes)


def _passes(blocks: list[nn.Module]) -> int:
    """Count the GEMMs of each weight: forward, then dgrad if anything is trained, and wgrad if most weights are."""
    params = [param for block in blocks for param in block.parameters()]
    trained = sum(param.numel() for param in params if param.requires_grad)
    return 1 + (trained > 0) + (2 * trained > sum(param.numel() for param in params))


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

"""Finding the parts of a block that treat each token by itself, such as its MLP and its norms.

A candidate's own `forward` runs on a copy whose linear layers are cheap placeholders. It counts only if its result for
some tokens is the same with and without the others. The model's weights are not read, and may be on the meta device.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.core.comparison import FORMULA, agrees
from gradloom.model.adapters import is_tokenwise_adapter, wrappers
from gradloom.model.copies import copy_module
from gradloom.model.experts import MoELayer
from gradloom.model.layers import is_norm
from gradloom.model.parts import linear_layers
from gradloom.model.patches import foreign_forward, is_custom, is_marked
from gradloom.model.sandbox import in_sandbox

_DIMENSIONS = (2, 3, 4)


class TokenPart(NamedTuple):
    """A module whose tensor arguments and result have one row, their last dimension, for each token."""

    module: nn.Module
    dimensions: tuple[int, ...]
    """The numbers of dimensions of an input for which that holds."""
    arguments: int = 1


def token_parts(block: nn.Module, moe_layers: Sequence[MoELayer], experts_are_local: bool) -> list[TokenPart]:
    """Returns the outermost such parts inside a block. Call it before the engine changes the model."""
    called = {layer.called: layer for layer in moe_layers}
    shared = {layer.shared for layer in moe_layers}

    def inside(parent: nn.Module) -> Iterator[TokenPart]:
        for module in parent.children():
            if module in called:
                if experts_are_local and called[module].unknown_forward() is None and _is_library_code(module):
                    yield TokenPart(module, dimensions=(2,), arguments=3)
            elif wrappers(module) or (module in shared and not experts_are_local):
                continue
            elif dimensions := _tokenwise_dimensions(module):
                yield TokenPart(module, dimensions)
            else:
                yield from inside(module)

    return list(inside(block))


def features_of_a_token(block: nn.Module, moe_layers: Sequence[MoELayer]) -> int:
    """Returns how many numbers the block's linear layers and experts compute for one token."""
    features = sum(outputs for _, outputs in linear_layers(block).values())
    modules = set(block.modules())
    for layer in (layer for layer in moe_layers if layer.experts in modules):
        inner = layer.experts.down_proj.shape[1 if layer.transposed else 2]
        features += (layer.top_k or 1) * (2 * inner + layer.width)
    return features


def _is_library_code(part: nn.Module) -> bool:
    """The user's own code may keep something of its tokens, such as their mean, which no probe would see."""
    for module in part.modules():
        is_other_adapter = wrappers(module) and not is_tokenwise_adapter(module)
        if not is_marked(module) and (is_other_adapter or is_custom(type(module)) or foreign_forward(module)):
            return False
    return True


def _tokenwise_dimensions(part: nn.Module) -> tuple[int, ...]:
    layers = linear_layers(part)
    has_parameters = next(part.parameters(), None) is not None
    if not (len(layers) > 1 or (is_norm(part) and has_parameters)) or next(part.buffers(), None) is not None:
        return ()
    if is_marked(part):
        return _DIMENSIONS
    in_layers = {param for name in layers for param in part.get_submodule(name).parameters()}
    vectors = [param for param in part.parameters() if param not in in_layers]
    if any(vector.ndim != 1 for vector in vectors) or not _is_library_code(part):
        return ()
    settings = [(name, value) for name, value in vars(part).items() if isinstance(value, int | float | str)]
    key: Any = "tokenwise", type(part), type(part).forward, repr(part), repr(settings)
    return in_sandbox(partial(_probe, part, layers, vectors), key)


class _Placeholder(nn.Module):
    """Has a linear layer's numbers of inputs and outputs, and no matrix."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.picks = torch.randint(inputs, (outputs,))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.picks] + x.mean(-1, keepdim=True)


def _probe(part: nn.Module, layers: dict[str, tuple[int, int]], vectors: list[nn.Parameter]) -> tuple[int, ...]:
    substitutes: list[tuple[object, object]] = [(vector, torch.rand(vector.shape) + 0.5) for vector in vectors]
    substitutes += [(part.get_submodule(name), _Placeholder(*sizes)) for name, sizes in layers.items()]
    copy = copy_module(part, substitutes, hooks=False).eval()
    width = next(iter(layers.values()))[0] if layers else len(vectors[0])

    def is_tokenwise(dimensions: int) -> bool:
        x = torch.randn(*[2] * (dimensions - 2), 3, width)
        try:
            together = type(part).forward(copy, x)
            apart = [type(part).forward(copy, row.view(*[1] * (dimensions - 1), width)) for row in x.view(-1, width)]
            joined = torch.cat(apart, dim=-2).view(*x.shape[:-1], -1)
            return joined.shape == together.shape and agrees(joined, together, FORMULA)
        except Exception:  # A forward that needs more arguments, or returns several results, may raise anything.
            return False

    return tuple(filter(is_tokenwise, _DIMENSIONS))

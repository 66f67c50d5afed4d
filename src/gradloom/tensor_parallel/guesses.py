"""Guesses how each part of a block could be sharded, from what `model.parts` reads. A trial decides which is right.

A *part* is a child of a block, such as its attention. The block's own layers and parameters are one more, named "".
Names here are relative to the part.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradloom.model.adapters import unwrap
from gradloom.model.experts import holds_experts, shared_experts_in
from gradloom.model.layers import is_linear, is_norm
from gradloom.model.names import join, relative, within
from gradloom.model.parts import ParameterUse, Projections, form_of, has_noise, linear_layers, own_mlp, parts
from gradloom.model.recurrent_heads import recurrent_heads
from gradloom.tensor_parallel.styles import COLUMNS, ROWS, SPELLINGS, Style, Styles

UNSHARDED_GUESS = "unsharded"
_STYLE_FOR = {
    ParameterUse.MAKES_LATENT: Style.LATENT,
    ParameterUse.ON_HIDDEN_STATE: Style.REPLICATED,
    ParameterUse.ON_EACH_HEAD: Style.PER_HEAD,
    ParameterUse.ENTRY_FOR_EACH_HEAD: Style.HEADWISE,
}


@dataclass(frozen=True)
class BlockPart:
    role: tuple[str, str]
    """The part's name within the block, and its class. All parts of one role are sharded alike."""
    form: tuple[Any, ...]
    """The classes and parameters that it is made of. A trial's result holds only for parts of the same form."""
    guesses: dict[str, Styles]
    """The guesses by their labels, the likeliest and best first. The part may also stay unsharded."""
    tokenwise: bool = False
    """Whether it is a norm or a linear layer, and so treats each token by itself."""


def parts_of(block: nn.Module, declared: Mapping[str, Any], like: BlockPart | None = None) -> dict[str, BlockPart]:
    """`declared` is what the model's own plan says of the block's layers. With `like`, the part "" of another block,
    the block's own MLP has the same layers as that one's."""
    if like is None:
        mlp = own_mlp(block)
    else:
        mlp = [name for name, style in like.guesses.get("mlp", {}).items() if style in (*COLUMNS, *ROWS)]
    result = {}
    holders = {}
    for name, child in parts(block):
        if any(within(layer, name) for layer in mlp):
            holders[name] = form_of(child)
        else:
            tokenwise = is_norm(unwrap(child)) or is_linear(unwrap(child))
            guesses = {} if tokenwise else _guess(child, relative(declared, name))
            result[name] = BlockPart((name, type(unwrap(child)).__name__), form_of(child), guesses, tokenwise)
    form = (form_of(block, recurse=False), *holders.items())
    rest = dict.fromkeys([*holders, *(key for key, _ in block.named_parameters(recurse=False))], Style.SEQUENCE)
    guesses = {UNSHARDED_GUESS: rest}
    if mlp:
        guesses["mlp"] = rest | dict.fromkeys(mlp[:-1], Style.COLUMN) | {mlp[-1]: Style.ROW}
    return result | {"": BlockPart(("", type(block).__name__), form, guesses, tokenwise=True)}


def shards_something(styles: Styles) -> bool:
    return any(style in (*COLUMNS, *ROWS, Style.EXPERTS, Style.RECURRENT) for style in styles.values())


def _guess(part: nn.Module, declared: Mapping[str, Any]) -> dict[str, Styles]:
    if holds_experts(part):
        return {"experts": {"": Style.EXPERTS}}
    if any(map(holds_experts, part.children())):
        return _guess_moe(part)
    if recurrent_heads(part) is not None:
        return {"recurrent": {"": Style.RECURRENT}}
    own = {name: style for name in linear_layers(part) if (style := SPELLINGS.get(declared.get(name, ""))) is not None}
    own_gathered: Styles = {n: own[n] for n in own if own[n] in (Style.GATHERED_COLUMN, Style.SPLITTING_ROW)}
    if (layers := Projections.of(part)) is None:
        return {"own": own_gathered} if own_gathered else {}
    if not layers.inputs:
        return {}
    others = {name: _STYLE_FOR[use] for name, use in layers.other_parameters().items()}
    fused_styles = [Style.PACKED_COLUMN, Style.INTERLEAVED_COLUMN]
    if any(own.get(name) is Style.COLUMN for name in layers.inputs) or len(layers.inputs) > 2:
        fused_styles.reverse()  # A wide layer that "colwise" can shard, or a query with its gate, is interleaved.
    guesses = {}
    for fused in fused_styles:
        styles = {name: fused if outputs > layers.width else Style.COLUMN for name, outputs in layers.inputs.items()}
        styles |= dict.fromkeys(filter(layers.is_by_query_head, layers.inputs), Style.HEADWISE)
        guesses[fused.value] = {layers.output: Style.ROW} | styles | others
    gathered = {"gathered": dict.fromkeys(layers.inputs, Style.GATHERED_COLUMN) | {layers.output: Style.SPLITTING_ROW}}
    if layers.has_wide_norm and not layers.is_latent and (layers.width != layers.hidden or own_gathered):
        return gathered | guesses  # The part seems to normalise across heads or features.
    return guesses | gathered


def _guess_moe(part: nn.Module) -> dict[str, Styles]:
    routed = {name: Style.EXPERTS for name, child in parts(part) if holds_experts(child)}
    shared: Styles = {}
    for name, child in parts(part):
        if child is shared_experts_in(part) and name not in routed:
            likeliest = next(iter(_guess(child, {}).values()), {})
            shared = {join(name, key): style for key, style in likeliest.items()}
    guesses = {}
    # Noise may change the router's input in place, and only in training, which a trial doesn't run.
    if not has_noise(part):
        guesses["together"] = {"": Style.MOE} | routed | shared
    guesses["apart"] = {"": Style.REPLICATED} | routed | shared
    guesses["routed"] = {"": Style.REPLICATED} | routed
    if shared:
        guesses["shared"] = {"": Style.REPLICATED} | shared
    return guesses

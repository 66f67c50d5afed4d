"""Guesses, from names and shapes, how each part of a block could be sharded. A trial decides which guess is right.

A *part* is a child of a block, such as its attention. The block's own layers and parameters are one more, named "".
Names here are relative to the part.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradloom.model.layers import dropout_rates, is_conv1d
from gradloom.model.names import ancestors, join, within
from gradloom.model.patches import foreign_forward
from gradloom.tensor_parallel import inspection
from gradloom.tensor_parallel.inspection import LATENT_LAYER, holds_experts, is_linear, is_norm, unwrap, walk
from gradloom.tensor_parallel.styles import COLUMNS, ROWS, SPELLINGS, Style, Styles

UNSHARDED_GUESS = "unsharded"


@dataclass(frozen=True)
class BlockPart:
    role: tuple[str, str]
    """Its name within the block, and its class. All parts of one role are sharded alike."""
    form: tuple[Any, ...]
    """The classes and parameters that it is made of. A trial's result holds only for parts of the same form."""
    guesses: dict[str, Styles]
    """The guesses by their labels, the likeliest and best first. The part may also stay unsharded."""
    tokenwise: bool = False
    """Whether it is a norm or a linear layer, and so treats each token by itself."""


def parts_of(block: nn.Module, declared: Mapping[str, Any], like: BlockPart | None = None) -> dict[str, BlockPart]:
    """`declared` is what the model's own plan says of the block's layers. With `like`, the part "" of another block,
    the block's own MLP has the same layers as that one's."""
    children = dict(_children(block))
    if like is None:
        mlp = _own_mlp(children)
    else:
        mlp = {name: style for name, style in like.guesses.get("mlp", {}).items() if style in (*COLUMNS, *ROWS)}
    parts = {}
    for name, child in children.items():
        if not any(within(layer, name) for layer in mlp):
            tokenwise = is_norm(unwrap(child)) or is_linear(unwrap(child))
            guesses = {} if tokenwise else _guess(child, relative(declared, name))
            parts[name] = BlockPart((name, type(unwrap(child)).__name__), _form(child), guesses, tokenwise)
    holders = [name for name in children if name not in parts]
    form = (_form(block, recurse=False), *((name, _form(children[name])) for name in holders))
    rest = dict.fromkeys([*holders, *(key for key, _ in block.named_parameters(recurse=False))], Style.SEQUENCE)
    guesses = {UNSHARDED_GUESS: rest}
    if mlp:
        guesses["mlp"] = rest | mlp
    return parts | {"": BlockPart(("", type(block).__name__), form, guesses, tokenwise=True)}


def relative(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name[len(prefix) :].lstrip("."): value for name, value in named.items() if within(name, prefix)}


def shards_something(styles: Styles) -> bool:
    return any(style in (*COLUMNS, *ROWS, Style.EXPERTS) for style in styles.values())


def _children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the children that have parameters. The elements of a list stand in its place."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _children(child, join(prefix, name))
        elif next(child.parameters(), None) is not None:
            yield join(prefix, name), child


def _form(module: nn.Module, recurse: bool = True) -> tuple[Any, ...]:
    form = []
    for name, outer in walk(module) if recurse else [("", module)]:
        inner = unwrap(outer)
        if not name or next(inner.parameters(), None) is not None:
            own = tuple(key for key, _ in inner.named_parameters(recurse=False))
            # A norm is never sharded, and a replaced forward of experts is dealt with where the plan is built.
            foreign = foreign_forward(inner) and not (is_norm(inner) or holds_experts(inner))
            form.append((name, type(inner).__qualname__, own, foreign))
    return tuple(form)


def _linear_layers(module: nn.Module, prefix: str = "") -> dict[str, tuple[int, int]]:
    """Return the numbers of inputs and outputs of each linear layer."""
    layers = {}
    for name, outer in walk(module, prefix):
        if is_linear(layer := unwrap(outer)):
            first, second = layer.weight.shape
            layers[name] = (first, second) if is_conv1d(layer) else (second, first)
    return layers


def _own_mlp(children: Mapping[str, nn.Module]) -> Styles:
    """Find an MLP whose layers the block calls one by one, as OPT's and BERT's blocks do."""
    layers: dict[str, tuple[int, int]] = {}
    for name, child in children.items():
        inner = _linear_layers(child, name)
        if len(inner) == 1 and not any(map(holds_experts, child.modules())):
            layers |= inner
    if len(layers) < 2:
        return {}
    *columns, row = layers
    inputs, outputs = layers[row]
    if inputs <= outputs or any(layers[name] != (outputs, inputs) for name in columns):
        return {}
    return dict.fromkeys(columns, Style.COLUMN) | {row: Style.ROW}


def _guess(part: nn.Module, declared: Mapping[str, Any]) -> dict[str, Styles]:
    if holds_experts(part):
        return {"experts": {"": Style.EXPERTS}}
    if any(map(holds_experts, part.children())):
        return _guess_moe(part)
    layers = _linear_layers(part)
    own = {name: style for name in layers if (style := SPELLINGS.get(declared.get(name, ""))) is not None}
    own_gathered: Styles = {
        n: style for n, style in own.items() if style in (Style.GATHERED_COLUMN, Style.SPLITTING_ROW)
    }
    # On a GPU, recurrent layers hand their weights to fused kernels, which a trial on the CPU doesn't see.
    if len(layers) < 2 or any(isinstance(module, nn.Conv1d) for module in part.modules()):
        return {"own": own_gathered} if own_gathered else {}
    named_rows = [name for name in layers if inspection.ROW_LAYER.fullmatch(name.rpartition(".")[2])]
    row = (named_rows or list(layers))[-1]
    width, hidden = layers[row]
    latents = [name for name in layers if LATENT_LAYER.fullmatch(name)]
    candidates = (name for name in layers if name not in (row, *latents) and "indexer" not in name)
    columns = [name for name in candidates if latents or layers[name][0] == hidden]
    if not columns:
        return {}
    size, count = next((numbers for _, m in walk(part) if any(numbers := inspection.head_numbers(m))), (0, 0))
    heads = count or (width // size if size else 0)
    fused_styles = [Style.PACKED_COLUMN, Style.INTERLEAVED_COLUMN]
    if any(own.get(name) is Style.COLUMN for name in columns) or len(columns) > 2:
        fused_styles.reverse()  # A wide layer that "colwise" can shard, or a query with its gate, is interleaved.
    guesses = {}
    for fused in fused_styles:
        styles = {row: Style.ROW}
        for name in columns:
            outputs = layers[name][1]
            gates_heads = outputs == heads and not inspection.KEY_OR_VALUE.fullmatch(name.rpartition(".")[2])
            if latents or gates_heads:
                styles[name] = Style.HEADWISE
            else:
                styles[name] = fused if outputs > width else Style.COLUMN
        guesses[fused.value] = styles | _other_parameters(part, styles, heads, width, hidden)
    gathered = {"gathered": dict.fromkeys(columns, Style.GATHERED_COLUMN) | {row: Style.SPLITTING_ROW}}
    has_wide_norm = any(len(param) == width for _, m in walk(part) if is_norm(m) for param in m.parameters())
    if has_wide_norm and not latents and (width != hidden or own_gathered):
        return gathered | guesses  # The part seems to normalise across heads or features.
    return guesses | gathered


def _other_parameters(part: nn.Module, layers: Styles, heads: int, width: int, hidden: int) -> Styles:
    """Guess the styles of an attention's or MLP's parameters that aren't those of its sharded `layers`."""
    styles: Styles = {}
    for name, module in walk(part):
        if any(above in layers or above in styles for above in ancestors(name)):
            continue
        inner = unwrap(module)
        own = dict(inner.named_parameters(recurse=False))
        if name and LATENT_LAYER.fullmatch(name):
            styles[name] = Style.LATENT
        elif name and own and not any(within(layer, name) for layer in layers):
            norms_hidden_state = is_norm(inner) and all(len(p) == hidden for p in own.values()) and name[0] not in "qkv"
            styles[name] = Style.REPLICATED if norms_hidden_state else Style.PER_HEAD
        else:
            for key, param in own.items():
                by_head = heads and param.ndim == 1 and len(param) in (heads, width)
                styles[join(name, key)] = Style.HEADWISE if by_head else Style.PER_HEAD
    return styles


def _guess_moe(part: nn.Module) -> dict[str, Styles]:
    routed: Styles = {}
    shared: Styles = {}
    for name, child in _children(part):
        if holds_experts(child):
            routed[name] = Style.EXPERTS
        elif "shared" in name:
            likeliest = next(iter(_guess(child, {}).values()), {})
            shared |= {join(name, key): style for key, style in likeliest.items()}
    guesses = {}
    # Noise may change the router's input in place, and only in training, which a trial doesn't run.
    modules = {module for _, module in walk(part)}
    if not any(module in modules for module, _ in dropout_rates(part, ("drop", "jitter", "noise"))):
        guesses["together"] = {"": Style.MOE} | routed | shared
    guesses["apart"] = {"": Style.REPLICATED} | routed | shared
    guesses["routed"] = {"": Style.REPLICATED} | routed
    if shared:
        guesses["shared"] = {"": Style.REPLICATED} | shared
    return guesses

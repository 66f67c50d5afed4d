"""Guesses, from names and shapes, how each part of a block could be cut. The probe decides which guess is right.

A *part* is a child of a block, such as its attention. The block's own layers and parameters are one more, named "".
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradloom.model.layers import dropout_rates, is_conv1d
from gradloom.model.names import join, within
from gradloom.model.patches import foreign_forward
from gradloom.tensor_parallel.experts import holds_experts, unwrapped
from gradloom.tensor_parallel.heads import head_numbers
from gradloom.tensor_parallel.resolved import is_norm
from gradloom.tensor_parallel.structure import ancestors
from gradloom.tensor_parallel.styles import COLUMNS, ROWS, SPELLINGS, Style

Styles = dict[str, Style]
"""By names within a part."""

_ROW = re.compile(r"(o|out|c|down|output)_(proj|lin|linear)|dense|attention_out|Wo|w2")
_LATENT = re.compile(r"(q|kv)_a_\w+")
_KEY_OR_VALUE = re.compile(r"[kv](_\w+)?|key|value")


@dataclass(frozen=True)
class Part:
    role: tuple[str, str]
    """Its name within the block, and its class. All parts of one role are cut alike."""
    form: tuple[Any, ...]
    """What it is made of. A proof holds only for parts of the same form."""
    guesses: dict[str, Styles]
    """The likeliest and best first. It may also stay whole."""
    tokenwise: bool = False
    """It is a norm or a linear layer, and so needs no other tokens."""


def _is_matrix(module: nn.Module) -> bool:
    inner = unwrapped(module)[-1]
    return type(inner).forward is nn.Linear.forward or is_conv1d(inner)


def _features(module: nn.Module) -> tuple[int, int]:
    """Inputs and outputs."""
    inner = unwrapped(module)[-1]
    first, second = inner.weight.shape
    return (first, second) if is_conv1d(inner) else (second, first)


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but for the insides of peft's wrappers."""
    yield prefix, module
    if len(unwrapped(module)) == 1:
        for name, child in module.named_children():
            yield from _walk(child, join(prefix, name))


def _form(module: nn.Module, recurse: bool = True) -> tuple[Any, ...]:
    found = []
    for name, outer in _walk(module) if recurse else [("", module)]:
        inner = unwrapped(outer)[-1]
        if not name or next(inner.parameters(), None) is not None:
            own = tuple(key for key, _ in inner.named_parameters(recurse=False))
            # A replaced forward of a layer that is never cut, or of experts, is dealt with where the plan is built.
            foreign = foreign_forward(inner) and not (is_norm(inner) or holds_experts(inner))
            found.append((name, type(inner).__qualname__, own, foreign))
    return tuple(found)


def _children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Those with parameters. The elements of a list stand in its place."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _children(child, join(prefix, name))
        elif next(child.parameters(), None) is not None:
            yield join(prefix, name), child


def parts_of(block: nn.Module, declared: Mapping[str, Any], like: Part | None = None) -> dict[str, Part]:
    """`declared` is what the model's own plan says of the block's layers. `like` is another block's part ""."""
    children = dict(_children(block))
    own = (
        _own_mlp(children)
        if like is None
        else {k: s for k, s in like.guesses.get("plain", {}).items() if s in (*COLUMNS, *ROWS)}
    )
    parts = {}
    for name, child in children.items():
        if not any(within(layer, name) for layer in own):
            inside = {key[len(name) + 1 :]: style for key, style in declared.items() if within(key, name)}
            simple = is_norm(unwrapped(child)[-1]) or _is_matrix(child)
            guesses = {} if simple else _guess(child, inside)
            parts[name] = Part((name, type(unwrapped(child)[-1]).__name__), _form(child), guesses, simple)
    holders = [name for name in children if name not in parts]
    form = (_form(block, recurse=False), *((name, _form(children[name])) for name in holders))
    rest = dict.fromkeys([*holders, *(key for key, _ in block.named_parameters(recurse=False))], Style.SEQUENCE)
    guesses = {"whole": rest} | ({"plain": rest | own} if own else {})
    return parts | {"": Part(("", type(block).__name__), form, guesses, tokenwise=True)}


def _own_mlp(children: Mapping[str, nn.Module]) -> Styles:
    """An MLP whose layers the block calls one by one, as OPT's and BERT's do."""
    layers: dict[str, nn.Module] = {}
    for name, child in children.items():
        inner = {join(name, key): module for key, module in _walk(child) if _is_matrix(module)}
        layers |= inner if len(inner) == 1 and not any(holds_experts(module) for module in child.modules()) else {}
    if len(layers) < 2:
        return {}
    *columns, row = layers
    inputs, outputs = _features(layers[row])
    if inputs <= outputs or any(_features(layers[name]) != (outputs, inputs) for name in columns):
        return {}
    return dict.fromkeys(columns, Style.COLUMN) | {row: Style.ROW}


def _guess(part: nn.Module, declared: Mapping[str, Any]) -> dict[str, Styles]:
    if holds_experts(part):
        return {"experts": {"": Style.EXPERTS}}
    if any(holds_experts(child) for child in part.children()):
        return _guess_mixture(part)
    layers = {name: module for name, module in _walk(part) if _is_matrix(module)}
    own = {name: style for name in layers if (style := SPELLINGS.get(declared.get(name, ""))) is not None}
    gathered: Styles = {
        name: style for name, style in own.items() if style in (Style.GATHERED_COLUMN, Style.SPLITTING_ROW)
    }
    # On a GPU, recurrent layers hand their weights to fused kernels, which a probe on the CPU doesn't see.
    if len(layers) < 2 or any(isinstance(module, nn.Conv1d) for module in part.modules()):
        return {"own": gathered} if gathered else {}
    row = next((name for name in reversed(layers) if _ROW.fullmatch(name.rpartition(".")[2])), list(layers)[-1])
    width, hidden = _features(layers[row])
    latents = [name for name in layers if _LATENT.fullmatch(name)]
    columns = [
        name
        for name, module in layers.items()
        if name not in (row, *latents) and "indexer" not in name and (latents or _features(module)[0] == hidden)
    ]
    if not columns:
        return {}
    size, count = next((numbers for _, m in _walk(part) if any(numbers := head_numbers(m))), (0, 0))
    heads = count or (width // size if size else 0)
    found = {}
    for label, fused in (("packed", Style.PACKED_COLUMN), ("interleaved", Style.INTERLEAVED_COLUMN)):
        styles = {row: Style.ROW}
        for name in columns:
            outputs = _features(layers[name])[1]
            gates_heads = outputs == heads and not _KEY_OR_VALUE.fullmatch(name.rpartition(".")[2])
            wide = fused if outputs > width else Style.COLUMN
            styles[name] = Style.HEADWISE if latents or gates_heads else wide
        found[label] = styles | _beside(part, styles, heads, width, hidden)
    if any(own.get(name) is Style.COLUMN for name in columns) or len(columns) > 2:
        found = dict(reversed(found.items()))  # A fused layer that "colwise" can cut, or a query with its gate.
    found["gathered"] = dict.fromkeys(columns, Style.GATHERED_COLUMN) | {row: Style.SPLITTING_ROW}
    norms = [p for _, m in _walk(part) if is_norm(m) for p in m.parameters()]
    if not latents and any(len(p) == width != hidden or (len(p) == width and gathered) for p in norms):
        return {"gathered": found.pop("gathered")} | found  # It seems to normalise across heads or features.
    return found


def _beside(part: nn.Module, layers: Styles, heads: int, width: int, hidden: int) -> Styles:
    """For the parameters of an attention or MLP that aren't those of its cut layers."""
    found: Styles = {}
    for name, module in _walk(part):
        if any(above in layers or above in found for above in ancestors(name)):
            continue
        inner = unwrapped(module)[-1]
        own = dict(inner.named_parameters(recurse=False))
        if name and _LATENT.fullmatch(name):
            found[name] = Style.LATENT
        elif name and own and not any(within(layer, name) for layer in layers):
            of_state = is_norm(inner) and all(len(p) == hidden for p in own.values()) and name[0] not in "qkv"
            found[name] = Style.REPLICATED if of_state else Style.PARTIAL
        else:
            for key, param in own.items():
                by_head = heads and param.ndim == 1 and len(param) in (heads, width)
                found[join(name, key)] = Style.HEADWISE if by_head else Style.PARTIAL
    return found


def _guess_mixture(part: nn.Module) -> dict[str, Styles]:
    routed: Styles = {}
    shared: Styles = {}
    for name, child in _children(part):
        if holds_experts(child):
            routed[name] = Style.EXPERTS
        elif "shared" in name:
            guesses = _guess(child, {}).values()
            shared |= {join(name, key): style for key, style in next(iter(guesses), {}).items()}
    apart = {"": Style.REPLICATED}
    found = {"apart": apart | routed | shared, "routed": apart | routed} | (
        {"shared": apart | shared} if shared else {}
    )
    # Noise may change the router's input in place, and only in training, which the probe doesn't run.
    if _is_noisy(part):
        return found
    return {"together": {"": Style.MIXTURE} | routed | shared} | found


def _is_noisy(part: nn.Module) -> bool:
    modules = {module for _, module in _walk(part)}
    return any(module in modules for module, _ in dropout_rates(part, ("drop", "jitter", "noise")))


def cuts_something(styles: Mapping[str, Style]) -> bool:
    return any(style in (*COLUMNS, *ROWS, Style.EXPERTS) for style in styles.values())

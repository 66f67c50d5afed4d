"""Finds the plan of a Hugging Face model that comes without one, or whose own plan doesn't say all that we must know.

`guesses` offers a few ways to cut each part of a block. A miniature of the model, with random weights, then shows which
of them give the uncut gradient. If the best guesses fail together, the search starts from a model in which nothing is
cut, and keeps each guess that leaves it right. Then it splits the sequence in as many parts as allow it. Whatever the
miniature doesn't have, or doesn't run, stays whole.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.blocks import repeated_blocks
from gradloom.model.families import DECODERS, family_class
from gradloom.model.layers import find_decoder, is_pretrained
from gradloom.model.names import join, within
from gradloom.model.probe_model import Sizes, build_probe_model
from gradloom.model.sandbox import quietly
from gradloom.tensor_parallel.guesses import Part, Styles, cuts_something, parts_of
from gradloom.tensor_parallel.resolved import build_plan, is_norm
from gradloom.tensor_parallel.structure import ancestors, parent
from gradloom.tensor_parallel.styles import SPELLINGS, Style, declared_styles, no_plan, read_styles, with_ends
from gradloom.tensor_parallel.trial import Trial

Role = tuple[str, str]
Blocks = dict[str, dict[str, Part]]
"""The parts of each block, by its name below the model that is probed."""

_MOST_RANKS, _WIDTH = 16, 96
_found: dict[tuple[Any, ...], "Choice | str"] = {}
_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Choice:
    guesses: dict[Role, str] = field(default_factory=dict)
    """The others stay whole."""
    ends: bool = False
    """Whether the embedding and the head are cut."""
    split: bool = False
    """Whether the blocks split the sequence."""
    on_split: frozenset[Role] = frozenset()
    """The parts that take the split sequence. It is gathered for the others."""
    proven: frozenset[tuple[Any, ...]] = frozenset()
    """The forms of the parts that the miniature has, and runs."""


def derived_styles(model: nn.Module, tp: int, sequence_parallel: bool, spread_experts: bool) -> Styles:
    """The same on all ranks. It reads no weight, so `model` may be on the meta device."""
    owner = next((module for module in model.modules() if is_pretrained(module)), None)
    if owner is None or (decoder := find_decoder(owner)) is None:
        return read_styles(model, None)
    names, declared = {module: name for name, module in model.named_modules()}, declared_styles(model)
    covered = all(_is_covered(names[block], block, declared) for block in _stacked(decoder))
    if covered and family_class(decoder) in DECODERS:
        return read_styles(model, None)
    build = partial(
        build_plan, model, tp=tp, rank=0, sequence_parallel=sequence_parallel, spread_experts=spread_experts
    )
    try:
        choose = partial(_choose, tp=tp, sequence_parallel=sequence_parallel, spread_experts=spread_experts)
        styles = _derive(model, owner, decoder, declared, choose, covered)
        build(styles)
    except UsageError as error:
        # Its own plan may cut less, and so fit sizes or adapters that ours doesn't.
        try:
            build(styles := read_styles(model, None))
        except UsageError as other:
            raise (other if declared and isinstance(error, _Unproven) else error) from None
    return styles


class _Unproven(UsageError):
    """The miniature says nothing about this model, for or against its own plan."""


def _derive(
    model: nn.Module,
    owner: Any,
    decoder: Any,
    declared: Mapping[str, Any],
    choose: Callable[[Any, Blocks], Choice | str],
    covered: bool,
) -> Styles:
    names, stacked = {module: name for name, module in model.named_modules()}, _stacked(decoder)
    choice: Choice | str = "it has no stack of blocks"
    # Towers may be too large for a miniature, and a head may need more than tokens.
    has_towers = owner.config is not decoder.config and owner.config.sub_configs
    for probed in dict.fromkeys([decoder] if has_towers else [owner, decoder]) if stacked else ():
        blocks = {_below(names[b], names[probed]): parts_of(b, _inside(declared, names[b])) for b in stacked}
        if isinstance(choice := choose(probed, blocks), Choice):
            break
    if isinstance(choice, str):
        raise _Unproven(*no_plan(model, f"none could be derived: {choice}").args)
    if covered and any(part.form not in choice.proven for parts in blocks.values() for part in parts.values()):
        return read_styles(model, None)  # As when some of its modules have been replaced.
    styles = {join(names[probed], name): style for name, style in _styles(blocks, choice).items()}
    towers = {name: SPELLINGS.get(style) for name, style in declared.items() if not within(name, names[decoder])}
    styles |= {name: style for name, style in towers.items() if style is not None}
    if not cuts_something(styles) and not declared:
        raise no_plan(model, "no way of cutting its blocks gave the right gradient on a small copy of it")
    return with_ends(model, styles, choice.ends)


def _stacked(decoder: nn.Module) -> list[nn.Module]:
    lists = {name for name, module in decoder.named_modules() if isinstance(module, nn.ModuleList)}
    return [block for name, block in repeated_blocks(decoder).items() if parent(name) in lists]


def _below(name: str, prefix: str) -> str:
    return name[len(prefix) :].lstrip(".")


def _inside(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {_below(name, prefix): value for name, value in named.items() if within(name, prefix)}


def _is_covered(name: str, block: nn.Module, declared: Mapping[str, Any]) -> bool:
    """Whether the model's own plan names all of a block's parameters but those of its norms."""
    norms = {param for child in block.children() if is_norm(child) for param in child.parameters()}
    rest = (key for key, param in block.named_parameters(prefix=name) if param not in norms)
    layers = {key for key, style in declared.items() if SPELLINGS.get(style) not in (None, Style.EXPERTS)}
    return all(key not in layers and not layers.isdisjoint(ancestors(key)) for key in rest)


def _styles(blocks: Blocks, choice: Choice) -> Styles:
    found: Styles = {}
    for block, parts in blocks.items():
        if parts[""].form not in choice.proven:
            continue
        found[parent(block)] = Style.SEQUENCE if choice.split else Style.REPLICATED
        for name, part in parts.items():
            proven = part.form in choice.proven
            label = choice.guesses.get(part.role, "whole") if proven else "whole"
            styles = dict(part.guesses.get(label, part.guesses.get("whole", {})))
            on_split = part.tokenwise or (proven and part.role in choice.on_split)
            if name and not (on_split and cuts_something(styles)):
                styles.setdefault("", Style.SEQUENCE if on_split else Style.REPLICATED)
            found |= {join(block, name, key): style for key, style in styles.items()}
    return found


def _choose(model: Any, blocks: Blocks, tp: int, sequence_parallel: bool, spread_experts: bool) -> Choice | str:
    """Or the reason why the model can't be probed."""
    code = frozenset(type(module).forward for module in model.modules())
    key = type(model), repr(vars(model.config)), repr(blocks), code, tp, sequence_parallel, spread_experts
    # A new thread has none of the caller's modes: no meta device, no autocast, no hooks on saved tensors.
    with _lock, ThreadPoolExecutor(1) as pool:
        if key not in _found:
            _found[key] = pool.submit(_probe, model, blocks, tp, sequence_parallel, spread_experts).result()
    return _found[key]


def _probe(model: Any, blocks: Blocks, tp: int, sequence_parallel: bool, spread_experts: bool) -> Choice | str:
    kinds = [(tuple(part.form for part in parts.values()), _switches(model, name)) for name, parts in blocks.items()]
    enough, problem = max(2, *(kinds.index(kind) + 1 for kind in kinds)), ""
    attention = "eager" if model.config._attn_implementation == "eager" else None
    with quietly():
        for ranks, sizes in _shapes(model.config, tp, enough if enough < len(blocks) else None):
            try:
                twin = build_probe_model(model, attention, sizes)
                kept = _shared_blocks(twin, blocks)
                # What a layer does may depend on how many follow it.
                if sizes.depth and [_switches(twin, name) for name in kept] != [kind[1] for kind in kinds[:enough]]:
                    continue
                trial = Trial(twin, ranks, spread_experts)
            except Exception as error:  # A model that can't run may raise anything.
                problem = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
                continue
            ran = [p for block, parts in kept.items() for name, p in parts.items() if join(block, name) in trial.called]
            return _Search(twin, kept, trial, ran).best(sequence_parallel)
    return f"a small copy of it doesn't run ({problem})"


def _shapes(config: Any, tp: int, depth: int | None) -> Iterator[tuple[int, Sizes]]:
    """Numbers of ranks, and miniatures to try with them, smallest first.

    A fused weight may suit two ranks and not eight, so it takes the real number if it can. Its key-value heads are
    then as many as the ranks, or fewer if the model's are.
    """
    heads = getattr(config, "num_attention_heads", None) or tp
    grouped = vars(config).get("num_key_value_heads") not in (None, heads)
    narrow = vars(config).get("head_dim") is not None and getattr(config, "hidden_size", 0) > _WIDTH
    fitting = tp <= _MOST_RANKS and heads % tp == 0
    for ranks in dict.fromkeys([tp, 2] if fitting else [2]):
        count = 2 * ranks if grouped or ranks < 4 else ranks
        for most, width in product(dict.fromkeys([depth, None]), [_WIDTH, None] if narrow else [None]):
            yield ranks, Sizes(heads=count, kv_heads=ranks, depth=most, width=width)


def _switches(model: nn.Module, block: str) -> list[tuple[str, Any]]:
    """What makes blocks of one form behave differently, such as a sliding window."""
    own = (module for module in model.get_submodule(block).modules() if not hasattr(module, "base_layer"))
    public = (item for module in own for item in vars(module).items() if item[0][0] != "_" and item[0] != "training")
    return [(key, value) for key, value in public if isinstance(value, bool | str)]


def _shared_blocks(twin: nn.Module, blocks: Blocks) -> Blocks:
    """With the model's guesses. A part of the twin that differs from the model's gets none, and proves nothing."""
    modules, found = dict(twin.named_modules()), {}
    for block, parts in blocks.items():
        if block not in modules:
            continue
        # The twin's narrow layers may not look like an MLP, so it is told which are one.
        theirs = parts_of(modules[block], {}, like=parts[""])
        if theirs[""].form == parts[""].form:
            same = {name: parts[name] for name in theirs if name in parts and parts[name].form == theirs[name].form}
            found[block] = {name: replace(part, guesses={}, form=()) for name, part in theirs.items()} | same
    return found


class _Search:
    def __init__(self, twin: nn.Module, blocks: Blocks, trial: Trial, parts: list[Part]) -> None:
        self._twin, self._blocks, self._trial = twin, blocks, trial
        self._proven = frozenset(part.form for part in parts)
        self._labels: dict[Role, list[str]] = {}
        for part in parts:
            known = self._labels.setdefault(part.role, [])
            known += [label for label in part.guesses if label not in (*known, "whole")]
        self._tried: dict[tuple[Any, ...], bool] = {}

    def _is_right(self, choice: Choice) -> bool:
        styles = with_ends(self._twin, _styles(self._blocks, choice), choice.ends)
        key = frozenset(styles.items()), choice.split
        if key not in self._tried:
            self._tried[key] = self._trial.failure(styles, choice.split) is None
        return self._tried[key]

    def best(self, sequence_parallel: bool) -> Choice:
        first = {role: labels[0] for role, labels in self._labels.items() if labels}
        choice = Choice(guesses=first, ends=True, proven=self._proven)
        if sequence_parallel and self._is_right(split := replace(choice, split=True, on_split=frozenset(first))):
            return split
        if not self._is_right(choice):
            choice = self._cut_what_can_be()
        return self._split_what_can_be(choice) if sequence_parallel else choice

    def _cut_what_can_be(self) -> Choice:
        choice = Choice(ends=True, proven=self._proven)
        if not self._is_right(choice):
            choice = replace(choice, ends=False)
        for role, labels in self._labels.items():
            more = (replace(choice, guesses=choice.guesses | {role: label}) for label in labels)
            choice = next(filter(self._is_right, more), choice)
        return choice

    def _split_what_can_be(self, unsplit: Choice) -> Choice:
        cut = frozenset(unsplit.guesses)
        uncut = frozenset(self._labels) - cut
        starts = (replace(unsplit, split=True, on_split=roles) for roles in (cut, frozenset(), cut | uncut, uncut))
        if (choice := next(filter(self._is_right, starts), None)) is None:
            return unsplit
        for role in unsplit.guesses:
            if self._is_right(more := replace(choice, on_split=choice.on_split | {role})):
                choice = more
        return choice

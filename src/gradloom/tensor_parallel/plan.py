"""Chooses a model's plan. This changes nothing, needs no ranks and reads no weight, so the model may be on meta.

Without a `tp_plan`, a well-known family uses its own. For any other transformers model, `guesses` offers a few ways to
shard each part of a block, and trials on a small probe model with random weights show which of them give the unsharded
gradient. Whatever the probe model doesn't have, or doesn't run, stays replicated.
"""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.model.blocks import repeated_blocks
from gradloom.model.families import DECODERS, family_class
from gradloom.model.layers import find_decoder, is_pretrained
from gradloom.model.names import ancestors, join, within
from gradloom.model.probe_model import Sizes, build_probe_model
from gradloom.model.sandbox import quietly
from gradloom.tensor_parallel.build import build_plan
from gradloom.tensor_parallel.guesses import UNSHARDED_GUESS, BlockPart, parts_of, relative, shards_something
from gradloom.tensor_parallel.inspection import is_norm, on_new_thread, peft_wrappers
from gradloom.tensor_parallel.structure import PlanOptions, TpPlan, parent
from gradloom.tensor_parallel.styles import (
    SPELLINGS,
    Style,
    Styles,
    declared_styles,
    no_plan,
    read_styles,
    with_vocabulary,
)
from gradloom.tensor_parallel.trial import Trial

Role = tuple[str, str]
Blocks = dict[str, dict[str, BlockPart]]
"""The parts of each block, by the block's name within the model that is probed."""

_MOST_RANKS = 16
_PROBE_WIDTH = 96
_selections: dict[tuple[Any, ...], "_Selection | str"] = {}
_lock = threading.Lock()


def resolve(
    model: nn.Module,
    tp: int,
    rank: int,
    *,
    sequence_parallel: bool,
    plan: Mapping[str, str] | None,
    experts_by_token: bool = False,
) -> TpPlan:
    options = PlanOptions(tp, sequence_parallel, experts_by_token)
    styles = _default_styles(model, options) if plan is None else read_styles(model, plan)
    return build_plan(model, styles, options, rank)


def slicings(
    model: nn.Module, tp: int, rank: int = 0, *, sequence_parallel: bool = False, plan: Mapping[str, str] | None = None
) -> dict[nn.Parameter, Slicing]:
    """Return one rank's part of each parameter that is sharded or has a partial gradient."""
    return {} if tp == 1 else resolve(model, tp, rank, sequence_parallel=sequence_parallel, plan=plan).slicings


def default_plan(model: nn.Module, tp: int, *, sequence_parallel: bool = False) -> dict[str, str]:
    """Return a `tp_plan` that shards the model as it is sharded without one, to be changed and passed."""
    styles = _default_styles(model, PlanOptions(tp, sequence_parallel))
    return {name: (Style.REPLICATED if style is Style.MOE else style).value for name, style in styles.items()}


@dataclass(frozen=True, kw_only=True)
class _Selection:
    """One combination of guesses."""

    guesses: dict[Role, str] = field(default_factory=dict)
    """The label of each role's guess. The other roles stay replicated."""
    vocabulary: bool = False
    """Whether the embedding and the head are sharded."""
    sequence_parallel: bool = False
    token_sharded: frozenset[Role] = frozenset()
    """The parts that take a token shard. The sequence is gathered for the others."""
    tried_forms: frozenset[tuple[Any, ...]] = frozenset()
    """The forms of the parts that the probe model has, and runs."""


class _Unproven(UsageError):
    """The probe model says nothing about this model, for or against its own plan."""


def _default_styles(model: nn.Module, options: PlanOptions) -> Styles:
    """All ranks get the same result."""
    owner = next((module for module in model.modules() if is_pretrained(module)), None)
    if owner is None or (decoder := find_decoder(owner)) is None:
        return read_styles(model, None)
    declared = declared_styles(model)
    stacked = _stacked_blocks(model, decoder)
    covered = all(_is_covered(name, block, declared) for name, block in stacked.items())
    if covered and family_class(decoder) in DECODERS:
        return read_styles(model, None)
    try:
        styles = _derive(model, owner, decoder, covered, options)
        build_plan(model, styles, options, 0)
    except UsageError as error:
        # The model's own plan may shard less, and so fit sizes or adapters that the derived one doesn't.
        try:
            styles = read_styles(model, None)
            build_plan(model, styles, options, 0)
        except UsageError as own_error:
            raise (own_error if declared and isinstance(error, _Unproven) else error) from None
    return styles


def _stacked_blocks(model: nn.Module, decoder: nn.Module) -> dict[str, nn.Module]:
    """Return the decoder's repeated blocks that lie in a ModuleList, by their names in `model`."""
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    lists = {name for name, module in decoder.named_modules() if isinstance(module, nn.ModuleList)}
    return {join(prefix, name): block for name, block in repeated_blocks(decoder).items() if parent(name) in lists}


def _is_covered(name: str, block: nn.Module, declared: Mapping[str, Any]) -> bool:
    """Whether the model's own plan names the layers of all of a block's parameters but those of its norms."""
    norms = {param for child in block.children() if is_norm(child) for param in child.parameters()}
    rest = (key for key, param in block.named_parameters(prefix=name) if param not in norms)
    layers = {key for key, style in declared.items() if SPELLINGS.get(style) not in (None, Style.EXPERTS)}
    return all(key not in layers and not layers.isdisjoint(ancestors(key)) for key in rest)


def _derive(model: nn.Module, owner: Any, decoder: Any, covered: bool, options: PlanOptions) -> Styles:
    names = {module: name for name, module in model.named_modules()}
    declared = declared_styles(model)
    parts = {name: parts_of(block, relative(declared, name)) for name, block in _stacked_blocks(model, decoder).items()}
    selection: _Selection | str = "it has no stack of blocks"
    # Towers may be too large for a probe model, and a head may need more than tokens. Then only the decoder is probed.
    has_towers = owner.config is not decoder.config and owner.config.sub_configs
    for probed in dict.fromkeys([decoder] if has_towers else [owner, decoder]) if parts else ():
        if isinstance(selection := _select(probed, relative(parts, names[probed]), options), _Selection):
            break
    if isinstance(selection, str):
        raise _Unproven(*no_plan(model, f"none could be derived: {selection}").args)
    if covered and any(part.form not in selection.tried_forms for block in parts.values() for part in block.values()):
        return read_styles(model, None)  # This happens if some of the model's modules have been replaced.
    styles = _styles_of(parts, selection)
    towers = {name: SPELLINGS.get(style) for name, style in declared.items() if not within(name, names[decoder])}
    styles |= {name: style for name, style in towers.items() if style is not None}
    if not shards_something(styles) and not declared:
        raise no_plan(model, "no way of sharding its blocks gave the right gradient on a small copy of it")
    return with_vocabulary(model, styles, selection.vocabulary)


def _styles_of(blocks: Blocks, selection: _Selection) -> Styles:
    styles: Styles = {}
    for block, parts in blocks.items():
        if parts[""].form not in selection.tried_forms:
            continue
        styles[parent(block)] = Style.SEQUENCE if selection.sequence_parallel else Style.REPLICATED
        for name, part in parts.items():
            was_tried = part.form in selection.tried_forms
            label = selection.guesses.get(part.role, UNSHARDED_GUESS) if was_tried else UNSHARDED_GUESS
            guess = dict(part.guesses.get(label, part.guesses.get(UNSHARDED_GUESS, {})))
            takes_shard = part.tokenwise or (was_tried and part.role in selection.token_sharded)
            if name and not (takes_shard and shards_something(guess)):
                guess.setdefault("", Style.SEQUENCE if takes_shard else Style.REPLICATED)
            styles |= {join(block, name, key): style for key, style in guess.items()}
    return styles


def _select(model: Any, blocks: Blocks, options: PlanOptions) -> _Selection | str:
    """Return the best selection, or the reason why the model can't be probed."""
    code = frozenset(type(module).forward for module in model.modules())
    key = type(model), repr(vars(model.config)), repr(blocks), code, options
    with _lock:
        if key not in _selections:
            _selections[key] = on_new_thread(lambda: _probe(model, blocks, options))
    return _selections[key]


def _probe(model: Any, blocks: Blocks, options: PlanOptions) -> _Selection | str:
    # The probe model needs only enough blocks to have one of each kind.
    behaviours = [_behaviour(model, name) for name in blocks]
    forms = [[part.form for part in parts.values()] for parts in blocks.values()]
    kinds = list(zip(forms, behaviours, strict=True))
    depth = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    attention = "eager" if model.config._attn_implementation == "eager" else None
    problem = ""
    with quietly():
        for ranks, sizes in _probe_sizes(model.config, options.tp, depth if depth < len(blocks) else None):
            try:
                probe = build_probe_model(model, attention, sizes)
                shared = _shared_blocks(probe, blocks)
                # What a block does may depend on how many follow it.
                if sizes.depth and [_behaviour(probe, name) for name in shared] != behaviours[:depth]:
                    continue
                trial = Trial(probe, ranks, options.experts_by_token)
            except Exception as error:  # A model that can't run may raise anything.
                problem = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
                continue
            return _Search(probe, shared, trial).best(options.sequence_parallel)
    return f"a small copy of it doesn't run ({problem})"


def _probe_sizes(config: Any, tp: int, depth: int | None) -> Iterator[tuple[int, Sizes]]:
    """Yield numbers of ranks, and the sizes of probe models to try with them, smallest first.

    A fused weight may suit two ranks and not eight, so the real number of ranks comes first. The probe model then has
    as many KV heads as ranks, or fewer if the model does.
    """
    heads = getattr(config, "num_attention_heads", None) or tp
    is_grouped = vars(config).get("num_key_value_heads") not in (None, heads)
    can_narrow = vars(config).get("head_dim") is not None and getattr(config, "hidden_size", 0) > _PROBE_WIDTH
    for ranks in dict.fromkeys([tp, 2] if tp <= _MOST_RANKS and heads % tp == 0 else [2]):
        query_heads = 2 * ranks if is_grouped or ranks < 4 else ranks
        for blocks, width in product(dict.fromkeys([depth, None]), [_PROBE_WIDTH, None] if can_narrow else [None]):
            yield ranks, Sizes(heads=query_heads, kv_heads=ranks, depth=blocks, width=width)


def _behaviour(model: nn.Module, block: str) -> list[tuple[str, Any]]:
    """Return the attributes that make blocks of one form behave differently, such as a sliding window."""
    modules = (module for module in model.get_submodule(block).modules() if not peft_wrappers(module))
    items = (item for module in modules for item in vars(module).items() if isinstance(item[1], bool | str))
    return [(key, value) for key, value in items if not key.startswith("_") and key != "training"]


def _shared_blocks(probe: nn.Module, blocks: Blocks) -> Blocks:
    """Return the probe model's blocks with the real model's guesses. A part that differs gets none, and no form."""
    modules = dict(probe.named_modules())
    shared = {}
    for block, real_parts in blocks.items():
        if block not in modules:
            continue
        # The probe model's narrow layers may not look like an MLP, so it is told which of them are one.
        parts = parts_of(modules[block], {}, like=real_parts[""])
        if parts[""].form == real_parts[""].form:
            same = {name: part for name, part in real_parts.items() if name in parts and parts[name].form == part.form}
            shared[block] = {name: replace(part, guesses={}, form=()) for name, part in parts.items()} | same
    return shared


class _Search:
    """Finds the selection that shards most and still passes the trial.

    1. Try every part's best guess at once, which usually passes.
    2. Otherwise start with nothing sharded, and for each role keep the first guess that passes.
    3. Shard the sequence for as many parts as allow it.
    """

    def __init__(self, probe: nn.Module, blocks: Blocks, trial: Trial) -> None:
        self._probe = probe
        self._blocks = blocks
        self._trial = trial
        self._results: dict[tuple[Any, ...], bool] = {}
        ran = [part for block in blocks for name, part in blocks[block].items() if join(block, name) in trial.called]
        self._forms = frozenset(part.form for part in ran)
        self._labels: dict[Role, list[str]] = {}
        for part in ran:
            labels = self._labels.setdefault(part.role, [])
            labels += [label for label in part.guesses if label not in (*labels, UNSHARDED_GUESS)]

    def _passes(self, selection: _Selection) -> bool:
        styles = with_vocabulary(self._probe, _styles_of(self._blocks, selection), selection.vocabulary)
        key = frozenset(styles.items()), selection.sequence_parallel
        if key not in self._results:
            self._results[key] = self._trial.failure(styles, selection.sequence_parallel) is None
        return self._results[key]

    def best(self, sequence_parallel: bool) -> _Selection:
        likeliest = {role: labels[0] for role, labels in self._labels.items() if labels}
        selection = _Selection(guesses=likeliest, vocabulary=True, tried_forms=self._forms)
        everything = replace(selection, sequence_parallel=True, token_sharded=frozenset(likeliest))
        if sequence_parallel and self._passes(everything):
            return everything
        if not self._passes(selection):
            selection = self._shard_role_by_role()
        return self._shard_sequence(selection) if sequence_parallel else selection

    def _shard_role_by_role(self) -> _Selection:
        selection = _Selection(vocabulary=True, tried_forms=self._forms)
        if not self._passes(selection):
            selection = replace(selection, vocabulary=False)
        for role, labels in self._labels.items():
            candidates = (replace(selection, guesses=selection.guesses | {role: label}) for label in labels)
            selection = next(filter(self._passes, candidates), selection)
        return selection

    def _shard_sequence(self, without: _Selection) -> _Selection:
        sharded = frozenset(without.guesses)
        replicated = frozenset(self._labels) - sharded
        role_sets = sharded, frozenset[Role](), sharded | replicated, replicated
        starts = (replace(without, sequence_parallel=True, token_sharded=roles) for roles in role_sets)
        if (selection := next(filter(self._passes, starts), None)) is None:
            return without
        for role in without.guesses:
            if self._passes(candidate := replace(selection, token_sharded=selection.token_sharded | {role})):
                selection = candidate
        return selection

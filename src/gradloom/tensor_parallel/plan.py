"""Chooses a model's plan. This changes nothing, needs no ranks and reads no weight, so the model may be on meta.

Without a `tp_plan`, a well-known family uses its own. For any other transformers model, `guesses` offers a few ways to
shard each part of a block, and trials on a small probe model with random weights show which of them give the unsharded
gradient. Whatever the probe model doesn't have, or doesn't run, stays replicated.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from gradloom.core.errors import UsageError, first_line
from gradloom.core.spec import Slicing
from gradloom.core.transformers_compat import attention_implementation
from gradloom.model.families import DECODERS, family_class
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_norm
from gradloom.model.names import ancestors, join, parent, relative, within
from gradloom.model.parts import declared_tp_plan, settings_of
from gradloom.model.probe_model import build_probe_model, probe_key, sizes_to_try
from gradloom.model.sandbox import in_sandbox
from gradloom.tensor_parallel.build import build_plan
from gradloom.tensor_parallel.guesses import UNSHARDED_GUESS, BlockPart, parts_of, shards_something
from gradloom.tensor_parallel.structure import PlanOptions, TpPlan
from gradloom.tensor_parallel.styles import (
    SPELLINGS,
    Style,
    Styles,
    no_plan,
    own_styles,
    read_styles,
    with_vocabulary,
)
from gradloom.tensor_parallel.trial import Trial

Role = tuple[str, str]
Blocks = dict[str, dict[str, BlockPart]]
"""The parts of each block, by the block's name within the model that is probed."""

_MOST_RANKS = 16
_parts: WeakKeyDictionary[ModelInfo, Blocks] = WeakKeyDictionary()
"""`gradloom plan` resolves one model for several sizes."""


def resolve(
    info: ModelInfo,
    tp: int,
    rank: int,
    *,
    sequence_parallel: bool,
    plan: Mapping[str, str] | None,
    experts_by_token: bool = False,
) -> TpPlan:
    options = PlanOptions(tp, sequence_parallel, experts_by_token)
    if plan is not None:
        return build_plan(info.model, read_styles(info.model, plan), options, rank)
    styles, of_rank0 = _default_styles(info.pretrained, options)
    return of_rank0 if rank == 0 and of_rank0 is not None else build_plan(info.model, styles, options, rank)


def slicings(
    model: nn.Module, tp: int, rank: int = 0, *, sequence_parallel: bool = False, plan: Mapping[str, str] | None = None
) -> dict[nn.Parameter, Slicing]:
    """Return one rank's part of each parameter that is sharded or has a partial gradient."""
    if tp == 1:
        return {}
    return resolve(ModelInfo.of(model), tp, rank, sequence_parallel=sequence_parallel, plan=plan).slicings


def default_plan(model: nn.Module, tp: int, *, sequence_parallel: bool = False) -> dict[str, str]:
    """Return a `tp_plan` that shards the model as it is sharded without one, to be changed and passed."""
    styles, _ = _default_styles(ModelInfo.of(model).pretrained, PlanOptions(tp, sequence_parallel))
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


def _default_styles(info: ModelInfo, options: PlanOptions) -> tuple[Styles, TpPlan | None]:
    """All ranks get the same styles. Also returns rank 0's plan, if that was built in order to check them."""
    if info.decoder is None:
        return own_styles(info), None
    declared = declared_tp_plan(info.model)
    blocks = info.decoder_blocks.items()
    stacked = {
        name: block for name, block in blocks if isinstance(info.model.get_submodule(parent(name)), nn.ModuleList)
    }
    covered = all(_is_covered(name, block, declared) for name, block in stacked.items())
    if covered and family_class(info.decoder) in DECODERS:
        return own_styles(info), None
    try:
        if info not in _parts:
            _parts[info] = {name: parts_of(block, relative(declared, name)) for name, block in stacked.items()}
        styles = _derive(info, _parts[info], declared, covered, options)
        return styles, build_plan(info.model, styles, options, 0)
    except UsageError as error:
        # The model's own plan may shard less, and so fit sizes or adapters that the derived one doesn't.
        try:
            styles = own_styles(info)
            return styles, build_plan(info.model, styles, options, 0)
        except UsageError as own_error:
            raise (own_error if declared and isinstance(error, _Unproven) else error) from None


def _is_covered(name: str, block: nn.Module, declared: Mapping[str, Any]) -> bool:
    """Whether the model's own plan names the layers of all of a block's parameters but those of its norms."""
    norms = {param for child in block.children() if is_norm(child) for param in child.parameters()}
    rest = (key for key, param in block.named_parameters(prefix=name) if param not in norms)
    layers = {key for key, style in declared.items() if SPELLINGS.get(style) not in (None, Style.EXPERTS)}
    return all(key not in layers and not layers.isdisjoint(ancestors(key)) for key in rest)


def _derive(info: ModelInfo, parts: Blocks, declared: Mapping[str, Any], covered: bool, options: PlanOptions) -> Styles:
    owner = info.language_model
    decoder = info.decoder
    names = {module: name for name, module in info.model.named_modules()}
    selection: _Selection | str = "it has no stack of blocks"
    # Towers may be too large for a probe model, and a head may need more than tokens. Then only the decoder is probed.
    has_towers = owner.config is not decoder.config and owner.config.sub_configs
    for probed in dict.fromkeys([decoder] if has_towers else [owner, decoder]) if parts else ():
        if isinstance(selection := _select(probed, relative(parts, names[probed]), options), _Selection):
            break
    if isinstance(selection, str):
        raise _Unproven(*no_plan(info.model, f"none could be derived: {selection}").args)
    if covered and any(part.form not in selection.tried_forms for block in parts.values() for part in block.values()):
        return own_styles(info)  # This happens if some of the model's modules have been replaced.
    styles = _styles_of(parts, selection)
    towers = {name: SPELLINGS.get(style) for name, style in declared.items() if not within(name, names[decoder])}
    styles |= {name: style for name, style in towers.items() if style is not None}
    if not shards_something(styles) and not declared:
        raise no_plan(info.model, "no way of sharding its blocks gave the right gradient on a small copy of it")
    return with_vocabulary(info, styles, selection.vocabulary)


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
    return in_sandbox(lambda: _probe(model, blocks, options), (probe_key(model), repr(blocks), options))


def _probe(model: Any, blocks: Blocks, options: PlanOptions) -> _Selection | str:
    # The probe model needs only enough blocks to have one of each kind.
    settings = [settings_of(model.get_submodule(name)) for name in blocks]
    forms = [[part.form for part in parts.values()] for parts in blocks.values()]
    kinds = list(zip(forms, settings, strict=True))
    depth = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    attention = "eager" if attention_implementation(model.config) == "eager" else None
    # A fused weight may suit two ranks and not eight, so the real number of ranks comes first.
    tp = options.tp
    heads = getattr(model.config, "num_attention_heads", None) or tp
    problem = ""
    for ranks in dict.fromkeys([tp, 2] if tp <= _MOST_RANKS and heads % tp == 0 else [2]):
        for sizes in sizes_to_try(model.config, ranks, depth if depth < len(blocks) else None):
            try:
                probe = build_probe_model(model, attention, sizes)
                shared = _shared_blocks(probe, blocks)
                # What a block does may depend on how many follow it.
                if sizes.depth and [settings_of(probe.get_submodule(name)) for name in shared] != settings[:depth]:
                    continue
                trial = Trial(probe, ranks, options.experts_by_token)
            except Exception as error:  # A model that can't run may raise anything.
                problem = f"{type(error).__name__}: {first_line(error)}"
                continue
            return _Search(ModelInfo.of(probe), shared, trial).best(options.sequence_parallel)
    return f"a small copy of it doesn't run ({problem})"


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

    def __init__(self, probe: ModelInfo, blocks: Blocks, trial: Trial) -> None:
        self._probe = probe
        self._blocks = blocks
        self._trial = trial
        self._results: dict[tuple[Any, ...], bool] = {}
        called = trial.unsharded.called
        ran = [part for block in blocks for name, part in blocks[block].items() if join(block, name) in called]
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

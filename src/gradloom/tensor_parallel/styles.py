"""Styles, as in transformers' `tp_plan`: patterns of module names, and how each such module is sharded."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.experts import holds_experts
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_plain_embedding, is_plain_linear
from gradloom.model.names import matching, parent
from gradloom.model.parts import declared_tp_plan


class Style(Enum):
    COLUMN = "colwise"
    PACKED_COLUMN = "packed_colwise"
    INTERLEAVED_COLUMN = "interleaved_colwise"
    HEADWISE = "headwise"
    GATHERED_COLUMN = "colwise_gather_output"
    ROW = "rowwise"
    SPLITTING_ROW = "rowwise_split_input"
    VOCABULARY = "embedding_rowwise"
    EMBEDDING_COLUMN = "embedding_colwise"
    PER_HEAD = "replicated_with_grad_allreduce"
    SEQUENCE = "sequence_parallel"
    REPLICATED = "replicate"
    LATENT = "mla_kv_a_proj"
    EXPERTS = "moe_tp_experts"
    RECURRENT = "recurrent"
    MOE = "mixture"
    """An MoE layer that reduces its routed and shared experts' outputs at once. Only a trial may choose this style,
    since it is wrong if anything but a sum follows the experts."""


Styles = dict[str, Style]
"""Styles by the names of modules and parameters."""

COLUMNS = (Style.COLUMN, Style.PACKED_COLUMN, Style.INTERLEAVED_COLUMN, Style.HEADWISE, Style.GATHERED_COLUMN)
ROWS = (Style.ROW, Style.SPLITTING_ROW)
EMBEDDINGS = (Style.VOCABULARY, Style.EMBEDDING_COLUMN)
UNSHARDED = (Style.PER_HEAD, Style.SEQUENCE, Style.REPLICATED, Style.LATENT, Style.MOE)

_NAMES = {style.value: style for style in Style if style is not Style.MOE}
SPELLINGS: dict[str, Style | None] = {
    **_NAMES,
    "unit_colwise": Style.COLUMN,
    "unit_rowwise": Style.ROW,
    # These only tell transformers how to run a module.
    "local_params": None,
    "moe_identity_expert": None,
}


def own_styles(info: ModelInfo) -> Styles:
    """Return the style of each module or parameter that the model's own plan names."""
    styles = _parse(info.model, declared_tp_plan(info.model))
    if not styles:
        raise no_plan(info.model)
    return with_vocabulary(info, styles)


def read_styles(model: nn.Module, plan: Mapping[str, str]) -> Styles:
    """Return the style of each module or parameter that the user's `plan` names."""
    if not isinstance(plan, Mapping) or not plan or not all(isinstance(pattern, str) for pattern in plan):
        raise UsageError(
            f"tp_plan must map patterns of module names to styles, such as {{'blocks.*.up': 'colwise', "
            f"'blocks.*.down': 'rowwise'}}, not {plan!r}."
        )
    modules = [name for name, _ in model.named_modules()]
    parameters = [name for name, _ in model.named_parameters()]
    spellings = {}
    for pattern, spelling in plan.items():
        names = matching(pattern, modules) or matching(pattern, parameters)
        if not isinstance(spelling, str) or (spelling not in SPELLINGS and not set(names) & set(parameters)):
            raise _unknown(spelling, pattern)
        if not names:
            layers = [name for name, module in model.named_modules() if is_plain_linear(module)]
            raise UsageError(
                f"tp_plan names {pattern!r}, which matches nothing in the model. Its first linear layers are: "
                f"{', '.join(layers[:8])}."
            )
        spellings.update(dict.fromkeys(names, spelling))
    return _parse(model, spellings)


def _parse(model: nn.Module, spellings: Mapping[str, Any]) -> Styles:
    """Any style of an experts' weight only marks their module, whose own flags tell how the weights are stored."""
    experts = {name for name, module in model.named_modules() if holds_experts(module)}
    styles = {}
    for name, spelling in spellings.items():
        if parent(name) in experts and SPELLINGS.get(spelling) not in UNSHARDED:
            styles[parent(name)] = Style.EXPERTS
        elif spelling not in SPELLINGS:
            raise _unknown(spelling, name)
        elif (style := SPELLINGS[spelling]) is not None:
            styles[name] = style
    return styles


def _unknown(spelling: Any, name: str) -> UsageError:
    return UsageError(
        f"The tensor-parallel plan gives {name!r} the style {spelling!r}, which gradloom doesn't have. Pass a tp_plan "
        f"that uses only: {', '.join(_NAMES)}."
    )


def no_plan(model: nn.Module, reason: str = "") -> UsageError:
    return UsageError(
        f"{type(model).__name__} has no tensor-parallel plan of its own{reason and f', and {reason}'}. Pass one, such "
        "as tp_plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}, or use tp=1."
    )


def with_vocabulary(info: ModelInfo, styles: Styles, sharded: bool = True) -> Styles:
    """Return `styles` with the embedding and the head sharded by vocabulary, or else with the embedding replicated."""
    names: dict[Any, str] = {module: name for name, module in info.model.named_modules()}
    embedding: Any = info.embedding
    head: Any = info.head
    ends = {}
    if sharded and embedding in names and is_plain_embedding(embedding):
        ends[embedding] = Style.VOCABULARY
    if sharded and head in names and is_plain_linear(head):
        ends[head] = Style.GATHERED_COLUMN
    # A layer that shares a parameter with a replicated module stays replicated. That may then affect the other one.
    for _ in range(2):
        replicated = {p for module in names if module not in ends for p in module.parameters(recurse=False)}
        ends = {module: style for module, style in ends.items() if replicated.isdisjoint(module.parameters())}
    others = {name: style for name, style in styles.items() if name != names.get(embedding)}
    return others | {names[module]: style for module, style in ends.items()}

"""Plans are data: patterns of module names, and the style in which each module is cut."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.families import TP_PLANS
from gradloom.model.layers import is_conv1d, is_pretrained
from gradloom.model.names import join, matching
from gradloom.model.patches import has_own_forward
from gradloom.tensor_parallel.experts import holds_experts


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
    PARTIAL = "replicated_with_grad_allreduce"
    SEQUENCE = "sequence_parallel"
    REPLICATED = "replicate"
    LATENT = "mla_kv_a_proj"
    EXPERTS = "moe_tp_experts"
    MIXTURE = "mixture"
    """Like REPLICATED, with one sum for all its experts. That can be wrong, so only the probe may choose it."""


COLUMNS = (Style.COLUMN, Style.PACKED_COLUMN, Style.INTERLEAVED_COLUMN, Style.HEADWISE, Style.GATHERED_COLUMN)
ROWS = (Style.ROW, Style.SPLITTING_ROW)
EMBEDDINGS = (Style.VOCABULARY, Style.EMBEDDING_COLUMN)
UNCUT = (Style.PARTIAL, Style.SEQUENCE, Style.REPLICATED, Style.LATENT, Style.MIXTURE)

_NAMES = {style.value: style for style in Style if style is not Style.MIXTURE}
SPELLINGS: dict[str, Style | None] = {
    **_NAMES,
    "unit_colwise": Style.COLUMN,
    "unit_rowwise": Style.ROW,
    # These only tell transformers how to run a module.
    "local_params": None,
    "moe_identity_expert": None,
}


def is_linear(module: nn.Module) -> bool:
    return (type(module).forward is nn.Linear.forward or is_conv1d(module)) and _is_untouched(module)


def is_embedding(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Embedding)
        and module.max_norm is None
        and not (module.sparse or module.scale_grad_by_freq)
        and _is_untouched(module)
    )


def _is_untouched(module: nn.Module) -> bool:
    names = {name for name, _ in module.named_parameters()}
    return not has_own_forward(module) and "weight" in names and names <= {"weight", "bias"}


def is_lora(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("base_layer", "lora_A", "lora_B", "lora_dropout"))


def declared_styles(model: nn.Module) -> dict[str, Any]:
    """What the Hugging Face models inside `model` say about their own layers, unchecked."""
    names = [name for name, _ in model.named_modules()] + [name for name, _ in model.named_parameters()]
    found = {}
    for prefix, module in model.named_modules():
        if is_pretrained(module):
            config: Any = module.config
            plan = TP_PLANS.get(config.model_type) or getattr(config, "base_model_tp_plan", None) or {}
            for pattern, style in plan.items():
                found.update(dict.fromkeys(matching(join(prefix, pattern), names, anywhere=False), style))
    return found


def read_styles(model: nn.Module, plan: Mapping[str, str] | None) -> dict[str, Style]:
    """The style of each module or parameter that `plan` names, or else that the model's own plan does, as it stands."""
    if plan is None:
        return _own_styles(model)
    if not isinstance(plan, Mapping) or not plan or not all(isinstance(pattern, str) for pattern in plan):
        raise UsageError(
            f"tp_plan must map patterns of module names to styles, such as {{'blocks.*.up': 'colwise', "
            f"'blocks.*.down': 'rowwise'}}, not {plan!r}."
        )
    modules = [name for name, _ in model.named_modules()]
    parameters = [name for name, _ in model.named_parameters()]
    found = {}
    for pattern, spelling in plan.items():
        names = matching(pattern, modules) or matching(pattern, parameters)
        if not isinstance(spelling, str) or (spelling not in SPELLINGS and not set(names) & set(parameters)):
            raise _unknown(spelling, pattern)
        if not names:
            layers = [name for name, module in model.named_modules() if is_linear(module)]
            raise UsageError(
                f"tp_plan names {pattern!r}, which matches nothing in the model. Its first linear layers are: "
                f"{', '.join(layers[:8])}."
            )
        found.update(dict.fromkeys(names, spelling))
    return _parsed(model, found)


def _parsed(model: nn.Module, spellings: Mapping[str, Any]) -> dict[str, Style]:
    """What transformers says of the experts' weights is left out: their module's own flags tell how they are stored."""
    experts = {name for name, module in model.named_modules() if holds_experts(module)}
    found = {}
    for name, spelling in spellings.items():
        if (owner := name.rpartition(".")[0]) in experts and SPELLINGS.get(spelling) not in UNCUT:
            found[owner] = Style.EXPERTS
        elif spelling not in SPELLINGS:
            raise _unknown(spelling, name)
        elif (style := SPELLINGS[spelling]) is not None:
            found[name] = style
    return found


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


def _own_styles(model: nn.Module) -> dict[str, Style]:
    found = _parsed(model, declared_styles(model))
    if not found:
        raise no_plan(model)
    return with_ends(model, found)


def with_ends(model: nn.Module, styles: Mapping[str, Style], cut: bool = True) -> dict[str, Style]:
    """`styles`, with the embedding and the head cut by vocabulary, or else whole."""
    names = {module: name for name, module in model.named_modules()}
    owner: Any = next(module for module in model.modules() if is_pretrained(module))
    embedding, head = owner.get_input_embeddings(), owner.get_output_embeddings()
    ends = [(embedding, Style.VOCABULARY, is_embedding), (head, Style.GATHERED_COLUMN, is_linear)]
    able = {module: style for module, style, test in ends if cut and module in names and test(module)}
    # An end that we can't cut (wrapped by an adapter, say) stays whole, and so does whatever shares a parameter.
    for _ in ends:
        elsewhere = {p for module in names if module not in able for p in module.parameters(recurse=False)}
        able = {module: style for module, style in able.items() if elsewhere.isdisjoint(module.parameters())}
    found = {name: style for name, style in styles.items() if name != names.get(embedding)}
    return found | {names[module]: style for module, style in able.items()}

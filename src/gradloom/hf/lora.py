"""LoRA adapters, through peft."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from gradloom.core.errors import UsageError, first_line
from gradloom.model.copies import meta_copy
from gradloom.model.experts import ExpertWeights, find_expert_stacks, holds_experts
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_conv1d, is_linear
from gradloom.model.names import parent

ALL_LINEAR = "all-linear"
"""peft's name for the default targets."""
_UP_NAMES = ("gate_proj", "up_proj", "w1", "w3")
_DOWN_NAMES = ("down_proj", "w2")
"""What the layers of an expert were called before transformers fused them. peft still takes these for the experts."""
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""peft refuses an adapter on their `out_proj`, whose weight their fused kernels read."""


def peft_library() -> Any:
    try:
        import peft
    except ImportError:
        raise UsageError("LoRA needs peft: pip install peft.") from None
    return peft


def add_lora(
    model: Any,
    *,
    base: str,
    rank: int,
    alpha: float,
    dropout: float,
    targets: Sequence[str],
    tokens: Sequence[int] = (),
    adapt_towers: bool = False,
    adapt_routers: bool = False,
    adapt_all_experts: bool = True,
) -> Any:
    """Freezes `model` and wraps it in a PeftModel. `base` is the name under which the adapter will look for it.

    The rows of `tokens` in the embedding and in the head are trained too. By default only the language model
    of a multimodal model gets adapters, and an MoE model's routers only if they are `targets`. Without
    `adapt_all_experts`, only the few families whose experts peft finds by itself get adapters on them.
    """
    info = ModelInfo.of(model)
    named = [target for target in targets if target != ALL_LINEAR]
    takes_all = not named or ALL_LINEAR in targets
    # peft takes the modules to leave alone as one regular expression.
    excluded = "" if adapt_towers else _outside_language_model(model, info.towers)
    routers = list(info.routers) if takes_all and not adapt_routers else []
    unwanted = [*routers, *(_unadaptable(model) if takes_all and adapt_all_experts else ())]
    if unwanted := [name for name in unwanted if not any(_matches(name, target) for target in named)]:
        in_any_block = sorted({re.sub(r"\d+", r"\\d+", re.escape(name)) for name in unwanted})
        excluded = "|".join(filter(None, (excluded, *(rf"{name}(\..*)?" for name in in_any_block))))
    modules = {
        name: module for name, module in model.named_modules() if not (excluded and re.fullmatch(excluded, name))
    }
    layers = [
        name for name, module in modules.items() if isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
    ]
    experts = _expert_weights(info, modules, rank) if adapt_all_experts else []
    # peft is content when one target of several matches.
    for target in named:
        if not any(_matches(name, target) for name in (*layers, *(x for weight in experts for x in weight.aliases))):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in (*layers, *(x.aliases[0] for x in experts))}))
            raise UsageError(f"--lora-targets: the model has no layer named {target!r}. It has {known}.")
    chosen = {*named, *(_linear_names(model, layers) if takes_all else ())}
    if experts:
        layer_targets: Any = _only_layers(chosen, layers)
    elif routers:
        layer_targets = sorted({*chosen, *_UP_NAMES, *_DOWN_NAMES})
    else:
        layer_targets = sorted(chosen) if named else ALL_LINEAR
    ranks = {
        weight.name: weight.rank
        for weight in experts
        if takes_all or any(_matches(alias, target) for alias in weight.aliases for target in named)
    }
    config = peft_library().LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=layer_targets,
        target_parameters=sorted(ranks) or None,
        rank_pattern={re.escape(name): own for name, own in ranks.items()},
        alpha_pattern={re.escape(name): alpha * own / rank for name, own in ranks.items()},
        exclude_modules=excluded or None,
        trainable_token_indices=_token_rows(model, tokens, named) if tokens else None,
        base_model_name_or_path=base,
    )
    wrapped = wrap(model, config)
    if routers:  # The saved config lists only the targets that the model has.
        used = wrapped.peft_config["default"]
        used.target_modules = {name for name in used.target_modules if any(_matches(layer, name) for layer in layers)}
    return wrapped


def unadapted_experts(model: Any) -> list[str]:
    """Returns a sentence for the user if the model has experts that `add_lora` had to leave out."""
    names = {_last_words(stack.name) for stack in find_expert_stacks(model) if stack.param.ndim != 3}
    if not names:
        return []
    return [
        f"The experts get no adapters and stay frozen, because peft can't run one on {', '.join(sorted(names))}. To "
        "train them, leave out --lora-rank."
    ]


class _ExpertWeight(NamedTuple):
    name: str
    """The end of its name, which it has in every block."""
    aliases: list[str]
    """The names by which a target finds it."""
    rank: int


def _expert_weights(info: ModelInfo, modules: dict[str, nn.Module], rank: int) -> list[_ExpertWeight]:
    """Returns the weights that each hold a projection of all of a layer's experts.

    The experts that a token chooses share `rank`, so that it meets as much of an adapter as in a dense layer. A fused
    gate and up projection has the rank of both.
    """
    top_k = {layer.experts: layer.top_k for layer in info.moe_layers}
    weights = []
    for name, module in modules.items():
        if holds_experts(module):
            stored = ExpertWeights(module)
            own = max(1, rank // (top_k.get(module) or 1))
            up = stored.up, _UP_NAMES, 2 * own if stored.has_gate else own
            for leaf, former, leaf_rank in (up, (stored.down, _DOWN_NAMES, own)):
                aliases = [f"{name}.{alias}" for alias in (leaf, *former)]
                weights.append(_ExpertWeight(_last_words(aliases[0]), aliases, leaf_rank))
    # peft can't adapt matrices that lie in a single one, as DBRX's do: their module's parent reads them.
    stacks = [x for x in find_expert_stacks(info.model) if x.param.ndim == 3 and parent(x.name) in modules]
    last_of = {stack.block: stack for stack in stacks}
    for stack in stacks:
        down = last_of[stack.block]
        is_fused = stack is not down and stack.param.shape[1] == 2 * down.param.shape[2]
        aliases = [stack.name.removesuffix(".weight")]
        if stack.attribute == "weight" and "attention" not in stack.name:
            aliases += [f"{parent(aliases[0])}.{alias}" for alias in (_DOWN_NAMES if stack is down else _UP_NAMES)]
        own = max(1, rank // stack.top_k)
        weights.append(_ExpertWeight(re.split(r"\.\d+\.", stack.name)[-1], aliases, 2 * own if is_fused else own))
    return weights


def _linear_names(model: Any, layers: Sequence[str]) -> set[str]:
    """Returns targets that stand for peft's "all-linear", which would also adapt a router that is no linear layer."""
    modules = {name: model.get_submodule(name) for name in layers}
    head = model.get_output_embeddings()
    linear = (name for name, module in modules.items() if module is not head and not isinstance(module, nn.Embedding))
    return {name.rpartition(".")[2] for name in linear}


def _only_layers(targets: Collection[str], layers: Sequence[str]) -> list[str]:
    """Returns targets for the same layers, none of which peft takes for the experts, whose rank it would then set."""
    return sorted(
        {
            _last_words(name) if target in (*_UP_NAMES, *_DOWN_NAMES) else target
            for target in targets
            for name in layers
            if _matches(name, target)
        }
    )


def _last_words(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _unadaptable(model: Any) -> list[str]:
    """Returns the linear layers on which an adapter would not train or not run: those of a Mamba mixer that it doesn't
    always call, and subclasses that compute something else."""
    leaves = ("dt_proj", "out_proj") if model.config.model_type in _MAMBAS else ("dt_proj",)
    return [
        name
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in leaves or (isinstance(module, nn.Linear) and not _acts_as_linear(module))
    ]


def _acts_as_linear(layer: nn.Linear) -> bool:
    if is_linear(layer):
        return True
    x = torch.empty(2, 3, layer.in_features, dtype=layer.weight.dtype, device="meta")
    try:
        return meta_copy(layer, hooks=False)(x).shape == (2, 3, layer.out_features)
    except Exception:  # It takes other inputs, or returns more than a tensor.
        return False


def wrap(model: Any, config: Any) -> Any:
    """`get_peft_model`, without its advice. peft has no dropout for experts, so only the other layers get that."""
    base = config.base_model_name_or_path
    dropout = config.lora_dropout if config.target_parameters else 0.0
    if dropout:
        config.lora_dropout = 0.0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")  # peft sets it by itself for GPT-2.
        warnings.filterwarnings("ignore", message=".*base_model_name_or_path.*")
        try:
            wrapped = peft_library().get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"peft can't add adapters to this model: {first_line(error)}.") from error
    for layer in list(wrapped.modules()) if dropout else ():
        if "lora_dropout" in dict(layer.named_children()) and "parameter_name" not in vars(layer):
            layer.lora_dropout["default"] = nn.Dropout(dropout)
    wrapped.peft_config["default"].base_model_name_or_path = base
    return wrapped.train()


def _outside_language_model(model: Any, towers: Sequence[str]) -> str:
    """Return a regular expression for the names of the other modules. It is empty if the model has no towers.

    It also matches all of the text-only class that AutoModelForCausalLM builds for some such models. peft then refuses
    that class, where it would otherwise leave the adapter's weights out, because they have other names.
    """
    if not (others := [rf"{re.escape(name)}(\..*)?" for name in towers]):
        return ""
    decoder = model.get_decoder()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = {module: re.escape(name) for name, module in model.named_modules()}
    if names.get(decoder):
        others.append(rf"(?!({'|'.join(names[part] for part in (decoder, *ends) if part in names)})(\.|$)).*")
    return "|".join(others)


def _matches(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def _token_rows(model: Any, tokens: Sequence[int], targets: Sequence[str]) -> dict[str, list[int]]:
    """Returns the rows to train, by layer. peft ties a tied head's rows to the embedding's by itself."""
    names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    for layer in (embedding, head):
        if clash := next((target for target in targets if _matches(names.get(layer, ""), target)), None):
            raise UsageError(
                f"--lora-targets: {clash} can't have both an adapter and trained rows for the tokenizer's "
                f"{len(tokens)} new tokens. Leave it out of the targets."
            )
    layers = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    return {names[layer]: list(tokens) for layer in layers}

"""LoRA adapters, through peft."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError, first_line
from gradloom.model.info import ModelInfo
from gradloom.model.layers import is_conv1d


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
) -> Any:
    """Freezes `model` and wraps it in a PeftModel. `base` is the name under which the adapter will look for it.

    The rows of `tokens` in the embedding and in the head are trained too. By default only the language model
    of a multimodal model gets adapters, and an MoE model's routers only if they are `targets`.
    """
    info = ModelInfo.of(model)
    # peft takes the modules to leave alone as one regular expression.
    excluded = "" if adapt_towers else _outside_language_model(model, info.towers)
    routers = [] if adapt_routers or targets else list(info.routers)
    if routers:
        in_any_block = sorted({re.sub(r"\d+", r"\\d+", re.escape(name)) for name in routers})
        excluded = "|".join(filter(None, (excluded, *(rf"{name}(\..*)?" for name in in_any_block))))
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
        if not re.fullmatch(excluded, name)
    ]
    # peft is content when one target of several matches.
    for target in targets:
        if not any(_matches(name, target) for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise UsageError(f"--lora-targets: the model has no layer named {target!r}. It has {known}.")
    config = peft_library().LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=_all_but_routers(model, layers) if routers else list(targets) or "all-linear",
        exclude_modules=excluded or None,
        trainable_token_indices=_token_rows(model, tokens, targets) if tokens else None,
        base_model_name_or_path=base,
    )
    wrapped = wrap(model, config)
    if routers:  # The saved config lists only the targets that the model has.
        used = wrapped.peft_config["default"]
        used.target_modules = {name for name in used.target_modules if any(_matches(layer, name) for layer in layers)}
    return wrapped


def _all_but_routers(model: Any, layers: Sequence[str]) -> list[str]:
    """Returns targets that stand for peft's "all-linear", which would also adapt a router that is no linear layer.

    peft finds fused experts by the names that their layers had before transformers fused them, so those are added.
    """
    modules = {name: model.get_submodule(name) for name in layers}
    head = model.get_output_embeddings()
    linear = (name for name, module in modules.items() if module is not head and not isinstance(module, nn.Embedding))
    return sorted(
        {name.rpartition(".")[2] for name in linear} | {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
    )


def wrap(model: Any, config: Any) -> Any:
    """`get_peft_model`, without its advice."""
    base = config.base_model_name_or_path
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")  # peft sets it by itself for GPT-2.
        warnings.filterwarnings("ignore", message=".*base_model_name_or_path.*")
        try:
            wrapped = peft_library().get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"peft can't add adapters to this model: {first_line(error)}.") from error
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

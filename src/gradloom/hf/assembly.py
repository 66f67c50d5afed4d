"""From a model's source to what `parallelize` takes: the model, its adapters, and lazy values for its tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from gradloom.core.errors import UsageError
from gradloom.hf.adapters.loading import adapter_config, adapter_tensors, token_rows
from gradloom.hf.adapters.merging import Merger
from gradloom.hf.export.saved import SavedModel
from gradloom.hf.lazy import LazyTensor, read_full
from gradloom.hf.loading import ModelSource, as_adapter, empty_model, pretrained_model
from gradloom.hf.lora import ALL_LINEAR, add_lora, unadapted_experts, wrap
from gradloom.hf.quantised import is_quantised
from gradloom.hf.stored import StoredWeights, stored_weights

CONTINUED = "is trained further."
"""The end of the note on a stored adapter that is not merged."""


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int
    alpha: float | None = None
    """By default twice the rank, or a stored adapter's."""
    dropout: float = 0.0
    targets: Sequence[str] = ()
    """By default all the language model's linear layers, or a stored adapter's."""
    merge: bool = False
    """Whether the export will be merged. If not, peft must be able to load the base model."""

    def __post_init__(self) -> None:
        targets = (self.targets,) if isinstance(self.targets, str) else tuple(self.targets)
        object.__setattr__(self, "targets", () if targets == (ALL_LINEAR,) else targets)


def assemble(
    source: ModelSource,
    *,
    dropout: bool = True,
    lora: Lora | None = None,
    extend: Callable[[Any], object] | None = None,
    freeze: Sequence[str] = (),
    on_cpu: bool = False,
) -> tuple[Any, StoredWeights]:
    """Returns the model on the meta device, and `weights=` for it. With `on_cpu`, it has its values instead.

    If `source` has an adapter that matches `lora`, that one is trained further. Otherwise `lora` adds a new one, and a
    stored adapter is merged in. `extend(model)` adds modules in place, and `freeze` has name patterns.
    """
    continued = lora is not None and _continues(source, lora)
    source = as_adapter(source) if continued else source
    if on_cpu and source.is_plain and not _is_quantised(source):
        model = pretrained_model(source, dropout=dropout)
        stored = StoredWeights({}, [])
    else:
        model = empty_model(source, dropout=dropout, device="cpu" if on_cpu else "meta")
        stored = stored_weights(source, model, merge=not continued)
    before = model.state_dict(keep_vars=True)
    notes = list(stored.notes)
    adapter: dict[str, LazyTensor] = {}
    if lora is not None and continued:
        _, adapter = adapter_tensors(source, model)
        config = adapter_config(source)
        config.lora_dropout = lora.dropout if dropout else 0.0
        model = wrap(model, config)
        notes.append(f"The adapter of {source.name} {CONTINUED}")
    elif lora is not None:
        model = _with_new_adapter(model, source, lora, dropout)
        if not lora.targets or ALL_LINEAR in lora.targets:
            notes += unadapted_experts(model)
    if extend is not None:
        extend(model)
    state = model.state_dict(keep_vars=True) | dict(model.named_buffers())
    # peft renames the parameters that it wraps, but they stay the same objects.
    names = {id(tensor): name for name, tensor in reversed(state.items())}
    tensors = {names[id(before[name])]: lazy for name, lazy in stored.tensors.items()}
    from_base = [name for name in tensors if name not in adapter and _is_frozen_matrix(state[name])]
    _check_base(source, {name: tensors[name] for name in from_base} if continued else {})
    tensors |= {names[id(state[name])]: lazy for name, lazy in adapter.items()}
    tensors = token_rows(model, names, tensors) | _side_tensors(source, model) | tensors
    if frozen := freeze_matching(model, freeze):
        notes.append(f"--freeze matches {len(frozen)} of the model's tensors, from {frozen[0]} to {frozen[-1]}.")
    if on_cpu:
        with torch.no_grad():
            for name, lazy in tensors.items():
                state[name].copy_(read_full(lazy))
    return model, StoredWeights(tensors, notes)


def _is_frozen_matrix(tensor: torch.Tensor) -> bool:
    """A buffer or a vector, such as a router's balancing bias, may change without being trained."""
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad and sum(size > 1 for size in tensor.shape) > 1


def _check_base(source: ModelSource, frozen: Mapping[str, LazyTensor]) -> None:
    """Raises if the model that a checkpoint's adapter names is not the one that it was trained with.

    `frozen` has that model's weights, under their names in the checkpoint.
    """
    folder = source.base.companion_folder if source.base else None
    if source.checkpoint is None or folder is None or folder in source.checked_bases:
        return
    saved = SavedModel(source.checkpoint, folder)
    saved.source.check_unchanged()
    for name, lazy in frozen.items():
        if saved.stores_another(name, lazy):
            raise UsageError(
                f"The adapter of {source.name} was not trained on {folder}: its {name} differs. Name the model that it "
                "was trained on with --base-model, or add --lora-merge to use the checkpoint's own weights."
            )
    source.checked_bases.add(folder)


def _is_quantised(source: ModelSource) -> bool:
    """This also raises for files that transformers would load, and that are refused here."""
    return any(map(is_quantised, stored_weights(source, empty_model(source)).tensors.values()))


def _continues(source: ModelSource, lora: Lora) -> bool:
    """Returns whether to train the source's own adapter. Raises if peft could not load the result correctly."""
    if source.adapter is None:
        if source.checkpoint is not None and not lora.merge:
            raise UsageError(
                f"peft can't load the checkpoint {source.name} as an adapter's base model. Run `gradloom export "
                f"{source.name} FOLDER` and pass --model FOLDER, or add --lora-merge."
            )
        return False
    rank = source.adapter.get("r")
    alpha = source.adapter.get("lora_alpha")
    if lora.rank != rank or lora.alpha not in (None, alpha):
        problem = f"has rank {rank} and alpha {alpha}"
        remedy = f"Pass --lora-rank {rank} and no --lora-alpha"
    elif lora.targets and set(lora.targets) != set(source.adapter.get("target_modules") or ()):
        problem = "has its own targets"
        remedy = "Leave out --lora-targets"
    elif source.new_tokens:
        problem = f"has no rows for {len(source.new_tokens)} of the tokenizer's tokens"
        remedy = "Use its own tokenizer"
    else:
        # A checkpoint's base may be nowhere but in it, and a merged export doesn't need one.
        return source.checkpoint is None or not lora.merge
    if lora.merge:
        return False
    raise UsageError(
        f"The adapter of {source.name} {problem}. {remedy} to train it further, or add --lora-merge to train a new "
        "one on top of it and export the full model."
    )


def _with_new_adapter(model: Any, source: ModelSource, lora: Lora, dropout: bool) -> Any:
    base = source.name
    if source.adapter is not None:
        base = f"{source.name}, merged"  # Under the adapter's own name, peft would find the base model without it.
    elif source.weights is not None and source.from_hub is None:
        base = str(source.weights.parent)
    return add_lora(
        model,
        base=base,
        rank=lora.rank,
        alpha=2.0 * lora.rank if lora.alpha is None else lora.alpha,
        dropout=lora.dropout if dropout else 0.0,
        targets=lora.targets,
        tokens=source.new_tokens,
        adapt_towers=source.build.train_towers,
        adapt_routers=source.build.adapt_routers,
        adapt_all_experts=source.build.adapt_all_experts,
    )


def _side_tensors(source: ModelSource, model: Any) -> dict[str, LazyTensor]:
    """Returns a checkpoint's values for modules that are exported to files of their own, such as prediction depths."""
    values: dict[str, LazyTensor] = {}
    if source.checkpoint is None:
        return values
    for path, module in model.named_modules():
        if file := getattr(type(module), "gradloom_export_file", None):
            stored = SavedModel(source.checkpoint, source.moved_source).tensors(
                "adapter" if source.base else "merged", file
            )
            tensors = {f"{path.rpartition('.')[0]}.{name}".lstrip("."): lazy for name, lazy in stored.items()}
            wanted = {f"{path}.{name}": tuple(tensor.shape) for name, tensor in module.state_dict().items()}
            if tensors and {name: lazy.shape for name, lazy in tensors.items()} != wanted:
                plain = Merger(model).plain_name(path)
                raise UsageError(f"{source.name} has another {plain} than this model. Build it as that run did.")
            values |= tensors
    return values


def freeze_matching(model: nn.Module, patterns: Iterable[str]) -> list[str]:
    """Freezes the parameters that match, and returns their names. Call it before `parallelize`.

    A pattern is shell-style, and matches any run of whole words of a name: `embed_tokens`, `layers.0`,
    `layers.[0-7].mlp` or `*norm`. A tied weight is frozen under all its names.
    """
    merger = Merger(model)
    frozen = set()
    named = list(model.named_parameters(remove_duplicate=False))
    spellings = [(f".{spelt}.", param) for name, param in named for spelt in (name, merger.plain_name(name)) if spelt]
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = {id(param) for name, param in spellings if fnmatchcase(name, f"*.{pattern}.*")}
        if not matched:
            first, middle = (merger.plain_name(name) or name for name, _ in (named[0], named[len(named) // 2]))
            raise UsageError(f"--freeze {pattern!r} matches no parameter. Names look like {first!r} and {middle!r}.")
        frozen |= matched
    if frozen and not any(param.requires_grad and id(param) not in frozen for _, param in named):
        raise UsageError("--freeze would leave nothing to train. Freeze less.")
    for _, param in named:
        if id(param) in frozen:
            param.requires_grad_(False)
    return [name for name, param in model.named_parameters() if id(param) in frozen]

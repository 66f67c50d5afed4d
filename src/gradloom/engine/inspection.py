"""`gradloom.inspect`: what gradloom finds in a model, and which ways of training it work."""

import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from gradloom.context_parallel.checks import check_cp
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.engine.engine import Engine
from gradloom.expert_parallel.apply import check_ep
from gradloom.model.call_order import Side
from gradloom.model.info import ModelInfo
from gradloom.model.tokenwise import why_never_skipped
from gradloom.pipeline.stages import plan_pipeline
from gradloom.sharding.tables import find_tables
from gradloom.tensor_parallel.plan import resolve

_WIDTH = 118
_LABEL_WIDTH = 18
_MOST_NAMES = 12


@dataclass(frozen=True, repr=False)
class Inspection:
    info: ModelInfo
    refusals: dict[str, str | None]
    """For "packing", "skipping", "tp", "cp", "ep" and "pp": why it doesn't work even on few ranks, or else None."""

    def __repr__(self) -> str:
        parameters = list(self.info.model.parameters())
        total = sum(param.numel() for param in parameters)
        trained = sum(param.numel() for param in parameters if param.requires_grad)
        title = f"{type(self.info.language_model).__name__}: {total:,} parameters, of which {trained:,} are trained"
        verdicts = {name: "works" if why is None else f"no: {why}" for name, why in self.refusals.items()}
        return "\n\n".join([title, _table(_describe(self.info)), _table(verdicts)])


def inspect(model: nn.Module) -> Inspection:
    """Find out what gradloom would make of a model. It reads no weight, and needs no ranks. Print the result."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"inspect takes an nn.Module, not a {type(model).__name__}.")
    if Engine.of(model) is not None:
        raise UsageError("This model already has an engine, which has changed it. Call inspect before parallelize.")
    info = ModelInfo.of(model)
    heads = 2 if info.attention is None else info.attention.queries
    kv_heads = 1 if info.attention is None else info.attention.key_values
    fitting = (n for n in range(2, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0))
    tp = next(fitting, 2)
    refusals = {
        "packing": info.token_mixing.unpacked,
        "skipping": why_never_skipped(info.decoder),
        "tp": _refusal(lambda: resolve(info, tp, 0, sequence_parallel=False, plan=None)),
        "cp": _refusal(lambda: check_cp(info)),
        "ep": _refusal(lambda: check_ep(info)),
        "pp": _refusal(lambda: plan_pipeline(info, Layout(pp=2), "1f1b")),
    }
    return Inspection(info, refusals)


def _refusal(check: Callable[[], object]) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            check()
    except UsageError as error:
        return str(error)
    return None


def _describe(info: ModelInfo) -> dict[str, str]:
    """Return the rows of the report. An empty one is left out."""
    names = {module: name or "the model itself" for name, module in info.model.named_modules()}

    def listed(modules: Iterable[nn.Module | None]) -> str:
        return _summarise(names[module] for module in modules if module in names)

    def used(side: Side) -> str:
        return _summarise(part.name for part in info.call_order if side in part.sides)

    def of_classes(classes: frozenset[type]) -> str:
        return listed(module for module in names if type(module) in classes)

    layers = info.token_mixing.layers
    tied = getattr(info.embedding, "weight", False) is getattr(info.head, "weight", None)
    heads = info.attention
    sizes = {f"{layer.count} experts" + (f", top {layer.top_k}" if layer.top_k else "") for layer in info.moe_layers}
    return {
        "Decoder": listed([info.decoder]),
        "Embedding": listed([info.embedding]),
        "Head": listed([info.head]) + (", tied to the embedding" if tied else ""),
        "Blocks": _summarise(f"{name} ({type(block).__name__})" for name, block in info.blocks.items()) or "none",
        "Attention": "" if heads is None else f"{heads.queries} heads, {heads.key_values} KV heads",
        "Recurrent layers": of_classes(layers.recurrent),
        "Run by document": of_classes(layers.per_document),
        "Indexers": of_classes(layers.indexers),
        "Sharded tables": _summarise(find_tables(info)),
        "Experts": "; ".join([listed(layer.called for layer in info.moe_layers), *sorted(sizes)]),
        "Routers": _summarise(info.routers),
        "Shared experts": listed(layer.shared for layer in info.moe_layers),
        "Adapters": _summarise(info.adapters),
        "Towers": _summarise(info.towers),
        "Before the blocks": used(Side.BEFORE),
        "Among the blocks": used(Side.AMONG),
        "After the blocks": used(Side.AFTER),
    }


def _summarise(names: Iterable[str]) -> str:
    """Join the names that differ only in their indices, as in `32 x layers.*.mlp`."""
    patterns = {name: re.sub(r"(?<![^.])\d+\b", "*", name) for name in names}
    counts = Counter(patterns.values())
    entries = [name if counts[pattern] == 1 else f"{counts[pattern]} x {pattern}" for name, pattern in patterns.items()]
    entries = list(dict.fromkeys(entries))
    if len(entries) > _MOST_NAMES:
        entries[_MOST_NAMES:] = [f"and {len(entries) - _MOST_NAMES} more"]
    return ", ".join(entries)


def _table(rows: dict[str, str]) -> str:
    indent = " " * (_LABEL_WIDTH + 1)
    lines = (f"{label:<{_LABEL_WIDTH}} {text}" for label, text in rows.items() if text)
    return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent=indent, break_long_words=False) for line in lines)

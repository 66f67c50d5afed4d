"""What names and shapes suggest about the inside of a block. None of it is certain, so its user must try it out.

A *part* is a child of a block, such as its attention. Names here are relative to the block or the part.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import nn

from gradloom.model.adapters import own_modules
from gradloom.model.attention import head_numbers
from gradloom.model.experts import holds_experts
from gradloom.model.families import TP_PLANS
from gradloom.model.layers import dropout_rates, is_conv1d, is_linear, is_norm, is_pretrained
from gradloom.model.names import ancestors, join, matching, within
from gradloom.model.patches import foreign_forward

_OUTPUT_LAYER = re.compile(r"(o|out|c|down|output)_(proj|lin|linear)|dense|attention_out|Wo|w2")
_LATENT_LAYER = re.compile(r"(q|kv)_a_\w+")
_KEY_OR_VALUE = re.compile(r"[kv](_\w+)?|key|value")


def declared_tp_plan(model: nn.Module) -> dict[str, Any]:
    """Return, unchecked, the styles that the transformers models inside `model` give to their own layers."""
    names = [name for name, _ in model.named_modules()] + [name for name, _ in model.named_parameters()]
    spellings = {}
    for prefix, module in model.named_modules():
        if is_pretrained(module):
            config: Any = module.config
            plan = TP_PLANS.get(config.model_type) or getattr(config, "base_model_tp_plan", None) or {}
            for pattern, style in plan.items():
                spellings.update(dict.fromkeys(matching(join(prefix, pattern), names, anywhere=False), style))
    return spellings


def declared_columns(model: nn.Module, names: Iterable[str]) -> set[str]:
    """Return those of these layers that the model's own plan calls "colwise". It vouches for layers with the same last
    two names too, as in MTP's copy of a block."""
    declared = declared_tp_plan(model)
    tails = {tuple(name.split(".")[-2:]) for name in declared if declared[name] in ("colwise", "unit_colwise")}
    return {name for name in names if tuple(name.split(".")[-2:]) in tails}


def parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the children that have parameters. The elements of a list stand in its place."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from parts(child, join(prefix, name))
        elif next(child.parameters(), None) is not None:
            yield join(prefix, name), child


def form_of(module: nn.Module, recurse: bool = True) -> tuple[Any, ...]:
    """Return the classes and parameters that a module is made of. Sizes and adapters are left out."""
    form = []
    for name, inner in own_modules(module) if recurse else [("", module)]:
        if not name or next(inner.parameters(), None) is not None:
            own = tuple(key for key, _ in inner.named_parameters(recurse=False))
            # A norm is never sharded, and `sums_over_features` deals with a replaced forward of experts.
            foreign = foreign_forward(inner) and not (is_norm(inner) or holds_experts(inner))
            form.append((name, type(inner).__qualname__, own, foreign))
    return tuple(form)


def settings_of(block: nn.Module) -> list[tuple[str, Any]]:
    """Return the attributes that make blocks of one form behave differently, such as a sliding window."""
    items = (item for _, module in own_modules(block) for item in vars(module).items())
    return [(k, v) for k, v in items if isinstance(v, bool | str) and not k.startswith("_") and k != "training"]


def has_noise(part: nn.Module) -> bool:
    """Whether the part's own code draws random numbers in training. The dropout of adapters doesn't count."""
    own = {module for _, module in own_modules(part)}
    return any(module in own for module, _ in dropout_rates(part, ("drop", "jitter", "noise")))


def linear_layers(module: nn.Module, prefix: str = "") -> dict[str, tuple[int, int]]:
    """Return the numbers of inputs and outputs of each linear layer."""
    layers = {}
    for name, layer in own_modules(module, prefix):
        if is_linear(layer):
            first, second = layer.weight.shape
            layers[name] = (first, second) if is_conv1d(layer) else (second, first)
    return layers


def own_mlp(block: nn.Module) -> list[str]:
    """Return the layers of an MLP that the block calls one by one, as OPT's and BERT's do. Its output comes last."""
    layers: dict[str, tuple[int, int]] = {}
    for name, child in parts(block):
        inner = linear_layers(child, name)
        if len(inner) == 1 and not any(map(holds_experts, child.modules())):
            layers |= inner
    if len(layers) < 2:
        return []
    *first_shapes, (width, hidden) = layers.values()
    return list(layers) if width > hidden and all(shape == (hidden, width) for shape in first_shapes) else []


class ParameterUse(Enum):
    """What a module or parameter beside the projections of an attention or MLP seems to do."""

    MAKES_LATENT = auto()
    ON_HIDDEN_STATE = auto()
    ON_EACH_HEAD = auto()
    ENTRY_FOR_EACH_HEAD = auto()


@dataclass(frozen=True, kw_only=True)
class Projections:
    """The linear layers of an attention or MLP. The `inputs` feed its heads or features, which the `output` reads."""

    part: nn.Module
    inputs: dict[str, int]
    """Each layer's number of outputs."""
    output: str
    width: int
    """The output layer's number of inputs."""
    hidden: int
    heads: int
    """The number of query heads, which is 0 in an MLP."""
    is_latent: bool

    @classmethod
    def of(cls, part: nn.Module) -> "Projections | None":
        layers = linear_layers(part)
        # On a GPU, other recurrent layers hand their weights to fused kernels, which a probe on the CPU doesn't see.
        if len(layers) < 2 or any(isinstance(module, nn.Conv1d) for module in part.modules()):
            return None
        named_outputs = [name for name in layers if _OUTPUT_LAYER.fullmatch(name.rpartition(".")[2])]
        output = (named_outputs or list(layers))[-1]
        width, hidden = layers[output]
        latents = [name for name in layers if _LATENT_LAYER.fullmatch(name)]
        candidates = (name for name in layers if name not in (output, *latents) and "indexer" not in name)
        inputs = {name: layers[name][1] for name in candidates if latents or layers[name][0] == hidden}
        size, count = next((numbers for _, m in own_modules(part) if any(numbers := head_numbers(m))), (0, 0))
        heads = count or (width // size if size else 0)
        return cls(
            part=part, inputs=inputs, output=output, width=width, hidden=hidden, heads=heads, is_latent=bool(latents)
        )

    def is_by_query_head(self, name: str) -> bool:
        """Whether an input layer has outputs for each query head, but not a head's size of them, as a gate does."""
        is_gate = self.inputs[name] == self.heads and not _KEY_OR_VALUE.fullmatch(name.rpartition(".")[2])
        return is_gate or self.is_latent

    @property
    def has_wide_norm(self) -> bool:
        """Whether a norm is as wide as all heads or features together."""
        norms = (module for _, module in own_modules(self.part) if is_norm(module))
        return any(len(param) == self.width for norm in norms for param in norm.parameters())

    def other_parameters(self) -> dict[str, ParameterUse]:
        """Return the uses of the other modules, and of the parameters that lie directly beside the projections."""
        layers = {*self.inputs, self.output}
        uses: dict[str, ParameterUse] = {}
        for name, module in own_modules(self.part):
            if any(above in layers or above in uses for above in ancestors(name)):
                continue
            own = dict(module.named_parameters(recurse=False))
            if _LATENT_LAYER.fullmatch(name):
                uses[name] = ParameterUse.MAKES_LATENT
            elif name and own and not any(within(layer, name) for layer in layers):
                fits_hidden = is_norm(module) and all(len(param) == self.hidden for param in own.values())
                is_input_norm = fits_hidden and name[0] not in "qkv"
                uses[name] = ParameterUse.ON_HIDDEN_STATE if is_input_norm else ParameterUse.ON_EACH_HEAD
            else:
                for key, param in own.items():
                    by_head = self.heads and param.ndim == 1 and len(param) in (self.heads, self.width)
                    uses[join(name, key)] = ParameterUse.ENTRY_FOR_EACH_HEAD if by_head else ParameterUse.ON_EACH_HEAD
        return uses

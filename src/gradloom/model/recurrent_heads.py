"""What the attributes of a delta-rule, Mamba-2 or short-convolution layer suggest about its heads.

None of it is certain, so its user must try it out. Names are relative to the layer.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from gradloom.model.adapters import own_modules
from gradloom.model.layers import is_norm
from gradloom.model.parts import linear_layers


class Section(NamedTuple):
    """Features that lie together: so many heads, or groups of heads, of this size."""

    heads: int
    size: int


Sections = tuple[Section, ...]


@dataclass(frozen=True, kw_only=True)
class RecurrentHeads:
    heads: int
    """The number of parts into which the layer can be sharded. In the delta rule, those are its key heads."""
    groups: int
    """Mamba-2's heads share their B and C in so many groups."""
    inputs: dict[str, Sections]
    """The outputs of each input projection."""
    output: str
    parameters: dict[str, Sections]
    """The first dimension of each other parameter that has entries for heads."""
    attributes: dict[str, Sections] = field(default_factory=dict)
    """The layer's attributes that count heads or features."""
    norm_of_each_head: str | None = None
    gated_norm: str | None = None
    """Mamba-2's norm, which has a weight for each feature."""
    norm_groups: int = 0
    """The number of runs of features that this norm normalises, each by itself."""


class _Layer(NamedTuple):
    """What all three kinds are made of."""

    module: Any
    inputs: dict[str, int]
    """Each input projection's number of outputs."""
    output: str
    width: int
    """The output projection's number of inputs."""
    convolution: list[str]
    own: list[str]
    """These two name the parameters of the convolution, and those of the layer itself."""


def recurrent_heads(module: Any) -> RecurrentHeads | None:
    linears = linear_layers(module)
    children = {name: child for name, child in own_modules(module) if name and "." not in name}
    convolutions = [name for name, child in children.items() if type(child) is nn.Conv1d]
    norms = [name for name, child in children.items() if is_norm(child)]
    output = next((name for name in ("out_proj", "o_proj") if name in linears), None)
    if len(convolutions) != 1 or output is None:
        return None
    layer = _Layer(
        module=module,
        inputs={name: outputs for name, (_, outputs) in linears.items() if name != output},
        output=output,
        width=linears[output][0],
        convolution=[name for name, _ in children[convolutions[0]].named_parameters(prefix=convolutions[0])],
        own=[name for name, _ in module.named_parameters(recurse=False)],
    )
    if len(norms) == 1 and hasattr(module, "num_k_heads"):
        return _delta_rule(layer, norms[0])
    if len(norms) == len(layer.inputs) == 1 and hasattr(module, "n_groups") and hasattr(module, "num_heads"):
        return _mamba2(layer, norms[0])
    if list(layer.inputs.values()) == [3 * layer.width] and not (norms or layer.own):
        return _short_convolution(layer)
    return None


def _delta_rule(layer: _Layer, norm: str) -> RecurrentHeads:
    """The convolution takes queries, keys and values end to end. All else lies key head by key head."""
    module = layer.module
    heads = module.num_k_heads

    def by_head(total: int) -> Sections:
        return (Section(heads, total // heads),)

    convolved = 2 * by_head(module.key_dim) + by_head(layer.width)
    counts = {name: by_head(getattr(module, name)) for name in ("num_k_heads", "num_v_heads", "key_dim", "value_dim")}
    return RecurrentHeads(
        heads=heads,
        groups=heads,
        inputs={name: convolved if size == module.conv_dim else by_head(size) for name, size in layer.inputs.items()},
        output=layer.output,
        parameters=dict.fromkeys(layer.convolution, convolved) | dict.fromkeys(layer.own, counts["num_v_heads"]),
        attributes=counts | {"conv_dim": convolved},
        norm_of_each_head=norm,
    )


def _mamba2(layer: _Layer, norm: str) -> RecurrentHeads:
    """The input projection gives the gate, x, B, C and dt. The convolution takes the middle three."""
    module = layer.module
    heads = (Section(module.num_heads, 1),)
    values = (Section(module.num_heads, layer.width // module.num_heads),)
    convolved = values + 2 * (Section(module.n_groups, module.ssm_state_size),)
    parameters = dict.fromkeys(layer.convolution, convolved) | dict.fromkeys(layer.own, heads)
    groups = (Section(module.n_groups, 1),)
    return RecurrentHeads(
        heads=module.num_heads,
        groups=module.n_groups,
        inputs=dict.fromkeys(layer.inputs, values + convolved + heads),
        output=layer.output,
        parameters=parameters | {f"{norm}.weight": values},
        attributes={"num_heads": heads, "n_groups": groups, "conv_dim": convolved, "intermediate_size": values},
        gated_norm=norm,
        norm_groups=layer.width // (getattr(module.get_submodule(norm), "group_size", None) or layer.width),
    )


def _short_convolution(layer: _Layer) -> RecurrentHeads:
    """The input projection gives two gates and the convolution's input. Each channel counts as a head."""
    channels = (Section(layer.width, 1),)
    return RecurrentHeads(
        heads=layer.width,
        groups=layer.width,
        inputs=dict.fromkeys(layer.inputs, 3 * channels),
        output=layer.output,
        parameters=dict.fromkeys(layer.convolution, channels),
    )


def norm_epsilon(gated_norm: Any) -> float:
    return gated_norm.variance_epsilon

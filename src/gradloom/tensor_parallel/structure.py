"""A plan and its parts, and how styles are grouped into those parts.

A *pair* is some column layers and the row layers that follow them. A *region* is a module whose inside has other
placements than its surroundings: an attention or MLP with its pair, an MoE layer, its router, or a module that needs
all tokens. A *block* is the element of a list of modules that holds regions. Sequence parallelism applies in blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.model.adapters import LoraParts, lora_parts
from gradloom.model.layers import is_conv1d, is_plain_embedding, is_plain_linear, is_pretrained
from gradloom.model.names import ancestors, join, parent, within
from gradloom.model.recurrent_heads import RecurrentHeads
from gradloom.tensor_parallel.moe import TpExperts
from gradloom.tensor_parallel.placements import (
    REPLICATE,
    SHARD_FEATURES,
    SHARD_TOKENS,
    ModulePlacement,
    Placement,
    Shard,
)
from gradloom.tensor_parallel.styles import COLUMNS, EMBEDDINGS, ROWS, UNSHARDED, Style, Styles

BY_HEAD = (Style.HEADWISE, Style.COLUMN)
"""The styles that shard a bare parameter of an attention by heads."""
_SHARDING_COLUMNS = tuple(style for style in COLUMNS if style is not Style.GATHERED_COLUMN)
_PARTNERS: dict[Style, tuple[Style, ...]] = dict.fromkeys(_SHARDING_COLUMNS, (Style.ROW,)) | {
    Style.ROW: _SHARDING_COLUMNS,
    Style.GATHERED_COLUMN: (Style.SPLITTING_ROW,),
    Style.SPLITTING_ROW: (Style.GATHERED_COLUMN,),
}


class PlanOptions(NamedTuple):
    tp: int
    sequence_parallel: bool
    experts_by_token: bool = False
    """Each rank hands the experts other tokens. Their weights get no slicing, and the caller sums their gradients."""


class ShardedLayer:
    """A linear layer or an embedding whose weight is sharded, with its LoRA adapters."""

    slicing: Slicing
    """This rank's part of the sharded dimension."""

    def __init__(self, name: str, module: Any, style: Style, lora: LoraParts | None) -> None:
        self.name = name
        self.module = module
        self.style = style
        self.is_column = style in COLUMNS
        self.total: int = module.weight.shape[self.dim_of(module)]
        """The full size of the weight's sharded dimension."""
        self.width: int = module.weight.shape[1 - self.dim_of(module)]
        """The size of its other dimension."""
        self.input: Placement = REPLICATE
        self.output: Placement = REPLICATE
        self.shard: Shard = SHARD_FEATURES
        """The placement of a column GEMM's output, or of a row GEMM's input."""
        self.lora = lora
        self.sharded_modules = {name: module}
        """The layer itself, and the LoRA factors that share its sharded dimension."""
        self.replicated_factors: list[nn.Module] = []
        if lora is not None:
            sharded, replicated = (lora.b, lora.a) if self.is_column else (lora.a, lora.b)
            self.sharded_modules |= {join(name, key): factor for key, factor in sharded.items()}
            self.replicated_factors = list(replicated.values())

    def dim_of(self, module: nn.Module) -> int:
        """Return the sharded dimension of this module's weight. Conv1D stores its weight transposed."""
        by_rows = self.is_column or self.style is Style.VOCABULARY
        return int(by_rows == is_conv1d(module))


@dataclass(eq=False)
class ColumnRowPair:
    columns: list[ShardedLayer]
    rows: list[ShardedLayer]
    head_size: int = 0
    heads: int = 0
    """The number of query heads. It is 0 in an MLP."""
    kv_heads: int = 0


@dataclass(eq=False)
class StackedBlock:
    """Neighbouring blocks hand each other the sharded sequence, from a `first` one to a `last` one."""

    name: str
    module: nn.Module
    first: bool = True
    last: bool = True


@dataclass(eq=False)
class Region:
    """A region redistributes `input` to `inner_input`, runs its own code, and redistributes `inner_output` to `output`.
    Its column layers take `inner_input`, and its row layers give `inner_output`."""

    name: str
    module: nn.Module
    pairs: list[ColumnRowPair]
    input: Placement = REPLICATE
    inner_input: Placement = REPLICATE
    inner_output: Placement = REPLICATE
    output: Placement = REPLICATE
    is_latent: bool = False
    """In latent attention, replicated layers feed the heads."""
    is_router: bool = False
    recurrent: RecurrentHeads | None = None

    def layers(self) -> list[ShardedLayer]:
        return [layer for pair in self.pairs for layer in (*pair.columns, *pair.rows)]

    @property
    def shards_activations(self) -> bool:
        """Whether the activations stay sharded between its column and row layers."""
        return any(row.style is Style.ROW for pair in self.pairs for row in pair.rows)

    @property
    def gathers_for_columns(self) -> bool:
        """Whether it is Megatron's sequence-parallel attention or MLP, whose all-gather belongs to its first GEMM."""
        return (self.input, self.inner_input, self.inner_output) == (SHARD_TOKENS, REPLICATE, SHARD_TOKENS)


@dataclass(eq=False, kw_only=True)
class TpPlan:
    """How one rank shards a model."""

    tp: int
    rank: int
    sequence_parallel: bool
    styles: Styles
    blocks: list[StackedBlock]
    regions: list[Region]
    standalone: list[ShardedLayer]
    """The layers outside any pair, such as the embedding and the head. Their inputs and outputs are replicated."""
    experts: list[TpExperts] = field(default_factory=list)
    modules: dict[nn.Module, ModulePlacement] = field(default_factory=dict)
    """A module whose placements aren't known, such as the activation function of an MLP, is absent."""
    parameters: dict[nn.Parameter, Placement] = field(default_factory=dict)
    slicings: dict[nn.Parameter, Slicing] = field(default_factory=dict)
    """This rank's part of each parameter that is sharded or has a partial gradient."""
    assumed: set[nn.Parameter] = field(default_factory=set)
    """The parameters beside sharded layers that have no style. The graph check must confirm that they're replicated."""

    def layers(self) -> list[ShardedLayer]:
        return self.standalone + [layer for region in self.regions for layer in region.layers()]


def find_pairs(modules: dict[str, nn.Module], styles: Styles) -> tuple[dict[str, Region], list[ShardedLayer]]:
    """Return the regions that hold pairs, and the standalone layers. A layer belongs to the nearest module above it
    that also holds a layer of a partner style."""
    layers = _find_layers(modules, styles)
    held = {(name, layer.style) for layer in layers for name in _possible_regions(layer)}
    members: dict[str, list[ShardedLayer]] = {}
    standalone = []
    for layer in layers:
        partners = _PARTNERS.get(layer.style, ())
        homes = [name for name in _possible_regions(layer) if any((name, style) in held for style in partners)]
        if homes:
            members.setdefault(homes[0], []).append(layer)
        elif layer.style in (Style.GATHERED_COLUMN, Style.SPLITTING_ROW, *EMBEDDINGS):
            standalone.append(layer)
        else:
            raise _unpaired(layer)
    return {name: Region(name, modules[name], _pairs(members[name])) for name in modules if name in members}, standalone


def _find_layers(modules: dict[str, nn.Module], styles: Styles) -> list[ShardedLayer]:
    """Return the layers to shard, in the order in which the model registers them."""
    order = {name: index for index, name in enumerate(modules)}
    layers = []
    for name in sorted(styles, key=lambda name: order.get(name, -1)):
        style = styles[name]
        module = modules.get(name)
        if style in (*UNSHARDED, Style.EXPERTS, Style.RECURRENT) or (module is None and style in BY_HEAD):
            continue
        lora = None if style in EMBEDDINGS else lora_parts(module)
        if lora is not None and not lora.is_plain:
            raise UsageError(
                f"{name!r} has a variant of LoRA (such as DoRA) that tensor parallelism can't shard. Use plain LoRA, "
                "or tp=1."
            )
        module = module if lora is None else lora.base
        if module is None or not (is_plain_embedding if style in EMBEDDINGS else is_plain_linear)(module):
            embedding = "nn.Embedding without sparse, max_norm or scale_grad_by_freq"
            raise UsageError(
                f"The tensor-parallel plan shards {name!r} as {style.value!r}, which needs a plain "
                f"{embedding if style in EMBEDDINGS else 'nn.Linear or Conv1D'} whose forward has not been replaced, "
                f"but it is a {'parameter' if module is None else type(module).__name__}. Leave it out of tp_plan."
            )
        layers.append(ShardedLayer(name, module, style, lora))
    return layers


def _possible_regions(layer: ShardedLayer) -> list[str]:
    """A layer whose input and output are replicated pairs only with its own siblings."""
    above = ancestors(parent(layer.name))
    return above[:1] if layer.style in (Style.GATHERED_COLUMN, Style.SPLITTING_ROW) else above


def _unpaired(layer: ShardedLayer) -> UsageError:
    needs, instead = ("colwise", Style.SPLITTING_ROW) if layer.style in ROWS else ("rowwise", Style.GATHERED_COLUMN)
    return UsageError(
        f"The tensor-parallel plan shards {layer.name!r} as {layer.style.value!r}, but no {needs!r} layer beside it "
        f"pairs with it. Add one to tp_plan, or use {instead.value!r} for a layer that stands alone."
    )


def _pairs(layers: list[ShardedLayer]) -> list[ColumnRowPair]:
    columns = [layer for layer in layers if layer.is_column]
    rows = [layer for layer in layers if not layer.is_column]
    if not columns or not rows:
        raise _unpaired(layers[0])
    if len({row.style for row in rows}) > 1:
        raise UsageError(
            f"{parent(rows[0].name) or 'The model'} has both 'rowwise' and 'rowwise_split_input' layers. "
            "Give all of them one of the two styles in tp_plan."
        )
    if len(rows) == 1:
        return [ColumnRowPair(columns, rows)]
    pairs = [ColumnRowPair([], [])]
    for layer in layers:
        if layer.is_column and pairs[-1].rows:
            pairs.append(ColumnRowPair([], []))
        (pairs[-1].columns if layer.is_column else pairs[-1].rows).append(layer)
    for pair in pairs:
        if not pair.columns or not pair.rows:
            raise UsageError(
                f"Can't tell which layers pair with {[*pair.columns, *pair.rows][0].name!r}. In a module with "
                "several 'rowwise' layers, define each right after its 'colwise' layers."
            )
    return pairs


def find_blocks(modules: dict[str, nn.Module], styles: Styles) -> dict[str, StackedBlock]:
    """Return the blocks around all pairs and experts. Neighbours are chained where it is known that each one's output
    is the next one's input."""
    regions, _ = find_pairs(modules, styles)
    holders = [*regions, *(parent(name) for name, style in styles.items() if style is Style.EXPERTS)]
    names = dict.fromkeys(filter(None, (_block_around(name, modules, styles) for name in holders)))
    blocks = {}
    for name in names:
        stack = modules[parent(name)]
        chained = (
            type(stack).forward is nn.Sequential.forward
            or styles.get(parent(name)) is Style.SEQUENCE
            or is_pretrained(modules[parent(parent(name))])
        )
        siblings = [None, *(join(parent(name), key) for key, _ in stack.named_children()), None]
        index = siblings.index(name)
        first = not chained or siblings[index - 1] not in names
        last = not chained or siblings[index + 1] not in names
        blocks[name] = StackedBlock(name, modules[name], first, last)
    return blocks


def _block_around(region: str, modules: dict[str, nn.Module], styles: Styles) -> str | None:
    """Return the nearest element of a list of modules. A list that has a style goes before one that has none."""
    lists = nn.ModuleList | nn.Sequential | nn.ModuleDict
    elements = [name for name in ancestors(region) if name and isinstance(modules[parent(name)], lists)]
    styled = [name for name in elements if styles.get(parent(name)) in (Style.SEQUENCE, Style.REPLICATED)]
    return next(iter(styled[-1:] or elements), None)


def style_copies(blocks: Mapping[str, StackedBlock], modules: dict[str, nn.Module], styles: Styles) -> list[str]:
    """Add to `styles` those of other instances of the blocks' classes, such as MTP's. Return the instances' names."""
    sources = {type(modules[name]): name for name in blocks if not type(modules[name]).__module__.startswith("torch.")}
    stacks = {parent(name) for name in blocks}
    copies = []
    for name, module in modules.items():
        source = sources.get(type(module))
        if source is None or parent(name) in stacks or any(within(other, name) for other in styles):
            continue
        if any(styles.get(above) in UNSHARDED for above in ancestors(name)):
            continue
        inner = {other[len(source) + 1 :]: style for other, style in styles.items() if within(other, source)}
        if inner.keys() <= {key for key, _ in (*module.named_modules(), *module.named_parameters())}:
            styles.update({join(name, other): style for other, style in inner.items()})
            copies.append(name)
    return copies

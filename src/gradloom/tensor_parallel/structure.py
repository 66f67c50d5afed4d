"""Finds, from the styles, the stretches of a model in which activations are cut.

A *pair* is some column layers and the row layers that close them. A *region* is the smallest module that holds a
whole pair: an attention or an MLP. A *block* is the element of a list of modules that holds regions.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.model.layers import is_pretrained
from gradloom.model.names import join, within
from gradloom.tensor_parallel import styles as kinds
from gradloom.tensor_parallel.styles import COLUMNS, EMBEDDINGS, ROWS, UNCUT, Style

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
BY_HEAD = (Style.HEADWISE, Style.COLUMN)
"""The styles that a bare parameter of an attention may have, to be cut by heads."""


@dataclass(eq=False, kw_only=True)
class Layer:
    """A linear layer or an embedding whose weight is cut."""

    name: str
    module: Any
    style: Style
    lora: Any = None
    """The peft layer around `module`, if there is one."""
    cut: Slicing = field(init=False)
    """This rank's part of the cut dimension."""

    @property
    def dim(self) -> int:
        first = self.style in COLUMNS or self.style is Style.VOCABULARY
        return int(first == kinds.is_conv1d(self.module))

    def __post_init__(self) -> None:
        # Read now: the engine later gives the weight its local shape.
        self.total: int = self.module.weight.shape[self.dim]
        self.other: int = self.module.weight.shape[1 - self.dim]
        self._adapters = [] if self.lora is None else self._find_adapters()

    def _find_adapters(self) -> list["Layer"]:
        half = "lora_B" if self.style in COLUMNS else "lora_A"
        found = getattr(self.lora, half).items()
        return [Layer(name=join(self.name, half, key), module=module, style=self.style) for key, module in found]

    def adapters(self) -> list["Layer"]:
        """The halves of this layer's LoRA adapters that share its cut dimension."""
        for adapter in self._adapters:
            adapter.cut = self.cut
        return self._adapters

    def cut_parameters(self) -> list[nn.Parameter]:
        parts = [part.module for part in (self, *self.adapters())]
        biases = [part.bias for part in parts if self.style in COLUMNS and part.bias is not None]
        return [part.weight for part in parts] + biases


@dataclass(eq=False, kw_only=True)
class ColumnRowPair:
    columns: list[Layer] = field(default_factory=list)
    rows: list[Layer] = field(default_factory=list)
    head_size: int = 0
    heads: int = 0
    kv_heads: int = 0


@dataclass(eq=False, kw_only=True)
class Block:
    name: str
    module: nn.Module
    chained: bool
    """Whether it is one of a stack whose blocks hand each other the split sequence."""
    first: bool = True
    last: bool = True


@dataclass(eq=False, kw_only=True)
class Region:
    name: str
    module: nn.Module
    pairs: list[ColumnRowPair]
    block: Block | None
    whole: bool = False
    """Its layers work as without sequence parallelism, and it splits its output itself."""
    outer: "Region | None" = None
    """The whole region that it lies in."""
    latent: bool = False
    """Layers that aren't cut feed its heads."""
    mixture: bool = False
    """It is whole, and sums the outputs of its routed and shared experts over the ranks at once."""
    routers: list[str] = field(default_factory=list)
    dense: bool = False
    """It is a mixture that hands every token to every expert, scaled by the router."""
    own_tokens: bool = False
    """It is a mixture in which a rank computes only for its own tokens."""

    @property
    def in_mixture(self) -> bool:
        return self.mixture or (self.outer is not None and self.outer.mixture)

    @property
    def gradients_in_terms(self) -> bool:
        """Whether each rank has only one term of the gradients of the whole activations in it."""
        return self.latent or self.in_mixture

    @property
    def closed(self) -> bool:
        """Whether it holds little but its pairs, unlike a block or a whole model that holds layers directly."""
        return self.block is not None and self.block.module is not self.module

    @property
    def gathered(self) -> bool:
        """Whether the activations between its layers are whole."""
        return all(row.style is Style.SPLITTING_ROW for pair in self.pairs for row in pair.rows)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def ancestors(name: str) -> list[str]:
    """`name` itself and each module above it, nearest first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def find_moe_layers(modules: dict[str, nn.Module], styles: dict[str, Style]) -> list[Layer]:
    """The layers to cut, in the order in which the model registers them."""
    order = {name: index for index, name in enumerate(modules)}
    found = []
    for name in sorted(styles, key=lambda name: order.get(name, -1)):
        style, module, lora = styles[name], modules.get(name), None
        if style in (*UNCUT, Style.EXPERTS) or (module is None and style in BY_HEAD):
            continue
        if module is not None and style not in EMBEDDINGS and kinds.is_lora(module):
            lora, module = module, module.get_submodule("base_layer")
            _check_lora(name, lora)
        if module is None or not (kinds.is_embedding if style in EMBEDDINGS else kinds.is_linear)(module):
            wanted = "nn.Embedding without sparse, max_norm or scale_grad_by_freq"
            raise UsageError(
                f"The tensor-parallel plan cuts {name!r} as {style.value!r}, which needs a plain "
                f"{wanted if style in EMBEDDINGS else 'nn.Linear or Conv1D'} whose forward has not been replaced, "
                f"but it is a {'parameter' if module is None else type(module).__name__}. Leave it out of tp_plan."
            )
        found.append(Layer(name=name, module=module, style=style, lora=lora))
    return found


def _check_lora(name: str, lora: Any) -> None:
    adapters = [*lora.lora_A.values(), *lora.lora_B.values()]
    known = {p for layer in (lora.base_layer, *adapters) for p in layer.parameters()}
    if getattr(lora, "lora_variant", None) or set(lora.parameters()) - known or not all(map(kinds.is_linear, adapters)):
        raise UsageError(
            f"{name!r} has a variant of LoRA (such as DoRA) that tensor parallelism can't cut. Use plain LoRA, or tp=1."
        )


def group_layers(
    layers: list[Layer], modules: dict[str, nn.Module]
) -> tuple[dict[str, list[ColumnRowPair]], list[Layer]]:
    """The pairs of each region by its name, and the layers that stand alone with whole inputs and outputs."""
    members: dict[str, list[Layer]] = {}
    alone = []
    held = {(name, layer.style) for layer in layers for name in _homes(layer)}
    for layer in layers:
        partners = _PARTNERS.get(layer.style, ())
        home = next((name for name in _homes(layer) if any((name, style) in held for style in partners)), None)
        if home is not None:
            members.setdefault(home, []).append(layer)
        elif layer.style in (Style.GATHERED_COLUMN, Style.SPLITTING_ROW, *EMBEDDINGS):
            alone.append(layer)
        else:
            raise _unpaired(layer)
    return {name: _pairs(members[name]) for name in modules if name in members}, alone


_CUT_COLUMNS = (Style.COLUMN, Style.PACKED_COLUMN, Style.INTERLEAVED_COLUMN, Style.HEADWISE)
_PARTNERS: dict[Style, tuple[Style, ...]] = dict.fromkeys(_CUT_COLUMNS, (Style.ROW,)) | {
    Style.ROW: _CUT_COLUMNS,
    Style.GATHERED_COLUMN: (Style.SPLITTING_ROW,),
    Style.SPLITTING_ROW: (Style.GATHERED_COLUMN,),
}


def _homes(layer: Layer) -> list[str]:
    """Where its region may be. A layer with whole inputs and outputs pairs only within its own module."""
    above = ancestors(parent(layer.name))
    return above[:1] if layer.style in (Style.GATHERED_COLUMN, Style.SPLITTING_ROW) else above


def _unpaired(layer: Layer) -> UsageError:
    needs, instead = ("colwise", Style.SPLITTING_ROW) if layer.style in ROWS else ("rowwise", Style.GATHERED_COLUMN)
    return UsageError(
        f"The tensor-parallel plan cuts {layer.name!r} as {layer.style.value!r}, but no {needs!r} layer beside it "
        f"pairs with it. Add one to tp_plan, or use {instead.value!r} for a layer that stands alone."
    )


def _pairs(layers: list[Layer]) -> list[ColumnRowPair]:
    columns, rows = [x for x in layers if x.style in COLUMNS], [x for x in layers if x.style in ROWS]
    if not columns or not rows:
        raise _unpaired(layers[0])
    if len({row.style for row in rows}) > 1:
        raise UsageError(
            f"{parent(rows[0].name) or 'The model'} has both 'rowwise' and 'rowwise_split_input' layers. "
            "Give all of them one of the two styles in tp_plan."
        )
    if len(rows) == 1:
        return [ColumnRowPair(columns=columns, rows=rows)]
    pairs = [ColumnRowPair()]
    for layer in layers:
        if layer.style in COLUMNS and pairs[-1].rows:
            pairs.append(ColumnRowPair())
        (pairs[-1].columns if layer.style in COLUMNS else pairs[-1].rows).append(layer)
    for pair in pairs:
        if not pair.columns or not pair.rows:
            raise UsageError(
                f"Can't tell which layers pair with {[*pair.columns, *pair.rows][0].name!r}. In a module with "
                "several 'rowwise' layers, define each right after its 'colwise' layers."
            )
    return pairs


def block_name(region: str, modules: dict[str, nn.Module], styles: dict[str, Style]) -> str | None:
    """The nearest element of a list of modules. A list that the plan names goes before one that it doesn't."""
    listed = [n for n in ancestors(region) if n and isinstance(modules[parent(n)], _CONTAINERS)]
    named = [n for n in listed if styles.get(parent(n)) in (Style.SEQUENCE, Style.REPLICATED)]
    return next(iter(named[-1:] or listed), None)


def spread_to_copies(blocks: list[str], modules: dict[str, nn.Module], styles: dict[str, Style]) -> list[str]:
    """Give the plan of a stack's blocks to other instances of their class, such as MTP's. Returns their names."""
    models = {type(modules[name]): name for name in blocks if not type(modules[name]).__module__.startswith("torch.")}
    stacks = {parent(name) for name in blocks}
    copies = []
    for name, module in modules.items():
        source = models.get(type(module))
        if source is None or parent(name) in stacks or any(within(other, name) for other in styles):
            continue
        if any(styles.get(above) in UNCUT for above in ancestors(name)):
            continue
        inner = {other[len(source) + 1 :]: style for other, style in styles.items() if within(other, source)}
        present = {n for n, _ in module.named_modules()} | {n for n, _ in module.named_parameters()}
        if inner.keys() <= present:
            styles.update({join(name, other): style for other, style in inner.items()})
            copies.append(name)
    return copies


def link_blocks(names: list[str], modules: dict[str, nn.Module], styles: dict[str, Style]) -> dict[str, Block]:
    """Chain neighbouring blocks where it is known that each one's output is the next one's input."""
    blocks, children = {}, {parent(name): list[str]() for name in names}
    for name in filter(None, modules):
        children.get(parent(name), []).append(name)
    for name in names:
        stack, siblings = modules[parent(name)], children[parent(name)]
        chained = (
            type(stack).forward is nn.Sequential.forward
            or styles.get(parent(name)) is Style.SEQUENCE
            or is_pretrained(modules[parent(parent(name))])
        )
        index = siblings.index(name)
        blocks[name] = Block(
            name=name,
            module=modules[name],
            chained=chained,
            first=not chained or index == 0 or siblings[index - 1] not in names,
            last=not chained or index + 1 == len(siblings) or siblings[index + 1] not in names,
        )
    return blocks

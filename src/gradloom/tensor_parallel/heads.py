"""Shards the layers of each pair so that they fit together: by heads in attention, and by features elsewhere."""

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.model.attention import AttentionHeads, attributes_for, head_numbers
from gradloom.model.names import parent
from gradloom.model.patches import Patches
from gradloom.tensor_parallel.placements import SHARD_HEADS, can_shard_heads, head_slicing
from gradloom.tensor_parallel.structure import ColumnRowPair, Region, ShardedLayer
from gradloom.tensor_parallel.styles import Style


def shard_pairs(regions: list[Region], trusted: set[str], tp: int, rank: int) -> None:
    """Set each layer's slicing. `trusted` names the "colwise" layers that are known to hold only one projection."""
    pairs = [(region, pair) for region in regions if region.shards_activations for pair in region.pairs]
    for region, pair in pairs:
        _count_heads(region, pair)
        _check_widths(region, pair, trusted)
    attentions = [(region, pair) for region, pair in pairs if pair.heads]
    for region, pair in attentions:
        if not can_shard_heads(pair.heads, pair.kv_heads, tp):
            sizes = range(1, pair.heads + 1)
            able = [size for size in sizes if all(can_shard_heads(p.heads, p.kv_heads, size) for _, p in attentions)]
            raise UsageError(
                f"tp={tp} can't split the {pair.heads} attention heads and {pair.kv_heads} key-value heads of "
                f"{region.name or 'the model'}. Sizes that can: {', '.join(map(str, able))}."
            )
    for region in regions:
        for pair in region.pairs:
            for layer in (*pair.columns, *pair.rows):
                if pair.heads:
                    layer.shard = SHARD_HEADS
                if layer.is_column and region.shards_activations:
                    layer.slicing = _column_slicing(region, pair, layer, tp, rank)
                else:
                    layer.slicing = Slicing.even(layer.total, tp, rank, unit=pair.head_size or 1)


def _attention_module(region: Region, pair: ColumnRowPair) -> nn.Module:
    """Return the module that knows the heads: the region, or as in BERT, its child with the column layers."""
    if any(head_numbers(region.module)):
        return region.module
    return region.module.get_submodule(parent(pair.columns[0].name)[len(region.name) :].lstrip("."))


def _by_query_head(region: Region, column: ShardedLayer) -> bool:
    return column.style is Style.HEADWISE or region.is_latent


def _count_heads(region: Region, pair: ColumnRowPair) -> None:
    width = pair.rows[0].total
    size, count = head_numbers(_attention_module(region, pair))
    # Latent attention's queries and keys are wider than its values, so its own head size doesn't apply.
    if count and (not size or region.is_latent):
        size = 0 if width % count else width // count
    is_mlp_beside_attention = len(region.pairs) > 1 and count and count * size != width
    if size and width % size == 0 and not is_mlp_beside_attention:
        pair.head_size = size
        pair.heads = width // size
        grouped = [column for column in pair.columns if not _by_query_head(region, column)]
        pair.kv_heads = min((_kv_heads(pair, column) for column in grouped), default=pair.heads)


def _kv_heads(pair: ColumnRowPair, column: ShardedLayer) -> int:
    features = column.total
    if column.style is Style.PACKED_COLUMN:
        queries = pair.rows[0].total if len(pair.columns) == 1 else 0
        features = (column.total - queries) // 2
    elif features > 0 and features % (pair.heads * pair.head_size) == 0:
        return pair.heads
    if features <= 0 or features % pair.head_size or pair.heads % (features // pair.head_size):
        raise _misfit(column, pair)
    return features // pair.head_size


def _check_widths(region: Region, pair: ColumnRowPair, trusted: set[str]) -> None:
    width = pair.rows[0].total
    for row in pair.rows:
        if row.total != width:
            raise _misfit(row, pair)
    for column in pair.columns:
        if _by_query_head(region, column):
            if not pair.heads or column.total % pair.heads:
                raise _misfit(column, pair)
        elif column.style is Style.COLUMN and column.name not in trusted:
            fused_kv = pair.heads and len(region.pairs) == 1 and len(pair.columns) == 2 and column is pair.columns[1]
            if column.total > width or fused_kv:
                raise UsageError(
                    f"{column.name!r} has {column.total} outputs for the {width} inputs of {pair.rows[0].name!r}, so "
                    "it seems to hold several projections, which 'colwise' would mix up. In tp_plan, call it "
                    "'packed_colwise' if they lie end to end, or 'interleaved_colwise' if they alternate by head or "
                    "unit."
                )


def _misfit(layer: ShardedLayer, pair: ColumnRowPair) -> UsageError:
    heads = f" ({pair.heads} heads of {pair.head_size})" if pair.heads else ""
    return UsageError(
        f"Can't shard the {layer.total} features of {layer.name!r} as {layer.style.value!r} to fit the "
        f"{pair.rows[0].total} inputs{heads} of {pair.rows[0].name!r}. In tp_plan, use 'colwise_gather_output' and "
        "'rowwise_split_input' for these layers, or leave them out."
    )


def _column_slicing(region: Region, pair: ColumnRowPair, column: ShardedLayer, tp: int, rank: int) -> Slicing:
    width = pair.rows[0].total
    head_size = pair.head_size
    like_row = width, Slicing.even(width, tp, rank, unit=head_size or 1)
    if _by_query_head(region, column):
        return Slicing.even(column.total, tp, rank, unit=column.total // pair.heads)
    if column.style is Style.PACKED_COLUMN and head_size:
        kv_heads = _kv_heads(pair, column)
        kv = kv_heads * head_size, head_slicing(kv_heads, head_size, tp, rank)
        return Slicing.packed([like_row, kv, kv] if len(pair.columns) == 1 else [kv, kv])
    if column.total < width and head_size:
        return head_slicing(column.total // head_size, head_size, tp, rank)
    if column.total % width:
        raise _misfit(column, pair)
    if column.style is Style.PACKED_COLUMN:
        return Slicing.packed([like_row] * (column.total // width))
    return Slicing.even(column.total, tp, rank, unit=column.total // width * (head_size or 1))


def parameter_slicing(name: str, param: nn.Parameter, region: Region | None, tp: int, rank: int) -> Slicing:
    """Shard a parameter that has an entry, or a run of entries, for each query head, as attention sinks do."""
    heads = next((pair.heads for pair in region.pairs if pair.heads), 0) if region else 0
    if not heads or not param.ndim or len(param) % heads:
        problem = f"its shape is {tuple(param.shape)}, for {heads} heads" if heads else "it is in no sharded attention"
        raise UsageError(
            f"The tensor-parallel plan shards the parameter {name!r} by heads, but {problem}. Leave it out of tp_plan."
        )
    return Slicing.even(len(param), tp, rank, unit=len(param) // heads)


def set_local_heads(region: Region, tp: int, is_in_block: bool, patches: Patches) -> None:
    """Have an attention module take its shapes from this rank's numbers of heads."""
    pair = next((pair for pair in region.pairs if pair.heads), None)
    if pair is None:
        return
    module = _attention_module(region, pair)
    full = AttentionHeads(pair.heads, pair.kv_heads)
    local = AttentionHeads(pair.heads // tp, max(pair.kv_heads // tp, 1))
    in_config = is_in_block and pair.columns[0].style is Style.PACKED_COLUMN
    for name, value in attributes_for(module, full, local, pair.head_size, in_config).items():
        patches.set(module, name, value)

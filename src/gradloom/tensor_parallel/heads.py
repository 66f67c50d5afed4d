"""Cuts the layers of each pair so that they fit together: by whole heads in attention, by features elsewhere."""

import re
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.tensor_parallel import cuts
from gradloom.tensor_parallel.structure import ColumnRowPair, Layer, Region, parent
from gradloom.tensor_parallel.styles import Style

_HEAD_SIZE = re.compile(r"(attention_)?head_(dim|size)|(d|dim)_head|d_k|key_value_proj_dim")
_HEADS = re.compile(r"((n|num)_?)?((attention|attn|q|query|local)_)?heads?|nh")
_KV_HEADS = re.compile(r"((n|num)_?)?(local_)?((kv|key_value)_heads?|heads?_kv)")
_GROUPS = re.compile(r"num_(key_value|kv)_groups|num_queries_per_kv|n_rep")
_WIDTH = re.compile(r"split_size|all_head_size|inner_dim")


def _numbers(module: nn.Module, pattern: re.Pattern[str]) -> dict[str, int]:
    return {k: v for k, v in vars(module).items() if type(v) is int and v > 0 and pattern.fullmatch(k)}


def head_numbers(module: nn.Module) -> tuple[int, int]:
    """The size and the number of its heads, as far as its attributes tell. Otherwise 0."""
    size, count = (next(iter(_numbers(module, pattern).values()), 0) for pattern in (_HEAD_SIZE, _HEADS))
    return size, count


def _attention(region: Region, pair: ColumnRowPair) -> nn.Module:
    """The module that knows the heads: the region, or as in BERT, a part of it that holds the column layers."""
    if any(head_numbers(region.module)):
        return region.module
    return region.module.get_submodule(parent(pair.columns[0].name)[len(region.name) :].lstrip("."))


def _by_query_head(region: Region, column: Layer) -> bool:
    return column.style is Style.HEADWISE or region.latent


def parameter_cut(name: str, param: nn.Parameter, region: Region | None, tp: int, rank: int) -> Slicing:
    """For a parameter with an entry, or a run of entries, for each query head, as attention sinks have."""
    heads = next((pair.heads for pair in region.pairs if pair.heads), 0) if region else 0
    if not heads or not param.ndim or len(param) % heads:
        raise UsageError(
            f"The tensor-parallel plan cuts the parameter {name!r} by heads, but "
            + (f"its shape is {tuple(param.shape)}, for {heads} heads" if heads else "no attention around it is cut")
            + ". Leave it out of tp_plan."
        )
    return cuts.even_cut(len(param), tp, rank, unit=len(param) // heads)


def measure(region: Region, pair: ColumnRowPair, trusted: set[str]) -> None:
    """Find the pair's heads, and refuse layers whose widths don't fit their style.

    `trusted` names the layers that the model's own plan calls "colwise", so that contiguous runs are known to work.
    """
    if region.gathered:
        return
    width, module = pair.rows[0].total, _attention(region, pair)
    size, count = head_numbers(module)
    size = 0 if region.latent and count else size  # Its queries and keys are wider than its values.
    size = size or (width // count if count and width % count == 0 else 0)
    if size and width % size == 0 and not (len(region.pairs) > 1 and count and count * size != width):
        pair.head_size, pair.heads = size, width // size
        grouped = [column for column in pair.columns if not _by_query_head(region, column)]
        pair.kv_heads = min((_kv_heads(pair, column) for column in grouped), default=pair.heads)
    for column in pair.columns:
        if _by_query_head(region, column) and (not pair.heads or column.total % pair.heads):
            raise _misfit(column, pair)
    for row in pair.rows:
        if row.total != width:
            raise _misfit(row, pair)
    for column in pair.columns:
        if column.style is not Style.COLUMN or column.name in trusted or region.latent:
            continue
        fused_kv = pair.heads and len(region.pairs) == 1 and len(pair.columns) == 2 and column is pair.columns[1]
        if column.total > width or fused_kv:
            raise UsageError(
                f"{column.name!r} has {column.total} outputs for the {width} inputs of {pair.rows[0].name!r}, so it "
                "seems to hold several projections, which 'colwise' would mix up. In tp_plan, call it "
                "'packed_colwise' if they lie end to end, or 'interleaved_colwise' if they alternate by head or unit."
            )


def _kv_heads(pair: ColumnRowPair, column: Layer) -> int:
    if column.style is not Style.PACKED_COLUMN:
        features = column.total
    else:
        features = (column.total - (pair.rows[0].total if len(pair.columns) == 1 else 0)) // 2
    if features > 0 and features % (pair.heads * pair.head_size) == 0 and column.style is not Style.PACKED_COLUMN:
        return pair.heads
    if features <= 0 or features % pair.head_size or pair.heads % (features // pair.head_size):
        raise _misfit(column, pair)
    return features // pair.head_size


def _misfit(layer: Layer, pair: ColumnRowPair) -> UsageError:
    heads = f" ({pair.heads} heads of {pair.head_size})" if pair.heads else ""
    return UsageError(
        f"Can't cut the {layer.total} features of {layer.name!r} as {layer.style.value!r} to fit the "
        f"{pair.rows[0].total} inputs{heads} of {pair.rows[0].name!r}. In tp_plan, use 'colwise_gather_output' and "
        "'rowwise_split_input' for these layers, or leave them out."
    )


def check_sizes(regions: list[Region], tp: int) -> None:
    attention = [(region, pair) for region in regions for pair in region.pairs if pair.heads]
    for region, pair in attention:
        if not cuts.splits_heads(pair.heads, pair.kv_heads, tp):
            able = [
                str(size)
                for size in range(1, pair.heads + 1)
                if all(cuts.splits_heads(other.heads, other.kv_heads, size) for _, other in attention)
            ]
            raise UsageError(
                f"tp={tp} can't split the {pair.heads} attention heads and {pair.kv_heads} key-value heads of "
                f"{region.name or 'the model'}. Sizes that can: {', '.join(able)}."
            )


def cut_stage(region: Region, pair: ColumnRowPair, tp: int, rank: int) -> None:
    if region.gathered:
        for layer in (*pair.columns, *pair.rows):
            layer.cut = cuts.even_cut(layer.total, tp, rank)
        return
    width, size = pair.rows[0].total, pair.head_size
    whole = cuts.even_cut(width, tp, rank, unit=size or 1)
    for row in pair.rows:
        row.cut = whole
    for column in pair.columns:
        if _by_query_head(region, column):
            column.cut = cuts.even_cut(column.total, tp, rank, unit=column.total // pair.heads)
        elif column.style is Style.PACKED_COLUMN and size:
            kv_heads = _kv_heads(pair, column)
            kv = (kv_heads * size, cuts.head_cut(kv_heads, size, tp, rank))
            column.cut = cuts.packed_cut([(width, whole), kv, kv] if len(pair.columns) == 1 else [kv, kv])
        elif column.total < width and size:
            column.cut = cuts.head_cut(column.total // size, size, tp, rank)
        elif column.total % width:
            raise _misfit(column, pair)
        elif column.style is Style.PACKED_COLUMN:
            column.cut = cuts.packed_cut([(width, whole)] * (column.total // width))
        else:
            column.cut = cuts.even_cut(column.total, tp, rank, unit=column.total // width * (size or 1))


class LocalConfig:
    """The model's config as one attention module sees it: with this rank's head counts, and otherwise live."""

    def __init__(self, config: Any, heads: int, kv_heads: int) -> None:
        self.whole_config, self.num_attention_heads, self.num_key_value_heads = config, heads, kv_heads

    def __getattr__(self, name: str) -> Any:
        if name == "whole_config":
            raise AttributeError(name)
        return getattr(self.whole_config, name)


def local_attributes(region: Region, tp: int) -> list[tuple[nn.Module, str, Any]]:
    """New values for the attributes from which an attention module takes its shapes."""
    pair = next((pair for pair in region.pairs if pair.heads), None)
    if pair is None:
        return []
    module, width = _attention(region, pair), pair.heads * pair.head_size
    heads, kv_heads = pair.heads // tp, max(pair.kv_heads // tp, 1)
    found: dict[str, Any] = {}
    for pattern, whole, local in (
        (_HEADS, pair.heads, heads),
        (_KV_HEADS, pair.kv_heads, kv_heads),
        (_GROUPS, pair.heads // pair.kv_heads, heads // kv_heads),
        (_WIDTH, width, width // tp),
    ):
        found |= {name: local for name, value in _numbers(module, pattern).items() if value == whole}
    config = vars(module).get("config")
    if region.closed and pair.columns[0].style is Style.PACKED_COLUMN and hasattr(config, "num_key_value_heads"):
        found["config"] = LocalConfig(config, heads, kv_heads)
    return [(module, name, value) for name, value in found.items()]

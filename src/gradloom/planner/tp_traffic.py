"""What a tensor-parallel plan's blocks send between ranks, read from its placements."""

from gradloom.model.names import ancestors, within
from gradloom.tensor_parallel.collectives import collective
from gradloom.tensor_parallel.placements import PARTIAL, PARTIAL_GRAD, SHARD_TOKENS, Placement
from gradloom.tensor_parallel.structure import Region, TpPlan

_VOLUMES = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}


def block_traffic(plan: TpPlan) -> tuple[list[int], list[int]]:
    """Return, for forward and for backward, the features of a token that each collective in the blocks moves.

    An all-reduce counts twice. The routing weights are too few to count.
    """
    moves: list[tuple[Placement, Placement, int]] = []
    widths = {layer.name: layer.width for region in plan.regions for layer in region.layers() if not layer.is_column}
    widths |= {experts.name: experts.weights.hidden for experts in plan.experts}
    layers = [layer for layer in plan.standalone if any(within(layer.name, block.name) for block in plan.blocks)]
    column_inputs: list[tuple[Placement, int]] = [(layer.input, layer.width) for layer in layers if layer.is_column]
    for region in plan.regions:
        layers += region.layers()
        if not region.gathers_for_columns and not region.is_router:
            hidden = _hidden_size(region, widths)
            moves += [(region.input, region.inner_input, hidden), (region.inner_output, region.output, hidden)]
        source = region.input if region.gathers_for_columns else region.inner_input
        column_inputs += [(source, width) for pair in region.pairs for width in {x.width for x in pair.columns}]
    moves += [(source, PARTIAL_GRAD, width) for source, width in column_inputs]
    for layer in layers:
        if layer.is_column:
            moves.append((layer.shard, layer.output, layer.total))
        else:
            moves += [(layer.input, layer.shard, layer.total), (PARTIAL, layer.output, layer.width)]
    for experts in plan.experts:
        width = experts.weights.hidden if experts.weights.routed else experts.weights.hidden * experts.weights.count
        moves += [(experts.input, experts.inner_input, width), (experts.inner_output, experts.output, width)]
    forward = [width * _VOLUMES.get(collective(src, dst), 0) for src, dst, width in moves]
    backward = [width * _VOLUMES.get(collective(dst.grad, src.grad), 0) for src, dst, width in moves]
    # A column layer saves only its token shard, which it gathers again for the weights' gradients.
    backward += [width for source, width in column_inputs if source == SHARD_TOKENS]
    return [volume for volume in forward if volume], [volume for volume in backward if volume]


def _hidden_size(region: Region, widths: dict[str, int]) -> int:
    """Return the output width of the nearest row layer or experts. A vision tower's differs from the decoder's."""
    nearest = (width for above in ancestors(region.name) for name, width in widths.items() if within(name, above))
    return next(nearest, 0)

"""What a plan's blocks send between ranks, for the planner."""

from gradloom.model.names import within
from gradloom.tensor_parallel.resolved import Plan
from gradloom.tensor_parallel.structure import Block
from gradloom.tensor_parallel.styles import COLUMNS, Style


def transfers(plan: Plan) -> tuple[list[int], list[int]]:
    """In forward and in backward: the features of a token that each collective in the blocks gathers or scatters.

    An all-reduce counts as both. The routing weights are too few to count.
    """
    forward: list[int] = []
    backward: list[int] = []
    for region in plan.regions:
        split, gathers = plan.splits_sequence(region), plan.gathers_sequence(region)
        for pair in region.pairs if not region.in_mixture else ():
            inputs, outputs = {column.other for column in pair.columns}, [row.other for row in pair.rows]
            if region.latent:
                inputs = {outputs[0]}
            forward += [*inputs, *outputs] if split else [2 * width for width in outputs]
            # Unless it is latent, a split input is gathered again for the weights' gradients.
            again = () if region.latent else inputs
            backward += [*inputs, *again, *outputs] if split else [2 * width for width in inputs]
            forward += [x.total for x in pair.columns if x.style is Style.GATHERED_COLUMN]
            backward += [x.total for x in pair.rows if x.style is Style.SPLITTING_ROW]
        width = _width_of(plan, region.block)
        if region.own_tokens and gathers:
            forward.append(width)
        elif region.whole:
            both = [width] * (1 + region.mixture) if gathers else [2 * width] * region.mixture
            forward, backward = forward + both, backward + both
    alone = [x.hidden * (1 if x.spread else 2 if x.routed else 2 * x.count) for x in plan.experts if not x.summed_later]
    inside = [x for x in plan.alone if any(within(x.name, block.name) for block in plan.blocks)]
    columns, rows = [x for x in inside if x.style in COLUMNS], [x for x in inside if x.style not in COLUMNS]
    forward += [*alone, *(x.total for x in columns), *(2 * x.other for x in rows)]
    return forward, [*backward, *alone, *(2 * x.other for x in columns), *(x.total for x in rows)]


def _width_of(plan: Plan, block: Block | None) -> int:
    """That of its hidden state."""
    widths = [row.other for r in plan.regions if r.block is block for pair in r.pairs for row in pair.rows]
    return next(iter(widths or [x.hidden for x in plan.experts]), 0)

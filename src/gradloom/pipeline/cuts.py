"""Where to cut the blocks, so that all stages have as much work. Pure arithmetic."""

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise

from gradloom.pipeline.schedules import Schedule


def balanced_cuts(costs: Sequence[float], schedule: Schedule) -> list[int]:
    """The first block of each chunk but the first. The costs of the first and last block include what is beyond them.

    From even numbers of blocks, one block at a time passes along a run of chunks for as long as that helps.
    """
    sums, count = list(accumulate(costs, initial=0.0)), schedule.chunks

    def unevenness(edges: list[int]) -> tuple[float, ...]:
        chunks = [sums[end] - sums[start] for start, end in pairwise(edges)]
        stages = [0.0] * schedule.stages
        for chunk, cost in enumerate(chunks):
            stages[schedule.stage_of(chunk)] += cost
        return max(stages), sum(cost**2 for cost in stages), sum(cost**2 for cost in chunks)

    edges = [len(costs) * chunk // count for chunk in range(count + 1)]
    while True:
        moves = (
            [edge + step * (first <= at < stop) for at, edge in enumerate(edges)]
            for first, stop in combinations(range(1, count + 1), 2)
            for step in (-1, 1)
        )
        best = min((edges, *(move for move in moves if all(a < b for a, b in pairwise(move)))), key=unevenness)
        if best is edges:
            return edges[1:-1]
        edges = best

"""The mark `tiers`, which says which cases of a parametrized test run in which tier.

    @pytest.mark.tiers(quick="zero3")                # This case is quick, and all others are thorough.
    @pytest.mark.tiers(thorough=["tp", "pp"])        # These two are thorough, and all others are slow.
    @pytest.mark.tiers(quick=1, thorough=8, slow=40) # All others are exhaustive.

A tier gets either the cases with the given ids, or a number of cases. Cases that are left go to the tier after the last
one named. A number takes, again and again, the first case whose arguments' values have been used least. That walks the
matrix's diagonal, so as many cases as the longest argument has values use every value once.

A case that has a tier's mark of its own keeps it. A number counts the cases that need a GPU apart from the others.
"""

from collections import Counter
from itertools import combinations

import pytest

TIERS = ("quick", "thorough", "slow", "exhaustive")


def assign_tiers(cases, choices):
    """Marks all the cases of one test. `choices` are the arguments of its mark."""
    test = cases[0].nodeid.partition("[")[0]
    if not choices or not choices.keys() <= set(TIERS[:-1]):
        raise pytest.UsageError(f"{test}: `tiers` takes quick=, thorough= and slow=, but got {choices}.")
    left = [case for case in cases if not any(map(case.get_closest_marker, TIERS))]
    chosen = []
    last = max(map(TIERS.index, choices))
    for tier in TIERS[: last + 1]:
        choice = choices.get(tier, 0)
        if isinstance(choice, int):
            new = [case for on_gpu in (False, True) for case in _diagonal(_for_device(left, on_gpu), choice, chosen)]
        else:
            new = _named(test, left, [choice] if isinstance(choice, str) else choice)
        _mark(new, tier)
        chosen += new
        left = [case for case in left if case not in new]
    _mark(left, TIERS[last + 1])


def _mark(cases, tier):
    if tier != "quick":
        for case in cases:
            case.add_marker(tier)


def _for_device(cases, on_gpu):
    return [case for case in cases if bool(case.get_closest_marker("gpu")) == on_gpu]


def _named(test, cases, ids):
    by_id = {case.callspec.id: case for case in cases}
    if unknown := [name for name in ids if name not in by_id]:
        raise pytest.UsageError(f"{test}: `tiers` names {unknown}, but the cases without a tier are {list(by_id)}.")
    return [by_id[name] for name in ids]


def _diagonal(cases, count, earlier):
    """Takes `count` times the first case whose values, and then whose pairs of values, have been used least."""
    values = {case: [(name, id(value)) for name, value in case.callspec.params.items()] for case in [*earlier, *cases]}
    pairs = {case: list(combinations(values[case], 2)) for case in values}
    uses = Counter(key for case in earlier for key in values[case] + pairs[case])

    def times_used(case):
        return sum(uses[value] for value in values[case]), sum(uses[pair] for pair in pairs[case])

    left = list(cases)
    taken = []
    while left and len(taken) < count:
        case = min(left, key=times_used)
        left.remove(case)
        taken.append(case)
        uses.update(values[case] + pairs[case])
    return taken

"""Which units to gather ahead, and which to let go. Pure arithmetic. A use that wasn't predicted gathers on demand."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

_NEGLIGIBLE = 1000

Use = tuple[int, bool]
"""A unit's index, and whether backward uses it. Recomputation counts as backward."""


class PrefetchOrder:
    """Expects each micro-batch to use units in the same order as the one before.

    Its answers depend only on the sequence of uses, so ranks that run alike gather alike. In its methods, `whole` has
    the units that are gathered, and says of each whether a call is using it.
    """

    def __init__(
        self, sizes: Sequence[int], first_guess: Sequence[int], depth_bytes: float, keep: bool = False
    ) -> None:
        self._sizes, self._depth, self._keep, self._continues = sizes, depth_bytes, keep, False
        self._trace: list[Use] = [(i, False) for i in first_guess] + [(i, True) for i in reversed(first_guess)]
        self._seen: list[Use] = []
        self._at = -1
        self._found = False

    def begin_pass(self, last: bool) -> None:
        self._continues = not last

    def need(self, unit: int, backward: bool, training: bool, whole: Mapping[int, bool]) -> tuple[list[int], list[int]]:
        """The units to release, and then those to gather."""
        self.visit(unit, backward, training or backward)
        wanted = dict.fromkeys([unit, *self.upcoming()])
        if not (missing := [other for other in wanted if other not in whole]):
            return [], []
        later = (other for other, _ in self._rest()) if self._keep else ()
        kept = {*wanted, *later, *self._first_units()}
        return [other for other, in_use in whole.items() if not in_use and other not in kept], missing

    def visit(self, unit: int, backward: bool, training: bool) -> None:
        use = (unit, backward)
        # The cap is for a model that runs forward for ever, such as a frozen teacher.
        if training and self._seen[-1:] != [use] and len(self._seen) < 64 * len(self._sizes):
            self._seen.append(use)
        for start in (max(self._at, 0), 0):
            try:
                self._at, self._found = self._trace.index(use, start), True
                return
            except ValueError:
                self._found = False

    def upcoming(self) -> list[int]:
        """The next unit in this direction, and those after it that fit in the depth. If another micro-batch
        continues the step, backward's last unit is followed by forward's first."""
        chosen: list[int] = []
        total = 0
        for unit in self.this_direction():
            if unit not in chosen:
                total += self._sizes[unit]
                if chosen and total > self._depth:
                    break
                chosen.append(unit)
        return chosen or self._first_units()[:1]

    def this_direction(self) -> Iterator[int]:
        """The units that the rest of this forward, or of this backward, is expected to use."""
        return (unit for unit, _ in takewhile(lambda use: use[1] == self._trace[self._at][1], self._rest()))

    def _first_units(self) -> list[int]:
        """Those that a next micro-batch needs while this one's reductions still fill the link: two blocks, and the root
        before them, which has a slot of its own. A block's norms, where they are a unit, don't count."""
        first = [unit for unit, _ in self._trace[: 6 * self._continues]]
        least = max((self._sizes[unit] for unit in first), default=0) / _NEGLIGIBLE
        large = [at for at, unit in enumerate(first) if self._sizes[unit] >= least][:3]
        large = large if len({self._sizes[first[at]] for at in large[:2]}) > 1 else large[:2]
        return first[: large[-1] + 1] if large else []

    def _rest(self) -> Iterator[Use]:
        return (self._trace[i] for i in range(self._at + 1, len(self._trace) if self._found else 0))

    def end_pass(self, whole: Mapping[int, bool]) -> list[int]:
        """A micro-batch has ended. Returns the units to release."""
        self._trace = self._seen or self._trace
        self._seen, self._at, self._found = [], -1, False
        kept, self._continues = self._first_units(), False
        return [unit for unit, in_use in whole.items() if not in_use and unit not in kept]

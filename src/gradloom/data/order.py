"""Which sample comes when. Pure integer arithmetic, so every rank agrees, at any step, and nothing is stored."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from math import lcm

_MASK = (1 << 64) - 1
_ROUNDS = 8


def shuffle_key(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def permute(index: int, size: int, key: int) -> int:
    """Where a random permutation of range(size), chosen by `key`, sends `index`.

    A Feistel network permutes the next power of four. Applying it until the result is in range permutes the range.
    """
    if not 0 <= index < size:
        raise IndexError(f"{index} is not in range({size})")
    bits = max(3, ((size - 1).bit_length() + 1) // 2)
    half = (1 << bits) - 1
    while True:
        left = index >> bits
        right = index & half
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mix(key + (right * _ROUNDS + turn) * 0x9E3779B97F4A7C15) & half)
        index = left << bits | right
        if index < size:
            return index


def _mix(value: int) -> int:
    """SplitMix64's finaliser."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


class Blend:
    """Interleaves sources evenly: after any number of samples, each is within a few of its exact share."""

    def __init__(self, weights: Sequence[Fraction]) -> None:
        scale = lcm(*(weight.denominator for weight in weights))
        self._sums = [0, *accumulate(int(weight * scale) for weight in weights)]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of sample `index`, and how many samples that source gave before it.

        The sources are halved again and again. Of the first n samples of a group, its first half gets n times its
        share, rounded. So a sample belongs to the first half exactly if it makes that count go up.
        """
        low = 0
        high = len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            share = self._sums[middle] - self._sums[low]
            total = self._sums[high] - self._sums[low]
            before, after = ((count * share + total // 2) // total for count in (index, index + 1))
            if after > before:
                index = before
                high = middle
            else:
                index -= before
                low = middle
        return low, index

"""Finding a factor that most gradients share, though it is within the tolerance of each.

Rounding noise is nearly orthogonal to a gradient, so it hardly changes the factor that fits one tensor to another. On
SmolLM2-135M, bf16's wgrads are 5% from fp32's, and the median of their factors is within 0.5% of 1.
"""

from collections.abc import Iterator, Sequence
from statistics import median

from gradloom.audit.compare.measure import Distance, Tolerance
from gradloom.audit.dump.gradients import Saved

_FEWEST_TENSORS = 3
_FEWEST_ELEMENTS = 16
_SHARE_OF_TOLERANCE = 0.15
"""The least factor that counts: 1.5% in bf16."""


def scaled_together(
    measured: Sequence[tuple[Saved, Distance]], tolerance: Tolerance, allowed: float
) -> dict[str, float]:
    """The gradients that have a common factor other than 1, each with that factor. Each kind is judged by itself.

    `allowed` is how far from 1 rounding is known to take that factor.
    """
    scaled: dict[str, float] = {}
    for pairs in _by_kind(measured):
        factor = median(found.factor for found in pairs.values())
        spread = median(abs(found.factor - factor) for found in pairs.values())
        noise = median(found.residual / found.b.norm for found in pairs.values())
        if abs(factor - 1) > max(allowed, _SHARE_OF_TOLERANCE * tolerance.relative, 2 * spread, noise / 3):
            scaled |= {name: factor for name, each in pairs.items() if abs(each.factor - factor) < abs(each.factor - 1)}
    return scaled


def factor_error(measured: Sequence[tuple[Saved, Distance]]) -> float:
    """How far the gradients' factors typically are from 1."""
    return max((median(abs(found.factor - 1) for found in pairs.values()) for pairs in _by_kind(measured)), default=0.0)


def _by_kind(measured: Sequence[tuple[Saved, Distance]]) -> Iterator[dict[str, Distance]]:
    for kind in ("wgrad", "dgrad"):
        pairs = {saved.name: found for saved, found in measured if saved.kind == kind and _has_a_factor(found)}
        if len(pairs) >= _FEWEST_TENSORS:
            yield pairs


def _has_a_factor(found: Distance) -> bool:
    """A gradient that is mathematically zero holds only noise, to which any factor fits as badly."""
    return found.finite and found.numel >= _FEWEST_ELEMENTS and found.residual < 0.5 * found.b.norm

"""Finding a factor that most gradients share, though it is within the tolerance of each.

Rounding noise is nearly orthogonal to a gradient, so it hardly changes the factor that fits one tensor to another. On
SmolLM2-135M, bf16's wgrads are 5% from fp32's, and the median of their factors is within 0.5% of 1.
"""

from collections.abc import Iterator, Sequence
from statistics import median

from gradloom.audit.compare.measure import Distance
from gradloom.audit.dump.gradients import Saved
from gradloom.core.comparison import Tolerance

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
        factor = median(gap.factor for gap in pairs.values())
        spread = median(abs(gap.factor - factor) for gap in pairs.values())
        noise = median(gap.residual / gap.b.norm for gap in pairs.values())
        if abs(factor - 1) > max(allowed, _SHARE_OF_TOLERANCE * tolerance.relative, 2 * spread, noise / 3):
            scaled |= {name: factor for name, gap in pairs.items() if abs(gap.factor - factor) < abs(gap.factor - 1)}
    return scaled


def factor_error(measured: Sequence[tuple[Saved, Distance]]) -> float:
    """How far the gradients' factors typically are from 1."""
    return max((median(abs(gap.factor - 1) for gap in pairs.values()) for pairs in _by_kind(measured)), default=0.0)


def _by_kind(measured: Sequence[tuple[Saved, Distance]]) -> Iterator[dict[str, Distance]]:
    for kind in ("wgrad", "dgrad"):
        pairs = {saved.name: gap for saved, gap in measured if saved.kind == kind and _has_a_factor(gap)}
        if len(pairs) >= _FEWEST_TENSORS:
            yield pairs


def _has_a_factor(gap: Distance) -> bool:
    """A gradient that is mathematically zero holds only noise, to which any factor fits as badly."""
    return gap.finite and gap.numel >= _FEWEST_ELEMENTS and gap.residual < 0.5 * gap.b.norm

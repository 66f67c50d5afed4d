"""The distance between two saved tensors, and how much of it rounding explains.

A factor that most gradients share is found too, though it may be within the tolerance of each. Rounding noise is nearly
orthogonal to a gradient, so it hardly changes the factor that fits one tensor to another. On SmolLM2-135M, bf16's
wgrads are 5% from fp32's, and the median of their factors is within 0.5% of 1.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import median

import torch
from torch import Tensor

from gradloom.audit.dump.gradients import Saved
from gradloom.audit.dump.names import BY_SAMPLE, module_of
from gradloom.audit.dump.statistics import Statistics, chunks, finite_part, summarise
from gradloom.core.boxes import Box
from gradloom.core.comparison import DUMPS, Tolerance

_THREADS = 2
TOO_WIDE = 1 / 3
"""A relative tolerance under which a tensor could be half as large again, and pass."""
ROUNDED_ONCE = DUMPS["float16"]
"""For wgrads that were computed in fp32 and sent in 16 bits."""
_FEWEST_TENSORS = 3
_FEWEST_ELEMENTS = 16
_SHARE_OF_TOLERANCE = 0.15
"""The least factor that counts: 1.5% in bf16."""


def tolerance_for(precision: str, parameters: int, relative: float | None) -> Tolerance:
    """Long sums and deep stacks magnify rounding: correct fp32 runs of a 135M-parameter model differ by 6e-4.

    `relative` is the user's own tolerance. If it is narrower than the usual one, the other terms shrink with it.
    """
    usual = DUMPS[precision]
    if precision in ("float64", "float32"):
        growth = min(max(math.sqrt(parameters / 300_000), 1.0), 20.0)
        usual = replace(usual, relative=usual.relative * growth)
    if relative is None:
        return usual
    ratio = min(1.0, relative / usual.relative)
    return Tolerance(relative, usual.floor * ratio, zero=usual.zero * ratio)


@dataclass(frozen=True, kw_only=True)
class Distance:
    """How B relates to A, over their finite elements."""

    a: Statistics
    b: Statistics
    numel: int
    error: float
    """‖B - A‖"""
    factor: float
    """The f that minimises ‖B - f A‖."""
    residual: float
    """The least value of ‖B - f A‖."""

    @property
    def norm(self) -> float:
        return max(self.a.norm, self.b.norm)

    @property
    def finite(self) -> bool:
        return not (self.a.nonfinite or self.b.nonfinite)

    def is_multiple(self, tolerance: Tolerance) -> bool:
        """Whether B is a constant times A, and that explains most of the error."""
        noise = max(tolerance.relative, 1e-6) * self.b.norm
        return min(self.a.norm, self.b.norm) > 0 and self.residual <= min(noise, 0.3 * self.error)

    def allowed(self, tolerance: Tolerance, typical: float) -> float:
        """The largest `error` that rounding explains. `typical` comes from `typical_norms`."""
        # Rounding noise is never a multiple of other noise, so even a tiny gradient's factor can be told.
        if self.is_multiple(tolerance) and min(self.a.nonzeros, self.b.nonzeros) >= 8:
            return tolerance.allowed(self.norm)
        if self.norm <= tolerance.zero * typical:
            tolerance = replace(tolerance, floor=2 * tolerance.zero)
        return tolerance.allowed(self.norm, typical)

    def could_hide_a_fault(self, allowed: float, tolerance: Tolerance, typical: float) -> bool:
        """Whether `allowed` is too wide. It never is where the reference is as good as zero beside the others."""
        is_zero = self.a.norm <= DUMPS["float32"].zero * typical
        return not is_zero and allowed >= TOO_WIDE * self.norm + 2 * tolerance.zero * typical


def tensor_distance(a: Tensor, b: Tensor) -> Distance:
    aa, bb, *_ = products = _products(a, b)
    if not math.isfinite(aa + bb):
        products = _products(finite_part(a), finite_part(b))
    return _distance(summarise(a, aa), summarise(b, bb), a.numel(), *products)


def _products(a: Tensor, b: Tensor) -> tuple[float, float, float, float]:
    """a·a, b·b, a·b, and the square of their difference."""
    aa = bb = ab = dd = 0.0
    for x, y in zip(chunks(a), chunks(b), strict=True):
        aa += x.dot(x).item()
        bb += y.dot(y).item()
        ab += x.dot(y).item()
        dd += y.sub_(x).dot(y).item()
    return aa, bb, ab, dd


def _distance(
    stats_a: Statistics, stats_b: Statistics, numel: int, aa: float, bb: float, ab: float, dd: float
) -> Distance:
    factor = ab / aa if aa else 0.0
    error = max(math.sqrt(dd), abs(stats_a.norm - stats_b.norm))
    residual = math.sqrt(max(0.0, bb - factor * ab))
    return Distance(a=stats_a, b=stats_b, numel=numel, error=error, factor=factor, residual=residual)


def distance(a: Saved, b: Saved) -> Distance:
    if a.read and b.read:
        return tensor_distance(*aligned(a, b))
    stats = a.statistics(with_sketch=True), b.statistics(with_sketch=True)
    x, y = (torch.tensor(side.sketch, dtype=torch.float64, device="cpu") / len(side.sketch) ** 0.5 for side in stats)
    return _distance(*stats, math.prod(a.shape), *_products(x, y))


def measure_all(pairs: Iterable[tuple[Saved, Saved]]) -> dict[str, Distance]:
    """The distance, by name, of each pair that is comparable. Pairs that read the same bytes are measured once."""
    keys = {x.name: ((x.read or x.name, y.read or y.name), x, y) for x, y in pairs if comparable(x, y)}
    distinct = {key: (x, y) for key, x, y in keys.values()}
    # Each thread holds two tensors, which may be as large as an embedding.
    with ThreadPoolExecutor(_THREADS) as pool:
        measured = dict(zip(distinct, pool.map(lambda pair: distance(*pair), distinct.values()), strict=True))
    return {name: measured[key] for name, (key, _, _) in keys.items()}


def per_microbatch(a: Saved, b: Saved) -> bool:
    """Whether two activations have a fixed size per micro-batch, not per sample, as a table of positions does."""
    rows_a = a.shape[a.batch_dim]
    rows_b = b.shape[b.batch_dim]
    return rows_a != rows_b and rows_a * b.microbatches == rows_b * a.microbatches


def comparable(a: Saved, b: Saved) -> bool:
    """Activations may differ in their padding, and in how many micro-batches one without samples was seen."""
    if a.shape == b.shape or a.kind not in BY_SAMPLE:
        return a.shape == b.shape
    if len(a.shape) != len(b.shape) or a.batch_dim != b.batch_dim or (len(a.shape) > 1 and a.shape[-1] != b.shape[-1]):
        return False
    return a.shape[a.batch_dim] == b.shape[a.batch_dim] or bool(per_microbatch(a, b) and a.read and b.read)


def aligned(a: Saved, b: Saved) -> tuple[Tensor, Tensor]:
    """Read two comparable tensors, in one shape."""
    assert a.read is not None and b.read is not None
    x = a.read()
    y = b.read()
    if x.shape != y.shape and per_microbatch(a, b):
        fold = torch.sum if a.kind == "dgrad" else torch.mean
        x, y = (fold(t.unflatten(a.batch_dim, (saved.microbatches, -1)), a.batch_dim) for t, saved in ((x, a), (y, b)))
    shape = tuple(map(max, x.shape, y.shape))
    return _padded(x, shape), _padded(y, shape)


def _padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    padded = tensor.new_zeros(shape)
    padded[Box.full(tensor.shape).slices] = tensor
    return padded


def typical_norms(measured: Sequence[tuple[Saved, Distance]]) -> dict[str, float]:
    """The norm that each tensor would have with elements like the step's, or like its module's where those are larger.

    A gradient that is mathematically zero holds the rounding errors of terms of about that size. The smaller side of
    each pair counts, so that one tensor that has blown up hides no other.
    """
    squares: dict[object, float] = defaultdict(float)
    counts: dict[object, int] = defaultdict(int)

    def groups(saved: Saved) -> tuple[object, ...]:
        return saved.kind, (saved.kind, module_of(saved.name))

    for saved, gap in measured:
        for group in groups(saved):
            squares[group] += min(gap.a.norm, gap.b.norm) ** 2
            counts[group] += gap.numel
    return {
        saved.name: math.sqrt(gap.numel * max(squares[group] / max(1, counts[group]) for group in groups(saved)))
        for saved, gap in measured
    }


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

"""Naming the likely cause of a difference: from the shape of one tensor's error, and from which tensors differ."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradloom.audit.compare.findings import Cause, TensorDiff
from gradloom.audit.compare.measure import Distance, aligned, tensor_distance
from gradloom.audit.dump.gradients import Saved
from gradloom.audit.dump.names import BY_SAMPLE, GATES, ROUTING, is_routing, module_of, scopes, slot_of
from gradloom.audit.dump.statistics import CHUNK, project
from gradloom.core.boxes import Box
from gradloom.core.comparison import Tolerance

_MEANINGS = {
    "data-parallel size": "a sum where a mean belongs or the reverse, or a reduction done twice",
    "tensor-parallel size": "a replicated gradient that was summed, or a partial one that was averaged",
    "number of micro-batches per rank": "a division by it that is missing or done twice",
    "number of micro-batches": "a division by it that is missing or done twice",
    "loss count": "a normalisation that is missing or done twice",
}


@dataclass(frozen=True, kw_only=True)
class TensorPair:
    """Two steps' versions of one tensor, and what is known about their runs."""

    a: Saved
    b: Saved
    distance: Distance
    tolerance: Tolerance
    allowed: float
    sizes: Sequence[Mapping[str, float]]
    """The group sizes of both runs."""
    labels: tuple[str, str]


def quick_cause(pair: TensorPair) -> Cause | None:
    """What shows without reading the tensors again."""
    distance = pair.distance
    name_a, name_b = pair.labels
    sides = (name_a, distance.a), (name_b, distance.b)
    if not distance.finite:
        counts = [f"{stats.nonfinite:,} in {name}" for name, stats in sides if stats.nonfinite]
        return Cause(kind="non-finite", text=f"non-finite values: {' and '.join(counts)}, of {distance.numel:,}")
    if is_routing(pair.a.name) and distance.norm:
        share = distance.error**2 / (distance.a.norm**2 + distance.b.norm**2)
        return Cause(kind="routing", text=f"{share:.1%} of the tokens' choices are of other experts")
    if set(pair.a.aliases) != set(pair.b.aliases):
        only_a = [name for name in pair.a.aliases if name not in pair.b.aliases]
        tied = only_a or pair.b.aliases
        name, other = (name_a, name_b) if only_a else (name_b, name_a)
        return Cause(kind="untied", text=f"a broken tie: {name} ties it to {', '.join(tied)} and {other} does not")
    for name, stats in sides:
        if not stats.nonzeros:
            return Cause(kind="zeros", text=f"all zeros in {name}")
    if distance.is_multiple(pair.tolerance):
        return Cause(kind="factor", text=f"a constant factor: {_factor(pair, distance.factor)}", factor=distance.factor)
    return None


def cause(pair: TensorPair) -> Cause | None:
    if quick := quick_cause(pair):
        return quick
    if not (pair.a.read and pair.b.read):
        if math.isclose(pair.distance.a.norm, pair.distance.b.norm, rel_tol=min(pair.tolerance.relative, 1e-2)):
            return Cause(kind="permuted", text="equal norms with different values, as with permuted rows")
        return None
    a, b = aligned(pair.a, pair.b)
    if a.numel() < 2:
        return None
    a = a.to(b.dtype)
    return _permuted(pair, a, b) or _region(pair, a, b) or _sample_factors(pair, a, b) or _unrelated(pair)


def shared_factor_cause(pair: TensorPair, factor: float) -> Cause:
    text = f"a factor that most {pair.a.kind}s share: {_factor(pair, factor)}"
    return Cause(kind="factor", text=text, factor=factor)


def _factor(pair: TensorPair, factor: float) -> str:
    name_a, name_b = pair.labels
    text = f"{name_b} = {factor:.{4 if abs(factor - 1) > 0.01 else 7}g} x {name_a}"
    if factor < 0:
        return f"{text}, with the opposite sign"
    # Noise is nearly orthogonal to the gradient, so a fitted factor is far more exact than the tensor is.
    slack = min(max(pair.tolerance.relative, 1e-6), 0.02)
    for ratio, word in ((factor, ""), (1 / factor, "one over ")):
        matches: dict[str, float] = {}
        for sizes in pair.sizes:
            matches |= {key: size for key, size in sizes.items() if size > 1 and abs(ratio / size - 1) <= slack}
        if matches:
            meanings = dict.fromkeys(_MEANINGS[key] for key in matches if key in _MEANINGS)
            names = " and ".join(f"the {key} ({size:g})" for key, size in matches.items())
            return f"{text}, which is {word}{names}" + (f". Look for {'; or '.join(meanings)}" if meanings else "")
    return text


def _dim_name(saved: Saved, ndim: int, dim: int) -> str:
    if saved.kind in BY_SAMPLE:
        if dim == saved.batch_dim:
            return "samples" if ndim > 2 else "rows"
        return "features" if dim == ndim - 1 else "positions"
    return "elements" if ndim == 1 else ("rows", "columns")[dim] if dim < 2 else f"slices of dimension {dim}"


def _profile(tensor: Tensor, dim: int) -> Tensor:
    """The norm of each slice along `dim`."""
    others = [other for other in range(tensor.ndim) if other != dim]
    return (vector_norm(tensor, dim=others) if others else tensor.abs()).double()


def _permuted(pair: TensorPair, a: Tensor, b: Tensor) -> Cause | None:
    limit = min(pair.allowed, 0.3 * pair.distance.error)
    for dim in range(a.ndim):
        if a.shape[dim] < 2 or (_profile(a, dim).sort().values - _profile(b, dim).sort().values).norm() > limit:
            continue
        source = _sources(a, b, dim)
        rows = max(1, CHUNK * a.shape[dim] // a.numel())
        pairs = zip(source.split(rows), b.split(rows, dim), strict=True)
        if math.hypot(*(float((a.index_select(dim, index) - part).norm()) for index, part in pairs)) > limit:
            continue
        moved = (source != torch.arange(len(source))).nonzero().flatten()
        first = int(moved[0])
        name_a, name_b = pair.labels
        what = _dim_name(pair.a, a.ndim, dim)
        text = f"permuted {what}: {len(moved):,} of {len(source):,} are in other places"
        return Cause(kind="permuted", text=f"{text} ({name_b} has at {first} what {name_a} has at {source[first]})")
    return None


def _sources(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """For each slice of `b`, the slice of `a` that it most resembles. One that hasn't moved keeps its place."""
    source = torch.arange(a.shape[dim])
    if a.ndim == 1:
        source[b.argsort(stable=True)] = a.argsort(stable=True)
        return source
    x, y = (project(tensor, (0,) * a.ndim, dim) for tensor in (a, b))
    moved = ((x - y).norm(dim=1) > 0.1 * torch.maximum(x.norm(dim=1), y.norm(dim=1))).nonzero().flatten()
    candidates = x[moved]
    for part in moved.split(max(1, 32 * CHUNK // max(1, len(moved)))) if len(moved) else ():
        source[part] = moved[torch.cdist(y[part], candidates).argmin(1)]
    return source


def _region(pair: TensorPair, a: Tensor, b: Tensor) -> Cause | None:
    where, boxes = next(_candidates(pair, a, b - a), ("", []))
    if not boxes:
        return None
    inside = tensor_distance(*(torch.cat([tensor[box.slices].flatten() for box in boxes]) for tensor in (a, b)))
    text = f"only {where}"
    if not inside.a.nonzeros or not inside.b.nonzeros:
        zeroed = pair.labels[1] if inside.a.nonzeros else pair.labels[0]
        text += f", where {zeroed} is all zeros"
    elif inside.numel > 1 and inside.is_multiple(pair.tolerance):
        text += f", where {_factor(pair, inside.factor)}"
    return Cause(kind="region", text=text)


def _candidates(pair: TensorPair, a: Tensor, error: Tensor) -> Iterator[tuple[str, list[Box]]]:
    """Regions that hold the error while the rest of the tensor is right: some ranks' pieces, or a range of indices."""
    limit = min(pair.allowed, 0.2 * pair.distance.error)
    for saved in (pair.b, pair.a):
        owned: dict[str, list[Box]] = defaultdict(list)
        for region in saved.regions if saved.shape == a.shape else ():
            owned[region.owner].append(region.box)
        errors = {owner: _norm(error, boxes) for owner, boxes in owned.items()}
        right = [owner for owner in owned if errors[owner] <= limit / math.sqrt(len(owned))]
        wrong = [owner for owner in owned if owner not in right]
        if wrong and _norm(a, [box for owner in right for box in owned[owner]]) > pair.allowed:
            boxes = [box for owner in wrong for box in owned[owner]]
            names = " and ".join(wrong[:3]) + (f" and {len(wrong) - 3} more" if len(wrong) > 3 else "")
            yield f"{names} ({_extent(saved, boxes)})", boxes
    ranges = []
    for dim, length in enumerate(a.shape):
        wrong_at = (_profile(error, dim) > limit / math.sqrt(length)).nonzero().flatten()
        start, stop = (int(wrong_at[0]), int(wrong_at[-1]) + 1) if len(wrong_at) else (0, length)
        signal = _profile(a, dim)
        if stop - start <= 0.8 * length and math.hypot(signal[:start].norm(), signal[stop:].norm()) > pair.allowed:
            ranges.append(Box.full(a.shape).along(dim, start, stop - start))
    if ranges:
        box = min(ranges, key=lambda box: box.numel)
        yield f"one region, {_extent(pair.a, [box], tuple(a.shape))}", [box]


def _norm(tensor: Tensor, boxes: Sequence[Box]) -> float:
    return math.hypot(*(float(vector_norm(tensor[box.slices])) for box in boxes))


def _extent(saved: Saved, boxes: Sequence[Box], shape: tuple[int, ...] | None = None) -> str:
    shape = shape or saved.shape
    for dim, length in enumerate(shape):
        start = min(box.offset[dim] for box in boxes)
        stop = max(box.offset[dim] + box.size[dim] for box in boxes)
        size = stop - start
        if size < length:
            even = size > 1 and length % size == 0 and start % size == 0
            share = f", shard {start // size} of {length // size}" if even else ""
            return f"{_dim_name(saved, len(shape), dim)} {start}:{stop} of {length}{share}"
    return f"{sum(box.numel for box in boxes):,} of {math.prod(shape):,} elements"


def _sample_factors(pair: TensorPair, a: Tensor, b: Tensor) -> Cause | None:
    # A factor fits a few elements by chance, the more easily the coarser the arithmetic.
    fewest = 3 if pair.tolerance.relative < 1e-2 else 8
    if pair.a.kind != "dgrad" or a.numel() < fewest * a.shape[pair.a.batch_dim]:
        return None
    factors = []
    squares = 0.0
    for x, y in zip(a.unbind(pair.a.batch_dim), b.unbind(pair.a.batch_dim), strict=True):
        distance = tensor_distance(x, y)
        if distance.a.norm:
            factors.append(distance.factor)
        squares += distance.residual**2
        if math.sqrt(squares) > min(pair.allowed, 0.3 * pair.distance.error):
            return None
    text = f"each sample has a factor of its own, from {min(factors):.3g} to {max(factors):.3g}"
    return Cause(kind="sample-factors", text=f"{text}. Look for a mean of means over unequal micro-batches")


def _unrelated(pair: TensorPair) -> Cause | None:
    if pair.distance.numel < 16 or pair.distance.residual < 0.9 * pair.distance.b.norm:
        return None
    return Cause(kind="unrelated", text="unrelated values, as from other data or other weights")


def hint(tensors: Sequence[TensorDiff]) -> str | None:
    """Returns what the differences of a step say together."""
    activations = [tensor for tensor in tensors if tensor.kind == "activation"]
    right = list(takewhile(lambda tensor: tensor.ok, activations))
    if len(right) < len(activations):
        return _forward_hint(right, activations[len(right)])
    return _backward_hint(tensors, forward_agrees=bool(activations))


def _forward_hint(right: Sequence[TensorDiff], wrong: TensorDiff) -> str:
    module = module_of(wrong.name)
    slot = slot_of(wrong.name)
    if slot == ROUTING:
        return (
            "All before it agrees, so look at how the router chooses. In bf16 a near tie can go either way, which "
            "verify allows for by replaying the choices."
        )
    if slot == GATES:
        return (
            "All or nearly all tokens go to the same experts, so look at how the router weighs them, and at the rest."
        )
    if not right:
        return f"Forward is different from its start, so look at the data, and at the weights of {module}."
    agrees = f"Forward agrees as far as {right[-1].name}"
    if slot.startswith("output"):
        return f"{agrees}, so look at {module}: its code, its settings, its weights and its other arguments."
    around = next((scope for scope in scopes(right[-1].name) if module.startswith(f"{scope}.")), "the model")
    return f"{agrees}, so look at what {around} does between the two."


def _backward_hint(tensors: Sequence[TensorDiff], forward_agrees: bool) -> str | None:
    gradients = [tensor for tensor in tensors if tensor.kind in ("wgrad", "dgrad")]
    wrong = [tensor for tensor in gradients if not tensor.ok]
    dgrads = [tensor for tensor in gradients if tensor.kind == "dgrad"]
    if not wrong:
        updates = any(tensor.kind == "weight" and not tensor.ok for tensor in tensors)
        return "The gradients agree, so the fault is in clipping or in the optimizer's step." if updates else None
    if dgrads and all(tensor.ok for tensor in dgrads):
        return "Every activation gradient agrees, so look at how weight gradients are accumulated and reduced."
    factors = [tensor.cause.factor if tensor.cause else None for tensor in wrong]
    if factors[0] and len(wrong) > 1 and all(f and math.isclose(f, factors[0], rel_tol=0.02) for f in factors):
        return f"All {len(wrong)} gradients that differ have this same factor."
    if dgrads and not dgrads[0].ok and (wrong[0].cause is None or wrong[0].cause.kind == "unrelated"):
        where = "the loss and its labels" if forward_agrees else "the forward pass: the data, stale weights, dropout"
        return f"Backward is different from its start, so look at {where}."
    right = list(takewhile(lambda tensor: tensor.ok, dgrads))
    return f"Activation gradients agree as far as {right[-1].name}." if right else None

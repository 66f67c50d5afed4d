"""Comparing two opened steps, tensor by tensor."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from gradloom.audit.compare.causes import TensorPair, cause, hint, quick_cause, shared_factor_cause
from gradloom.audit.compare.findings import Cause, HeatMap, StepDiff, TensorDiff, heat_map
from gradloom.audit.compare.measure import (
    ROUNDED_ONCE,
    Distance,
    aligned,
    comparable,
    measure_all,
    per_microbatch,
    scaled_together,
    tolerance_for,
    typical_norms,
)
from gradloom.audit.dump.gradients import Gradients, Saved
from gradloom.audit.dump.names import BY_SAMPLE, EVERYTHING, NameFilter, is_routing
from gradloom.core.comparison import DUMPS
from gradloom.core.errors import UsageError

NORM = "gradient norm"
_DIAGNOSED = 40
_HEAT_MAPS = 6


@dataclass(frozen=True, kw_only=True)
class Rules:
    names: NameFilter = EVERYTHING
    precision: str | None = None
    """By default the coarser of the two steps'."""
    relative: float | None = None
    allowed: Mapping[str, float] = field(default_factory=dict)
    """Distances to allow for single tensors, in place of the precision's tolerance."""
    allowed_factor: float = 0.0
    """How far from 1 a factor that the gradients share may be, if the precision's own limit is too narrow."""
    labels: tuple[str, str] = ("A", "B")


def compare(a: Gradients, b: Gradients, rules: Rules) -> StepDiff:
    """Pairs the two steps' tensors by name, measures each pair, and then judges each beside all the others."""
    _check_same_model(a, b)
    precision = rules.precision or max((a.origin.precision, b.origin.precision), key=_coarseness)
    usual = tolerance_for(precision, sum(map(math.prod, _shapes(a).values())), rules.relative)
    after_reduction = usual
    if rules.relative is None and rules.precision is None and (a.origin.wire or b.origin.wire):
        after_reduction = max(usual, ROUNDED_ONCE, key=lambda tolerance: tolerance.relative)

    pairs, not_compared = _pairs(a, b, rules)
    matched = {x.name: (x, y) for x, y in pairs if x and y}
    if not matched:
        raise UsageError(_nothing_in_common(a, b, rules.names))
    distances = measure_all(matched.values())
    measured = [(matched[name][0], distance) for name, distance in distances.items()]
    typical = typical_norms(measured)
    # In fp32 the tolerance is narrow enough by itself, and a user's own tolerance may be meant to allow a factor.
    is_coarse = rules.relative is None and precision not in ("float64", "float32")
    factors = scaled_together(measured, usual, rules.allowed_factor) if is_coarse else {}

    tensors = []
    diagnosed = 0
    for x, y in pairs:
        if x is None or y is None or x.name not in distances:
            tensors.append(_unmatched(x, y, a, b, rules.labels))
            continue
        distance = distances[x.name]
        scale = _scale(x, distance, typical)
        tolerance = after_reduction if x.kind == "wgrad" or x.name == NORM else usual
        allowed = rules.allowed.get(x.name, distance.allowed(tolerance, scale))
        sizes = a.origin.sizes, b.origin.sizes
        pair = TensorPair(
            a=x, b=y, distance=distance, tolerance=tolerance, allowed=allowed, sizes=sizes, labels=rules.labels
        )
        if x.name in factors and distance.error <= allowed:
            pair = replace(pair, allowed=abs(factors[x.name] - 1) / 2 * distance.a.norm)
            tensors.append(_judged(pair, partial(shared_factor_cause, factor=factors[x.name])))
            continue
        verdict = _judged(pair, cause if diagnosed < _DIAGNOSED else quick_cause)
        if not verdict.ok:
            diagnosed += 1
        elif scale and not is_routing(x.name) and distance.could_hide_a_fault(allowed, tolerance, scale):
            verdict = replace(verdict, unchecked=True)
        tensors.append(verdict)
    return StepDiff(
        step=b.step if b.step is not None else a.step,
        precision=precision,
        tensors=tuple(tensors),
        not_compared=not_compared,
        hint=hint(tensors),
        heat_maps=_heat_maps(tensors, {name: matched[name] for name in distances}),
    )


def _scale(saved: Saved, distance: Distance, typical: Mapping[str, float]) -> float:
    """What a tolerance's floor is a share of. Activations have no common scale: one may hold a mask's huge values."""
    if saved.kind in ("wgrad", "dgrad"):
        return typical[saved.name]
    return distance.norm if saved.kind == "activation" else 0.0


def _coarseness(precision: str) -> int:
    if precision not in DUMPS:
        raise UsageError(f"There is no tolerance for {precision} arithmetic. Set the precision to bf16, or another.")
    return list(DUMPS).index(precision)


def _shapes(step: Gradients) -> Mapping[str, Sequence[int]]:
    return step.origin.parameters or {name: step.wgrads.shape(name) for name in step.wgrads}


def _check_same_model(a: Gradients, b: Gradients) -> None:
    def refuse(fact: str) -> UsageError:
        return UsageError(f"{a.path} and {b.path} are dumps of different models: {fact}. Compare runs of one model.")

    listed = a.origin.parameters is not None and b.origin.parameters is not None
    x = _shapes(a)
    y = _shapes(b)
    for name, shape in x.items():
        if tuple(y.get(name, shape)) != tuple(shape):
            raise refuse(f"{name} has shape {tuple(shape)} in the first and {tuple(y[name])} in the second")
    if listed and (odd := [name for name in (*x, *y) if name not in x or name not in y]):
        more = f" (and {len(odd) - 1} more parameters are in only one)" if len(odd) > 1 else ""
        raise refuse(f"only the {'first' if odd[0] in x else 'second'} has {odd[0]}{more}")
    if a.origin.source == b.origin.source == "megatron":
        layers = [{m[1] for s in side.saved if (m := re.match(r"decoder\.layers\.(\d+)", s.name))} for side in (a, b)]
        if all(layers) and layers[0] != layers[1]:
            raise refuse(f"the first has {len(layers[0])} layers and the second {len(layers[1])}")


def _pairs(a: Gradients, b: Gradients, rules: Rules) -> tuple[list[tuple[Saved | None, Saved | None]], dict[str, str]]:
    in_a, in_b = ({s.name: s for s in side.saved if _wanted(s, rules.names)} for side in (a, b))
    pairs: list[tuple[Saved | None, Saved | None]] = []
    not_compared = {}
    same_samples = any(s.kind in BY_SAMPLE and name in in_b and s.shape == in_b[name].shape for name, s in in_a.items())
    for name in _merged_order(list(in_a), list(in_b)):
        x = in_a.get(name)
        y = in_b.get(name)
        if x and y:
            if same_samples and not comparable(x, y) and (why := _harmless_shapes(x, y)):
                not_compared[name] = why
            else:
                pairs.append((x, y))
            continue
        present = x or y
        holder, lacking = (a, b) if x else (b, a)
        label = rules.labels[1] if x else rules.labels[0]
        assert present is not None
        if "@" in name and name.rpartition("@")[0] in holder.left_out:
            not_compared[name] = "a shard that was not merged"
        elif reason := lacking.why_absent(present):
            not_compared[name] = f"not in {label}: {reason}"
        else:
            pairs.append((x, y))
    return pairs, not_compared


def _harmless_shapes(x: Saved, y: Saved) -> str | None:
    """Why two steps of the same samples may have given a tensor different shapes."""
    if x.kind == "activation":
        return "it has another shape in each, as after other padding"
    if x.kind != "dgrad":
        return None
    if per_microbatch(x, y):
        return "one for each micro-batch, and statistics can't add those up"
    if len(x.shape) != len(y.shape):
        return "one has its tokens flattened, and the other hasn't"
    return "one has it once for all samples" if 1 in (x.shape[x.batch_dim], y.shape[y.batch_dim]) else None


def _wanted(saved: Saved, names: NameFilter) -> bool:
    return saved.kind == "scalar" or names.keeps(saved.name, *saved.aliases)


def _merged_order(a: list[str], b: list[str]) -> list[str]:
    """The longer list's order. A name that only the other has follows the one that it follows there."""
    main, other = (a, b) if len(a) >= len(b) else (b, a)
    places = {name: (index, 0) for index, name in enumerate(main)}
    anchor = -1
    for index, name in enumerate(other):
        anchor = places.setdefault(name, (anchor, index + 1))[0]
    return sorted(places, key=places.__getitem__)


def _nothing_in_common(a: Gradients, b: Gradients, names: NameFilter) -> str:
    def holds(side: Gradients) -> str:
        example = f", such as {side.saved[0].name}" if side.saved else ""
        return f"{len(side.wgrads)} wgrads and {len(side.dgrads)} dgrads{example}"

    matching = f" that matches {names}" if names != EVERYTHING else ""
    return (
        f"{a.path} and {b.path} have no tensor in common{matching}. The first holds {holds(a)}; the second "
        f"{holds(b)}. Compare dumps of one model, saved with filters that overlap."
    )


def _unmatched(x: Saved | None, y: Saved | None, a: Gradients, b: Gradients, labels: tuple[str, str]) -> TensorDiff:
    if x and y:
        return TensorDiff(name=x.name, kind=x.kind, shape=x.shape, ok=False, cause=_shape_cause(x, y, labels))
    present, lacking = (x, b) if x else (y, a)
    assert present is not None
    holder, other = labels if x else labels[::-1]
    stats = present.statistics()
    norm_a, norm_b = (stats.norm, None) if x else (None, stats.norm)
    verdict = TensorDiff(
        name=present.name, kind=present.kind, shape=present.shape, ok=True, norm_a=norm_a, norm_b=norm_b
    )
    if not stats.nonzeros:
        return verdict
    if tied := next((saved.name for saved in lacking.saved if present.name in saved.aliases), None):
        text = f"a broken tie: {holder} has it as a tensor of its own, and {other} ties it to {tied}"
        return replace(verdict, ok=False, cause=Cause(kind="untied", text=text))
    text = f"missing from {other}: it is frozen, detached or unused there"
    return replace(verdict, ok=False, cause=Cause(kind="missing", text=text))


def _shape_cause(x: Saved, y: Saved, labels: tuple[str, str]) -> Cause:
    dim = x.batch_dim
    if len(x.shape) == len(y.shape) and x.shape[dim] != y.shape[dim]:
        what = "samples" if len(x.shape) > 2 else "rows"
        text = f"{labels[0]} has {x.shape[dim]} {what} and {labels[1]} has {y.shape[dim]}"
        return Cause(kind="shape", text=f"{text}. Look for a lost or repeated micro-batch, or another batch size")
    return Cause(kind="shape", text=f"its shape is {x.shape} in {labels[0]} and {y.shape} in {labels[1]}")


def _masked_alike(a: Saved, b: Saved) -> bool:
    """A forward pass may mask with minus infinity."""
    if a.kind != "activation" or not (a.read and b.read):
        return False
    x, y = aligned(a, b)
    return x.isneginf().equal(~y.isfinite()) and y.isneginf().equal(~x.isfinite())


def _judged(pair: TensorPair, diagnose: Callable[[TensorPair], Cause | None]) -> TensorDiff:
    distance = pair.distance
    scale = distance.norm or 1.0
    ok = (distance.finite or _masked_alike(pair.a, pair.b)) and distance.error <= pair.allowed
    why = None if ok else diagnose(pair)
    for label, saved in zip(pair.labels, (pair.a, pair.b), strict=True):
        if saved.warning:
            ok = False
            why = Cause(kind="replicas", text=f"in {label}, {saved.warning}")
    rows = {saved.shape[saved.batch_dim] for saved in (pair.a, pair.b) if saved.kind in BY_SAMPLE}
    if not ok and len(rows) > 1 and 1 not in rows:
        # Not a table of positions after all, but another number of micro-batches of the same size.
        why = _shape_cause(pair.a, pair.b, pair.labels)
    return TensorDiff(
        name=pair.a.name,
        kind=pair.a.kind,
        shape=pair.a.shape,
        ok=ok,
        norm_a=distance.a.norm,
        norm_b=distance.b.norm,
        error=distance.error / scale,
        tolerance=pair.allowed / scale,
        cause=why,
    )


def _heat_maps(tensors: Sequence[TensorDiff], pairs: Mapping[str, tuple[Saved, Saved]]) -> tuple[HeatMap, ...]:
    """The first tensor that differs, then the worst."""
    readable = [t for t in tensors if t.name in pairs and all(s.read for s in pairs[t.name]) and math.prod(t.shape) > 1]
    first = [tensor for tensor in readable if not tensor.ok][:1]
    worst = sorted(readable, key=lambda tensor: (tensor.ok, -tensor.excess))
    chosen = dict.fromkeys(tensor.name for tensor in first + worst if tensor.excess)
    maps = []
    for name in list(chosen)[:_HEAT_MAPS]:
        x, y = aligned(*pairs[name])
        maps.append(heat_map(name, y - x, last_dim_across=pairs[name][0].kind in BY_SAMPLE))
    return tuple(maps)

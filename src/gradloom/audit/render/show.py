"""A summary of one saved step, by layer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from gradloom.audit.compare.findings import HeatMap, heat_map, strict_json
from gradloom.audit.dump.gradients import Gradients, Origin
from gradloom.audit.dump.load import DumpSource, find_steps
from gradloom.audit.dump.names import BY_SAMPLE, NameFilter, Patterns, TensorKind, layer_of
from gradloom.core.errors import UsageError

_HEAT_MAPS = 6


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    """One tensor, or all of one kind in a layer. `norm` and `max_abs` cover the finite elements."""

    name: str
    kind: TensorKind
    shape: tuple[int, ...] | None
    numel: int
    norm: float
    max_abs: float
    zeros: int
    nonfinite: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    path: str
    step: int | None
    origin: Origin
    tensors: tuple[SummaryRow, ...]
    """In the order in which the step made them."""
    left_out: dict[str, str]
    notes: tuple[str, ...]
    heat_maps: tuple[HeatMap, ...]

    @property
    def layers(self) -> list[SummaryRow]:
        groups: dict[str, dict[TensorKind, list[SummaryRow]]] = defaultdict(
            lambda: {"activation": [], "wgrad": [], "dgrad": []}
        )
        for row in self.tensors:
            groups[layer_of(row.name)][row.kind].append(row)
        return [_total(name, rows) for name, kinds in groups.items() for rows in kinds.values() if rows]

    @property
    def norm(self) -> float | None:
        """The norm of all the weight gradients shown."""
        norms = [row.norm for row in self.tensors if row.kind == "wgrad"]
        return math.hypot(*norms) if norms else None

    @property
    def first_nonfinite(self) -> str | None:
        return next((row.name for row in self.tensors if row.nonfinite), None)

    def to_json(self) -> str:
        origin = {"source": self.origin.source, "precision": self.origin.precision, "sizes": self.origin.sizes}
        totals = {"norm": self.norm, "first_nonfinite": self.first_nonfinite}
        rows = {"layers": list(map(asdict, self.layers)), "tensors": list(map(asdict, self.tensors))}
        rest = {"left_out": self.left_out, "notes": self.notes}
        return strict_json({"path": self.path, "step": self.step, **origin, **totals, **rows, **rest})


def _total(name: str, rows: Sequence[SummaryRow]) -> SummaryRow:
    return SummaryRow(
        name=name,
        kind=rows[0].kind,
        shape=None,
        numel=sum(row.numel for row in rows),
        norm=math.hypot(*(row.norm for row in rows)),
        max_abs=max(row.max_abs for row in rows),
        zeros=sum(row.zeros for row in rows),
        nonfinite=sum(row.nonfinite for row in rows),
    )


def show(source: DumpSource, *, step: int | None = None, include: Patterns = None, exclude: Patterns = None) -> Summary:
    """Norms, zeros and non-finite counts of a saved step: by default a run's last."""
    steps = find_steps(source)
    names = NameFilter.of(include, exclude)
    gradients = steps.open(list(steps.openers)[-1] if step is None else step)
    kept = [saved for saved in gradients.saved if names.keeps(saved.name, *saved.aliases)]
    if not kept:
        example = f" Its names look like {gradients.saved[0].name}." if gradients.saved else ""
        raise UsageError(f"No tensor of {gradients.path} matches {names}.{example}")
    rows = []
    for saved in kept:
        stats = saved.statistics()
        numel = math.prod(saved.shape)
        counts = {"numel": numel, "zeros": numel - stats.nonzeros, "nonfinite": stats.nonfinite}
        rows.append(
            SummaryRow(
                name=saved.name, kind=saved.kind, shape=saved.shape, norm=stats.norm, max_abs=stats.max_abs, **counts
            )
        )
    notes = [*gradients.notes, *(f"{saved.name}: {saved.warning}." for saved in kept if saved.warning)]
    if len(steps.openers) > 1 and step is None:
        notes.insert(0, f"This is the last of {steps}.")
    return Summary(
        path=gradients.path,
        step=gradients.step,
        origin=gradients.origin,
        tensors=tuple(rows),
        left_out=dict(gradients.left_out),
        notes=tuple(notes),
        heat_maps=_heat_maps(gradients, rows),
    )


def _heat_maps(gradients: Gradients, rows: Sequence[SummaryRow]) -> tuple[HeatMap, ...]:
    """Pictures of the tensors with non-finite values, and then of those with the largest elements."""
    readers = {saved.name: saved.read for saved in gradients.saved}
    worst = sorted(rows, key=lambda row: -math.inf if row.nonfinite else -row.max_abs)
    chosen = [(row, read) for row in worst if row.numel > 1 and (read := readers[row.name])][:_HEAT_MAPS]
    return tuple(heat_map(row.name, read(), last_dim_across=row.kind in BY_SAMPLE) for row, read in chosen)

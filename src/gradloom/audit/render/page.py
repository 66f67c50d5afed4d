"""Reports as one self-contained HTML page. The template escapes every value."""

import base64
import hashlib
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from gradloom.audit.compare.findings import Comparison, HeatMap
from gradloom.audit.dump.names import layer_of
from gradloom.audit.render import text
from gradloom.audit.render.show import Summary
from gradloom.core.errors import counted

_WIDTH = 1100
_HEIGHT = 250
_LEFT = 64
_TOP = 16
_BOTTOM = 44
_COLOURS = np.array([(247, 248, 250), (253, 219, 160), (240, 128, 60), (186, 36, 52), (74, 10, 44)])
_NOT_FINITE = (30, 110, 255)
_BACKWARD_ORDER = "backward order: from the loss (left) to the input (right)"
_STEP_ORDER = "the step's order: forward from the input to the loss, then backward"


class Cell(NamedTuple):
    text: str
    value: float | None = None
    """What a numeric column is sorted by."""


@dataclass(frozen=True, kw_only=True)
class ChartPoint:
    """One tensor in the chart."""

    name: str
    kind: str
    value: float
    """Infinite for a fault that has no size."""
    bad: bool
    limit: float | None = None


def diff_page(report: Comparison) -> str:
    step = report.steps[-1]
    name_a, name_b = report.labels
    marks = []
    rows = []
    for index, tensor in enumerate(step.tensors):
        value = math.inf if math.isinf(tensor.excess) and not tensor.tolerance else tensor.error or 0.0
        value = math.inf if tensor.cause and tensor.cause.kind == "non-finite" else value
        marks.append(
            ChartPoint(name=tensor.name, kind=tensor.kind, value=value, bad=not tensor.ok, limit=tensor.tolerance)
        )
        cells = [Cell(str(index + 1), index), Cell(tensor.name), Cell(tensor.kind), _shape(tensor.shape)]
        cells += [Cell(text.number(norm), norm or 0.0) for norm in (tensor.norm_a, tensor.norm_b)]
        cells += [Cell(text.small(tensor.error), value), Cell(text.small(tensor.tolerance), tensor.tolerance or 0.0)]
        rows.append((not tensor.ok, [*cells, Cell(str(tensor.cause or text.status(tensor) or "equal"))]))
    return _render(
        title="gradloom: the gradients " + ("differ" if report.differs else f"are {report.verdict}"),
        badge=report.verdict.capitalize(),
        mood={"equal": "good", "unchecked": "unsure", "different": "bad"}[report.verdict],
        headline=text.verdict(report),
        facts=[(name_a, report.a), (name_b, report.b), *text.findings(report)],
        chart_title="Relative error by depth",
        chart=_chart(marks),
        maps_title=f"Where the error is: |{name_b} - {name_a}|",
        maps=[_picture(heat_map) for heat_map in step.heat_maps],
        columns=[
            "#",
            "Tensor",
            "Kind",
            "Shape",
            f"Norm {name_a}",
            f"Norm {name_b}",
            "Error",
            "Allowed",
            "Finding",
        ],
        rows=rows,
        only_bad="Only differences",
        notes=[*(f"Not compared: {line}." for line in text.by_reason(step.not_compared)), *report.notes],
    )


def show_page(summary: Summary) -> str:
    marks = []
    rows = []
    for index, tensor in enumerate(summary.tensors):
        bad = tensor.nonfinite > 0
        marks.append(ChartPoint(name=tensor.name, kind=tensor.kind, value=math.inf if bad else tensor.norm, bad=bad))
        cells = [Cell(str(index + 1), index), Cell(tensor.name), Cell(tensor.kind), _shape(tensor.shape or ())]
        cells += [Cell(text.number(value), value) for value in (tensor.norm, tensor.max_abs)]
        cells += [Cell(text.share(n, tensor.numel), n / max(1, tensor.numel)) for n in (tensor.zeros, tensor.nonfinite)]
        rows.append((bad, cells))
    return _render(
        title="gradloom: saved gradients",
        badge="Not finite" if summary.first_nonfinite else "Finite",
        mood="bad" if summary.first_nonfinite else "good",
        headline=counted(len(rows), "tensor") + ("" if summary.step is None else f" of step {summary.step}"),
        facts=[("Path", summary.path), *text.show_heading(summary)],
        chart_title="Norm by depth",
        chart=_chart(marks),
        maps_title="The tensors with the largest elements",
        maps=[_picture(heat_map) for heat_map in summary.heat_maps],
        columns=["#", "Tensor", "Kind", "Shape", "Norm", "Largest", "Zeros", "Non-finite"],
        rows=rows,
        only_bad="Only non-finite",
        notes=[*(f"Left out: {line}." for line in text.by_reason(summary.left_out)), *summary.notes],
    )


def _shape(shape: Sequence[int]) -> Cell:
    return Cell(" \N{MULTIPLICATION SIGN} ".join(map(str, shape)), math.prod(shape))


def _chart(marks: Sequence[ChartPoint]) -> dict[str, Any]:
    """A logarithmic scatter plot, in order. Zeros have a row at the bottom; faults without a size, the top."""
    values = [value for mark in marks for value in (mark.value, min(mark.limit or 0, 1)) if 0 < value < math.inf]
    high = math.ceil(math.log10(max(values, default=1.0)))
    low = max(min(math.floor(math.log10(min(values, default=1e-8))), high - 1), high - 20)
    floor = _HEIGHT - _BOTTOM

    def x(at: float) -> float:
        return round(_LEFT + (at + 0.5) / len(marks) * (_WIDTH - _LEFT - 8), 1)

    def y(value: float) -> float:
        share = (min(max(math.log10(value), low), high) - low) / (high - low) if value else None
        return floor - 6 if share is None else round(floor - 26 - share * (floor - 26 - _TOP), 1)

    layers: list[list[Any]] = []
    for at, mark in enumerate(marks):
        layer = {"scalar": "totals", "weight": "updated weights"}.get(mark.kind) or layer_of(mark.name)
        if not layers or layers[-1][0] != layer:
            layers.append([layer, x(at - 0.5), 0.0])
        layers[-1][2] = round(x(at + 0.5) - layers[-1][1], 1)
    first = next((at for at, mark in enumerate(marks) if mark.bad), None)
    powers = range(high, low - 1, -math.ceil((high - low) / 6))
    return {
        "size": (_WIDTH, _HEIGHT, _LEFT, floor),
        "ticks": [(f"1e{power}" if power else "1", y(10.0**power)) for power in powers] + [("0", y(0))],
        "layers": [(_fitted(name, width), left, width) for name, left, width in layers],
        "limit": " ".join(f"{x(at)},{y(mark.limit)}" for at, mark in enumerate(marks) if mark.limit),
        "radius": 3.5 if len(marks) < 200 else 2,
        "points": [(mark, x(at), y(mark.value), text.small(mark.value)) for at, mark in enumerate(marks)],
        "first": None if first is None else (x(first), y(marks[first].value)),
        "order": _STEP_ORDER if any(mark.kind == "activation" for mark in marks) else _BACKWARD_ORDER,
        "kinds": list(dict.fromkeys(mark.kind for mark in marks)),
    }


def _fitted(name: str, width: float) -> str:
    """The longest end of a dotted name that fits."""
    parts = name.split(".")
    return next((end for at in range(len(parts)) if len(end := ".".join(parts[at:])) * 6.5 <= width), "")


def _picture(heat_map: HeatMap) -> dict[str, Any]:
    cells = np.array(heat_map.cells)
    finite = np.isfinite(cells)
    peak = float(cells[finite].max(initial=0.0))
    level = np.sqrt(np.where(finite, cells, 0.0) / (peak or 1.0))
    stops = np.linspace(0, 1, len(_COLOURS))
    pixels = np.stack([np.interp(level, stops, channel) for channel in _COLOURS.T], axis=-1)
    pixels[~finite] = _NOT_FINITE
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG")
    return {
        "name": heat_map.name,
        "shape": _shape(heat_map.shape).text,
        "peak": text.small(peak),
        "finite": bool(finite.all()),
        "png": base64.b64encode(png.getvalue()).decode(),
    }


def _render(**content: Any) -> str:
    template, style, script = (
        (resources.files("gradloom.audit.render") / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(template).render(style=style, script=script, digest=digest, **content)

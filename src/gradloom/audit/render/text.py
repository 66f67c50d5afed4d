"""Reports as plain text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradloom.audit.compare.findings import Comparison, StepDiff, TensorDiff
from gradloom.audit.render.show import Summary
from gradloom.core.errors import abridged, counted

_LISTED = 12
_KINDS = {
    **{kind: kind for kind in ("activation", "scalar", "wgrad", "dgrad")},
    "weight": "updated weight",
    "gemm": "FP8 GEMM",
    "slope": "finite difference",
}


def printable(text: str) -> str:
    """Names come from files, and must not steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def small(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def _table(rows: Sequence[Sequence[str]], numeric: range) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  " + "  ".join((cell.rjust if at in numeric else cell.ljust)(widths[at]) for at, cell in enumerate(row))
        for row in cells
    ]


def by_reason(reasons: Mapping[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return [f"{abridged(tensors, 2)} ({reason})" for reason, tensors in names.items()]


def contents(step: StepDiff) -> str:
    counts = {word: sum(tensor.kind == kind for tensor in step.tensors) for kind, word in _KINDS.items()}
    return ", ".join(counted(count, word) for word, count in counts.items() if count)


def verdict(report: Comparison) -> str:
    last = report.steps[-1]
    at = "" if last.step is None else f" at step {last.step}"
    if report.differs:
        return f"{len(last.different):,} of {counted(len(last.tensors), 'tensor')} differ{at}."
    if report.unchecked:
        count = f"{len(report.unchecked):,}"
        return f"nothing differs among {contents(last)}, but the tolerance of {count} is too wide to show a fault."
    at = f" at each of {len(report.steps)} steps" if len(report.steps) > 1 else at
    compared = replace(last, tensors=tuple(tensor for tensor in last.tensors if tensor.kind != "slope"))
    with_dropout = " With dropout on, finite differences agree." if len(compared.tensors) < len(last.tensors) else ""
    return f"{contents(compared)} agree{at}, within {last.precision} rounding.{with_dropout}"


def findings(report: Comparison) -> list[tuple[str, str]]:
    """The lines under the verdict, each with its label."""
    last = report.steps[-1]
    first = report.first
    if first is None:
        worst = max((tensor for step in report.steps for tensor in step.tensors), key=lambda tensor: tensor.excess)
        closest = (
            ("Closest to its limit", f"{worst.name}: {describe_size(worst)}") if worst.excess else ("Error", "none")
        )
        return [*_unchecked(report), closest, *_from_bf16(last)]
    order = "forward" if first.kind == "activation" else "backward"
    lines = [(f"First in {order} order", describe_tensor(first))]
    lines += [("Size", describe_size(first))] if first.error is not None else []
    lines += [("Likely cause", f"{first.cause}.")] if first.cause else []
    lines += [("Taken together", last.hint)] if last.hint else []
    lines += [("Last equal step", str(report.steps[-2].step))] if len(report.steps) > 1 else []
    return lines


def _unchecked(report: Comparison) -> list[tuple[str, str]]:
    if not report.unchecked:
        return []
    widest = max(report.unchecked, key=lambda tensor: tensor.tolerance or 0.0)
    if widest.kind == "slope":
        reason = "Finite differences fail for this loss without dropout too, as when it detaches a tensor or autocasts."
        return [("With dropout on", reason), ("To check the rest", "Set the model's dropout rates to 0.")]
    remedy = "Run the same layout in fp32 and without FP8, and compare with no wide --rtol."
    return [("Widest tolerance", f"{widest.name}: {describe_size(widest)}"), ("To check those", remedy)]


def status(tensor: TensorDiff) -> str:
    return "unchecked" if tensor.unchecked else "" if tensor.ok else tensor.cause.kind if tensor.cause else "different"


def _from_bf16(step: StepDiff) -> list[tuple[str, str]]:
    distances = sorted((x.from_bf16, x.name) for x in step.tensors if x.from_bf16 is not None and x.kind == "wgrad")
    if not distances:
        return []
    middle, _ = distances[len(distances) // 2]
    most, name = distances[-1]
    return [("Distance from bf16", f"{middle:.1%} for the median wgrad, and at most {most:.1%}, for {name}")]


def describe_tensor(tensor: TensorDiff) -> str:
    return f"{tensor.name} ({_KINDS[tensor.kind]})"


def describe_size(tensor: TensorDiff) -> str:
    return f"relative error {small(tensor.error)}, where {small(tensor.tolerance)} is allowed"


def diff_text(report: Comparison, *, every_tensor: bool = False) -> str:
    last = report.steps[-1]
    name_a, name_b = report.labels
    lines = [f"{report.verdict.upper()}: {verdict(report)}", ""]
    lines += _table([(f"{name_a}:", report.a), (f"{name_b}:", report.b)], range(0))
    lines += ["", *_table([(f"{label}:", text) for label, text in findings(report)], range(0))]
    flagged = last.different or report.unchecked
    listed = last.tensors if every_tensor else flagged[:_LISTED]
    if listed:
        lines += ["", *_tensor_table(listed, report.labels)]
        if len(flagged) > len(listed):
            lines.append(f"  and {len(flagged) - len(listed):,} more; --all lists every tensor.")
    return _ended(lines, [*(f"Not compared: {text}." for text in by_reason(last.not_compared)), *report.notes])


def _tensor_table(tensors: Sequence[TensorDiff], labels: tuple[str, str]) -> list[str]:
    with_fp8 = any(tensor.from_bf16 is not None for tensor in tensors)
    heading = ["tensor", f"norm {labels[0]}", f"norm {labels[1]}", "error", "allowed"]
    if with_fp8:
        heading.append("from bf16")
    rows = [[*heading, ""]]
    for tensor in tensors:
        row = [tensor.name, number(tensor.norm_a), number(tensor.norm_b), small(tensor.error), small(tensor.tolerance)]
        if with_fp8:
            row.append(small(tensor.from_bf16))
        rows.append([*row, status(tensor)])
    return _table(rows, range(1, len(heading)))


def show_heading(summary: Summary) -> list[tuple[str, str]]:
    origin = summary.origin
    sizes = [f"{key} {size:,g}" for key, size in origin.sizes.items() if size > 1 and "per rank" not in key]
    lines = [("Saved by", ", ".join([origin.source, origin.precision, *sizes]))]
    lines += [("Weight gradient norm", number(summary.norm))] if summary.norm is not None else []
    order = "in forward, then backward" if "activation" in origin.kinds else "in backward order"
    return [*lines, (f"First non-finite {order}", summary.first_nonfinite or "none")]


def share(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})" if count else "0"


def show_text(summary: Summary, *, every_tensor: bool = False) -> str:
    lines = [printable(summary.path) + ("" if summary.step is None else f", step {summary.step}"), ""]
    lines += _table([(f"{label}:", text) for label, text in show_heading(summary)], range(0))
    rows = [("tensor" if every_tensor else "layer", "kind", "elements", "norm", "largest", "zeros", "non-finite")]
    for row in summary.tensors if every_tensor else summary.layers:
        counts = share(row.zeros, row.numel), share(row.nonfinite, row.numel)
        rows.append((row.name, row.kind, f"{row.numel:,}", number(row.norm), number(row.max_abs), *counts))
    lines += ["", *_table(rows, range(2, 7))]
    return _ended(lines, [*(f"Left out: {text}." for text in by_reason(summary.left_out)), *summary.notes])


def _ended(lines: list[str], notes: Sequence[str]) -> str:
    return "\n".join(line.rstrip() for line in [*lines, *([""] if notes else []), *map(printable, notes)])

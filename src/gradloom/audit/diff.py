"""`diff`: compare two saved steps, or two runs."""

import math

from gradloom.audit.compare.compare import Rules, compare
from gradloom.audit.compare.findings import Comparison
from gradloom.audit.dump.gradients import Gradients
from gradloom.audit.dump.load import DumpSource, SavedSteps, find_steps
from gradloom.audit.dump.names import NameFilter, Patterns
from gradloom.audit.dump.statistics import host_threads
from gradloom.audit.render.text import diff_text
from gradloom.core.comparison import DUMPS
from gradloom.core.errors import UsageError

_SHORT_NAMES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Report(Comparison):
    """What `diff` and `verify` return."""

    def to_html(self) -> str:
        """One self-contained page."""
        from gradloom.audit.render.page import diff_page

        return diff_page(self)

    def __str__(self) -> str:
        return diff_text(self)

    __repr__ = __str__


def diff(
    a: DumpSource,
    b: DumpSource,
    *,
    step: int | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    precision: str | None = None,
    rtol: float | None = None,
) -> Report:
    """Compare B's gradients with A's, and locate the first difference. Memory stays near one tensor's size.

    Args:
        a: The reference: the folder of a step or of a run, ours or Megatron-LM's, or what `load_gradients` returned.
        b: The same, for the run in question. Runs are compared at the steps that both saved.
        step: Compare only this step of a run.
        include: Compare only tensors whose name, or that of a module around them, matches one of these globs.
        exclude: Skip those that match one of these.
        precision: Whose rounding to allow: fp64, fp32, tf32, fp16 or bf16. By default the coarser of the two steps'.
        rtol: The relative error to allow for each tensor, in place of the precision's.

    Raises:
        UsageError: A dump is damaged, or the two have nothing to compare.
    """
    if precision is not None and (precision := _SHORT_NAMES.get(precision, precision)) not in DUMPS:
        raise UsageError(f"precision must be fp64, fp32, tf32, fp16 or bf16, not {precision!r}.")
    if rtol is not None and not 0 <= rtol < math.inf:
        raise UsageError(f"rtol must be a number from 0 up, not {rtol!r}.")
    rules = Rules(names=NameFilter.of(include, exclude), precision=precision, relative=rtol)
    first = find_steps(a)
    second = find_steps(b)
    numbers, notes = _steps_to_compare(first, second, step)
    steps = []
    for number in numbers:
        x = first.open(number)
        y = second.open(number)
        notes += [*x.notes, *y.notes, *_notes(x, y)]
        with host_threads(1):
            steps.append(compare(x, y, rules))
        if steps[-1].differs:
            break
    return Report(a=first.path, b=second.path, steps=tuple(steps), notes=tuple(dict.fromkeys(notes)))


def _steps_to_compare(a: SavedSteps, b: SavedSteps, step: int | None) -> tuple[list[int | None], list[str]]:
    if step is not None:
        return [step], []
    if not (a.is_run and b.is_run):
        run, lone = (a, b) if a.is_run else (b, a)
        return (list(lone.openers) if run.is_run else [None]), []
    common = [number for number in a.openers if number in b.openers]
    if not common:
        raise UsageError(
            f"The runs have no saved step in common: {a.path} holds {a}, and {b.path} {b}. "
            "To compare different steps, name their folders."
        )
    extra = [(len(side.openers) - len(common), label) for side, label in ((a, "A"), (b, "B"))]
    return common, [f"Steps that only {label} saved were not compared: {count}." for count, label in extra if count]


def _notes(a: Gradients, b: Gradients) -> list[str]:
    if any(saved.read is None for side in (a, b) for saved in side.saved):
        return ["With statistics only, errors are estimated from sketches, and regions can't be located."]
    return []

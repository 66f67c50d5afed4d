"""Finding saved steps under a path, and opening them."""

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradloom.audit.dump.gradients import Gradients
from gradloom.audit.dump.manifest import MANIFEST, read_dump
from gradloom.audit.dump.megatron import RANK_FILE, read_megatron
from gradloom.audit.dump.names import TensorKind
from gradloom.core.errors import UsageError

DumpSource = str | os.PathLike[str] | Gradients
_STEP = re.compile(r"(?:step|iter)_(\d+)")
_MEGATRON_KINDS: dict[str, TensorKind] = {"wgrads": "wgrad", "dgrads": "dgrad"}


@dataclass(frozen=True, kw_only=True)
class SavedSteps:
    """The steps saved under a path, not yet opened. A lone step may have no number."""

    path: str
    openers: dict[int | None, Callable[[], Gradients]]
    is_run: bool

    def open(self, step: int | None = None) -> Gradients:
        if len(self.openers) == 1 and (step is None or None in self.openers):
            return next(iter(self.openers.values()))()
        if step not in self.openers:
            problem = "Choose one" if step is None else f"There is no step {step}"
            raise UsageError(f"{self.path} holds {self}. {problem}.")
        return self.openers[step]()

    def __str__(self) -> str:
        numbers = [str(step) for step in self.openers]
        shown = numbers if len(numbers) <= 8 else [*numbers[:4], "...", *numbers[-2:]]
        return f"{'steps' if len(numbers) > 1 else 'step'} {', '.join(shown)}"


def load_gradients(path: str | os.PathLike[str], step: int | None = None) -> Gradients:
    """Open one step saved by `capture` or by Megatron-LM. Tensors are unsharded, and are read when they are looked up.

    `path` is a step's folder or a run's. `step` chooses among the steps of a run that has several.
    """
    gradients = find_steps(path).open(step)
    if gradients.origin.source == "megatron" and gradients.left_out:
        name, reason = next(iter(gradients.left_out.items()))
        warnings.warn(f"{name} {reason}. See .left_out; the shards are named '<name>@<file>'.", stacklevel=2)
    return gradients


def find_steps(source: DumpSource) -> SavedSteps:
    if isinstance(source, Gradients):
        return SavedSteps(path=source.path, openers={source.step: lambda: source}, is_run=False)
    path = Path(source).expanduser()
    try:
        if not path.is_dir():
            problem = "is a file" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Name the folder of a saved step, or of a run.")
        if opener := _one_step(path):
            return SavedSteps(path=str(path), openers={_number(path): opener}, is_run=False)
        openers = _run(path)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error}.") from None
    if not openers:
        raise UsageError(
            f"{path} holds no saved gradients: no {MANIFEST}, no gradients/step_* and no Megatron-LM wgrads/iter_*. "
            "Save some with gradloom.capture, or train with --save-wgrads-interval."
        )
    return SavedSteps(path=str(path), openers={step: openers[step] for step in sorted(openers)}, is_run=True)


def _number(folder: Path) -> int | None:
    match = _STEP.fullmatch(folder.resolve().name) or _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def _numbered(folder: Path) -> dict[int, Path]:
    children = folder.iterdir() if folder.is_dir() else ()
    return {int(match[1]): child for child in children if (match := _STEP.fullmatch(child.name)) and child.is_dir()}


def _one_step(folder: Path) -> Callable[[], Gradients] | None:
    if (folder / MANIFEST).exists():
        return partial(read_dump, folder, _number(folder))
    if any(RANK_FILE.fullmatch(file.name) for file in folder.iterdir()):
        kind = _MEGATRON_KINDS.get(folder.resolve().parent.name)
        if kind is None:
            raise UsageError(f"{folder} is not inside a folder named wgrads or dgrads, where Megatron-LM saves those.")
        return partial(read_megatron, {kind: folder}, str(folder), _number(folder))
    return None


def _run(path: Path) -> dict[int, Callable[[], Gradients]]:
    for folder in (path / "gradients", path):
        if steps := _numbered(folder):
            openers = {step: _one_step(child) for step, child in steps.items()}
            if any(openers.values()):
                # A step that lost its manifest must fail when it is opened, not vanish from the run.
                return {step: opener or partial(read_dump, steps[step], step) for step, opener in openers.items()}
    by_step: dict[int, dict[TensorKind, Path]] = {}
    for label, kind in _MEGATRON_KINDS.items():
        for step, child in _numbered(path / label).items():
            by_step.setdefault(step, {})[kind] = child
    return {step: partial(read_megatron, folders, str(path), step) for step, folders in by_step.items()}

"""The judging half of `verify`: repeat the engine's step in plain PyTorch, and compare the two.

The reference computes in fp32, or in fp64 if the engine does. How far the engine may be from it depends on the engine's
dtype. In fp32 the tolerance is fixed, and a narrow miss is judged again beside the reference's own distance from fp64.
In bf16 and FP8 the reference also runs in bf16, and each tensor's tolerance follows from the distance between its runs.
If the gradients pass, both sides' optimizers must then make the same update from them.
"""

import glob
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.audit.compare.compare import NORM, Rules, compare
from gradloom.audit.compare.findings import StepDiff, TensorDiff
from gradloom.audit.compare.measure import Distance, factor_error, measure_all
from gradloom.audit.dump.gradients import Gradients, Saved
from gradloom.audit.dump.names import NameFilter, TensorKind, is_routing
from gradloom.audit.dump.statistics import finite_norm, host_threads
from gradloom.audit.verify.memory import OnDisk
from gradloom.audit.verify.plain import (
    MUON_TOLERANCE,
    LossFn,
    PlainMuon,
    in_dtypes,
    in_fp64,
    plain_step,
    set_clipped_gradients,
)
from gradloom.audit.verify.quantised import unquantised
from gradloom.audit.verify.routing import Routing, choices_of
from gradloom.core.comparison import (
    BESIDE_PLAIN_BF16,
    BESIDE_PLAIN_FP8,
    BESIDE_PLAIN_FP32,
    DUMPS,
    Tolerance,
    update_tolerance,
)

LABELS = ("plain", "ours")
_NEAR_MISS = 100.0
_MOST_PATTERNS = 200
_FEW_ELEMENTS = 64
_NEAR_TIES = {"fp32": 1e-3, "bf16": 0.25, "fp8": 1.0}
_STRAY_CHOICES = 8
"""How many of a layer's near ties may fall otherwise in bf16, even if plain PyTorch happened to have none."""


@dataclass(frozen=True, kw_only=True)
class EngineOutcome:
    """What the engine did in one step."""

    step: int
    batches: Sequence[Any]
    """The micro-batches of all data ranks, in order."""
    saved: Gradients
    scalars: dict[str, float]
    gradients: dict[str, Tensor]
    """The full gradients, before clipping."""
    weights: OnDisk
    """The masters, after the update."""
    gemms: Sequence[TensorDiff]
    """Under FP8, each checked by itself."""


@dataclass(frozen=True, kw_only=True)
class ReferenceRun:
    model: nn.Module
    optimizers: Sequence[torch.optim.Optimizer]
    loss_fn: LossFn
    max_norm: float | None
    names: NameFilter
    dtypes: Mapping[str, torch.dtype]
    """The engine's compute dtype of each parameter."""
    fp8: bool
    """Whether the model is `quantised`."""
    threads: int
    """The host threads for the model and its optimizer."""
    fp32_tolerance: float | None = None
    """The relative error to allow for what is computed in fp32, in place of the usual one."""

    def judge(self, ours: EngineOutcome, folder: Path) -> StepDiff:
        # In fp32 one choice in a thousand may be a tie.
        ties = {name: _of_choices(1 + 1e-3 * int(chosen.sum())) for name, chosen in choices_of(ours.saved).items()}
        rules = Rules(labels=LABELS, names=self.names, allowed=ties)
        plain = self._run(self.model, ours, folder / "plain")
        captured = _with_scalars(ours.saved, ours.scalars)
        coarsest = max(self.dtypes.values(), key=lambda dtype: torch.finfo(dtype).eps)
        if self.fp8:
            return self._with_updates(self._judge_fp8(plain, captured, rules, ours, folder), ours, captured)
        if coarsest == torch.bfloat16:
            rough = self._run(in_dtypes(self.model, self.dtypes, coarsest), ours, folder / "plain-bf16")
            return self._with_updates(
                _compare_calibrated(plain, rough, captured, rules, BESIDE_PLAIN_BF16), ours, captured
            )
        rules = replace(rules, relative=self.fp32_tolerance)
        result = compare(plain, captured, rules)
        if coarsest == torch.float32 and result.different and all(t.excess < _NEAR_MISS for t in result.different):
            result = self._judge_near_miss(plain, captured, rules, result, ours, folder)
        return self._with_updates(result, ours, captured)

    def _judge_near_miss(
        self, plain: Gradients, captured: Gradients, rules: Rules, first: StepDiff, ours: EngineOutcome, folder: Path
    ) -> StepDiff:
        """A deep model can magnify fp32's rounding beyond the usual tolerance. This measures how far."""
        # A scalar's tolerance follows from all gradients, and many patterns are slow to match.
        few = len(first.different) <= _MOST_PATTERNS and all(t.kind != "scalar" for t in first.different)
        names = NameFilter(include=tuple(glob.escape(t.name) for t in first.different)) if few else self.names
        double = in_dtypes(self.model, dict.fromkeys(self.dtypes, torch.float64), torch.float64)
        wide = replace(self, loss_fn=partial(in_fp64, self.loss_fn), names=names)
        more = _calibrated(_distances(plain, wide._run(double, ours, folder / "plain-fp64")), BESIDE_PLAIN_FP32)
        usual = {t.name: (t.tolerance or 0) * max(t.norm_a or 0, t.norm_b or 0) for t in first.tensors}
        rules = replace(
            rules, allowed={**rules.allowed} | {name: usual[name] + more[name] for name in usual.keys() & more.keys()}
        )
        if not few or (again := compare(plain, captured, replace(rules, names=names))).differs:
            return compare(plain, captured, rules)
        passed = {tensor.name: tensor for tensor in again.tensors}
        return replace(first, tensors=tuple(passed.get(t.name, t) for t in first.tensors), hint=None)

    def _judge_fp8(
        self, plain: Gradients, captured: Gradients, rules: Rules, ours: EngineOutcome, folder: Path
    ) -> StepDiff:
        """In any dtype, some values round the other way than the reference's. In bf16 the most do."""
        dtypes = self.dtypes if torch.bfloat16 in self.dtypes.values() else dict.fromkeys(self.dtypes, torch.bfloat16)
        narrow = in_dtypes(self.model, dtypes, torch.bfloat16)
        rough = self._run(narrow, ours, folder / "plain-bf16")
        wide = self._run(unquantised(narrow), ours, folder / "plain-bf16-without-fp8")
        result = _compare_calibrated(plain, rough, captured, rules, BESIDE_PLAIN_FP8)
        others = {saved.name: saved for saved in wide.saved}
        pairs = ((others[saved.name], saved) for saved in captured.saved if saved.name in others)
        apart = {name: size.error / size.norm for name, size in measure_all(pairs).items() if size.norm}
        tensors = [replace(tensor, from_bf16=apart.get(tensor.name)) for tensor in result.tensors]
        # A wrong GEMM is the cause of whatever else differs.
        return replace(result, precision="FP8", tensors=(*ours.gemms, *tensors))

    def _with_updates(self, result: StepDiff, ours: EngineOutcome, captured: Gradients) -> StepDiff:
        if result.differs:
            return result
        updates = self._updates(ours, captured)
        heat_maps = updates.heat_maps if updates.differs else result.heat_maps
        return replace(result, tensors=result.tensors + updates.tensors, hint=updates.hint, heat_maps=heat_maps)

    def _run(self, model: nn.Module, ours: EngineOutcome, folder: Path) -> Gradients:
        path = folder / f"step_{ours.step:07d}"
        near = _NEAR_TIES["fp8" if self.fp8 else "bf16" if torch.bfloat16 in self.dtypes.values() else "fp32"]
        count = ours.scalars["count"]
        routing = Routing(choices_of(ours.saved), near)
        with host_threads(self.threads):
            return _with_scalars(*plain_step(model, self.loss_fn, ours.batches, path, count, self.names, routing))

    def _updates(self, ours: EngineOutcome, like: Gradients) -> StepDiff:
        """Both optimizers get the engine's gradients, which have just passed. The next step starts from its weights.

        Adam turns the rounding error of a gradient near zero into a full-size step, so two runs that each used their
        own gradients would drift apart without a fault in either.
        """
        trainable = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        with closing(OnDisk(trainable.items())) as before:
            with host_threads(self.threads):
                set_clipped_gradients(self.model, ours.gradients, self.max_norm)
                for optimizer in self.optimizers:
                    optimizer.step()
            self.model.zero_grad()
            muons = [optimizer for optimizer in self.optimizers if isinstance(optimizer, PlainMuon)]
            by_muon = {id(param) for muon in muons for group in muon.param_groups for param in group["params"]}
            usual = self.fp32_tolerance or DUMPS["float32"].relative
            relative = {name: MUON_TOLERANCE if id(param) in by_muon else usual for name, param in trainable.items()}
            result = _compare_updates(before, trainable, ours.weights, like, relative)
        with torch.no_grad():
            for name, param in trainable.items():
                param.copy_(ours.weights[name])
        return result


def _compare_calibrated(
    plain: Gradients, rough: Gradients, ours: Gradients, rules: Rules, tolerance: Tolerance
) -> StepDiff:
    """Compare with tolerances that follow from the distance between plain fp32 and plain bf16, `rough`."""
    measured = _distances(plain, rough)
    allowed_factor = BESIDE_PLAIN_BF16.margin * factor_error(measured)
    rules = replace(rules, allowed=_calibrated(measured, tolerance), allowed_factor=allowed_factor)
    result = compare(plain, ours, rules)
    # However wide its tolerance is, a tensor may be all zeros only if it is in plain bf16 too.
    zeros = {tensor.name for tensor in result.tensors if tensor.unchecked and tensor.norm_b == 0}
    lost = {saved.name: 0.0 for saved in rough.saved if saved.name in zeros and saved.statistics().nonzeros}
    if not lost:
        return result
    return compare(plain, ours, replace(rules, allowed={**rules.allowed, **lost}))


def _compare_updates(
    before: Mapping[str, Tensor],
    plain: Mapping[str, Tensor],
    ours: Mapping[str, Tensor],
    like: Gradients,
    relative: Mapping[str, float],
) -> StepDiff:
    def change(weights: Mapping[str, Tensor], name: str) -> Tensor:
        return weights[name].detach().cpu() - before[name]

    def updates(weights: Mapping[str, Tensor]) -> Gradients:
        saved = [
            Saved(name=f"{name}/update", kind="weight", shape=tuple(new.shape), read=partial(change, weights, name))
            for name, new in plain.items()
        ]
        return replace(like, saved=saved)

    allowed = {}
    for name, new in plain.items():
        tolerance = update_tolerance(relative[name], new.dtype)
        allowed[f"{name}/update"] = tolerance.allowed(finite_norm(change(plain, name)), finite_norm(before[name]))
    return compare(updates(plain), updates(ours), Rules(labels=LABELS, precision="float32", allowed=allowed))


def _with_scalars(gradients: Gradients, scalars: Mapping[str, float]) -> Gradients:
    kind: TensorKind = "scalar"
    saved = {
        name: Saved(name=name, kind=kind, shape=(), read=partial(torch.tensor, value, dtype=torch.float64))
        for name, value in scalars.items()
    }
    norm = saved.pop(NORM)
    forward = len(gradients.activations)
    return replace(gradients, saved=[*gradients.saved[:forward], *saved.values(), *gradients.saved[forward:], norm])


def _of_choices(count: float) -> float:
    """The distance between two routings that differ in this many choices."""
    return math.sqrt(2 * count)


def _distances(plain: Gradients, other: Gradients) -> list[tuple[Saved, Distance]]:
    others = {saved.name: saved for saved in other.saved}
    by_name = measure_all((saved, others[saved.name]) for saved in plain.saved if saved.name in others)
    return [(saved, by_name[saved.name]) for saved in plain.saved if saved.name in by_name]


def _calibrated(measured: Sequence[tuple[Saved, Distance]], tolerance: Tolerance) -> dict[str, float]:
    """The distance to allow for each tensor, from that between two plain runs in different dtypes."""
    shares = [noise.error / noise.norm for saved, noise in measured if saved.kind in ("wgrad", "dgrad") and noise.norm]
    usual_share = statistics.median(shares or [0.0])
    # One draw says little about a tensor of a few elements. It gets the usual margin, and at least the usual noise.
    for_small = Tolerance(tolerance.relative)
    allowed = {}
    for saved, noise in measured:
        if is_routing(saved.name):
            strays = 0 if tolerance is BESIDE_PLAIN_FP32 else _STRAY_CHOICES
            allowed[saved.name] = _of_choices(for_small.margin * noise.error**2 / 2 + strays)
        elif noise.numel >= _FEW_ELEMENTS:
            allowed[saved.name] = tolerance.allowed(noise.norm, noise=noise.error)
        elif saved.kind == "scalar":
            allowed[saved.name] = for_small.allowed(noise.norm, noise=noise.error)
        else:
            allowed[saved.name] = for_small.allowed(noise.norm, noise=max(noise.error, usual_share * noise.norm))
    allowed[NORM] += math.hypot(*(noise.error for saved, noise in measured if saved.kind == "wgrad"))
    allowed["count"] = 1e-6 * next(noise.norm for saved, noise in measured if saved.name == "count")
    return allowed

"""The list of checks. The basic ones come first, so that a run that is short of time loses the least."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.doctor import gradients, speed
from gradloom.doctor.worker import CheckJob
from gradloom.fp8.choice import RECIPES

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_COMPILING_SECONDS = 120.0
_AUTOTUNING_SECONDS = 600.0
_MOST_TP = 8


@dataclass(frozen=True)
class Check:
    name: str
    job: CheckJob
    seconds: float = 45.0
    needs: tuple[str, ...] = ()
    """The check is skipped if a worker says that it lacks one of these."""
    skip: str | None = None
    """Why the number of ranks rules it out."""


def all_checks(size: int, per_node: int) -> list[Check]:
    alone = "needs at least 2 ranks" if size == 1 else None
    divisors = [n for n in range(2, size + 1) if size % n == 0] or [2]
    # As a real job would: shard layers within a node, and keep one replica on each.
    inner = max((n for n in divisors if n <= _MOST_TP and per_node % n == 0), default=divisors[0])
    replicas = size // per_node if size // per_node in divisors else divisors[0]
    no_tp = alone or (f"no tp of at most {_MOST_TP} divides {size} ranks" if inner > _MOST_TP else None)
    no_2d = no_tp or ("needs at least 4 ranks, and not a prime number of them" if len(divisors) == 1 else None)
    zero3 = Layout(zero=3)
    tp = Layout(tp=inner)
    sequence = Layout(tp=inner, sequence_parallel=True)
    fast = dict.fromkeys(("compile", "merge_gemms", "kernels", "cuda_graph"), True)
    return [
        Check("gemm", speed.gemm, needs=("own_device",)),
        *_kernels(),
        *(Check(kind, partial(speed.link, kind=kind), skip=alone) for kind in speed.COLLECTIVES),
        *(check for zero in range(4) for check in _steps(f"zero{zero}", Layout(zero=zero))),
        *_steps("replicas", Layout(zero=3, replicas=replicas), alone),
        *_steps("weight-shards", Layout(weight_shards=inner), alone),
        *_steps("tp", tp, no_tp),
        *_steps("tp-overlap", tp, no_tp, tp_overlap=True),
        *_steps("tp-sequence", sequence, no_tp),
        *_steps("tp-sequence-overlap", sequence, no_tp, tp_overlap=True),
        *_steps("tp-zero3", Layout(zero=3, tp=divisors[0], sequence_parallel=True), no_2d),
        *_steps("cp", Layout(zero=3, cp=inner), alone),
        *_steps("ep", Layout(zero=3, ep=inner), alone),
        *_steps("pp", Layout(pp=divisors[0]), alone, pp_schedule="zbv"),
        *_steps("merge-gemms", zero3, merge_gemms=True),
        *_steps("packed", zero3, packed=True),
        *_steps("cp-packed", Layout(zero=3, cp=inner), alone, packed=True),
        *_attention(),
        Check("step-speed", speed.step, needs=("own_device",)),
        *_steps("kernels", zero3, kernels=True),
        *_steps("cuda-graph", zero3, cuda_graph=True),
        *_steps("cuda-graph-zero1", Layout(zero=1), dtypes=["bf16"], cuda_graph=True),
        *_steps("cuda-graph-tp", sequence, no_tp, dtypes=["bf16"], cuda_graph=True, tp_overlap=True),
        *(Check(f"fp8-gemm/{x}", partial(speed.fp8_gemm, recipe=x), _COMPILING_SECONDS, ("fp8",)) for x in RECIPES),
        *(check for x in RECIPES for check in _steps(f"fp8-{x}", zero3, dtypes=["bf16"], fp8=x, fp8_include="*_proj")),
        *_steps("compile", zero3, compile=True),
        *_steps("all-fast-paths", zero3, None, ["bf16"], **fast),
        *_recurrences(),
    ]


def _steps(
    name: str, layout: Layout, skip: str | None = None, dtypes: Sequence[str] = tuple(_DTYPES), **options: Any
) -> Iterator[Check]:
    seconds = _COMPILING_SECONDS if options.keys() & {"compile", "kernels"} else Check.seconds
    for dtype in dtypes:
        job = partial(gradients.steps, layout=layout, dtype=_DTYPES[dtype], **options)
        yield Check(f"{name}/{dtype}", job, seconds, (dtype, *options), skip)


def _kernels() -> Iterator[Check]:
    for name in gradients.KERNELS:
        for label, dtype in _DTYPES.items():
            if (name, label) == ("grouped-wgrad", "fp32"):  # It is used only in bf16.
                continue
            job = partial(gradients.kernel, name=name, dtype=dtype)
            yield Check(f"kernel-{name}/{label}", job, _COMPILING_SECONDS, (label, "kernels"))


def _recurrences() -> Iterator[Check]:
    for name, use in gradients.RECURRENCES.items():
        job = partial(gradients.recurrence, use=use)
        yield Check(f"kernel-fla-{name}/bf16", job, _AUTOTUNING_SECONDS, ("bf16", "kernels", "fla"))


def _attention() -> Iterator[Check]:
    for name, case in gradients.ATTENTION.items():
        needs = ("bf16", "flash4") if case.flash4 else ("bf16",)
        yield Check(f"attention-{name}/bf16", partial(gradients.attention, case=case), _COMPILING_SECONDS, needs)


def select(checks: list[Check], include: Sequence[str], exclude: Sequence[str]) -> list[Check]:
    def matches(check: Check, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(name, p) for name in (check.name, check.name.partition("/")[0]) for p in patterns)

    for flag, patterns in (("--include", include), ("--exclude", exclude)):
        for pattern in patterns:
            if not any(matches(check, [pattern]) for check in checks):
                names = ", ".join(dict.fromkeys(check.name.partition("/")[0] for check in checks))
                raise UsageError(f"{flag} {pattern} matches no check. They are {names}.")
    chosen = [check for check in checks if matches(check, include or ["*"]) and not matches(check, exclude)]
    if not chosen:
        raise UsageError("--exclude leaves no check to run.")
    return chosen

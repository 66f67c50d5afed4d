"""`gradloom plan`."""

import json
import sys
import textwrap
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import tyro

from gradloom.planner.config import PlanConfig

if TYPE_CHECKING:
    from gradloom.planner.plan import Estimate, Shortlist

_SHOWN = 24
_WIDTH = 118
_GROUPS = {
    "weights": ("weights",),
    "grads": ("gradients",),
    "optim": ("masters", "moments"),
    "buffers": ("gathered", "staging", "wire_scratch"),
    "activ.": ("activations", "workspace"),
}


@dataclass(frozen=True, kw_only=True)
class _Flags(PlanConfig):
    def __post_init__(self) -> None:
        """Checked afterwards, so that its errors read like all others."""


def main(argv: list[str]) -> int:
    about = " ".join((PlanConfig.__doc__ or "").split())
    flags = tyro.cli(_Flags, args=argv, prog="gradloom plan", description=about, config=(tyro.conf.DisallowNone,))
    config = PlanConfig(**vars(flags))
    from gradloom.planner.plan import make_plan

    plan = make_plan(config)
    print(json.dumps(as_json(plan), indent=1) if config.json else as_text(plan))
    if not plan.estimates[0].fits:
        print(_no_fit(plan), file=sys.stderr)
        return 1
    return 0


def as_json(plan: "Shortlist") -> dict[str, Any]:
    best = plan.estimates[0]
    return {
        "version": 1,
        "settings": {name: value for name, value in asdict(plan.config).items() if name not in ("all", "json")},
        "parameters": plan.parameters,
        "trainable": plan.trainable,
        "best": plan.flags(best) if best.fits else None,
        "layouts": [asdict(e) | {"total_memory": e.total_memory, "flags": plan.flags(e)} for e in plan.estimates],
        "left_out": plan.left_out,
        "assumptions": plan.assumptions,
    }


def as_text(plan: "Shortlist") -> str:
    config, best = plan.config, plan.estimates[0]
    tokens = (config.global_batch_size or 0) * (config.seq_len or 0)
    trained = f" ({_count(plan.trainable)} trained)" if plan.trainable != plan.parameters else ""
    shown = plan.estimates if config.all or len(plan.estimates) <= _SHOWN else _best_of_each_kind(plan.estimates)
    lines = [
        f"{config.model}: {_count(plan.parameters)} parameters{trained} in {config.dtype} on {config.gpus:,} x "
        f"{config.hardware.name}. A step is {config.global_batch_size:,} samples of {config.seq_len:,} tokens.",
        "",
        *_table(shown),
        "",
    ]
    if len(shown) < len(plan.estimates):
        fitting = sum(estimate.fits for estimate in plan.estimates)
        lines += [
            f"These are the best of each kind of {len(plan.estimates):,} layouts; {fitting:,} fit. --all shows all."
        ]
    for title, items in (("Left out:", plan.left_out), ("Assumptions:", plan.assumptions)):
        lines += [title] * bool(items)
        lines += [textwrap.fill(item, _WIDTH, initial_indent="  - ", subsequent_indent="    ") for item in items]
    if best.fits:
        nodes = -(-config.gpus // config.gpus_per_node)
        lines += [
            "",
            f"Best: about {_figure(best.step_seconds)} s a step, {tokens / best.step_seconds:,.0f} tokens/s, in "
            f"{_figure(best.total_memory / 2**30)} GiB"
            + f", with {_figure(best.host_memory / 2**30)} GiB a GPU pinned on the host" * bool(best.host_memory)
            + ". Add your --data"
            + (f", and start it with torchrun on {nodes:,} nodes:" if nodes > 1 else ":"),
            f"  gradloom train {plan.flags(best)}",
        ]
    return "\n".join(lines)


def _best_of_each_kind(estimates: list["Estimate"]) -> list["Estimate"]:
    best: dict[Any, Estimate] = {}
    for estimate in estimates:
        layout = estimate.layout
        best.setdefault((layout.tp, None if layout.weight_shards > 1 else layout.zero), estimate)
    return list(best.values())


def _table(estimates: list["Estimate"]) -> list[str]:
    rows = [
        ["zero", "replicas", "tp", "w.shards", "micro", "recompute", *_GROUPS, "total", "node", "network", "step s"]
    ]
    for estimate in estimates:
        layout = estimate.layout
        sizes = [sum(estimate.memory[name] for name in names) for names in _GROUPS.values()]
        sizes += [estimate.total_memory, *estimate.sent_by_link.values()]
        settings = [
            layout.zero,
            layout.replicas,
            f"{layout.tp}{'+sp' * layout.sequence_parallel}",
            layout.weight_shards,
        ]
        settings += [estimate.micro_batch_size, estimate.recompute]
        time = _figure(estimate.step_seconds) if estimate.fits else "no fit"
        rows.append([*map(str, settings), *(_figure(size / 2**30) for size in sizes), time])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def above(title: str, columns: slice) -> str:
        return title.center(sum(widths[columns]) + 2 * (len(widths[columns]) - 1), "-" if title else " ")

    titles = [above("", slice(6)), above(" GiB on each GPU ", slice(6, 12)), above(" GiB sent ", slice(12, 14))]
    return ["  ".join(titles), *("  ".join(map(str.rjust, row, widths)) for row in rows)]


def _no_fit(plan: "Shortlist") -> str:
    config, smallest = plan.config, plan.estimates[0]
    passing = smallest.memory["activations"] + smallest.memory["workspace"]
    remedy = "a larger --cp, a shorter --seq-len" if 2 * passing > smallest.total_memory else "more GPUs"
    if not config.lora_rank:
        remedy += " or --lora-rank"
    return (
        f"No layout fits: the smallest needs {_figure(smallest.total_memory / 2**30)} GiB, too much for a GPU of "
        f"{config.hardware.memory_gib:g}. Try {remedy}, and leave out any other layout flags."
    )


def _figure(value: float) -> str:
    return "0" if not value else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def _count(number: int) -> str:
    unit = next(((size, name) for size, name in ((10**9, "B"), (10**6, "M")) if number >= size), None)
    return f"{number:,}" if unit is None else _figure(number / unit[0]) + unit[1]

"""`python -m benchmarks [SUITE ...]`"""

import json
import os
import platform
import sys
from dataclasses import asdict
from functools import partial

import tyro

from benchmarks.options import CPU_SUITES, GPU_SUITES, MODELLED_SUITES, Options
from benchmarks.report import Report


def _trl(options: Options) -> Report:
    from benchmarks import trl_trainers  # No other suite needs TRL.

    return trl_trainers.throughput(options)


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a row could not run."""
    options = tyro.cli(Options, args=argv, prog="python -m benchmarks", config=(tyro.conf.DisallowNone,))

    import torch
    import transformers

    from benchmarks import (
        attention,
        cpu,
        fitting,
        fp8,
        gpu,
        images,
        learning,
        long_context,
        mixtures,
        pipelines,
        plans,
        preferences,
        qlora,
        skipping,
        trainers,
    )
    from tests.cuda import null

    has_gpu = torch.cuda.is_available()
    names = options.suites or (MODELLED_SUITES if null.LOADED else GPU_SUITES if has_gpu else CPU_SUITES)
    if not null.LOADED and (wanting := [name for name in names if name in MODELLED_SUITES]):
        print(f"The suite {wanting[0]} needs the null driver: run `make bench-modelled`.", file=sys.stderr)
        return 2
    if not has_gpu and not options.tiny and (wanting := [name for name in names if name in GPU_SUITES]):
        print(f"The suite {wanting[0]} needs a GPU. Add --tiny for a dry run on the CPU.", file=sys.stderr)
        return 2
    if has_gpu and options.nproc > torch.cuda.device_count():
        print(f"--nproc {options.nproc} is more than the {torch.cuda.device_count()} GPUs here.", file=sys.stderr)
        return 2
    suites = {"cpu": cpu.throughput, "overhead": cpu.overhead, "memory": cpu.memory, "save": cpu.save_pause}
    for size in ("135m", "1b", "1b-packed"):
        suites |= {size: partial(gpu.throughput, size, 0), f"{size}-fake8": partial(gpu.throughput, size, 8)}
    suites |= {"curve": gpu.curve, "trainer": trainers.throughput, "packed": long_context.packed_on_cpu}
    suites |= {"mixture": mixtures.throughput, "pipeline": pipelines.throughput, "plan-speed": plans.speed}
    suites |= {
        "attention": attention.kernels,
        "trl": _trl,
        "dpo-trainer": preferences.dpo_trainer,
        "images": images.throughput,
        "skipping": partial(skipping.measured, "post-cpu"),
        "1b-skipping": partial(skipping.measured, "1b"),
        "qlora": qlora.measured,
        "plan-time": plans.answer_time,
        "fit-cost": fitting.cost,
        "fp8": fp8.on_a_gpu,
        "fp8-loss": learning.fp8_loss,
        "muon-loss": learning.muon_loss,
    }
    if null.LOADED:
        from benchmarks import hybrids, modelled

        suites |= {"calibration": modelled.calibration, "1b-modelled": modelled.throughput, "idle": modelled.idle}
        suites |= {"host": modelled.host, "dpo": modelled.dpo, "muon": modelled.muon, "fp8-modelled": fp8.modelled}
        suites |= {"skipping-modelled": skipping.modelled, "qlora-modelled": qlora.modelled}
        suites |= {"stream": preferences.streaming, "qlora-memory": qlora.memory}
        suites |= {"fit-limits": fitting.limits, "fit-unaided": fitting.unaided}
        suites |= {"packed-gpu": long_context.packed, "context": long_context.context}
        suites |= {"hybrid-blocks": hybrids.blocks, "hybrid-context": hybrids.context}
        suites |= {"experts": mixtures.modelled_experts, "stages": pipelines.stages, "plan-memory": plans.memory}

    card = f", {torch.cuda.get_device_name()}" if has_gpu else ""
    machine = f"{os.cpu_count()} {platform.machine()} cores{card}"
    machine += f"; torch {torch.__version__}, transformers {transformers.__version__}"
    print(machine + (". A dry run: the numbers mean nothing." if options.tiny else ""))
    reports = {}
    for name in names:
        report = reports[name] = suites[name](options)
        report.show()
        if options.json:
            results = {"machine": machine, "tiny": options.tiny, "suites": {n: asdict(r) for n, r in reports.items()}}
            options.json.write_text(json.dumps(results, indent=1))
    return int(any(report.failures or not report.rows for report in reports.values()))


if __name__ == "__main__":
    sys.exit(main())

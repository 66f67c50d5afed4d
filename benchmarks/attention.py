"""The `attention` suite: forward and backward of each of gradloom's kernels, on the batches that it serves."""

import statistics
from dataclasses import replace
from types import ModuleType

import torch

from benchmarks.options import Options
from benchmarks.report import Report
from gradloom.attention import cudnn, flash, flash4, flex, function, tiles
from gradloom.attention.checks import Case
from gradloom.core.clock import timed

_LLAMA = Case(heads=32, kv_heads=8, width=128, length=4096)
BATCHES = {
    "heads of 64": replace(_LLAMA, width=64),
    "heads of 128": _LLAMA,
    "left-padded": replace(_LLAMA, padding="left"),
    "under cp": replace(_LLAMA, length=8192, queries=2048),
    "packed, heads of 64": replace(_LLAMA, width=64, mean_document=900),
    "packed, heads of 128": replace(_LLAMA, mean_document=900),
    "soft cap, heads of 256": Case(heads=16, kv_heads=8, width=256, length=4096, softcap=50.0),
    "heads of 512": Case(heads=8, kv_heads=2, width=512, length=4096),
}
_REPEATS = 5


def kernels(options: Options) -> Report:
    report = Report("attention: forward and backward of 2 sequences; TFLOP/s count only the scores that are visible")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    for batch, case in options.choose(BATCHES).items():
        if options.tiny:
            case = replace(case, heads=2, kv_heads=1, length=64, queries=case.queries and 16)
        q, _, v, _ = case.tensors(device, torch.bfloat16)
        arguments = q, v, case.documents(device), case.scores()
        rows: dict[str, tuple[ModuleType, Case]] = {}
        for name, kernel in (("cuDNN", cudnn), ("FlashAttention 2", flash)):
            if kernel.serves(*arguments):
                rows[name] = kernel, case
        if "FlashAttention 2" in rows and flash4.takes(device, case.width):
            rows["FlashAttention 4"] = flash, replace(case, flash4=True)
        if function.kernel_for(*arguments) is flex:
            rows["flex attention"] = flex, case
        if "FlashAttention 2" not in rows:
            rows["plain PyTorch"] = tiles, case
        for name, (kernel, variant) in rows.items():
            seconds = time_kernel(kernel, variant, device, options)
            report.rows[f"{batch}: {name}"] = {"ms": 1e3 * seconds, "TFLOP/s": flops(case) / seconds / 1e12}
        slowest = "FlashAttention 2" if "FlashAttention 2" in rows else "plain PyTorch"
        for name in rows:
            if name != slowest or len(rows) == 1:
                report.compare("TFLOP/s", f"{batch}: {name}", f"{batch}: {slowest}")
    return report


def time_kernel(kernel: ModuleType, case: Case, device: torch.device, options: Options) -> float:
    (q, k, v, dout), documents, scores = case.tensors(device, torch.bfloat16), case.documents(device), case.scores()

    def run() -> None:
        for _ in range(_REPEATS):
            kernel.backward(dout, q, k, v, *kernel.forward(q, k, v, documents, scores), documents, scores)

    with torch.no_grad():
        timings = [timed(device, run).seconds / _REPEATS for _ in range(options.warmup + options.steps)]
    return statistics.median(timings[options.warmup :])


def flops(case: Case) -> float:
    """Forward has two GEMMs and backward five."""
    documents = case.documents(torch.device("cpu"))
    real = torch.ones_like(documents.ids) if documents.real is None else documents.real.int()
    seen = real.cumsum(1)
    before_document = (seen - real).gather(1, torch.searchsorted(documents.ids, documents.ids))
    visible = (seen - before_document)[:, -(case.queries or case.length) :].sum()
    return 7 * 2 * case.heads * case.width * float(visible)

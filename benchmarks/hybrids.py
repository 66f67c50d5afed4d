"""Qwen3.5's 9B shape, in which three of four blocks have the gated delta rule in place of attention."""

import gc
from typing import Any

import torch
import transformers

import gradloom
from benchmarks.options import Options
from benchmarks.report import Report
from tests.cuda import null
from tests.cuda.costs import modelled
from tests.cuda.kernels import fla_without_its_compiler

_LINEAR, _FULL = "linear_attention", "full_attention"
_TINY = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 1024}
# chunk_gated_delta_rule's forward on an H800, as PaddlePaddle/flash-attention's pull request 133 reports it.
_MEASURED_SHAPE = (1, 8192, 96, 128)
_MEASURED_MS = 2.03


def _engine(options: Options, layer_types: list[str], layout: gradloom.Layout, **more: Any) -> gradloom.Engine:
    sizes = {"num_hidden_layers": len(layer_types), "layer_types": layer_types, **(_TINY if options.tiny else {})}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model("qwen3_5_text", **sizes)
        )
    model.to_empty(device="cuda")  # The null driver has no values.
    engine = gradloom.parallelize(model, layout, dtype=torch.bfloat16, kernels=True, **more)
    engine.fast.state_kernels = True
    return engine


def _batch(length: int, document: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens} | ({"position_ids": torch.arange(length)[None] % document} if document else {})


def blocks(options: Options) -> Report:
    report = Report("hybrid-blocks: MODELLED forward and backward of one block of Qwen3.5 9B, 8,192 tokens, compiled")
    length = 128 if options.tiny else 8192
    with fla_without_its_compiler():
        for packing, document in {"one document": 0, "packed": length // 8 + 1}.items():
            for name, kind in {"attention": _FULL, "linear": _LINEAR}.items():
                # The embedding, the head and the first block are in both.
                one, two = (_step_ms(options, [_FULL, *[kind] * n], _batch(length, document)) for n in (0, 1))
                report.rows[f"{name}, {packing}"] = {"ms": two - one}
            report.compare("ms", f"linear, {packing}", f"attention, {packing}")
        report.ratios["the delta rule's forward: modelled / measured"] = _delta_rule_ms() / _MEASURED_MS
    return report


def _step_ms(options: Options, layer_types: list[str], batch: dict[str, torch.Tensor]) -> float:
    gc.collect()
    with null.first_rank_of(1):
        engine = _engine(options, layer_types, gradloom.Layout(), compile=not options.tiny)

        def step() -> None:
            engine.forward_backward(gradloom.causal_lm_loss, [batch])
            engine.zero_grad()

        step()
        with modelled() as costs:
            spent = costs.measure(step)
        engine.close()
    return spent.total


def _delta_rule_ms() -> float:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v = torch.empty(3, *_MEASURED_SHAPE, dtype=torch.bfloat16, device="cuda")
    g, beta = torch.empty(2, *_MEASURED_SHAPE[:3], dtype=torch.bfloat16, device="cuda")
    chunk_gated_delta_rule(q, k, v, g, beta)
    with modelled() as costs:
        return costs.measure(lambda: chunk_gated_delta_rule(q, k, v, g, beta)).total


def context(options: Options) -> Report:
    report = Report("hybrid-context: real memory of Qwen3.5 9B at 262,144 tokens, zero=3 and cp=8, recompute")
    length = 256 if options.tiny else 1 << 18
    layer_types = [_LINEAR, _LINEAR, _LINEAR, _FULL] * (1 if options.tiny else 8)
    for name, document in options.choose({"one document": 0, "packed": length // 5 + 1}).items():
        gc.collect()
        with fla_without_its_compiler(), null.first_rank_of(8):
            engine = _engine(options, layer_types, gradloom.Layout(zero=3, cp=8), recompute=True)
            optimizer = engine.optimizer(torch.optim.AdamW)
            for _ in range(3):
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
                engine.forward_backward(gradloom.causal_lm_loss, [_batch(length, document)])
                optimizer.step()
                optimizer.zero_grad()
            engine.close()
        del engine, optimizer
        peaks = {"allocated GiB": torch.cuda.max_memory_allocated(), "reserved GiB": torch.cuda.max_memory_reserved()}
        report.rows[name] = {column: size / 2**30 for column, size in peaks.items()}
    return report

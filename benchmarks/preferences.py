"""`gradloom train --loss dpo` beside TRL's DPOTrainer, and what streaming weights to a sampler costs."""

import gc
import json
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.options import Options
from benchmarks.post_training import Texts, spelt
from benchmarks.report import Report
from benchmarks.workloads import Workload

_PAIRS, _PAIRS_A_STEP, _EPOCHS, _LONGEST = 12, 4, 2, 1100


def _by_trl(folder: Path, rows: list[dict[str, str]]) -> None:
    import trl
    from datasets import Dataset

    args = trl.DPOConfig(
        str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=_PAIRS_A_STEP,
        max_length=_LONGEST,
        num_train_epochs=_EPOCHS,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    with patch("trl.trainer.base_trainer.send_telemetry"):
        trainer = trl.DPOTrainer(str(folder / "model"), args=args, train_dataset=Dataset.from_list(rows))
        trainer.train()
        trainer.save_model()


def _by_gradloom(folder: Path, rows: list[dict[str, str]]) -> None:
    from gradloom.train.config import TrainConfig
    from gradloom.train.run import train

    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = TrainConfig(
        model=str(folder / "model"),
        data=(str(folder / "pairs.jsonl"),),
        loss="dpo",
        epochs=_EPOCHS,
        global_batch_size=_PAIRS_A_STEP,
        out=str(folder / "run"),
        cache_dir=str(folder / "cache"),
        device="cpu",
        nproc=1,
        save_interval=0,
        sample_tokens=0,
    )
    train(config)


def _time(device: torch.device, workload: Workload, scale: float, name: str) -> float:
    texts = Texts(workload.vocabulary, scale)
    rows = [{key: spelt(texts.tokens()) for key in ("prompt", "chosen", "rejected")} for _ in range(_PAIRS)]
    import trl.trainer.dpo_trainer  # noqa: F401 - imports are not timed

    import gradloom.train.run  # noqa: F401

    with tempfile.TemporaryDirectory() as name_of_folder, redirect_stdout(StringIO()):
        folder = Path(name_of_folder)
        workload.model(device).save_pretrained(folder / "model")
        texts.tokenizer().save_pretrained(folder / "model")
        began = time.process_time()
        (_by_trl if name == "TRL" else _by_gradloom)(folder, rows)
        return time.process_time() - began


def dpo_trainer(options: Options) -> Report:
    report = Report("dpo-trainer: two epochs from files to a saved model, with the reference; 1 thread, fp32")
    torch.set_num_threads(1)
    for name in options.choose(dict.fromkeys(("TRL", "gradloom"))):
        seconds = _time(torch.device("cpu"), workload_for("post-cpu", options), 0.05 if options.tiny else 1.0, name)
        report.rows[name] = {"CPU s": seconds}
    report.compare("CPU s", "TRL", "gradloom")
    return report


def streaming(options: Options) -> Report:
    from tests.cuda import null
    from tests.cuda.costs import modelled

    report = Report("stream: iter_export of Qwen3-30B-A3B in bf16, as rank 0 of 8 in one node; MODELLED device time")
    workload = workload_for("30b-a3b", options)
    layouts = {"zero=3": gradloom.Layout(zero=3), "zero=3, ep=8": gradloom.Layout(zero=3, ep=8)}
    for name, layout in options.choose(layouts).items():
        gc.collect()
        with null.first_rank_of(8):
            model = workload.model(torch.device("meta"))
            blank = {key: torch.zeros((), device="cuda").expand(param.shape) for key, param in model.named_parameters()}
            engine = gradloom.parallelize(model, layout, weights=blank, dtype=torch.bfloat16)

            def stream(engine: gradloom.Engine = engine) -> float:
                began = time.process_time()
                for _ in engine.iter_export(torch.bfloat16):
                    pass
                return time.process_time() - began

            gc.collect()  # The engine of the row before.
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            first, later = stream(), stream()
            extra = torch.cuda.max_memory_allocated() - before
            with modelled() as costs:
                spent = costs.measure(stream)
            engine.close()
        report.rows[name] = {"extra GiB": extra / 2**30, "device s": spent.total / 1e3}
        report.rows[name] |= {"host s": later, "host s, first pass": first}
    return report

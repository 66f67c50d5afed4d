"""Making a stock Trainer in one process, and the same on an engine's ranks."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import gradloom
from tests.tiny import VOCABULARY, tiny

SAMPLES = 20
"""In rows of 2, and 4 of those to a step, an epoch's third step is half as long."""


@contextmanager
def launched():
    """What torchrun tells a process. Ranks are reused, so accelerate's state must not outlast the job."""
    from accelerate.state import AcceleratorState, GradientState

    rank, size = (str(dist.get_rank()), str(dist.get_world_size())) if dist.is_initialized() else ("0", "1")
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables = {**variables, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"} if size != "1" else {}
    # TRL would report each trainer to the hub.
    with patch.dict(os.environ, variables, TQDM_DISABLE="1"), patch("trl.trainer.base_trainer.send_telemetry"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def on_rank(fn, *args, **kwargs):
    with launched():
        return fn(*args, **kwargs)


def tokenizer():
    words = {word: i for i, word in enumerate(["<pad>", "<eos>", *(f"w{i}" for i in range(VOCABULARY - 2))])}
    backend = Tokenizer(models.WordLevel(words, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


def _words(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY - 2, (2 + seed * 7 % 9,), generator=generator).tolist()


def _sentence(seed):
    return "".join(f"w{word} " for word in _words(seed))


def dataset(kind, count, first=0):
    from datasets import Dataset

    def labelled(i):
        prompt, answer = _words(i), _words(100 + 2 * i)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    rows = {
        "Trainer": labelled,
        "SFTTrainer": lambda i: {"prompt": _sentence(i), "completion": _sentence(100 + 2 * i)},
        "KTOTrainer": lambda i: {"prompt": _sentence(i), "completion": _sentence(100 + 2 * i), "label": i % 3 > 0},
        "DPOTrainer": lambda i: {"prompt": _sentence(i), "chosen": _sentence(50 + i), "rejected": _sentence(91 + i)},
        "GRPOTrainer": lambda i: {"prompt": _sentence(i)},
        "RLOOTrainer": lambda i: {"prompt": _sentence(i)},
    }
    return Dataset.from_list([rows[kind](first + i) for i in range(count)])


def on_disk(data, folder):
    if not dist.is_initialized() or dist.get_rank() == 0:
        data.save_to_disk(folder)
    if dist.is_initialized():
        dist.barrier()
    return data.load_from_disk(folder)


def make(kind, folder, layout=None, options=None, *, cls=None, model=None, given=None, **settings):
    """Without a layout, the stock class. Each step has the same four micro-batches, on any number of ranks."""
    import trl

    data_size = (layout or gradloom.Layout()).data_size(dist.get_world_size()) if dist.is_initialized() else 1
    cls = cls or (transformers.Trainer if kind == "Trainer" else getattr(trl, kind))
    config = transformers.TrainingArguments if kind == "Trainer" else getattr(trl, kind.replace("Trainer", "Config"))
    defaults = {
        "use_cpu": dist.get_backend() != "nccl" if dist.is_initialized() else True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 4 // data_size,
        "num_train_epochs": 1,
        # So large an epsilon lets the gradient's scale show.
        "adam_epsilon": 0.05,
        "learning_rate": 0.05,
        "weight_decay": 0.1,
        "max_grad_norm": 0.05,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "ddp_timeout": 60,
    }
    words = tokenizer()
    arguments = {
        "train_dataset": dataset(kind, SAMPLES),
        "eval_dataset": dataset(kind, 7, 30),
        "processing_class": words,
    }
    if kind == "Trainer":
        arguments["data_collator"] = transformers.DataCollatorForSeq2Seq(words)
    if kind in ("DPOTrainer", "KTOTrainer") and "peft_config" not in (given or {}):
        arguments["ref_model"] = tiny()
    if "model_init" not in (given or {}):
        arguments["model"] = model or tiny()
    made = gradloom.parallel_trainer(cls, layout, **options or {}) if layout else cls
    return made(args=config(str(folder), **defaults | settings), **arguments | (given or {}))


def weights(trainer):
    engine = getattr(trainer, "engine", None)
    return engine.full_state_dict() if engine else {k: v.cpu().clone() for k, v in trainer.model.state_dict().items()}


def logged(trainer, *keys):
    history = [line for line in trainer.state.log_history if keys[0] in line]
    return torch.tensor([[float(line[key]) for key in keys] for line in history])

import json
import random

import pytest
import torch

from tests.train.support import llama


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with text, conversations, a config.json, and two models that differ only in their weights."""
    from gradloom.data import byte_tokenizer

    folder = tmp_path_factory.mktemp("train")
    rng = random.Random(0)
    words = ["loom", "warp", "weft", "shuttle", "thread", "cloth", "spindle", "yarn"]

    def sentence(count):
        return " ".join(rng.choices(words, k=count))

    for name, count in (("text", 40), ("other", 40), ("held_out", 9)):
        lines = [json.dumps({"text": sentence(6)}) for _ in range(count)]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    turns = [[("user", sentence(1)), ("assistant", sentence(rng.randint(1, 2)))] for _ in range(60)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in pair]} for pair in turns]
    (folder / "chat.jsonl").write_text("\n".join(map(json.dumps, chats)))
    for name, seed in (("model", 0), ("sibling", 1)):
        torch.manual_seed(seed)
        llama().save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
    llama(attention_dropout=0.2).config.to_json_file(folder / "dropout.json")
    return folder


@pytest.fixture
def settings(files, tmp_path):
    """Makes the config of a tiny fine-tune in one process."""
    from gradloom.train.config import TrainConfig

    def make(out="run", **changes):
        base = {
            "model": str(files / "model"),
            "data": (str(files / "text.jsonl"),),
            "cache_dir": str(files / "cache"),
            "out": str(tmp_path / out),
            "device": "cpu",
            "nproc": 1,
            "steps": 4,
            "seq_len": 16,
            "global_batch_size": 4,
            "lr": 1e-2,
            "sample_tokens": 0,
            "timeout": 60.0,
        }
        return TrainConfig(**base | changes)

    return make

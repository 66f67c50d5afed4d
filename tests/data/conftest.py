import copy
from pydoc_data.topics import topics

import pytest

from gradloom.data import DataConfig, byte_tokenizer, prepare
from tests.data.helpers import shown, write_jsonl


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    """`prepare`, with a cache of the test's own. Keyword arguments go to `prepare` or to the config."""

    def load(*data, tokenizer=tokenizer, seq_len=8, **settings):
        of_prepare = ("vocab_size", "seed", "min_samples", "max_seq_len", "version")
        arguments = {name: settings.pop(name) for name in of_prepare if name in settings}
        config = DataConfig(data=data, **{"cache_dir": str(tmp_path / ".cache"), **settings})
        return prepare(config, tokenizer, seq_len=seq_len, progress=False, **arguments)

    return load


@pytest.fixture
def show(load, tmp_path, tokenizer):
    """Records under a template, as `shown` gives them. The data set is kept as `show.data`."""

    def show(records, template=None, **settings):
        own = copy.deepcopy(tokenizer)
        if template is not None:
            (tmp_path / "t.jinja").write_text(template)
            settings["chat_template"] = str(tmp_path / "t.jinja")
        show.data = load(write_jsonl(tmp_path / "a.jsonl", records), tokenizer=own, **{"seq_len": 256, **settings})
        assert template in (None, own.chat_template)
        return shown(show.data, own)

    return show


@pytest.fixture(scope="session")
def trained():
    """Small tokenizers of the two families: GPT-2's, and Llama 2's, which marks the start of every text."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    lines = "".join(topics.values())[:60_000].splitlines(keepends=True)
    made = {}
    for family in ("gpt2", "llama"):
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        if family == "gpt2":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.post_processor = processors.ByteLevel(trim_offsets=True)
        else:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
            backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        trainer = trainers.BpeTrainer(
            vocab_size=700,
            special_tokens=["<unk>", "<s>", "</s>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(lines, trainer)
        made[family] = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return made

import copy
import json
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from gradloom.core.errors import UsageError
from gradloom.data import encode
from tests.data.helpers import END, chat, stream, write_jsonl, write_megatron

PROSE = "".join(topics.values())[100_000:180_000].strip() + "\n"
SHARED = Path(__file__).parents[3] / "shared/data/megatron-indexed"


def test_the_byte_tokenizer_survives_saving_beside_a_model(tokenizer, tmp_path):
    from transformers import AutoTokenizer, GPT2Config, LlamaConfig

    text = "Any  text , é 日本 🙂\0\r\n" + "".join(map(chr, range(256)))
    for config in (LlamaConfig(), GPT2Config()):
        config.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        loaded = AutoTokenizer.from_pretrained(tmp_path)
        assert loaded.encode(text) == list(text.encode())
        assert loaded.decode(list(text.encode())) == text
        assert (len(loaded), loaded.eos_token_id, loaded.chat_template) == (260, END, tokenizer.chat_template)


def test_the_built_in_text(load):
    data = load(seq_len=64)
    assert data.samples_per_epoch > 5000
    assert topics["assert"].encode() in bytes(token for token in stream(data) if token != END)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("text", [PROSE, "".join(PROSE.split()).replace("e", "日") + "\n"], ids=["prose", "no spaces"])
def test_a_document_tokenised_in_pieces_equals_the_whole(load, tmp_path, monkeypatch, trained, family, text):
    monkeypatch.setattr(encode, "PIECE", 300)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    write_jsonl(tmp_path / "b.jsonl", [{"text": text}, {"text": "the end"}])
    tokenizer = trained[family]
    expected = [t for one in (text, text, "the end") for t in [*tokenizer.encode(one), tokenizer.eos_token_id]]
    assert stream(load(tmp_path, tokenizer=tokenizer)) == expected


@pytest.mark.parametrize("text", ["<s>the value", "the value</s>", "<s>the value</s>", "<s>" + "the value " * 3000])
def test_a_text_that_brings_its_start_or_end_token_gets_no_second(load, tmp_path, trained, text):
    tokenizer = trained["llama"]
    words = [token for token in tokenizer.encode(text) if token not in (1, 2)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
    assert stream(load(path, tokenizer=tokenizer, seq_len=2)) == [1, *words, 2]


def test_a_pair_that_brings_its_start_and_end_tokens_gets_no_second(load, tmp_path, trained):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "<s>the", "completion": " value</s>"}])
    data = load(path, tokenizer=trained["llama"], seq_len=32)
    (ids,) = data.batch([0], trim_padding=True)["input_ids"].tolist()
    assert ids == trained["llama"].encode("<s>the value</s>", add_special_tokens=False) and data.stop_token_ids == (2,)


def test_text_that_a_template_rendered_gives_its_end_mark_to_stop_on(load, tmp_path, tokenizer):
    text = tokenizer.apply_chat_template(chat("Q", "A")["messages"], tokenize=False)
    assert load(write_jsonl(tmp_path / "a.jsonl", [{"text": text}])).stop_token_ids == (259,)
    assert load(write_jsonl(tmp_path / "a.jsonl", [{"text": "plain words"}])).stop_token_ids == ()


def test_truncation_left_on_the_tokenizer_changes_nothing(load, tmp_path, trained):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": PROSE[:500]}, {"text": "short"}])
    tokenizer = copy.deepcopy(trained["gpt2"])
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    used = load(path, tokenizer=tokenizer, cache_dir=str(tmp_path / "other"))
    fresh = load(path, tokenizer=trained["gpt2"])
    assert stream(used) == stream(fresh) and used.fingerprint == fresh.fingerprint


def test_a_tokenizer_written_in_python(load, tmp_path):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"text": "café au lait"}]), tokenizer=tokenizer)
    assert stream(data) == tokenizer.encode("café au lait")
    pair = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "ab", "completion": "cd"}])
    assert load(pair, tokenizer=tokenizer, seq_len=6).batch([0])["labels"].tolist() == [[-100, -100, 102, 103, 1, -100]]


def test_a_token_outside_the_vocabulary_is_reported_with_its_line(load, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "fine"}, {"text": "a <|im_end|> b"}, {"text": "fine"}])
    with pytest.raises(UsageError, match=r"a.jsonl, line 2: the token 259 is outside the model's vocabulary of 257"):
        load(path, vocab_size=257)


DOCUMENTS = [[[1, 2, 3], [4, 5]], [[6, 7, 300, 9]], [[10], [11, 12]]]


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4), ("<i8", 5)])
def test_megatron_samples(load, tmp_path, suffix, dtype, code):
    prefix = write_megatron(tmp_path / "web", DOCUMENTS, dtype, code)
    data = load(f"{prefix}{suffix}", seq_len=4, vocab_size=301)
    assert sorted(data.batch(range(3))["input_ids"].tolist()) == [[1, 2, 3, 4], [5, 6, 7, 300], [9, 10, 11, 12]]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda b: b, "web.bin, document 2: the token 300 is outside"),
        (".bin", lambda b: b[:-2], "has 22 bytes, but its index describes 24"),
        (".bin", lambda b: b[:-2] + b"\xff\xff", "document 3: the token -1 is negative"),
        (".idx", lambda b: b[:50], "cut short"),
        (".idx", lambda b: b"x" + b, "not a Megatron index"),
        (".idx", lambda b: b[:9] + b"\x02" + b[10:], "version 2"),
        (".idx", lambda b: b[:17] + b"\x07" + b[18:], "floating-point"),
        (".idx", lambda b: b[:34] + b"\x09" + b[35:], "lengths and offsets disagree"),
        (".idx", None, "web.idx is missing"),
    ],
)
def test_bad_megatron_files(load, tmp_path, suffix, change, message):
    path = write_megatron(tmp_path / "web", DOCUMENTS, "<i2", 3).with_suffix(suffix)
    if change is None:
        path.unlink()
    else:
        path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "web", vocab_size=300)


@pytest.mark.skipif(not SHARED.exists(), reason="needs files written by Megatron-LM")
@pytest.mark.parametrize("kind", ["uint16", "int32"])
def test_files_written_by_megatron(load, kind):
    documents = json.loads((SHARED / f"{kind}_text_document.expected.json").read_text())
    tokens = [token for document in documents for token in document]
    data = load(SHARED / f"{kind}_text_document", seq_len=32, vocab_size=100_000)
    windows = [tokens[i : i + 32] for i in range(0, len(tokens) - 31, 32)] + [tokens[-32:]]
    assert sorted(data.batch(range(data.samples_per_epoch))["input_ids"].tolist()) == sorted(windows)
    assert data.stats["train"][0]["documents"] == 40
    first = next(n for n, document in enumerate(documents, 1) if max(tokens) in document)
    with pytest.raises(UsageError, match=f"document {first}:"):
        load(SHARED / f"{kind}_text_document", vocab_size=max(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"])
def test_real_tokenizers_on_a_long_document(load, tmp_path, monkeypatch, name):
    from transformers import AutoTokenizer

    monkeypatch.setattr(encode, "PIECE", 300)
    tokenizer = AutoTokenizer.from_pretrained(name)
    (tmp_path / "a.txt").write_text(PROSE, encoding="utf-8")
    expected = [*tokenizer.encode(PROSE, add_special_tokens=False), tokenizer.eos_token_id]
    assert stream(load(tmp_path / "a.txt", tokenizer=tokenizer)) == expected

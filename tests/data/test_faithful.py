"""The samples hold what the files say: no less, and nothing that was meant to be held out."""

import copy
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from gradloom.core.errors import UsageError
from tests.data.helpers import CHATML, EACH, PROMPT, chat, conversations, notes, stream, write_jsonl, write_megatron

Q, A, B = *chat("Q", "A")["messages"], {"role": "assistant", "content": "B"}
ONE = "<user\nQ>\n<assistant\n«A>»\n"
DROPS_REASONING = EACH + CHATML.replace("m.content", "(m.content if loop.last else m.content.split('|')[-1])") + PROMPT


@pytest.mark.parametrize("count", [2, 7, 8, 9, 15, 16, 17, 43])
@pytest.mark.parametrize("fraction", [0.0, 0.25])
def test_a_text_is_learnt_once_to_its_end(load, tmp_path, count, fraction):
    fraction *= count >= 16
    data = load(write_megatron(tmp_path / "a", [[list(range(count))]]), seq_len=8, eval_fraction=fraction)
    batch = data.batch(range(data.samples_per_epoch))
    ids, labels = batch["input_ids"], batch.get("labels", batch["input_ids"])
    scored = labels[:, 1:] != -100
    assert (ids[:, :-1][scored] + 1).tolist() == labels[:, 1:][scored].tolist()
    trained = count - 8 * bool(fraction)
    # Nothing comes before the first token of a full window, to predict it from.
    starts = range(0, max(trained - 7, 1), 8)
    assert sorted(labels[:, 1:][scored].tolist()) == [token for token in range(trained) if token not in starts]
    assert ("attention_mask" in batch) == data.is_padded == (count < 8)
    if fraction:
        assert data.eval_batch([0])["input_ids"].tolist() == [list(range(trained, count))]


def test_a_conversation_is_held_out_with_all_its_turns(load, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("gradloom.data.samples._PACK_AMONG", 32)  # Some conversations then straddle two rounds.
    own = copy.deepcopy(tokenizer)
    own.chat_template = DROPS_REASONING
    records = [chat(f"#{number}", "hm|a", "q", "hm|b", "q", "hm|c") for number in range(50)]
    data = load(write_jsonl(tmp_path / "a.jsonl", records), tokenizer=own, seq_len=256, eval_fraction=0.2)

    def numbers(batch):
        return [int(re.search(r"#(\d+)", own.decode(ids))[1]) for ids, _ in conversations(batch, data.pad_id)]

    trained, held = numbers(data.batch(range(data.samples_per_epoch))), numbers(data.eval_batch(range(20)))
    assert sorted(trained + held) == sorted([*range(50)] * 3)
    assert len(held) == 30 and not set(held) & set(trained)


def test_a_held_out_file_is_not_trained_on_although_a_shell_glob_names_it(load, tmp_path):
    first, second = (write_jsonl(tmp_path / f"{text}.jsonl", [{"text": text * 15}]) for text in "ab")
    assert stream(load(first, second, eval_data=second)) == [*b"a" * 15, 256]
    assert stream(load(first, second, eval_data=second, version=1)) == [*b"a" * 15, 256, *b"b" * 15, 256]


def test_samples_grow_to_hold_the_longest_conversation(load, tmp_path):
    short = write_jsonl(tmp_path / "short.jsonl", [chat("Q", "A")])
    long = write_jsonl(tmp_path / "long.jsonl", [chat("Q", "A"), chat("Q", "A" * 279)])
    assert load(short, seq_len=64, max_seq_len=1000).seq_len == 64
    assert load(long, seq_len=64, max_seq_len=301).seq_len == 301
    assert load(short, eval_data=long, seq_len=64, max_seq_len=1000).seq_len == 384
    with pytest.raises(UsageError, match=r"long.jsonl, line 2: .* 301 tokens, and the model takes 300.*--seq-len 300"):
        load(long, seq_len=64, max_seq_len=300)


def test_samples_grow_to_keep_the_examples_of_a_typical_conversation_together(load, tmp_path, tokenizer):
    own = copy.deepcopy(tokenizer)
    own.chat_template = DROPS_REASONING
    split, single = chat(*["q" * 40, "hm|a"] * 4), chat("q" * 200, "a")

    def length(records, max_seq_len=1000, **settings):
        file = write_jsonl(tmp_path / "a.jsonl", records)
        return load(file, tokenizer=own, seq_len=256, max_seq_len=max_seq_len, **settings).seq_len

    assert length([split] * 8) == length([split] * 8 + [single] * 8) == 640  # Its four examples have 632 tokens.
    assert length([split] * 8, max_seq_len=500) == 500
    assert length([split] * 8, min_samples=6) == 384
    assert length([split] * 8 + [single] * 32) == length([split] * 8, pack=False) == 256
    assert length([split] * 8 + [{"text": "t" * 6000}]) == length([split] * 8, max_seq_len=None) == 256


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "media", [{"image": "a.png"}, {"images": ["a.png"]}, {"videos": ["a.mp4"]}, {"audio": {"path": "a.wav"}}], ids=str
)
def test_a_record_with_an_image_is_refused(load, tmp_path, suffix, media):
    ((name, _),) = media.items()
    path = tmp_path / f"a.{suffix}"

    def written(record):
        records = [record | {name: None}, record | media]
        if suffix == "jsonl":
            return write_jsonl(path, records)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path

    for text_field in (None, "messages"):
        with pytest.raises(UsageError, match=f" 2: the record has the field '{name}', but .* reads only text"):
            load(written(chat("Q", "A")), seq_len=32, text_field=text_field)
    with pytest.raises(UsageError, match="add --text-field text"):
        load(written({"text": "A caption."}))
    assert load(path, text_field="text").stats["train"][0]["documents"] == 2


def test_an_image_in_a_message_is_refused_and_an_empty_list_is_not(show):
    with pytest.raises(UsageError, match="the field 'images'"):
        show([[Q | {"images": ["a.png"]}, A]])
    assert show([chat("Q", "A") | {"images": []}]) == [ONE]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"conversations": [Q], "chosen": A, "rejected": B},
    ],
    ids=lambda record: "-".join(record),
)
def test_preference_data_is_named_and_its_remedy_works(show, load, tmp_path, record):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), table := tmp_path / "a.parquet")
    for read in (lambda: show([record]), lambda: load(table)):
        with pytest.raises(UsageError, match=r"this is preference data.*add --text-field chosen"):
            read()
    assert show([record], text_field="chosen") == [ONE]
    assert load(table, text_field="chosen", seq_len=32).stats["train"][0]["tokens"] == 23


def test_a_folder_of_splits_gives_its_training_split(load, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name in ("train", "test", "validation"):
        (folder / f"{name}.jsonl").write_text(json.dumps({"text": name}))
    for data in (load(folder), load(folder / "*.jsonl"), load(folder, eval_data=f"{folder}@test")):
        assert bytes(stream(data)[:-1]) == b"train" and "Not trained on, as not in the split train" in notes(data)
    assert load(f"{folder}@all").stats["train"][0]["documents"] == 3
    assert load(f"{folder}@train", f"{folder}@test").stats["train"][0]["documents"] == 2
    with pytest.raises(UsageError, match=r"--eval-data: .* PATH@test"):
        load(write_jsonl(tmp_path / "a.jsonl", [{"text": "other"}]), eval_data=folder)


def test_documents_about_training_and_testing_are_no_splits(load, tmp_path):
    for name in ("cooking", "testing", "training"):
        (tmp_path / f"{name}.md").write_text(name)
    assert load(tmp_path).stats["train"][0]["documents"] == 3


@pytest.mark.parametrize("has_footer", [True, False])
def test_an_arrow_file_is_read(load, tmp_path, has_footer):
    table, path = pyarrow.Table.from_pylist([{"text": "woven"}]), tmp_path / "a.arrow"
    with (pyarrow.ipc.new_file if has_footer else pyarrow.ipc.new_stream)(str(path), table.schema) as writer:
        writer.write_table(table)
    assert bytes(stream(load(path))[:-1]) == b"woven"
    with pytest.raises(UsageError, match=r"is an Arrow file\. Give it the suffix \.arrow"):
        load(path.rename(tmp_path / "a.dat"))

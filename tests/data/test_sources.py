import json
import sys

import pytest

from gradloom.core.errors import UsageError
from tests.data.helpers import byte_tokens, chat, notes, shown, stream, write_jsonl


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes files that each hold their own name, and works in their folder."""
    monkeypatch.chdir(tmp_path)

    def files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"This is {name}\n")

    return files


def holding(*names):
    return byte_tokens(f"This is {name}\n" for name in names)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("set [v2]/*.txt", ["set [v2]/a1.txt"]),
        ("set [v2]/a[0-9].txt", ["set [v2]/a1.txt"]),
        ("*/in [v2]/*.txt", ["set v/in [v2]/c.txt"]),
        ("set ?/*.txt", ["set ?/d.txt"]),
        ("set [uv]/*.txt", ["set v/b1.txt"]),
        ("mail@home", ["mail@home/e.txt"]),
    ],
)
def test_characters_that_spell_an_existing_name_are_not_wildcards(load, files, pattern, expected):
    files(
        "set [v2]/a1.txt", "set v/b1.txt", "set v/in [v2]/c.txt", "set v/in 2/x.txt", "set ?/d.txt", "mail@home/e.txt"
    )
    assert stream(load(pattern)) == holding(*expected)


@pytest.mark.parametrize(
    ("train", "test"), [("d/train-00000.txt", "d/test-00000.txt"), ("d/train/test_cases.txt", "d/test/a.txt")]
)
def test_splits_in_one_folder_are_named_and_can_be_chosen(load, files, train, test):
    files(train, test, "d/contest.txt")
    with pytest.raises(UsageError, match=f"splits test, train, such as {test}.*PATH@train.*PATH@all"):
        load("d")
    assert stream(load("d@all")) == holding("d/contest.txt", test, train)
    data = load("d@train", eval_data="d@test")
    assert stream(data) == holding(train) and data.stats["eval"][0]["tokens"] == len(holding(test))
    assert "in no split: d/contest.txt" in notes(data)
    assert stream(load("d", eval_data=test)) == holding("d/contest.txt", train)
    with pytest.raises(UsageError, match="d has no split 'dev'"):
        load("d@dev")


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return library


TEXTS = {"train": ["the first text", "the second text", "the third text"], "test": ["a held-out text"]}


def test_a_saved_data_set_is_read_by_split(load, datasets, tmp_path):
    splits = {
        name: datasets.Dataset.from_dict({"text": texts, "id": range(len(texts))}) for name, texts in TEXTS.items()
    }
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    data = load("saved", eval_data="saved@test")
    assert stream(data) == byte_tokens(TEXTS["train"]) and data.eval_samples == 2
    assert "Read the split train of saved, not test" in notes(data) and "Fields not read: 'id'" in notes(data)
    same = load(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS["train"]]))
    assert data.fingerprint["sources"][0]["tokens"] == same.fingerprint["sources"][0]["tokens"]
    assert stream(load("saved/test")) == byte_tokens(TEXTS["test"])
    assert load("saved@train:3", "saved@test:1").stats["train"][0]["share"] == 0.75
    splits["train"].select([2, 0]).save_to_disk("some")
    assert stream(load("some")) == byte_tokens(["the third text", "the first text"])
    for settings, message in [
        ({"eval_data": "saved"}, "saved has several splits. Name one of train, test"),
        ({"eval_data": "saved@dev"}, "no split 'dev'"),
        ({"eval_data": "some@test"}, "saved without splits"),
        ({"text_field": "id"}, r"saved@train \(part 1\), row 1: the field 'id' is a number"),
    ]:
        with pytest.raises(UsageError, match=message):
            load("saved", **settings)
    next(tmp_path.glob("some/*.arrow")).unlink()
    with pytest.raises(UsageError, match="the datasets library can't load some"):
        load("some")


def test_a_data_set_by_name_subset_and_split(load, datasets, tmp_path, tokenizer):
    repository = tmp_path / "owner" / "name"
    repository.mkdir(parents=True)
    configs = []
    for subset in ("en", "fr"):
        for split in TEXTS:
            record = chat(subset, split)
            record["messages"][1]["weight"] = 1  # Messages with different fields
            write_jsonl(repository / f"{subset}-{split}.jsonl", [record])
        configs.append(
            {"config_name": subset, "data_files": [{"split": s, "path": f"{subset}-{s}.jsonl"} for s in TEXTS]}
        )
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    data = load("hf:owner/name/fr@test", seq_len=64)
    assert shown(data, tokenizer) == ["<user\nfr>\n<assistant\n«test>»\n"]
    for name, message in [
        ("hf:owner/name", r"(?s)can't load.*'en', 'fr'.*SUBSET"),
        ("hf:owner/name@train[:5]", "no slice"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(name)


def test_without_the_datasets_library_the_error_says_how_to_get_it(load, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match="pip install datasets"):
        load("hf:owner/name@train")
    with pytest.raises(UsageError, match="write hf:owner/name@train"):
        load("owner/name@train")

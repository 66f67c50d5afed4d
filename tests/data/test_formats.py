import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from gradloom.core.errors import UsageError
from gradloom.data import DataConfig
from gradloom.data.readers import json_records, streams
from tests.data.helpers import byte_tokens, chat, stream, write_jsonl

TEXTS = ["Hello, café world.", 'Two\nlines, "quoted"; here', "  indented\tand 日本語 🙂", "text"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(header=("id", "text"), **options):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **options).writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def parquet(records):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, row_group_size=3)
    return out.getvalue()


def long_window_zstd(content):
    """As `zstd --long=31` writes a stream of unknown size."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(content) + compressor.flush()


SAME = {
    "plain.jsonl": JSONL,
    "capitals.JSONL": JSONL.replace('"text":', '"Text":'),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n \n" + JSONL.replace("\n", "\n\n"),
    "no-last-newline.jsonl": JSONL.strip(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined-boms.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "utf-16-be-no-bom.jsonl": JSONL.encode("utf-16-be"),
    "utf-32.jsonl": JSONL.encode("utf-32"),
    "utf-32-le-no-bom.jsonl": JSONL.encode("utf-32-le"),
    "array.jsonl": json.dumps(RECORDS),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=1),
    "strings.json": json.dumps(TEXTS),
    "no-suffix": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "gzip-in-disguise.jsonl": gzip.compress(JSONL.encode()),
    "two-frames.jsonl.zst": zstandard.compress(JSONL.encode()[:30]) + zstandard.compress(JSONL.encode()[30:]),
    "long-window.jsonl.zst": long_window_zstd(JSONL.encode()),
    "a.json.bz2": bz2.compress(json.dumps(RECORDS).encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "plain.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "excel.csv": ("sep=;\n" + table(delimiter=";") + ";\n;\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "excel-unicode.csv": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "header-case.csv": table(("ID", "Text ")),
    "title.csv": "Reviews, 2024\n\n" + table(),
    "title-is-text.csv": "Text,\n" + table(),
    "pandas.csv": table(("", "text")),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "a.parquet": parquet(RECORDS),
}


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAME)
def test_every_way_to_save_records_gives_the_same_tokens(load, tmp_path, name):
    assert stream(load(save(tmp_path / name, SAME[name]))) == byte_tokens(TEXTS)


TEXT = "  Première ligne.\n\nSecond line.  \n"


@pytest.mark.parametrize("block", [3, 1 << 18])
@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT[:-1],
        "\n \n" + TEXT + "\n\n \n",
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r"),
    ],
)
def test_a_text_file_is_one_document(load, tmp_path, monkeypatch, content, block):
    monkeypatch.setattr(streams, "_BLOCK", block)
    assert stream(load(save(tmp_path / "a.txt", content))) == byte_tokens([TEXT])


@pytest.mark.parametrize("block", [1, 2, 7, 33])
def test_a_json_array_is_read_right_wherever_the_blocks_end(monkeypatch, block):
    monkeypatch.setattr(json_records, "_BLOCK", block)
    records = [{"text": text, "n": [1.5e-7, True, None]} for text in TEXTS]
    content = "[\n" + ",\n".join(map(json.dumps, records)) + "\n]"
    assert list(json_records.read_json(io.StringIO(content), "a", False)) == list(enumerate(records, 2))


def test_an_unquoted_tsv_keeps_its_quotes(load, tmp_path):
    texts = ['"Hello," he said', '"never closed', "plain", 'a "b" c']
    path = save(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    assert stream(load(path)) == byte_tokens(texts)


def test_a_cell_may_be_longer_than_the_csv_modules_limit(load, tmp_path):
    before = csv.field_size_limit()
    assert stream(load(save(tmp_path / "a.csv", "text\n" + "ab " * 50_000))) == byte_tokens(["ab " * 50_000])
    assert csv.field_size_limit() == before


def test_text_field_names_a_column_or_a_nested_field(load, tmp_path):
    nested = [{"text": "no", "page": {"Body": text}} for text in TEXTS]
    assert stream(load(write_jsonl(tmp_path / "a.jsonl", nested), text_field="page.body")) == byte_tokens(TEXTS)
    assert stream(load(save(tmp_path / "a.parquet", parquet(nested)), text_field="page.Body")) == byte_tokens(TEXTS)
    assert stream(load(save(tmp_path / "a.csv", table(("text", "a.b"))), text_field="a.b")) == byte_tokens(TEXTS)


def test_another_encoding_is_refused_until_it_is_named(load, tmp_path):
    path = save(tmp_path / "a.txt", "one\ntwo\ncafé au lait\n".encode("cp1252"))
    with pytest.raises(UsageError, match=r"a.txt, line 3: the byte 0xE9.*--data-encoding"):
        load(path)
    assert stream(load(path, data_encoding="cp1252")) == byte_tokens(["one\ntwo\ncafé au lait\n"])


LONG = JSONL.encode() * 50
BAD = {
    "cut.jsonl": (JSONL + '{"text": "abc', "line 5: not valid JSON: the record ends before"),
    "first.jsonl": ("{'text': 'a'}\n" + JSONL, "line 1: .*single quotes"),
    "comma.jsonl": ('\n{"text": "a",}\n', "line 2: .*trailing comma"),
    "field.jsonl": (JSONL + '{"body": "a"}', "line 5: there is no field 'text'.*'body'.*--text-field"),
    "number.jsonl": (JSONL + '{"text": 5}', "line 5: the field 'text' is a number"),
    "scalar.jsonl": (JSONL + "5", "line 5: the record is a number"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: .*surrogate"),
    "latin.jsonl": (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: the byte 0xE9"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 150 + "]" * 150 + "}", "line 1: .*nested deeper"),
    "deeper.json": ("[" * 200_000, "line 1: .*nested deeper"),
    "comment.json": ('[\n{"text": "a"},\n// b\n{"text": "b"}]', "line 3: .*comment"),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b"}', "line 3: .*cut short"),
    "fence.csv": ("```csv\ntext\nabc\n```", "line 1: .*code fence"),
    "commas.csv": ('text\n"two\nlines"\nwell, no', "line 4: the row has 2 cells, but the header has 1"),
    "quote.csv": ('id,text\n1,a\n2,"open\n3,c\n', "line 3: a quoted cell is not closed"),
    "stray.tsv": (
        'id\ttext\n1\t"Hi," I said\n2\t"Go on\n3\tand end."\n',
        "line 3: .*line 2 shows that",
    ),
    "twice.csv": ("text,text\na,b", "line 1: two columns"),
    "header.csv": ("Title\nid;body\n1;a", "The fields are 'id', 'body'"),
    "cut.jsonl.gz": (gzip.compress(LONG)[:-20], "cut short"),
    "cut.txt.zst": (zstandard.compress(LONG)[:-5], "cut short"),
    "cut.parquet": (parquet(RECORDS)[:-9], "not a whole Parquet file"),
    "number.parquet": (parquet([{"text": 1}]), "row 1: the field 'text' is a number"),
    "book.xlsx": (b"PK\x03\x04abc", "Excel workbook"),
    "lfs.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "binary.txt": (bytes(100), "not a text file"),
    "empty.jsonl": ("", "Too little data.*no documents"),
    "empty.csv": ("", "Too little data.*no documents"),
    "role.jsonl": ('{"messages": [{"role": "usr", "content": "a"}, {"role": "gpt", "content": "b"}]}', "role 'usr'"),
    "long.jsonl": (json.dumps(chat(*"a" * 2002)), "line 1: .*limit of 2,000"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_refused_with_its_place_and_cause(load, tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(UsageError, match=f"{name}.*{message}" if "Too" not in message else message):
        load(save(tmp_path / name, content))
    assert not list(tmp_path.glob(".cache/*/*partial*"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_record_beyond_the_limit_is_refused_without_reading_the_rest(load, tmp_path, name):
    start = {"a.jsonl": '{"text": "a"}\n{"text": "', "a.json": '[\n{"text": "', "a.csv": "text\n"}[name]
    # Five gigabytes of one record, in a few kilobytes of frames.
    endless = zstandard.compress(start.encode() + b"a" * 1000) + zstandard.compress(b"a" * 10_000_000) * 500
    with pytest.raises(UsageError, match=r"line 2: .*limit of 64,000,000"):
        load(save(tmp_path / f"{name}.zst", endless))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\n" + b"," * 3_000_000, "line 2: over 2,000,000 separators"),
        (b'text\n"' + b"\n" * 3_000_000, "line 2: a do"),
    ],
    ids=["commas", "lines"],
)
def test_a_csv_row_of_millions_of_parts_is_refused(load, tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load(save(tmp_path / "a.csv", content))


def test_skipped_and_empty_records_are_counted(load, tmp_path):
    path = save(tmp_path / "a.jsonl", "{oops\n" + JSONL + '{"text": null}\n{"text": " "}\n{"other": 1}\n')
    data = load(path, skip_bad_records=True)
    assert stream(data) == byte_tokens(TEXTS)
    summary = "\n".join(data.summary())
    assert "2 records dropped, with no text" in summary and "2 records skipped as bad" in summary
    assert "a.jsonl, line 1" in summary and "a.jsonl, line 8" in summary
    with pytest.raises(UsageError, match="line 1"):
        load(path)


def test_folders_and_globs(load, tmp_path):
    folder = tmp_path / "my [data]"
    (folder / "sub").mkdir(parents=True)
    (folder / "loop").symlink_to(folder)
    for name in ("b.txt", "a.txt", "sub/c.md", "README.md", ".hidden.txt", "code.py"):
        save(folder / name, f"This is {name}\n")

    def expected(*names):
        return byte_tokens(f"This is {name}\n" for name in names)

    for _ in range(2):  # The second time, the cache lies in the folder.
        data = load(folder, folder / "a.txt", cache_dir=str(folder / "cache"))
        assert stream(data) == expected("a.txt", "b.txt", "sub/c.md")
        assert "README.md" in data.summary()[1] and "code.py" in data.summary()[1]
    assert stream(load(tmp_path / "my*" / "*.py")) == expected("code.py")
    data = load(folder, eval_data=[folder / "b.txt"])
    assert stream(data) == expected("a.txt", "sub/c.md")
    assert any("Not trained on" in line for line in data.summary())


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (["trian.txt"], {}, "does not exist. Did you mean train.txt"),
        (["*.csv"], {}, "no file matches"),
        (["nothing"], {}, "has no data files"),
        (["train.txt:2", "train.txt"], {}, "has no weight"),
        (["train.txt:0"], {}, "above 0"),
        (["train.txt"], {"eval_data": "train.txt:2"}, "takes no weights"),
        (["train.txt"], {"text_field": "body"}, "has no fields"),
        (["train.txt"], {"min_samples": 64}, "A step needs 64 samples, and there are 13"),
        (["train.txt"], {"vocab_size": 256}, "train.txt: the token 256 is outside the model's vocabulary of 256"),
        (["train.txt"], {"cache_dir": "train.txt"}, "--cache-dir"),
        (["train.txt"], {"chat_template": "missing.jinja"}, "--chat-template"),
        (["train.txt"], {"seq_len": 1}, "at least 2"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_bad_settings(load, tmp_path, monkeypatch, data, settings, message):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "train.txt", "word " * 20)
    (tmp_path / "nothing").mkdir()
    with pytest.raises(UsageError, match=message):
        load(*data, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_fraction": 1.0},
        {"eval_fraction": 0.1, "eval_data": "a"},
        {"data_encoding": "base64"},
        {"template_date": "today"},
    ],
)
@pytest.mark.tiers(quick=1)
def test_bad_configs(settings):
    with pytest.raises(UsageError):
        DataConfig(**settings)

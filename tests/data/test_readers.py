"""The readers that we wrote: what other writers save reads back, damage is refused, and cost follows size."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from gradloom.core.errors import UsageError
from gradloom.data import limits
from gradloom.data.limits import BadRecord, check_values
from gradloom.data.megatron import IndexedDataset
from gradloom.data.readers import columns, json_records, streams, tables
from gradloom.data.records import Fields
from tests.data.helpers import write_megatron

seeded = settings(derandomize=True, deadline=None, max_examples=80)
# Mostly the characters that mean something to a format.
texts = st.text(st.sampled_from('ab ,;|\t\n"\\[]{}:é😀\u2028\ufeff') | st.characters(min_codepoint=32, codec="utf-8"))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=6)
records = st.lists(st.fixed_dictionaries({"text": texts, "other": values}), min_size=1, max_size=5)
compressors = st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
blocks = st.integers(1, 40)


def read(kind, data):
    with streams.open_text(io.BytesIO(data), "f", None) as stream:
        if kind == "text":
            return list(streams.text_blocks(stream, "f"))
        if kind in ("csv", "tsv"):
            return list(tables.read_csv(stream, "f", Fields(None), "," if kind == "csv" else "\t"))
        return list(json_records.read_json(stream, "f", kind == "jsonl"))


def saved(data, text):
    return data.draw(compressors)(text.replace("\n", data.draw(line_ends)).encode(data.draw(encodings)))


@seeded
@given(records, st.sampled_from(["lines", "array", "indented array", "indented"]), st.booleans(), blocks, st.data())
def test_json_reads_back_in_any_layout(written, layout, escaped, block, data):
    indent = 2 if "indented" in layout else None
    parts = [json.dumps(record, indent=indent, ensure_ascii=escaped) for record in written]
    text = "[" + ",\n".join(parts) + "]" if "array" in layout else "\n".join(parts)
    with patch.object(json_records, "_BLOCK", block + 1):
        found = read(data.draw(st.sampled_from(["json", "jsonl"])), saved(data, text))
    assert [record for _, record in found] == written
    starts = [1 + sum(part.count("\n") + 1 for part in parts[:at]) for at in range(len(parts))]
    assert [line for line, _ in found] == starts


@seeded
@given(st.lists(texts), st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.data())
def test_what_the_csv_module_writes_reads_back(written, delimiter, quoting, data):
    rows, text = [{"id": str(at), "text": each} for at, each in enumerate(written)], io.StringIO()
    writer = csv.DictWriter(text, ["id", "text"], delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    assert [row for _, row in read("csv", saved(data, text.getvalue()))] == rows


@seeded
@given(texts, blocks, st.data())
def test_a_text_loses_only_the_blank_lines_at_its_ends(text, block, data):
    lines = text.replace("\ufeff", "").split("\n")
    filled = [at for at, line in enumerate(lines) if line.strip()]
    with patch.object(streams, "_BLOCK", block + 3):
        found = "".join(read("text", data.draw(compressors)("\n".join(lines).encode("utf-8-sig"))))
    assert found == ("\n".join(lines[filled[0] : filled[-1] + 1]) + "\n" if filled else "")


@seeded
@given(st.lists(st.lists(texts, max_size=3), min_size=1), st.integers(1, 4))
def test_parquet_reads_back_in_any_row_groups(written, group):
    rows = [{"messages": [{"role": "user", "content": text} for text in each]} for each in written]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=group)
    assert list(columns.read_columns(file, "f", Fields(None), True)) == list(enumerate(rows, 1))


@seeded
@given(st.sampled_from(["json", "jsonl", "csv", "tsv", "text"]), records, compressors, st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(kind, written, compress, data):
    lines = ["text", *(record["text"] for record in written)] if kind.endswith("sv") else map(json.dumps, written)
    whole = compress((json.dumps(written) if kind == "json" else "\n".join(lines)).encode())
    start = data.draw(st.integers(0, len(whole)))
    damaged = whole[:start] + data.draw(st.binary(max_size=4)) + whole[data.draw(st.integers(start, len(whole))) :]
    with suppress(UsageError):
        found = read(kind, damaged)
        numbers = [] if kind == "text" else [line for line, _ in found]
        assert numbers == sorted(numbers)


@seeded
@given(records, compressors.filter(lambda compress: compress is not bytes), st.data())
def test_a_compressed_file_that_is_cut_short_is_never_taken_for_whole(written, compress, data):
    whole = compress("\n".join(map(json.dumps, written)).encode())
    with pytest.raises(UsageError, match="cut short"):
        read("jsonl", whole[: data.draw(st.integers(10, len(whole) - 1))])


@seeded
@given(st.lists(st.lists(st.lists(st.integers(0, 999), min_size=1), min_size=1), min_size=1), st.data())
def test_a_megatron_index_gives_its_tokens_or_is_refused(documents, data):
    owners = [number for number, document in enumerate(documents, 1) for sequence in document for _ in sequence]
    with tempfile.TemporaryDirectory() as folder:
        index = write_megatron(Path(folder, "a"), documents).with_suffix(".idx")
        token = data.draw(st.integers(0, len(owners) - 1))
        assert IndexedDataset(index).count_tokens() == len(owners)
        assert IndexedDataset(index).document_at(token) == owners[token]
        raw = bytearray(index.read_bytes())
        raw[data.draw(st.integers(0, len(raw) - 1))] ^= data.draw(st.integers(1, 255))
        index.write_bytes(raw)
        with suppress(UsageError):
            assert IndexedDataset(index).count_tokens() == len(owners)


def marks(value):
    if not isinstance(value, list | dict):
        return 0
    return max(1, len(value)) + sum(map(marks, value.values() if isinstance(value, dict) else value))


@seeded
@given(values)
def test_what_is_inside_strings_does_not_count_as_values(value):
    text = json.dumps([value])
    with patch.object(limits, "MAX_VALUES", marks([value])):
        check_values(text, 0, len(text))
    with patch.object(limits, "MAX_VALUES", marks([value]) - 1), pytest.raises(BadRecord):
        check_values(text, 0, len(text))


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_quotes_that_are_never_closed_take_linear_work(kind):
    line, fed, reader = 'x","y\n' if kind == "csv" else 'x"\t"y\n', [], csv.reader

    def counting(lines, **dialect):
        return reader((fed.append(1) or line for line in lines), **dialect)

    with patch.object(csv, "reader", counting), pytest.raises(UsageError, match="row after row opens a double quote"):
        read(kind, ("text\n" + line * 20_000).encode())
    assert len(fed) < 20 * 20_000


@pytest.mark.parametrize(("kind", "start"), [("jsonl", '{"text": ['), ("json", '[\n{"text": [')])
def test_a_record_of_too_many_values_is_refused_before_it_is_parsed(kind, start):
    with patch.object(limits, "MAX_VALUES", 1000), patch.object(json_records, "_BLOCK", 64):
        try:
            ((_, outcome),) = read(kind, (start + "[]," * 5000 + "not JSON").encode())
        except UsageError as error:
            outcome = error
    assert limits.TOO_MANY in str(outcome)


def test_rows_that_repeat_a_large_value_are_read_a_few_at_a_time():
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * (1 << 20)] * 64}), file := io.BytesIO())
    sizes = [batch.nbytes >> 20 for batch in columns._parquet_batches(pyarrow.parquet.ParquetFile(file), ["text"])]
    assert sum(sizes) == 64 and max(sizes) <= 8


CAPPED = """
import resource, sys
import pyarrow.parquet, zstandard
from pathlib import Path
from gradloom.core.errors import UsageError
from gradloom.data.readers import streams
from gradloom.data.readers.documents import read_documents
from gradloom.data.records import Fields
from gradloom.data.sources import find_sources

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
for file in find_sources([sys.argv[1]], "--data")[0].files:
    try:
        with file.path.open("rb") as raw:
            documents = read_documents(raw, file, Fields(None), None)
            outcome = next(bad for _, bad in documents if isinstance(bad, Exception))
    except UsageError as error:
        outcome = error
    print(file.path.name, outcome)
"""
BOMBS = {
    "commas.csv": ("text\n", "," * 10**6, 60, "2,000,000 separators"),
    "lines.csv": ('text\n"', "\n" * 10**6, 3, "not closed within 2,000,000 lines"),
    "cells.csv": ('text\n"', '\n"' + ",ab" * 10**5 + ',"', 2000, "2,000,000 separators"),
    "row.csv": ('text\n"', "a" * 10**6 + '","\n', 3000, "limit of 64,000,000"),
    "title.csv": ("", "a" * 60_000_000 + "\n", 30, "header row"),
    "lists.jsonl": ('{"text": "a"}\n{"text": [', "[]," * 10**6, 20, "limit of 5,000,000 values"),
    "objects.json": ('[\n{"text": [', '{"a":{}},' * 10**6, 7, "limit of 5,000,000 values"),
    "deep.json": ("[", "[" * 10**6, 60, "nested deeper"),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads its size in /proc")
def test_small_files_that_expand_without_end_are_refused_within_a_gibibyte(tmp_path):
    for name, (start, piece, times, _) in BOMBS.items():
        frames = zstandard.compress(start.encode()) + zstandard.compress(piece.encode()) * times
        (tmp_path / f"{name}.zst").write_bytes(frames)
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True, timeout=600)
    said = dict(line.split(".zst ", 1) for line in done.stdout.splitlines())
    for name, (*_, message) in BOMBS.items():
        assert message in said.get(name, ""), (name, said.get(name), done.stderr)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("first", ["A", "\u4e00", "\u201c"])
def test_the_first_character_does_not_decide_the_byte_order(encoding, first):
    assert streams._encoding(f"{first} {'Plain text. ' * 99}".encode(encoding), "file", None) == encoding

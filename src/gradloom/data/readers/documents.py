"""Any file of text or records, as documents."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from gradloom.core.errors import UsageError
from gradloom.data.limits import BadRecord
from gradloom.data.readers.columns import read_columns
from gradloom.data.readers.json_records import parse_json, read_json
from gradloom.data.readers.streams import open_text, text_blocks
from gradloom.data.readers.tables import read_csv
from gradloom.data.records import Document, Fields, Text
from gradloom.data.sources import DataFile


def read_documents(
    raw: BinaryIO, file: DataFile, fields: Fields, encoding: str | None
) -> Iterator[tuple[int, Document | BadRecord]]:
    """Each document with its line (in Parquet and Arrow, its row). A text file comes in parts, with line 0."""
    line = 0
    try:
        for line, document in _read(raw, file, fields, encoding):
            yield line, document
    except MemoryError:
        where = f", after its record at {line}" if line else ""
        raise UsageError(f"Out of memory while reading {file.name}{where}. Split its largest records.") from None


def _read(
    raw: BinaryIO, file: DataFile, fields: Fields, encoding: str | None
) -> Iterator[tuple[int, Document | BadRecord]]:
    if file.format in ("parquet", "arrow"):
        yield from _documents(read_columns(raw, file.name, fields, is_parquet=file.format == "parquet"), fields)
        return
    kind = _sniff(file, encoding) if file.format == "unknown" else file.format
    with open_text(raw, file.name, encoding) as stream:
        if kind in ("csv", "tsv"):
            yield from _documents(read_csv(stream, file.name, fields, "," if kind == "csv" else "\t"), fields)
        elif kind in ("json", "jsonl"):
            yield from _documents(read_json(stream, file.name, lines_expected=kind == "jsonl"), fields)
        else:
            # In parts, so that an error in reading the file is still raised inside `open_text`.
            blocks = text_blocks(stream, file.name)
            previous = next(blocks, "")
            for block in blocks:
                yield 0, Text(previous, "", more=True)
                previous = block
            yield 0, Text(previous, "")


def _documents(records: Iterator[tuple[int, Any]], fields: Fields) -> Iterator[tuple[int, Document | BadRecord]]:
    for line, record in records:
        document: Document | BadRecord
        try:
            document = record if isinstance(record, BadRecord) else fields.document(record)
        except BadRecord as error:
            document = error
        yield line, document


def _sniff(file: DataFile, encoding: str | None) -> str:
    """A file without a known suffix is JSON Lines if its first line is an object, and otherwise text."""
    with file.path.open("rb") as raw, open_text(raw, file.name, encoding) as stream:
        first = stream.readline(1 << 24)
    try:
        return "jsonl" if isinstance(parse_json(first), dict) else "text"
    except BadRecord:
        return "text"

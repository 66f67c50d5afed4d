"""CSV and TSV."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

from gradloom.core.errors import UsageError
from gradloom.data.limits import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord
from gradloom.data.readers.streams import bounded_lines
from gradloom.data.records import Fields

_HEADER_WITHIN = 30  # lines
_HEADER_WITHIN_CHARACTERS = 1 << 20
_MAX_PARTS = 2_000_000  # Separators, and lines, in a row. Each takes far more memory than its characters.
_MAX_REREADS = 8  # Of the whole file, on average. Each quote that is never closed has all after it read again.
_UNCLOSED = f"a double quote is never closed, or {TOO_LONG}"
_TOO_WIDE = f"over {_MAX_PARTS:,} separators. Save such records as JSON Lines."


@dataclass(frozen=True)
class _CsvHeader:
    index: int
    cells: list[str]
    delimiter: str

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def spaced(self) -> bool:
        """The file is written `a, b, c`, so the space after a separator is not part of the text."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def read_csv(stream: IO[str], name: str, fields: Fields, delimiter: str) -> Iterator[tuple[int, Any]]:
    lines = _checked_lines(stream, name)
    previous_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)  # The csv module has no setting per reader.
    try:
        top: list[str] = []
        size = 0
        while len(top) < _HEADER_WITHIN and size < _HEADER_WITHIN_CHARACTERS and (text := next(lines, "")):
            top.append(text)
            size += len(text)
        if not text and not any(line.strip() for line in top):
            return
        header = _find_header(top, name, fields, delimiter)
        names = header.names
        while not names[-1]:
            names.pop()
        for column in fields.wanted(names):
            if names.count(column) > 1:
                raise UsageError(f"{name}, line {header.index + 1}: two columns are named {column!r}. Rename one.")
        for line, cells in _rows(chain(top[header.index + 1 :], lines), header, name, fields.strict):
            if isinstance(cells, BadRecord):
                yield line, cells
            elif not any(cell.strip() for cell in cells) or cells == header.cells:
                continue
            elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
                problem = (
                    f"the row has {len(cells)} cells, but the header has {len(names)}. "
                    f"Put double quotes around a text that holds {header.delimiter!r} or a line break."
                )
                yield line, BadRecord(problem)
            else:
                yield line, dict(zip(names, cells, strict=False))
    finally:
        csv.field_size_limit(previous_limit)


def _checked_lines(stream: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(stream), 1):
        if line is None:
            raise UsageError(f"{name}, line {number}: {TOO_LONG}")
        if len(line) > _MAX_PARTS and max(map(line.count, ",;\t|")) > _MAX_PARTS:
            raise UsageError(f"{name}, line {number}: {_TOO_WIDE}")
        yield line


def _find_header(top: list[str], name: str, fields: Fields, usual: str) -> _CsvHeader:
    """The first row that names the wanted columns, under the separator that cuts it into most cells."""
    header: _CsvHeader | None = None
    widest: list[str] = []
    for index, line in enumerate(top):
        if line.startswith("```") and header is None:
            raise UsageError(f"{name}, line {index + 1}: a Markdown code fence (```). Remove it and the closing one.")
        splits = [_CsvHeader(index, next(csv.reader([line], delimiter=d), []), d) for d in [usual, *",;\t|"]]
        row = max(splits, key=lambda split: split.filled)
        if row.spaced:
            row = _CsvHeader(index, [" " + cell.strip().strip('"') for cell in row.cells], row.delimiter)
        if not row.filled:
            continue
        is_header = bool(fields.wanted(row.names))
        # A title, or a row of group names, may itself say "Text". The true header is then next, and fuller.
        if header and not (is_header and row.filled > header.filled and not any(n.isdigit() for n in row.names)):
            break
        header = row if is_header else None
        widest = row.names if row.filled > len(widest) else widest
    if header is None:
        raise UsageError(f"{name}: in the header row, {fields.describe_missing(widest)}")
    return header


class _Feed:
    """Lines for the csv module, which keeps those of the current row, so that reading can go back to its second."""

    def __init__(self, lines: Iterator[str], header: _CsvHeader, name: str) -> None:
        self._lines = lines
        self._delimiter = header.delimiter
        self._name = name
        self._again: deque[str] = deque()
        self._rereads_left = _HEADER_WITHIN_CHARACTERS
        self._characters = self._separators = 0
        self.number = header.index + 2
        """The current row's first line."""
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        while line := (self._again.popleft() if self._again else self._fresh()):
            self.taken.append(line)
            if len(self.taken) > 1:
                self._check_row(line)
            yield line

    def _fresh(self) -> str:
        line = next(self._lines, "")
        self._rereads_left += _MAX_REREADS * len(line)
        return line

    def _check_row(self, line: str) -> None:
        self._characters += len(self.taken[-2])
        self._separators += line.count(self._delimiter)
        if len(self.taken) > _MAX_PARTS:
            raise self._error(f"a double quote is not closed within {_MAX_PARTS:,} lines.")
        if self._characters > MAX_RECORD_CHARACTERS:
            raise self._error(_UNCLOSED)
        if self._separators > _MAX_PARTS:
            raise self._error(f"a double quote is never closed, or the row has {_TOO_WIDE}")

    def end_row(self, *, after_one_line: bool = False) -> None:
        if after_one_line:
            self._again.extendleft(reversed(self.taken[1:]))
            self._rereads_left -= sum(map(len, self.taken[1:]))
            if self._rereads_left < 0:
                raise self._error("row after row opens a double quote that is never closed. Check the file's quoting.")
        self.number += 1 if after_one_line else len(self.taken)
        self.taken = []
        self._characters = 0
        self._separators = 0

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{self._name}, line {self.number}: {problem}")


def _rows(
    lines: Iterator[str], header: _CsvHeader, name: str, strict: bool
) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """Yields each row's first line and its cells. After a row with a bad quote, reading goes on at its second line.

    Many TSV writers quote nothing, so there such a row is a text that begins with a quote, and is split at its tabs.
    In such a file, a row that seems to span lines is really several rows between two stray quotes.
    """
    feed = _Feed(lines, header, name)
    unquoted_line = spanning_line = None

    def check_quoting() -> None:
        if strict and unquoted_line and spanning_line:
            raise UsageError(
                f"{name}, line {spanning_line}: a double quote seems to open a text of several lines, but line "
                f"{unquoted_line} shows that this file doesn't quote its cells. Save it with quoting, or as JSON Lines."
            )

    while True:
        try:
            for cells in csv.reader(feed, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True):
                if len(feed.taken) > 1:
                    spanning_line = spanning_line or feed.number
                    check_quoting()
                yield feed.number, cells
                feed.end_row()
            return
        except csv.Error as error:
            if "field limit" in str(error):
                yield feed.number, BadRecord(_UNCLOSED)
            elif header.delimiter == "\t":
                unquoted_line = unquoted_line or feed.number
                check_quoting()
                yield feed.number, feed.taken[0].rstrip("\n").split("\t")
            else:
                yield feed.number, BadRecord('a quoted cell is not closed properly. Inside quotes, write a " as "".')
            feed.end_row(after_one_line=True)

"""JSON Lines, JSON arrays, and objects one after another, all without holding the file."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from gradloom.core.errors import UsageError
from gradloom.data.limits import MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LONG, BadRecord, check_nesting, check_values
from gradloom.data.readers.streams import bounded_lines

_BLOCK = 1 << 18
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # A raw tab inside a string is unambiguous.


def read_json(stream: IO[str], name: str, lines_expected: bool) -> Iterator[tuple[int, Any]]:
    """The content decides between one record a line and free layout: suffixes often say the other."""
    number = 1
    head = stream.readline(_BLOCK)
    while head and _BLANK.fullmatch(head):
        number += head.count("\n")
        head = stream.readline(_BLOCK)
    opening = head.lstrip("\ufeff \t")
    first_record = _parse_line(head)
    if opening.startswith("["):
        by_line = is_conversation(first_record)
    else:
        by_line = opening.strip() != "{" if lines_expected else isinstance(first_record, dict)
    if not by_line:
        yield from _Values(stream, head, number, name)
        return
    if not head.endswith("\n"):
        head += stream.readline(MAX_RECORD_CHARACTERS + 1 - len(head))
    if len(head) > MAX_RECORD_CHARACTERS:
        raise UsageError(f"{name}, line {number}: {TOO_LONG}")
    for at, line in enumerate(chain([head], bounded_lines(stream)), number):
        if line is None:
            yield at, BadRecord(TOO_LONG)
        elif not _BLANK.fullmatch(line):
            yield at, _parse_line(line)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def parse_json(text: str) -> Any:
    check_values(text, 0, len(text))
    try:
        value = _DECODER.decode(text.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise BadRecord(_describe(error)) from None
    check_nesting(value)
    return value


def _parse_line(line: str) -> Any:
    try:
        return parse_json(line)
    except BadRecord as error:
        return error


def _describe(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error})."
    before = error.doc[max(0, error.pos - 40) : error.pos]
    after = error.doc[error.pos : error.pos + 40].strip()
    if after.startswith("```"):
        cause = "a Markdown code fence (```). Remove it"
    elif after.startswith(("//", "/*", "#")):
        cause = "a comment, which JSON does not allow. Remove it"
    elif after == "," or after.startswith((",}", ",]")) or (before.rstrip()[-1:] == "," and after[:1] in ("}", "]")):
        cause = "a trailing comma. Remove it"
    elif after.startswith("'"):
        cause = "single quotes, as Python prints them. JSON needs double quotes"
    elif not after or error.msg.startswith("Unterminated"):
        cause = "the record ends before it is complete. It is cut short, or has a raw line break inside"
    else:
        cause = f"{error.msg.removesuffix(' at').lower()} at {after!r}"
    return f"not valid JSON: {cause}."


class _Values:
    """The values of a file in free layout. An outermost array stands for its items."""

    def __init__(self, stream: IO[str], head: str, line: int, name: str) -> None:
        self._stream = stream
        self._name = name
        self._buffer = head
        self._at = 0
        self._line = line

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while character := self._peek():
            if character != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if (character := self._peek()) == ",":
                    self._advance(self._at + 1)
                elif character != "]":
                    following = repr(character) if character else "the end of the file, which is cut short"
                    raise self._error(f"not valid JSON: expected a comma or ] after the record, but found {following}.")
            self._advance(self._at + 1)

    def _error(self, message: str, lines_on: int = 0) -> UsageError:
        return UsageError(f"{self._name}, line {self._line + lines_on}: {message}")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        rest = self._buffer[self._at :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise self._error(TOO_LONG)
        try:
            check_values(rest, 0, len(rest))
        except BadRecord as error:
            raise self._error(str(error)) from None
        # Doubling keeps the retries of a long record linear in all.
        more = self._stream.read(min(max(_BLOCK, len(rest)), MAX_RECORD_CHARACTERS + 1 - len(rest)))
        if more:
            self._buffer = rest + more
            self._at = 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            blank = _BLANK.match(self._buffer, self._at)
            assert blank is not None
            self._advance(blank.end())
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if not (may_go_on and self._refill()):
                    raise self._error(_describe(error), self._buffer.count("\n", self._at, error.pos)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_describe(error)) from None
        line = self._line
        start = self._at
        self._advance(end)
        try:
            check_values(self._buffer, start, end)
            check_nesting(value)
        except BadRecord as error:
            return line, error
        return line, value

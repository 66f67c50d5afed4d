"""What counts as a bad record, and the sizes beyond which one is refused."""

import re
from typing import Any

MAX_RECORD_CHARACTERS = 64_000_000
MAX_VALUES = 5_000_000
MAX_NESTING = 100
MAX_MESSAGES = 2_000
MAX_CONVERSATION_CHARACTERS = 8_000_000
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 << 20
MAX_RECORD_PIXELS = 1_000_000_000

TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels."
TOO_MANY = f"the record holds more than the limit of {MAX_VALUES:,} values. Split it, or drop fields that aren't read."

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class BadRecord(Exception):
    """One record can't be used, but the next can be read. Whoever catches it adds the file and line."""


def check_values(text: str, start: int, stop: int) -> None:
    """For JSON, before it is parsed: a value of three characters can take a hundred bytes."""

    def marks(start: int, stop: int) -> int:
        return sum(text.count(mark, start, stop) for mark in ",[{")

    if stop - start <= MAX_VALUES or marks(start, stop) <= MAX_VALUES:
        return
    count = 0
    for number, string in enumerate(_STRING.finditer(text, start, stop)):
        count += marks(start, string.start())
        start = string.end()
        if count > MAX_VALUES or number > 2 * MAX_VALUES:
            raise BadRecord(TOO_MANY)
    if count + marks(start, stop) > MAX_VALUES:
        raise BadRecord(TOO_MANY)


def check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise BadRecord(TOO_DEEP)


def check_unicode(text: str) -> None:
    """Refuse what no tokenizer takes: bytes that did not decode, and halves of surrogate pairs."""
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(describe_bad_character(text[error.start])) from None


def describe_bad_character(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:  # Where the surrogateescape handler keeps a byte.
        return (
            f"the byte 0x{code - 0xDC00:02X} is not valid in the file's encoding (UTF-8 unless you name another). "
            "Save the file as UTF-8, or name its encoding, such as --data-encoding cp1252."
        )
    return f"the text has half of a surrogate pair (\\u{code:04x}), as when an emoji is cut in two. Remove it."

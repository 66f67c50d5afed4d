"""Open a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, BinaryIO

from gradloom.core.errors import UsageError
from gradloom.data.limits import MAX_RECORD_CHARACTERS, describe_bad_character

_BLOCK = 1 << 18
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"PAR1\x15": "a Parquet file. Give it the suffix .parquet",
    b"MMIDIDX": "a Megatron index. Give it the suffix .idx",
    b"ARROW1": "an Arrow file. Give it the suffix .arrow",
    b"\xff\xff\xff\xff": "an Arrow file. Give it the suffix .arrow",
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def open_text(raw: BinaryIO, name: str, encoding: str | None) -> Iterator[IO[str]]:
    """Lines end in \\n. Bytes that don't decode become surrogates, so that they are reported with their line."""
    import zstandard

    try:
        stream = io.BufferedReader(_decompressed(raw), _BLOCK)
        chosen = _encoding(stream.peek(4096)[:4096], name, encoding)
        errors = "surrogatepass" if chosen.startswith(("utf-16", "utf-32")) else "surrogateescape"
        yield io.TextIOWrapper(stream, encoding=chosen, errors=errors)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError, UnicodeError) as error:
        raise UsageError(f"{name} is damaged or cut short ({error}). Copy or download it again.") from None


def _decompressed(raw: BinaryIO) -> Any:
    head = raw.read(10)
    raw.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if head.startswith(b"\x28\xb5\x2f\xfd") or re.match(rb"[\x50-\x5f]\x2a\x4d\x18", head):
        return _Zstd(raw)
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(raw)
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P)", head):
        return bz2.BZ2File(raw)
    return raw


class _Zstd(io.RawIOBase):
    """zstandard's own reader doesn't notice a file that was cut short, and pyarrow's refuses `zstd --long=31`."""

    def __init__(self, raw: BinaryIO) -> None:
        import zstandard

        self._raw = raw
        self._codec = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._input = b""
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            # Small reads bound what one call can expand to.
            data = self._input or self._raw.read(2048)
            self._input = b""
            if not data:
                if self._frame is not None:
                    raise EOFError("the last zstd frame is incomplete")
                return 0
            self._frame = self._frame or self._codec.decompressobj()
            self._output = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._input = self._frame.unused_data
                self._frame = None
        count = min(len(buffer), len(self._output))
        buffer[:count] = self._output[:count]
        self._output = self._output[count:]
        return count


def _encoding(head: bytes, name: str, named_encoding: str | None) -> str:
    """A byte-order mark decides, then --data-encoding. Without either, UTF-16 and UTF-32 show by their zero bytes."""
    detected = json.detect_encoding(head)
    if detected in ("utf-8-sig", "utf-16", "utf-32"):
        return detected
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UsageError(f"{name} is {kind}.")
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise UsageError(f"{name} is a tar archive. Unpack it, and name the folder.")
    if named_encoding is not None:
        return codecs.lookup(named_encoding).name
    encoding = "utf-8"
    if head.count(0) > len(head) // 4:
        # The first character, by which `detected` goes, may have no zero byte, or one on the other side.
        is_little_endian = head[1::2].count(0) > head[0::2].count(0)
        encoding = detected if detected.startswith("utf-32") else "utf-16-le" if is_little_endian else "utf-16-be"
    if head.decode(encoding, "ignore").count("\0") > max(8, len(head) // 20):
        raise UsageError(
            f"{name} is not a text file: it begins with many zero bytes. If it is UTF-16 or UTF-32 without a "
            "byte-order mark, say so, as in --data-encoding utf-16-le."
        )
    return encoding


def bounded_lines(stream: IO[str]) -> Iterator[str | None]:
    """Each line, or None for one beyond the limit, which is never held whole."""
    while line := stream.readline(MAX_RECORD_CHARACTERS + 1):
        if len(line) <= MAX_RECORD_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = stream.readline(_BLOCK)


def text_blocks(stream: IO[str], name: str) -> Iterator[str]:
    """A text file in blocks, without blank lines at either end, and ending in one newline unless it is empty."""
    line = 1
    blank = ""
    started = False
    while block := stream.read(_BLOCK):
        if not block.isascii() and (bad := _SURROGATE.search(block)):
            line += block.count("\n", 0, bad.start())
            raise UsageError(f"{name}, line {line}: {describe_bad_character(bad.group())}")
        line += block.count("\n")
        body = block.rstrip()
        if not body:
            blank += block
            if len(blank) > MAX_RECORD_CHARACTERS:
                raise UsageError(f"{name}, line {line}: over {MAX_RECORD_CHARACTERS:,} blank characters in a row.")
            continue
        trailing = block[len(body) :]
        body = blank + body
        blank = trailing
        if not started:
            body = body[body.rfind("\n", 0, len(body) - len(body.lstrip())) + 1 :]
        started = True
        yield body
    if started:
        yield blank.partition("\n")[0] + "\n"

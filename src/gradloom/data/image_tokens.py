"""Tokenising an example that has images, and noting in the cache what a step will need of them.

The processor expands each placeholder, in its own way and by the image's size, and says nothing of what became of the
rest of the text. So the example is also tokenised with its placeholders as they are, which gives the scored tokens, and
the text between the images is then found again among the processor's tokens.

These files join those of the entry, if it has any image:

    images.bin    four int64 for each chat example: its note's offset and size, where its images end, their pixel values
    notes.bin     a JSON object for each example with images: those, and the processor's other values for each token
    embedded.bin  the files of the images that lie inside the data, where they can't be read at random
    paths.json    [file number, path, digest or null] for each image that the data names by a path
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gradloom.core.errors import UsageError, first_line
from gradloom.data.images import Reference, content_digest, read_bytes
from gradloom.data.limits import BadRecord
from gradloom.data.processor import Processor

INDEX = "images.bin"
NOTES = "notes.bin"
EMBEDDED = "embedded.bin"
PATHS = "paths.json"
TEXT_KEYS = ("input_ids", "attention_mask")

Spans = list[tuple[int, int]]
_SLACK = 2
"""This many tokens beside a placeholder may merge with what the processor writes there, as newlines do."""


class OpenImage(NamedTuple):
    reference: Reference
    digest: str
    picture: Any


class ImageTokens(NamedTuple):
    """An example's tokens, with its images expanded."""

    ids: list[int]
    spans: Spans
    images: list[tuple[Reference, str]]
    """Each has the digest of its file."""
    sizes: list[tuple[int, int]]
    per_token: dict[str, list[list[int]]]
    """For each of the processor's other keys that has a value for each token, its runs of [value, length]."""
    end: int
    """The example may be cut from here on."""
    pixel_values: int


def expand(processor: Processor, text: str, ids: list[int], spans: Spans, images: Sequence[OpenImage]) -> ImageTokens:
    """`ids` are the tokens of `text`, with one for each image, and `spans` are the scored ones among them."""
    placeholder = processor.tokenizer.convert_tokens_to_ids(processor.placeholder)
    start_token = processor.tokenizer.bos_token
    sizes = [image.picture.size for image in images]
    try:
        pictures = [image.picture for image in images]
        result = processor([text], [pictures], add_start=not (start_token and text.startswith(start_token)))
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        shown = ", ".join(f"{width} x {height}" for width, height in sizes[:4])
        raise BadRecord(f"the model's processor refuses the images ({shown}): {first_line(error)}.") from None
    expanded = result["input_ids"][0].tolist()

    edges = [at for at, token in enumerate(ids) if token == placeholder]
    if len(edges) != len(images) or spans[-1][0] < edges[-1]:
        raise BadRecord(f"the tokenizer doesn't keep the placeholder {processor.placeholder} of each image whole.")
    if processor.image_token_id != placeholder and processor.image_token_id in ids:
        raise BadRecord("the text has the token that stands for a part of an image. Remove it.")

    # 1. Find each stretch of text between the images, also one that isn't scored, since a later one may repeat it. The
    # last ends as we have it, with any token to stop on.
    moved: Spans = []
    cursor = start = 0
    for before, after in pairwise([-1, *edges, len(ids)]):
        is_last = after == len(ids)
        inside = [span for span in spans if before < span[0] < after]
        start = min([before + 1 + _SLACK, *(first for first, _ in inside)])
        stop = inside[-1][0] if is_last else max([after - _SLACK, *(last for _, last in inside)])
        if start >= stop and not is_last:
            continue
        cursor = _find(expanded, ids[start:stop], cursor, from_end=len(ids) - start if is_last else None)
        moved += [(first + cursor - start, last + cursor - start) for first, last in inside]
        if not is_last:
            cursor += stop - start
    tokens = expanded[:cursor] + ids[start:]

    # 2. Keep what else the processor says of each token.
    per_token = {}
    for key, value in result.items():
        if key in TEXT_KEYS or tuple(getattr(value, "shape", ())[:2]) != (1, len(expanded)) or not _is_about_text(key):
            continue
        if value.ndim > 2:
            raise UsageError(f"This model's tokens attend to images through {key!r}, which the trainer can't pack.")
        values = value[0, :cursor].tolist() + [int(value[0, cursor])] * (len(tokens) - cursor)
        per_token[key] = [[item, len(list(run))] for item, run in groupby(values)]
    pixel_values = sum(value.numel() for key, value in result.items() if key.startswith("pixel_values"))
    return ImageTokens(tokens, moved, [image[:2] for image in images], sizes, per_token, cursor, pixel_values)


def _is_about_text(key: str) -> bool:
    """An image may happen to have as many patches as its text has tokens."""
    return not key.startswith(("pixel_", "image_"))


def _find(tokens: list[int], wanted: list[int], cursor: int, from_end: int | None) -> int:
    """Return where `wanted` lies: first after `cursor`, or else closest to `from_end` tokens before the end."""
    places = range(cursor, len(tokens) - len(wanted) + 1)
    order = places if from_end is None else sorted(places, key=lambda at: abs(len(tokens) - from_end - at))
    for at in order:
        if tokens[at : at + 1] == wanted[:1] and tokens[at : at + len(wanted)] == wanted:
            return at
    raise BadRecord("the model's processor changes the text between the images, so the answers can't be found in it.")


def path_digest(path: Path) -> str | None:
    with suppress(BadRecord):
        return content_digest(read_bytes(path.name, path.parent))
    return None


class ImageWriter:
    """Writes an entry's files for images. It makes none until it gets the first."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._files: dict[str, BinaryIO] = {}
        self._embedded: dict[str, int] = {}
        self._examples = 0
        self.digest = hashlib.sha256()
        """It covers the images' contents and their tokens' values, but not where their files are."""
        self.totals = {"images": 0, "pixel_values": 0}

    def add(self, tokens: ImageTokens | None, file_number: int) -> None:
        """Add the next chat example."""
        if tokens is not None and not self._files:
            names = (INDEX, NOTES, EMBEDDED)
            self._files = {name: self._stack.enter_context((self._folder / name).open("wb")) for name in names}
            self._files[INDEX].write(bytes(32 * self._examples))
        self._examples += 1
        if self._files:
            row = [0] * 4 if tokens is None else self._write_note(tokens, file_number)
            self._files[INDEX].write(np.array(row, "<i8").tobytes())

    def _write_note(self, tokens: ImageTokens, file_number: int) -> list[int]:
        images = []
        for (reference, digest), size in zip(tokens.images, tokens.sizes, strict=True):
            image: dict[str, Any] = {"digest": digest, "size": size}
            if isinstance(reference, str):
                image |= {"file": file_number, "path": reference}
            else:
                if digest not in self._embedded:
                    self._embedded[digest] = self._files[EMBEDDED].tell()
                    self._files[EMBEDDED].write(reference)
                image |= {"offset": self._embedded[digest], "bytes": len(reference)}
            images.append(image)
        note = json.dumps({"images": images, "per_token": tokens.per_token}).encode()
        offset = self._files[NOTES].tell()
        self._files[NOTES].write(note)
        self.digest.update(json.dumps([self._examples, [d for _, d in tokens.images], tokens.per_token]).encode())
        self.totals["images"] += len(images)
        self.totals["pixel_values"] += tokens.pixel_values
        return [offset, len(note), tokens.end, tokens.pixel_values]

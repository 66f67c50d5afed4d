"""Adding the pixels, and all else that the processor returns, to a batch of cached tokens."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.errors import GradloomError
from gradloom.data import image_tokens
from gradloom.data.cache import digest_of
from gradloom.data.images import Reference, content_digest, decode, describe, read_bytes
from gradloom.data.limits import BadRecord
from gradloom.data.processor import Processor

IMAGE_KEYS = "image_keys"
"""In a batch of preference pairs, a hash of each sequence's images, or 0 for none. It is not for the model."""


class StoredImage(NamedTuple):
    reference: Reference
    folder: Path
    digest: str
    size: tuple[int, int]

    def open(self) -> Any:
        name = describe(self.reference, self.folder)
        try:
            data = read_bytes(self.reference, self.folder)
            if content_digest(data) != self.digest:
                raise BadRecord(f"{name} has changed.")
            return decode(data, name)
        except BadRecord as error:
            raise GradloomError(
                f"Since the run began, {error} Restore it, and start the run again to resume."
            ) from None


class ExampleImages(NamedTuple):
    images: list[StoredImage]
    per_token: dict[str, list[list[int]]]
    pixel_values: int


@dataclass(frozen=True)
class ImageNotes:
    """Reads what `ImageWriter` wrote."""

    entry: Path
    folders: tuple[Path, ...]
    """For each of the entry's data files, where its paths start."""

    def of(self, example: int, open_: Callable[[Path, str], np.ndarray]) -> ExampleImages | None:
        offset, size, _, pixel_values = open_(self.entry / image_tokens.INDEX, "<i8").reshape(-1, 4)[example].tolist()
        if not size:
            return None
        note = json.loads(open_(self.entry / image_tokens.NOTES, "u1")[offset : offset + size].tobytes())
        images = []
        for image in note["images"]:
            if "path" in image:
                reference = image["path"]
            else:
                reference = open_(self.entry / image_tokens.EMBEDDED, "u1")[image["offset"] :][
                    : image["bytes"]
                ].tobytes()
            images.append(StoredImage(reference, self.folders[image.get("file", 0)], image["digest"], image["size"]))
        return ExampleImages(images, note["per_token"], pixel_values)


def image_inputs(
    processor: Processor, sequences: Sequence[Sequence[tuple[int, ExampleImages | None]]], width: int
) -> dict[str, Any]:
    """Return a batch's keys for its images. Each sequence is a list of documents, as their lengths and images."""
    import torch

    per_token: dict[str, np.ndarray] = {}
    pictures = []
    opened: dict[str, Any] = {}  # Both sides of a pair, and the examples of one conversation, have the same images.
    for row, documents in enumerate(sequences):
        at = 0
        for length, example in documents:
            if example is not None:
                for key, runs in example.per_token.items():
                    values = per_token.setdefault(key, np.zeros((len(sequences), width), np.int64))
                    values[row, at : at + length] = np.repeat(*np.array(runs).T)[:length]
                opened |= {image.digest: image.open() for image in example.images if image.digest not in opened}
                pictures.append([opened[image.digest] for image in example.images])
            at += length
    if not pictures:
        return {}
    result = processor([processor.placeholder * len(some) for some in pictures], pictures)
    pixels = {key: value for key, value in result.items() if key not in image_tokens.TEXT_KEYS}
    return pixels | {key: torch.from_numpy(values) for key, values in per_token.items()}


def image_key(examples: Sequence[ExampleImages | None]) -> int:
    digests = [image.digest for example in examples if example is not None for image in example.images]
    return int(digest_of(digests)[:15], 16) if digests else 0

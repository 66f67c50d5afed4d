"""The images that a record names: where they are, where they go in its messages, and how they are decoded."""

import base64
import hashlib
import io
import os
import re
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize
from urllib.parse import unquote

from gradloom.core.errors import first_line
from gradloom.data.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, BadRecord

if TYPE_CHECKING:
    from PIL.Image import Image

Reference = str | bytes
"""An image's path as the record has it, or the contents of its file."""

MARK = "\U0010fffd"
"""In a message's content, this private character stands for an image."""
PLACEHOLDER = "<image>"
FIELDS = ("images", "image", "image_url", "image_path")
PART_TYPES = ("image", "image_url", "input_image")

_KEYS = ("bytes", "image", "image_url", "url", "path", "source")
# Pillow has many more, and hands some to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ADDRESS = re.compile(r"\s*[A-Za-z][\w+.-]+://")
_BASE64_FILE = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/\s]{32,}=*\s*")
"""A PNG, JPEG, GIF or WebP file in bare base64, as Ollama has them."""


def reference_of(value: Any, what: str) -> Reference | None:
    """Read one image of a field or of a message's part. A part that only marks an image's place gives None."""
    if isinstance(value, dict):
        if isinstance(encoded := value.get("base64") or value.get("data"), str):
            return _from_base64(encoded, what)
        return next((reference_of(value[key], what) for key in _KEYS if value.get(key)), None)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadRecord(f"{what} is not an image's path, its bytes or a data URL.")
    if value[:5].lower() == "data:":
        header, _, encoded = value.partition(",")
        if not header.lower().endswith(";base64"):
            raise BadRecord(f"{what} is a data URL that is not in base64.")
        return _from_base64(encoded, what)
    if value.startswith("file:///"):
        return unquote(value.removeprefix("file://"))
    if _ADDRESS.match(value):
        # The rest of an address may hold a password or a signature.
        scheme = value.partition(":")[0].strip()[:20]
        raise BadRecord(
            f"{what} is a remote address ({scheme}), which is never fetched. Download it, and give its path."
        )
    return _from_base64(value, what) if _BASE64_FILE.fullmatch(value) else value


def _from_base64(text: str, what: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()) + "==", altchars=b"-_")
    except ValueError:
        raise BadRecord(f"{what} is not valid base64.") from None


def describe(reference: Reference, folder: Path) -> str:
    return "an embedded image" if isinstance(reference, bytes) else f"the image {str(folder / reference)[:300]}"


def locate(path: Path) -> Path:
    """Return the file that a path means. macOS spells accents in another form, and Windows has other separators."""
    text = str(path).replace("\\", "/")
    spellings = (str(path), text, normalize("NFC", text), normalize("NFD", text))
    return next((Path(spelling) for spelling in dict.fromkeys(spellings) if os.path.exists(spelling)), path)


def read_bytes(reference: Reference, folder: Path) -> bytes:
    """Return the contents of an image's file. A path is relative to `folder`."""
    if isinstance(reference, bytes):
        return reference
    name = describe(reference, folder)
    try:
        path = locate(folder / reference)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadRecord(f"{name} is not an ordinary file.")
        if status.st_size > MAX_IMAGE_BYTES:
            raise BadRecord(f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
        return path.read_bytes()
    except FileNotFoundError:
        raise BadRecord(f"{name} does not exist. Paths start at the data file's folder, or at --image-dir.") from None
    except (OSError, ValueError) as error:
        raise BadRecord(f"{name} can't be read: {getattr(error, 'strerror', error)}.") from None


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def decode(data: bytes, name: str) -> "Image":
    """Return the image as a viewer shows it: turned upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = f"{name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[kind for kind in _FORMATS if kind in Image.OPEN])
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise BadRecord(too_large)
        if image.mode.startswith(("I", "F")):
            raise BadRecord(f"{name} has over 8 bits a pixel, which would be clipped to white. Save it with 8.")
        upright = ImageOps.exif_transpose(image)
        if upright.has_transparency_data:  # Without its alpha, black ink on a clear ground would be all black.
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")
    except (BadRecord, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadRecord(too_large) from None
    except UnidentifiedImageError:
        raise BadRecord(f"{name} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Each decoder raises its own.
        raise BadRecord(f"{name} is damaged: {first_line(error)}.") from None


def place_images(
    messages: list[dict[str, Any]], own: list[Reference | None], listed: list[Reference]
) -> list[Reference]:
    """Put a `MARK` in the messages for each of a record's images, and return the images in that order.

    `own` has an entry for each mark that the messages have already. It is None where the image is among those that the
    record has `listed`. If the messages show no place for those, they go at the start of the first question, as in TRL.
    """
    questions = [message for message in messages if message["role"] != "assistant"]
    if listed and None not in own and not any(PLACEHOLDER in message["content"] for message in questions):
        if own:
            raise BadRecord("the record has images both in a field and in its messages, and no place for the former.")
        if first := next((message for message in messages if message["role"] == "user"), None):
            first["content"] = PLACEHOLDER * len(listed) + first["content"]
    if sum(message["content"].count(MARK) for message in messages) != len(own):
        raise BadRecord("the text has the character U+10FFFD, which can't stand beside images. Remove it.")
    if any(MARK in message["content"] for message in messages if message["role"] == "assistant"):
        raise BadRecord("an answer has an image, but the model learns to write only text.")

    # Where parts mark all the places, a placeholder in the text is only text.
    in_text = not own or own.count(None) < len(listed)
    places: list[Reference | None] = []
    remaining = iter(own)
    for message in questions:
        for match in re.findall(f"{MARK}|{PLACEHOLDER}" if in_text else MARK, message["content"]):
            places.append(next(remaining) if match == MARK else None)
        if in_text:
            message["content"] = message["content"].replace(PLACEHOLDER, MARK)
    if places.count(None) != len(listed):
        raise BadRecord(
            f"the number of images ({len(listed)}) is not that of their places in the messages ({places.count(None)}). "
            f'Mark each with {PLACEHOLDER}, or with a part {{"type": "image"}}.'
        )
    unplaced = iter(listed)
    return [next(unplaced) if image is None else image for image in places]


def as_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message with its content as the list of parts that a processor's chat template takes."""
    content = message["content"]
    if not content or (message["role"] == "tool" and MARK not in content):
        return message
    pieces = filter(None, re.split(f"({MARK})", content))
    parts = [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts}

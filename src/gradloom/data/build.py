"""Tokenise files into one cache entry, a batch at a time.

The entry's files, all little-endian and without headers:

    text.bin    the tokens of all text documents, end to end
    chat.bin    the tokens of all chat examples, end to end
    mask.bin    one byte for each token of chat.bin: 1 if it is scored
    index.bin   three int64 for each chat example: its start in chat.bin, its length, its first scored position
    origin.bin  one int64 for each chat example: the number of the conversation that it was made from

`image_tokens` describes the files of an entry with images.
"""

import hashlib
import json
import os
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.core.errors import UsageError
from gradloom.data.chat import Example, Renderer
from gradloom.data.config import DataConfig
from gradloom.data.encode import PIECE, Encoder, TextPiece, TextSplitter
from gradloom.data.image_tokens import PATHS, ImageTokens, ImageWriter, OpenImage, expand
from gradloom.data.images import MARK, Reference, content_digest, decode, describe, read_bytes
from gradloom.data.limits import MAX_RECORD_PIXELS, BadRecord
from gradloom.data.processor import Processor
from gradloom.data.readers.documents import read_documents
from gradloom.data.records import Conversation, Document, Fields, Text
from gradloom.data.sources import DataFile

_FILES = ("text.bin", "chat.bin", "mask.bin", "index.bin")
_UNREAD_NAMES = 100
_IN_FLIGHT = 2  # The tokenizer frees the GIL, so one batch is read while others are tokenised.
_IMAGE_WORKERS = min(os.cpu_count() or 1, 32)
FileLine = tuple[int, int]  # file number, line


def describe_place(file: DataFile, line: int) -> str:
    return f"{file.name}, {'row' if file.format in ('parquet', 'arrow') else 'line'} {line}" if line else file.name


def image_folder(file: DataFile, config: DataConfig) -> Path:
    return (Path(config.image_dir).expanduser() if config.image_dir else file.path.parent).absolute()


@dataclass
class _StringBatch:
    """Text pieces and chat examples that are tokenised in one call, each with the line that it came from."""

    pieces: list[TextPiece] = field(default_factory=list)
    piece_places: list[FileLine] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    example_places: list[FileLine] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)
    """For each example, the number of its conversation."""
    size: int = 0
    """The batch's characters, and some more for each item."""


@dataclass
class _TokenisedBatch:
    """A batch's part of each of the entry's files, and what messages may need to point at."""

    text: np.ndarray
    chat: np.ndarray
    mask: np.ndarray
    index: np.ndarray
    origins: np.ndarray
    largest: tuple[int, FileLine]
    """The largest token id."""
    longest: tuple[int, FileLine]
    """The length of the longest chat example."""
    last_scored: list[tuple[int, FileLine]]
    """The token that ends each answer."""
    images: list[tuple[ImageTokens | None, FileLine]]


class _BatchReader:
    """Turns files into batches of strings, and counts what it meets."""

    def __init__(
        self,
        encoder: Encoder,
        config: DataConfig,
        fields: Fields,
        processor: Processor | None,
        pool: ThreadPoolExecutor,
    ) -> None:
        self._encoder = encoder
        self._processor = processor
        self._pool = pool
        self._waiting: deque[tuple[Callable[[], list[Example]], DataFile, FileLine]] = deque()
        """Conversations in their order, from the first whose images the pool has yet to process."""
        image_id = processor.image_token_id if processor else None
        self._image_token = None if image_id is None else encoder.tokenizer.convert_ids_to_tokens(image_id)
        self.paths: set[tuple[int, str, str | None]] = set()
        """For each image that a file names: the file's number, the path, and the digest of what was read there."""
        self._config = config
        self._fields = fields
        self._splitter = TextSplitter(encoder)
        self._renderer = Renderer(encoder, config.template_date, processor.chat_template if processor else None)
        self._full_size = min(os.cpu_count() or 1, 16) << 17
        self._batch = _StringBatch()
        self.counts: Counter[str] = Counter()
        self.fields: set[str] = set()
        self.unread: dict[str, None] = {}
        self.stop_tokens: set[int] = set()
        self.remarks: dict[str, list[int]] = {}
        """For each key of `report.REMARKS`: a count, and the file number and line of the first."""
        self.first_bad: list[tuple[int, int, str]] = []
        self.empty_files: list[int] = []

    def batches(self, files: Sequence[DataFile], update: Callable[[int], None]) -> Iterator[_StringBatch]:
        done = 0
        for number, file in enumerate(files):
            before = self.counts["documents"] + self.counts["conversations"]
            with file.path.open("rb") as raw:
                for line, document in read_documents(raw, file, self._fields, self._config.data_encoding):
                    try:
                        if isinstance(document, BadRecord):
                            raise document
                        yield from self._add(document, file, (number, line))
                    except BadRecord as error:
                        self._bad(error, file, (number, line))
                    if self._waiting or not self._batch.size:
                        update(done + raw.tell())
            yield from self._drain(0)
            done += file.size
            if before == self.counts["documents"] + self.counts["conversations"]:
                self.empty_files.append(number)
        yield self._batch

    def remark(self, key: str, place: FileLine) -> None:
        self.remarks.setdefault(key, [0, *place])[0] += 1

    def _add(self, document: Document, file: DataFile, place: FileLine) -> Iterator[_StringBatch]:
        self.fields.add(document.field)
        self._note_unread(document.unread)
        if not document.learn:
            self.remark("record_off", place)
        elif isinstance(document, Text):
            yield from self._add_text(document, place)
        else:
            yield from self._add_conversation(document, file, place)

    def _note_unread(self, names: Sequence[str]) -> None:
        if names and len(self.unread) < _UNREAD_NAMES:
            self.unread.update(dict.fromkeys(name[:40] for name in names[:_UNREAD_NAMES]))

    def _add_conversation(self, conversation: Conversation, file: DataFile, place: FileLine) -> Iterator[_StringBatch]:
        if conversation.has_muted:
            self.remark("answer_off", place)
        sides = [conversation] if conversation.rejected is None else [conversation, conversation.rejected]
        if not all(side.scored for side in sides):
            self.counts["unanswered"] += 1
            return
        rendered = [self._renderer.render(side, describe_place(file, place[1])) for side in sides]
        examples = [example for side in rendered for example in side.examples]
        if conversation.rejected is not None:
            if len(examples) != 2:
                raise BadRecord("an answer has several turns, and the chat template rewrites the earlier ones.")
            examples = [example._replace(to_end=True) for example in examples]
        self._note_unread([name for side in rendered for name in side.unread])
        for key in set().union(*(side.remarks for side in rendered)):
            self.remark(key, place)
        if not conversation.images:
            for example in examples:
                self._check_no_image_token(example.text)
            self._waiting.append((partial(list, examples), file, place))
            yield from self._drain(2 * _IMAGE_WORKERS if len(self._waiting) > 1 else 0)
            return
        if conversation.rejected is not None and conversation.rejected.images != conversation.images:
            raise BadRecord("'chosen' and 'rejected' have different images.")
        processed = self._pool.submit(self._with_images, conversation, examples, file, place[0])
        self._waiting.append((processed.result, file, place))
        yield from self._drain(2 * _IMAGE_WORKERS)

    def _drain(self, keep: int) -> Iterator[_StringBatch]:
        """Adds all but `keep` of the waiting conversations to the batch."""
        while len(self._waiting) > keep:
            result, file, place = self._waiting.popleft()
            try:
                examples = result()
            except BadRecord as error:
                self._bad(error, file, place, in_order=True)
                continue
            self._batch.origins += [self.counts["conversations"]] * len(examples)
            self.counts["conversations"] += 1
            self._batch.examples += examples
            self._batch.example_places += [place] * len(examples)
            self._batch.size += sum(map(_size, examples))
            if self._batch.size >= self._full_size:
                yield self._take()

    def _check_no_image_token(self, text: str) -> None:
        """Beside another record's images, the model would take the token for a part of those."""
        if self._image_token and self._image_token in text:
            raise BadRecord(f"the text has {self._image_token}, which stands for an image, and the record has none.")

    def _with_images(
        self, conversation: Conversation, examples: list[Example], file: DataFile, number: int
    ) -> list[Example]:
        """Runs in the pool. Each example has the first few of the conversation's images."""
        assert self._processor is not None
        folder = image_folder(file, self._config)
        images: list[OpenImage] = []
        for reference in conversation.images:
            images.append(self._open_image(reference, folder, number))
            if sum(image.picture.width * image.picture.height for image in images) > MAX_RECORD_PIXELS:
                raise BadRecord(f"the images have more than the limit of {MAX_RECORD_PIXELS:,} pixels in all.")
        counts = [example.text.count(self._processor.placeholder) for example in examples]
        wanted = sum(message["content"].count(MARK) for message in conversation.messages[: conversation.scored[-1]])
        if counts[-1] != wanted or max(counts) > wanted:
            raise BadRecord(
                f"the number of images ({wanted}) is not that of the placeholders {self._processor.placeholder} in "
                f"the rendered text ({counts[-1]}). The chat template leaves images out, or a message has that token."
            )
        expanded = []
        for example, count, (ids, spans) in zip(examples, counts, _chat_tokens(examples, self._encoder), strict=True):
            tokens = expand(self._processor, example.text, ids, spans, images[:count]) if count else None
            expanded.append(example._replace(with_images=tokens))
        return expanded

    def _open_image(self, reference: Reference, folder: Path, number: int) -> OpenImage:
        digest = None
        try:
            data = read_bytes(reference, folder)
            digest = content_digest(data)
        finally:
            if isinstance(reference, str):  # Also for a bad image: if it is mended, the entry must be built again.
                self.paths.add((number, reference, digest))
        return OpenImage(reference, digest, decode(data, describe(reference, folder)))

    def _add_text(self, document: Text, place: FileLine) -> Iterator[_StringBatch]:
        self._check_no_image_token(document.text)
        self.stop_tokens.update(self._renderer.stop_tokens_of(document.text))
        is_complete = self._splitter.idle and not document.more
        if is_complete and (not document.text or document.text.isspace()):
            self.counts["empty"] += 1
            return
        if not document.more:
            self.counts["documents"] += 1
        pieces: Iterable[TextPiece] = [TextPiece(document.text, 0, True, True)]
        if not is_complete or len(document.text) > PIECE:
            pieces = self._splitter.feed(document.text, not document.more)
        for piece in pieces:
            self._batch.pieces.append(piece)
            self._batch.piece_places.append(place)
            self._batch.size += len(piece.text) + 32
            if self._batch.size >= self._full_size:
                yield self._take()

    def _take(self) -> _StringBatch:
        batch = self._batch
        self._batch = _StringBatch()
        return batch

    def _bad(self, error: BadRecord, file: DataFile, place: FileLine, in_order: bool = False) -> None:
        if not self._config.skip_bad_records:
            if not in_order:  # An earlier record's image may be bad too.
                list(self._drain(0))
            raise UsageError(
                f"{describe_place(file, place[1])}: {error}\nTo go on without such records, add --skip-bad-records."
            ) from None
        self.counts["bad"] += 1
        if len(self.first_bad) < 3:
            self.first_bad.append((*place, str(error)))


def _size(example: Example) -> int:
    """About how many bytes a batch holds for the example."""
    if example.with_images is None:
        return len(example.text) + 32
    return len(example.with_images.ids) + sum(len(reference) for reference, _ in example.with_images.images)


def _chat_tokens(examples: list[Example], encoder: Encoder) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
    """Each example's tokens, and the spans of them that are scored."""
    texts = [e.text[: e.spans[-1][0]] if e.split else e.text for e in examples]
    encoded = encoder.encode_spans(texts, [e.spans[:-1] if e.split else e.spans for e in examples])
    for example, (ids, spans) in zip(examples, encoded, strict=True):
        if example.with_images is not None:
            yield example.with_images.ids, example.with_images.spans
            continue
        if example.split:
            answer = encoder.encode_continuation(example.text[slice(*example.spans[-1])])
            spans = [*spans, (len(ids), len(ids) + len(answer))]
            ids = ids + answer
        before = _missing_prefix(ids, encoder) if example.framed or example.needs_start else []
        after = _missing_suffix(ids, encoder) if example.framed else list(example.closing)
        spans = [(start + len(before), end + len(before)) for start, end in spans]
        spans[-1] = spans[-1][0], spans[-1][1] + len(after)
        yield before + ids + after, spans


def _missing_prefix(ids: list[int], encoder: Encoder) -> list[int]:
    """A text that a template has already rendered brings its own start token, and perhaps its own end."""
    return [] if ids[: len(encoder.prefix)] == encoder.prefix else encoder.prefix


def _missing_suffix(ids: list[int], encoder: Encoder) -> list[int]:
    return [] if ids[len(ids) - len(encoder.suffix) :] == encoder.suffix else encoder.suffix


def _tokenise(batch: _StringBatch, encoder: Encoder, image_id: int | None) -> _TokenisedBatch:
    text = array("I")
    text_ends = []
    for piece, ids in zip(batch.pieces, encoder.encode([piece.text for piece in batch.pieces]), strict=True):
        if piece.first:
            text.fromlist(_missing_prefix(ids, encoder))
        text.fromlist(ids[piece.skip :] if piece.skip else ids)
        if piece.last:
            text.fromlist(_missing_suffix(ids, encoder))
        text_ends.append(len(text))

    chat = array("I")
    masks = [np.zeros(0, np.uint8)]
    index = []
    last_scored = []
    encoded = _chat_tokens(batch.examples, encoder)
    for (ids, spans), example, place in zip(encoded, batch.examples, batch.example_places, strict=True):
        last_scored += [(ids[end - 1], place) for start, end in spans if end > start]
        mask = np.zeros(len(ids), np.uint8)
        for start, end in spans:
            mask[max(start, 1) : end] = 1  # Nothing comes before the first token to predict it from.
        if example.to_end:
            mask[spans[-1][1] :] = 1
        index.append((len(chat), len(ids), int(mask.argmax()) if mask.any() else np.iinfo(np.int64).max))
        chat.fromlist(ids)
        masks.append(mask)

    largest: tuple[int, FileLine] = (-1, (0, 0))
    chat_ends = [start + length for start, length, _ in index]
    for tokens, ends, places in ((text, text_ends, batch.piece_places), (chat, chat_ends, batch.example_places)):
        if tokens:
            values = np.asarray(tokens)
            # The token of an image is never looked up, and some models number it beyond their vocabulary.
            at = int((values if image_id is None else np.where(values == image_id, 0, values)).argmax())
            if tokens[at] > largest[0]:
                largest = tokens[at], places[np.searchsorted(ends, at, "right")]
    lengths = [length for _, length, _ in index]
    return _TokenisedBatch(
        np.asarray(text).astype(encoder.dtype),
        np.asarray(chat).astype(encoder.dtype),
        np.concatenate(masks),
        np.array(index, "<i8").reshape(-1, 3),
        np.array(batch.origins, "<i8"),
        largest,
        max(zip(lengths, batch.example_places, strict=True), default=(0, (0, 0))),
        last_scored,
        [(example.with_images, place) for example, place in zip(batch.examples, batch.example_places, strict=True)],
    )


def _tokenised(batches: Iterator[_StringBatch], encoder: Encoder, image_id: int | None) -> Iterator[_TokenisedBatch]:
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        waiting: deque[Future[_TokenisedBatch]] = deque()
        for batch in batches:
            waiting.append(pool.submit(_tokenise, batch, encoder, image_id))
            if len(waiting) > _IN_FLIGHT:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()


def tokenise_files(
    folder: Path,
    files: Sequence[DataFile],
    encoder: Encoder,
    config: DataConfig,
    fields: Fields,
    update: Callable[[int], None],
    processor: Processor | None = None,
) -> dict[str, Any]:
    """Writes the entry's files in `folder`, and returns its counts and notes. `update` gets the bytes read so far."""
    hashes = [hashlib.sha256() for _ in _FILES]
    totals: Counter[str] = Counter(text_tokens=0, chat_tokens=0, examples=0)
    largest: tuple[int, FileLine] = (-1, (0, 0))
    longest: tuple[int, FileLine] = (0, (0, 0))
    can_stop = {*encoder.tokenizer.added_tokens_decoder, *encoder.suffix}
    image_id = processor.image_token_id if processor else None
    with ExitStack() as stack:
        reader = _BatchReader(
            encoder, config, fields, processor, stack.enter_context(ThreadPoolExecutor(_IMAGE_WORKERS))
        )
        images = ImageWriter(folder, stack)
        outputs = [stack.enter_context((folder / name).open("wb")) for name in _FILES]
        origins = stack.enter_context((folder / "origin.bin").open("wb"))  # Not hashed: it holds no tokens.
        for tokens in _tokenised(reader.batches(files, update), encoder, image_id):
            for image_tokens, (number, _) in tokens.images if processor else ():
                images.add(image_tokens, number)
            tokens.index[:, 0] += totals["chat_tokens"]
            arrays = (tokens.text, tokens.chat, tokens.mask, tokens.index.reshape(-1))
            for output, digest, values in zip(outputs, hashes, arrays, strict=True):
                output.write(values.data)
                digest.update(values.data)
            origins.write(tokens.origins.data)
            longest = max(longest, tokens.longest)
            totals.update(text_tokens=len(tokens.text), chat_tokens=len(tokens.chat), examples=len(tokens.index))
            largest = max(largest, tokens.largest, key=lambda pair: pair[0])
            reader.stop_tokens.update(token for token, _ in tokens.last_scored if token in can_stop)
            for place in dict.fromkeys(place for token, place in tokens.last_scored if token not in can_stop):
                reader.remark("endless", place)
    if reader.paths:
        (folder / PATHS).write_text(json.dumps(sorted(reader.paths, key=str)))
    image_meta = {}
    if processor is not None and images.totals["images"]:
        image_meta = {**images.totals, "image_digest": images.digest.hexdigest()[:32]}
        hashes += [images.digest, hashlib.sha256(processor.digest.encode())]
    return {
        **totals,
        **image_meta,
        "dtype": encoder.dtype,
        "digest": hashlib.sha256(b"".join(digest.digest() for digest in hashes)).hexdigest()[:32],
        "largest": largest,
        "longest": longest,
        "counts": dict(reader.counts),
        "fields": sorted(reader.fields - {""}),
        "unread": list(reader.unread),
        "remarks": reader.remarks,
        "stop_tokens": sorted(reader.stop_tokens),
        "first_bad": reader.first_bad,
        "empty_files": reader.empty_files,
    }

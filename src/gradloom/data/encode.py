"""The tokenizer as the cache needs it: fast, the same on every run, and exact on a text that comes in pieces.

`byte_tokenizer` is one that needs no download.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

PIECE = 1 << 14  # characters
_CONTEXT = 64
_WORD_END = re.compile(r"(?<=\S)\s")
END = "<|endoftext|>"
PAD = "<|pad|>"
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"

_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class TextPiece(NamedTuple):
    text: str
    skip: int
    """Leading tokens that belong to the piece before."""
    first: bool
    last: bool


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend_json = None
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
            self._backend_json = backend.to_str()
        self.prefix, self.suffix = self._frame()

    @cached_property
    def digest(self) -> str:
        """Changes when the tokens of any text might."""
        if self._backend_json is not None:
            # Truncation and padding come first. They are left over from the last call, and we turn them off.
            rules = self._backend_json[max(0, self._backend_json.find('"added_tokens"')) :]
        else:
            settings = {k: v for k, v in self.tokenizer.init_kwargs.items() if isinstance(v, bool | int)}
            rules = json.dumps([type(self.tokenizer).__name__, self.tokenizer.get_vocab(), settings], sort_keys=True)
        extras = [self.prefix, self.suffix, self._splits_special, self.tokenizer.special_tokens_map]
        return hashlib.sha256((rules + json.dumps(extras, sort_keys=True, default=str)).encode()).hexdigest()

    @cached_property
    def dtype(self) -> str:
        return "<u2" if max(self.tokenizer.get_vocab().values()) < 1 << 16 else "<u4"

    @cached_property
    def marks(self) -> dict[str, int]:
        """The added tokens that a template can write and a model can stop on, longest first."""
        added = self.tokenizer.added_tokens_decoder
        ids = [
            i for i, token in added.items() if token.content.strip() and not (token.special and self._splits_special)
        ]
        return {added[i].content: i for i in sorted(ids, key=lambda i: -len(added[i].content))}

    @property
    def _splits_special(self) -> bool:
        return bool(getattr(self.tokenizer, "split_special_tokens", False))

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer

        if self._backend_json is None:
            return None
        rules = json.loads(self._backend_json)
        rules.update(truncation=None, padding=None, post_processor=None)  # A post-processor would trim offsets.
        backend = Tokenizer.from_str(json.dumps(rules))
        backend.model = self.tokenizer.backend_tokenizer.model  # JSON rounds Unigram scores, which break ties.
        backend.encode_special_tokens = self._splits_special
        return backend

    def _frame(self) -> tuple[list[int], list[int]]:
        """What goes around each document: the tokenizer's own additions, and an end-of-text token."""
        bare = self.tokenizer.encode("a", add_special_tokens=False)
        full = self.tokenizer.encode("a", add_special_tokens=True)
        start = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
        prefix = full[:start]
        suffix = full[start + len(bare) :]
        end = self.tokenizer.eos_token_id
        return prefix, suffix if end is None or end in suffix else [*suffix, end]

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_one(self, text: str) -> list[int]:
        if self._backend is None:
            return self.encode([text])[0]
        return self._backend.encode(text, add_special_tokens=False).ids

    def splits_at(self, before: str, after: str) -> bool:
        """Whether `before` keeps its tokens when `after` follows it."""
        left = self.encode_one(before[-_CONTEXT:])
        return self.encode_one(before[-_CONTEXT:] + after[:_CONTEXT])[: len(left)] == left

    def encode_continuation(self, text: str) -> list[int]:
        """The tokens of a text that goes on from others, without the space that some tokenizers put at a start."""
        lead = next((lead for lead in "\n0a" if self.splits_at(lead, text)), "")
        return self.encode_one(lead + text)[len(self.encode_one(lead)) :]

    def encode_spans(
        self, texts: list[str], spans: list[list[tuple[int, int]]]
    ) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
        """Each text's tokens, and for each span of characters the span of the tokens that touch it."""
        if self._backend is None:
            for text, marks in zip(texts, spans, strict=True):
                ids = self.encode_one(text)
                before = [self.encode([text[:a], text[:b]]) for a, b in marks]
                yield ids, [(shared_length(ids, start), len(end)) for start, end in before]
            return
        for encoding, marks in zip(self._backend.encode_batch(texts, add_special_tokens=False), spans, strict=True):
            starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
            yield encoding.ids, [(int(ends.searchsorted(a, "right")), int(starts.searchsorted(b))) for a, b in marks]


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How far two sequences agree from the start."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class TextSplitter:
    """Splits a long document into pieces whose tokens, joined, are those of the full text.

    It splits only where the tokenizer itself ends a token. Each later piece starts with the words before the split,
    whose tokens are then skipped: a tokenizer that marks the start of a text would otherwise mark every piece.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._rest = ""
        self._skip = 0
        self._first = True

    @property
    def idle(self) -> bool:
        return self._first and not self._rest

    def feed(self, text: str, last: bool) -> Iterator[TextPiece]:
        text = self._rest + text
        start = 0
        while len(text) - start > PIECE + 16 * _CONTEXT:
            cut, resume, skip = self._cut(text, start + PIECE)
            yield TextPiece(text[start:cut], self._skip, self._first, False)
            start = resume
            self._skip = skip
            self._first = False
        self._rest = text[start:]
        if last:
            yield TextPiece(self._rest, self._skip, self._first, True)
            self._rest = ""
            self._skip = 0
            self._first = True

    def _cut(self, text: str, near: int) -> tuple[int, int, int]:
        """Returns where this piece ends, where the next begins, and how many of that one's tokens to skip."""
        word_ends = (match.start() for match in _WORD_END.finditer(text, near, near + 8 * _CONTEXT))
        for candidates in (word_ends, range(near, near + _CONTEXT)):
            for cut in candidates:
                left = self._encoder.encode_one(text[cut - _CONTEXT : cut])
                if self._encoder.encode_one(text[cut - _CONTEXT : cut + _CONTEXT])[: len(left)] == left:
                    return cut, cut - _CONTEXT, len(left)
        return near, near, 0


def byte_tokenizer() -> Any:
    """A transformers tokenizer of 260 tokens: the 256 bytes of UTF-8, end of text, padding and two chat marks."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = Tokenizer(models.BPE(vocab={symbol: byte for byte, symbol in bytes_to_unicode().items()}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, PAD, TURN_START, TURN_END])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=END,
        eos_token=END,
        pad_token=PAD,
        chat_template=_TEMPLATE,
        clean_up_tokenization_spaces=False,
    )

"""Samples as a person can read them, with the scored tokens marked."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

from rich.text import Text

from gradloom.core.errors import UsageError, abridged
from gradloom.data.dataset import IGNORED, Dataset

_OPEN = "⟦"
_CLOSE = "⟧"
_PER_SAMPLE = 3  # conversations
_CONTEXT = 4  # tokens
_IMAGES = 6
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


def preview_samples(data: Dataset, tokenizer: Any, count: int = 3, *, limit: int | None = 400) -> list[Text]:
    """Lines that show the first `count` samples of a run, as `batch` gives them, with the scored tokens in ⟦ ⟧.

    Print them with rich's `Console`, which finds no markup in a `Text`, or `print(line.plain)`. Control characters are
    escaped. A stretch of more than `limit` characters loses its middle, and a packed sample its later conversations.
    """
    if count < 0 or (limit is not None and limit < 2):
        raise UsageError(f"preview_samples needs a count of at least 0 and a limit of at least 2: {count}, {limit}.")
    lines = [Text(f"Scored tokens are in {_OPEN} {_CLOSE}.")]
    if data.stop_token_ids:
        stops = ", ".join(f"{_printable(tokenizer.decode([token]))} ({token})" for token in data.stop_token_ids)
        lines.append(Text(f"Answers end with {stops}."))
    image_id = data.processor.image_token_id if data.processor else None
    for number in range(min(count, data.samples_per_epoch)):
        batch = data.batch([number], trim_padding=True)
        rows = {name: batch[name].tolist() for name in _TOKEN_KEYS if name in batch}
        for row, side in enumerate((", chosen", ", rejected") if data.pairs else ("",)):
            length = sum(rows["attention_mask"][row]) if data.pairs else None
            sequence = {name: values[row][:length] for name, values in rows.items()}
            lines += _sequence_lines(f"Sample {number}{side}", sequence, tokenizer, limit, image_id)
        if images := [
            image for example in data.images(number)[: 1 if data.pairs else None] for image in example.images
        ]:
            names = [f"{_printable(_name(image.reference))} ({image.size[0]} x {image.size[1]})" for image in images]
            lines.append(Text(f"  Images: {abridged(names, len(names) if limit is None else _IMAGES)}"))
    return lines


def _name(reference: str | bytes) -> str:
    return reference if isinstance(reference, str) else "embedded"


def _sequence_lines(
    title: str, sequence: dict[str, list[int]], tokenizer: Any, limit: int | None, image_id: int | None
) -> list[Text]:
    ids = sequence["input_ids"]
    scored = [label != IGNORED for label in sequence.get("labels", [IGNORED, *ids[1:]])]
    starts = [at for at, position in enumerate(sequence.get("position_ids", [0])) if position == 0]
    parts = list(pairwise([*starts, len(ids)]))
    shown = parts if limit is None else parts[:_PER_SAMPLE]
    packed = f", in {len(parts):,} conversations" if len(parts) > 1 else ""
    lines = [Text(f"{title}: {len(ids):,} tokens, {sum(scored):,} scored{packed}", style="bold")]
    lines += [Text.assemble("  ", *_stretches(ids[a:b], scored[a:b], tokenizer, limit, image_id)) for a, b in shown]
    if len(shown) < len(parts):
        lines.append(Text(f"  and {len(parts) - len(shown):,} more", style="dim"))
    return lines


def _stretches(
    ids: list[int], scored: list[bool], tokenizer: Any, limit: int | None, image_id: int | None
) -> Iterator[tuple[str, str]]:
    image = None if image_id is None else tokenizer.convert_ids_to_tokens(image_id)
    size = len(tokenizer)

    def decode(start: int, stop: int) -> str:
        known = [token for token in ids[start:stop] if token < size]
        return tokenizer.decode(known, clean_up_tokenization_spaces=False)

    start = 0
    for is_scored, group in groupby(scored):
        stop = start + len(list(group))
        lead = max(0, start - _CONTEXT)
        # Decoded on its own, a stretch would lose its first space to some tokenizers.
        text = decode(lead, stop)
        before = decode(lead, start)
        text = text[len(before) :] if text.startswith(before) else decode(start, stop)
        if image:
            text = re.sub(f"({re.escape(image)}){{2,}}", lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", text)
        if limit is not None and len(text) > limit:
            half = limit // 2
            text = f"{text[:half]} ... {len(text) - 2 * half:,} more characters ... {text[-half:]}"
        yield (f"{_OPEN}{_printable(text)}{_CLOSE}", "green") if is_scored else (_printable(text), "")
        start = stop


def _printable(text: str) -> str:
    """The user's text can neither steer the terminal nor pass for our marks."""
    return "".join(c if c.isprintable() and c not in _OPEN + _CLOSE else ascii(c)[1:-1] for c in text)

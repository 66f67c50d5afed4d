"""Samples as a person can read them, with the scored tokens marked."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

from rich.text import Text

from gradloom.core.errors import UsageError
from gradloom.data.dataset import IGNORED, Dataset

_OPEN = "⟦"
_CLOSE = "⟧"
_PER_SAMPLE = 3  # conversations
_CONTEXT = 4  # tokens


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
    for number in range(min(count, data.samples_per_epoch)):
        rows = {name: values.tolist() for name, values in data.batch([number], trim_padding=True).items()}
        for row, side in enumerate((", chosen", ", rejected") if data.pairs else ("",)):
            length = sum(rows["attention_mask"][row]) if data.pairs else None
            sequence = {name: values[row][:length] for name, values in rows.items()}
            lines += _sequence_lines(f"Sample {number}{side}", sequence, tokenizer, limit)
    return lines


def _sequence_lines(title: str, sequence: dict[str, list[int]], tokenizer: Any, limit: int | None) -> list[Text]:
    ids = sequence["input_ids"]
    scored = [label != IGNORED for label in sequence.get("labels", [IGNORED, *ids[1:]])]
    starts = [at for at, position in enumerate(sequence.get("position_ids", [0])) if position == 0]
    parts = list(pairwise([*starts, len(ids)]))
    shown = parts if limit is None else parts[:_PER_SAMPLE]
    packed = f", in {len(parts):,} conversations" if len(parts) > 1 else ""
    lines = [Text(f"{title}: {len(ids):,} tokens, {sum(scored):,} scored{packed}", style="bold")]
    lines += [Text.assemble("  ", *_stretches(ids[a:b], scored[a:b], tokenizer, limit)) for a, b in shown]
    if len(shown) < len(parts):
        lines.append(Text(f"  and {len(parts) - len(shown):,} more", style="dim"))
    return lines


def _stretches(ids: list[int], scored: list[bool], tokenizer: Any, limit: int | None) -> Iterator[tuple[str, str]]:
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
        if limit is not None and len(text) > limit:
            half = limit // 2
            text = f"{text[:half]} ... {len(text) - 2 * half:,} more characters ... {text[-half:]}"
        yield (f"{_OPEN}{_printable(text)}{_CLOSE}", "green") if is_scored else (_printable(text), "")
        start = stop


def _printable(text: str) -> str:
    """The user's text can neither steer the terminal nor pass for our marks."""
    return "".join(c if c.isprintable() and c not in _OPEN + _CLOSE else ascii(c)[1:-1] for c in text)

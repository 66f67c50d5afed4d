"""A data set's counts, in words."""

from typing import Any

_LOSSES = {
    "truncated": "{conversations} cut to --seq-len {seq_len}",
    "dropped": "{conversations} dropped, with no answer in the first {seq_len} tokens",
    "unanswered": "{conversations} dropped, with no answer from the assistant",
    "empty": "{records} dropped, with no text",
    "bad": "{records} skipped as bad",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary_lines(stats: dict[str, Any]) -> list[str]:
    lines = []
    for title, sources in (("Data", stats["train"]), ("Held-out data", stats["eval"])):
        for source in sources:
            lines.append(f"{title}: {source['name']}: {describe_source(source, stats['seq_len'])}")
            lines += [f"  {line}" for line in describe_losses(source, stats["seq_len"])]
    return lines


def describe_source(source: dict[str, Any], seq_len: int) -> str:
    parts = [counted(source[noun + "s"], noun) for noun in ("document", "conversation") if source[noun + "s"]]
    text = " and ".join(parts) or "no documents"
    if source["fields"]:
        text += f" (from {', '.join(source['fields'])})"
    text += f", {counted(source['tokens'], 'token')}, {counted(source['samples'], 'sample')} of {seq_len}"
    if source["conversations"] and source["samples"]:
        text += f" ({source['padding']:.0%} padding)"
    if source["held_out_samples"]:
        text += f", and {source['held_out_samples']:,} held out"
    if source["share"] is not None:
        text += f"; {source['share']:.1%} of the blend"
    return text + "."


def describe_losses(source: dict[str, Any], seq_len: int) -> list[str]:
    lines = [
        text.format(conversations=counted(count, "conversation"), records=counted(count, "record"), seq_len=seq_len)
        + "."
        for key, text in _LOSSES.items()
        if (count := source[key])
    ]
    return lines + source["notes"]

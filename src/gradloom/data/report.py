"""A data set's counts, in words."""

from typing import Any

from gradloom.core.errors import counted

_LOSSES = {
    "truncated": "{conversations} cut to --seq-len {seq_len}",
    "dropped": "{conversations} dropped, with no answer in the first {seq_len} tokens",
    "image_cut": "{conversations} dropped, with an image that ends beyond the first {seq_len} tokens",
    "unanswered": "{conversations} dropped, with no answer from the assistant",
    "empty": "{records} dropped, with no text",
    "bad": "{records} skipped as bad",
}
# What was changed or left out in records that were read. {} is their number.
REMARKS = {
    "record_off": "{} dropped, as marked by train, label, weight or loss_weight",
    "answer_off": "{} with an answer that is marked as context only",
    "no_system": "{} with a system prompt that the chat template leaves out, in use as well",
    "no_tools": "{} with tools that the chat template does not list, in use as well",
    "no_message": "{} with a message that the chat template leaves out of the prompt, in use as well",
    "part_lost": "{} with text in an answer that the chat template changes or leaves out",
    "reasoning_lost": "{} with reasoning that the chat template leaves out",
    "reasoning_inline": "{} with reasoning that the chat template has no field for: it is learnt in <think> tags",
    "thinking_prompt": "{} with reasoning, learnt after the prompt of enable_thinking=True: ask for that in use",
    "closed_with_eos": "{} with answers that the chat template ends with no special token: end-of-text is added",
    "mark_in_text": "{} with the token that ends a turn written inside a message, where it counts as that token",
    "endless": "{} with an answer that ends in no token to stop on: give the tokenizer an eos_token",
    "struct_arguments": "{} with tool arguments stored as a struct, which keeps neither nulls, nor the order of keys, "
    "nor 1 apart from 1.0: store them as JSON text",
}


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
    if source.get("images"):
        text += f", {counted(source['images'], 'image')}"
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
        if (count := source.get(key))
    ]
    return lines + source["notes"]

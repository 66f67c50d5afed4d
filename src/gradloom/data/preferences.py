"""Preference records: a prompt with a chosen and a rejected answer, in the formats of TRL and LLaMA-Factory."""

from dataclasses import replace
from typing import Any

from gradloom.core.errors import abridged
from gradloom.data.encode import shared_length
from gradloom.data.limits import BadRecord
from gradloom.data.messages import as_json, as_text, is_filled, kind_of, parse_message
from gradloom.data.records import PREFERENCE_PROMPTS, Document, Fields, RecordFields, prompt_with_answer

_ANSWERS: tuple[str, ...] = ("chosen", "rejected")


class PreferenceFields(Fields):
    """Reads each record as its chosen conversation, which has the other as its `rejected`."""

    def __init__(self, reads_images: bool = False) -> None:
        super().__init__("chosen", reads_images=reads_images)
        self._groups = [_ANSWERS]

    def describe_missing(self, names: Any) -> str:
        listed = abridged([repr(str(name)[:40]) for name in names], 12) or "none"
        return f"--loss dpo needs the fields 'chosen' and 'rejected'. The fields are {listed}."

    def document(self, record: Any) -> Document:
        if not isinstance(record, dict):
            raise BadRecord(f"the record is {kind_of(record)}, not an object with 'chosen' and 'rejected'.")
        fields = RecordFields(record, self.reads_images)
        if not all(name in fields for name in _ANSWERS):
            raise BadRecord(self.describe_missing(record))
        name, prompt, answers = _split(fields)
        sides = []
        for side, answer in zip(_ANSWERS, answers, strict=True):
            conversation = prompt_with_answer(prompt, answer, (name, side), fields)
            # Earlier answers are the same on both sides, and so are only context.
            first = len(conversation.messages) - (len(answer) if isinstance(answer, list) else 1)
            scored = [index for index in conversation.scored if index >= first]
            is_raw = name == "prompt" and conversation.is_pair and len(conversation.messages) == 2
            sides.append(replace(conversation, scored=scored, is_raw=is_raw))
        chosen, rejected = sides
        chosen.rejected = rejected
        chosen.field = "chosen and rejected"
        self.finish(rejected, fields)
        return self.finish(chosen, fields)


def _split(fields: RecordFields) -> tuple[str, Any, list[Any]]:
    """Returns the name of the prompt's field, the prompt, and the two answers: each a text or a list of messages."""
    answers = [_answer(fields.take(name), name) for name in _ANSWERS]
    are_messages = [isinstance(answer, list) for answer in answers]
    if any(are_messages) and not all(are_messages):
        raise BadRecord("one of 'chosen' and 'rejected' is a text, and the other has messages.")
    name = next((name for name in PREFERENCE_PROMPTS if is_filled(fields.peek(name))), None)
    # Without a prompt, or where both answers repeat it, it is what they have in common.
    shared = shared_length(*answers)
    if name is not None and not (all(are_messages) and shared and not _is_answer(answers[0][0])):
        prompt = fields.take(name)
        return (
            name,
            as_json(prompt, f"the field {name!r}") if name in ("conversations", "messages") else prompt,
            answers,
        )
    if name is not None:
        fields.take(name)
    if all(are_messages):
        shared = min(shared, *(len(answer) - 1 for answer in answers))
    elif answers[0][:shared].endswith(" "):  # A space belongs to the word after it.
        shared -= 1
    if not shared:
        raise BadRecord("there is no field 'prompt', and 'chosen' and 'rejected' don't start with the same one.")
    return "prompt", answers[0][:shared], [answer[shared:] for answer in answers]


def _answer(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return [value]
    if isinstance(value, list) and value:
        return value
    return as_text(value, f"the field {name!r}") if is_filled(value) else ""


def _is_answer(message: Any) -> bool:
    return parse_message(message, 1).message["role"] == "assistant"

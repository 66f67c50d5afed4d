"""From a record's fields to a text or a conversation."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradloom.data.limits import MAX_MESSAGES, MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, check_unicode
from gradloom.data.readers.json_records import is_conversation, parse_json
from gradloom.data.sources import abridged

# The first group whose fields are all present wins.
_USUAL = [
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("text",),
    ("instruction", "output"),
]
_OPTIONAL = ("tools", "system", "input")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


@dataclass(slots=True)
class Text:
    text: str
    field: str
    more: bool = False
    """The next `Text` continues this document."""


@dataclass(slots=True)
class Conversation:
    messages: list[dict[str, Any]]
    scored: list[int]
    """The messages to learn from."""
    field: str
    tools: Any = None
    is_pair: bool = False
    """Two plain strings, which can also be learnt without a chat template."""


Document = Text | Conversation


def _fold(name: Any) -> str:
    return str(name).strip().casefold()


class Fields:
    """Finds the wanted fields whatever their letter case."""

    def __init__(self, text_field: str | None) -> None:
        self._field = text_field
        self._groups = _USUAL if text_field is None else [(_fold(text_field),), (_fold(text_field.split(".")[0]),)]

    def wanted(self, columns: Iterable[str]) -> list[str]:
        """Those of a table's columns that may be read; none if they don't suffice."""
        columns = list(columns)
        present = set(map(_fold, columns))
        names = {name for group in self._groups if present.issuperset(group) for name in group}
        return [column for column in columns if _fold(column) in (*names, *_OPTIONAL)] if names else []

    def describe_missing(self, names: Iterable[str]) -> str:
        found = abridged([repr(str(name)[:40]) for name in names], 12) or "none"
        if self._field is not None:
            return f"there is no field {self._field!r}, which --text-field names. The fields are {found}."
        return (
            f"there is no field 'text', 'messages', or 'prompt' and 'completion'. The fields are {found}. "
            "Name the one to train on with --text-field."
        )

    def document(self, record: Any) -> Document:
        if isinstance(record, str):
            return _text(record, "")
        if is_conversation(record):
            return _conversation(record, "", {})
        if not isinstance(record, dict):
            raise BadRecord(f'the record is {_kind(record)}, not an object such as {{"text": "..."}}.')
        folded = {_fold(name): value for name, value in record.items()}
        if self._field is not None:
            value = self._named(record)
            is_chat = isinstance(value, list) or _fold(self._field) in ("messages", "conversations")
            return _conversation(value, self._field, folded) if is_chat else _text(value, self._field)
        groups = [group for group in _USUAL if all(name in folded for name in group)]
        if not groups:
            raise BadRecord(self.describe_missing(record))
        # A table that mixes kinds of record has every column in every row, most of them empty.
        group = next((g for g in groups if any(folded[name] for name in g)), groups[0])
        values = [record.get(name, folded[name]) for name in group]
        if group == ("text",):
            return _text(values[0], "text")
        if len(group) == 1:
            return _conversation(values[0], group[0], folded)
        return _pair(values[0], values[1], group, folded)

    def _named(self, record: dict[str, Any]) -> Any:
        assert self._field is not None
        value: Any = record
        whole = _fold(self._field) in map(_fold, record)
        for name in [self._field] if whole else self._field.split("."):
            names = list(value) if isinstance(value, dict) else []
            key = name if name in names else next((key for key in names if _fold(key) == _fold(name)), None)
            if key is None:
                raise BadRecord(self.describe_missing(names))
            value = value[key]
        return value


def _kind(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "a text", type(None): "null", bool: "true or false"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"a {type(value).__name__}")


def _string(value: Any, what: str) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise BadRecord(f"{what} is {_kind(value)}, not a text.")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    check_unicode(value)
    return value


def _text(value: Any, field: str) -> Text:
    return Text("" if value is None else _string(value, f"the field {field!r}"), field)


def _pair(prompt: Any, answer: Any, group: tuple[str, ...], record: dict[str, Any]) -> Conversation:
    field = " and ".join(group)
    plain = not isinstance(prompt, list) and not isinstance(answer, list)
    if not isinstance(prompt, list):
        prompt = _string(prompt, f"the field {group[0]!r}")
        if group[0] == "instruction" and record.get("input"):
            prompt += "\n\n" + _string(record["input"], "the field 'input'")
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": _text(answer, group[1]).text}]
    conversation = _conversation([*prompt, *answer], field, record)
    conversation.scored = [i for i in conversation.scored if i >= len(conversation.messages) - len(answer)]
    conversation.is_pair = plain
    return conversation


def _conversation(value: Any, field: str, record: dict[str, Any]) -> Conversation:
    value = _embedded(value, field) or []
    if not isinstance(value, list):
        raise BadRecord(f"the field {field!r} is {_kind(value)}, not a list of messages.")
    if len(value) > MAX_MESSAGES:
        raise BadRecord(f"the conversation has {len(value):,} messages, beyond the limit of {MAX_MESSAGES:,}.")
    messages = [_message(message, number) for number, message in enumerate(value, 1)]
    if record.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _string(record["system"], "the field 'system'")})
    scored = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
        and message.get("weight", 1) != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    return Conversation(messages, scored, field, _embedded(record.get("tools"), "tools") or None)


def _embedded(value: Any, field: str) -> Any:
    """A table's cell holds a list as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRecord as error:
        raise BadRecord(f"the field {field!r} is a text, and {error}") from None


def _message(value: Any, number: int) -> dict[str, Any]:
    what = f"message {number}"
    if not isinstance(value, dict):
        raise BadRecord(f'{what} is {_kind(value)}, not an object with "role" and "content".')
    message = {_fold(name): item for name, item in value.items() if item is not None}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content", "" if message.get("tool_calls") else None))
    if role is None or content is None:
        lacking = "role" if role is None else "content"
        raise BadRecord(f"{what} has no {lacking!r}, or it is null. Its fields are {abridged(list(value), 8)}.")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadRecord(f"{what} has content other than text, such as an image. Only text can be trained on.")
        content = "".join(part["text"] for part in content)
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"{what} has the weight {message['weight']!r}. A message's weight is 0 or 1.")
    role = _fold(_string(role, f"the role of {what}"))
    message["role"], message["content"] = _ROLES.get(role, role), _string(content, f"the content of {what}")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_tool_call(call) for call in calls] if isinstance(calls, list) else calls
    return message


def _tool_call(call: Any) -> Any:
    """OpenAI's files hold arguments as JSON text. Chat templates take an object, and would quote that text again."""
    try:
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call

"""From a record's fields to a text or a conversation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradloom.core.errors import abridged
from gradloom.data import images
from gradloom.data.fingerprint import VERSION
from gradloom.data.images import Reference
from gradloom.data.limits import MAX_MESSAGES, BadRecord
from gradloom.data.messages import (
    NO_IMAGES,
    Message,
    Parsed,
    as_images,
    as_json,
    as_switch,
    as_text,
    as_truth,
    fold,
    holds_media,
    is_filled,
    kind_of,
    parse_message,
)
from gradloom.data.readers.json_records import is_conversation

# The first group whose fields are all present wins.
_USUAL = [
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("text",),
    ("instruction", "output"),
]
_TEXT_SWITCHES = {"train": as_switch, "loss_weight": as_switch}
# Beside a text, or as a number, a label is a class and not a verdict.
_CHAT_SWITCHES = {**_TEXT_SWITCHES, "weight": as_switch, "label": as_truth, "kto_tag": as_truth}
_OPTIONAL = ("tools", "functions", "system", "input", "history", "chosen", "chat_template_kwargs", *_CHAT_SWITCHES)
# Where preference records keep the prompt of their two answers.
PREFERENCE_PROMPTS = ("prompt", "instruction", "question", "conversations", "messages", "input")
_MEDIA = tuple(kind + ending for kind in ("image", "video", "audio") for ending in ("", "s", "_url", "_path"))
_IS_PREFERENCE = (
    "this is preference data, with a 'chosen' and a 'rejected' answer. To tune on both, add --loss dpo. To fine-tune "
    "on the chosen answers alone, add --text-field chosen."
)


@dataclass(slots=True)
class Text:
    text: str
    field: str
    more: bool = False
    """The next `Text` continues this document."""
    learn: bool = True
    """No field of the record switches it off."""
    unread: tuple[str, ...] = ()
    """The record's other fields."""


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    scored: list[int]
    """The messages to learn from."""
    field: str
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None
    """For the template, such as `enable_thinking`."""
    is_pair: bool = False
    """Two plain strings, which can also be learnt without a chat template."""
    has_muted: bool = False
    """A field of some answer switches that answer off."""
    is_raw: bool = False
    """A prompt and an answer that are joined without a chat template."""
    rejected: "Conversation | None" = None
    """In a preference record, the same prompt with the worse answer."""
    images: tuple[Reference, ...] = ()
    """One for each `images.MARK` in the messages."""
    for_processor: bool = False
    """It is rendered with the processor's chat template, which takes each message as a list of parts."""
    learn: bool = True
    unread: tuple[str, ...] = ()


Document = Text | Conversation


def _field_name(name: Any) -> str:
    """A spreadsheet's "Loss Weight" is loss_weight."""
    return fold(name).replace(" ", "_").replace("-", "_")


class RecordFields:
    """A record's fields in any letter case. Remembers which of them were used."""

    def __init__(self, fields: dict[str, Any], reads_images: bool = False) -> None:
        self._fields = fields
        self.reads_images = reads_images
        self._names = {_field_name(name): name for name in fields}
        self._names.update((name, name) for name in fields if name in self._names)
        self._used: set[str | None] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def peek(self, name: str) -> Any:
        return self._fields[self._names[name]] if name in self._names else None

    def take(self, name: str) -> Any:
        self._used.add(self._names.get(name))
        return self.peek(name)

    def unread(self) -> tuple[str, ...]:
        return tuple(name for name, value in self._fields.items() if name not in self._used and is_filled(value))


class Fields:
    """Finds the wanted fields whatever their letter case. For `version`, see `fingerprint.VERSION`."""

    def __init__(self, text_field: str | None, version: int = VERSION, reads_images: bool = False) -> None:
        self.reads_images = reads_images
        self._field = text_field
        self.strict = version > 1
        """Whether records are refused that the first version of the rules read as something else than they say."""
        self._wants_chosen = self.strict and _field_name(text_field) == "chosen"
        self._optional = [*_OPTIONAL, "rejected", *_MEDIA] if self.strict else [*_OPTIONAL]
        if self._wants_chosen:
            self._optional += PREFERENCE_PROMPTS
        self._groups = (
            _USUAL if text_field is None else [(_field_name(text_field),), (_field_name(text_field.split(".")[0]),)]
        )

    def wanted(self, columns: Iterable[str]) -> list[str]:
        """Returns the columns of a table that may be read, or none if they don't suffice."""
        columns = list(columns)
        present = set(map(_field_name, columns))
        names = {name for group in self._groups if present.issuperset(group) for name in group}
        return [column for column in columns if _field_name(column) in (*names, *self._optional)] if names else []

    def describe_missing(self, names: Iterable[str]) -> str:
        names = list(names)
        if self._field is None and {"chosen", "rejected"} <= set(map(_field_name, names)):
            return _IS_PREFERENCE
        listed = abridged([repr(str(name)[:40]) for name in names], 12) or "none"
        if self._field is not None:
            return f"there is no field {self._field!r}, which --text-field names. The fields are {listed}."
        return (
            f"there is no field 'text', 'messages', or 'prompt' and 'completion'. The fields are {listed}. "
            "Name the one to train on with --text-field."
        )

    def document(self, record: Any) -> Document:
        if isinstance(record, str):
            return _text(record, "")
        if is_conversation(record):
            return self._checked(_conversation(record, "", RecordFields({}, self.reads_images)), RecordFields({}))
        if not isinstance(record, dict):
            raise BadRecord(f'the record is {kind_of(record)}, not an object such as {{"text": "..."}}.')
        fields = RecordFields(record, self.reads_images)
        return self.finish(self._content(record, fields), fields)

    def finish(self, document: Document, fields: RecordFields) -> Document:
        """Applies what the record's other fields say of its document."""
        document.learn = _is_learnt(fields, is_text=isinstance(document, Text))
        document.unread = fields.unread()
        return self._checked(document, fields)

    def _checked(self, document: Document, record: RecordFields) -> Document:
        """Refuses a record that would teach something else than it says, since a part of it can't be learnt."""
        if not self.strict or not document.learn:
            return document
        is_preference = is_filled(record.peek("chosen")) and is_filled(record.peek("rejected"))
        named_another = self._field is not None and not document.field.endswith(" and chosen")
        if is_preference and not (self._wants_chosen or named_another):
            raise BadRecord(_IS_PREFERENCE)
        media = [name for name in _MEDIA if holds_media(record.peek(name))]
        if isinstance(document, Conversation):
            media += [name for message in document.messages for name in _MEDIA if holds_media(message.get(name))]
            remedy = "Remove the field if the answers don't depend on it."
        elif self._field is None:
            remedy = f"To train on the text alone, add --text-field {document.field}."
        else:
            return document
        if self.reads_images and isinstance(document, Conversation):
            media = [name for name in media if name not in images.FIELDS]
        if not media:
            return document
        reason = "gradloom train reads only text and images"
        if media[0] in images.FIELDS:
            reason = "images go only with a conversation" if self.reads_images else NO_IMAGES
        raise BadRecord(f"the record has the field {media[0]!r}, but {reason}. {remedy}")

    def _content(self, record: dict[str, Any], fields: RecordFields) -> Document:
        if self._wants_chosen and (pair := _chosen_pair(fields)):
            return pair
        if self._field is not None:
            value = self._named(record)
            for (name,) in self._groups:
                fields.take(name)
            is_chat = isinstance(value, list) or _field_name(self._field) in ("messages", "conversations")
            return _conversation(value, self._field, fields) if is_chat else _text(value, self._field)
        groups = [group for group in _USUAL if all(name in fields for name in group)]
        if not groups:
            raise BadRecord(self.describe_missing(record))
        # A table that mixes kinds of record has every column in every row, most of them empty.
        group = next((g for g in groups if any(fields.peek(name) for name in g)), groups[0])
        values = [fields.take(name) for name in group]
        if group == ("text",):
            return _text(values[0], "text")
        if len(group) == 1:
            return _conversation(values[0], group[0], fields)
        return prompt_with_answer(values[0], values[1], group, fields)

    def _named(self, record: dict[str, Any]) -> Any:
        assert self._field is not None
        value: Any = record
        is_one_name = _field_name(self._field) in map(_field_name, record)
        for name in [self._field] if is_one_name else self._field.split("."):
            names = list(value) if isinstance(value, dict) else []
            key = name if name in names else next((key for key in names if _field_name(key) == _field_name(name)), None)
            if key is None:
                raise BadRecord(self.describe_missing(names))
            value = value[key]
        return value


def _is_learnt(record: RecordFields, is_text: bool) -> bool:
    learn = True
    for name, read in (_TEXT_SWITCHES if is_text else _CHAT_SWITCHES).items():
        if name not in record or not is_filled(value := record.peek(name)):
            continue
        if (on := read(value)) is not None:
            record.take(name)
            learn &= on
        elif name == "loss_weight":
            raise BadRecord(f"the record has the loss_weight {value!r:.40}. A record's loss_weight is 0 or 1.")
    return learn


def _chosen_pair(record: RecordFields) -> Conversation | None:
    """A preference record's prompt with its better answer. None if 'chosen' holds the prompt itself."""
    name = next((name for name in PREFERENCE_PROMPTS if is_filled(record.peek(name))), None)
    chosen = record.take("chosen")
    chosen = [chosen] if isinstance(chosen, dict) else chosen
    if name is None or not chosen:
        return None
    if isinstance(chosen, list) and parse_message(chosen[0], 1).message["role"] != "assistant":
        return None
    prompt = record.take(name)
    if name in ("conversations", "messages"):
        prompt = as_json(prompt, f"the field {name!r}")
    return prompt_with_answer(prompt, chosen, (name, "chosen"), record)


def _text(value: Any, field: str) -> Text:
    return Text("" if value is None else as_text(value, f"the field {field!r}"), field)


def prompt_with_answer(prompt: Any, answer: Any, group: tuple[str, ...], record: RecordFields) -> Conversation:
    is_alpaca = group[0] == "instruction"
    history = _history(record.take("history")) if _is_list(record.peek("history")) else []
    plain = not isinstance(prompt, list) and not isinstance(answer, list) and not history
    if not isinstance(prompt, list):
        prompt = as_text(prompt, f"the field {group[0]!r}")
        if is_alpaca and record.take("input"):
            prompt += "\n\n" + as_text(record.take("input"), "the field 'input'")
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": _text(answer, group[1]).text}]
    conversation = _conversation([*history, *prompt, *answer], " and ".join(group), record)
    # Alpaca's earlier answers are learnt too, as LLaMA-Factory defines the field.
    first = len(conversation.messages) - len(answer)
    earlier = range(first - len(prompt)) if is_alpaca else ()
    conversation.scored = [i for i in conversation.scored if i >= first or i in earlier]
    conversation.is_pair = plain and not conversation.images
    return conversation


def _is_list(value: Any) -> bool:
    """Prose in a field called `history` or `functions` is something else, and is listed as not read."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _history(value: Any) -> list[Any]:
    value = as_json(value, "the field 'history'") or []
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise BadRecord("the field 'history' is neither a list of [question, answer] pairs nor a list of messages.")
    return [{"role": ("user", "assistant")[i], "content": pair[i]} for pair in value for i in range(2)]


def _conversation(value: Any, field: str, record: RecordFields) -> Conversation:
    value = as_json(value, f"the field {field!r}") or []
    if not isinstance(value, list):
        raise BadRecord(f"the field {field!r} is {kind_of(value)}, not a list of messages.")
    if len(value) > MAX_MESSAGES:
        raise BadRecord(f"the conversation has {len(value):,} messages, beyond the limit of {MAX_MESSAGES:,}.")
    parsed = [parse_message(message, number, record.reads_images) for number, message in enumerate(value, 1)]
    has_muted = any(message["role"] == "assistant" and not learn for message, learn, _ in parsed)
    if parsed and parsed[-1].message["role"] != "assistant" and isinstance(record.peek("chosen"), dict | str):
        # Preference data: the conversation is only the prompt for the better answer.
        chosen = record.take("chosen")
        if chosen := {"role": "assistant", "content": chosen} if chosen and isinstance(chosen, str) else chosen:
            parsed = [
                *(one._replace(learn=False) for one in parsed),
                parse_message(chosen, len(parsed) + 1, record.reads_images),
            ]
            field += " and chosen"
    if parsed and record.peek("system"):
        if parsed[0].message["role"] != "system":
            parsed.insert(
                0, parse_message({"role": "system", "content": _text(record.take("system"), "system").text}, 0)
            )
        elif parsed[0].message["content"] == record.peek("system"):
            record.take("system")
    scored = [
        index
        for index, (message, learn, _) in enumerate(parsed)
        if learn and message["role"] == "assistant" and (message["content"].strip() or "tool_calls" in message)
    ]
    variables = as_json(record.take("chat_template_kwargs"), "the field 'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise BadRecord(f"the field 'chat_template_kwargs' is {kind_of(variables)}, not an object.")
    variables = {name: item for name, item in variables.items() if item is not None}
    messages = [one.message for one in parsed]
    pictures = _images(parsed, record) if record.reads_images else ()
    return Conversation(messages, scored, field, _tools(record), variables, has_muted=has_muted, images=pictures)


def _images(parsed: list[Parsed], record: RecordFields) -> tuple[Reference, ...]:
    """Marks the places of a record's images in its messages. Without a field for images, a placeholder is only text."""
    own = [image for one in parsed for image in one.images]
    if not own and not any(name in record for name in images.FIELDS):
        return ()
    # A data set may keep, beside each image, the path or the address from which it came.
    name = next((name for name in images.FIELDS if holds_media(record.peek(name))), None)
    listed = [] if name is None else as_images(record.take(name), f"the field {name!r}")
    return tuple(images.place_images([one.message for one in parsed], own, listed))


def _tools(record: RecordFields) -> list[dict[str, Any]] | None:
    for name in ("tools", "functions") if _is_list(record.peek("functions")) else ("tools",):
        if tools := as_json(record.take(name), f"the field {name!r}"):
            tools = [as_json(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
            if not all(isinstance(tool, dict) for tool in tools):
                raise BadRecord(f"the field {name!r} is not a list of JSON schemas.")
            return tools
    return None

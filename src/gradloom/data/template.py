"""A chat template, and what it shows of itself when it is rendered with placeholders for the messages."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from gradloom.data.encode import Encoder
from gradloom.data.images import as_parts
from gradloom.data.limits import BadRecord
from gradloom.data.messages import REASONING_FIELDS, Message, function_of
from gradloom.data.records import Conversation

ANSWER = "GRADLOOMxANSWERxHERE"
QUESTION = "GRADLOOMxQUESTIONxHERE"
_ID_LENGTH = 9  # Mistral's templates take no other.


class Ending(NamedTuple):
    """What a template writes after the content of the last answer."""

    tail: str
    mark: str | None
    """The added token that ends the turn, if the template has one."""
    trailer: str
    """Text after the mark, other than blanks, such as the header of a next turn."""
    own_mark: str | None = None
    """The same as `mark`, unless that is an end-of-text token that follows another mark."""


class Template:
    def __init__(self, source: str, encoder: Encoder, day: str) -> None:
        self.source = source
        self.encoder = encoder
        self._tokenizer = encoder.tokenizer
        # transformers turns a function that is passed as a variable into a text, so the clock is set in the source.
        self._program = _with_date(source, day)
        self._ending: Ending | None = None
        self._openers: dict[str, str | None] = {}
        self._fields: dict[str, bool] = {}

    def render(self, conversation: Conversation, messages: list[Message], prompt: bool = False, **more: Any) -> str:
        """`messages`, with the conversation's tools and variables."""
        return self._tokenizer.apply_chat_template(
            [as_parts(message) for message in messages] if conversation.for_processor else messages,
            tools=conversation.tools,
            chat_template=self._program,
            tokenize=False,
            add_generation_prompt=prompt,
            **(conversation.variables or {}),
            **more,
        )

    def reads(self, field: str) -> bool:
        """Whether the source looks up a field of this name."""
        if field not in self._fields:
            name = re.escape(field)
            self._fields[field] = bool(re.search(rf"""[\w\]]\.{name}\b|(\[|get\()\s*['"]{name}['"]""", self.source))
        return self._fields[field]

    def quotes(self, word: str) -> bool:
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    @cached_property
    def reasoning_fields(self) -> list[str]:
        return [field for field in REASONING_FIELDS if self.reads(field)]

    @cached_property
    def reserved(self) -> set[str]:
        """Names that steer transformers, and so can't be a record's variables."""
        return {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages", "conversations"}

    def marks_in(self, text: str) -> Iterator[re.Match[str]]:
        return self._any_mark.finditer(text)

    def last_mark(self, text: str) -> str | None:
        """The added token that a text ends with, but for blanks."""
        end = text.rstrip()[-256:]
        return next((end[-size:] for size in self._mark_sizes if end[-size:] in self.encoder.marks), None)

    def is_special(self, mark: str | None) -> bool:
        """Other added tokens, such as </tool_call>, are part of what the model says."""
        return mark in self._special

    @cached_property
    def _special(self) -> set[str]:
        return {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}

    @cached_property
    def _mark_sizes(self) -> list[int]:
        return sorted({len(mark) for mark in self.encoder.marks}, reverse=True)

    @cached_property
    def _any_mark(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.encoder.marks)) or "(?!)")

    def ending(self, conversation: Conversation) -> Ending:
        if self._ending is None:
            self._ending = self._find_ending(conversation)
        return self._ending

    def _find_ending(self, conversation: Conversation) -> Ending:
        head = conversation.messages[: conversation.scored[0]]
        _, has_answer, tail = self.render(conversation, [*head, placeholder_answer()]).rpartition(ANSWER)
        if not has_answer:
            raise BadRecord(f"the chat template leaves out message {len(head) + 1}, which is the assistant's.")
        marks = list(self._any_mark.finditer(tail))
        if not marks:
            return Ending(tail, None, "")
        ends_in_mark = not tail[marks[-1].end() :].strip()
        # Without a generation prompt, what follows the turn's own mark may be the header of the next turn.
        if ends_in_mark and (len(marks) == 1 or not head or self._has_generation_prompt(conversation, head)):
            closes_all = len(marks) > 1 and marks[-1][0] == self._tokenizer.eos_token
            return Ending(tail, marks[-1][0], "", marks[-2 if closes_all else -1][0])
        mark = next((mark for mark in marks if mark[0] == self._tokenizer.eos_token), marks[0])
        return Ending(tail, mark[0], tail[mark.end() :] if tail[mark.end() :].strip() else "", mark[0])

    def _has_generation_prompt(self, conversation: Conversation, head: list[Message]) -> bool:
        return self.render(conversation, head, prompt=True) != self.render(conversation, head)

    def opener(self, conversation: Conversation, role: str) -> str | None:
        """The text from an answer's content through the added token that starts a next message, if one does."""
        if role not in self._openers:
            head = conversation.messages[: conversation.scored[0]]
            try:
                text = self.render(conversation, [*head, placeholder_answer(), {"role": role, "content": QUESTION}])
            except Exception:  # The template refuses such a message here, so none follows in use either.
                text = ""
            gap = text.rpartition(ANSWER)[2].rpartition(QUESTION)[0]
            mark = self._any_mark.search(gap)
            fits = mark and gap[: mark.start()].strip() == self.ending(conversation).tail.strip()
            self._openers[role] = gap[: mark.end()] if mark and fits else None
        return self._openers[role]

    def forms(self, conversation: Conversation) -> Iterator[Conversation]:
        """The conversation as the template may want it, closest to the file first. Templates differ most on tools."""
        conversation = replace(conversation, messages=[self._adapt(message) for message in conversation.messages])
        yield conversation
        if not conversation.tools and not any("tool_calls" in message for message in conversation.messages):
            return
        tools = conversation.tools and [{"type": "function", "function": function_of(t)} for t in conversation.tools]
        for as_text, with_ids in ((False, False), (True, False), (False, True), (True, True)):
            messages = [_wrap_calls(message, as_text) for message in conversation.messages]
            yield replace(conversation, tools=tools, messages=_number_calls(messages) if with_ids else messages)

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "tool" and self.quotes("observation") and not self.quotes("tool"):
            return {**message, "role": "observation"}
        if has_reasoning(message):
            return message | dict.fromkeys(self.reasoning_fields, message["reasoning_content"])
        return message


def placeholder_answer() -> Message:
    return {"role": "assistant", "content": ANSWER}


def has_reasoning(message: Message) -> bool:
    reasoning = message.get("reasoning_content")
    return message["role"] == "assistant" and isinstance(reasoning, str) and bool(reasoning.strip())


def _with_date(source: str, day: str) -> str:
    """The template, with `strftime_now` stopped at the start of a day."""
    if "strftime_now" not in source:
        return source
    moment = datetime.fromisoformat(day)
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZf"]
    values = json.dumps({code: moment.strftime(code) for code in codes})
    return (
        "{%- macro strftime_now(format) -%}{%- set now = namespace(text=format) -%}"
        f"{{%- for code, value in {values}.items() if code in format -%}}"
        "{%- set now.text = now.text.replace(code, value) -%}{%- endfor -%}{{- now.text -}}{%- endmacro %}\n"
    ) + source


def _wrap_calls(message: Message, as_text: bool) -> Message:
    """Tool calls in OpenAI's shape, with their arguments as an object or as JSON text."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = function_of(call)
        arguments = function.get("arguments", function.get("parameters", {}))
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        wrapped = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(wrapped | ({"id": call["id"]} if "id" in call else {}))
    return {**message, "tool_calls": calls} if calls else message


def _number_calls(messages: list[Message]) -> list[Message]:
    """Gives each call an id of nine characters, and each result that of its call: by its old id, or else in order."""
    numbered = []
    count = 0
    waiting: list[tuple[Any, str]] = []
    for message in messages:
        if "tool_calls" in message:
            old = [call.get("id") for call in message["tool_calls"]]
            new = [i if len(str(i)) == _ID_LENGTH else f"call{count + n:05d}" for n, i in enumerate(old)]
            waiting = list(zip(old, map(str, new), strict=True))
            count += len(old)
            calls = [{**call, "id": i} for call, (_, i) in zip(message["tool_calls"], waiting, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            at = next((n for n, (i, _) in enumerate(waiting) if i == message.get("tool_call_id")), 0)
            message = {**message, "tool_call_id": waiting.pop(at)[1]}
        numbered.append(message)
    return numbered

"""From a conversation to examples: texts, with the characters that the assistant wrote.

Every answer is learnt after exactly the prompt that the model gets in use (`turns`). Answers share an example where
each, with its prompt, is the start of the next one's prompt. Where the template rewrites earlier turns, dropping their
reasoning or moving the system prompt, they can't, and the conversation becomes several examples.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from gradloom.core.errors import UsageError
from gradloom.data.encode import Encoder
from gradloom.data.image_tokens import ImageTokens
from gradloom.data.limits import MAX_CONVERSATION_CHARACTERS, BadRecord, check_unicode
from gradloom.data.messages import Message, function_of, own_fields
from gradloom.data.readers.columns import StructFields
from gradloom.data.records import Conversation
from gradloom.data.template import Template, placeholder_answer
from gradloom.data.turns import AssistantTurn, render_turn

_LONG = 16  # answers
_SHAPES_KEPT = 4096


class Example(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    framed: bool = False
    """No template added the start and end tokens, so they are still to be added."""
    closing: tuple[int, ...] = ()
    """Tokens to add to the last answer, since the template gave it none to stop on."""
    split: bool = False
    """A token would straddle the start of the last answer. In use the prompt is tokenised alone, so here too."""
    to_end: bool = False
    """What the template writes after the last answer's end mark is scored too, as TRL does in a preference pair."""
    needs_start: bool = False
    """The template leaves the start token to the tokenizer, as a processor's may."""
    with_images: ImageTokens | None = None


class Rendered(NamedTuple):
    examples: list[Example]
    remarks: set[str]
    """Keys of `report.REMARKS`."""
    unread: list[str]
    """Fields that never reach the model."""


class Renderer:
    def __init__(self, encoder: Encoder, day: str, processor_template: str | None = None) -> None:
        self._processor_template = processor_template
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._day = day
        self._templates: dict[str, Template] = {}
        self._left_out: dict[Any, set[str]] = {}

    def render(self, conversation: Conversation, where: str) -> Rendered:
        if sum(len(message["content"]) for message in conversation.messages) > MAX_CONVERSATION_CHARACTERS:
            raise BadRecord(f"the conversation is longer than the limit of {MAX_CONVERSATION_CHARACTERS:,} characters.")
        if conversation.images and self._processor_template is None:
            raise UsageError(f"{where} has an image, but the model has no chat template. Give --chat-template FILE.")
        is_bare = self._tokenizer.chat_template is None
        if conversation.images or (is_bare and self._processor_template and not conversation.is_pair):
            conversation = replace(conversation, for_processor=True)
        elif is_bare or conversation.is_raw:
            return self._joined(conversation, where)
        template = self._template(conversation)
        _check_supported(conversation, template)
        errors: list[Exception] = []
        for form in template.forms(conversation):
            remarks: set[str] = set()
            try:
                examples = self._examples(template, form, remarks)
                remarks.update(self._remarks(template, conversation, form))
            except Exception as error:  # A template is a program, and may raise anything.
                errors.append(error)
                continue
            for example in examples:
                check_unicode(example.text)
            examples = [example._replace(needs_start=conversation.for_processor) for example in examples]
            names = [name for message in conversation.messages for name in own_fields(message)]
            return Rendered(examples, remarks, [f"messages.{name}" for name in names if not template.reads(name)])
        # The first form is the file's own, and may fail for no better reason than that.
        first = next((error for error in errors if isinstance(error, BadRecord)), errors[:2][-1])
        if isinstance(first, BadRecord):
            raise first
        raise BadRecord(f"the chat template refuses the conversation: {first}")

    def stop_tokens_of(self, text: str) -> list[int]:
        """The end mark of a text that was rendered with the template beforehand."""
        mark = self._end_mark
        return [self._encoder.marks[mark]] if mark and mark in text[-256:] else []

    @cached_property
    def _end_mark(self) -> str | None:
        with suppress(Exception):  # Plain text needs no template, so one that is missing or broken is no error here.
            conversation = Conversation([{"role": "user", "content": "?"}, placeholder_answer()], [1], "")
            template = Template(self._tokenizer.get_chat_template(), self._encoder, self._day)
            return template.ending(conversation).own_mark
        return None

    def _template(self, conversation: Conversation) -> Template:
        own = self._processor_template if conversation.for_processor else None
        source = self._tokenizer.get_chat_template(own, tools=conversation.tools)
        if source not in self._templates:
            self._templates[source] = Template(source, self._encoder, self._day)
        return self._templates[source]

    def _joined(self, conversation: Conversation, where: str) -> Rendered:
        if not conversation.is_pair:
            raise UsageError(
                f"{where} is a conversation, but the tokenizer has no chat template. Use an instruction-tuned "
                "model's tokenizer (--tokenizer), or give a template with --chat-template FILE."
            )
        *earlier, answer = (message["content"] for message in conversation.messages)
        prompt = "".join(earlier)
        split = not self._encoder.splits_at(prompt, answer)
        example = Example(prompt + answer, [(len(prompt), len(prompt) + len(answer))], framed=True, split=split)
        unread = {"tools": conversation.tools, "chat_template_kwargs": conversation.variables}
        return Rendered([example], set(), [name for name, value in unread.items() if value])

    def _examples(self, template: Template, conversation: Conversation, remarks: set[str]) -> list[Example]:
        """Goes through the answers from the last. Each joins the later example if that begins with its turn."""
        if len(conversation.scored) > _LONG:
            long_remarks: set[str] = set()
            with suppress(Exception):  # A template may refuse a part of a conversation, and take all of it.
                if example := self._long_example(template, conversation, long_remarks):
                    remarks |= long_remarks
                    return [example]
        examples: list[Example] = []
        size = 0
        for index in reversed(conversation.scored):
            turn = render_turn(template, conversation, conversation.messages[: index + 1], remarks)
            if examples and (span := self._span_within(template, turn, examples[-1].text)):
                examples[-1].spans.insert(0, span)
                continue
            examples.append(self._example(turn, remarks))
            if (size := size + len(examples[-1].text)) > 4 * MAX_CONVERSATION_CHARACTERS:
                raise BadRecord("the template rewrites earlier turns, and this conversation has too many for that.")
        return examples[::-1]

    def _example(self, turn: AssistantTurn, remarks: set[str]) -> Example:
        end_of_text = self._tokenizer.eos_token_id
        closing = () if turn.closed or end_of_text is None else (end_of_text,)
        if closing:
            remarks.add("closed_with_eos")
        span = len(turn.prompt), len(turn.prompt) + len(turn.answer)
        split = not self._encoder.splits_at(turn.prompt, turn.answer)
        return Example(turn.prompt + turn.answer + turn.after, [span], closing=closing, split=split)

    def _span_within(self, template: Template, turn: AssistantTurn, later: str) -> tuple[int, int] | None:
        """Where the answer lies in the text of a later turn, if that begins with this whole turn."""
        if not turn.closed or not later.startswith(turn.prompt):
            return None
        forms = [turn.answer + turn.after]
        # Some templates close the whole conversation with an end-of-text token, after the turn's own end mark.
        if template.last_mark(shorter := forms[0].removesuffix(self._tokenizer.eos_token or "")):
            forms.append(shorter)
        start = len(turn.prompt)
        held = next((form for form in forms if later.startswith(form, start)), None)
        return (start, start + len(held.rstrip())) if held and self._encoder.splits_at(turn.prompt, held) else None

    def _long_example(self, template: Template, conversation: Conversation, remarks: set[str]) -> Example | None:
        """The one example of a long conversation, in linear time. None if the template rewrites earlier turns.

        Rendering each answer with all that came before is quadratic. Instead each is rendered after the start of the
        conversation and the answer before it, and what it adds there must be what comes next in the whole.
        """
        messages = conversation.messages
        scored = conversation.scored
        head = messages[: scored[0]]
        example = self._example(render_turn(template, conversation, messages[: scored[-1] + 1], remarks), remarks)
        spans: list[tuple[int, int]] = []
        at = 0
        for index, following in pairwise(scored):
            turn = render_turn(template, conversation, [*head, messages[index]], remarks)
            later = render_turn(template, conversation, [*head, *messages[index : following + 1]], remarks)
            if (span := self._span_within(template, turn, later.prompt + later.answer)) is None:
                return None
            piece = later.prompt[span[0] if spans else 0 :]
            if not example.text.startswith(piece, at):
                return None
            start = at if spans else span[0]
            spans.append((start, start + span[1] - span[0]))
            at += len(piece)
        return example._replace(spans=spans + example.spans) if at == example.spans[0][0] else None

    def _remarks(self, template: Template, original: Conversation, form: Conversation) -> Iterator[str]:
        scored = form.scored if len(form.scored) <= _LONG else [form.scored[0], form.scored[-1]]
        for index in scored:
            yield from self._left_out_of(template, form, form.messages[:index])
        mark = template.ending(form).own_mark
        if mark and any(mark in message["content"] for message in form.messages):
            yield "mark_in_text"
        calls = [call for message in original.messages for call in message.get("tool_calls", ())]
        if any(isinstance(function_of(call).get("arguments"), StructFields) for call in calls):
            yield "struct_arguments"

    def _left_out_of(self, template: Template, conversation: Conversation, messages: list[Message]) -> set[str]:
        """What the prompt lacks, found by rendering it with a tag in each message. That depends only on its shape."""
        # Text beside a call is reasoning to some templates, which drop it from later prompts on purpose.
        tagged = [bool(message["content"].strip()) and "tool_calls" not in message for message in messages]
        roles = [message["role"] for message in messages]
        shape = (template, *roles, *tagged, bool(conversation.tools), repr(conversation.variables))
        if shape not in self._left_out and messages:
            if len(self._left_out) >= _SHAPES_KEPT:
                self._left_out.clear()
            tags = {i: f"GRADLOOMx{i}x" for i in range(len(messages)) if tagged[i]}
            probe = [{**message, "content": tags.get(i, message["content"])} for i, message in enumerate(messages)]
            missing = set()
            with suppress(Exception):  # A template that checks the content, or needs the tools, does read them.
                text = template.render(conversation, probe, prompt=True)
                shown = {f"GRADLOOMx{part.partition('x')[0]}x" for part in text.split("GRADLOOMx")}
                missing = {"no_system" if roles[i] == "system" else "no_message" for i in tags if tags[i] not in shown}
                if conversation.tools and text == template.render(replace(conversation, tools=None), probe, True):
                    missing.add("no_tools")
            self._left_out[shape] = missing
        return self._left_out.get(shape, set())


def _check_supported(conversation: Conversation, template: Template) -> None:
    """Templates pass over what they don't know, which would train on something other than the file."""
    if reserved := sorted(template.reserved.intersection(conversation.variables or ())):
        raise BadRecord(f"'chat_template_kwargs' has {reserved[0]!r}, which is not a template's variable. Remove it.")
    for number, message in enumerate(conversation.messages, 1):
        role = message["role"]
        if role not in ("system", "user", "assistant", "tool", "developer") and not (role and template.quotes(role)):
            raise BadRecord(f"message {number} has the role {role[:40]!r}. Use system, user, assistant or tool.")
        if "tool_calls" in message and "tool_calls" not in template.source:
            raise BadRecord(
                f"message {number} has tool calls, which the chat template can't show. Give one that can "
                "(--chat-template), or write the call in the message's content."
            )

"""Render a conversation with the tokenizer's template, and find the characters that the assistant wrote.

Few templates mark them. For the others, a turn is what rendering it adds to the prompt for it. Some templates rewrite
earlier turns (dropping their reasoning, say). Such a conversation becomes several examples, so that every turn is
learnt after exactly the prompt that the model will get when it is used.
"""

import re
from functools import cached_property
from typing import Any, NamedTuple

from gradloom.core.errors import UsageError
from gradloom.data.encode import shared_length
from gradloom.data.limits import MAX_CONVERSATION_CHARACTERS, BadRecord, check_unicode
from gradloom.data.records import Conversation

_MARKED = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "GRADLOOMxANSWERxHERE"


class Example(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    framed: bool = False
    """No template added the start and end tokens, so they are still to be added."""


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _special(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.content.strip())

    def examples(self, conversation: Conversation, where: str) -> list[Example]:
        size = sum(len(message["content"]) for message in conversation.messages)
        if size > MAX_CONVERSATION_CHARACTERS:
            raise BadRecord(f"the conversation is longer than the limit of {MAX_CONVERSATION_CHARACTERS:,} characters.")
        if self._tokenizer.chat_template is None:
            if not conversation.is_pair:
                raise UsageError(
                    f"{where} is a conversation, but the tokenizer has no chat template. Use an instruction-tuned "
                    "model's tokenizer (--tokenizer), or give a template with --chat-template FILE."
                )
            text = "".join(message["content"] for message in conversation.messages)
            return [Example(text, [(size - len(conversation.messages[-1]["content"]), size)], framed=True)]
        template = self._tokenizer.get_chat_template(tools=conversation.tools)
        _check_supported(conversation, template)
        try:
            examples = (_MARKED.search(template) and self._marked(conversation, template)) or self._found(conversation)
        except BadRecord:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRecord(f"the chat template refuses the conversation: {error}") from None
        for example in examples:
            check_unicode(example.text)
        return examples

    def _render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool = False) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)

    def _marked(self, conversation: Conversation, template: str) -> list[Example]:
        from transformers.utils.chat_template_utils import render_jinja_template

        (text,), (spans,) = render_jinja_template(
            conversations=[conversation.messages],
            tools=conversation.tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **self._tokenizer.special_tokens_map,
        )
        turns = [i for i, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if len(spans) == len(turns):
            return [Example(text, [span for i, span in zip(turns, spans, strict=True) if i in conversation.scored])]
        return [Example(text, spans)] if spans and turns == conversation.scored else []

    def _found(self, conversation: Conversation) -> list[Example]:
        examples: list[Example] = []
        end_of_text = self._tokenizer.eos_token or ""
        for turn in reversed(conversation.scored):
            text = self._render(conversation.messages[: turn + 1], conversation.tools)
            start = self._start(conversation, turn, text)
            # Some templates close the whole conversation with an end-of-text token, after the turn's own end mark.
            shorter = text.removesuffix(end_of_text)
            forms = [text, shorter] if shorter.rstrip().endswith(self._special) else [text]
            held = next((form for form in forms if examples and examples[-1].text.startswith(form)), None)
            if held is None:
                examples.append(Example(text, []))
                if sum(len(example.text) for example in examples) > 4 * MAX_CONVERSATION_CHARACTERS:
                    raise BadRecord("the template rewrites earlier turns, and this conversation has too many for that.")
            text = held or text
            # The model stops at the end mark. The line break after it is the template's.
            end = len(text.rstrip()) if text.rstrip().endswith(self._special) else len(text)
            if end <= start:
                raise BadRecord(f"the chat template leaves out message {turn + 1}, which is the assistant's.")
            examples[-1].spans.insert(0, (start, end))
        return examples[::-1]

    def _start(self, conversation: Conversation, turn: int, text: str) -> int:
        earlier = conversation.messages[:turn]
        if earlier and self._has_generation_prompt:
            prompt = self._render(earlier, conversation.tools, prompt=True)
            if text.startswith(prompt):
                return len(prompt)
        probe = self._render([*earlier, {"role": "assistant", "content": _STAND_IN}], conversation.tools)
        if _STAND_IN not in probe:
            raise BadRecord(f"the chat template leaves out message {turn + 1}, which is the assistant's.")
        return shared_length(probe[: probe.rindex(_STAND_IN)], text)

    @cached_property
    def _has_generation_prompt(self) -> bool:
        question = [{"role": "user", "content": "?"}]
        return self._render(question, None, prompt=True) != self._render(question, None)


def _check_supported(conversation: Conversation, template: str) -> None:
    """Templates pass over what they don't know, which would train on something other than the file."""
    for number, message in enumerate(conversation.messages, 1):
        role = message["role"]
        known = role in ("system", "user", "assistant", "tool", "developer")
        if not known and not (role and (f"'{role}'" in template or f'"{role}"' in template)):
            raise BadRecord(f"message {number} has the role {role[:40]!r}. Use system, user, assistant or tool.")
        if "tool_calls" in message and "tool_calls" not in template:
            raise BadRecord(
                f"message {number} has tool calls, which the chat template can't show. Give one that can "
                "(--chat-template), or write the call in the message's content."
            )

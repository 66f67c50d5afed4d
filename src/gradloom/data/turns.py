"""One answer, as the prompt that the model gets in use and the text that it must then write.

The prompt is the template's rendering of the earlier messages with `add_generation_prompt`. The answer is usually what
rendering it adds to that. Where the two disagree (the system prompt moves, or the prompt opens a `<think>` that the
answer lacks), the answer is rendered on its own and put after the true prompt.
"""

import json
import re
from typing import NamedTuple

from gradloom.data.encode import shared_length
from gradloom.data.limits import BadRecord
from gradloom.data.messages import Message, function_of
from gradloom.data.records import Conversation
from gradloom.data.template import ANSWER, QUESTION, Template, has_reasoning, placeholder_answer

_OPEN = "<think>"
_CLOSE = "</think>"
_THINK_TAGS = re.compile("</?think>")
_OPEN_TAG = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*\Z")


class AssistantTurn(NamedTuple):
    prompt: str
    answer: str
    after: str
    """Blanks that the template writes after the end mark. The model has stopped by then."""
    closed: bool
    """The answer ends with a token to stop on."""


def render_turn(
    template: Template, conversation: Conversation, messages: list[Message], remarks: set[str]
) -> AssistantTurn:
    """The last of `messages`. Keys of `report.REMARKS` are added to `remarks`."""
    if has_reasoning(messages[-1]) and not template.reasoning_fields:
        message = dict(messages[-1])
        message["content"] = f"{_OPEN}\n{message.pop('reasoning_content').strip()}\n{_CLOSE}\n\n{message['content']}"
        messages = [*messages[:-1], message]
        remarks.add("reasoning_inline")
    prompt, answer = _prompt_and_answer(template, conversation, messages, remarks)
    answer = _with_thoughts(prompt, answer, messages[-1])
    _check_complete(answer, messages[-1], remarks)
    return _close(template, conversation, prompt, answer, "tool" if "tool_calls" in messages[-1] else "user")


def _prompt_and_answer(
    template: Template, conversation: Conversation, messages: list[Message], remarks: set[str]
) -> tuple[str, str]:
    earlier = messages[:-1]
    text = template.render(conversation, messages)
    if not earlier:
        start = shared_length(template.render(conversation, [placeholder_answer()]).partition(ANSWER)[0], text)
        return text[:start], text[start:]
    prompt = template.render(conversation, earlier, prompt=True)
    if text.startswith(prompt):
        return prompt, text[len(prompt) :]
    thinks = has_reasoning(messages[-1]) or _CLOSE in messages[-1]["content"]
    if thinks and "enable_thinking" not in (conversation.variables or {}):
        asked = template.render(conversation, earlier, prompt=True, enable_thinking=True)
        if text.startswith(asked):
            remarks.add("thinking_prompt")
            return asked, text[len(asked) :]
    return prompt, _answer_alone(template, conversation, messages)


def _answer_alone(template: Template, conversation: Conversation, messages: list[Message]) -> str:
    """Compares prompt and turn only from the end of the message before, where no earlier difference shows."""
    *earlier, before, message = messages
    start = max((i for i, one in enumerate([*earlier, before]) if one["role"] == "user"), default=0)
    context = [*(one for one in earlier[:start][:1] if one["role"] == "system"), *earlier[start:]]
    context.append({**before, "content": QUESTION})
    rendered = [
        template.render(conversation, context, prompt=True),
        template.render(conversation, [*context, message]),
        template.render(conversation, [*context, placeholder_answer()]),
    ]
    prompt, text, probe = (one.rpartition(QUESTION)[2] for one in rendered)
    if text.startswith(prompt):
        return text[len(prompt) :]
    header = probe.partition(ANSWER)[0].rstrip()
    if header and prompt.rstrip().endswith(header) and text.startswith(header):  # The prompt adds to the question.
        return text[len(header) :].removeprefix(prompt[len(prompt.rstrip()) :])
    # The placeholder keeps an answer that happens to begin like the rest of the prompt from losing its start.
    shared = min(shared_length(prompt, text), shared_length(prompt, probe))
    for mark in template.marks_in(text[: shared + 256]):
        shared = mark.start() if mark.start() < shared < mark.end() else shared
    answer = text[shared:]
    if opened := _OPEN_TAG.search(prompt):
        answer = re.sub(rf"\A\s*<{opened[1]}>", "", answer)
        if (closing := f"</{opened[1]}>") not in answer and not _dropped_thoughts(answer, message):
            return f"{closing}\n\n{answer.lstrip()}"
    return answer


def _dropped_thoughts(answer: str, message: Message) -> str:
    """The start of the content through `</think>`, if the template has cut it off."""
    thoughts, closing, _ = message["content"].rpartition(_CLOSE)
    return thoughts + closing if closing and _CLOSE not in answer and not _holds(answer, thoughts) else ""


def _with_thoughts(prompt: str, answer: str, message: Message) -> str:
    """Templates that are made only for prompts drop the reasoning of every answer, even the last."""
    thoughts = _dropped_thoughts(answer, message)
    if not thoughts or prompt.rstrip().endswith(_CLOSE):
        return answer
    if prompt.rstrip().endswith(_OPEN):
        return thoughts.lstrip().removeprefix(_OPEN).lstrip("\n" if prompt.endswith("\n") else "") + answer
    return thoughts + answer


def _holds(answer: str, text: str) -> bool:
    """Whether the rendered answer contains `text`, which a template may have trimmed or quoted as JSON."""
    parts = [part.strip() for part in _THINK_TAGS.split(text)]
    return all(
        part in answer or any(json.dumps(part, ensure_ascii=ascii_)[1:-1] in answer for ascii_ in (False, True))
        for part in parts
    )


def _check_complete(answer: str, message: Message, remarks: set[str]) -> None:
    """Remarks on text or reasoning that the rendered answer lacks, and refuses one that lacks a tool call."""
    thoughts, _, content = message["content"].rpartition(_CLOSE)
    if not _holds(answer, content):
        remarks.add("part_lost")
    if not _holds(answer, thoughts) or (has_reasoning(message) and not _holds(answer, message["reasoning_content"])):
        remarks.add("reasoning_lost")
    # Reasoning often names the functions, and must not pass for the calls.
    for text in (message["reasoning_content"] if has_reasoning(message) else "", thoughts, content):
        answer = answer.replace(_THINK_TAGS.sub("", text).strip(), "", 1) if len(text) > 16 else answer
    functions = [function_of(call) for call in message.get("tool_calls", ())]
    names = [function["name"] for function in functions]
    for function in functions:
        name = function["name"]
        arguments = function.get("arguments", function.get("parameters"))
        keys = list(arguments) if isinstance(arguments, dict) else []
        as_python = keys and repr(arguments) in answer and repr(arguments) not in json.dumps(arguments)
        has_arguments = not as_python and all(_holds(answer, str(key)) for key in keys)
        if has_arguments and answer.count(name) >= names.count(name):
            continue
        if has_arguments and keys and len(names) == 1:
            remarks.add("part_lost")
        else:
            among = f", among {len(names)} calls in one message" if len(names) > 1 else ""
            raise BadRecord(
                f"the chat template can't show the call of {name[:40]!r} whole{among}. Give a template that can "
                "(--chat-template), or put each call in a message of its own."
            )


def _close(template: Template, conversation: Conversation, prompt: str, answer: str, next_role: str) -> AssistantTurn:
    ending = template.ending(conversation)
    answer = answer.removesuffix(ending.trailer)
    mark = template.last_mark(answer)
    body = answer.rstrip()
    is_eos = mark is not None and mark == template.encoder.tokenizer.eos_token
    if is_eos or (ending.mark and (mark == ending.mark or template.is_special(mark))):
        return AssistantTurn(prompt, body, answer[len(body) :], True)
    # Without an end mark, a model ends its turn by starting the next one, as GLM does with <|user|>.
    for role in () if ending.mark else (next_role, "user"):
        if opener := template.opener(conversation, role):
            return AssistantTurn(prompt, answer.removesuffix(ending.tail) + opener, "", True)
    return AssistantTurn(prompt, body, "", False)

"""One message, from any of the usual dialects (OpenAI, ShareGPT, LLaMA-Factory, axolotl) to that of transformers.

The `as_*` functions read one value of a message or a record, and check its type.
"""

import json
from typing import Any, NamedTuple

from gradloom.core.errors import abridged
from gradloom.data import images
from gradloom.data.images import Reference
from gradloom.data.limits import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, check_unicode
from gradloom.data.readers.json_records import parse_json

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
NO_IMAGES = "this run reads only text: its model has no image processor, or it began without images"
_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "bot", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "tool_response"], "tool"),
}
_SWITCHES = ("weight", "loss_weight", "train", "training", "loss")
_RANGES = ("train_detail", "training_detail")


class Parsed(NamedTuple):
    message: Message
    """Has `role` and `content` as texts, and may have `reasoning_content`, `tool_calls` and fields of its own."""
    learn: bool
    """No field of the message switches it off."""
    images: tuple[Reference | None, ...] = ()
    """For each `images.MARK` in the content, its image, or None if that is in a field of the record."""


def parse_message(value: Any, number: int, reads_images: bool = True) -> Parsed:
    what = f"message {number}"
    if not isinstance(value, dict):
        raise BadRecord(f'{what} is {kind_of(value)}, not an object with "role" and "content".')
    message = {fold(name): item for name, item in value.items() if item is not None}
    calls = [*_listed(message.pop("tool_calls", None), what), *_listed(message.pop("function_call", None), what)]
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content", "" if calls else None))
    if role is None or content is None:
        lacking = "role" if role is None else "content"
        raise BadRecord(f"{what} has no {lacking!r}, or it is null. Its fields are {abridged(list(value), 8)}.")
    role = fold(as_text(role, f"the role of {what}"))
    fields = [name for name in REASONING_FIELDS if isinstance(message.get(name), str) and message[name].strip()]
    thoughts = [message.pop(name) for name in fields][:1]
    if role in ("function_call", "tool_call"):
        thought, closed, content = as_text(content, f"the content of {what}").rpartition("</think>")
        if closed:
            thoughts.append(thought.strip().removeprefix("<think>").strip())
        calls += _listed(content, what)
        content = ""
    own_images: list[Reference | None] = []
    if isinstance(content, list):
        content = _join_parts(content, thoughts, calls, own_images if reads_images else None, what)
    message["role"] = _ROLES.get(role, role)
    message["content"] = as_text(content, f"the content of {what}")
    if any(thoughts):
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        message["tool_calls"] = [_tool_call(call, what) for call in calls]
    for name in images.FIELDS if reads_images else ():
        if holds_media(message.get(name)):
            alone = {"role": "user", "content": message["content"]}
            own_images = [
                *images.place_images([alone], own_images, as_images(message.pop(name), f"{name!r} of {what}"))
            ]
            message["content"] = alone["content"]
    return Parsed(message, _is_learnt(message, what), tuple(own_images))


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The name and arguments of a call, or the schema of a tool, which OpenAI's format wraps and others don't."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def _is_learnt(message: Message, what: str) -> bool:
    is_answer = message["role"] == "assistant"
    for name in _RANGES:
        if message.get(name):
            raise BadRecord(f"{what} has {name!r}, but a message is learnt whole or not at all. Remove the field.")
    learn = as_truth(message.get("label")) is not False
    for name in _SWITCHES:
        if not is_filled(value := message.get(name)):
            continue
        if (on := as_switch(value)) is None:
            raise BadRecord(f"{what} has the {name} {value!r:.40}. A message's {name} is 0 or 1, or false or true.")
        if on and not is_answer and name != "weight":  # Files that spell out the default weight put it on every role.
            raise BadRecord(
                f"{what} has the {name} {value!r}, but only the assistant's messages are learnt. Remove the field, "
                "or put the whole conversation in a 'text' field to learn all of it."
            )
        learn &= on
    return learn


def own_fields(message: Message) -> list[str]:
    """The fields that mean nothing here, and reach the model only if the template reads them."""
    read = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", *_SWITCHES)
    names = [name for name, value in message.items() if name not in read and is_filled(value)]
    return [name for name in names if name != "label" or as_truth(message[name]) is None]


def _join_parts(parts: list[Any], thoughts: list[str], calls: list[Any], pictures: list[Any] | None, what: str) -> str:
    """The text of a list of content parts. Reasoning is added to `thoughts`, tool calls to `calls`, and images to
    `pictures`, unless the model takes none."""
    texts = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise BadRecord(f"a part of the content of {what} is {kind_of(part)}, not a text or an object.")
        if any(as_switch(part.get(name)) is False for name in _SWITCHES):
            raise BadRecord(f"{what} switches off one of its parts, but a message is learnt whole or not at all.")
        kind = fold(part.get("type") or "text")
        body = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        # A table gives every part a field `text`. Runs that read no images keep taking it, as they have in releases.
        is_other_medium = pictures is not None and ("video" in kind or "audio" in kind)
        if kind in images.PART_TYPES and pictures is not None:
            pictures.append(images.reference_of(part, f"an image of {what}"))
            texts.append(images.MARK)
        elif kind == "tool_use":
            calls.append({"arguments": part.get("input", {}), **{k: part[k] for k in ("name", "id") if k in part}})
        elif kind in ("tool_call", "function_call"):
            calls += _listed(body or part, what)
        elif kind in REASONING_FIELDS:
            thoughts.append(as_text(body, f"the reasoning of {what}"))
        elif kind.endswith("text") or (isinstance(part.get("text"), str) and not is_other_medium):
            texts.append(as_text(body, f"a text part of {what}"))
        elif kind in images.PART_TYPES:
            raise BadRecord(f"{what} has content of the type {kind!r}, but {NO_IMAGES}.")
        else:
            raise BadRecord(
                f"{what} has content of the type {kind[:40]!r}. Only text, images, reasoning and tool calls can be "
                "trained on. A tool's result is a message of its own, with the role 'tool'."
            )
    return "".join(texts)


def _listed(calls: Any, what: str) -> list[Any]:
    calls = as_json(calls, f"the tool call in {what}")
    return calls if isinstance(calls, list) else [calls] if calls else []


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    """OpenAI's files hold arguments as JSON text. Most templates take an object, and would quote that text again."""
    call = as_json(call, f"a tool call in {what}")
    if not isinstance(call, dict) or not isinstance(function_of(call).get("name"), str):
        raise BadRecord(f'{what} has a tool call that is not an object such as {{"name": ..., "arguments": ...}}.')
    function = function_of(call)
    try:
        function = {**function, "arguments": json.loads(function["arguments"])}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call
    return function if function_of(call) is call else {**call, "function": function}


def fold(name: Any) -> str:
    return str(name).strip().casefold()


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "a text", type(None): "null", bool: "true or false"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"a {type(value).__name__}")


def is_filled(value: Any) -> bool:
    return bool(value) if isinstance(value, str | list | dict) else value is not None


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise BadRecord(f"{what} is {kind_of(value)}, not a text.")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    check_unicode(value)
    return value


def as_json(value: Any, what: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRecord as error:
        raise BadRecord(f"{what} is a text, and {error}") from None


def holds_media(value: Any) -> bool:
    """A number is a count. A CSV cell spells an empty list as text."""
    return isinstance(value, str | bytes | list | dict) and bool(value) and value != "[]"


def as_images(value: Any, what: str) -> list[Reference]:
    """A field holds one image or a list of them, which a table's cell spells as JSON."""
    if isinstance(value, str) and value.startswith(('["', "[{", "{")):
        value = as_json(value, what)
    references = [images.reference_of(item, what) for item in (value if isinstance(value, list) else [value])]
    if None in references:
        raise BadRecord(f"{what} has an object without 'bytes', 'path' or 'url'.")
    return [reference for reference in references if reference is not None]


def as_truth(value: Any) -> bool | None:
    """True or false, also as a CSV cell spells it. None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(fold(value))
    return value if isinstance(value, bool) else None


def as_switch(value: Any) -> bool | None:
    """Like `as_truth`, but yes, no, 1 and 0 count too."""
    if isinstance(value, str) and fold(value) in ("yes", "no"):
        return fold(value) == "yes"
    if (truth := as_truth(value)) is not None:
        return truth
    try:
        return {1.0: True, 0.0: False}.get(float(value))
    except (TypeError, ValueError, OverflowError):
        return None

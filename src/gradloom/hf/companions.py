"""A model's *companions*: the files beside its weights that an export keeps, such as its tokenizer and licence."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gradloom.checkpoint.export.switch import files_in
from gradloom.core.errors import UsageError

_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_TEMPLATES = "additional_chat_templates"
_VOCABULARY = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")
_ADDED = "added_tokens.json"
_SPECIAL = "special_tokens_map.json"
_PROCESSOR_TEMPLATE = "chat_template.json"

PATTERNS = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", *_TOKENIZER, *_VOCABULARY, _ADDED, _SPECIAL, _PROCESSOR_TEMPLATE),
    *(f"{_TEMPLATES}/*.jinja", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
)
"""Only these files are kept, since a model's folder may also hold its owner's data."""


def read_companions(folder: Path) -> dict[str, bytes]:
    files = (*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*"))
    names = {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}
    try:
        return {name: names[name].read_bytes() for name in sorted(names) if any(fnmatchcase(name, p) for p in PATTERNS)}
    except OSError as error:
        raise UsageError(f"Can't read {error.filename}, which an export copies: {error.strerror}.") from None


def write_companions(folder: Path, source: Mapping[str, bytes], tokenizer: Any) -> None:
    """Writes `tokenizer`, if there is one, and those of the source's files that don't contradict it."""
    folder.mkdir(exist_ok=True)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    ours = {name: (folder / name).read_bytes() for name in files_in(folder)}
    for name in overlaid(source, ours).keys() - ours.keys():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source[name])


def overlaid(source: Mapping[str, bytes], ours: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns our files, and those of the source that don't contradict our tokenizer."""
    stale: set[str] = set()
    if source and ours.keys() & _TOKENIZER:
        templates = (name for name in source if name.startswith(f"{_TEMPLATES}/"))
        stale = {*_TOKENIZER, *templates, *_contradicted(source, ours)}
    return {name: data for name, data in source.items() if name not in stale} | dict(ours)


def _contradicted(source: Mapping[str, bytes], ours: Mapping[str, bytes]) -> set[str]:
    """Returns the names of the older tokenizer files that would disagree with our tokenizer.

    transformers no longer writes these files, but other tools read them, some in preference to the new ones.
    """
    old = _parsed(source, "tokenizer.json")
    new = _parsed(ours, "tokenizer.json")
    settings = _parsed(ours, "tokenizer_config.json")
    stale = set()
    if not old or old.get("model", {}).get("vocab") != new.get("model", {}).get("vocab"):
        stale |= {*_VOCABULARY, _ADDED, _SPECIAL}
    if _added(old) != _added(new):
        stale |= {_ADDED, _SPECIAL, "tekken.json"}
    for role, token in _parsed(source, _SPECIAL).items():
        if role.endswith("_token") and _text(token) != _text(settings.get(role)):
            stale.add(_SPECIAL)
    # A processor's template may differ from the tokenizer's, so it goes only if the tokenizer's has changed.
    if ours.get("chat_template.jinja", b"").decode() != _tokenizer_template(source):
        stale.add(_PROCESSOR_TEMPLATE)
    return stale


def _tokenizer_template(files: Mapping[str, bytes]) -> str:
    template = files.get("chat_template.jinja", b"").decode(errors="replace")
    return template or _parsed(files, "tokenizer_config.json").get("chat_template") or ""


def processor_template(source: Mapping[str, bytes], ours: Any) -> str | None:
    """Returns the chat template that the export's processor will have, if our tokenizer has the template `ours`."""
    own = _parsed(source, _PROCESSOR_TEMPLATE).get("chat_template")
    if own and (ours or "") == _tokenizer_template(source):
        return own
    return ours.get("default") if isinstance(ours, dict) else ours


def _parsed(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files[name]))
    except (KeyError, TypeError, ValueError):
        return {}


def _added(tokenizer: dict[str, Any]) -> dict[int, str]:
    return {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token

"""Whether two runs see the same samples, and if not, why."""

from typing import Any

from gradloom.core.errors import abridged

VERSION = 3
"""The version of the rules that turn files into samples. When they change, keep the old ones for stored runs.

Version 2 packs the turns of a conversation one by one. Version 1 also holds them out one by one, reads every split of a
folder, drops the end of a text that doesn't fill a sample, passes over images, and takes the chosen answer of
preference records unasked.
"""
_FLAGS = {"seq_len": "--seq-len", "seed": "--seed", "eval_fraction": "--eval-fraction", "pack": "--pack"}
_READING = {
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
    "text_field": "--text-field",
    "data_encoding": "--data-encoding",
}
_IMAGES = {"processor": "The processor, or --image-settings, has changed.", "contents": "An image has changed."}


def fingerprint_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Sentences that name what differs; none if the training samples are the same.

    Only tokens and images count. Moving a file, or saving it with other line ends, changes nothing.
    """
    if old.get("version") != new["version"]:
        return [f"The rules that make the samples have changed from version {old.get('version')} to {new['version']}."]
    changes = [
        f"{flag} was {old[key]} and is now {new[key]}."
        for key, flag in _FLAGS.items()
        if old[key] != new[key] and None not in (old[key], new[key])
    ]
    if [source["tokens"] for source in old["sources"]] != [source["tokens"] for source in new["sources"]]:
        return changes + _token_changes(old, new)
    for before, after in zip(old["sources"], new["sources"], strict=True):
        if before["share"] != after["share"]:
            changes.append(f"{after['name']} was {before['share']} of the blend and is now {after['share']}.")
    return changes


def _token_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = [
        f"{name[0].upper()}{name[1:]} has changed."
        for key, name in _READING.items()
        if old["reading"][key] != new["reading"][key]
    ]
    if "images" in old and "images" in new:
        changes += [text for key, text in _IMAGES.items() if old["images"][key] != new["images"][key]]
    before, after = ({name: digest for s in side["sources"] for name, digest in s["files"]} for side in (old, new))
    old_contents = set(before.values())
    new_contents = set(after.values())
    groups = {
        "Changed": [name for name in after if name in before and before[name] != after[name]],
        "Added": [name for name in after if name not in before and after[name] not in old_contents],
        "Removed": [name for name in before if name not in after and before[name] not in new_contents],
    }
    changes += [f"{verb} data: {abridged(names)}." for verb, names in groups.items() if names]
    return changes or [
        "The same files are in another order or blend, or now give other tokens, as with another --template-date or "
        "a version of gradloom that reads them differently."
    ]

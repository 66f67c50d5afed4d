"""Runs that commit 68e5052 started. Each digest is of the whole fingerprint that it computed for the same files."""

import copy
import hashlib
import json
from pathlib import Path

import pytest

from tests.data.helpers import CHATML, EACH, PROMPT, chat, write_jsonl

Q, A = chat("Q", "A")["messages"]
TALKS = [
    chat("a", "hmm|b", "c", "well|d", "unanswered"),
    {"system": "S", **chat("Q", "A")},
    [Q, A | {"weight": 0}, Q, A],
]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x":1}'}}]}
CALLS = "(m.tool_calls[0].function | tojson if m.tool_calls else m.content)"
LAST_ONLY = "(m.content if loop.last else m.content.split('|')[-1])"
RUNS = {
    "text": ([{"text": "some words " * 40, "id": 1, "label": 0}] * 3, None),
    "chat": (TALKS, None),
    "long chat": ([chat(*map(str, range(60)))], None),
    "pairs": ([{"prompt": "Q", "completion": "A"}, {"instruction": "Q", "input": "I", "output": "A"}], None),
    "no template": ([{"prompt": "Q", "completion": "A"}], ""),
    "closing token": (TALKS, EACH + CHATML + PROMPT + "{{ eos_token if not add_generation_prompt }}"),
    "rewriting": (TALKS, EACH + CHATML.replace("m.content", LAST_ONLY) + PROMPT),
    "tools": (
        [{"messages": [Q, CALL, {"role": "tool", "content": "2"}, A], "tools": [{"name": "f"}]}],
        "{{ tools | tojson }}" + EACH + CHATML.replace("m.content", CALLS) + PROMPT,
    ),
    "wrong answer": ([chat("Q", "A"), chat("Q", "wrong") | {"label": False}], None),
    "no end mark": (TALKS, EACH + CHATML.replace("<|im_end|>", "") + PROMPT),
}
UNCHANGED = {
    "text": "87b9b78b375c346f",
    "chat": "4d5b7f90fef81ae9",
    "long chat": "218be29d09a93036",
    "pairs": "2390cb08c0f91a2b",
    "no template": "fc9c8bc2c15b915d",
    "closing token": "ce9ae092c483247a",
    "rewriting": "5c5e5f8658456e57",
    "tools": "b0fcdf6f1bd3cbae",
}
CORRECTED = {"wrong answer": "37a7b3adeccf2f2b", "no end mark": "70e12d8fdab9a5c7"}


def fingerprint_digest(load, tokenizer, run):
    records, template = RUNS[run]
    own = copy.deepcopy(tokenizer)
    if template is not None:
        own.chat_template = template or None
    data = load(write_jsonl(Path("a.jsonl"), records), tokenizer=own, seq_len=256, seed=3, version=1)
    # The tokenizer's digest is of the tokenizers library's own format. It only words a difference, and is none.
    data.fingerprint["reading"]["tokenizer"] = None
    return hashlib.sha256(json.dumps(data.fingerprint, sort_keys=True).encode()).hexdigest()[:16]


@pytest.mark.parametrize("run", RUNS)
def test_a_fingerprint_changes_only_with_the_tokens(load, tmp_path, monkeypatch, tokenizer, run):
    monkeypatch.chdir(tmp_path)
    assert (fingerprint_digest(load, tokenizer, run) == (UNCHANGED | CORRECTED)[run]) == (run in UNCHANGED)


@pytest.mark.parametrize(
    ("version", "lengths"), [(1, [380, 381, 75, 379]), (2, [380, 381, 75, 379]), (3, [384, 384, 192, 255])]
)
def test_each_version_keeps_its_packing_of_a_conversations_turns(load, tmp_path, tokenizer, version, lengths):
    own = copy.deepcopy(tokenizer)
    own.chat_template = RUNS["rewriting"][1]
    records = [chat("q" * length, "hmm|a", "r", "well|b", "s", "so|c") for length in range(1, 40, 7)]
    data = load(write_jsonl(tmp_path / "a.jsonl", records), tokenizer=own, seq_len=384, version=version)
    assert data.batch(range(data.samples_per_epoch))["packed_mask"].sum(1).tolist() == lengths

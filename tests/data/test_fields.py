import copy
import json

import pyarrow
import pyarrow.parquet
import pytest

from gradloom.core.errors import UsageError
from tests.data.helpers import CHATML, EACH, PROMPT, byte_tokens, chat, notes, shown, stream, write_jsonl

Q, A = chat("Q", "A")["messages"]
ONE, UNSCORED = "<user\nQ>\n<assistant\n«A>»\n", "<user\nQ>\n<assistant\nA>\n"
CALLS = "(m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else m.content)"
WITH_TOOLS = "{{ tools | tojson if tools }}" + EACH + CHATML.replace("m.content", CALLS) + PROMPT
PLAY = {"name": "play", "arguments": {"song": "Blue"}}


@pytest.mark.parametrize(
    "off", [{"train": False}, {"training": False}, {"loss_weight": 0.0}, {"loss": False}, {"label": False}]
)
def test_an_answer_that_is_switched_off_is_context_only(show, off):
    assert show([[Q | off, A | off, Q, A]]) == [UNSCORED + ONE]
    assert "1 record with an answer that is marked as context only" in notes(show.data)


@pytest.mark.parametrize(
    "off", [{"train": False}, {"loss_weight": 0}, {"label": False}, {"kto_tag": False}, {"weight": 0}]
)
def test_a_record_that_is_switched_off_is_dropped(show, off):
    on = dict.fromkeys(off, True)
    assert show([chat("Q", "wrong") | off, chat("Q", "A") | on, {"prompt": "Q", "completion": "wrong"} | off]) == [ONE]
    assert notes(show.data).startswith("  2 records dropped, as marked") and "not read" not in notes(show.data)


def test_switches_in_tables(load, tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text(
        "prompt,completion,Label,Loss Weight,train\nQ,A,TRUE,1,yes\nQ,x,FALSE,1,yes\nQ,y,TRUE,0,yes\nQ,z,TRUE,1,No\n"
    )
    rows = [{"prompt": "Q", "completion": text, "label": text == "A", "source": "s"} for text in ("A", "wrong")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "b.parquet")
    data = load(tmp_path, seq_len=64)
    assert shown(data, tokenizer) == [ONE, ONE] and notes(data).endswith("Fields not read: 'source'.")


def test_a_class_label_drops_nothing_and_is_listed_with_the_other_fields(load, tmp_path):
    records = [
        {"text": "a bad film", "label": 0, "id": 7, "blank": ""},
        {"text": "not this", "train": False},
        {"messages": [Q | {"name": "Ann"}, A], "label": 0, "input": "unused", "x\x1b": 1},
    ]
    data = load(write_jsonl(tmp_path / "a.jsonl", records[:2]))
    assert stream(data) == byte_tokens(["a bad film"]) and notes(data).endswith("Fields not read: 'label', 'id'.")
    data = load(write_jsonl(tmp_path / "a.jsonl", records[2:]), seq_len=64)
    assert notes(data) == r"  Fields not read: 'label', 'input', 'x\x1b', 'messages.name'."


def test_prose_in_a_field_named_like_a_list_is_only_listed(show):
    assert show([{"prompt": "Q", "completion": "A", "history": "asthma", "functions": "def f(): ..."}]) == [ONE]
    assert notes(show.data) == "  Fields not read: 'history', 'functions'."


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([Q, A | {"loss_weight": 0.5}], "message 2 has the loss_weight 0.5"),
        ([Q | {"train": True}, A], "only the assistant's messages are learnt"),
        ([Q, A | {"train_detail": [{"begin_offset": 0}]}], "learnt whole or not at all"),
        ([Q, A | {"content": [{"text": "A", "train": False}]}], "learnt whole or not at all"),
        (chat("Q", "A") | {"loss_weight": 2}, "the record has the loss_weight 2"),
        ({"instruction": "Q", "output": "A", "history": ["Q", "A"]}, "'history' is neither"),
        ([Q | {"content": [{"type": "image_url", "image_url": {}}]}, A], "content of the type 'image_url'"),
        ([Q, A | {"tool_calls": [{"arguments": {}}]}], "a tool call that is not an object"),
        ([Q, {"from": "function_call", "value": "play(Blue)"}], "the tool call in message 2 is a text, and not valid"),
        (chat("Q", "A") | {"tools": [1]}, "not a list of JSON schemas"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(show, record, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        show([record], WITH_TOOLS)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]], "system": "S"}, "<system\nS>\n" + ONE + ONE),
        ({"prompt": "Q", "response": "A", "history": json.dumps([["Q", "A"]])}, UNSCORED + ONE),
        ({"conversations": [Q, A, Q], "chosen": {"from": "gpt", "value": "A"}}, UNSCORED + ONE),
        ([Q | {"content": [{"type": "text", "value": "Q"}]}, A | {"content": ["A"]}], ONE),
        (
            [Q, A | {"content": [{"type": "reasoning", "value": "R"}, {"type": "output_text", "text": "A"}]}],
            ONE.replace("«", "«<think>\nR\n</think>\n\n"),
        ),
    ],
)
def test_fields_that_add_to_a_conversation(show, record, expected):
    assert show([record]) == [expected]


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"role": "assistant", "content": None, "function_call": PLAY | {"arguments": '{"song":"Blue"}'}}, "function"),
        ({"from": "function_call", "value": json.dumps(PLAY)}, "observation"),
        ({"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(PLAY)}]}, "tool"),
        ({"role": "assistant", "content": [{"type": "tool_use", "name": "play", "input": {"song": "Blue"}}]}, "tool"),
        ({"role": "assistant", "tool_calls": json.dumps([{"function": PLAY}])}, "tool"),
    ],
)
def test_every_dialect_of_tool_calls(show, call, result):
    record = {"messages": [Q, call, {"role": result, "content": "ok"}, A], "functions": [{"name": "play"}]}
    (text,) = show([record], WITH_TOOLS)
    assert text.endswith(f"<user\nQ>\n<assistant\n«{json.dumps([PLAY])}>»\n<tool\nok>\n<assistant\n«A>»\n")
    assert text.startswith("[{") and notes(show.data) == ""


def test_parquet_gives_the_tokens_of_the_same_json_lines(show, load, tmp_path, tokenizer):
    records = [
        {
            "messages": [Q, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}],
            "tools": [{"name": "f", "parameters": {key: {"type": "string"} for key in arguments}}],
        }
        for arguments in ({"song": "Blue"}, {"city": "Oslo"})
    ]
    expected = show(records, WITH_TOOLS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    data = load(
        tmp_path / "a.parquet", seq_len=256, tokenizer=copy.deepcopy(tokenizer), chat_template=str(tmp_path / "t.jinja")
    )
    assert shown(data, tokenizer) == expected and "null" not in "".join(expected)
    assert data.fingerprint["sources"][0]["tokens"] == show.data.fingerprint["sources"][0]["tokens"]
    assert "2 records with tool arguments stored as a struct" in notes(data)

"""From files with images to batches, against what the stock processor makes of each conversation."""

import base64
import io
import json
import os
import pickle
import shutil
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from gradloom.core.errors import GradloomError, UsageError
from gradloom.data import DataConfig, fingerprint_changes, prepare, preview_samples
from tests.images.models import FAMILIES, alone, picture, processor_of, tokenizer_of, write_data

A, B = picture(0), picture(1)
ANSWER = {"role": "assistant", "content": "Two."}
IMAGE = {"type": "image"}


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(encoded(image)).decode()


def words(text):
    return {"type": "text", "text": text}


def ask(content, **fields):
    return {"messages": [{"role": "user", "content": content}, ANSWER], **fields}


@pytest.fixture
def load(tmp_path):
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")

    def run(records, family="qwen3_vl", seq_len=256, processor=True, **options):
        path = records
        if isinstance(records, list):
            path = tmp_path / "data.jsonl"
            path.write_text("\n".join(map(json.dumps, records)))
        config = DataConfig(data=(str(path),), cache_dir=str(tmp_path / "cache"), **{"pack": False} | options)
        processor = processor_of(family) if processor is True else processor
        return prepare(config, tokenizer_of(family), seq_len=seq_len, processor=processor, progress=False)

    return run


def assert_is(batch, expected):
    assert batch.keys() == expected.keys()
    torch.testing.assert_close(batch, {key: expected[key].to(batch[key].dtype) for key in batch}, rtol=0, atol=0)


BETWEEN = ask([IMAGE, words("or"), IMAGE, words("?")])["messages"]
_DIALECTS = {
    "trl": ask(BETWEEN[0]["content"], images=["a.png", "b.png"]),
    "llama-factory": ask("<image>or<image>?", images=["a.png", "b.png"]),
    "llava": {
        "image": ["a.png", "./b.png"],
        "conversations": [{"from": "human", "value": "<image>or<image>?"}, {"from": "gpt", "value": "Two."}],
    },
    "prompt": {"prompt": BETWEEN[:1], "completion": BETWEEN[1:], "images": ["a.png", "b.png"]},
    "alpaca": {"instruction": "<image>or<image>?", "output": "Two.", "images": ["a.png", "b.png"]},
    "openai": ask(
        [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(A)}", "detail": "low"}},
            words("or"),
            {"type": "input_image", "image_url": "b.png"},
            words("?"),
        ]
    ),
    "parts": ask(
        [IMAGE | {"path": "a.png", "text": ""}, words("or"), IMAGE | {"source": {"data": in_base64(B)}}, words("?")]
    ),
    "part-and-field": ask([IMAGE | {"image": "a.png"}, words("or"), IMAGE, words("?")], image="b.png"),
    "in-a-message": [{"role": "user", "content": "<image>or<image>?", "images": [in_base64(A), "b.png"]}, ANSWER],
}


@pytest.mark.tiers(quick=["llava", "openai"])
@pytest.mark.parametrize("dialect", _DIALECTS)
def test_every_dialect_gives_what_the_processor_gives(load, dialect):
    data = pickle.loads(pickle.dumps(load([_DIALECTS[dialect]])))
    assert_is(data.batch([0], trim_padding=True), alone("qwen3_vl", BETWEEN, [A, B]))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["parquet", "datasets", "csv"])
def test_images_in_tables(load, tmp_path, kind):
    path = tmp_path / "elsewhere" / f"data.{kind}"
    path.parent.mkdir()
    record = {"messages": [BETWEEN[0], ANSWER | {"content": [words("Two.")]}]}
    if kind == "parquet":
        images = [{"bytes": encoded(A), "path": "gone.png"}, {"bytes": None, "path": "../b.png"}]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record | {"images": images}]), path)
    elif kind == "datasets":
        pytest.importorskip("datasets").Dataset.from_list([record | {"images": [A, B]}]).save_to_disk(path)
    else:
        path.write_text('prompt,completion,images\n<image>or<image>?,Two.,"[""a.png"", ""b.png""]"\n')
    data = load(path, image_dir=str(tmp_path) if kind == "csv" else None)
    assert_is(data.batch([0], trim_padding=True), alone("qwen3_vl", BETWEEN, [A, B]))


@pytest.mark.tiers(thorough=["gemma3", "idefics3"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_processors_tokens_and_keys(load, tmp_path, family):
    chats = write_data(tmp_path, [1, 0, 3, 2])
    data = load(tmp_path / "data.jsonl", family, seq_len=400)
    for number, chat in enumerate(chats):
        batch = data.unshuffled_batch([number], trim_padding=True)
        assert_is(batch, alone(family, *chat))


@pytest.mark.thorough
def test_answers_between_images_are_scored_and_a_later_image_is_left_out(load):
    turns = ["<image>\n\nA?", "One.", "\n<image>\n", "Two.", "And <image>"]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    batch = load([{"messages": messages, "images": ["a.png", "b.png", "a.png"]}], "gemma3").batch([0])
    assert tokenizer_of("gemma3").decode(batch["labels"][batch["labels"] >= 0]) == "One.<|im_end|>Two.<|im_end|>"
    assert len(batch["pixel_values"]) == 2 and batch["token_type_ids"].sum() == 18


def test_without_placeholders_images_open_the_first_question_and_exif_turns_them(load, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "turned.png").write_bytes(encoded(A.rotate(90, expand=True), exif=exif))
    batch = load([ask("Which?", image="turned.png")]).batch([0], trim_padding=True)
    assert_is(batch, alone("qwen3_vl", ask([IMAGE, words("Which?")])["messages"], [A]))


@pytest.mark.thorough
def test_paths_as_macos_and_windows_spell_them(load, tmp_path):
    (tmp_path / "sub").mkdir()
    A.save(tmp_path / "caf\u00e9.png")
    B.save(tmp_path / "sub" / "b.png")
    data = load([_DIALECTS["trl"] | {"images": ["cafe\u0301.png", "sub\\b.png"]}])
    assert_is(data.batch([0], trim_padding=True), alone("qwen3_vl", BETWEEN, [A, B]))


_BAD = {
    "missing": (ask("?", image="gone.png"), "gone.png does not exist"),
    "damaged": (ask("?", image="cut.png"), "cut.png is damaged"),
    "no-image": (ask("?", image="data.jsonl"), "is none of JPEG"),
    "folder": (ask("?", image="."), "not an ordinary file"),
    "oversized": (ask("?", image="huge.png"), "more than the limit of 80,000,000 pixels"),
    "deep": (ask("?", image="deep.png"), "over 8 bits"),
    "thin": (ask("?", image="thin.png"), r"processor refuses the images \(300 x 1\)"),
    "remote": (ask([{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}]), "never fetched"),
    "too-few": (ask("<image><image>", image="a.png"), r"images \(1\) is not that of their places .* \(2\)"),
    "too-many": (ask([IMAGE], images=["a.png", "b.png"]), r"images \(2\) is not that of their places .* \(1\)"),
    "none": (ask("<image>", images=[]), r"images \(0\) is not"),
    "token": (ask("<|image_pad|>"), "stands for an image, and the record has none"),
    "token-too": (ask("<|image_pad|>", image="a.png"), "a message has that token"),
    "answer": ({"messages": [BETWEEN[0] | {"content": "?"}, ANSWER | {"images": ["a.png"]}]}, "an answer has an image"),
    "caption": ({"text": "A cat.", "image": "a.png"}, "images go only with a conversation"),
    "video": (ask("<video>", videos=["a.mp4"]), "reads only text and images"),
    "audio": (ask([{"type": "input_audio", "input_audio": {"data": "AAAA"}}]), "type 'input_audio'"),
}


@pytest.mark.tiers(quick=["missing", "remote", "too-few"])
@pytest.mark.parametrize("case", _BAD)
def test_a_bad_record_is_named_or_skipped(load, tmp_path, case):
    (tmp_path / "cut.png").write_bytes(encoded(B)[:200])
    Image.new("I;16", (8, 8)).save(tmp_path / "deep.png")
    Image.new("RGB", (300, 1)).save(tmp_path / "thin.png")
    if case == "oversized":
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    record, message = _BAD[case]
    records = [_DIALECTS["trl"], record, ask("Text")]
    with pytest.raises(UsageError, match=f"data.jsonl, line 2: .*{message}"):
        load(records)
    stats = load(records, skip_bad_records=True).stats["train"][0]
    assert (stats["conversations"], stats["images"], stats["bad"]) == (2, 2, 1)


def test_a_sample_is_never_cut_inside_an_image(load):
    early = {"messages": [*ask("Hi")["messages"], *ask("<image>")["messages"]], "image": "b.png"}
    long_answer = {"messages": [{"role": "user", "content": "<image>"}, ANSWER | {"content": "x" * 99}]}
    data = load([early, long_answer | {"image": "a.png"}], seq_len=40)
    assert data.samples_per_epoch == 1 and data.batch([0])["mm_token_type_ids"].sum() == 6
    assert "  1 conversation dropped, with an image that ends beyond the first 40 tokens." in data.summary()
    shown = "\n".join(line.plain for line in preview_samples(data, tokenizer_of("qwen3_vl")))
    assert "<|vision_start|><|image_pad|>*6<|vision_end|>" in shown and "Images: a.png (24 x 16)" in shown


def test_a_changed_image_changes_the_fingerprint_and_a_moved_one_does_not(load, tmp_path, monkeypatch):
    monkeypatch.setattr("gradloom.data.shards._SETTLED_NS", 0)
    first = load([_DIALECTS["trl"]])
    moved = tmp_path / "moved"
    moved.mkdir()
    for name in ("a.png", "b.png", "data.jsonl"):
        shutil.copy(tmp_path / name, moved)
    times = os.stat(tmp_path / "a.png")
    other = picture(5)
    other.save(tmp_path / "a.png")
    os.utime(tmp_path / "a.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    changed = load(tmp_path / "data.jsonl")
    assert fingerprint_changes(first.fingerprint, changed.fingerprint) == ["An image has changed."]
    assert_is(changed.batch([0], trim_padding=True), alone("qwen3_vl", BETWEEN, [other, B]))
    assert not fingerprint_changes(first.fingerprint, load(moved / "data.jsonl").fingerprint)
    with pytest.raises(GradloomError, match=r"a\.png has changed"):
        first.batch([0])


def test_a_skipped_image_is_read_once_it_is_there(load, tmp_path):
    records = [ask("?", image="late.png"), ask("Text")]
    assert load(records, skip_bad_records=True).processor is None
    A.save(tmp_path / "late.png")
    assert load(records, skip_bad_records=True).stats["train"][0]["images"] == 1


def test_text_keeps_its_fingerprint_and_never_builds_the_processor(load):
    records = [ask("What is <image> in SVG?"), {"text": "Plain."}]
    broken = replace(processor_of("qwen3_vl"), files={"preprocessor_config.json": b"{}"})
    assert load(records, processor=broken).fingerprint == load(records, processor=None).fingerprint

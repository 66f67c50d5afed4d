"""From files with images to batches, against what the stock processor makes of each conversation."""

import base64
import io
import json
import os
import pickle
import shutil
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from gradloom.core.errors import GradloomError, UsageError
from gradloom.data import DataConfig, fingerprint_changes, prepare, preview_samples
from gradloom.data.images import decode, read_bytes
from gradloom.data.limits import BadRecord
from gradloom.data.processor import Processor
from tests.images.models import FAMILIES, alone, build, picture, processor_of, tokenizer_of, write_data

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


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_an_answer_is_scored_after_its_own_image_if_a_muted_turn_reads_the_same(load, family):
    question = {"role": "user", "content": "<image>How many?"}
    messages = [message for weight in (0, 1, 0, 1) for message in (question, ANSWER | {"weight": weight})]
    batch = load([{"messages": messages, "images": ["a.png", "b.png"] * 2}], family).batch([0])
    text_of = tokenizer_of(family).decode
    starts = ((batch["labels"][0] >= 0).int().diff() == 1).nonzero().flatten().tolist()
    assert [text_of(batch["input_ids"][0, :start]).count("How many?") for start in starts] == [2, 4]
    assert text_of(batch["labels"][batch["labels"] >= 0]) == "Two.<|im_end|>" * 2


def test_a_part_of_an_image_is_refused_anywhere_in_the_text(load):
    with pytest.raises(UsageError, match=r"line 1: .*stands for a part of an image"):
        load([ask("<soft> or <image>?", image="a.png")], "gemma3")


def _drawing(mode, ground, ink):
    image = Image.new(mode, (8, 8), ground)
    image.paste(ink, (0, 0, 4, 8))
    if mode == "P":
        image.putpalette([0, 0, 0, 0, 0, 0, 255, 255, 255])
    return image


_BLACK_ON_WHITE = {
    "alpha": (_drawing("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), "PNG", {}),
    "alpha-webp": (_drawing("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), "WEBP", {"lossless": True}),
    "grey-alpha": (_drawing("LA", (0, 0), (0, 255)), "PNG", {}),
    "clear-colour": (_drawing("RGB", (1, 2, 3), (0, 0, 0)), "PNG", {"transparency": (1, 2, 3)}),
    "clear-palette": (_drawing("P", 0, 1), "GIF", {"transparency": 0, "optimize": False}),
    "palette": (_drawing("P", 2, 1), "PNG", {}),
    "bilevel": (_drawing("1", 1, 0), "TIFF", {}),
    "cmyk": (_drawing("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), "JPEG", {"quality": 100}),
}


@pytest.mark.parametrize("case", _BLACK_ON_WHITE)
def test_every_colour_mode_is_read_as_a_viewer_shows_it(case):
    image, kind, options = _BLACK_ON_WHITE[case]
    pixels = np.asarray(decode(encoded(image, kind, **options), case))
    np.testing.assert_allclose(pixels.astype(int), np.asarray(_drawing("RGB", "white", (0, 0, 0))), atol=1)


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
    "video-part": (ask([{"type": "video", "video": "a.mp4", "text": ""}, words("?")]), "type 'video'"),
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


def test_an_image_that_once_could_not_be_read_is_not_skipped_for_good(load, monkeypatch):
    failures = [BadRecord("the image can't be read: Input/output error.")]

    def flaky(*args):
        if failures:
            raise failures.pop()
        return read_bytes(*args)

    monkeypatch.setattr("gradloom.data.build.read_bytes", flaky)
    assert load([ask("?", image="a.png")], skip_bad_records=True).stats["train"][0]["images"] == 1


def test_a_setting_that_the_processor_would_override_is_refused(tmp_path):
    config = FAMILIES["qwen2_5_vl"]["images"] | {"min_pixels": 64, "max_pixels": 4096}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    find = partial(Processor.find, tmp_path, build("qwen2_5_vl").config, tokenizer_of("qwen2_5_vl"))
    with pytest.raises(UsageError, match=r"override 'size'.*max_pixels"):
        find(['size={"shortest_edge":64,"longest_edge":256}'])
    assert len(find(["max_pixels=256"])(["<|image_pad|>"], [[A.resize((64, 64))]])["pixel_values"]) == 16


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="torchvision is installed.")
def test_a_processor_that_needs_torchvision_says_so_and_skips_no_record(load):
    files = {"preprocessor_config.json": b'{"image_processor_type": "Llama4ImageProcessor"}'}
    with pytest.raises(UsageError, match="needs torchvision, which is not installed"):
        load([ask("?", image="a.png")], processor=replace(processor_of("qwen3_vl"), files=files), skip_bad_records=True)


def test_text_keeps_its_fingerprint_and_never_builds_the_processor(load):
    records = [ask("What is <image> in SVG?"), {"text": "Plain."}]
    broken = replace(processor_of("qwen3_vl"), files={"preprocessor_config.json": b"{}"})
    assert not fingerprint_changes(*(load(records, processor=some).fingerprint for some in (None, broken)))

import os
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest

from gradloom.core.errors import RankError
from gradloom.data import build, shards
from gradloom.data.cache import TokenCache
from tests.data.helpers import byte_tokens, chat, stream, write_jsonl

BUILDER = """
import sys, time
from gradloom.data.cache import TokenCache

def build(folder):
    (folder / "values").write_text("half")
    print("building", flush=True)
    sys.stdin.readline()
    (folder / "values").write_text("whole")
    return {"by": "the other process"}

TokenCache(sys.argv[1]).entry("test", 1, build)
"""


@pytest.fixture
def builder(tmp_path):
    """Another process, in the middle of building an entry."""
    command = [sys.executable, "-c", BUILDER, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "building\n"
        yield process
        process.kill()


def build_here(folder):
    (folder / "values").write_text("whole")
    return {"by": "this process"}


def test_a_killed_build_leaves_nothing_that_is_used(tmp_path, builder):
    builder.kill()
    builder.wait()
    entry = TokenCache(str(tmp_path)).entry("test", 1, build_here)
    assert entry.meta == {"by": "this process"} and (entry.folder / "values").read_text() == "whole"
    assert not list(tmp_path.glob("*/*partial*"))


def test_a_second_process_waits_for_the_first_and_uses_its_work(tmp_path, builder):
    entry = TokenCache(str(tmp_path), on_wait=builder.stdin.close).entry("test", 1, build_here)
    assert entry.meta == {"by": "the other process"} and (entry.folder / "values").read_text() == "whole"


def test_the_wait_lasts_while_the_builder_lives_and_names_one_that_has_stalled(tmp_path, builder):
    beats = set()
    while len(beats - {""}) < 3:
        beats.update(file.read_text() for file in tmp_path.glob("*/*.alive"))
        time.sleep(0.05)
    while True:
        builder.send_signal(signal.SIGSTOP)
        os.waitpid(builder.pid, os.WUNTRACED)
        if next(tmp_path.glob("*/*.alive")).read_text():  # Not stopped in the middle of a beat.
            break
        builder.send_signal(signal.SIGCONT)
        time.sleep(0.05)
    with pytest.raises(RankError, match=f"No sign of life for 1 s from .*process {builder.pid} on "):
        TokenCache(str(tmp_path), timeout=1).entry("test", 1, build_here)


def test_a_warm_cache_neither_reads_nor_tokenises(load, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SETTLED_NS", 0)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "some words " * 9}, chat("a", "b")])
    cold = load(path, seq_len=32)
    monkeypatch.setattr(shards, "tokenise_files", None)
    copied = tmp_path / "copy.jsonl"
    copied.write_bytes(path.read_bytes())
    assert load(copied, seq_len=40).samples_per_epoch == 4
    monkeypatch.setattr(shards.TokenStore, "_digests", None)
    warm = load(path, seq_len=32)
    assert (warm.stats, warm.fingerprint) == (cold.stats, cold.fingerprint)


def test_an_edit_that_keeps_size_and_date_is_noticed(load, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "the first text"}])
    before = path.stat()
    load(path)
    write_jsonl(path, [{"text": "the other text"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stream(load(path)) == byte_tokens(["the other text"])


def test_a_damaged_entry_is_built_again(load, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "the first text"}])
    load(path).sources[0].runs[0].path.write_bytes(b"ab")
    assert stream(load(path)) == byte_tokens(["the first text"])


@pytest.mark.parametrize("name", ["text.bin", "chat.bin", "mask.bin", "index.bin", "train-members.bin", "entry"])
def test_damage_that_keeps_size_and_date_is_repaired(load, tmp_path, name):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "word " * 40}, chat("a", "b"), chat("c", "dd")])
    good = load(path, seq_len=32)
    expected = {key: value.tolist() for key, value in good.batch(range(good.samples_per_epoch)).items()}
    (file,) = tmp_path.glob(f".cache/*/{'packs' if 'members' in name else 'tokens'}-*/{name}")
    content, before = file.read_bytes(), file.stat()
    damaged = content.replace(b'"text_tokens": 201', b'"text_tokens": 101') if name == "entry" else bytes(len(content))
    assert damaged != content
    file.write_bytes(damaged)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    again = load(path, seq_len=32)
    assert {key: value.tolist() for key, value in again.batch(range(again.samples_per_epoch)).items()} == expected


def test_adding_a_large_file_tokenises_only_that_file(load, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_ALONE_BYTES", 10)
    read = []
    monkeypatch.setattr(
        shards,
        "tokenise_files",
        lambda to, files, *rest: read.append(files[0].path.name) or build.tokenise_files(to, files, *rest),
    )
    for name in "ba":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 20}])
        data = load(tmp_path)
    assert read == ["b.jsonl", "a.jsonl"] and stream(data) == byte_tokens(["a" * 20, "b" * 20])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_memory_does_not_grow_with_the_file(load, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    peaks = []
    for lines in (20_000, 80_000):
        path = tmp_path / f"{lines}.{suffix}"
        path.write_text("[" + ",".join(['{"text": "' + "some words " * 8 + '"}'] * lines) + "]")
        tracemalloc.start()
        load(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]

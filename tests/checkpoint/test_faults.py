import errno
import hashlib
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from gradloom.checkpoint import manifest
from gradloom.checkpoint.folders import list_checkpoints, prune, set_aside
from gradloom.checkpoint.manifest import Manifest
from gradloom.checkpoint.reader import read_extra, verify_checkpoint
from gradloom.core import files
from gradloom.core.errors import DamagedCheckpoint, GradloomError, UsageError
from tests.checkpoint.common import Net, assert_same, local_state, setup, train


def names(folder):
    return sorted(os.listdir(folder))


def save_and_die(folder, target, victim, moment, exchange):
    """Saves step 1, trains on, and is killed at one of the file operations of the next save."""
    engine, optimizer = setup(zero=3)
    weights = {}
    for step in (1, 2):
        train(engine, optimizer, [step])
        weights[step] = engine.full_state_dict()
        if step == 1:
            engine.save(folder / "step_1", optimizer, extra=1)
    operations, armed = count(), [engine.rank == victim]

    def watch(event, args):
        writes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") or (
            event == "open" and str(folder) in str(args[0])
        )
        if armed[0] and writes and next(operations) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    with nullcontext() if exchange else patch.object(files, "_exchange", return_value=False):
        engine.save(folder / target, optimizer, extra=2, background=True, keep=1).wait()
    armed[0] = False
    return weights


def survives_kills(ranks, root, target, victim, exchange, stride):
    weights = ranks.run(2, save_and_die, root / "whole", target, None, None, exchange)[0]
    engine, optimizer = setup(Net(seed=1))
    loaded = []
    for moment in count(0, stride):
        folder = root / str(moment)
        try:
            ranks.run(2, save_and_die, folder, target, victim, moment, exchange)
            return loaded
        except RuntimeError as error:
            assert "died" in str(error) or "rank" in str(error).lower()
        for checkpoint in list_checkpoints(folder):
            verify_checkpoint(checkpoint)
        loaded.append(engine.load(list_checkpoints(folder)[-1], optimizer))
        assert_same(engine.full_state_dict(), weights[loaded[-1]])
        engine.save(folder / target, optimizer, keep=1)
        assert names(folder) == [target]


def test_a_rank_that_dies_while_a_checkpoint_is_replaced_leaves_the_old_one(ranks, tmp_path):
    assert set(survives_kills(ranks, tmp_path, "step_1", 1, True, stride=1)) == {1}


def test_some_kills_of_the_publishing_rank(ranks, tmp_path):
    assert set(survives_kills(ranks, tmp_path, "step_2", 0, True, stride=5)) == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "exchange"), [("step_1", True), ("step_1", False), ("step_2", True)])
def test_a_kill_at_every_file_operation(ranks, tmp_path, target, exchange):
    loaded = survives_kills(ranks, tmp_path, target, 0, exchange, stride=1)
    assert loaded == sorted(loaded) and set(loaded) == {1, 2}


def test_a_checkpoint_is_found_between_the_two_renames(tmp_path):
    engine, _ = setup()
    engine.save(tmp_path / "step_1", extra="old")
    (tmp_path / "step_1").rename(tmp_path / ".step_1.previous")
    assert list_checkpoints(tmp_path) == [tmp_path / "step_1"] and engine.load(tmp_path / "step_1") == "old"
    with patch.object(files, "_exchange", return_value=False):
        engine.save(tmp_path / "step_1", extra="new")
    assert names(tmp_path) == ["step_1"] and read_extra(tmp_path / "step_1") == "new"


def test_all_is_synced_before_it_is_published(tmp_path, monkeypatch):
    engine, optimizer = setup()
    synced, fsync, rename, published = set(), os.fsync, Path.rename, []

    def checked_rename(source, target):
        assert {file.stat().st_ino for file in (source, *source.iterdir())} <= synced
        published.append(target)
        synced.clear()
        return rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(Path, "rename", checked_rename)
    engine.save(tmp_path / "c", optimizer)
    assert published == [tmp_path / "c"] and tmp_path.stat().st_ino in synced


@contextmanager
def small_disk():
    """A real write error in the middle of a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def full_at_sync():
    return patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))


def fail_on_one_rank(folder, fault, message, background):
    engine, optimizer = setup(zero=3)
    train(engine, optimizer, [0])
    engine.save(folder / "step_1", optimizer, extra=1, background=True).wait()
    with fault() if engine.rank == 1 else nullcontext(), pytest.raises(GradloomError, match=message):
        engine.save(folder / "step_2", optimizer, background=background, keep=1).wait()
    assert engine.load(folder / "step_1", optimizer) == 1
    assert names(folder) == ["step_1"]
    train(engine, optimizer, [1])
    engine.save(folder / "step_3", optimizer, background=True, keep=1)
    engine.close()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(small_disk, "failed on rank 1: File too large"), (full_at_sync, r"rank 1: No space left.*rank00001.*Free some")],
)
@pytest.mark.tiers(quick=1)
def test_a_failed_save_is_raised_everywhere_and_keeps_the_old_one(ranks, tmp_path, fault, message, background):
    ranks.run(2, fail_on_one_rank, tmp_path, fault, message, background)
    assert names(tmp_path) == ["step_3"]


def save_read_only(folder):
    engine, optimizer = setup()
    engine.save(folder / "step_1", optimizer, extra=1)
    folder.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Permissions don't bind root.
    try:
        with pytest.raises(GradloomError, match=r"Permission denied.*permissions\. Earlier checkpoints are untouched"):
            engine.save(folder / "step_1", optimizer, extra=2, background=True)
        assert engine.load(folder / "step_1", optimizer) == 1
    finally:
        os.seteuid(user)


def test_a_read_only_folder_refuses_saves_and_still_loads(ranks):
    with tempfile.TemporaryDirectory() as folder:
        ranks.run(2, save_read_only, Path(folder))


def test_a_failure_that_nobody_waited_for_is_raised_by_the_next_call(tmp_path):
    engine, optimizer = setup()
    go = threading.Event()

    def late_failure(_):
        go.wait(60)
        raise OSError(errno.EIO, "Input/output error")

    with patch("os.fsync", late_failure):
        handle = engine.save(tmp_path / "a", optimizer, background=True)
        train(engine, optimizer, [0])
        assert not handle.done()
        go.set()
        with pytest.raises(GradloomError, match=r"Saving .*/a failed: Input/output error"):
            engine.save(tmp_path / "b", optimizer)
    engine.save(tmp_path / "b", optimizer)
    assert handle.done() and names(tmp_path) == ["b"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_script_whose_last_save_fails_exits_with_1_after_its_own_cleanup(tmp_path):
    script = """
import atexit, os, sys
atexit.register(print, "cleaned up")
import torch, gradloom
def full_disk(_):
    raise OSError(28, "No space left on device")
os.fsync = full_disk
log = open(sys.argv[1] + ".log", "w")
log.write("unflushed")
gradloom.parallelize(torch.nn.Linear(2, 2), device="cpu").save(sys.argv[1], background=True)
"""
    ended = subprocess.run([sys.executable, "-c", script, tmp_path / "c"], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "No space left" in ended.stderr
    assert ended.stdout == "cleaned up\n" and (tmp_path / "c.log").read_text() == "unflushed"


def test_a_script_that_never_waits_still_saves(tmp_path):
    script = (
        "import sys; from tests.checkpoint.common import *; e, o = setup(); e.save(sys.argv[1], o, 5, background=True)"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "c"], check=True, timeout=120, cwd=Path(__file__).parents[2]
    )
    assert read_extra(tmp_path / "c") == 5


def load_damaged(folder):
    engine, optimizer = setup(zero=3)
    train(engine, optimizer, [0])
    engine.save(folder, optimizer)
    train(engine, optimizer, [1])
    before = local_state(engine, optimizer)
    for file in [folder / name for name in names(folder)]:
        whole = file.read_bytes()
        middle = len(whole) // 2
        for content in (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], whole[:-1], None):
            engine.mesh.host.barrier("reading")
            if engine.rank == 0:
                file.write_bytes(content) if content else file.unlink()
            with pytest.raises(DamagedCheckpoint) as caught:
                engine.load(folder, optimizer)
            assert str(file) in str(caught.value)
            assert_same(local_state(engine, optimizer), before)
        if engine.rank == 0:
            file.write_bytes(whole)
        engine.mesh.host.barrier("restoring")
    engine.load(folder, optimizer)


def test_damage_to_any_file_is_named_before_anything_changes(ranks, tmp_path):
    ranks.run(2, load_damaged, tmp_path / "c")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "extra.distcp"])
def test_loading_runs_no_code_even_with_right_checksums(tmp_path, name):
    engine, _ = setup()
    engine.save(folder := tmp_path / "c", extra="x" * 5000)
    if name == ".metadata":
        (folder / name).write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    else:
        torch.save(MakesFolder(tmp_path / "ran"), folder / name)
    old = Manifest.read(folder)
    files = old.files | {name: manifest.fingerprint(folder / name)}
    del files["index.bin"]  # As in older checkpoints, so that PyTorch's index is read.
    (folder / "gradloom.json").write_bytes(replace(old, files=files).encode())
    with pytest.raises(DamagedCheckpoint, match=name):
        engine.load(folder)
    assert not (tmp_path / "ran").exists()


def test_the_manifest_is_versioned_and_has_plain_checksums(tmp_path, monkeypatch):
    engine, _ = setup()
    with monkeypatch.context() as newer:
        newer.setattr(manifest, "VERSIONS", (3, 4))
        engine.save(tmp_path / "c")
    listed = json.loads((tmp_path / "c/gradloom.json").read_text())["files"]
    assert sorted([*listed, "gradloom.json"]) == names(tmp_path / "c")
    for name, line in listed.items():
        assert hashlib.sha256((tmp_path / "c" / name).read_bytes()).hexdigest() == line["sha256"]
    with pytest.raises(UsageError, match=r"version 3.*Upgrade"):
        engine.load(tmp_path / "c")


def misuse(folder):
    engine, optimizer = setup()
    with pytest.raises(UsageError, match=r"extra\['a'\]\[1\] is a pathlib"):
        engine.save(folder / "c", extra={"a": [0, folder]} if engine.rank == 0 else None)
    with pytest.raises(UsageError, match="Rank 1 can't see"):
        engine.save(folder / str(engine.rank) / "c")
    with pytest.raises(UsageError, match="same optimizers"):
        engine.save(folder / "c", optimizer if engine.rank else None)
    for extra in ("a", "b"):
        engine.save(folder / extra, extra=extra)
    with pytest.raises(UsageError, match="see different checkpoints"):
        engine.load(folder / "ab"[engine.rank])


def test_ranks_that_disagree_all_get_the_error(ranks, tmp_path):
    ranks.run(2, misuse, tmp_path)
    assert names(tmp_path) == ["0", "a", "b"]


def test_other_peoples_files_are_never_lost(tmp_path, monkeypatch):
    engine, _ = setup()
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UsageError, match="is not a gradloom checkpoint"):
            engine.save(path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    engine.save(tmp_path / "link", extra=1)
    (tmp_path / "empty/logs").mkdir()
    (tmp_path / "empty/logs/loss.txt").write_text("mine")
    engine.save(tmp_path / "link", extra=2)
    assert (tmp_path / "link").is_symlink() and read_extra(tmp_path / "empty") == 2
    assert (tmp_path / "empty/logs/loss.txt").read_text() == (tmp_path / "notes.txt").read_text() == "mine"
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(UsageError, match="working directory"):
        engine.save(".")


def test_listing_and_pruning(tmp_path):
    engine, _ = setup()
    assert list_checkpoints(tmp_path / "missing") == []
    for name in ("step_9", "step_10", "step_11", "step_30", "best_1"):
        engine.save(tmp_path / name)
    (tmp_path / "step_1").mkdir()
    (tmp_path / "step_1/notes.txt").touch()
    assert [path.name for path in list_checkpoints(tmp_path)] == ["step_9", "step_10", "step_11", "step_30"]
    with pytest.raises(UsageError, match=r"newest one in it is .*step_30"):
        engine.load(tmp_path)
    assert set_aside(tmp_path / "step_11").name == "step_11.damaged"
    engine.save(tmp_path / "step_12", keep=2)
    assert names(tmp_path) == ["best_1", "step_1", "step_10", "step_11.damaged", "step_12", "step_30"]
    with pytest.raises(UsageError, match="no checkpoint"):
        prune(tmp_path / "step_40", 1)
    for name, keep in (("last", 1), ("step_13", 0)):
        with pytest.raises(UsageError, match="keep"):
            engine.save(tmp_path / name, keep=keep)

import errno
import os
import shutil
import signal
import sys
from itertools import count
from unittest.mock import patch

import pytest

import gradloom
from gradloom.checkpoint.export.destination import check_destination, free_destination
from gradloom.checkpoint.folders import local_folder
from gradloom.cli.main import main
from gradloom.core.errors import UsageError
from gradloom.hf.export.export import export_checkpoint
from tests.checkpoint.common import Net, files, llama, setup

WRITES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink")
MINE = {"notes/todo.txt": b"mine", "README.md": b"mine too"}


def visible(folder):
    return {name: data for name, data in files(folder).items() if not name.startswith(".")}


def add_mine(folder):
    (folder / "notes").mkdir()
    for name, data in MINE.items():
        (folder / name).write_bytes(data)


def dies_exporting(checkpoint, out, size, moment):
    """Whether a process of its own got as far as that file operation, where it is killed."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    status, operations = 1, count()
    try:
        sys.addaudithook(lambda event, _: event in WRITES and next(operations) == moment and os.kill(os.getpid(), 9))
        export_checkpoint(checkpoint, out, max_shard_size=size)
        status = 0
    finally:
        os._exit(status)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("sizes", [("5GB", 1000), pytest.param((1000, "5GB"), marks=pytest.mark.slow)])
def test_a_kill_at_any_file_operation_leaves_the_old_export_or_the_new(tmp_path, sizes):
    versions = []
    for seed, size in enumerate(sizes):
        setup(Net(seed))[0].save(tmp_path / f"checkpoint{seed}")
        export_checkpoint(tmp_path / f"checkpoint{seed}", tmp_path / f"export{seed}", max_shard_size=size)
        versions.append(files(tmp_path / f"export{seed}") | MINE)
    seen = []
    for moment in count():
        add_mine(out := shutil.copytree(tmp_path / "export0", tmp_path / f"out{moment}"))
        inode = (out / "notes").stat().st_ino
        died = dies_exporting(tmp_path / "checkpoint1", out, sizes[1], moment)
        seen.append(versions.index(visible(out)))
        check_destination(out)
        export_checkpoint(tmp_path / "checkpoint1", out, max_shard_size=sizes[1])
        assert files(out) == versions[1] and (out / "notes").stat().st_ino == inode
        assert sorted(os.listdir(out)) == sorted({name.split("/")[0] for name in versions[1]})
        assert not any(file.is_symlink() for file in out.iterdir())
        if not died:
            break
    assert seen == sorted(seen) and seen.count(0) > 5 and seen.count(1) > 2


@pytest.mark.parametrize("lacks", ["os.symlink", "os.link"])
def test_a_file_system_without_links(tmp_path, lacks):
    setup(Net(0))[0].export(tmp_path / "out", max_shard_size=1000)
    add_mine(tmp_path / "out")
    engine, _ = setup(Net(1))
    with patch(lacks, side_effect=OSError(errno.EPERM, "Operation not permitted")):
        engine.export(tmp_path / "out")
    engine.export(tmp_path / "fresh")
    assert files(tmp_path / "out") == files(tmp_path / "fresh") | MINE


def test_a_truncated_export_is_replaced(tmp_path):
    engine, _ = setup(llama())
    engine.export(tmp_path)
    whole = files(tmp_path)
    os.truncate(tmp_path / "model.safetensors", len(whole["model.safetensors"]) - 100)
    check_destination(tmp_path)
    engine.export(tmp_path)
    assert files(tmp_path) == whole


@pytest.mark.parametrize("damage", ["overwritten", "emptied", "file", "checkpoint"])
def test_a_destination_that_is_not_ours_is_known_beforehand(tmp_path, damage):
    engine, _ = setup(llama())
    out = tmp_path / "model"
    if damage == "file":
        out.write_text("mine")
    else:
        (engine.save if damage == "checkpoint" else engine.export)(out)
    if damage == "overwritten":
        llama(seed=1).save_pretrained(out)
    elif damage == "emptied":
        os.truncate(out / "model.safetensors", 0)
    before = files(tmp_path)
    with pytest.raises(UsageError, match=r"Move it away|another folder") as caught:
        check_destination(out)
    assert "overwrite" not in str(caught.value).replace(str(tmp_path), "") and files(tmp_path) == before
    assert free_destination(out) == tmp_path / "model-2"
    out.rename(tmp_path / "moved")
    assert free_destination(out) == out
    engine.export(out)


def test_a_destination_below_a_file_has_no_free_neighbour(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(UsageError, match="run is a file"):
        free_destination(tmp_path / "run/model")


@pytest.mark.parametrize("url", ["memory://bucket/run", "simplecache::memory://bucket/run"])
def test_a_url_is_not_a_folder(tmp_path, monkeypatch, capsys, url):
    monkeypatch.chdir(tmp_path)
    engine, _ = setup()
    engine.save("c")
    for call in (engine.save, engine.export, engine.load, gradloom.list_checkpoints, check_destination):
        for path in (url, type(tmp_path)(url) / "step_1"):
            with pytest.raises(UsageError, match="is a URL"):
                call(path)
    with pytest.raises(UsageError, match=f"^--out {url} is a URL"):
        local_folder(url, "--out")
    assert main(["export", "c", url]) == 2 and "is a URL" in capsys.readouterr().err
    assert os.listdir() == ["c"]
    engine.export("at-12:30")

"""A run changes its folder only for as long as that is its own."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from gradloom.checkpoint import folders
from gradloom.checkpoint.export.destination import Destination
from gradloom.cli.main import main
from gradloom.core.errors import GradloomError, UsageError
from gradloom.engine.engine import Engine
from gradloom.train.folder import RunFolder
from gradloom.train.loop import Loop
from gradloom.train.report import Reporter
from gradloom.train.run import train
from tests.checkpoint.common import files as contents
from tests.train.support import checkpoints, running, steps_logged, until

MOMENTS = {
    "a step": (Loop, "step"),
    "a capture": (Loop, "capturing"),
    "a save": (Engine, "save"),
    "sweeping": (folders, "sweep"),
    "publishing": (folders, "publish"),
    "pruning": (folders, "prune"),
    "the export": (Engine, "export"),
    "publishing the export": (Destination, "open"),
    "the first record": (Reporter, "start"),
}


def state(folder):
    return contents(folder), sorted(folder.rglob("*"))


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.tiers(quick="pruning")
def test_a_run_whose_folder_another_has_taken_stops_and_touches_nothing(settings, tmp_path, moment):
    theirs = tmp_path / "theirs"
    for name in ("step_0000001", "step_0000002", "step_0000003", ".step_0000004.0123456789ab.partial"):
        (theirs / "checkpoints" / name).mkdir(parents=True)
        (theirs / "checkpoints" / name / "gradloom.json").write_text(name)
    with RunFolder(str(theirs)).owned():
        expected = contents(theirs)
    # One save, so that nothing else is under way while the folder is swapped.
    config = settings(steps=3, keep_checkpoints=1, save_wgrads_interval=1)
    out, (owner, name), after = Path(config.out), MOMENTS[moment], []
    original = getattr(owner, name)

    def taken_over(*args, **kwargs):
        if not after:
            shutil.rmtree(out)
            after.append(state(theirs.rename(out)))
        return original(*args, **kwargs)

    with patch.object(owner, name, taken_over), pytest.raises(GradloomError, match=r"no longer this run's|can't see"):
        train(config)
    assert state(out) == after[0] and contents(out) == expected


@pytest.mark.thorough
def test_ranks_stop_when_their_folder_is_moved_and_resume_from_its_new_place(settings, tmp_path):
    config = settings(nproc=2, steps=100_000, schedule="constant", warmup_steps=2, save_interval=2)
    moved = replace(config, out=str(tmp_path / "moved"))
    with running(config) as (future, _):
        assert until(lambda: checkpoints(config), lambda: not future.done())
        os.rename(config.out, moved.out)
        # Which of them depends on how far the save has come.
        errors = r"no longer this run's|No such file|can't see|not as it was written|There is no checkpoint at"
        with pytest.raises(GradloomError, match=errors):
            future.result()
    assert not Path(config.out).exists()
    assert train(replace(moved, steps=steps_logged(moved) + 1)) == 0


def test_an_out_that_is_not_utf8_is_refused_before_anything_is_written(settings, tmp_path):
    with pytest.raises(UsageError, match="not valid UTF-8"):
        train(settings(out=os.fsdecode(b"caf\xe9")))
    assert not any(tmp_path.iterdir())


def test_a_file_name_in_an_error_does_not_steer_the_terminal(tmp_path, capsys):
    assert main(["export", str(tmp_path / "a\x1b]0;title\x07"), str(tmp_path / "out")]) == 2
    shown = capsys.readouterr().err
    assert "a\\x1b]0;title\\x07" in shown and "\x1b" not in shown

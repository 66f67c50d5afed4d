import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from gradloom.cli.flags import parse_config
from gradloom.cli.main import main
from gradloom.core.config import Layout, Overlap
from gradloom.core.errors import flag
from gradloom.train.config import TrainConfig
from gradloom.train.settings import dump_settings
from tests.train.support import refused


def parse(*args):
    return parse_config(TrainConfig, [str(arg) for arg in args], prog="gradloom train")


@pytest.mark.parametrize("args", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_heavy(args):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "gradloom", *args], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "usage: gradloom" in done.stdout
    assert "gradloom.cli.main" in imported and not imported & {"torch", "transformers", "numpy"}


def test_an_unknown_command_gets_a_suggestion(capsys):
    assert main(["trian"]) == 2
    assert "Did you mean 'train'" in capsys.readouterr().err


def test_flags_become_the_engines_configs():
    config = parse(*["--zero", 3, "--tp", 2, "--sequence-parallel", "--tp-comm-overlap", "--no-tp-comm-bulk-dgrad"])
    assert config.layout == Layout(zero=3, tp=2, sequence_parallel=True)
    assert config.overlap == Overlap(bulk_dgrad=False)
    assert parse().overlap is None


@pytest.mark.parametrize(
    ("args", "wanted"),
    [
        ([], "none"),
        (["--recompute"], "full"),
        (["--recompute", "--zero", 2], "full"),
        (["--recompute", "selective"], "selective"),
    ],
)
def test_recompute_may_stand_alone(args, wanted):
    assert parse(*args).recompute == wanted


def test_compile_is_left_open_unless_given():
    assert [parse(*args).compile for args in ([], ["--compile"], ["--no-compile"])] == [None, True, False]


def test_flags_override_the_file_even_with_a_default_value(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "lr: 3e-4\nseq-len: 010\nzero: 3\ndata: a.txt\ncompile: yes\nepochs: 2\nout: 2024\nrecompute: true\n"
    )
    config = parse("--config", file, "--zero=1", "--no-compile", "--steps", 7)
    assert (config.lr, config.seq_len, config.data, config.out) == (3e-4, 10, ("a.txt",), "2024")
    assert (config.zero, config.compile, config.steps, config.epochs) == (1, False, 7, None)
    assert config.recompute == "full"


def test_a_flag_may_rely_on_the_file(tmp_path):
    (tmp_path / "run.yaml").write_text("tp: 2")
    assert parse("--config", tmp_path / "run.yaml", "--sequence-parallel").layout == Layout(
        tp=2, sequence_parallel=True
    )


def test_a_saved_config_reads_back_equal(tmp_path):
    config = parse("--data", "a b.txt:0.3", "null", "--adam-eps", "1e-9", "--out", "é: #1", "--lora-rank", 2)
    (tmp_path / "saved.yaml").write_text(dump_settings(config), encoding="utf-8")
    assert parse("--config", tmp_path / "saved.yaml") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nseq_length: 8", "line 2: there is no setting 'seq_length'. Did you mean 'seq_len'"),
        ("steps: 1.5", "line 1: steps must be a whole number, not '1.5'"),
        ("schedule: linear", "one of cosine, constant, wsd"),
        ("steps: 1\nsteps: 2", "set twice"),
        ("zero:", "the file has nothing"),
        ("model:\n  name: x", "nested keys"),
        ("data: &a [*a]", "the file has a list"),
        ("- a", "name: value"),
        ("a: [", "not valid YAML"),
        ("lr: nan", "--lr must be at least 0"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with refused(message):
        parse("--config", tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "--steps must be at least 1"),
        ({"steps": 3, "epochs": 1}, "Give one of them"),
        ({"tp_comm_overlap": True}, "--tp to 2"),
        ({"tp": 2, "tp_comm_split_ag": False}, "no effect without --tp-comm-overlap"),
        ({"lora_merge": True}, "no effect without --lora-rank"),
        ({"merge_gemms": True, "weight_shards": 2}, "^--merge-gemms does not work with --weight-shards: use --zero 3"),
        ({"timeout": 1e300}, "--timeout must be at most"),
        ({"eval_interval": 5}, "no effect without --eval-data"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with refused(message):
        TrainConfig(**changes)


def test_a_flag_that_turns_a_feature_off_drops_the_files_settings_for_it(tmp_path):
    (file := tmp_path / "run.yaml").write_text(
        "pp: 2\npp_schedule: zbv\ntp: 2\nsequence_parallel: true\ntp_comm_overlap: true\ntp_comm_split_ag: false"
    )
    assert parse("--config", file, "--pp", 1, "--tp", 1) == parse()
    with refused(r"--pp-schedule has no effect without --pp\.$"):
        parse("--config", file, "--pp", 1, "--pp-schedule", "zbv")
    file.write_text("pp_schedule: zbv")
    with refused(r"without --pp\. .*run.yaml sets pp_schedule\."):
        parse("--config", file)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("--learning-rate=1", "--lr"),
        ("--learning_rat", "--lr"),
        ("--gradient-checkpointing", "--recompute"),
        ("--tensorboard", "--report-to"),
        ("--seq-length", "--seq-len"),
    ],
)
def test_an_unknown_flag_gets_a_suggestion(capsys, written, meant):
    assert main(["train", written]) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_pefts_name_for_all_layers_is_taken():
    assert parse("--lora-rank", 2, "--lora-targets", "all-linear") == parse("--lora-rank", 2)


def test_a_stored_config_keeps_its_tensorboard(tmp_path):
    (tmp_path / "config.yaml").write_text("report_to: [wandb]\ntensorboard: true")
    assert parse("--config", tmp_path / "config.yaml").report_to == ("wandb", "tensorboard")


def test_a_mistyped_path_is_reported_before_anything_heavy_is_imported(tmp_path):
    (tmp_path / "chats.jsonl").touch()
    args = [sys.executable, "-X", "importtime", "-m", "gradloom", "train", "--data", tmp_path / "chat.jsonl"]
    done = subprocess.run(args, capture_output=True, text=True)
    assert done.returncode == 2 and f"Did you mean {tmp_path / 'chats.jsonl'}?" in done.stderr
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}


def test_errors_keep_flags_and_paths_as_they_are(capsys):
    assert main(["train", "--fp8-include", "x"]) == main(["train", "--data", "runs/llama-fp8"]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith(": --fp8-include has no effect without --fp8.") and " runs/llama-fp8 does not" in second


def test_a_path_cannot_steer_the_terminal(files, tmp_path, capsys):
    model = shutil.copytree(files / "model", tmp_path / "m\x1b[2J")
    run = Path(__file__).parents[1] / "released/0.2.0/run"
    assert main(["export", str(run), str(tmp_path / "e\x1b[2J")]) == 0
    assert main(["plan", "--model", str(model), "--gpus", "1"]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and r"e\x1b[2J" in shown and r"m\x1b[2J" in shown


def test_the_manual_names_every_flag():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    names = [field.name for field in fields(TrainConfig)]
    assert [name for name in names if flag(name) not in manual and flag(f"no_{name}") not in manual] == []


def test_a_mistyped_model_is_reported_before_torch_is_imported(tmp_path):
    commands = [[name, "--model", "./missing", "--data", __file__] for name in ("train", "eval", "verify")]
    commands += [["plan", "--gpus", "8", "--model", "./missing"], ["inspect", "./missing"]]
    code = f"import sys; from gradloom.cli.main import main; print([*map(main, {commands})], 'torch' in sys.modules)"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout.strip() == "[2, 2, 2, 2, 2] False"
    assert ran.stderr.count("The model ./missing does not exist") == len(commands), ran.stderr

"""`gradloom train` and `verify` with `--fp8`."""

import pytest
import torch

from benchmarks.learning import fp8_loss
from benchmarks.options import Options
from gradloom.cli.flags import parse_config
from gradloom.cli.main import main
from gradloom.train.config import TrainConfig
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from gradloom.train.settings import dump_settings
from tests.train.support import assert_same_run, column, log, records, refused, weights

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, ")
FP8 = {"fp8": "rowwise", "fp8_include": ("*_proj",)}


@pytest.mark.thorough
def test_a_resume_gives_the_same_bits_and_logging_changes_none(settings):
    same = FP8 | {"schedule": "constant", "nproc": 2, "zero": 3, "dtype": "bf16", "sample_tokens": 3}
    whole, parted = settings("whole", **same), settings("parted", **same, fp8_log_interval=2)
    for config in (whole, settings("parted", **same, steps=2), parted):
        train(config)
    assert_same_run(parted, whole)
    assert "14 linear layers, with 51% of the parameters, run in FP8" in log(whole) and "only for checking" in log(
        whole
    )
    *_, third, fourth = ({k: v for k, v in record.items() if k.startswith("fp8/")} for record in records(parted))
    assert not third and len(fourth) == 14 * 3 * 2 and all(0 <= share < 0.01 for share in fourth.values())
    assert fourth["fp8/model.layers.1.mlp.up_proj/gradient/saturated"] == 0


def test_fp8_goes_on_and_off_at_a_resume(settings):
    plain = settings("plain", schedule="constant", steps=6)
    train(plain)
    for steps, more in ((2, {}), (4, FP8 | {"fp8": "tensorwise"}), (6, {})):
        train(mixed := settings("mixed", schedule="constant", steps=steps, **more))
    ours, theirs = column(mixed, "loss"), column(plain, "loss")
    assert ours[:2] == theirs[:2] and ours[2] != theirs[2] and ours == pytest.approx(theirs, rel=0.01)
    assert "--fp8 was none and is now tensorwise" in log(mixed)
    assert {name: x.dtype for name, x in weights(mixed).items()} == dict.fromkeys(weights(plain), torch.float32)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("steps: 1", ["--fp8"], "rowwise"),
        ("steps: 1", ["--fp8", "tensorwise"], "tensorwise"),
        ("fp8: true", [], "rowwise"),
        ("fp8: tensorwise", ["--no-fp8"], "none"),
        ("fp8: false", ["--fp8", "--zero", "3"], "rowwise"),
    ],
)
def test_the_ways_to_ask(tmp_path, text, flags, expected):
    (file := tmp_path / "run.yaml").write_text(text)
    assert parse_config(TrainConfig, ["--config", str(file), *flags], prog="train").fp8 == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fp8": "rowwise"}, "--fp8 found no linear layer .* name them in --fp8-include"),
        ({"fp8": "rowwise", "fp8_include": ("nothing",)}, "--fp8-include names 'nothing'"),
        ({"fp8_log_interval": 5}, "--fp8-log-interval has no effect without --fp8"),
        (FP8 | {"fuse_wgrad": False}, "--fp8 needs --fuse-wgrad: leave out --no-fuse-wgrad"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_bad_flags_are_refused_before_any_rank_starts(settings, changes, message):
    with refused(message):
        prepare_job(settings(**changes))


@pytest.mark.thorough
def test_verify_takes_the_flags_of_a_lora_run(settings, tmp_path, capfd):
    lora = {"fp8_include": ("*.base_layer",), "lora_rank": 2, "nproc": 2, "zero": 3}
    (file := tmp_path / "run.yaml").write_text(dump_settings(settings(**FP8 | lora)))
    assert main(["verify", "--config", str(file)]) == 0
    assert "Distance from bf16" in capfd.readouterr().out


@pytest.mark.exhaustive  # It takes 90 minutes on a CPU without bf16 instructions.
def test_300_steps_on_real_text_end_within_a_percent_of_bf16():
    rows = fp8_loss(Options(only=("bf16", "rowwise", "tensorwise"))).rows
    for recipe in ("rowwise", "tensorwise"):
        assert rows[recipe] != rows["bf16"] and rows[recipe] == pytest.approx(rows["bf16"], rel=0.01)

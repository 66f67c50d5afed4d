"""`gradloom train` under `--pp`."""

import pytest
import torch

from gradloom.data import byte_tokenizer
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from tests.tiny import tiny
from tests.train.support import column, log, refused, weights


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    tiny(vocab_size=260, num_hidden_layers=5, initializer_range=0.1, tie_word_embeddings=True).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.thorough
def test_a_resume_under_pp_gives_the_model_of_one_rank(settings, model, files, tmp_path):
    same = {"model": model, "schedule": "constant", "eval_data": (str(files / "held_out.jsonl"),), "adam_eps": 1e-3}
    staged = settings("staged", **same, nproc=2, pp=2, pp_schedule="zbv", profile=True, sample_tokens=4)
    whole = settings("whole", **same)
    for config in (whole, settings("staged", **same, steps=2), staged):
        train(config)
    for key in ("loss", "grad_norm"):
        assert column(staged, key) == pytest.approx(column(whole, key), rel=1e-4), key
    torch.testing.assert_close(weights(staged), weights(whole), rtol=1e-3, atol=1e-6)
    assert "Pipeline: zbv, blocks " in log(staged) and "The stages idled" in log(staged)
    assert "No text sample" not in log(staged)
    assert (tmp_path / "staged" / "profile" / "pipeline.png").read_bytes().startswith(b"\x89PNG")


def test_there_are_enough_micro_batches_by_default(settings, model):
    config = prepare_job(settings(model=model, nproc=2, pp=2, global_batch_size=32, micro_batch_size=None)).config
    assert config.micro_batch_size == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pp_schedule": "zbv"}, "--pp-schedule has no effect without --pp"),
        ({"pp": 2, "nproc": 2, "pp_cuts": (5,)}, "--pp-cuts must give"),
        ({"pp": 3, "nproc": 3, "pp_schedule": "zbv"}, "--pp 3 with --pp-schedule zbv needs 6"),
        ({"pp": 2, "nproc": 2, "pp_shared": ("nothing",)}, "--pp-shared names 'nothing'"),
        ({"pp": 2, "nproc": 3}, "--pp 2 needs a multiple of 2"),
    ],
)
@pytest.mark.tiers(quick=1)
def test_refused_before_any_rank_starts(settings, model, changes, message):
    with refused(message):
        prepare_job(settings(model=model, **changes))

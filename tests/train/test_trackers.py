"""Weights & Biases and MLflow, offline, and the time left."""

import json
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from gradloom import UsageError
from gradloom.train import trackers
from gradloom.train.report import Pace
from gradloom.train.run import train
from tests.train.support import column, log


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return pytest.importorskip("mlflow")


@pytest.mark.thorough
def test_mlflow_has_every_step_in_one_run_across_a_resume(settings, mlflow):
    config = settings(report_to=("mlflow",), eval_fraction=0.2)
    assert train(replace(config, steps=2)) == train(config) == 0
    client = mlflow.MlflowClient()
    (run,) = client.search_runs(["0"])
    history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss"))
    assert history == list(zip(range(1, 5), column(config, "loss"), strict=True))
    assert 0 in [metric.step for metric in client.get_metric_history(run.info.run_id, "eval_loss")]
    assert run.data.params["seq_len"] == "16" and run.info.status == "FINISHED"


@pytest.mark.thorough
def test_mlflow_gets_the_steps_in_order_from_one_thread_and_a_failure_ends_its_run(settings, mlflow, monkeypatch):
    sent = []

    def log_metrics(values, step, **options):
        sent.append((step, threading.get_ident(), options["synchronous"]))
        if step == 4:
            raise ConnectionError("the server has gone")

    monkeypatch.setattr(mlflow, "log_metrics", log_metrics)
    config = settings(report_to=("mlflow",))
    assert train(config) == 0
    sender = sent[0][1]
    assert sent == [(step, sender, True) for step in range(1, 5)] and sender != threading.get_ident()
    assert "goes on without mlflow: the server has gone" in log(config) and mlflow.active_run() is None


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_CONSOLE", raising=False)
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def test_wandb_captures_no_console_output(settings, wandb, monkeypatch):
    consoles, real = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, data: (real(run, data), consoles.append(run.settings.console)))
    assert train(settings(report_to=("wandb",), steps=1)) == 0
    assert consoles == ["off"]


def test_wandb_has_every_step_under_one_id_across_a_resume(settings, wandb, monkeypatch):
    logged, real = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, data: (real(run, data), logged.append((run.id, data))))
    config = settings(report_to=("wandb",))
    assert train(replace(config, steps=2)) == train(config) == 0
    run_id = json.loads(Path(config.out, "trackers.json").read_text())["run_ids"]["wandb"]
    assert [(id_, data["step"], data["loss"]) for id_, data in logged] == [
        (run_id, step, loss) for step, loss in enumerate(column(config, "loss"), 1)
    ]
    assert list(Path(config.out).glob(f"wandb/offline-run-*/run-{run_id}.wandb")) and "without" not in log(config)


class Flaky:
    run_id = None

    def __init__(self, config, folder, done, run_id):
        if config.seed:
            raise ConnectionError("no such server")

    def log(self, step, values):
        if step == 2:
            raise ConnectionError("the server has gone")


def test_a_tracker_that_fails_stops_only_a_run_that_has_not_begun(settings, monkeypatch):
    monkeypatch.setitem(trackers._KINDS, "tensorboard", Flaky)
    config = settings(report_to=("tensorboard",))
    assert train(config) == 0
    assert log(config).count("goes on without tensorboard: the server has gone") == 1 and " left\n" in log(config)
    with pytest.raises(UsageError, match="no such server"):
        train(settings("other", report_to=("tensorboard",), seed=1))


def test_the_time_left_leaves_out_the_first_step_and_includes_pauses():
    pace = Pace()
    pace.note(11, 500.0)
    assert pace.seconds_until(20) is None
    for step, now in ((12, 501.0), (13, 502.0), (14, 509.0)):
        pace.note(step, now)
    assert pace.seconds_until(20) == 18

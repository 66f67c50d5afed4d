"""Sending a run's metrics to Weights & Biases, MLflow or TensorBoard. A tracker that fails never stops the run."""

import importlib.util
import json
import math
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, Protocol

from gradloom.core.errors import UsageError, first_line
from gradloom.train.config import TrainConfig
from gradloom.train.folder import RunFolder


class Tracker(Protocol):
    run_id: str | None
    """By which a resumed run finds its earlier steps."""

    def log(self, step: int, values: dict[str, float]) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    run_id: str | None = None

    def __init__(self, config: TrainConfig, folder: RunFolder, done: int, run_id: str | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=done + 1, flush_secs=10)

    def log(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: TrainConfig, folder: RunFolder, done: int, run_id: str | None) -> None:
        import wandb

        defaults = {"project": "gradloom", "name": folder.path.name, "dir": str(folder.path)}
        places: dict[str, Any] = {key: os.environ.get(f"WANDB_{key.upper()}", value) for key, value in defaults.items()}
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            config=asdict(config),
            # What a run prints can quote its data.
            settings=wandb.Settings(console=os.environ.get("WANDB_CONSOLE", "off")),
            **places,
        )
        # Its own step can't go back, as a run does that resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")
        self.run_id: str | None = self._run.id

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def close(self) -> None:
        self._run.finish()


class _Mlflow:
    """Sends from one thread of its own. MLflow's asynchronous logging uses several, and they race in its file store."""

    def __init__(self, config: TrainConfig, folder: RunFolder, done: int, run_id: str | None) -> None:
        import mlflow

        self._mlflow = mlflow
        self._sender = ThreadPoolExecutor(max_workers=1)
        self._pending = deque[Future[None]]()
        self.run_id = mlflow.start_run(run_id, run_name=None if run_id else folder.path.name).info.run_id
        if run_id is None:  # Its parameters can't change.
            mlflow.log_params({key: value for key, value in asdict(config).items() if value not in (None, ())})

    def log(self, step: int, values: dict[str, float]) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()  # Raises what an earlier step's sending raised.
        options = {"synchronous": True, "run_id": self.run_id, "timestamp": int(time.time() * 1e3)}
        self._pending.append(self._sender.submit(self._mlflow.log_metrics, values, step, **options))

    def close(self) -> None:
        try:
            for sending in self._pending:
                sending.result()
        finally:
            self._sender.shutdown(cancel_futures=True)
            self._mlflow.end_run()


_KINDS: dict[str, Callable[[TrainConfig, RunFolder, int, str | None], Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _Wandb,
    "mlflow": _Mlflow,
}


def _names(config: TrainConfig) -> list[str]:
    return list(dict.fromkeys(config.report_to))


def check_installed(config: TrainConfig) -> None:
    for name in _names(config):
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"Logging to {name} needs its package: pip install {name}.")


class Trackers:
    """`done` is the step that the run goes on from."""

    def __init__(self, config: TrainConfig, folder: RunFolder, done: int, say: Callable[[str], None]) -> None:
        self._say = say
        self._open = dict[str, Tracker]()
        ids: dict[str, str] = {}
        with suppress(OSError, ValueError, KeyError):
            ids = json.loads(folder.trackers.read_bytes())["run_ids"] if done else {}
        for name in _names(config):
            try:
                self._open[name] = _KINDS[name](config, folder, done, ids.get(name))
            except Exception as error:
                # Before the first step nothing is lost, and the user would want to know.
                if not done:
                    raise UsageError(f"Can't log to {name}: {first_line(error)}. Mend that, or leave it out.") from None
                say(f"The run goes on without {name}: {first_line(error)}.")
        if ids := ids | {name: tracker.run_id for name, tracker in self._open.items() if tracker.run_id}:
            with suppress(OSError):
                folder.trackers.write_text(json.dumps({"version": 1, "run_ids": ids}))

    def log(self, record: dict[str, Any]) -> None:
        numbers = {k: float(v) for k, v in record.items() if isinstance(v, int | float) and math.isfinite(v)}
        initial = {
            key.removeprefix("initial_"): numbers.pop(key) for key in list(numbers) if key.startswith("initial_")
        }
        del numbers["step"]
        for name, tracker in list(self._open.items()):
            for step, values in ((0, initial), (record["step"], numbers)):
                if values and name in self._open:
                    self._attempt(name, partial(tracker.log, step, values))

    def close(self) -> None:
        for name, tracker in list(self._open.items()):
            self._attempt(name, tracker.close)

    def _attempt(self, name: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            with suppress(Exception):  # A run that stays open would keep this process from starting another.
                self._open.pop(name).close()
            self._say(f"The run goes on without {name}: {first_line(error)}.")

"""A Trainer's checkpoint: the usual folder, whose optimizer state is an engine's checkpoint in a subfolder.

Where the stock Trainer would call `save_pretrained`, the engine exports the same files, one tensor at a time. A class
with saving or loading of its own runs that instead, on a model that holds its full weights meanwhile.
"""

import json
import pickletools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from gradloom.checkpoint.reader import read_extra
from gradloom.comm.all_ranks import AllRanks
from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.files import sync
from gradloom.core.overrides import replaced
from gradloom.engine.engine import Engine
from gradloom.hf.adapters.merging import has_adapters
from gradloom.hf.lazy import have_equal_values, open_weights
from gradloom.model.layers import is_pretrained

SUBFOLDER = "gradloom"
_VERSION = 1


class TrainerStorage(Trainer):
    """The Trainer's saving and loading, done through the engine. Every rank calls each of these methods."""

    engine: Engine
    _stored_dtype: torch.dtype
    """The main dtype of the model as it was given."""
    _given_dtypes: dict[str, torch.dtype]
    """Each parameter's dtype at that time."""
    _in_own_loader = False

    def _overrides(self, name: str) -> bool:
        """Returns whether the user's classes define the method `name`."""
        ahead = type(self).__mro__[: type(self).__mro__.index(TrainerStorage)]
        return any(name in vars(cls) for cls in ahead if not cls.__module__.startswith("gradloom."))

    def _saves_itself(self) -> bool:
        """Returns whether the trainer or the model has saving of its own, for which an export can't stand in."""
        save = getattr(type(self.model), "save_pretrained", None)
        return self._overrides("_save") or not (save is None or save.__module__.startswith(("transformers.", "peft.")))

    def _full_weights(self, *, rank0_only: bool) -> dict[str, Tensor]:
        """Returns the full parameters on the CPU, as the stock Trainer would have them."""
        named = self.engine.iter_state_dict(rank0_only=rank0_only)
        return {name: value.to(self._given_dtypes[name]) for name, value in named if name in self._given_dtypes}

    def _export_options(self) -> dict[str, Any]:
        return {"lora": "adapter"} if has_adapters(self.model) else {"dtype": self._stored_dtype}

    def _ranks(self, task: str) -> AllRanks:
        return AllRanks(group=self.engine.mesh.host, task=task)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.model is not self.engine.model:  # As after `trainer.model = trainer.model.merge_and_unload()`.
            return super().save_model(output_dir, _internal_call)
        folder = Path(output_dir or self.args.output_dir)
        ranks = self._ranks(f"Saving {folder}")
        if self._saves_itself():
            weights = self._full_weights(rank0_only=True)

            def save() -> None:
                with plain_weights(self.model, weights, "_save"):
                    self._save(str(folder))

            ranks.first("the trainer's own saving", save)
        else:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            self.engine.export(folder, tokenizer=tokenizer, overwrite=True, **self._export_options())
            ranks.first("the arguments", lambda: torch.save(self.args, folder / TRAINING_ARGS_NAME))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        if self.args.save_only_model and self.args.load_best_model_at_end:
            self._save_engine(folder, None)
        super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir)
        self._save_engine(folder, self.optimizer)
        state = self.lr_scheduler.state_dict()
        self._ranks(f"Saving {folder}").first("the schedule", lambda: torch.save(state, folder / SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """This is the last file of each rank. Next, rank 0 marks the checkpoint finished and deletes older ones."""
        save = super()._save_rng_state
        folder = Path(output_dir)

        def save_durably() -> None:
            save(output_dir)
            for file in (*folder.glob(f"rng_state_{self.args.process_index}.pth"), folder):
                sync(file)

        self._ranks(f"Saving {folder}").each("the random state", save_durably)

    def _save_engine(self, folder: Path, optimizer: torch.optim.Optimizer | None) -> None:
        extra = {"trainer_format": _VERSION, "samples_per_step": self.get_total_train_batch_size(self.args)}
        self.engine.save(folder / SUBFOLDER, optimizer, extra)

    def _newest_checkpoint(self) -> str:
        """Returns the newest finished checkpoint. The Trainer's own search would take one that is half written."""

        def search() -> str:
            folders = Path(self.args.output_dir).glob("checkpoint-*")
            steps = {int(match[1]): path for path in folders if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}
            for step in sorted(steps, reverse=True):
                try:
                    json.loads((steps[step] / TRAINER_STATE_NAME).read_bytes())  # It is written last.
                    return str(steps[step])
                except (OSError, ValueError):
                    warnings.warn(f"{steps[step]} was never finished, so it is passed over.", stacklevel=1)
            raise UsageError(f"There is no finished checkpoint to resume from in {self.args.output_dir}.")

        return self._ranks("Resuming").first("the search for a checkpoint", search)

    def _check_resumable(self, folder: Path) -> None:
        has_optimizer = (folder / OPTIMIZER_NAME).is_file() if _is_stock(folder) else True
        if not (has_optimizer and (folder / SCHEDULER_NAME).is_file()):
            raise UsageError(
                f"{folder} has no optimizer's state, as after save_only_model=True. To start a new run from its "
                "weights, load it with from_pretrained."
            )
        then = _stock_samples_per_step(folder) if _is_stock(folder) else _samples_per_step(folder)
        now = self.get_total_train_batch_size(self.args)
        if then is not None and then != now and not self.args.ignore_data_skip:
            per_micro_batch = now // self.args.gradient_accumulation_steps
            if then % per_micro_batch == 0:
                remedy = f"Set gradient_accumulation_steps={then // per_micro_batch}"
            else:
                remedy = f"Choose per_device_train_batch_size and gradient_accumulation_steps that make {then}"
            raise UsageError(
                f"A step of {folder} had {then} samples, and now has {now}. The Trainer finds its place in the data by "
                f"counting steps, so it would repeat or skip samples. {remedy}, or pass ignore_data_skip=True to "
                "start the epoch again."
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The engine loads the weights of its own checkpoint later, with the optimizer's state."""
        if _is_stock(resume_from_checkpoint):
            self.accelerator.prepare_model(self.model)  # With model_init, the model has no engine yet.
            if not self._load_converted(resume_from_checkpoint):
                super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_converted(self, checkpoint: str) -> bool:
        """Loads files that have other names than the model has in memory, as an MoE's do. The Trainer's own loading
        would pass over those tensors. Returns whether they have."""
        model: Any = self.model
        if not is_pretrained(model) or has_adapters(model):
            return False
        own_names = {name for entry in self.engine.entries for name in entry.spec.names}
        own_names.update(name for name, _ in model.named_buffers(remove_duplicate=False))
        if open_weights(checkpoint).keys() <= own_names:
            return False
        model.load_state_dict(type(model).from_pretrained(checkpoint, dtype=self._stored_dtype).state_dict())
        return True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        schedule = torch.load(Path(checkpoint) / SCHEDULER_NAME, weights_only=True)
        if _is_stock(checkpoint):
            state = torch.load(Path(checkpoint) / OPTIMIZER_NAME, map_location="cpu", weights_only=True, mmap=True)
            self.optimizer.load_state_dict(state)
        else:
            self.engine.load(Path(checkpoint) / SUBFOLDER, self.optimizer)
        self.lr_scheduler.load_state_dict(schedule)

    def _load_best_model(self) -> None:
        if self._in_own_loader:
            return
        best = self.state.best_model_checkpoint = self.engine.broadcast_object(self.state.best_model_checkpoint)
        if not _is_stock(best):
            self.engine.load(Path(best) / SUBFOLDER)
        elif not self._load_converted(best):
            super()._load_best_model()

    def _run_own_loader(self, name: str, load: Callable[[], None], folder: Any) -> None:
        """Runs a subclass's own loading method on `folder`. From its own checkpoint, the engine loads the weights."""
        if self._in_own_loader:  # One such method has called the other.
            load()
            return
        is_best = name == "_load_best_model"
        if is_best:
            folder = self.engine.broadcast_object(self.state.best_model_checkpoint)
        if is_best and not _is_stock(folder):
            TrainerStorage._load_best_model(self)
        self.accelerator.prepare_model(self.model)  # With model_init, the model has no engine yet.
        weights = self._full_weights(rank0_only=False)
        loaded = {key: value.clone() for key, value in weights.items()} if is_best else weights
        self._in_own_loader = True
        try:
            with plain_weights(self.model, loaded, name):
                load()
        finally:
            self._in_own_loader = False
        if _is_stock(folder):
            self.model.load_state_dict(loaded, strict=False)
        elif is_best and (key := next((k for k in weights if not have_equal_values(weights[k], loaded[k])), None)):
            raise UsageError(
                f"The trainer's own {name} gives {key} other values than it had at the best checkpoint, and the engine "
                "can't take those. Set load_best_model_at_end=False, and load that checkpoint after training."
            )


def _is_stock(checkpoint: str | Path) -> bool:
    """Returns whether the checkpoint is of a Trainer that had no engine."""
    return not (Path(checkpoint) / SUBFOLDER).is_dir()


def _samples_per_step(checkpoint: Path) -> int:
    extra = read_extra(checkpoint / SUBFOLDER)
    if (version := extra.get("trainer_format")) != _VERSION:
        raise UsageError(
            f"{checkpoint} has trainer format {version}, and this gradloom reads {_VERSION}. Upgrade gradloom."
        )
    return extra["samples_per_step"]


def _stock_samples_per_step(checkpoint: Path) -> int | None:
    """Returns None if the files don't say. The arguments are a pickle, which is only scanned, so no code in it runs."""
    try:
        per_process = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())["train_batch_size"]
        with zipfile.ZipFile(checkpoint / TRAINING_ARGS_NAME) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        values = [
            value for op, value, _ in pickletools.genops(pickled) if "PUT" not in op.name and op.name != "MEMOIZE"
        ]
        accumulation = values[values.index("gradient_accumulation_steps") + 1]
    except (OSError, KeyError, ValueError, StopIteration, zipfile.BadZipFile):
        return None
    processes = len(list(checkpoint.glob("rng_state_*.pth"))) or len(list(checkpoint.glob("rng_state.pth")))
    if not (processes and isinstance(per_process, int) and isinstance(accumulation, int)):
        return None
    return per_process * accumulation * processes


@contextmanager
def plain_weights(model: nn.Module, values: Mapping[str, Tensor], method: str) -> Iterator[None]:
    """Inside, the model's parameters are ordinary CPU ones that share the memory of `values`. Not collective.

    The modules are still the engine's, so they can't be called meanwhile. `method` is the caller, for that error.
    """

    def refuse(*_: Any) -> NoReturn:
        raise GradloomError(
            f"The model can't run inside the trainer's {method}, where it holds CPU copies of its weights. "
            "Run it in a callback, on every rank."
        )

    plain = {id(param): nn.Parameter(values[name], param.requires_grad) for name, param in model.named_parameters()}
    with ExitStack() as stack:
        for module in list(model.modules()):
            parameters = torch_compat.tensor_tables(module)[0]
            for name, param in list(parameters.items()):
                if param is not None:
                    stack.enter_context(replaced(parameters, name, plain[id(param)]))
            stack.enter_context(module.register_forward_pre_hook(refuse, prepend=True))
        yield

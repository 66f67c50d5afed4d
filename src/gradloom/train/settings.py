"""A config as a YAML file: the same names as the flags, checked against the same types."""

import difflib
from collections.abc import Collection
from dataclasses import asdict, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from gradloom.core.errors import UsageError

_LARGEST_FILE = 1 << 20
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "one piece of text"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# The names that transformers, TRL and Megatron give to settings of ours, where the spelling alone doesn't tell.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "recompute": "gradient_checkpointing activation_checkpointing recompute_activations",
    "model": "model_name_or_path model_name",
    "data": "dataset dataset_name data_path train_file",
    "out": "output_dir output save",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps train_iters",
    "seq_len": "max_length max_seq_length cutoff_len block_size",
    "global_batch_size": "batch_size gradient_accumulation_steps",
    "micro_batch_size": "per_device_train_batch_size",
    "schedule": "lr_scheduler_type lr_decay_style",
    "clip_grad": "max_grad_norm",
    "dtype": "bf16 fp16 torch_dtype mixed_precision",
    "lora_rank": "lora_r lora use_peft",
    "lora_targets": "target_modules lora_target_modules",
    "quantize": "load_in_4bit qlora quantization",
    "save_interval": "save_steps",
    "eval_interval": "eval_steps",
    "log_interval": "logging_steps",
    "keep_checkpoints": "save_total_limit",
    "report_to": "tensorboard wandb mlflow",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}


def closest_setting(name: str, known: Collection[str]) -> str | None:
    """Which of the `known` settings a user may have meant by `name`."""
    meanings = {other: ours for ours, others in _OTHER_NAMES.items() if ours in known for other in others.split()}
    meanings |= {ours: ours for ours in known}
    close = difflib.get_close_matches(name.lower(), meanings, n=1)
    return meanings[close[0]] if close else None


def dump_settings(config: Any) -> str:
    values = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(config).items()}
    order = [name for base in type(config).__mro__ for name in vars(base).get("__annotations__", {})] or list(values)
    return yaml.safe_dump({key: values[key] for key in order}, sort_keys=False, allow_unicode=True)


def read_settings(path: str, cls: Any) -> dict[str, Any]:
    """The values that the file gives to fields of `cls`.

    Each is read from its text by the field's type. YAML's own guesses would make `3e-4` a string and `010` eight.
    """
    root = _compose(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold lines of `name: value`, such as `seq_len: 1024`.")
    hints = get_type_hints(cls)
    types = {field.name: hints[field.name] for field in fields(cls)}
    if "report_to" in types:
        types["tensorboard"] = bool  # The config.yaml of stored runs has this key.
    settings: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        written = key.value if isinstance(key, yaml.ScalarNode) else "?"
        name = written.lstrip("-").replace("-", "_")
        if name not in types:
            close = closest_setting(name, [field.name for field in fields(cls)])
            hint = f"Did you mean {close!r}?" if close else "Keys are the flags' names, not nested; see --help."
            raise UsageError(f"{where}: there is no setting {written!r}. {hint}")
        if name in settings:
            raise UsageError(f"{where}: {name} is set twice. Keep one.")
        settings[name] = _value(node, types[name], f"{where}: {name}")
    if settings.pop("tensorboard", False):
        settings["report_to"] = (*settings.get("report_to", ()), "tensorboard")
    return settings


def _compose(path: str) -> yaml.Node | None:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Can't read the config file {path}: {error.strerror}.") from None
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{path} is over 1 MiB, too large for a config file. Was it meant for --data?")
    try:
        return yaml.compose(content, Loader=yaml.SafeLoader)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply. A config file holds lines of `name: value`.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise UsageError(f"{where} is not valid YAML: {problem}.") from None


def _value(node: yaml.Node, kind: Any, what: str) -> Any:
    null = node.tag.endswith(":null")
    if get_origin(kind) in (Union, UnionType):
        inner = next(arg for arg in get_args(kind) if arg is not NoneType)
        return None if null else _value(node, inner, what)
    if get_origin(kind) is tuple:
        items = node.value if isinstance(node, yaml.SequenceNode) else [] if null else [node]
        return tuple(_value(item, get_args(kind)[0], f"{what} (each item)") for item in items)
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    wanted = "one of " + ", ".join(map(str, choices)) if choices else _WANTED[kind]
    if null or not isinstance(node, yaml.ScalarNode):
        content = "nothing" if null else "a list" if isinstance(node, yaml.SequenceNode) else "nested keys"
        raise UsageError(f"{what} must be {wanted}, but the file has {content}.")
    try:
        return _scalar(node.value, kind, choices)
    except (KeyError, ValueError):
        raise UsageError(f"{what} must be {wanted}, not {node.value[:80]!r}.") from None


def _scalar(text: str, kind: Any, choices: tuple[Any, ...]) -> Any:
    if choices[:1] == ("none",) and text.lower() in _TRUTH:
        return choices[_TRUTH[text.lower()]]
    if choices:
        return {str(choice): choice for choice in choices}[text]
    return _TRUTH[text.lower()] if kind is bool else kind(text)

"""`gradloom export CHECKPOINT OUT`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from gradloom.core.errors import printable

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Turn a checkpoint into a folder that from_pretrained loads. Needs no GPU, and memory for one tensor."""

    checkpoint: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="CHECKPOINT")]
    """A checkpoint, or a run's folder for its newest one."""
    out: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="OUT")]
    """The folder to write. An earlier export there is replaced."""
    dtype: Literal["stored", "fp32", "bf16", "fp16"] = "stored"
    """The weights' type. By default each tensor has the type that the source model stored it in."""
    max_shard_size: str = "5GB"
    """The largest weights file."""
    lora: Literal["merged", "adapter"] = "merged"
    """For a LoRA run: add the adapters into the weights, or write them alone for peft."""
    tokenizer: str | None = None
    """A hub name, a folder or `bytes`. By default, the tokenizer in the checkpoint."""
    model: str | None = None
    """The folder or hub name of the model that training started from, if it has moved. A LoRA run's checkpoints leave
    their frozen weights there."""
    exclude: tuple[str, ...] = ()
    """Patterns of tensor names to leave out, such as 'mtp.*'."""
    overwrite: bool = False
    """Replace the model in a folder that is not an earlier export."""


def main(argv: list[str]) -> int:
    markers = (tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff)
    config = tyro.cli(ExportConfig, args=argv, prog="gradloom export", config=markers)

    import torch

    from gradloom.checkpoint.folders import newest_checkpoint
    from gradloom.hf.export.export import export_checkpoint
    from gradloom.hf.export.saved import check_export_is_not_newer
    from gradloom.hf.loading import find_model

    checkpoint = newest_checkpoint(config.checkpoint) or config.checkpoint
    source = None if config.model is None else find_model(config.model).companion_folder
    check_export_is_not_newer(Path(config.checkpoint), source)
    sizes = export_checkpoint(
        checkpoint,
        config.out,
        model=config.model,
        tokenizer=_tokenizer(config.tokenizer),
        dtype=getattr(torch, _DTYPES[config.dtype]) if config.dtype in _DTYPES else None,
        max_shard_size=config.max_shard_size,
        lora=config.lora,
        exclude=config.exclude,
        overwrite=config.overwrite,
    )
    megabytes = sum(sizes.values()) / 1e6
    print(printable(f"Exported {checkpoint} to {config.out}: {len(sizes)} files, {megabytes:,.1f} MB."))
    if "config.json" in sizes and "tokenizer_config.json" not in sizes:
        print("The checkpoint holds no tokenizer. Add one with --tokenizer.")
    return 0


def _tokenizer(name: str | None) -> Any:
    if name is None:
        return None
    from gradloom.data import byte_tokenizer
    from gradloom.hf.loading import load_tokenizer

    return byte_tokenizer() if name == "bytes" else load_tokenizer(name)

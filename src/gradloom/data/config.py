"""What to train on. Imports nothing heavy, so the command line can use it."""

import codecs
from dataclasses import dataclass
from datetime import date
from typing import Literal

from gradloom.core.errors import Option, OptionError


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The training and held-out data, and how to read it."""

    data: tuple[str, ...] = ()
    """Files, folders or globs: text, JSON Lines, JSON, CSV, TSV, Parquet, Arrow, any of the text formats in gzip or
    zstd, or Megatron .bin/.idx. Also a save_to_disk folder, or hf:OWNER/NAME for a data set on the Hub. PATH@SPLIT
    takes one split, and PATH:WEIGHT blends by weight. Default: the text of Python's own help."""
    loss: Literal["lm", "dpo"] = "lm"
    """lm learns the next token. dpo reads pairs of a chosen and a rejected answer, and learns to prefer the first."""
    text_field: str | None = None
    """The field or column to train on; a.b for a nested one. Default: messages, prompt and completion, or text."""
    eval_data: tuple[str, ...] = ()
    """Held-out data, named as for data."""
    eval_fraction: float = 0.0
    """Hold out this share of the training data instead of naming eval_data."""
    pack: bool = True
    """Put several conversations in one sample. They never attend to each other."""
    chat_template: str | None = None
    """A Jinja file that replaces the tokenizer's chat template, and is saved with the model."""
    template_date: str = "2025-01-01"
    """The day shown by a chat template that prints today's date. It is fixed, so that a run can be resumed."""
    image_dir: str | None = None
    """The folder at which the paths of images start. Default: that of the data file."""
    image_settings: tuple[str, ...] = ()
    """Changes to the model's image processor, each as NAME=JSON, such as do_image_splitting=false or
    'size={"longest_edge":1024}'. They are saved with the model."""
    data_encoding: str | None = None
    """The encoding of files that have no byte-order mark, such as cp1252. Default: UTF-8."""
    skip_bad_records: bool = False
    """Count and skip the records that can't be read, instead of stopping at the first."""
    cache_dir: str | None = None
    """Where tokenised data is kept. Default: ~/.cache/gradloom."""

    def __post_init__(self) -> None:
        for name in ("data", "eval_data"):
            value = getattr(self, name)
            many = isinstance(value, list | tuple)
            object.__setattr__(self, name, tuple(str(item) for item in (value if many else [value])))
        if self.loss == "dpo" and self.text_field is not None:
            raise OptionError(Option("loss", "dpo"), " finds its own fields. Remove ", Option("text_field"), ".")
        if not 0 <= self.eval_fraction < 1:
            raise OptionError(
                Option("eval_fraction"), f" must be at least 0 and below 1, such as 0.05, not {self.eval_fraction}."
            )
        if self.eval_fraction and self.eval_data:
            raise OptionError(
                Option("eval_data"),
                " and ",
                Option("eval_fraction"),
                " both choose the held-out data. Give one of them.",
            )
        try:
            object.__setattr__(self, "template_date", date.fromisoformat(str(self.template_date)).isoformat())
        except ValueError:
            raise OptionError(
                Option("template_date"), f" must be a day such as 2025-01-31, not {self.template_date!r}."
            ) from None
        if self.data_encoding is not None:
            try:
                b"a".decode(codecs.lookup(self.data_encoding).name, "ignore")
            except (LookupError, ValueError):
                raise OptionError(
                    Option("data_encoding"),
                    f" {self.data_encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16-le.",
                ) from None

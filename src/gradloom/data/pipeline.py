"""Check and tokenise the data, and make a `Dataset` of it."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.core.errors import UsageError, abridged, counted
from gradloom.data import fingerprint
from gradloom.data.build import describe_place, image_folder
from gradloom.data.cache import digest_of
from gradloom.data.config import DataConfig
from gradloom.data.dataset import Dataset
from gradloom.data.image_batches import ImageNotes
from gradloom.data.processor import Processor
from gradloom.data.report import REMARKS, describe_losses, describe_source
from gradloom.data.samples import (
    PackedChats,
    SampleChain,
    TextWindows,
    conversation_lengths,
    held_out_count,
    plan_packs,
)
from gradloom.data.shards import Progress, TokenFiles, TokenStore
from gradloom.data.sources import DataSource, find_sources, reading_data, separate_splits

_COUNTS = ("documents", "conversations", "tokens", "truncated", "dropped", "unanswered", "empty", "bad")
_NAMED_FILES = 100  # A fingerprint names the files of a shard up to this many; it goes into every checkpoint.
_LENGTH_MULTIPLE = 128
_MOST_FOR_SHARING = 4096
"""Samples grow no further for the sake of shared prefixes. A default micro-batch has this many tokens anyway."""


@dataclass(frozen=True)
class _Loaded:
    shards: list[TokenFiles]
    samples: SampleChain
    held_out: SampleChain
    stats: dict[str, Any]


def prepare(
    config: DataConfig,
    tokenizer: Any,
    *,
    seq_len: int,
    max_seq_len: int | None = None,
    vocab_size: int | None = None,
    seed: int = 0,
    min_samples: int = 1,
    progress: bool = True,
    timeout: float = 600.0,
    version: int = fingerprint.VERSION,
    processor: Processor | None = None,
) -> Dataset:
    """Read, check and tokenise the data, or find it in the cache. Any number of processes may call this at once.

    `vocab_size` is the model's, by default the tokenizer's. Fewer than `min_samples` samples, like any bad input,
    raise a `UsageError`. `config.chat_template` is set on `tokenizer`, so that it is saved with it. The wait for
    another process that builds the same cache ends once that has been silent for `timeout` seconds.

    Conversations are cut to `seq_len`. With `max_seq_len`, none is: the samples grow up to that length to hold the
    longest, and a longer one is an error. They also grow to keep together the examples into which a template splits a
    conversation. To get a stored run's samples again, pass its `fingerprint["version"]`.

    Images are read only with the model's `processor`.
    """
    if seq_len < 2:
        raise UsageError(f"--seq-len must be at least 2, a token and the next one to predict, not {seq_len}.")
    if config.loss == "dpo":
        config = replace(config, pack=False)
    if config.chat_template is not None:
        tokenizer.chat_template = _read_template(Path(config.chat_template).expanduser())
    vocab_size = len(tokenizer) if vocab_size is None else vocab_size
    if version not in range(1, fingerprint.VERSION + 1):
        raise UsageError(f"The samples have version {version}, which this gradloom doesn't know. Upgrade gradloom.")
    shards = TokenStore(config, tokenizer, Progress(progress), timeout, version, processor)
    loader = _Loader(config, tokenizer, vocab_size, shards, version)
    with reading_data():
        sources, eval_sources = loader.find()
        train_shards = [shards.load(source.files) for source in sources]
        eval_shards = [shards.load(source.files) for source in eval_sources]
        if max_seq_len is not None:
            seq_len = _length_that_fits(list(chain(*train_shards, *eval_shards)), seq_len, max_seq_len)
            if config.pack and version > 1:
                seq_len = _length_that_shares(list(chain(*train_shards)), seq_len, max_seq_len, min_samples)
        train = [loader.load(*pair, seq_len, is_training=True) for pair in zip(sources, train_shards, strict=True)]
        held = [loader.load(*pair, seq_len, is_training=False) for pair in zip(eval_sources, eval_shards, strict=True)]
    held_out = held[0].samples if held else SampleChain([run for loaded in train for run in loaded.held_out.runs])
    _check_enough(train, held, seq_len, min_samples)
    if config.eval_fraction and not len(held_out):
        raise UsageError(f"--eval-fraction {config.eval_fraction} leaves no sample to hold out. Raise it, or add data.")

    weights = [source.weight or Fraction(1) for source in sources]
    shares = [weight / sum(weights) for weight in weights]
    for loaded, share in zip(train, shares, strict=True):
        loaded.stats["share"] = float(share) if len(train) > 1 else None
    pads = [token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None]
    image_digests = [s.entry.meta["image_digest"] for one in train for s in one.shards if "images" in s.entry.meta]
    has_images = bool(image_digests) or held_out.has_images
    image_fingerprint = {}
    if processor is not None:  # It can change what is made of text too, so a run that resumes must know of it.
        image_fingerprint["images"] = {"processor": processor.digest, "contents": digest_of(image_digests)}
    return Dataset(
        processor=processor if has_images else None,
        sources=[loaded.samples for loaded in train],
        weights=shares,
        held_out=held_out,
        seq_len=seq_len,
        seed=int(seed),
        pack=config.pack,
        pairs=config.loss == "dpo",
        pad_id=next((token for token in pads if token < vocab_size), 0),
        stats={"seq_len": seq_len, "train": [one.stats for one in train], "eval": [one.stats for one in held]},
        fingerprint={
            "version": version,
            "seq_len": seq_len,
            "seed": int(seed),
            "eval_fraction": config.eval_fraction,
            "pack": config.pack if any(loaded.samples.has_chat for loaded in train) else None,
            "reading": loader.shards.reading,
            "sources": [_source_fingerprint(loaded, share) for loaded, share in zip(train, shares, strict=True)],
            **image_fingerprint,
        },
        stop_token_ids=tuple(sorted({t for one in train for s in one.shards for t in s.entry.meta["stop_tokens"]})),
    )


def _length_that_fits(shards: list[TokenFiles], least: int, most: int) -> int:
    shard = max(shards, key=lambda shard: shard.entry.meta["longest"][0])
    longest, (number, line) = shard.entry.meta["longest"]
    if longest > most:
        raise UsageError(
            f"{describe_place(shard.files[number], line)}: the conversation has {longest:,} tokens, and the model "
            f"takes {most:,}. Shorten or remove such conversations, or give --seq-len {most} or less to cut them."
        )
    if longest <= least:
        return least
    return min(most, math.ceil(longest / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE)


def _length_that_shares(shards: list[TokenFiles], least: int, most: int, min_samples: int) -> int:
    """Return a length that holds all the examples of a typical conversation, whose prefixes are then computed once.

    Half of the tokens are in plain text, or in conversations that are no longer than the typical one.
    """
    metas = [shard.entry.meta for shard in shards]
    if all(meta["examples"] <= meta["counts"].get("conversations", 0) for meta in metas):
        return least
    lengths = np.concatenate([conversation_lengths(shard.entry) for shard in shards if shard.entry.meta["examples"]])
    lengths.sort()
    text_tokens = sum(meta["text_tokens"] for meta in metas)
    tokens_so_far = text_tokens + np.cumsum(lengths)
    tokens = int(tokens_so_far[-1])
    if text_tokens >= tokens / 2:
        return least
    typical = int(lengths[np.searchsorted(tokens_so_far, tokens / 2)])
    # A small data set must still fill a step, after some of it is held out.
    fills_a_step = tokens // (2 * max(min_samples, 1)) // _LENGTH_MULTIPLE * _LENGTH_MULTIPLE
    wanted = math.ceil(typical / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    return least if typical <= least else max(least, min(wanted, fills_a_step, most, _MOST_FOR_SHARING))


class _Loader:
    def __init__(self, config: DataConfig, tokenizer: Any, vocab_size: int, shards: TokenStore, version: int) -> None:
        self._config = config
        self._vocab_size = vocab_size
        self._version = version
        self._tokenizer_size = len(tokenizer)
        self.shards = shards

    def find(self) -> tuple[list[DataSource], list[DataSource]]:
        config = self._config
        if config.data:
            sources = find_sources(config.data, "--data")
        else:
            file = self.shards.built_in()
            sources = [DataSource(file.name, None, [file])]
        eval_sources = find_sources(config.eval_data, "--eval-data") if config.eval_data else []
        if any(source.weight is not None for source in eval_sources):
            raise UsageError("--eval-data takes no weights: all of it is scored, once. Remove them.")
        held_out = {file.path.resolve() for source in eval_sources for file in source.files}
        for source in sources:
            self._remove_held_out(source, held_out)
        if self._version > 1:
            for source in sources:
                separate_splits(source, "--data")
            for source in eval_sources:
                separate_splits(source, "--eval-data")
        if config.text_field and all(f.format in ("text", "megatron") for s in sources + eval_sources for f in s.files):
            raise UsageError(f"--text-field is {config.text_field!r}, but {sources[0].name} has no fields. Remove it.")
        return sources, eval_sources

    def _remove_held_out(self, source: DataSource, held_out: set[Path]) -> None:
        """Takes the files of --eval-data out of a training source, unless they are all that it has.

        That includes files that the user has named, since a shell turns `--data *.jsonl` into such names.
        """
        shared = [file for file in source.files if file.path.resolve() in held_out]
        removed = [file for file in shared if self._version > 1 or not file.named]
        if 0 < len(removed) < len(source.files):
            source.notes.append(f"Not trained on, as held out: {abridged([file.name for file in removed])}.")
            gone = set(removed)
            source.files = [file for file in source.files if file not in gone]
            shared = [file for file in shared if file not in gone]
        if shared:
            names = abridged([file.name for file in shared])
            source.notes.append(f"Both trained on and held out, which flatters the result: {names}.")

    def load(self, source: DataSource, shards: list[TokenFiles], seq_len: int, is_training: bool) -> _Loaded:
        fraction = self._config.eval_fraction if is_training else 0.0
        runs: dict[str, list[TextWindows | PackedChats]] = {"train": [], "eval": []}
        counts: Counter[str] = Counter()
        for shard in shards:
            self._check_vocabulary(shard)
            meta = shard.entry.meta
            if meta["text_tokens"] and self._config.loss == "dpo":
                raise UsageError(f"--loss dpo needs records with 'chosen' and 'rejected', and {source.name} has text.")
            counts.update(meta["counts"], tokens=meta["text_tokens"] + meta["chat_tokens"])
            counts.update({name: meta.get(name, 0) for name in ("images", "pixel_values")})
            windows, rest = divmod(meta["text_tokens"], seq_len)
            held = held_out_count(windows, fraction)
            train_end = meta["text_tokens"] - held * seq_len
            if is_training and self._version == 1:
                train_end -= rest
            runs["train"].append(
                TextWindows(shard.text_path, meta["dtype"], 0, train_end, seq_len, overlaps=is_training)
            )
            runs["eval"].append(
                TextWindows(shard.text_path, meta["dtype"], train_end, train_end + held * seq_len, seq_len)
            )
            counts["train_filled"] += train_end
            if meta["examples"]:
                counts.update(self._pack(shard, seq_len, fraction, runs))
        samples = SampleChain(runs["train"])
        held_out = SampleChain(runs["eval"])
        stats = {
            "name": source.name,
            "files": len(source.files),
            "fields": sorted({name for shard in shards for name in shard.entry.meta["fields"]}),
            **{name: counts[name] for name in _COUNTS},
            **{name: counts[name] for name in ("images", "pixel_values", "image_cut") if counts["images"]},
            "samples": len(samples),
            "held_out_samples": len(held_out),
            "padding": max(0.0, 1 - counts["train_filled"] / max(len(samples) * seq_len, 1)),
            "share": None,
            "largest_token": max(shard.entry.meta["largest"][0] for shard in shards),
            "has_endless_answers": any("endless" in shard.entry.meta["remarks"] for shard in shards),
            "notes": source.notes + _notes(shards),
        }
        return _Loaded(shards, samples, held_out, stats)

    def _pack(
        self, shard: TokenFiles, seq_len: int, fraction: float, runs: dict[str, list[TextWindows | PackedChats]]
    ) -> dict[str, int]:
        tokens = shard.entry
        meta = shard.entry.meta
        settings: tuple[Any, ...] = (seq_len, self._config.pack, fraction, self._version)
        if self._config.loss == "dpo":
            settings += (True,)
        plan = self.shards.cache.entry(
            "packs",
            [tokens.folder.name, meta["digest"], settings],
            lambda folder: plan_packs(folder, tokens, *settings),
        )
        images = None
        if "images" in meta:
            images = ImageNotes(tokens.folder, tuple(image_folder(file, self._config) for file in shard.files))
        for split, samples in runs.items():
            rows = plan.meta[f"{split}_rows"]
            samples.append(PackedChats(tokens.folder, plan.folder, split, meta["dtype"], rows, seq_len, images))
        return plan.meta

    def _check_vocabulary(self, shard: TokenFiles) -> None:
        token, (number, line) = shard.entry.meta["largest"]
        file = shard.files[number]
        if token >= self._vocab_size:
            if file.format == "megatron":
                where = f"{file.paths[1]}, document {line}"
                remedy = "The data was made with another tokenizer."
            else:
                where = describe_place(file, line)
                remedy = f"The tokenizer has {self._tokenizer_size:,} tokens."
            raise UsageError(
                f"{where}: the token {token:,} is outside the model's vocabulary of {self._vocab_size:,}. {remedy} "
                f"Use a model and tokenizer that match the data, or set vocab_size to {token + 1} or more."
            )


def _notes(shards: list[TokenFiles]) -> list[str]:
    notes = [
        f"Skipped {describe_place(shard.files[number], line)}: {problem}"
        for shard in shards
        for number, line, problem in shard.entry.meta["first_bad"]
    ][:3]
    if empty := [shard.files[number].name for shard in shards for number in shard.entry.meta["empty_files"]]:
        notes.append(f"Nothing to train on in {abridged(empty)}.")
    for key, text in REMARKS.items():
        if having := [shard for shard in shards if key in shard.entry.meta["remarks"]]:
            records = counted(sum(shard.entry.meta["remarks"][key][0] for shard in having), "record")
            _, number, line = having[0].entry.meta["remarks"][key]
            notes.append(f"{text.format(records)} (first: {describe_place(having[0].files[number], line)}).")
    if unread := list(dict.fromkeys(name for shard in shards for name in shard.entry.meta["unread"])):
        notes.append(f"Fields not read: {abridged([repr(name) for name in unread], 100)}.")
    return notes


def _check_enough(train: list[_Loaded], held: list[_Loaded], seq_len: int, min_samples: int) -> None:
    total = sum(len(loaded.samples) for loaded in train)
    for loaded in [*train, *held] if min_samples else held:
        if len(loaded.samples) and total >= min_samples:
            continue
        stats = loaded.stats
        lines = [f"Too little data in {stats['name']}: {describe_source(stats, seq_len)}"]
        lines += describe_losses(stats, seq_len)
        if (stats["dropped"] or stats.get("image_cut")) and not stats["samples"]:
            lines.append("Raise --seq-len, so that the answers fit.")
        elif stats["samples"]:
            or_unpacked = ", or add --no-pack" if loaded.samples.has_chat else ""
            lines.append(
                f"A step needs {counted(min_samples, 'sample')}, and there are {total:,} in all. "
                f"Add data, or lower --global-batch-size or --seq-len{or_unpacked}."
            )
        raise UsageError("\n".join(lines))


def _source_fingerprint(loaded: _Loaded, share: Fraction) -> dict[str, Any]:
    files: list[list[str]] = []
    for shard in loaded.shards:
        names = [file.name for file in shard.files]
        if len(names) <= _NAMED_FILES:
            files += map(list, zip(names, shard.contents, strict=True))
        else:
            files.append([f"the files from {names[0]} to {names[-1]}", digest_of(shard.contents)])
    tokens = digest_of([shard.entry.meta["digest"] for shard in loaded.shards])
    return {"name": loaded.stats["name"], "share": str(share), "tokens": tokens, "files": files}


def _read_template(path: Path) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--chat-template must name a Jinja file in UTF-8: {error}.") from None
    if "messages" not in template:
        raise UsageError(f"--chat-template {path} never mentions `messages`, so it is not a chat template.")
    try:
        render_jinja_template(conversations=[], chat_template=template)
    except TemplateSyntaxError as error:
        raise UsageError(f"--chat-template {path}, line {error.lineno}: {error.message}") from None
    return template

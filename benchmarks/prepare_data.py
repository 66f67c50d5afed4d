"""Time and peak memory of tokenising a file into the cache, against the tokenizer's own batch rate.

    python benchmarks/prepare_data.py --megabytes 100 1000 --tokenizer words
    python benchmarks/prepare_data.py --megabytes 100 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

Each measurement runs in a fresh process. The text is Python's help, cut into records of about 2,000 characters.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

RECORD = 2000


def texts(megabytes: int) -> Iterator[str]:
    prose = "".join(topics.values())
    records = [prose[start : start + RECORD] for start in range(0, len(prose) - RECORD, RECORD)]
    return islice(cycle(records), megabytes * 10**6 // RECORD)


def conversation(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text[:500]}, {"role": "assistant", "content": text[500:]}]


def load_tokenizer(name: str):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if name != "words":
        return AutoTokenizer.from_pretrained(name)
    # A token for each word is so cheap that the time around the tokenizer shows.
    words = sorted({"<eos>", "<unk>", *"".join(topics.values()).split()})
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def timed(work: Callable[[], object]) -> str:
    before, cpu, wall = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time(), time.perf_counter()
    work()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return f"{cpu:7.2f} s CPU {wall:7.2f} s wall, peak memory +{growth:.0f} MiB"


def gradloom(name: str, path: Path) -> str:
    from gradloom.data import DataConfig, prepare

    tokenizer, config = load_tokenizer(name), DataConfig(data=(str(path),), cache_dir=str(path.parent / "cache"))
    return timed(lambda: prepare(config, tokenizer, seq_len=2048, progress=False))


def alone(name: str, megabytes: int, kind: str) -> str:
    """The tokenizer on batches of strings that are already in memory, with its results thrown away."""
    tokenizer, records = load_tokenizer(name), texts(megabytes)

    def work() -> None:
        while batch := list(islice(records, 256)):
            if kind == "chat":
                tokenizer.apply_chat_template([conversation(text) for text in batch])
            else:
                [encoding.ids for encoding in tokenizer.backend_tokenizer.encode_batch_fast(batch)]

    return timed(work)


def fresh(function: Callable[..., str], *arguments: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="words", help='a hub name or folder, or "words"')
    parser.add_argument("--kind", choices=["jsonl", "txt", "chat"], default="jsonl")
    parser.add_argument("--no-baseline", action="store_true", help="don't time the tokenizer alone")
    options = parser.parse_args()
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.txt" if options.kind == "txt" else "data.jsonl")
            with path.open("w", encoding="utf-8") as file:
                for text in texts(megabytes):
                    record = {"messages": conversation(text)} if options.kind == "chat" else {"text": text}
                    file.write(text if options.kind == "txt" else json.dumps(record) + "\n")
            time.sleep(2)  # The digest of a file that was just written is not remembered.
            title = f"{megabytes:5} MB {options.kind}"
            print(title, "cold cache     ", fresh(gradloom, options.tokenizer, path), flush=True)
            print(title, "warm cache     ", fresh(gradloom, options.tokenizer, path), flush=True)
            if not options.no_baseline:
                print(title, "tokenizer alone", fresh(alone, options.tokenizer, megabytes, options.kind), flush=True)


if __name__ == "__main__":
    main()

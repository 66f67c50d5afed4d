"""The `gradloom` command. Each subcommand is the module of that name, with `main(argv) -> exit code`."""

import difflib
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from typing import Any, TextIO

from gradloom import __version__
from gradloom.core.errors import GradloomError, UsageError, for_command_line, printable

COMMANDS = {
    "train": "Train or fine-tune a Hugging Face language model.",
    "eval": "The loss and perplexity of a model or checkpoint on any data.",
    "verify": "Check a layout's gradients against plain PyTorch in one process.",
    "diff": "Compare two saved steps or runs, and locate the first difference.",
    "show": "Summarise saved gradients by layer.",
    "export": "Turn a checkpoint into a Hugging Face folder.",
    "inspect": "Show a model's structure, and which kinds of parallelism work for it.",
    "plan": "Estimate each layout's memory and speed, without a GPU.",
    "doctor": "Check and measure this machine or cluster before training on it.",
}
_STYLED = ("train", "verify", "diff", "show", "doctor")
"""These commands use colours or redraw lines, so they escape the user's text themselves."""


class _PlainText:
    """A stream through which no path or name can steer the terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def usage() -> str:
    commands = "\n".join(f"  {name:<8}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: gradloom COMMAND [FLAGS]\n\n"
        "Distributed training for unmodified PyTorch and Hugging Face models, with gradients you can check.\n\n"
        f"commands:\n{commands}\n\n"
        "`gradloom COMMAND --help` lists a command's flags; `gradloom --version` prints the version.\n"
        "Exit codes: 0 success, 1 the gradients differ or the run failed, 2 bad usage or input."
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    if not args:
        print(usage(), file=sys.stderr)
        return 2
    if args[0] in ("-h", "--help", "--version"):
        print(f"gradloom {__version__}" if args[0] == "--version" else usage())
        return 0
    try:
        return _command(args[0], args[1:])
    except GradloomError as error:
        print(f"gradloom: error: {printable(for_command_line(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("gradloom: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _command(name: str, args: list[str]) -> int:
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {name!r}. {hint}")
    with nullcontext() if name in _STYLED else redirect_stdout(_PlainText(sys.stdout)):
        return import_module(f"gradloom.cli.{name}").main(args) or 0

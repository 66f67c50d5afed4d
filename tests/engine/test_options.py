"""One list says which options combine, for the library, the commands and the manual."""

import inspect
import pickle
from dataclasses import asdict
from pathlib import Path

import pytest

from gradloom import Layout, parallelize
from gradloom.core.config import LAYOUT_REFUSALS
from gradloom.core.errors import Option, OptionError, for_command_line, spell
from gradloom.engine.options import HF_TRAINER_REFUSALS, OPTION_REFUSALS, Options


def test_the_manuals_table_is_the_list_of_refusals():
    def cell(parts):
        text = spell(parts, lambda option: f"`{option.as_argument()}`")
        return text[0].upper() + text[1:]

    refusals = (*LAYOUT_REFUSALS, *OPTION_REFUSALS, *HF_TRAINER_REFUSALS)
    table = "| Options | Remedy |\n|---|---|\n"
    table += "".join(f"| {cell(refusal.problem)} | {cell(refusal.remedy)} |\n" for refusal in refusals)
    assert f"\n{table}\n" in (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8"), table


def test_the_options_have_the_defaults_of_parallelize():
    parameters = inspect.signature(parallelize).parameters
    assert asdict(Options()) == {name: parameters[name].default for name in asdict(Options())}


def test_an_error_names_arguments_in_python_and_flags_in_a_command():
    with pytest.raises(OptionError) as caught:
        Options(tp_overlap=True).check(Layout())
    error = pickle.loads(pickle.dumps(caught.value))  # As it comes back from a rank.
    assert error.options == [Option("tp_overlap"), Option("tp")]
    message = "{} hides tensor-parallel transfers, and there are none: set {} to 2 or more."
    assert str(error) == message.format("tp_overlap", "tp")
    assert for_command_line(error) == message.format("--tp-comm-overlap", "--tp")


def test_the_users_text_in_an_error_is_no_flag():
    assert for_command_line(OptionError(Option("fp8_include"), " names 'fp8'.")) == "--fp8-include names 'fp8'."

"""A program written against a release goes on working."""

import ast
import re
from pathlib import Path

import pytest

import gradloom
from tests.released import program

HERE = Path(__file__).parent


@pytest.mark.filterwarnings("ignore")
def test_a_program_that_uses_every_name(ranks, tmp_path):
    ranks.run(2, program.run, tmp_path)


def test_the_trainer_uses_only_the_documented_engine():
    api = (HERE.parents[1] / "docs/api.md").read_text(encoding="utf-8")
    for path in (Path(gradloom.__file__).parent / "train").glob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert not re.search(r"from gradloom\.(comm|grads|sharding|optim|engine(?!\.options))\b", source), path.name
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("engine", "self.engine"):
                assert re.search(rf"`(with )?(engine)?\.{node.attr}\b", api), f"{path.name}: engine.{node.attr}"

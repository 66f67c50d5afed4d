"""The manual's examples, page by page and in their order, with tiny models and files under the names that they use.

The tutorials, benchmarks, `doctor` and torchrun have tests of their own.
"""

import json
import re
import runpy
import shlex
import shutil
import warnings
from contextlib import chdir
from functools import cached_property
from pathlib import Path

import pytest
import torch
import transformers
import zstandard
from torch import nn

import gradloom
from gradloom.cli.main import main
from gradloom.data import byte_tokenizer
from tests.data.helpers import chat, write_jsonl, write_megatron
from tests.hf.trainers import on_rank
from tests.images.models import save, write_data
from tests.tiny import text, tiny

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
SMALLER = {
    r"--steps \d{3,}": "--steps 4",
    r"--(nproc|ep|cp) 8": r"--\1 2",
    r"--seq-len 131072": "--seq-len 256",
    r"--global-batch-size 256": "--global-batch-size 4",
    r"--optimizer muon": "--optimizer muon --steps 2",
    r"hf:OWNER/NAME@train": "chats.jsonl",
    r"hf:OWNER/NAME@test": "test.jsonl",
    r"steps: 2000": "steps: 2",
    r"ep=8": "ep=2",
    r"randint\(49152": "randint(256",
}
SIZES = {"initializer_range": 0.02, "vocab_size": 260, "max_position_embeddings": 256, "num_hidden_layers": 4}


def _blocks(page):
    for language, code in re.findall(r"^```(sh|bash|python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        for pattern, small in SMALLER.items():
            code = re.sub(pattern, small, code)
        if language in ("python", "yaml"):
            yield language, code
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if re.match(r"gradloom (?!doctor)|python -m torch\.", line):
                yield "command", shlex.split(line, comments=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    dense = tiny(**SIZES, hidden_size=24, num_attention_heads=6, num_key_value_heads=6)
    hub = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
    for name, model in (dict.fromkeys((*hub, "my-8b"), dense) | {"my-mixture": tiny("qwen3_moe", **SIZES)}).items():
        for part in (model, byte_tokenizer()):
            part.save_pretrained(folder / name)
    # Unlike SmolVLM's, this processor needs no torchvision on any supported transformers.
    save("llava", folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    write_data(folder, [1] * 24, "shapes.jsonl")
    dense.config.to_json_file(folder / "config.json")
    for name in ("notes.txt", "more_notes.txt", "notes/a.txt", "web/a.txt", "books/a.txt", "code/a.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(f"Line {i} of {name}.\n" for i in range(200)))
    documents = [{"text": f"Document {i}. " * 9} for i in range(120)]
    write_jsonl(folder / "books.jsonl", documents)
    (folder / "papers/2020").mkdir(parents=True)
    (folder / "papers/2020/a.jsonl.zst").write_bytes(zstandard.compress("\n".join(map(json.dumps, documents)).encode()))
    for name in ("chats", "test"):
        write_jsonl(folder / f"{name}.jsonl", [chat(f"{name} {i}?", f"Yes, {i}.") for i in range(300)])
    for name in ("corpus", "web"):
        write_megatron(folder / f"{name}_text_document", [[list(range(i, i + 200))] for i in range(20)])
    return folder


class Planned(nn.Module):
    """Has the names that the manual's `tp_plan` uses."""

    def __init__(self):
        super().__init__()
        attn = nn.ModuleDict({"qkv": nn.Linear(8, 24), "out": nn.Linear(8, 8)})
        mlp = nn.ModuleDict({"up": nn.Linear(8, 16), "down": nn.Linear(16, 8)})
        self.blocks = nn.ModuleList([nn.ModuleDict({"attn": attn, "mlp": mlp})])


class Given:
    """What an example takes for granted. Each is made when it is first used."""

    gradloom, torch, transformers = gradloom, torch, transformers
    steps, step, global_batch_size, share, world_size, global_tokens = 1000, 1, 4, 2, 1, 16
    loss_fn = staticmethod(gradloom.causal_lm_loss)

    def __init__(self, page, code):
        self._page, self._code = page, code
        self.batch, self.microbatches, self.loader = text(), [text(0), text(1)], torch.utils.data.DataLoader(range(8))

    @cached_property
    def model(self):
        if "tp_plan" in self._code:
            return Planned()
        sizes = {"fp8": {"hidden_size": 1024, "intermediate_size": 1024}, "pipeline": {"num_hidden_layers": 8}}
        kind = "qwen3_moe" if self._page == "experts" else "llama"
        return tiny(kind, **SIZES | {"num_hidden_layers": 1 + (self._page != "fp8")} | sizes.get(self._page, {}))

    @cached_property
    def engine(self):
        options = {"fp8": {"fp8": True}, "tuning": {"tune": True, "compile": False}}.get(self._page, {})
        return gradloom.parallelize(self.model, gradloom.Layout(zero=3), **options)

    @cached_property
    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters())

    @cached_property
    def scheduler(self):
        return torch.optim.lr_scheduler.LinearLR(self.optimizer)

    @cached_property
    def tokenizer(self):
        return byte_tokenizer()

    @cached_property
    def config(self):
        return transformers.AutoConfig.from_pretrained("my-model")

    @property
    def accelerator(self):
        return pytest.importorskip("accelerate").Accelerator(cpu=True)

    @property
    def trl(self):
        return pytest.importorskip("trl")

    @staticmethod
    def loss_sum(model, batch):
        return gradloom.causal_lm_loss(model, batch)[0]


class Names(dict):
    def __init__(self, given):
        self._given = given

    def __missing__(self, name):
        if not hasattr(Given, name) and name not in vars(self._given):
            raise KeyError(name)
        return getattr(self._given, name)


def _python(folder, page, code):
    with chdir(folder), warnings.catch_warnings(action="ignore"):
        given = Given(page, code)
        if "optimizer" in code and "parallelize" not in code:
            given.engine  # noqa: B018 - the optimizer is made after it
        exec(code, names := Names(given))
        if "ExactMuon" in names:
            engine, before = given.engine, given.engine.full_state_dict()
            optimizer = engine.optimizer(names["ExactMuon"], gradloom.matrix_groups(engine.model)[0])
            engine.forward_backward(given.loss_fn, given.microbatches)
            optimizer.step()
            name = "model.layers.0.mlp.up_proj.weight"
            change = engine.full_state_dict()[name] - before[name]
            torch.testing.assert_close(torch.linalg.svdvals(change), torch.full((16,), 0.02))


@pytest.mark.parametrize("page", [page for page in PAGES if any(_blocks(page))], ids=lambda page: page.stem)
@pytest.mark.tiers(quick="loss", thorough=["checkpoints", "layouts"])
def test_a_pages_examples_run(ranks, files, page, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(files, tmp_path / "here"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if page.stem == "layouts":
        shutil.copytree("my-8b", "my-model")
    for kind, block in _blocks(page):
        print(block)
        if kind == "yaml":
            Path("run.yaml").write_text(block)
        elif kind == "python":
            ranks.run(4 if "pp=4" in block else 2, on_rank, _python, folder, page.stem, block)
        elif block[0] == "gradloom":
            assert main(block[1:]) == 0
        else:
            monkeypatch.setattr("sys.argv", block[2:])
            runpy.run_module(block[2], run_name="__main__")
            assert torch.load(block[-1], weights_only=False)


def test_the_docs_link_to_what_exists_and_list_every_public_name():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks/README.md"]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page.name
    api = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in gradloom.__all__ if getattr(gradloom, name) and not re.search(rf"`{name}\b", api)] == []


def test_the_index_lists_every_page_and_example():
    index = ROOT / "docs/README.md"
    linked = {(index.parent / target).resolve() for target in re.findall(r"\]\(([^)#]+)", index.read_text("utf-8"))}
    assert {path.resolve() for path in [*ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")]} - linked == {
        index.resolve()
    }


def test_the_common_errors_are_quoted_from_the_source():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py"))
    quotes = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/errors.md").read_text("utf-8"), re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in source] == []

"""`gradloom diff` and `gradloom show`: verdicts, bad input, memory and the page."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

from gradloom import capture, diff
from gradloom.cli.main import main
from tests.audit.models import Net, batches, plain_step, save

MARKUP = '<img src=x onerror="document[`title`]=1">[bold]\x1b[2J'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture
def command(capsys):
    def run(*args):
        code = main([str(arg) for arg in args])
        captured = capsys.readouterr()
        return code, captured.out + captured.err

    return run


def faulty(path, fault=lambda model: model.blocks[0].up.weight.grad.mul_(2), model=None, **options):
    model = model or Net()
    with capture(model, path, **options):
        plain_step(model, batches())
        fault(model)
    return path


def test_two_runs(tmp_path, command):
    for step in (1, 2, 3, 4):
        save(tmp_path / "a" / "gradients" / f"step_{step:07d}")
    for step in (1, 2, 3):
        (save if step == 1 else faulty)(tmp_path / "b" / "gradients" / f"step_{step:07d}")
    code, text = command("diff", tmp_path / "a", tmp_path / "b")
    assert code == 1 and text.startswith("DIFFERENT: 1 of 60 tensors differ at step 2.")
    assert "blocks.0.up.weight (wgrad)" in text and "B = 2 x A" in text and "only A saved" in text
    code, text = command("diff", tmp_path / "a", tmp_path / "b", "--json")
    result = json.loads(text)
    assert (code, result["ok"], result["step"], result["first"]["name"]) == (1, False, 2, "blocks.0.up.weight")
    assert result["first"]["cause"]["factor"] == pytest.approx(2)
    for flags in (["--step", 1], ["--exclude", "*.up"], ["--rtol", 0.6]):
        code, text = command("diff", tmp_path / "a", tmp_path / "b", *flags)
        assert (code, text.partition(":")[0]) == ((1, "UNCHECKED") if "--rtol" in flags else (0, "EQUAL"))
    assert command("diff", tmp_path / "a", tmp_path / "b" / "gradients" / "step_0000003")[0] == 1


def test_statistics_find_what_norms_cannot(tmp_path):
    def swap(model):
        model.blocks[0].up.weight.grad = model.blocks[0].up.weight.grad.roll(16, 0)

    reference = save(tmp_path / "a", statistics_only=True)
    report = diff(reference, faulty(tmp_path / "b", swap, statistics_only=True))
    assert (report.first.name, report.first.cause.kind) == ("blocks.0.up.weight", "permuted")
    assert diff(reference, faulty(tmp_path / "b", statistics_only=True)).first.cause.factor == pytest.approx(2)


def test_one_blown_up_tensor_hides_no_other(tmp_path):
    def fault(model):
        model.embed.weight.grad.mul_(1e30)
        model.blocks[1].up.bias.grad[0] *= 1.1

    assert diff(save(tmp_path / "a"), faulty(tmp_path / "b", fault)).first.name == "blocks.1.up.bias"


def test_show(tmp_path, command):
    def fault(model):
        model.blocks[0].up.weight.grad[0, :3] = torch.nan
        model.norm.bias.grad.zero_()

    model = Net()
    path = faulty(tmp_path / "a", fault, model)
    code, text = command("show", path, "--json", "--html", tmp_path / "page.html")
    result = json.loads(text, parse_constant=pytest.fail)
    layers = {(row["name"], row["kind"]): row for row in result["layers"]}
    assert code == 0 and result["first_nonfinite"] == "blocks.0.up.weight"
    assert (layers["blocks.0", "wgrad"]["nonfinite"], layers["norm", "wgrad"]["zeros"]) == (3, 16)
    norm = torch.cat([param.grad.flatten() for param in model.blocks[1].parameters()]).norm()
    assert layers["blocks.1", "wgrad"]["norm"] == pytest.approx(float(norm))
    assert "blue is not finite" in (tmp_path / "page.html").read_text()
    assert (
        "blocks.1.up.bias" not in command("show", path)[1] and "blocks.1.up.bias" in command("show", path, "--all")[1]
    )
    assert command("diff", path, path)[0] == 1, "nothing is known about a gradient that is not finite"


def edit_manifest(change):
    def damage(path):
        manifest = json.loads((path / "manifest.json").read_text())
        change(manifest)
        (path / "manifest.json").write_text(json.dumps(manifest))

    return damage


def rewrite(pattern, change):
    def damage(path):
        file = next(path.glob(pattern))
        file.write_bytes(change(file.read_bytes()))

    return damage


DAMAGE = {
    "is truncated: it has": rewrite("*.safetensors", lambda data: data[:-1]),
    "is damaged: reading": rewrite("*.safetensors", lambda data: bytes(64) + data[64:]),
    "is truncated or damaged": rewrite("manifest.json", lambda data: data[:500]),
    "is missing. Copy": lambda path: next(path.glob("*.safetensors")).unlink(),
    "format version 99": edit_manifest(lambda manifest: manifest.update(version=99)),
    "is missing'": edit_manifest(lambda manifest: manifest["tensors"][-1].update(pieces=[])),
    "outside the dump": edit_manifest(lambda manifest: manifest["files"].update({"../other": 1})),
    "holds no saved gradients": lambda path: (path / "manifest.json").unlink(),
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_dump_is_exit_code_2(tmp_path, command, words):
    good, bad = save(tmp_path / "a"), save(tmp_path / "b")
    DAMAGE[words](bad)
    for args in (("diff", good, bad), ("show", bad)):
        code, text = command(*args)
        assert code == 2 and words in text and str(bad) in text


def test_dumps_with_nothing_to_compare_are_never_equal(tmp_path, command):
    wide = Net()
    wide.blocks[0].up, wide.blocks[0].down = nn.Linear(16, 8), nn.Linear(8, 16)
    reference = save(tmp_path / "run" / "step_1", dgrads=False)
    for other, words in [
        (save(tmp_path / "deep", Net(layers=3)), "different models: only the second has blocks.2"),
        (save(tmp_path / "wide", wide), "different models: blocks.0.up.weight has shape (32, 16)"),
        (save(tmp_path / "dgrads", wgrads=False), "no tensor in common"),
    ]:
        code, text = command("diff", reference, other)
        assert code == 2 and words in text
    assert command("diff", reference, reference, "--include", "nothing")[0] == 2
    assert command("diff", reference.parent, save(tmp_path / "later" / "step_2").parent)[0] == 2


@pytest.fixture
def page(tmp_path, command):
    """The page of a model in which a module's name is markup."""

    def model():
        net = Net()
        net.add_module(MARKUP, net.blocks[0].up)
        net._modules = {MARKUP: net._modules.pop(MARKUP), **net._modules}
        return net

    a, b = save(tmp_path / "a", model()), faulty(tmp_path / "b", model=model())
    _, text = command("diff", a, b, "--html", tmp_path / "page.html")
    assert "[bold]\\x1b[2J.weight" in text and "\x1b" not in text
    return tmp_path / "page.html"


def test_the_page_is_self_contained_and_names_stay_text(page):
    source = page.read_text()
    assert "<img src=x" not in source and "&lt;img src=x" in source
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', source))


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")
def test_the_page_in_a_browser(page, tmp_path):
    (tmp_path / "driver.html").write_text("""<iframe src="page.html"></iframe><pre></pre><script>
        onload = () => {
          const page = frames[0].document, found = {title: page.title};
          const names = () => [...page.querySelectorAll("tbody tr:not([hidden])")].map(row => row.cells[1].textContent);
          const click = label => [...page.querySelectorAll("th button")].find(b => b.textContent == label).click();
          found.pictures = [...page.images].map(image => image.naturalWidth);
          found.points = page.querySelectorAll("#chart circle title").length;
          found.first = names()[0];
          click("Error"); found.worst = names()[0];
          click("Error"); found.reversed = names().at(-1);
          page.getElementById("only-bad").click(); found.bad = names();
          document.querySelector("pre").textContent = JSON.stringify(found);
        };</script>""")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--disable-component-update", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    done = subprocess.run([CHROMIUM, *flags, (tmp_path / "driver.html").as_uri()], capture_output=True, timeout=180)
    found = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", done.stdout.decode())[1]))
    assert found == {
        "title": "gradloom: the gradients differ",
        "pictures": [16],
        "points": 60,
        "first": "head/output0",
        "worst": f"{MARKUP}.weight",
        "reversed": f"{MARKUP}.weight",
        "bad": [f"{MARKUP}.weight"],
    }


PEAK = """
import re, sys
from gradloom.audit import diff
from gradloom.audit.render import show
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
diff.diff(*sys.argv[1:], include="0.weight")
before = peak()
assert not diff.diff(*sys.argv[1:]).ok and show.show(sys.argv[1])
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.thorough
def test_memory_does_not_grow_with_the_dump(tmp_path):
    model = nn.Sequential(*(nn.Linear(1024, 512, bias=False) for _ in range(48)))
    for name in "ab":
        with capture(model, tmp_path / name):
            for param in model.parameters():
                param.grad = torch.rand_like(param)
    # By default glibc keeps some freed tensors, and how many differs from run to run.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    command = [sys.executable, "-c", PEAK, tmp_path / "a", tmp_path / "b"]
    done = subprocess.run(command, env=env, capture_output=True, check=True)
    assert int(done.stdout) < 0.5 * sum(param.nbytes for param in model.parameters())

"""Checks that each folder of the package imports only from those before it, that no files import in a circle, and
that heavy libraries are imported only when used."""

import ast
import sys
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "src" / "gradloom"
# Folders on one line may not import each other.
ORDER = [
    ["core"],
    ["comm"],
    ["kernels"],
    ["attention"],
    ["recurrent"],
    ["model"],
    ["grads"],
    ["sharding", "tensor_parallel", "context_parallel", "expert_parallel", "pipeline"],
    ["skipping", "fp8", "optim", "checkpoint"],
    ["hf"],
    ["engine"],
    ["loss"],
    ["hf/trainer"],
    ["audit"],
    ["data", "launch"],
    ["planner"],
    ["train", "testing"],
    ["doctor"],
    ["cli"],
]
LEVEL = {folder: level for level, folders in enumerate(ORDER) for folder in folders}
LAZY = {"accelerate", "fla", "transformers", "peft", "triton"}
# These are themselves imported only inside functions.
LATE = {"kernels/device_code.py", "kernels/atomic_gemm_code.py"}
LATE |= {f"hf/trainer/{name}.py" for name in ("accelerator", "storage", "trainer")}


def imports(nodes: Iterator[ast.AST]) -> Iterator[tuple[int, list[str]]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, [*(node.module or "").split("."), alias.name]) for alias in node.names)


def folder_of(parts: Sequence[str]) -> str:
    """The entry of ORDER for a path below the package. A subfolder may have one of its own."""
    subfolder = "/".join(parts[:2])
    return subfolder if subfolder in LEVEL else "".join(parts[:1])


def faults(path: Path) -> Iterator[str]:
    name = path.relative_to(PACKAGE)
    folder, tree = folder_of(name.parts), ast.parse(path.read_text(encoding="utf-8"))
    if folder not in LEVEL:
        yield f"{path}: add {folder} to ORDER in {__file__}"
        return
    for line, parts in imports(ast.walk(tree)):
        target = folder_of(parts[1:])
        # The top of the package exports everything up to audit.
        later = LEVEL.get(target, LEVEL["audit"]) >= LEVEL[folder]
        if parts[0] == "gradloom" and target not in (folder, "__version__") and later:
            yield f"{path}:{line}: {folder} may not import {'.'.join(parts)}"
    for line, parts in imports(iter(tree.body)):
        if parts[0] in LAZY and name.as_posix() not in LATE:
            yield f"{path}:{line}: import {parts[0]} inside the function that needs it"


def circle(paths: list[Path]) -> Iterator[str]:
    """Imports inside functions and for type checking count too."""
    files = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in paths}
    files = {parts[:-1] if parts[-1] == "__init__" else parts: path for parts, path in files.items()}
    graph = {}
    for path in paths:
        names = [tuple(parts) for _, parts in imports(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))]
        graph[path] = {found for name in names if (found := files.get(name) or files.get(name[:-1]))}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield "These import in a circle: " + ", ".join(str(path.relative_to(PACKAGE)) for path in error.args[1])


if __name__ == "__main__":
    sources = sorted(PACKAGE.glob("*/**/*.py"))
    found = [*(fault for path in sources for fault in faults(path)), *circle(sources)]
    print("\n".join(found) or "The imports are in order.")
    sys.exit(bool(found))

"""`make check-gpu`: check and time gradloom on one GPU within eight minutes, with no install and no download.

1. The checks of values run side by side: doctor on two ranks that share the card, and one case of each GPU test.
   Meanwhile the benchmarks' blocks are compiled, which takes only CPU time.
2. The benchmarks then have the card to themselves.

Each part is a process with a time limit of its own, and writes to a log in `--out` as it goes.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tyro

ROOT = Path(__file__).parents[1]
TUNED = "gradloom, tuned"
BENCHMARKS = {"1b": ("FSDP2 + compile", TUNED), "135m": ("FSDP2 + compile, graphed by hand", TUNED)}
_UNCOMPILED_BENCHMARKS = {"qlora": ("*",), "1b-skipping": ("*",)}
# doctor's checks that spend their time compiling run beside the others, on ranks of their own.
_COMPILING_CHECKS = {
    "doctor-kernels": ("attention-*", "kernel*"),
    "doctor-compile": ("fp8*", "compile", "all-fast-paths"),
}
# Shares of the time limit. The benchmarks divide what is left.
_CHECKS_SHARE, _SPARE_SHARE = 0.6, 0.02
_CORES_FOR_A_SHARE_OF_TESTS, _MOST_SHARES = 3, 5
_TAIL_LINES = 25


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Exit codes: 0 every part passed, 1 a part failed or ran out of time, 2 there is no GPU."""

    out: Path = Path("gpu-check")
    """The folder for the logs, the reports and summary.json."""
    time_limit: float = 480.0
    """Seconds for the whole run."""
    doctor: tuple[str, ...] = ()
    """Globs of doctor's checks, to run fewer."""
    tests: str = ""
    """An expression for pytest's -k, to run fewer tests."""
    tiny: bool = False
    """Run the benchmarks at a tiny size, for a dry run."""


class Part:
    """A running Python command."""

    def __init__(self, name: str, arguments: Sequence[object], seconds: float, log: Path, **variables: str) -> None:
        self.name, self.log, self._began = name, log, time.monotonic()
        self._deadline = self._began + seconds
        self.status: str | None = None
        self.seconds = 0.0
        offline = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | offline | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        code = self._process.poll()
        if code is None and time.monotonic() < self._deadline:
            return False
        self.status = "timed out" if code is None else "failed" if code else "passed"
        self.seconds = round(time.monotonic() - self._began, 1)
        self.kill()
        return True

    def kill(self) -> None:
        """With its ranks and compilers."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class Run:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings, self._out, self._scratch = settings, settings.out.resolve(), scratch
        self._began = time.monotonic()
        self._results: dict[str, dict[str, object]] = {}
        self._cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(scratch / "inductor"))

    def all(self) -> bool:
        self._out.mkdir(parents=True, exist_ok=True)
        seconds = _CHECKS_SHARE * self._settings.time_limit
        compiling = self._compile_benchmarks(seconds)
        try:
            self._wait([*self._doctor(seconds), *self._tests(seconds)])
        finally:
            for part in compiling:
                part.kill()
        # Inductor chose its kernels' launch settings by timing them on a busy card.
        for path in (self._scratch / "inductor").rglob("*.best_config"):
            path.unlink()
        benchmarks = _UNCOMPILED_BENCHMARKS | BENCHMARKS  # The quickest first, since it leaves its time to the others.
        for done, (suite, rows) in enumerate(benchmarks.items()):
            left = (1 - _SPARE_SHARE) * self._settings.time_limit - (time.monotonic() - self._began)
            arguments = [*self._benchmark(suite, rows), "--json", self._out / f"{suite}.json"]
            self._wait([self._start(suite, arguments, left / (len(benchmarks) - done))], show=True)
        passed = all(result["status"] == "passed" for result in self._results.values())
        verdict = "Every part passed" if passed else "NOT every part passed"
        print(f"{verdict}, in {time.monotonic() - self._began:.0f} s. The logs are in {self._settings.out}.")
        return passed

    def _start(self, name: str, arguments: Sequence[object], seconds: float, folder: Path | None = None) -> Part:
        log = (folder or self._out) / f"{name}.log"
        return Part(name, arguments, seconds, log, TORCHINDUCTOR_CACHE_DIR=self._cache)

    def _doctor(self, seconds: float) -> list[Part]:
        if self._settings.doctor:
            selections = {"doctor": ["--include", *self._settings.doctor]}
        else:
            selections = {"doctor": ["--exclude", *(glob for globs in _COMPILING_CHECKS.values() for glob in globs)]}
            selections |= {name: ["--include", *globs] for name, globs in _COMPILING_CHECKS.items()}
        doctor = ["-m", "gradloom", "doctor", "--nproc=2", f"--time-limit={0.97 * seconds}"]
        doctor += [f"--check-time-limit={seconds / 2}"]
        return [
            self._start(name, [*doctor, "--out", self._out / f"{name}.json", *selection], seconds)
            for name, selection in selections.items()
        ]

    def _tests(self, seconds: float) -> list[Part]:
        shares = min(max(len(os.sched_getaffinity(0)) // _CORES_FOR_A_SHARE_OF_TESTS, 1), _MOST_SHARES)
        pytest = ["-m", "pytest", "--one-case", "-k", self._settings.tests, "-v", "--tb=short", "--durations=5"]
        pytest += ["-p", "no:cacheprovider"]
        parts = []
        for share in range(1, shares + 1):
            own = [f"--share={share}/{shares}", f"--basetemp={self._scratch / f'tests-{share}'}"]
            parts.append(self._start(f"tests-{share}", [*pytest, *own], seconds))
        return parts

    def _benchmark(self, suite: str, rows: Sequence[str]) -> list[object]:
        tiny = ["--tiny", "--steps=1"] if self._settings.tiny else []
        return ["-m", "benchmarks", suite, *tiny, "--only", *rows]

    def _compile_benchmarks(self, seconds: float) -> list[Part]:
        """Two blocks fill the compiler's cache for any number of them. A failure shows in the benchmark itself."""
        brief = ["--layers=2", "--warmup=1", "--steps=1"]
        return [
            self._start(f"compile-{suite}", [*self._benchmark(suite, rows), *brief], seconds, self._scratch)
            for suite, rows in ({} if self._settings.tiny else BENCHMARKS).items()
        ]

    def _wait(self, parts: list[Part], show: bool = False) -> None:
        """Prints each part's result as it comes, with the end of its log if it has failed or is to be shown."""
        running = list(parts)
        try:
            while running:
                time.sleep(0.2)
                for part in [part for part in running if part.has_ended()]:
                    running.remove(part)
                    self._results[part.name] = {"status": part.status, "seconds": part.seconds}
                    (self._out / "summary.json").write_text(json.dumps(self._results, indent=1) + "\n")
                    lines = part.log.read_text(errors="replace").splitlines()
                    tail = lines[-_TAIL_LINES:] if show or part.status != "passed" else lines[-1:]
                    print(f"{part.name}: {part.status}, {part.seconds:.0f} s", *tail, sep="\n    ", flush=True)
        finally:
            for part in running:
                part.kill()


def main(argv: list[str] | None = None) -> int:
    settings = tyro.cli(Settings, args=argv, prog="python -m benchmarks.check_gpu")

    import torch

    if not torch.cuda.is_available():
        print(f"check-gpu needs a GPU, and torch {torch.__version__} in {sys.prefix} sees none.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="gradloom-check-", ignore_cleanup_errors=True) as scratch:
        return 0 if Run(settings, Path(scratch)).all() else 1


if __name__ == "__main__":
    sys.exit(main())

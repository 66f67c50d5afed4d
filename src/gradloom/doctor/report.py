"""What a check found on one rank and on all, as a table and as JSON."""

import json
import os
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from gradloom.core.errors import UsageError, counted, name_ranks
from gradloom.doctor.config import DoctorConfig

FORMAT_VERSION = 1
_MOST_CAUSES = 3
_ROW = "{:<28}{:<11}{:>7}  {}"

# Where ranks end differently, the earlier in this list is the likelier cause.
End = Literal["died", "silent", "raised", "wrong", "stuck", "passed"]
Status = Literal["passed", "failed", "timed_out", "skipped", "not_run"]


@dataclass(frozen=True)
class Answer:
    """How a check ended on one rank. Only after "passed" and "wrong" are the ranks known to be still in step."""

    end: End
    detail: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    log: str = ""


@dataclass(frozen=True)
class CheckResult:
    status: Status
    detail: str
    seconds: float = 0.0
    values: dict[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    failures: Sequence[dict[str, Any]] = ()


def merge(answers: Mapping[int, Answer], seconds: float) -> CheckResult:
    """One check's result from all ranks' answers. It names the likeliest cause first."""
    ordered = sorted(answers.items(), key=lambda item: (get_args(End).index(item[1].end), item[0]))
    bad = [(rank, answer) for rank, answer in ordered if answer.end != "passed"]
    causes = _grouped((answer.detail, rank) for rank, answer in bad)
    if not bad or (len(causes) == 1 and len(bad) == len(answers) and bad[0][1].end == "wrong"):
        detail = answers[0].detail
    else:
        listed = [f"{name_ranks(ranks)}: {cause}" for cause, ranks in causes.items()]
        detail = "; ".join(listed[:_MOST_CAUSES])
        if len(listed) > _MOST_CAUSES:
            detail += "; and more in the report"
    status: Status = "passed" if not bad else "timed_out" if bad[0][1].end == "stuck" else "failed"
    warnings = sorted({warning for answer in answers.values() for warning in answer.warnings})
    failures = [{"rank": rank, "detail": answer.detail, "log": answer.log} for rank, answer in bad]
    return CheckResult(status, detail, round(seconds, 2), answers[0].values, warnings, failures)


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for key, member in pairs:
        groups[key].append(member)
    return groups


class DoctorReport:
    """Written before the first check and again after each, so that a run that is killed still leaves one."""

    def __init__(self, config: DoctorConfig, device: str, size: int, names: Sequence[str], began: float) -> None:
        self._config = config
        self._device = device
        self._began = began
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self.ranks: list[dict[str, Any]] = [{"rank": rank} for rank in range(size)]
        self._results = dict.fromkeys(names, CheckResult("not_run", "the run ended before it"))
        if os.path.exists(config.out) and not os.path.isfile(config.out):
            raise UsageError(f"--out {config.out} is not a regular file. Name the JSON file to write.")
        self._write()
        print(f"Checking {counted(size, f'{device} rank')}, for at most {config.time_limit:g} s.\n")
        print(_ROW.format("check", "status", "seconds", "detail"), flush=True)

    @property
    def ok(self) -> bool:
        return all(result.status in ("passed", "skipped") for result in self._results.values())

    def add(self, name: str, result: CheckResult) -> None:
        self._results[name] = result
        self._write()
        if result.status not in ("skipped", "not_run"):
            status = result.status if result.status == "passed" else result.status.replace("_", " ").upper()
            print(_ROW.format(name, status, f"{result.seconds:.1f}", result.detail), flush=True)
            for warning in result.warnings:
                print(_ROW.format("", "", "", f"warning: {warning}"), flush=True)

    def finish(self) -> None:
        self._write()
        print()
        for status, title in (("skipped", "Skipped"), ("not_run", "NOT RUN")):
            left = _grouped((result.detail, name) for name, result in self._results.items() if result.status == status)
            for reason, names in left.items():
                text = f"{title} ({reason}): {', '.join(names)}"
                print(textwrap.fill(text, 120, subsequent_indent="  ", break_on_hyphens=False))
        counts = Counter(result.status.replace("_", " ") for result in self._results.values())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        verdict = "All is well" if self.ok else "NOT all is well"
        seconds = time.monotonic() - self._began
        print(f"{verdict}: {tally}, in {seconds:.0f} s. The report is in {self._config.out}.", flush=True)

    def _write(self) -> None:
        out = self._config.out
        settings = ("include", "exclude", "time_limit", "check_time_limit")
        content = {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "started": self._started,
            "seconds": round(time.monotonic() - self._began, 2),
            "device": self._device,
            "world_size": len(self.ranks),
            "settings": {name: getattr(self._config, name) for name in settings},
            "ranks": self.ranks,
            "checks": [{"name": name, **asdict(result)} for name, result in self._results.items()],
        }
        draft = out.with_name(f".{out.name}.{os.getpid()}")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            draft.replace(out)
        except OSError as error:
            raise UsageError(f"--out {out} can't be written: {error.strerror}.") from error

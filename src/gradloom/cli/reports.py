"""The output flags that `diff`, `show` and `verify` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gradloom.core.errors import UsageError

if TYPE_CHECKING:
    from gradloom.audit.diff import Report


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """What to print."""

    all: bool = False
    """List every tensor."""
    json: bool = False
    """Print the result as JSON."""
    html: Path | None = None
    """Also write a self-contained page to this file."""

    def check_html(self) -> None:
        """Refuse before the work what would fail after it."""
        if self.html is None:
            return
        if self.html.is_dir():
            raise UsageError(f"--html {self.html} is a folder. Name a file, such as {self.html / 'report.html'}.")
        if self.html.suffix in (".json", ".safetensors", ".pth") and self.html.exists():
            raise UsageError(f"--html would overwrite {self.html}, which is not a page. Name another file.")

    def write_html(self, page: str) -> None:
        assert self.html is not None
        try:
            self.html.parent.mkdir(parents=True, exist_ok=True)
            self.html.write_text(page, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise UsageError(f"Can't write --html {self.html}: {error}. Name another file.") from None

    def deliver(self, report: "Report") -> int:
        """Print a comparison and write its page. Returns the exit code."""
        from gradloom.audit.render.text import diff_text

        print(report.to_json() if self.json else diff_text(report, every_tensor=self.all))
        if self.html is not None:
            self.write_html(report.to_html())
        return 0 if report.ok else 1


@dataclass(frozen=True, kw_only=True)
class DumpOptions(ReportOptions):
    step: int | None = None
    """Only this step of a run."""
    include: tuple[str, ...] = ()
    """Only tensors whose name, or that of a module around them, matches one of these globs."""
    exclude: tuple[str, ...] = ()
    """Skip the tensors that match one of these globs."""

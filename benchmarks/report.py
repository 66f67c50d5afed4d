"""A suite's results: a table, and the ratios that gradloom aims for."""

from dataclasses import dataclass, field

from rich.console import Console
from rich.table import Table


@dataclass(frozen=True, kw_only=True)
class Target:
    what: str
    ratio: float
    bound: float
    at_most: bool

    @property
    def met(self) -> bool:
        return self.ratio <= self.bound if self.at_most else self.ratio >= self.bound


@dataclass
class Report:
    title: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def compare(self, column: str, ours: str, peer: str, bound: float, *, at_most: bool = False) -> None:
        """Adds a target for the ratio of two rows, if both were measured."""
        if all(column in self.rows.get(name, ()) for name in (ours, peer)):
            ratio = self.rows[ours][column] / self.rows[peer][column]
            self.targets.append(Target(what=f"{column}: {ours} / {peer}", ratio=ratio, bound=bound, at_most=at_most))

    def show(self, verdicts: bool) -> None:
        console = Console(markup=False, highlight=False, width=140)
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        table = Table("", box=None, pad_edge=False)
        for column in columns:
            table.add_column(column, justify="right")
        for name, row in self.rows.items():
            table.add_row(name, *(_number(row[column]) if column in row else "" for column in columns))
        console.print(f"\n{self.title}", style="bold")
        console.print(table)
        for target in self.targets:
            verdict = ("met" if target.met else "MISSED") if verdicts else "dry run"
            aim = f"at {'most' if target.at_most else 'least'} {target.bound:.3g}"
            console.print(f"  {target.ratio:6.3f}  {target.what} ({aim}: {verdict})")
        for line in (*self.notes, *(f"FAILED: {name}: {why}" for name, why in self.failures.items())):
            console.print(f"  {line}")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

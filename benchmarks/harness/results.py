"""What a benchmark returns."""

import math
from dataclasses import dataclass, field
from typing import Literal

from rich.console import Console
from rich.table import Table

Kind = Literal["measured", "modelled GPU", "simulated"]


@dataclass(frozen=True)
class Case:
    """One figure of ours beside its baseline's."""

    ours: float
    baseline: float
    unit: str
    kind: Kind
    higher_is_better: bool

    @property
    def ratio(self) -> float:
        """Above 1 when Paceline is better."""
        pair = self.ours, self.baseline
        above, below = pair if self.higher_is_better else reversed(pair)
        if not below:
            return math.inf if above else math.nan
        return above / below


@dataclass(frozen=True)
class Results:
    cases: dict[str, Case]
    notes: list[str] = field(default_factory=list)
    """Further findings, printed under the table."""

    def show(self, title: str) -> None:
        table = Table("case", "ours", "baseline", "unit", "ratio", "kind", title=title)
        for name, case in self.cases.items():
            figures = f"{case.ours:,.5g}", f"{case.baseline:,.5g}", case.unit, f"{case.ratio:.2f}"
            table.add_row(name, *figures, case.kind)
        Console().print(table)
        for note in self.notes:
            print(note)

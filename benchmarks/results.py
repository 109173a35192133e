"""What a benchmark returns."""

from dataclasses import dataclass, field
from typing import Literal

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
        return self.ours / self.baseline if self.higher_is_better else self.baseline / self.ours


@dataclass(frozen=True)
class Results:
    cases: dict[str, Case]
    notes: list[str] = field(default_factory=list)
    """Further findings, printed under the table."""

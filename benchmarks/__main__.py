"""`python -m benchmarks NAME [--json]` runs `run()` of the module that `NAMES` gives."""

import argparse
import importlib
import json

from rich.console import Console
from rich.table import Table

from benchmarks.results import Results

NAMES = (
    "goodput",
    "placement",
    "admission",
    "steady-decode",
    "token-path",
    "cpu-step",
    "mrope",
    "head-to-head",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--json", action="store_true", help="end with the results as one line")
    arguments = parser.parse_args()
    module = importlib.import_module(f"benchmarks.{arguments.name.replace('-', '_')}")
    results: Results = module.run()

    table = Table("case", "ours", "baseline", "unit", "ratio", "kind", title=arguments.name)
    for name, case in results.cases.items():
        figures = f"{case.ours:,.5g}", f"{case.baseline:,.5g}", case.unit, f"{case.ratio:.2f}"
        table.add_row(name, *figures, case.kind)
    Console().print(table)
    for note in results.notes:
        print(note)
    if arguments.json:
        cases = {
            name: {"ours": c.ours, "baseline": c.baseline, "unit": c.unit, "ratio": c.ratio}
            for name, c in results.cases.items()
        }
        print(json.dumps({"cases": cases}))


if __name__ == "__main__":
    main()

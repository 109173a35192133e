"""`python -m benchmarks NAME [--json]` calls `run()` of the module of that name."""

import argparse
import importlib
import json

from benchmarks.harness.results import Results

NAMES = (
    "goodput",
    "ablate",
    "pace",
    "placement",
    "classes",
    "beside-batch",
    "adapters",
    "embeddings",
    "models",
    "admission",
    "steady-decode",
    "token-path",
    "cpu-step",
    "mrope",
    "long-prompt",
    "neighbours",
    "soak",
    "head-to-head",
    "agents",
    "agent-turn",
    "head-to-head-agents",
    "speech",
    "wide",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--json", action="store_true", help="end with the results as one line")
    arguments = parser.parse_args()
    module = importlib.import_module(f"benchmarks.{arguments.name.replace('-', '_')}")
    results: Results = module.run()
    results.show(arguments.name)
    if arguments.json:
        cases = {
            name: {"ours": c.ours, "baseline": c.baseline, "unit": c.unit, "ratio": c.ratio}
            for name, c in results.cases.items()
        }
        print(json.dumps({"cases": cases}))


if __name__ == "__main__":
    main()

"""Each folder here holds what one release offered and stored. Nothing in them may change."""

from pathlib import Path

import yaml

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


def offered(release):
    return yaml.safe_load((release / "offered.yaml").read_text())

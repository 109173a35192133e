"""The benchmarks' devices as modelled GPUs: a real curve, its model's KV layout, and noise."""

from typing import Any, NamedTuple

from benchmarks.harness.devices import DEVICES
from benchmarks.harness.modelled_gpu.options import Speculation

NOISE = 0.03


class Preset(NamedTuple):
    device: str
    layout: str = "full"
    speculation: Speculation | None = None


PRESETS = {
    "dense": Preset("dense"),
    "moe": Preset("moe"),
    "sliding": Preset("sliding", layout="gpt-oss"),
    "mamba": Preset("mamba", layout="mamba"),
    "speculative": Preset("dense", speculation=Speculation()),
}


def preset(name: str) -> dict[str, Any]:
    """Keyword arguments for `ModelledEngine` or `modelled_flags`. This needs the estimator."""
    device, layout, speculation = PRESETS[name]
    profile = DEVICES[device].profile
    return {"profile": profile, "layout": layout, "speculation": speculation, "noise": NOISE}

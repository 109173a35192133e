"""Builds a speaker on its device: load, size the cache, calibrate."""

import os
from typing import NamedTuple

import torch

from actors.common import resources
from actors.config.settings import SpeakerSettings, StartupError
from actors.engine import arguments
from actors.engine.fingerprint import fingerprint
from actors.speaker import weights
from actors.speaker.studio import Studio

# The rest of a GPU's free memory is for each step's copy of its batch's rows, and for the vocoder.
GPU_CACHE_SHARE = 0.5
CPU_CACHE_BYTES = 256 << 20


class StartedSpeaker(NamedTuple):
    studio: Studio
    model: str
    """The fingerprint that its thinkers have."""
    device: str


def start_speaker(settings: SpeakerSettings) -> StartedSpeaker:
    if settings.gpus and not torch.cuda.is_available():
        raise StartupError("The speaker was given a GPU, and CUDA cannot use it.")
    device = torch.device("cuda" if settings.gpus else "cpu")
    if not settings.gpus and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(int(resources.cpu_cores() * settings.node_share), 1))
    parsed = arguments.parse(settings.model, settings.vllm_args)
    loaded = weights.load(parsed, device)
    name, cache_bytes = "cpu", CPU_CACHE_BYTES
    if settings.gpus:
        name = torch.cuda.get_device_name()
        cache_bytes = int(GPU_CACHE_SHARE * torch.cuda.mem_get_info()[0])
    return StartedSpeaker(Studio(loaded, cache_bytes), fingerprint(parsed), name)

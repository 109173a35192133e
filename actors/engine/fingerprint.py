"""Identifies a model and tokenizer, so that a stream never fails over onto different ones."""

import hashlib
from argparse import Namespace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

SAMPLE_BYTES = 1 << 16
SAMPLES = 8
MODEL_FILES = (".json", ".safetensors", ".bin", ".pt", ".gguf", ".model")


def fingerprint(arguments: Namespace) -> str:
    """The same in a gateway and a worker, whatever their devices, data types and quantization.

    Call it after the download.
    """
    tokenizer = arguments.tokenizer or arguments.model
    parts = (
        _version(arguments.model, arguments.revision, arguments.download_dir),
        _version(tokenizer, arguments.tokenizer_revision or arguments.revision, None),
        arguments.hf_overrides,
    )
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def _version(name: str, revision: str | None, cache: str | None) -> str:
    if Path(name).exists():
        return sample_of(Path(name))
    for folder in (None, cache):
        config = try_to_load_from_cache(name, "config.json", folder, revision)
        if isinstance(config, str):
            return f"{name}@{Path(config).parent.name}"  # A snapshot is named after its commit.
    return f"{name}@{revision}"


def sample_of(path: Path) -> str:
    """Hashes samples of each file. Hashing it all takes minutes, and training changes it all."""
    digest = hashlib.blake2b()
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix in MODEL_FILES:
            size = file.stat().st_size
            digest.update(f"{file.name}:{size}".encode())
            with file.open("rb") as stream:
                for sample in range(SAMPLES):
                    stream.seek(size * sample // SAMPLES)
                    digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()
